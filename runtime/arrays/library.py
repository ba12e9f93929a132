"""What the runtime needs from an array library."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from opspec.errors import ArgumentError
from opspec.runtime.arrays.view import View
from opspec.spec.formats import Format, find_format


@dataclass(frozen=True)
class Phrases:
    """How a generated launcher asks things of a library's arrays: Python expressions, with `{}` for the array."""

    address: str
    is_dense: str
    strides: str
    strides_in_bytes: bool
    is_unfit: str  # on another device than `device`
    is_unfit_float: str  # more reasons to leave a float array to the general path
    current_stream: str
    allocate: str  # from {shape}, {strides} in elements and {dtype}
    after_write: str  # a statement, on a tuple of arrays
    names: dict[str, Any]  # what those expressions mention
    # Given some arrays, returns a quick test that others have their types, dtypes, devices, shapes and strides.
    remember: Callable[..., Callable[..., bool]] | None = None
    # The library may have to see the call, as when it traces. The quick test notices the first, but not the second.
    is_tracing: str = ""
    is_watching: str = ""


class Library:
    name: str

    def view(self, array: Any, stream: int) -> View:
        """Describe an array whose contents are wanted on `stream`."""
        raise NotImplementedError

    def device(self, array: Any) -> int:
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], format: Format, device: int) -> Any:
        """Allocate an output, inside `on_stream`."""
        raise NotImplementedError

    def workspace(self, size: int, device: int, stream: int | None) -> View:
        """Allocate bytes that may be dropped as soon as the work that uses them is queued on `stream`, if given."""
        raise NotImplementedError

    def current_stream(self, device: int) -> int:
        return 0

    def on_stream(self, device: int, stream: int) -> AbstractContextManager[object]:
        """Have allocations belong to this device and stream."""
        return nullcontext()

    def after_write(self, arrays: Sequence[Any]) -> None:
        """Note that these arrays of the caller's were changed."""

    def phrases(self, device: int) -> Phrases | None:
        """None if every call is to take the general path."""
        return None

    def native_dtype(self, format: Format) -> Any:
        return format.numpy


def format_of_array(dtype: object) -> Format:
    format = find_format(dtype)
    if format is None:
        raise ArgumentError(f"has dtype {dtype}, which opspec has no format for")
    return format
