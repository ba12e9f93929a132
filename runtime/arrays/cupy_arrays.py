"""CuPy arrays. This module is imported only once the caller has imported CuPy."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import cupy

from opspec.codegen.python.snippets import Snippets
from opspec.runtime.arrays.foreign_arrays import Array
from opspec.runtime.arrays.library import Library, format_of_array, stream_handle
from opspec.runtime.arrays.view import View
from opspec.runtime.gpu import lifetimes
from opspec.spec.formats import Format, find_format

_in_use: list[tuple[Any, Sequence[Any]]] = []


def _kept(array: Any, stream: int) -> Any:
    """CuPy's pool knows nothing of graphs: it would hand out again the memory that every replay writes."""
    if stream and cupy.cuda.runtime.streamIsCapturing(stream):
        lifetimes.keep_for_graph(stream, array)
    return array


def _hold(stream: Any, arrays: Sequence[Any]) -> None:
    if stream.ptr and stream.is_capturing():
        lifetimes.keep_for_graph(stream.ptr, arrays)
    else:
        with cupy.cuda.Device(None if stream.device_id < 0 else stream.device_id):
            _in_use.append((stream.record(), arrays))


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

    def empty(self, shape: tuple[int, ...], format: Format, device: int, strides: tuple[int, ...] | None = None) -> Any:
        layout, stream = View.laid_out(shape, format, device, strides), self.current_stream(device)
        memory = _kept(cupy.ndarray((layout.span[1],), "u1"), stream)
        try:
            return cupy.ndarray(shape, cupy.ndarray(0, format.numpy).dtype, memory.data, layout.strides)
        except (TypeError, ValueError):  # CuPy has no 8-bit floats, so it only lends the memory
            return Array(layout.at(memory.data.ptr, memory), stream)

    def address(self, array: Any) -> int:
        return array.address if isinstance(array, Array) else array.data.ptr

    def lend(self, holder: object, arrays: Sequence[Any], device: int, stream: int) -> None:
        """CuPy's pool knows only the stream that allocated, so the arrays are held until an event has passed."""
        _in_use[:] = [(event, held) for event, held in _in_use if not event.done]
        if stream == (current := cupy.cuda.get_current_stream(device)).ptr:
            weakref.finalize(holder, _hold, current, arrays).atexit = False

    def current_stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    @contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        with cupy.cuda.Device(device), nullcontext() if stream == self.current_stream(device) else _wrap_stream(stream):
            yield

    def snippets(self, device: int) -> Snippets:
        elsewhere = " or current_device() != device" if cupy.cuda.runtime.getDeviceCount() > 1 else ""
        current = "current_stream(device).ptr"
        return Snippets(
            names={
                "device": device,
                "current_stream": cupy.cuda.get_current_stream,
                "current_device": cupy.cuda.runtime.getDevice,
                "ndarray": cupy.ndarray,
                "kept": _kept,
                "stream_handle": stream_handle,
                "library": self,
                "find_format": find_format,
                "on_stream": self.on_stream,
            },
            native_dtype=self.native_dtype,
            dtype="{}.dtype",
            strides="{}.strides",
            strides_in_bytes=True,
            address="{}.data.ptr",
            is_unfit="{0}.data.device_id != device" + elsewhere,
            current_stream=current,
            handle=f"{current} if stream is None else stream_handle(stream)",
            allocate="kept(ndarray({shape}, {dtype}), handle)",
            allocate_strided="library.empty({shape}, find_format({dtype}), device, {strides})",
            reserve="kept(ndarray({size}, 'u1'), handle)",
            fresh_address="{}.data.ptr",
            fresh_seed="library.fresh_seed(device, handle)",
        )


CUPY = CuPy()
