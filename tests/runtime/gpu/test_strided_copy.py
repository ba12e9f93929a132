import struct

import numpy as np
import pytest

from opspec.runtime.arrays.numpy_arrays import aligned_empty
from opspec.runtime.gpu import strided_copy
from opspec.runtime.sim import Memory, launch, load
from opspec.spec.formats import FORMATS

PLAIN, TILED = "opspec_strided_copy", "opspec_transposing_copy"
VIEWS = {
    "reversed and stepped": (lambda a: a[::-1, 1::2], PLAIN),
    "short rows": (lambda a: a[1:, :, :2], PLAIN),
    "padded rows": (lambda a: a[:, :, :64], PLAIN),
    "one element": (lambda a: a[2, 3, 1, ...], PLAIN),
    "transposed, and too thin for tiles": (lambda a: a[:, :3].swapaxes(1, 2), PLAIN),
    "transposed": (lambda a: a.swapaxes(1, 2), TILED),
    "transposed and ragged": (lambda a: a[::-1, 1:, :-3].swapaxes(1, 2), TILED),
    "transposed and stepped": (lambda a: a[:2, ::-1, ::2].T.swapaxes(1, 2), TILED),
}


@pytest.mark.parametrize("format", ["u8", "u16", "u32", "u64"])
@pytest.mark.parametrize("view, symbol", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("is_written", [False, True])
def test_the_copy_kernels_read_and_write_any_view(format, view, symbol, is_written):
    format, memory = FORMATS[format], Memory()
    room = aligned_empty((3, 68, 80), format)
    dense = aligned_empty(view(room).shape, format)
    for array in (room, dense):
        array[...] = np.random.default_rng(array.ndim).integers(0, 250, array.shape)
    expected = room.copy(), dense.copy()
    np.copyto(*((view(expected[0]), dense) if is_written else (expected[1], view(room))))
    start = memory.map("room", room, "inout") + view(room).ctypes.data - room.ctypes.data
    ends = [(start, view(room).strides), (memory.map("dense", dense, "inout"), dense.strides)]
    (source, reads), (target, writes) = ends[::-1] if is_written else ends
    chosen = strided_copy.arrange(dense.shape, reads, writes, format.size, (source | target) % 16)
    parameters = [struct.pack("=Q", source), struct.pack("=Q", target), chosen.table]
    launch(load(chosen.ptx), chosen.symbol, (chosen.blocks, 1, 1), strided_copy.BLOCK, 0, parameters, memory)
    assert chosen.symbol == symbol and (room == expected[0]).all() and (dense == expected[1]).all()
