"""What the runtime needs from an array library."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from opspec.codegen.python.snippets import Snippets
from opspec.errors import ArgumentError
from opspec.runtime.arrays.view import View
from opspec.spec.formats import Format, find_format, u8


class Library:
    name: str

    def view(self, array: Any, stream: int) -> View:
        """Describe an array whose contents are wanted on `stream`."""
        raise NotImplementedError

    def device(self, array: Any) -> int:
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], format: Format, device: int, strides: tuple[int, ...] | None = None) -> Any:
        """Allocate an output, inside `on_stream`. Strides are in elements."""
        raise NotImplementedError

    def workspace(self, size: int, device: int, stream: int | None) -> Any:
        """Allocate bytes that may be dropped as soon as the work that uses them is queued on `stream`, if given."""
        return self.empty((size,), u8, device)

    def address(self, array: Any) -> int:
        """Of an array from `empty` or `workspace`."""
        return self.view(array, 0).address

    def fresh_seed(self, device: int, stream: int) -> tuple[int, int]:
        """The words of a kernel's Seed for `seed=None`: a key, and whether each launch is to vary it."""
        return fresh_key(), 1

    def current_stream(self, device: int) -> int:
        return 0

    def on_stream(self, device: int, stream: int) -> AbstractContextManager[object]:
        """Have allocations belong to this device and stream."""
        return nullcontext()

    def after_write(self, arrays: Sequence[Any]) -> None:
        """Note that these arrays of the caller's were changed."""

    def write_noter(self, arrays: Sequence[Any]) -> Callable[[], object] | None:
        """`after_write` made ready for a bound call, or None if it does nothing."""
        return None

    def context(self, views: Mapping[str, Sequence[View]]) -> Any:
        """The CUDA context that a call's arrays belong to, if the library leaves entering it to us."""
        return None

    def lend(self, holder: object, arrays: Sequence[Any], device: int, stream: int) -> None:
        """Work on `stream` will use these arrays. Their memory must not be reused as soon as `holder` drops them."""

    def snippets(self, device: int) -> Snippets | None:
        """How a launcher asks this library's arrays directly. Without them it gets views, which take longer to make."""
        return None

    def native_dtype(self, format: Format) -> Any:
        return format.numpy


def fresh_key() -> int:
    return int.from_bytes(os.urandom(8))


def format_of_array(dtype: object) -> Format:
    format = find_format(dtype)
    if format is None:
        raise ArgumentError(f"has dtype {dtype}, which opspec has no format for")
    return format


def stream_handle(stream: Any) -> int:
    """Return the driver's handle for a stream of torch, CuPy or cuda-python, or for the handle itself."""
    handle = getattr(stream, "cuda_stream", None)
    if handle is None and (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    if handle is None:
        is_handle = type(stream).__name__ in ("CUstream", "cudaStream_t")
        handle = int(stream) if is_handle else getattr(stream, "ptr", stream)
    # 0, 1 and 2 are the default streams. Any other handle is a pointer, and the driver would follow a small one.
    if type(handle) is not int or not (0 <= handle <= 2 or 4096 <= handle < 2**64):
        raise ArgumentError(f"stream is {stream!r}, expected a CUDA stream or its handle.")
    return handle
