"""The gradients of `ssd_scan`."""

import math

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.ssd_accuracy import gradient_bound
from opspec.ops.mamba.ssd_arguments import (
    ACTIVATIONS,
    B_SHAPE,
    BATCH,
    DT,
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
from opspec.ops.mamba.ssd_backward_variants import VARIANTS
from opspec.ops.mamba.ssd_reference import Recurrence
from opspec.spec.arguments import Tensor
from opspec.spec.formats import f32

_GRADIENTS = {
    "x": Tensor(T, *X_SHAPE),
    "dt": Tensor(DT, BATCH, LENGTH, HEADS),
    "A": Tensor(f32, HEADS),
    "B": Tensor(T, *B_SHAPE),
    "C": Tensor(T, *B_SHAPE),
    "D": Tensor(f32, HEADS, HEAD_DIM, optional=True),
    "z": Tensor(T, *X_SHAPE, optional=True),
    "dt_bias": Tensor(f32, HEADS, optional=True),
    "initial_state": Tensor(f32, *STATE_SHAPE, optional=True),
}


@op(
    inputs={
        "grad_y": Tensor(T, *X_SHAPE, strided=True, values=ACTIVATIONS),
        **INPUTS,
        "grad_final_state": Tensor(f32, *STATE_SHAPE, optional=True, values=ACTIVATIONS),
    },
    outputs={f"grad_{name}": tensor for name, tensor in _GRADIENTS.items()},
    variants=VARIANTS,
    requires=REQUIRES,
    compare={f"grad_{name}": gradient_bound(name) for name in _GRADIENTS},
    flops=10 * BATCH * LENGTH * HEADS * HEAD_DIM * STATE_DIM,
    example={"BATCH": 1, "LENGTH": 4096, "HEADS": 80, "HEAD_DIM": 64, "GROUPS": 1, "STATE_DIM": 128},
)
def ssd_scan_backward(
    grad_y: np.ndarray,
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
    grad_final_state: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:
    """The gradients of `ssd_scan`'s x, dt, A, B, C, D, z, dt_bias and initial_state, from those of its results.

    The gradient of an absent input is empty. That of `D` has a value for each channel, even if `D` has not.
    """
    arguments = dict(locals())
    gradients = Recurrence(**arguments).gradients()
    return tuple(gradients[name][: 0 if arguments[name] is None else None] for name in _GRADIENTS)
