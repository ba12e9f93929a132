"""What a launch tells its caller: a fault, a note, or that it could not be simulated."""

from dataclasses import dataclass

from opspec.errors import KernelFault


class Fault(KernelFault):
    """The kernel did something undefined. `kind` is the name that waives it; the line is in the user's own code."""

    def __init__(self, message: str, kind: str = "", file: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.kind, self.file, self.line = kind, file, line


class NotSimulated(KernelFault):
    """The simulator cannot run the kernel to its end. That says nothing against the kernel."""


@dataclass(frozen=True)
class Note:
    """Something that PTX leaves undefined, but that changes no value or that GPUs honour. Checking went on."""

    kind: str
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message} [{self.kind}]"
