"""The short causal convolution, one filter to a channel, that comes before Mamba-2's scan."""

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.conv_arguments import (
    BATCH,
    CHANNELS,
    EXAMPLE,
    INPUTS,
    LENGTH,
    REQUIRES,
    SEQUENCES,
    STATE_SHAPE,
    X_SHAPE,
    convolve,
    sequences,
)
from opspec.ops.mamba.conv_backward import causal_conv1d_backward
from opspec.ops.mamba.layer_parts import T, all_aligned, sigmoid
from opspec.spec.accuracy import Exact
from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div, minimum
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Param

SPAN = Param("SPAN", (8, 16), default=8)
WARPS = Param("WARPS", (2, 4), default=4)
VECTOR = Param("VECTOR", (4, 8), default=4)


def _variant(name: str, items: Size, when: Size = True) -> Variant:
    strips, spans = ceil_div(CHANNELS, 32 * items), ceil_div(LENGTH, SPAN)
    grid = ceil_div(strips * (BATCH * spans + SEQUENCES), WARPS)
    define = {"THREAD_CHANNELS": items, "STRIPS": strips, "SPANS": spans, "SEQUENCES": SEQUENCES}
    return Variant(name, [Kernel("mamba/conv/forward.cu.j2", grid=grid, block=32 * WARPS)], when=when, define=define)


_ITEMS = minimum(VECTOR, 16 // T.size)
_ALIGNED = all_aligned("x", "weight", "y", "final_state", optional=("bias", "initial_state"))


@op(
    inputs=INPUTS,
    outputs={"y": Tensor(T, *X_SHAPE), "final_state": Tensor(T, *STATE_SHAPE)},
    variants=[_variant("vectorised", _ITEMS, _ALIGNED & (CHANNELS % _ITEMS == 0)), _variant("portable", 1)],
    backward=causal_conv1d_backward,
    requires=REQUIRES,
    compare={"final_state": Exact()},
    example=EXAMPLE,
)
def causal_conv1d(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    silu: bool = False,
    initial_state: np.ndarray | None = None,
    cu_seqlens: np.ndarray | None = None,
    seq_idx: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `y[t] = bias + Σ weight[:, k] x[t - WIDTH + 1 + k]`, after SiLU if asked, and the final states.

    Tokens before a sequence's start come from `initial_state`, or are zero. A final state is its sequence's last
    `WIDTH - 1` inputs. With `cu_seqlens`, the one row holds sequences between those offsets, each with its own states.
    With `seq_idx`, a sequence starts wherever that changes; a row's initial state is its first sequence's, and its
    final state its last one's. Tokens outside `cu_seqlens`, or with a negative `seq_idx`, are padding and give zeros.
    """
    history = weight.shape[1] - 1
    y = np.zeros(x.shape)
    final_state = np.zeros((len(x) if cu_seqlens is None else len(cu_seqlens) - 1, history, x.shape[2]))
    for sequence in sequences(x, cu_seqlens, seq_idx):
        inputs = sequence.inputs(x, initial_state, history)
        total = convolve(inputs, weight, bias)
        y[sequence.tokens] = total * sigmoid(total) if silu else total
        if sequence.final is not None:
            final_state[sequence.final] = inputs[-history:]
    return y, final_state
