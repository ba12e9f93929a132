"""A decoding step of Mamba-2 that keeps recent tokens beside the state, and so seldom writes the state."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.deferred_kernels import (
    BATCH,
    BOUNDS,
    CAPACITY,
    FLUSH_KERNELS,
    FLUSHED,
    HEAD_DIM,
    HEADS,
    PACKED,
    SLOTS,
    STATE_DIM,
    STEP_KERNELS,
    STEP_SCRATCH,
    STEPPED,
    TOKENS,
)
from opspec.ops.mamba.ssd_step import BC, GROUPS, STATE
from opspec.ops.mamba.step_variants import RATES, T
from opspec.spec.arguments import Flag, Scalar, Tensor
from opspec.spec.domains import Indices, Offsets, Values
from opspec.spec.expr import Size
from opspec.spec.formats import f32, i32, i64
from opspec.spec.symbols import DType, Maybe, given

_STATE = Tensor(STATE, SLOTS, HEADS, HEAD_DIM, STATE_DIM, inplace=True, strided=True)
_COUNTS = Tensor(i32, SLOTS, 2, inplace=True, strided=True, values=Indices(CAPACITY // 2 + 2, stray=True))
_A = Tensor(DType("RATE", f32, T), HEADS, values=RATES)
_WHOLE_GROUPS = (HEADS % GROUPS == 0, "Each group serves the same number of heads")
_EXAMPLE = {"SLOTS": 128, "HEADS": 80, "HEAD_DIM": 64, "STATE_DIM": 128, "GROUPS": 1, "CAPACITY": 16}


def _caches(inplace: bool) -> dict[str, Tensor]:
    return {
        "x_cache": Tensor(T, SLOTS, HEADS, CAPACITY, HEAD_DIM, inplace=inplace, strided=True),
        "dt_cache": Tensor(f32, SLOTS, HEADS, CAPACITY, inplace=inplace, strided=True, values=Values(low=0.0)),
        "B_cache": Tensor(BC, SLOTS, GROUPS, CAPACITY, STATE_DIM, inplace=inplace, strided=True),
    }


def _for_each_sequence(sequences: Size, named: Size) -> dict[str, Tensor | Scalar]:
    return {
        "slots": Tensor(
            DType("INDEX", i32, i64), named, optional=True, values=Indices(SLOTS, distinct=True, stray=True)
        ),
        "pad_slot": Scalar(i64, values=Values(-1, 2)),
        "accepted": Tensor(DType("ACCEPTED", i32, i64), sequences, optional=True, values=Indices(CAPACITY, stray=True)),
    }


def _live(
    counts: np.ndarray, capacity: int, slots: Iterable[int] | None, pad_slot: int, accepted: np.ndarray | None
) -> Iterator[tuple[int, int, int]]:
    """Each sequence that is not padding, its slot, and how many of its cached tokens stand."""
    for sequence, slot in enumerate(range(len(counts)) if slots is None else slots):
        if slots is None or (slot != pad_slot and 0 <= slot < len(counts)):
            earlier = min(max(int(counts[slot, 0]), 0), capacity)
            latest = counts[slot, 1] if accepted is None else min(counts[slot, 1], accepted[sequence])
            yield sequence, slot, min(earlier + max(int(latest), 0), capacity)


def _advance(h: np.ndarray, x: np.ndarray, step: np.ndarray, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """One sequence's state after one token, in f64."""
    x, step, A, B = (v.astype(np.float64) for v in (x, step, A, B))
    B = B.repeat(len(x) // len(B), axis=0)
    after: np.ndarray = np.exp(step * A)[:, None, None] * h + (step[:, None] * x)[..., None] * B[:, None]
    return after


def _folded(h: np.ndarray, x: np.ndarray, steps: np.ndarray, A: np.ndarray, B: np.ndarray, kept: int) -> np.ndarray:
    """One sequence's state after the first `kept` tokens of its cache."""
    h = h.astype(np.float64)
    for token in range(kept):
        h = _advance(h, x[:, token], steps[:, token], A, B[:, token])
    return h


@op(
    inputs={
        "state": _STATE,
        **_caches(inplace=True),
        "counts": _COUNTS,
        "x": Tensor(T, TOKENS, HEADS, HEAD_DIM, strided=True),
        "dt": Tensor(DType("DT", f32, T), TOKENS, HEADS, strided=True),
        "A": _A,
        "B": Tensor(BC, TOKENS, GROUPS, STATE_DIM, strided=True),
        "C": Tensor(BC, TOKENS, GROUPS, STATE_DIM, strided=True),
        "D": Tensor(DType("SKIP", f32, T), HEADS, Maybe(HEAD_DIM), optional=True),
        "z": Tensor(T, TOKENS, HEADS, HEAD_DIM, strided=True, optional=True),
        "dt_bias": Tensor(DType("BIAS", f32, T), HEADS, optional=True),
        "dt_softplus": Flag(),
        "dt_limit": Scalar(f32, count=2, values=Values(low=0.0)),
        "cu_seqlens": Tensor(DType("OFFSET", i32, i64), BOUNDS, optional=True, values=Offsets(TOKENS, padded=True)),
        **_for_each_sequence(STEPPED, STEPPED),
    },
    outputs={"y": Tensor(T, TOKENS, HEADS, HEAD_DIM)},
    kernels=STEP_KERNELS,
    scratch=STEP_SCRATCH,
    requires=[
        _WHOLE_GROUPS,
        (given("slots") | (SLOTS == STEPPED), "Without slots, state needs one row for each sequence"),
        (~PACKED | (BOUNDS > 1) | (TOKENS == 0), "cu_seqlens must hold a sequence for the tokens"),
    ],
    flops=4 * TOKENS * HEADS * HEAD_DIM * STATE_DIM,
    bytes_moved=HEADS * HEAD_DIM * (STEPPED * STATE_DIM * STATE.size + 3 * TOKENS * T.size),
    example=_EXAMPLE | {"TOKENS": 128, "BOUNDS": 129},
)
def ssd_deferred_step(
    state: Any,
    x_cache: Any,
    dt_cache: Any,
    B_cache: Any,
    counts: Any,
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    *,
    z: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    cu_seqlens: Any = None,
    slots: Any = None,
    pad_slot: int = -1,
    accepted: Any = None,
) -> np.ndarray:
    """Return `ssd_step`'s y for each new token, but put the token into its slot's cache and leave `state` as it is.

    A slot's true state is `state` advanced by its cached tokens. `counts[slot]` holds two numbers: the tokens cached
    by earlier calls, and by the latest. Zeros are an empty cache. With `accepted`, only that many of the latest call's
    tokens are kept. If the new tokens do not fit, the kept ones are first applied to `state` and leave the cache.

    Each row of `x` is a sequence with one new token, unless `cu_seqlens` gives each sequence's rows. Rows outside
    every sequence give zeros. A sequence with more than CAPACITY new tokens gives NaN and changes nothing.
    """
    capacity = dt_cache.shape[2]
    step = dt.astype(np.float64) + (0 if dt_bias is None else dt_bias.astype(np.float64))
    step = np.clip(np.logaddexp(0, step) if dt_softplus else step, *dt_limit)
    spans = list(itertools.pairwise(range(len(x) + 1) if cu_seqlens is None else cu_seqlens.clip(0, len(x))))
    y = np.zeros(x.shape)
    for sequence, slot, kept in _live(counts, capacity, slots, pad_slot, accepted):
        tokens = range(*spans[sequence])
        if len(tokens) > capacity:
            y[tokens] = np.nan
            continue
        h = _folded(state[slot], x_cache[slot], dt_cache[slot], A, B_cache[slot], kept)
        if kept + len(tokens) > capacity:
            state[slot], kept = h, 0
        counts[slot] = kept, len(tokens)
        for place, t in enumerate(tokens, kept):
            x_cache[slot, :, place], dt_cache[slot, :, place], B_cache[slot, :, place] = x[t], step[t], B[t]
            h = _advance(h, x[t], step[t], A, B[t])
            y[t] = (h * C[t].astype(np.float64).repeat(len(h) // len(C[t]), axis=0)[:, None]).sum(axis=-1)
            if D is not None:
                y[t] += D.reshape(len(h), -1).astype(np.float64) * x[t].astype(np.float64)
            if z is not None:
                gate = z[t].astype(np.float64)
                y[t] *= gate * np.exp(-np.logaddexp(0, -gate))
    return y


@op(
    inputs={
        "state": _STATE,
        **_caches(inplace=False),
        "counts": _COUNTS,
        "A": _A,
        **_for_each_sequence(FLUSHED, BATCH),
    },
    outputs={},
    kernels=FLUSH_KERNELS,
    requires=[_WHOLE_GROUPS],
    example=_EXAMPLE | {"BATCH": 128},
)
def ssd_flush(
    state: Any,
    x_cache: Any,
    dt_cache: Any,
    B_cache: Any,
    counts: Any,
    A: Any,
    *,
    slots: Any = None,
    pad_slot: int = -1,
    accepted: Any = None,
) -> None:
    """Fold the tokens that `ssd_deferred_step` has cached into `state`, and empty the caches.

    It takes every slot, or those in `slots`. With `accepted`, only that many of each latest call's tokens are folded.
    """
    for _, slot, kept in _live(counts, dt_cache.shape[2], slots, pad_slot, accepted):
        state[slot] = _folded(state[slot], x_cache[slot], dt_cache[slot], A, B_cache[slot], kept)
        counts[slot] = 0
