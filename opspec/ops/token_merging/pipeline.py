"""QuickMerge++ from end to end, and the small ops that join its stages on the device."""

from numbers import Integral
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.operation import op
from opspec.ops.composition import on_behalf
from opspec.ops.padding import optional_lengths, real_tokens
from opspec.ops.token_merging.gumbel import gumbel_softmax
from opspec.ops.token_merging.linkage import average_linkage
from opspec.ops.token_merging.merge import saliency_merge
from opspec.ops.token_merging.similarity import attention_entropy, cosine_similarity
from opspec.spec.accuracy import Exact, Within
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div
from opspec.spec.formats import bf16, f16, f32, i64
from opspec.spec.kernels import Kernel
from opspec.spec.symbols import Dim, DType, Maybe

L = Dim("L", min=1, fuzz_max=3)
B = Dim("B", fuzz_max=4)
N = Dim("N", fuzz_max=600)
D = Dim("D", fuzz_max=20)
T = DType("T", f32, f16, bf16)
THREADS = 256


def _kernel(template: str, grid: Size) -> list[Kernel]:
    return [Kernel(f"token_merging/pipeline/{template}.cu.j2", grid=grid, block=THREADS, define={"THREADS": THREADS})]


@op(
    inputs={"entropy": Tensor(f32, B, N, values=Values(0)), "lengths": optional_lengths(B, up_to=N)},
    outputs={"out": Tensor(f32, B, N)},
    kernels=_kernel("saliency", B),
    compare=Within(atol=2.0**-21),
    example={"B": 64, "N": 197},
)
def token_saliency(entropy: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
    """Return `1 - (H - min H) / (max H - min H + 1e-8)` for each sequence's entropies `H`, and 0 for its padding."""
    real = real_tokens(lengths, entropy.shape)
    above = entropy.astype(np.float64) - entropy.min(axis=1, keepdims=True, initial=np.inf, where=real)
    return np.where(real, 1 - above / (above.max(axis=1, keepdims=True, initial=0, where=real) + 1e-8), 0)


@op(
    inputs={
        "saliency": Tensor(f32, B, N, values=Values(0, 1)),
        "selection": Tensor(f32, B, N, values=Values(0, 1)),
        "epsilon": Scalar(f32, min=0, values=Values(0, 1)),
        "lengths": optional_lengths(B, up_to=N),
        "num_clusters": Scalar(i64, optional=True, values=Values(1, 600)),
        "protect": Scalar(i64, optional=True, min=0, values=Values(0, 12)),
    },
    outputs={"out": Tensor(f32, B, N)},
    kernels=_kernel("mass", ceil_div(B * N, THREADS)),
    compare=Within(rtol=2.0**-22),
    example={"B": 64, "N": 197},
)
def token_mass(
    saliency: np.ndarray,
    selection: np.ndarray,
    epsilon: float,
    lengths: np.ndarray | None = None,
    num_clusters: int | None = None,
    protect: int | None = None,
) -> np.ndarray:
    """Return `selection * saliency + (1 - selection) * epsilon`, or 1 for a token that the merge must keep exactly.

    Those are the first `protect` of each sequence, and all of a sequence that is shorter than `num_clusters`.
    """
    chosen = selection.astype(np.float64)
    short = real_tokens(lengths, saliency.shape).sum(axis=1, keepdims=True) < (num_clusters or 0)
    kept = short | (np.arange(saliency.shape[1]) < (protect or 0))
    return np.where(kept, 1, chosen * saliency + (1 - chosen) * float(epsilon))


@op(
    inputs={"x": Tensor(T, Maybe(L), B, N, D)},
    outputs={"out": Tensor(T, B, N, D)},
    kernels=_kernel("last_layer", ceil_div(B * N * D, THREADS)),
    compare=Exact(),
    example={"L": 12, "B": 64, "N": 197, "D": 384},
)
def last_layer(x: np.ndarray) -> np.ndarray:
    """Copy the last layer, for arrays that cannot be indexed."""
    return x[-1] if x.ndim == 4 else x


def quickmerge(
    x: Any,
    num_clusters: int,
    *,
    temperature: float = 0.1,
    epsilon: float = 0.01,
    seed: int | None = None,
    lengths: Any = None,
    protect: int = 0,
    scale: float | None = None,
) -> tuple[Any, Any]:
    """Merge the last layer's tokens into `num_clusters`; return them, `[B, num_clusters, D]`, and the labels `[B, N]`.

    `x` is `[L, B, N, D]`, or `[B, N, D]` for one layer. Saliency `s` is `attention_entropy` at `scale`, stretched so
    that each sequence's lowest gives 1 and its highest 0. With `π = gumbel_softmax(s, temperature)`, a token's mass is
    `π s + (1 - π) epsilon`. The clusters are `average_linkage` of `cosine_similarity`. Nothing waits for the device.

    `lengths` says how many leading tokens of each sequence are real; the others get the label -1. A sequence shorter
    than `num_clusters` keeps its tokens, followed by zeros. The first `protect` tokens stay as they are, and count
    toward `num_clusters`.
    """
    options = (temperature, epsilon, seed, lengths, protect, scale)
    results: tuple[Any, Any] = on_behalf("quickmerge", _run_stages, x, num_clusters, *options)
    return results


def _protected(protect: Any, num_clusters: Any) -> int | None:
    """`protect` as the stages take it: None if there is nothing to protect."""
    if not isinstance(protect, Integral) or isinstance(protect, bool):
        raise ArgumentError(f"protect is {protect!r}, expected the number of leading tokens to keep.")
    if protect and isinstance(num_clusters, Integral) and int(protect) >= int(num_clusters):
        raise ArgumentError(
            f"protect is {protect}, which leaves none of num_clusters = {num_clusters} for the other tokens."
        )
    return int(protect) or None


def _run_stages(
    x: Any,
    num_clusters: int,
    temperature: float,
    epsilon: float,
    seed: int | None,
    lengths: Any,
    protect: int,
    scale: float | None,
) -> tuple[Any, Any]:
    kept = _protected(protect, num_clusters)
    saliency = token_saliency(attention_entropy(x, scale, lengths=lengths), lengths)
    selection = gumbel_softmax(saliency, temperature, seed=seed, lengths=lengths)
    mass = token_mass(saliency, selection, epsilon, lengths, None if lengths is None else num_clusters, kept)
    tokens = last_layer(x) if not hasattr(x, "__getitem__") else x[-1] if len(x.shape) == 4 else x
    labels = average_linkage(cosine_similarity(tokens, lengths=lengths), num_clusters, lengths=lengths, protect=kept)
    return saliency_merge(tokens, mass, labels, num_clusters), labels
