import numpy as np
import pytest

from opspec.runtime.arrays.numpy_arrays import NUMPY
from opspec.runtime.gpu import strided_copy
from opspec.runtime.sim import Memory, launch, load


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
@pytest.mark.parametrize(
    "view", [lambda a: a.T, lambda a: a[::-1, 1::2], lambda a: a[1:, :, :2], lambda a: a[2, 3, 1, ...]]
)
def test_the_copy_kernel_makes_any_view_dense(dtype, view):
    room = np.arange(120).astype(dtype).reshape(5, 6, 4)
    source, target, memory = NUMPY.view(view(room)), np.empty(view(room).shape, dtype), Memory()
    start = memory.map("room", room, "input") + source.address - room.ctypes.data
    moved = type(source)(start, source.shape, source.strides, source.format, 0)
    grid, parameters = strided_copy.arrange(
        moved, moved.dense(memory.map("target", target, "output"), source.shape, source.format, 0)
    )
    launch(load(strided_copy.ptx()), strided_copy.SYMBOL, grid, strided_copy.BLOCK, 0, parameters, memory)
    memory.finish()
    assert (target == view(room)).all()
