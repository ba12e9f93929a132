"""The entropy of each token's attention to the others of its sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.padding import optional_lengths, real_tokens
from opspec.ops.token_merging.entropy_backward import BACKWARD_VARIANTS, MOMENTS, gradient_error
from opspec.ops.token_merging.gram import (
    IS_F32,
    ROWS,
    B,
    D,
    L,
    Matmul,
    N,
    R,
    T,
    log_attention,
    logit_error,
    matmuls,
)
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import ceil_div, maximum, minimum, where
from opspec.spec.formats import f32
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SM_COUNT, Maybe

LAYER_WARPS = 16
MOST_SWEEPS = 8
SHORTEST_WIDE = 1536  # with shorter tokens the entropy loses more to a wide tile's exponentials than it saves in loads
LONGEST_SYMMETRIC = 8192  # the entropy's symmetric tiles take 12 bytes of scratch for every 64 logits


def _entropy_variant(matmul: Matmul, symmetric: bool) -> Variant:
    sweeps = ceil_div(N, ROWS) if symmetric else minimum(matmul.panels, MOST_SWEEPS)
    slots = 2 * ceil_div(N, ROWS) - 1 if symmetric else sweeps
    items = matmul.triangle if symmetric else matmul.matrices * ceil_div(N, ROWS) * sweeps
    busy = 2 * matmul.matrices * ceil_div(N, ROWS) * ceil_div(N, ROWS) > 3 * SM_COUNT  # or skipping tiles saves no time
    prefer = busy & (N <= LONGEST_SYMMETRIC) if symmetric else True
    kernels = [
        *([matmul.prepare()] if matmul.packed else []),
        matmul.kernel(
            "token_merging/similarity/entropy.cu.j2", items, workspace=16 * 1024 + where(IS_F32, matmul.margins, 0)
        ),
        Kernel(
            "token_merging/similarity/entropy_mean.cu.j2", grid=ceil_div(B * N, 32), block=(32, minimum(L, LAYER_WARPS))
        ),
    ]
    return matmul.variant(
        "_symmetric" if symmetric else "",
        kernels,
        scratch={"partials": Tensor(f32, matmul.matrices, maximum(slots, 0), 3, N)},
        define={"SYMMETRIC": symmetric, "SWEEPS": sweeps, "SLOTS": slots, "NORMS": False, "LAYER_WARPS": LAYER_WARPS},
        prefer=prefer if matmul.width == ROWS else matmul.worth_its_width & (D >= SHORTEST_WIDE) & prefer,
    )


def _each_sequence(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, lengths: np.ndarray | None) -> Any:
    """`function` gives a number for each token. Apply it to each sequence's real tokens alone; padding gets 0."""
    if lengths is None:
        return function(x)
    results = np.zeros(x.shape[-3:-1])
    for sequence, real in enumerate(real_tokens(lengths, results.shape)):
        results[sequence, real] = function(x[..., sequence : sequence + 1, real, :])[0]
    return results


def _entropy(x: np.ndarray, scale: float | None) -> Any:
    log_p = log_attention(x, scale)
    return -(np.exp(log_p) * log_p).sum(axis=-1).mean(axis=0)


def _entropy_bound(expected: np.ndarray, x: np.ndarray, scale: float | None, **others: Any) -> Any:
    return _each_sequence(lambda tokens: _entropy_error(tokens, scale), x, others["lengths"])


def _entropy_error(x: np.ndarray, scale: float | None) -> Any:
    """How far the logits' errors can move the entropy, whose slope along logit j is `-P_j (ln P_j + H)`."""
    log_p, error = log_attention(x, scale), logit_error(x, scale)
    entropy = -(np.exp(log_p) * log_p).sum(axis=-1, keepdims=True)
    drift = 2 * error.max(axis=-1, keepdims=True, initial=0)
    slope = np.exp(np.minimum(log_p + drift, 0)) * (np.abs(log_p + entropy) + drift)
    return np.minimum((slope * error).sum(axis=-1), np.log(max(x.shape[-2], 1))).mean(axis=0)


@op(
    inputs={
        "x": Tensor(T, Maybe(L), B, N, D),
        "moments": MOMENTS,
        "grad_out": Tensor(R, B, N),
        "scale": Scalar(f32, optional=True),
        "lengths": optional_lengths(B, up_to=N),
    },
    outputs={"grad_x": Tensor(T, L, B, N, D)},
    variants=BACKWARD_VARIANTS,
    requires=[(L * B * N < 2**31, "there must be fewer than 2**31 tokens in all")],
    compare=Within(bound=gradient_error),
    flops=3 * L * B * N * N * D,
    example={"L": 4, "B": 8, "N": 2048, "D": 768},
)
def attention_entropy_backward(
    x: Any, moments: Any, grad_out: Any, scale: float | None = None, lengths: Any = None
) -> Any:
    """Padding gets zeros. The weights are stored for 2,048 tokens at a time, and every run gives the same bits."""
    return NotImplemented


@op(
    inputs={
        "x": Tensor(T, Maybe(L), B, N, D, values=Values(scales=(0.01, 10.0))),
        "scale": Scalar(f32, optional=True, values=Values(-2, 2, scales=(0.01, 1.0))),
        "dtype": R,
        "lengths": optional_lengths(B, up_to=N),
    },
    outputs={"out": Tensor(R, B, N)},
    saved={"moments": MOMENTS},
    backward=attention_entropy_backward,
    variants=[
        _entropy_variant(matmul, symmetric)
        for matmul in matmuls(L * B)
        for symmetric in (True, False)
        if not matmul.overlapped or (matmul.packed and symmetric)
    ],
    requires=[(L * B * N < 2**31, "there must be fewer than 2**31 tokens in all")],
    compare=Within(atol=2e-6, rtol=2e-6, bound=_entropy_bound),
    flops=L * B * N * (N + 1) * D,
    example={"L": 4, "B": 8, "N": 2048, "D": 768},
)
def attention_entropy(
    x: np.ndarray, scale: float | None = None, *, dtype: Any = f32, lengths: np.ndarray | None = None
) -> Any:
    """Return the entropy of each token's attention, `[B, N]`, averaged over layers; no `N x N` array is stored.

    For each layer `P = softmax(scale * X Xᵀ)` by rows, and `H_i = -Σ_j P_ij ln P_ij`. `x` is `[L, B, N, D]`, or
    `[B, N, D]` for one layer. `scale` defaults to `D ** -0.5`. The result is f32, or has `x`'s dtype. `lengths` says
    how many leading tokens of each sequence are real; the others draw no attention, and get 0.
    """
    return _each_sequence(lambda tokens: _entropy(tokens, scale), x, lengths)
