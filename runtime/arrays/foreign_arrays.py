"""Arrays of any other library, through DLPack or the CUDA array interface, and the array that they get back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.runtime.arrays import dlpack
from opspec.runtime.arrays.library import Library, format_of_array
from opspec.runtime.arrays.numpy_arrays import NUMPY
from opspec.runtime.arrays.view import HOST, View, dense_strides
from opspec.runtime.gpu import device as gpu
from opspec.spec.formats import Format

_stream: ContextVar[int] = ContextVar("stream", default=0)


class Array:
    """A result for a library that opspec does not know. Pass it to that library's `from_dlpack`."""

    def __init__(self, view: View, stream: int) -> None:
        self._view, self._stream = view, stream
        self.shape, self.dtype, self.address = view.shape, view.format, view.address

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
        strides = None if self._view.strides == dense_strides(self.shape, self.dtype.size) else self._view.strides
        layout = {"shape": self.shape, "strides": strides, "typestr": typestr}
        return {"version": 3, **layout, "data": data, "stream": self._stream or 1}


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

    def empty(self, shape: tuple[int, ...], format: Format, device: int, strides: tuple[int, ...] | None = None) -> Any:
        if device == HOST:
            return Array(NUMPY.view(NUMPY.empty(shape, format, HOST, strides)), 0)
        layout = View.laid_out(shape, format, device, strides)
        memory = gpu.get(device).allocate(layout.span[1], in_background=True)  # its user may be on any stream
        return Array(layout.at(memory.address, memory), _stream.get())

    def workspace(self, size: int, device: int, stream: int | None) -> Any:
        return gpu.get(device).allocate(size, stream, in_background=stream is None)

    def address(self, array: Any) -> int:
        return array.address

    def context(self, views: Mapping[str, Sequence[View]]) -> Any:
        return next(filter(None, (gpu.context_of(group[0].address) for group in views.values())), None)

    @contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        token = _stream.set(stream)
        try:
            yield
        finally:
            _stream.reset(token)


FOREIGN = Foreign()


class Lent(Foreign):
    """For a caller that supplies the workspace. An input less aligned than expected may need more, from the driver."""

    def __init__(self, buffer: View) -> None:
        self.buffer = buffer

    def workspace(self, size: int, device: int, stream: int | None) -> Any:
        is_enough = size <= self.buffer.nbytes and self.buffer.address % 256 == 0
        return self.buffer if is_enough else super().workspace(size, device, stream)
