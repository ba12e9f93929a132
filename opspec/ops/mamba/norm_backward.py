"""The gradients of the gated RMS norm."""

import inspect
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.layer_parts import WEIGHT, T, all_aligned, sigmoid, silu_slope, weight_sums
from opspec.ops.mamba.norm_arguments import (
    CHANNELS,
    EXAMPLE,
    GATE,
    GROUP_SIZE,
    GROUPS,
    INPUTS,
    REQUIRES,
    ROWS,
    VECTOR,
    group_means,
    sharing,
)
from opspec.spec.arguments import Argument, Tensor
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SM_COUNT, Param, given

SM_THREADS = Param("SM_THREADS", (384, 512, 640, 768), default=640)  # how many an SM holds, in one wave of blocks
# With 8 elements a thread needs 96 registers, which an SM has for 640 threads. Wider groups must hold more in fewer.
_WIDE = GROUP_SIZE > 8 * 640


def _variants(**grad_z: Size) -> list[Variant]:
    def variant(name: str, items: Size, when: Size = True) -> Variant:
        threads, sets, define = sharing(items, where(_WIDE, 16, 8))
        resident = maximum(SM_THREADS // (threads * sets), 1)
        parts = minimum(ROWS, maximum(SM_COUNT * resident * sets // maximum(GROUPS, 1), 1))
        main = Kernel(
            "mamba/norm/backward.cu.j2",
            grid=ceil_div(parts * GROUPS, sets),
            block=threads * sets,
            min_blocks=resident,
            define=define | grad_z | {"RECOMPUTE": _WIDE},
        )
        sums, scratch = weight_sums(parts, 1, CHANNELS)
        return Variant(name, [main, sums], when=when, scratch=scratch, define={"PARTS": parts})

    whole = all_aligned("x", "weight", "grad_y", "grad_x", "grad_z", optional=("z", "bias"))
    return [variant("vectorised", VECTOR, whole & (GROUP_SIZE % VECTOR == 0)), variant("portable", 1)]


_INPUTS: dict[str, Argument] = {"grad_y": Tensor(T, ROWS, CHANNELS, strided=True), **INPUTS}
_GRAD_X = {"grad_x": Tensor(T, ROWS, CHANNELS)}
_OTHER_GRADIENTS = {name: Tensor(WEIGHT, CHANNELS, optional=True) for name in ("grad_weight", "grad_bias")}


@op(
    inputs=_INPUTS,
    outputs={**_GRAD_X, "grad_z": Tensor(GATE, ROWS, CHANNELS, optional=True), **_OTHER_GRADIENTS},
    variants=_variants(grad_z_stride0=CHANNELS),
    requires=REQUIRES,
    example=EXAMPLE,
)
def gated_rms_norm_rows_backward(
    grad_y: np.ndarray,
    x: np.ndarray,
    z: np.ndarray | None,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    group_size: int,
    eps: float = 1e-5,
    norm_before_gate: bool = False,
) -> tuple[np.ndarray, ...]:
    """The gradients of the gated RMS norm's x, z, weight and bias. That of an absent input is empty."""
    dy, x, weight = (array.astype(np.float64) for array in (grad_y, x, weight))
    gate = 1 if z is None else z.astype(np.float64) * sigmoid(z.astype(np.float64))
    values, delta = (x, dy * gate) if norm_before_gate else (x * gate, dy)
    scale = 1 / np.sqrt(group_means(values * values, group_size) + eps)
    normalised = values * scale
    grad_values = scale * (delta * weight - normalised * group_means(delta * weight * normalised, group_size))
    if norm_before_gate:
        grad_x, grad_gate = grad_values, dy * (normalised * weight + (0 if bias is None else bias.astype(np.float64)))
    else:
        grad_x, grad_gate = grad_values * gate, grad_values * x
    grad_z = grad_gate[:0] if z is None else grad_gate * silu_slope(z.astype(np.float64))
    return grad_x, grad_z, (delta * normalised).sum(axis=0), delta.sum(axis=0)[: 0 if bias is None else None]


@op(
    inputs={"grad_z": Tensor(GATE, ROWS, CHANNELS, strided=True, inplace=True), **_INPUTS},
    outputs={**_GRAD_X, **_OTHER_GRADIENTS},
    variants=_variants(has_grad_z=True),
    requires=[*REQUIRES, (given("z"), "There must be a z for grad_z to be the gradient of")],
    example=EXAMPLE,
)
def gated_rms_norm_rows_backward_into(
    grad_z: np.ndarray,
    grad_y: np.ndarray,
    x: np.ndarray,
    z: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    group_size: int,
    eps: float = 1e-5,
    norm_before_gate: bool = False,
) -> tuple[np.ndarray, ...]:
    """As `gated_rms_norm_rows_backward`, but z's gradient overwrites `grad_z`, perhaps a slice of a wider array."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "grad_z"}
    grad_x, grad_z[...], *others = inspect.unwrap(gated_rms_norm_rows_backward)(**arguments)
    return grad_x, *others
