"""What the emitter is given beside a call program: how to talk to an array library, and to the GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from opspec.codegen.lowering.steps import Launch, ReadScalar
from opspec.spec.formats import Format

MISS = object()  # what a launcher returns for a call that it does not take
CONFIG = "=7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, and the address and number of attributes


def padded(size: int) -> int:
    """The room that a parameter takes after the configuration."""
    return -(-size // 8) * 8


@dataclass(frozen=True)
class Snippets:
    """Python expressions, with `{}` for the array. They may mention `device`, `stream`, `handle` and `names`."""

    names: Mapping[str, Any]
    native_dtype: Callable[[Format], Any]
    dtype: str
    strides: str
    strides_in_bytes: bool
    address: str
    is_unfit: str  # the array is for the interpreter to judge, as when it is on another device
    handle: str  # of the stream to launch on
    allocate: str  # an output, from {shape}, {strides} in elements and {dtype}
    allocate_strided: str
    reserve: str  # the workspace, from {size}
    fresh_address: str  # of what those three return
    fresh_seed: str
    is_unfit_float: str = ""
    is_unwritable: str = ""
    is_freed: str = ""  # from {array} and its {address}
    current_stream: str = ""  # if allocations belong to that one, unless inside `on_stream(device, handle)`
    after_write: str = ""  # a statement, on a tuple of arrays
    # Given some arrays, returns a quick test that others have their types, dtypes, devices, shapes and strides.
    remember: Callable[..., Callable[..., bool]] | None = None
    # The library may have to see the call, as when it traces. The quick test notices the first, but not the second.
    is_tracing: str = ""
    is_watching: str = ""


class Services(Protocol):
    """The runtime's part, for one plan on one GPU."""

    def scalar(self, step: ReadScalar, value: Any) -> Any:
        """The rounded value, as a NumPy array. Like the next three, it raises ValueError for a wrong one."""

    def seed(self, name: str, value: Any) -> tuple[int, int] | None: ...

    def flag(self, name: str, value: Any) -> bool: ...

    def integer(self, name: str, value: Any) -> int: ...

    def ask(self, fact: str, kernel: int, *operands: int) -> int: ...

    def share_memory(self, first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
        """Each is an address, a shape, strides and a format."""

    def fill(self, address: int, count: int, pattern: bytes, stream: int) -> None: ...

    def copier(self, *layouts: Any) -> Callable[[int, int, int], None]:
        """From a shape, both strides and an element's size, a function of both addresses and the stream."""

    def encode_map(self, *description: Any) -> bytes: ...

    def pack_items(self, first: int, stride: int, addresses: Sequence[int]) -> bytes: ...

    def kernel(self, launch: Launch) -> Any:
        """Has, for each thread, the `parts` to pack and launch with, `attributes`, and `recover(status)`."""

    @property
    def launch(self) -> Callable[..., int]: ...

    @property
    def entering(self) -> Callable[[], Any] | None:
        """None with one GPU. Otherwise it returns None if this one is current, or a context in which it is."""
