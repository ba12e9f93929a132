"""The cosine of each pair of tokens in a sequence."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.padding import optional_lengths, real_tokens
from opspec.ops.token_merging.gram import B, D, Matmul, N, T, dot_error, matmuls
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.expr import ceil_div
from opspec.spec.formats import f32
from opspec.spec.kernels import TensorMap, Variant
from opspec.spec.symbols import aligned


def _cosine_variant(matmul: Matmul, tma_store: bool) -> Variant:
    maps = {"out_map": TensorMap("out", box=(1, 64, 128 // T.size), swizzle=128)} if tma_store else {}
    workspace = 64 * 64 * T.size + ceil_div(2 * matmul.margins, 1024) * 1024
    return matmul.variant(
        "_tma" if tma_store else "",
        [
            matmul.prepare(),
            matmul.kernel("token_merging/similarity/cosine.cu.j2", matmul.triangle, workspace, **maps),
        ],
        scratch={"norms": Tensor(f32, B, N)},
        define={"NORMS": True, "TMA_STORE": tma_store},
        when=(N * T.size % 16 == 0) & aligned("out", 16) if tma_store else True,
        prefer=matmul.worth_its_width,
    )


@op(
    inputs={"x": Tensor(T, B, N, D), "eps": Scalar(f32, min=0), "lengths": optional_lengths(B, up_to=N)},
    outputs={"out": Tensor(T, B, N, N)},
    variants=[
        _cosine_variant(matmul, tma_store)
        for matmul in matmuls(B)
        for tma_store in ((True,) if matmul.overlapped else (True, False) if matmul.wgmma else (False,))
    ],
    requires=[(B * N < 2**31, "there must be fewer than 2**31 tokens in all")],
    compare=Within(bound=lambda expected, x, eps, lengths: 2 * dot_error(x)),
    flops=B * N * (N + 1) * D,
    example={"B": 32, "N": 2048, "D": 768},
)
def cosine_similarity(x: np.ndarray, eps: float = 1e-8, *, lengths: np.ndarray | None = None) -> Any:
    """Return `x_i·x_j / (|x_i| |x_j| + eps)` for each pair of tokens in a sequence: `[B, N, N]`, exactly symmetric.

    For f32 the error is at most 1e-5, whatever the tokens' magnitudes. `lengths` says how many leading tokens of each
    sequence are real; the rows and columns of the others are 0.
    """
    tokens = x.astype(np.float64)
    norms = np.linalg.norm(tokens, axis=-1)
    cosines = tokens @ tokens.swapaxes(-1, -2) / (norms[:, :, None] * norms[:, None, :] + float(eps))
    real = real_tokens(lengths, norms.shape)
    return np.where(real[:, :, None] & real[:, None, :], cosines, 0)
