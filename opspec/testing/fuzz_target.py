"""Where cases run."""

from dataclasses import dataclass

from opspec.codegen.architecture import canonical, capability, serves
from opspec.errors import ArgumentError, CompileError, DeviceError
from opspec.runtime import settings
from opspec.runtime.call import host_calls
from opspec.runtime.call.staging import Staging
from opspec.runtime.gpu import device as gpu

BACKENDS = ("auto", "sim", "gpu", "both")


@dataclass(frozen=True)
class FuzzTarget:
    """Where cases run: `backend` is sim, gpu or both.

    samples_simulator: a GPU was chosen by default, so some cases also run on the simulator, which alone shows races.
    """

    backend: str
    arch: str
    samples_simulator: bool = False

    @classmethod
    def of(cls, backend: str | None = None, arch: str | None = None) -> "FuzzTarget":
        if backend not in (None, *BACKENDS):
            raise ArgumentError(f"backend is {backend!r}, expected one of: {', '.join(BACKENDS)}.")
        try:
            arch = arch and canonical(arch)
        except CompileError as error:
            raise ArgumentError(str(error)) from None
        if by_default := backend in (None, "auto"):
            default = host_calls.default_backend(announce=False)
            on_gpu = isinstance(default, Staging) and (settings.backend() == "gpu" or _runs(default.arch, arch))
            backend = "gpu" if on_gpu else "sim"
        if backend == "sim":
            return cls("sim", arch or settings.sim_arch())
        if absence := gpu.absence():
            raise DeviceError(f"The backend {backend} needs a GPU, but {absence}.")
        own = gpu.get(gpu.current_ordinal()).arch
        if not _runs(own, arch):
            raise ArgumentError(f"This GPU is {own}, and cannot run kernels for {arch}. The simulator can.")
        return cls(str(backend), arch or own, samples_simulator=by_default)

    def __str__(self) -> str:
        where = {"sim": "the simulator", "gpu": "the GPU", "both": "the simulator and the GPU"}[self.backend]
        return f"{where} ({self.arch})"

    @property
    def sm_counts(self) -> tuple[int, ...]:
        return (8, 1, 2, 3, 5) if self.backend == "sim" else (self.staging.sm_count,)

    @property
    def staging(self) -> Staging:
        device = gpu.get(gpu.current_ordinal())
        return Staging(device, guarded=True, older_arch=None if self.arch == device.arch else self.arch)


def _runs(own: str, arch: str | None) -> bool:
    """A GPU also runs the PTX of an older architecture, unless that is specific to it."""
    return not arch or serves(arch, own) or (capability(arch) < capability(own) and arch[-1].isdigit())
