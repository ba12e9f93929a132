"""Mamba-2's scan over heads and groups, in the chunked form of Dao and Gu's state space duality."""

import itertools
import math
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.ssd_variants import (
    BATCH,
    BOUNDS,
    GROUPS,
    HEAD_DIM,
    HEADS,
    LENGTH,
    PACKED,
    SEQUENCES,
    STATE_DIM,
    VARIANTS,
    T,
)
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Flag, Scalar, Tensor
from opspec.spec.domains import Offsets, Values
from opspec.spec.formats import f32, i32, i64
from opspec.spec.symbols import DType, Maybe


def _recurrence(
    x: np.ndarray,
    dt: np.ndarray,
    A: np.ndarray,
    B: np.ndarray,
    C: np.ndarray,
    D: np.ndarray | None,
    dt_bias: np.ndarray | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    initial_state: np.ndarray | None,
    cu_seqlens: np.ndarray | None,
    magnitudes: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The ungated outputs and the final states, in f64. With `magnitudes`, every term counts as its absolute value."""

    def wide(array: np.ndarray) -> np.ndarray:
        return np.abs(array.astype(np.float64)) if magnitudes else array.astype(np.float64)

    batch, length, heads, channels = x.shape
    step = dt.astype(np.float64) + (0 if dt_bias is None else dt_bias.astype(np.float64))
    step = np.minimum(np.maximum(np.logaddexp(step, 0) if dt_softplus else step, dt_limit[0]), dt_limit[1])
    decay, step, x = np.exp(step * A.astype(np.float64)), wide(step), wide(x)
    B, C = (wide(array).repeat(heads // array.shape[2], axis=2) for array in (B, C))
    skip = 0 if D is None else wide(D).reshape(heads, -1)
    if cu_seqlens is None:
        spans = [(row, range(length)) for row in range(batch)]
    else:
        spans = [(0, range(*ends)) for ends in itertools.pairwise(cu_seqlens.clip(0, length))]

    y = np.zeros(x.shape)
    states = np.zeros((len(spans), heads, channels, B.shape[3])) if initial_state is None else wide(initial_state)
    for h, (row, tokens) in zip(states, spans, strict=True):
        for t in tokens:
            h *= decay[row, t, :, None, None]
            h += (step[row, t, :, None] * x[row, t])[:, :, None] * B[row, t, :, None, :]
            y[row, t] = (h @ C[row, t, :, :, None])[..., 0] + skip * x[row, t]
    return y, states


def _silu(z: np.ndarray | None) -> np.ndarray | float:
    return 1.0 if z is None else z.astype(np.float64) * np.exp(-np.logaddexp(-z.astype(np.float64), 0))


def _error_bound(result: int) -> Within:
    """Tensor cores take operands rounded to x's dtype, so each term is off by a few roundings, or by an underflow."""

    def bound(expected: np.ndarray, *, A: np.ndarray, z: np.ndarray | None, **arguments: Any) -> np.ndarray:
        x, B, C = (np.abs(arguments[name].astype(np.float64)) for name in ("x", "B", "C"))
        rounding, underflow = {"float16": (2**-9, 2**-19), "bfloat16": (2**-7, 2**-100)}.get(
            arguments["x"].dtype.name, (2**-19, 2**-100)
        )
        # A decay's relative error grows with its exponent; the square root of the decay covers that.
        terms = _recurrence(A=A.astype(np.float64) / 2, magnitudes=True, **arguments)[result]
        lost = underflow * (1 + B.max(initial=0))
        if result == 1:
            return np.asarray(rounding * terms + lost)
        lost = lost * C.sum(axis=-1).max(initial=0) + underflow * x.max(initial=0)
        return np.asarray((rounding * terms + lost) * np.abs(_silu(z)))

    return Within(bound=bound)


_ACTIVATIONS = Values(scales=(0.05, 2))  # so that f16 operands stay in range
_STEPS = Values(scales=(0.01, 4))


@op(
    inputs={
        "x": Tensor(T, BATCH, LENGTH, HEADS, HEAD_DIM, strided=True, values=_ACTIVATIONS),
        "dt": Tensor(DType("DT", f32, T), BATCH, LENGTH, HEADS, strided=True, values=_STEPS),
        "A": Tensor(DType("AT", f32, T), HEADS, values=Values(high=0, scales=(0.001, 30))),
        "B": Tensor(T, BATCH, LENGTH, GROUPS, STATE_DIM, strided=True, values=_ACTIVATIONS),
        "C": Tensor(T, BATCH, LENGTH, GROUPS, STATE_DIM, strided=True, values=_ACTIVATIONS),
        "D": Tensor(DType("SKIP", f32, T), HEADS, Maybe(HEAD_DIM), optional=True, values=_ACTIVATIONS),
        "z": Tensor(T, BATCH, LENGTH, HEADS, HEAD_DIM, optional=True, strided=True, values=_ACTIVATIONS),
        "dt_bias": Tensor(DType("BIAS", f32, T), HEADS, optional=True, values=Values(scales=(0.01, 1))),
        "dt_softplus": Flag(),
        "dt_limit": Scalar(f32, count=2, values=Values(0, 10, scales=(0.01, 4))),
        "initial_state": Tensor(f32, SEQUENCES, HEADS, HEAD_DIM, STATE_DIM, optional=True, values=_ACTIVATIONS),
        "cu_seqlens": Tensor(DType("INDEX", i32, i64), BOUNDS, optional=True, values=Offsets(LENGTH, padded=True)),
    },
    outputs={
        "y": Tensor(T, BATCH, LENGTH, HEADS, HEAD_DIM),
        "final_state": Tensor(f32, SEQUENCES, HEADS, HEAD_DIM, STATE_DIM),
    },
    variants=VARIANTS,
    requires=[
        (HEADS % GROUPS == 0, "Each group serves the same number of heads"),
        (~PACKED | (BATCH == 1), "Packed sequences come as one row"),
        (~PACKED | (BOUNDS > 1) | (LENGTH == 0), "cu_seqlens must hold a sequence for the tokens"),
    ],
    compare={"y": _error_bound(0), "final_state": _error_bound(1)},
    flops=4 * BATCH * LENGTH * HEADS * HEAD_DIM * STATE_DIM,
    example={"BATCH": 1, "LENGTH": 16384, "HEADS": 80, "HEAD_DIM": 64, "GROUPS": 1, "STATE_DIM": 128},
)
def ssd_scan(
    x: np.ndarray,
    dt: np.ndarray,
    A: np.ndarray,
    B: np.ndarray,
    C: np.ndarray,
    D: np.ndarray | None = None,
    *,
    z: np.ndarray | None = None,
    dt_bias: np.ndarray | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: np.ndarray | None = None,
    cu_seqlens: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Scan each sequence with `h = exp(δ A) h + δ x B` and `y = C·h + D x`; return `y` and the final states `h`.

    `δ = clamp(softplus(dt + dt_bias), *dt_limit)`, the softplus only with `dt_softplus`. With `z`, `y` is multiplied
    by `silu(z)`. Head `i` uses group `i // (HEADS / GROUPS)`. With `cu_seqlens`, the one row holds independent
    sequences between those offsets, each with its own state; tokens before the first or after the last give zeros.
    """
    y, states = _recurrence(x, dt, A, B, C, D, dt_bias, dt_softplus, dt_limit, initial_state, cu_seqlens)
    return y * _silu(z), states
