"""The sizes and arguments of `causal_conv1d` and its backward, and the sequences that they describe."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opspec.ops.mamba.layer_parts import WEIGHT, T
from opspec.spec.arguments import Argument, Flag, Tensor
from opspec.spec.domains import Offsets, Values
from opspec.spec.expr import ceil_div, where
from opspec.spec.formats import f32, i32, i64
from opspec.spec.symbols import Dim, DType, given

BATCH = Dim("BATCH", fuzz_max=3)
LENGTH = Dim("LENGTH", max=2**31 - 1024, edges=(4, 32), fuzz_max=300)
CHANNELS = Dim("CHANNELS", edges=(8,), fuzz_max=280)
WIDTH = Dim("WIDTH", static=True, min=2, max=4)
BOUNDS = Dim("BOUNDS", min=1, edges=(32,), fuzz_max=40)
BIAS = DType("BIAS", WEIGHT, f32)
INDEX = DType("INDEX", i32, i64)

PACKED = given("cu_seqlens")
SEQUENCES = where(PACKED, BOUNDS - 1, BATCH)
X_SHAPE = (BATCH, LENGTH, CHANNELS)
STATE_SHAPE = (SEQUENCES, WIDTH - 1, CHANNELS)

FILTER: dict[str, Argument] = {
    "weight": Tensor(WEIGHT, CHANNELS, WIDTH),
    "bias": Tensor(BIAS, CHANNELS, optional=True),
    "silu": Flag(),
}
_SEQUENCE_NUMBERS = Values(-1, 9, shape=lambda drawn, rng, sizes: np.roll(np.sort(drawn), rng.integers(3), axis=-1))
INPUTS: dict[str, Argument] = {
    "x": Tensor(T, *X_SHAPE, strided=True),
    **FILTER,
    "initial_state": Tensor(T, *STATE_SHAPE, optional=True),
    "cu_seqlens": Tensor(INDEX, BOUNDS, optional=True, values=Offsets(LENGTH, padded=True)),
    "seq_idx": Tensor(INDEX, BATCH, LENGTH, optional=True, values=_SEQUENCE_NUMBERS),
}
REQUIRES = [
    (~PACKED | (BATCH == 1), "Packed sequences come as one row"),
    (~(PACKED & given("seq_idx")), "Sequences are marked by cu_seqlens or by seq_idx, not by both"),
    (
        ceil_div(CHANNELS, 32) * (BATCH * ceil_div(LENGTH, 8) + SEQUENCES) < 2**31,
        "One call takes fewer than 2**31 tiles of 8 tokens and 32 channels: split the batch",
    ),
]
EXAMPLE = {"BATCH": 4, "LENGTH": 4096, "CHANNELS": 5376, "WIDTH": 4}


class Sequence(NamedTuple):
    tokens: tuple[int, slice]  # an index into x
    initial: int | None  # its place among the initial states, if it starts from one
    final: int | None

    def inputs(self, x: np.ndarray, initial_state: np.ndarray | None, history: int) -> np.ndarray:
        """Its tokens in f64, after the `history` that come before its start."""
        before = np.zeros((history, x.shape[2]))
        if initial_state is not None and self.initial is not None:
            before = initial_state[self.initial].astype(np.float64)
        return np.concatenate([before, x[self.tokens].astype(np.float64)])


def sequences(x: np.ndarray, cu_seqlens: np.ndarray | None, seq_idx: np.ndarray | None) -> Iterator[Sequence]:
    """The sequences of a call. Tokens that none of them holds are padding."""
    batch, length = x.shape[:2]
    if cu_seqlens is not None:
        for i, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            yield Sequence((0, slice(start, end)), i, i)
        return
    for row in range(batch):
        changes = [] if seq_idx is None else (np.flatnonzero(seq_idx[row, 1:] != seq_idx[row, :-1]) + 1).tolist()
        for start, end in pairwise([0, *changes, length]):
            if seq_idx is None or length == 0 or seq_idx[row, start] >= 0:
                yield Sequence((row, slice(start, end)), row if start == 0 else None, row if end == length else None)


def convolve(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """The result before the activation, for all of `inputs` but the first `WIDTH - 1`."""
    length = len(inputs) - weight.shape[1] + 1
    total = sum(tap * inputs[k : k + length] for k, tap in enumerate(weight.astype(np.float64).T))
    return np.asarray(total if bias is None else total + bias.astype(np.float64))
