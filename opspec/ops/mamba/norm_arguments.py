"""The sizes and arguments of the gated RMS norm and its backward, and how threads share a group."""

from typing import NamedTuple

import numpy as np

from opspec.ops.mamba.layer_parts import WEIGHT, T
from opspec.spec.arguments import Argument, Flag, Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, minimum, where
from opspec.spec.formats import bf16, f16, f32
from opspec.spec.symbols import Dim, DType

ROWS = Dim("ROWS", fuzz_max=40)
CHANNELS = Dim("CHANNELS", fuzz_max=1200)
GROUP_SIZE = Dim("GROUP_SIZE", static=True, min=1, edges=(8, 256), fuzz_max=1200)
GROUPS = CHANNELS // GROUP_SIZE
GATE = DType("GATE", T, bf16, f16, f32)

INPUTS: dict[str, Argument] = {
    "x": Tensor(T, ROWS, CHANNELS, strided=True),
    "z": Tensor(GATE, ROWS, CHANNELS, strided=True, optional=True),
    "weight": Tensor(WEIGHT, CHANNELS),
    "bias": Tensor(WEIGHT, CHANNELS, optional=True),
    "group_size": GROUP_SIZE,
    "eps": Scalar(f32, min=0, values=Values(1e-8, 1e-2)),
    "norm_before_gate": Flag(),
}
REQUIRES = [
    (CHANNELS % GROUP_SIZE == 0, "The last axis must be a whole number of groups"),
    (ROWS * GROUPS < 2**31, "There must be fewer than 2**31 groups in all"),
]
EXAMPLE = {"ROWS": 16384, "CHANNELS": 5120, "GROUP_SIZE": 5120}

VECTOR = 16 // T.size
_SMALL_BLOCK = 128


class Sharing(NamedTuple):
    """How the threads of a block hold groups: see templates/mamba/norm/group.cuh."""

    threads: Size  # for one group
    sets: Size  # groups that a block holds at once
    define: dict[str, Size]


def sharing(items: Size, thread_items: Size) -> Sharing:
    """For vectors of `items` elements, where each thread should hold about `thread_items` of them."""
    wanted = ceil_div(GROUP_SIZE, thread_items)
    threads = minimum(32 * ceil_div(wanted, 32), 1024)
    for fewer in (16, 8, 4, 2, 1):
        threads = where(wanted <= fewer, fewer, threads)
    sets, pieces = where(threads <= 32, _SMALL_BLOCK // threads, 1), ceil_div(GROUP_SIZE, threads * items)
    define = {"THREAD_ITEMS": items, "THREAD_PIECES": pieces, "GROUP_THREADS": threads, "SETS": sets, "GROUPS": GROUPS}
    return Sharing(threads, sets, define)


def group_means(values: np.ndarray, group_size: int) -> np.ndarray:
    """Each element's group's mean."""
    rows, channels = values.shape
    return np.asarray(values.reshape(rows, channels // group_size, group_size).mean(axis=2).repeat(group_size, axis=1))
