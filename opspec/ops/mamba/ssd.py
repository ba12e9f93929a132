"""Mamba-2's scan over heads and groups, in the chunked form of Dao and Gu's state space duality."""

import math

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.ssd_accuracy import scan_bound
from opspec.ops.mamba.ssd_arguments import (
    BATCH,
    HEAD_DIM,
    HEADS,
    INPUTS,
    LENGTH,
    REQUIRES,
    STATE_DIM,
    STATE_SHAPE,
    X_SHAPE,
    T,
)
from opspec.ops.mamba.ssd_backward import ssd_scan_backward
from opspec.ops.mamba.ssd_reference import Recurrence, silu
from opspec.ops.mamba.ssd_variants import VARIANTS
from opspec.spec.arguments import Tensor
from opspec.spec.formats import f32


@op(
    inputs=INPUTS,
    outputs={"y": Tensor(T, *X_SHAPE), "final_state": Tensor(f32, *STATE_SHAPE)},
    variants=VARIANTS,
    backward=ssd_scan_backward,
    requires=REQUIRES,
    compare={"y": scan_bound(0), "final_state": scan_bound(1)},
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
    seq_idx: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Scan each sequence with `h = exp(δ A) h + δ x B` and `y = C·h + D x`; return `y` and the final states `h`.

    `δ = clamp(softplus(dt + dt_bias), *dt_limit)`, the softplus only with `dt_softplus`. With `z`, `y` is multiplied
    by `silu(z)`. Head `i` uses group `i // (HEADS / GROUPS)`. With `cu_seqlens`, the one row holds independent
    sequences between those offsets, each with its own state; tokens before the first or after the last give zeros.
    With `seq_idx`, a row's state is zero again wherever that changes, and its final state is its last sequence's.
    """
    y, states = Recurrence(**locals()).scan()
    return y * silu(z), states
