"""The sizes and arguments that `ssd_scan` and its backward share."""

import numpy as np

from opspec.spec.arguments import Argument, Flag, Scalar, Tensor
from opspec.spec.domains import Offsets, Values
from opspec.spec.expr import Size, where
from opspec.spec.formats import bf16, f16, f32, i32, i64
from opspec.spec.symbols import Dim, DType, Maybe, aligned, given

BATCH = Dim("BATCH", fuzz_max=2)
LENGTH = Dim("LENGTH", max=2**31 - 256, edges=(16, 64), fuzz_max=520)
HEADS = Dim("HEADS", min=1, fuzz_max=4)
GROUPS = Dim("GROUPS", min=1, fuzz_max=2)
HEAD_DIM = Dim("HEAD_DIM", static=True, min=1, max=2**15, edges=(16, 64), fuzz_max=80)
STATE_DIM = Dim("STATE_DIM", static=True, min=1, max=2**14, edges=(16, 64), fuzz_max=136)
BOUNDS = Dim("BOUNDS", min=1, fuzz_max=4)
T = DType("T", bf16, f16, f32)
DT = DType("DT", f32, T)
STATE = DType("STATE", f32, bf16, f16)
INDEX = DType("INDEX", i32, i64)

PACKED = given("cu_seqlens")
SEQUENCES = where(PACKED, BOUNDS - 1, BATCH)
CHANNELS = where(HEAD_DIM <= 16, 16, where(HEAD_DIM <= 32, 32, 64))  # of a slice: the part of a head taken at once

X_SHAPE = (BATCH, LENGTH, HEADS, HEAD_DIM)
B_SHAPE = (BATCH, LENGTH, GROUPS, STATE_DIM)
STATE_SHAPE = (SEQUENCES, HEADS, HEAD_DIM, STATE_DIM)
ACTIVATIONS = Values(scales=(0.05, 2))  # so that f16 operands stay in range
_SEQUENCE_NUMBERS = Values(0, 5, shape=lambda drawn, rng, sizes: np.sort(drawn, axis=-1))

INPUTS: dict[str, Argument] = {
    "x": Tensor(T, *X_SHAPE, strided=True, values=ACTIVATIONS),
    "dt": Tensor(DT, BATCH, LENGTH, HEADS, strided=True, values=Values(scales=(0.01, 4))),
    "A": Tensor(DType("AT", f32, T), HEADS, values=Values(high=0, scales=(0.001, 30))),
    "B": Tensor(T, *B_SHAPE, strided=True, values=ACTIVATIONS),
    "C": Tensor(T, *B_SHAPE, strided=True, values=ACTIVATIONS),
    "D": Tensor(DType("SKIP", f32, T), HEADS, Maybe(HEAD_DIM), optional=True, values=ACTIVATIONS),
    "z": Tensor(T, *X_SHAPE, optional=True, strided=True, values=ACTIVATIONS),
    "dt_bias": Tensor(DType("BIAS", f32, T), HEADS, optional=True, values=Values(scales=(0.01, 1))),
    "dt_softplus": Flag(),
    "dt_limit": Scalar(f32, count=2, values=Values(0, 10, scales=(0.01, 4))),
    "initial_state": Tensor(STATE, *STATE_SHAPE, optional=True, values=ACTIVATIONS),
    "cu_seqlens": Tensor(INDEX, BOUNDS, optional=True, values=Offsets(LENGTH, padded=True)),
    "seq_idx": Tensor(INDEX, BATCH, LENGTH, optional=True, values=_SEQUENCE_NUMBERS),
}

SHAPE_REQUIRES = [
    (HEADS % GROUPS == 0, "Each group serves the same number of heads"),
    (~PACKED | (BATCH == 1), "Packed sequences come as one row"),
    (~PACKED | (BOUNDS > 1) | (LENGTH == 0), "cu_seqlens must hold a sequence for the tokens"),
]
REQUIRES = [
    *SHAPE_REQUIRES,
    (~(PACKED & given("seq_idx")), "Sequences are marked by cu_seqlens or by seq_idx, not by both"),
]


def rows_aligned(*others: str) -> Size:
    """The condition that each row of x, B, C, z and these other arrays is a whole number of aligned 16-byte runs."""
    condition = (HEAD_DIM % 8 == 0) & (STATE_DIM * T.size % 16 == 0) & (~given("z") | aligned("z", 16))
    for name in ("x", "B", "C", *others):
        condition &= aligned(name, 16)
    return condition
