"""CuPy arrays. This module is imported only once the caller has imported CuPy."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import cupy

from opspec.runtime.arrays.foreign_arrays import Array
from opspec.runtime.arrays.library import Library, Phrases, format_of_array
from opspec.runtime.arrays.view import View
from opspec.spec.formats import Format, u8


def _wrap_stream(stream: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
    return cupy.cuda.ExternalStream(stream)


class CuPy(Library):
    name = "CuPy"

    def view(self, array: Any, stream: int) -> View:
        format = format_of_array(array.dtype)
        return View(array.data.ptr, array.shape, array.strides, format, self.device(array), True, array)

    def device(self, array: Any) -> int:
        return array.data.device_id

    def empty(self, shape: tuple[int, ...], format: Format, device: int) -> Any:
        try:
            return cupy.ndarray(shape, format.numpy)
        except (TypeError, ValueError):  # CuPy has no 8-bit floats, so it only lends the memory
            memory = cupy.ndarray(shape, f"u{format.size}")
            return Array(View.dense(memory.data.ptr, shape, format, device, memory), self.current_stream(device))

    def workspace(self, size: int, device: int, stream: int | None) -> View:
        return self.view(self.empty((size,), u8, device), 0)

    def current_stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    @contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        with cupy.cuda.Device(device), nullcontext() if stream == self.current_stream(device) else _wrap_stream(stream):
            yield

    def phrases(self, device: int) -> Phrases:
        elsewhere = " or current_device() != device" if cupy.cuda.runtime.getDeviceCount() > 1 else ""
        return Phrases(
            address="{}.data.ptr",
            is_dense="{}.flags.c_contiguous",
            strides="{}.strides",
            strides_in_bytes=True,
            is_unfit="{0}.data.device_id != device" + elsewhere,
            is_unfit_float="",
            current_stream="current_stream(device).ptr",
            allocate="ndarray({shape}, {dtype})",
            after_write="",
            names={
                "current_stream": cupy.cuda.get_current_stream,
                "current_device": cupy.cuda.runtime.getDevice,
                "ndarray": cupy.ndarray,
            },
        )


CUPY = CuPy()
