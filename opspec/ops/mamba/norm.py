"""The gated RMS norm that follows Mamba-2's scan."""

import math
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.operation import op
from opspec.ops.composition import on_behalf
from opspec.ops.mamba.layer_parts import T, all_aligned, sigmoid
from opspec.ops.mamba.norm_arguments import (
    CHANNELS,
    EXAMPLE,
    GROUP_SIZE,
    GROUPS,
    INPUTS,
    REQUIRES,
    ROWS,
    VECTOR,
    group_means,
    sharing,
)
from opspec.ops.mamba.norm_backward import gated_rms_norm_rows_backward
from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Param

THREAD_BYTES = Param("THREAD_BYTES", (16, 32, 64), default=16)


def _variant(name: str, items: Size, when: Size = True) -> Variant:
    threads, sets, define = sharing(items, THREAD_BYTES // T.size)
    kernel = Kernel("mamba/norm/forward.cu.j2", grid=ceil_div(ROWS * GROUPS, sets), block=threads * sets)
    return Variant(name, [kernel], when=when, define=define)


_WHOLE_VECTORS = (GROUP_SIZE % VECTOR == 0) & all_aligned("x", "weight", "y", optional=("z", "bias"))


@op(
    inputs=INPUTS,
    outputs={"y": Tensor(T, ROWS, CHANNELS)},
    variants=[_variant("vectorised", VECTOR, _WHOLE_VECTORS), _variant("portable", 1)],
    backward=gated_rms_norm_rows_backward,
    requires=REQUIRES,
    example=EXAMPLE,
)
def gated_rms_norm_rows(
    x: np.ndarray,
    z: np.ndarray | None,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    group_size: int,
    eps: float = 1e-5,
    norm_before_gate: bool = False,
) -> np.ndarray:
    """`gated_rms_norm` for a 2-D `x`, with an explicit `group_size`."""
    gate = 1 if z is None else z.astype(np.float64) * sigmoid(z.astype(np.float64))
    values = x.astype(np.float64) * (1 if norm_before_gate else gate)
    y = values / np.sqrt(group_means(values * values, group_size) + eps) * weight.astype(np.float64)
    if bias is not None:
        y = y + bias.astype(np.float64)
    return np.asarray(y * gate if norm_before_gate else y)


def gated_rms_norm(
    x: Any,
    z: Any,
    weight: Any,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
) -> Any:
    """With `v = x * silu(z)`, return `v / sqrt(mean(v²) + eps) * weight + bias`; each mean is over one group.

    `x` and `z` are `[..., channels]`, and `z` may be None. A group is `group_size` neighbouring channels, or all of
    them. With `norm_before_gate`, `x` is normalised and the gate comes last. Slices of a wider array are not copied.
    """
    shape = tuple(getattr(x, "shape", ()))
    if not shape:
        raise ArgumentError("gated_rms_norm: x must be an array with at least one axis.")
    if z is not None and tuple(getattr(z, "shape", shape)) != shape:
        raise ArgumentError(f"gated_rms_norm: z has shape {list(z.shape)}, expected x's, {list(shape)}.")
    if len(shape) != 2:
        x, z = (v.reshape(math.prod(shape[:-1]), shape[-1]) if hasattr(v, "reshape") else v for v in (x, z))
    size = max(shape[-1], 1) if group_size is None else group_size
    options = {"group_size": size, "eps": eps, "norm_before_gate": norm_before_gate}
    y = on_behalf("gated_rms_norm", gated_rms_norm_rows, x, z, weight, bias, **options)
    return y if len(shape) == 2 else y.reshape(shape)
