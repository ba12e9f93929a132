"""NumPy arrays."""

import math
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.runtime.arrays.library import Library, format_of_array
from opspec.runtime.arrays.view import HOST, View
from opspec.spec.formats import Format, u8


def aligned_empty(shape: tuple[int, ...], format: Format) -> np.ndarray:
    """Allocate at a multiple of 256 bytes, as a GPU does, so that the same variants are chosen."""
    size = math.prod(shape) * format.size
    block = np.empty(size + 256, np.uint8)
    start = -block.ctypes.data % 256
    return block[start : start + size].view(format.numpy).reshape(shape)


class NumPy(Library):
    name = "NumPy"

    def view(self, array: Any, stream: int = 0) -> View:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):  # np.ma is slow to import
            raise ArgumentError("is a masked array, whose mask a kernel cannot see; pass its filled()")
        array = np.asarray(array)
        format = format_of_array(array.dtype)
        return View(array.ctypes.data, array.shape, array.strides, format, HOST, array.flags.writeable, array)

    def device(self, array: Any) -> int:
        return HOST

    def empty(self, shape: tuple[int, ...], format: Format, device: int, strides: tuple[int, ...] | None = None) -> Any:
        if strides is None:
            return aligned_empty(shape, format)
        layout = View.laid_out(shape, format, HOST, strides)
        return np.ndarray(shape, format.numpy, aligned_empty((layout.span[1],), u8), strides=layout.strides)


NUMPY = NumPy()
