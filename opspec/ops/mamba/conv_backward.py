"""The gradients of `causal_conv1d`."""

import inspect
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.conv_arguments import (
    BATCH,
    BIAS,
    CHANNELS,
    EXAMPLE,
    INPUTS,
    LENGTH,
    REQUIRES,
    SEQUENCES,
    STATE_SHAPE,
    WIDTH,
    X_SHAPE,
    convolve,
    sequences,
)
from opspec.ops.mamba.layer_parts import WEIGHT, T, all_aligned, silu_slope, weight_sums
from opspec.spec.arguments import Argument, Tensor
from opspec.spec.expr import Size, ceil_div, minimum, where
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Param, given

REACH = Param("REACH", (32, 64, 128), default=64)  # the tokens that a warp reads: its span, and WIDTH - 1 more
UNROLL = Param("UNROLL", (4, 8), default=8)
WARPS = Param("WARPS", (2, 4), default=4)
VECTOR = Param("VECTOR", (2, 4), default=4)
MIN_BLOCKS = Param("MIN_BLOCKS", (3, 4), default=3)  # of four warps, on an SM


def _variants(**grad_x_strides: Size) -> list[Variant]:
    span = REACH - (WIDTH - 1)
    spans = ceil_div(LENGTH, span)
    parts = ceil_div(BATCH * spans, WARPS)
    sums, scratch = weight_sums(parts, WIDTH, CHANNELS)
    initial = Kernel(
        "mamba/conv/initial_gradient.cu.j2",
        grid=where(given("grad_initial_state"), SEQUENCES * ceil_div(CHANNELS, 32), 0),
        block=32,
        define={"THREAD_CHANNELS": 1},
    )

    def variant(name: str, items: Size, when: Size = True) -> Variant:
        strips = ceil_div(CHANNELS, 32 * items)
        sizes = {"THREAD_CHANNELS": items, "STRIPS": strips, "SPAN": span, "SPANS": spans, **grad_x_strides}
        main = Kernel(
            "mamba/conv/backward.cu.j2",
            grid=strips * parts,
            block=32 * WARPS,
            min_blocks=MIN_BLOCKS * 4 // WARPS,
            define=sizes,
        )
        define = {"SEQUENCES": SEQUENCES, "PARTS": parts}
        return Variant(name, [main, sums, initial], when=when, scratch=scratch, define=define, params=[UNROLL])

    items = minimum(VECTOR, 16 // T.size)
    whole = all_aligned("x", "weight", "grad_y", "grad_x", optional=("bias", "initial_state", "grad_final_state"))
    return [variant("vectorised", items, whole & (CHANNELS % items == 0)), variant("portable", 1)]


_INPUTS: dict[str, Argument] = {
    "grad_y": Tensor(T, *X_SHAPE, strided=True),
    **INPUTS,
    "grad_final_state": Tensor(T, *STATE_SHAPE, optional=True),
}
_OTHER_GRADIENTS = {
    "grad_weight": Tensor(WEIGHT, CHANNELS, WIDTH, optional=True),
    "grad_bias": Tensor(BIAS, CHANNELS, optional=True),
    "grad_initial_state": Tensor(T, *STATE_SHAPE, optional=True),
}


@op(
    inputs=_INPUTS,
    outputs={"grad_x": Tensor(T, *X_SHAPE), **_OTHER_GRADIENTS},
    variants=_variants(grad_x_stride0=LENGTH * CHANNELS, grad_x_stride1=CHANNELS),
    requires=REQUIRES,
    example=EXAMPLE,
)
def causal_conv1d_backward(
    grad_y: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    silu: bool = False,
    initial_state: np.ndarray | None = None,
    cu_seqlens: np.ndarray | None = None,
    seq_idx: np.ndarray | None = None,
    grad_final_state: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:
    """The gradients of `causal_conv1d`'s x, weight, bias and initial_state. That of an absent input is empty."""
    history = weight.shape[1] - 1
    grad_x, grad_weight, grad_bias = np.zeros(x.shape), np.zeros(weight.shape), np.zeros(len(weight))
    grad_initial = np.zeros((0 if initial_state is None else len(initial_state), history, len(weight)))
    for sequence in sequences(x, cu_seqlens, seq_idx):
        inputs, delta = sequence.inputs(x, initial_state, history), grad_y[sequence.tokens].astype(np.float64)
        if silu:
            delta = delta * silu_slope(convolve(inputs, weight, bias))
        grad_inputs = np.zeros(inputs.shape)
        if grad_final_state is not None and sequence.final is not None:
            grad_inputs[-history:] = grad_final_state[sequence.final]
        for k, tap in enumerate(weight.astype(np.float64).T):
            grad_inputs[k : k + len(delta)] += tap * delta
            grad_weight[:, k] += (delta * inputs[k : k + len(delta)]).sum(axis=0)
        grad_bias += delta.sum(axis=0)
        grad_x[sequence.tokens] = grad_inputs[history:]
        if initial_state is not None and sequence.initial is not None:
            grad_initial[sequence.initial] = grad_inputs[:history]
    return grad_x, grad_weight, grad_bias[: 0 if bias is None else None], grad_initial


@op(
    inputs={"grad_x": Tensor(T, *X_SHAPE, strided=True, inplace=True), **_INPUTS},
    outputs=_OTHER_GRADIENTS,
    variants=_variants(),
    requires=REQUIRES,
    example=EXAMPLE,
)
def causal_conv1d_backward_into(
    grad_x: np.ndarray,
    grad_y: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    silu: bool = False,
    initial_state: np.ndarray | None = None,
    cu_seqlens: np.ndarray | None = None,
    seq_idx: np.ndarray | None = None,
    grad_final_state: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:
    """As `causal_conv1d_backward`, but x's gradient overwrites `grad_x`, which may be a slice of a wider array."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "grad_x"}
    grad_x[...], *others = inspect.unwrap(causal_conv1d_backward)(**arguments)
    return tuple(others)
