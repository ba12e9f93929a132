"""One token of Mamba-2's recurrence over heads and groups."""

import math
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.step_variants import BATCH, RATES, TOO_MANY_ROWS, T, step_variants
from opspec.spec.arguments import Flag, Scalar, Tensor
from opspec.spec.domains import Indices, Values
from opspec.spec.formats import bf16, f16, f32, i32, i64
from opspec.spec.symbols import Dim, DType, Maybe, given

SLOTS = Dim("SLOTS", fuzz_max=4)
HEADS = Dim("HEADS", fuzz_max=6)
GROUPS = Dim("GROUPS", min=1, fuzz_max=3)
HEAD_DIM = Dim("HEAD_DIM", static=True, min=1, edges=(4,), fuzz_max=20)
HEAD_STATE_DIM = Dim("STATE_DIM", static=True, min=1, edges=(8, 128), fuzz_max=140)
STATE = DType("STATE", f32, bf16, f16)
BC = DType("BC", T, f32)


@op(
    inputs={
        "state": Tensor(STATE, SLOTS, HEADS, HEAD_DIM, HEAD_STATE_DIM, inplace=True, strided=True),
        "x": Tensor(T, BATCH, HEADS, HEAD_DIM, strided=True),
        "dt": Tensor(DType("DT", f32, T), BATCH, HEADS, strided=True),
        "A": Tensor(DType("RATE", f32, T), HEADS, values=RATES),
        "B": Tensor(BC, BATCH, GROUPS, HEAD_STATE_DIM, strided=True),
        "C": Tensor(BC, BATCH, GROUPS, HEAD_STATE_DIM, strided=True),
        "D": Tensor(DType("SKIP", f32, T), HEADS, Maybe(HEAD_DIM), optional=True),
        "z": Tensor(T, BATCH, HEADS, HEAD_DIM, strided=True, optional=True),
        "dt_bias": Tensor(DType("BIAS", f32, T), HEADS, optional=True),
        "dt_softplus": Flag(),
        "dt_limit": Scalar(f32, count=2, values=Values(low=0.0)),
        "slots": Tensor(
            DType("INDEX", i32, i64), BATCH, optional=True, values=Indices(SLOTS, distinct=True, stray=True)
        ),
        "pad_slot": Scalar(i64, values=Values(-1, 2)),
    },
    outputs={"y": Tensor(T, BATCH, HEADS, HEAD_DIM)},
    variants=step_variants(
        "mamba/step/ssd.cu.j2",
        BATCH * HEADS,
        HEAD_DIM,
        HEAD_STATE_DIM,
        STATE.size,
        most_rows=4,
        pdl=True,
        HEADS_PER_GROUP=HEADS // GROUPS,
    ),
    requires=[
        (HEADS % GROUPS == 0, "Each group serves the same number of heads"),
        (given("slots") | (SLOTS == BATCH), "Without slots, state needs one row for each row of x"),
        (BATCH * HEADS * HEAD_DIM <= 2**31, TOO_MANY_ROWS),
    ],
    flops=6 * BATCH * HEADS * HEAD_DIM * HEAD_STATE_DIM,
    bytes_moved=2 * BATCH * HEADS * HEAD_DIM * (HEAD_STATE_DIM * STATE.size + T.size),
    example={"BATCH": 128, "SLOTS": 128, "HEADS": 80, "HEAD_DIM": 64, "STATE_DIM": 128, "GROUPS": 1},
)
def ssd_step(
    state: Any,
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
    slots: Any = None,
    pad_slot: int = -1,
) -> np.ndarray:
    """Take each head's `state` through one token, in place, and return y.

    `step = clamp(softplus(dt + dt_bias), *dt_limit)`, the softplus only with `dt_softplus`. Head `h` uses group
    `h // (HEADS / GROUPS)` of `B` and `C`. With `z`, y is multiplied by `silu(z)`. With `slots`, all distinct,
    row `b` uses `state[slots[b]]`; a slot equal to `pad_slot` or out of range gives zeros and changes nothing.
    """
    x, dt, A, B, C = (np.asarray(v, np.float64) for v in (x, dt, A, B, C))
    B, C = (v.repeat(x.shape[1] // v.shape[1], axis=1)[:, :, None] for v in (B, C))
    step = dt if dt_bias is None else dt + dt_bias.astype(np.float64)
    step = np.clip(np.logaddexp(0, step) if dt_softplus else step, *dt_limit)
    rows = own = np.arange(len(x))
    if slots is not None:
        rows = np.flatnonzero((slots != pad_slot) & (slots >= 0) & (slots < len(state)))
        own = slots[rows]
    h = np.exp(step[rows] * A)[..., None, None] * state[own].astype(np.float64)
    h += (step[rows, :, None] * x[rows])[..., None] * B[rows]
    y = np.zeros(x.shape)
    state[own], y[rows] = h, (h * C[rows]).sum(axis=-1)
    if D is not None:
        y[rows] += (D if D.ndim == 2 else D[:, None]).astype(np.float64) * x[rows]
    if z is not None:
        gate = z[rows].astype(np.float64)
        y[rows] *= gate * np.exp(-np.logaddexp(0, -gate))
    return y
