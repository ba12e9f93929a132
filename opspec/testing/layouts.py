"""Place an array in memory in one of the ways that callers do."""

import math

import numpy as np

from opspec.runtime.arrays.numpy_arrays import aligned_empty
from opspec.spec.formats import Format, u8

# Simplest first. The last four reach a kernel as dense copies, unless their last axis happens to be dense.
LAYOUTS = ("dense", "offset", "padded", "sliced", "transposed", "stepped", "reversed", "broadcast")


def lay_out(
    array: np.ndarray, format: Format, layout: str, alignment: int = 1, pitched: bool = False, written: bool = False
) -> np.ndarray:
    """Copy `array` into a layout whose address is a multiple of `alignment` bytes; with `pitched`, its rows too.

    offset: aligned no better than that. padded: gaps between rows. sliced: gaps along each axis, and an offset.
    """
    unit = max(1, alignment // format.size)
    if array.ndim and layout == "transposed":
        return lay_out(array.T, format, "dense", alignment).T
    if array.ndim and layout == "reversed":
        return lay_out(array[::-1], format, "dense", alignment, pitched)[::-1]
    if array.ndim and layout == "broadcast" and not written:
        return np.broadcast_to(lay_out(array[:1], format, "dense", alignment, pitched), array.shape)
    room = [size + (layout == "sliced") for size in array.shape]
    step = 2 if layout == "stepped" else 1
    if room:
        room[-1] = array.shape[-1] * step + (layout in ("padded", "sliced"))
        room[-1] += -room[-1] % unit if pitched else 0
    start = unit if layout in ("offset", "sliced") else 0
    memory = aligned_empty(((start + math.prod(room)) * format.size,), u8)
    memory[...] = 0xFF
    whole = memory.view(format.numpy)[start:].reshape(room)
    inner = [slice(size) for size in array.shape[:-1]] + [slice(0, size * step, step) for size in array.shape[-1:]]
    view = whole[(*inner, ...)]
    view[...] = array
    return view
