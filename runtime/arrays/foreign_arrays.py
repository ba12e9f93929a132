"""Arrays of any other library, through DLPack or the CUDA array interface, and the array that they get back."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.runtime.arrays import dlpack
from opspec.runtime.arrays.library import Library, format_of_array
from opspec.runtime.arrays.numpy_arrays import NUMPY, aligned_empty
from opspec.runtime.arrays.view import HOST, View, dense_strides
from opspec.runtime.gpu import device as gpu
from opspec.spec.formats import Format, u8

_stream: ContextVar[int] = ContextVar("stream", default=0)


class Array:
    """A result for a library that opspec does not know. Pass it to that library's `from_dlpack`."""

    def __init__(self, view: View, stream: int) -> None:
        self._view, self._stream = view, stream
        self.shape, self.dtype = view.shape, view.format

    def __repr__(self) -> str:
        return f"<opspec array {self.dtype}{list(self.shape)}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self._view.device == HOST else (dlpack.CUDA, self._view.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("An opspec array is exported where it is, without a copy.")
        if self._view.device != HOST and stream != -1:
            gpu.get(self._view.device).order(self._stream, stream or 0)
        return dlpack.write(self._view, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._view.device == HOST:
            raise AttributeError("This array is in host memory.")
        data, typestr = (self._view.address, False), self.dtype.numpy.str
        return {"version": 3, "shape": self.shape, "typestr": typestr, "data": data, "stream": self._stream or 1}


class Foreign(Library):
    name = "DLPack"

    def view(self, array: Any, stream: int) -> View:
        if isinstance(array, View):
            return array
        return dlpack.read(array, stream) if hasattr(array, "__dlpack__") else self._read_interface(array, stream)

    def _read_interface(self, array: Any, stream: int) -> View:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ArgumentError("has a mask, which a kernel cannot see")
        dtype = np.dtype(interface["typestr"])
        # The interface cannot spell bf16 or fp8, but the array's own dtype may.
        format = format_of_array(getattr(array, "dtype", dtype) if dtype.kind == "V" else dtype)
        shape, (address, read_only), device = tuple(interface["shape"]), interface["data"], self.device(array)
        if interface.get("stream") is not None:
            gpu.get(device).order(interface["stream"], stream)
        strides = tuple(interface.get("strides") or dense_strides(shape, format.size))
        return View(address or 0, shape, strides, format, device, not read_only, array)

    def device(self, array: Any) -> int:
        if isinstance(array, View):
            return array.device
        if hasattr(array, "__dlpack__"):
            return dlpack.device_of(array)
        return gpu.holder_of(array.__cuda_array_interface__["data"][0])

    def empty(self, shape: tuple[int, ...], format: Format, device: int) -> Array:
        if device == HOST:
            return Array(NUMPY.view(aligned_empty(shape, format)), 0)
        memory = gpu.get(device).allocate(math.prod(shape) * format.size)
        return Array(View.dense(memory.address, shape, format, device, memory), _stream.get())

    def workspace(self, size: int, device: int, stream: int | None) -> View:
        memory = gpu.get(device).allocate(size, stream)
        return View.dense(memory.address, (size,), u8, device, memory)

    @contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        token = _stream.set(stream)
        try:
            yield
        finally:
            _stream.reset(token)


FOREIGN = Foreign()
