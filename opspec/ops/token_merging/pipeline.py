"""QuickMerge++ from end to end."""

import sys
from numbers import Integral
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.operation import op
from opspec.ops.composition import on_behalf
from opspec.ops.token_merging.cosine import cosine_similarity
from opspec.ops.token_merging.entropy import attention_entropy
from opspec.ops.token_merging.gumbel import gumbel_softmax
from opspec.ops.token_merging.linkage import average_linkage
from opspec.ops.token_merging.masses import token_mass, token_saliency
from opspec.ops.token_merging.merge import saliency_merge
from opspec.spec.accuracy import Exact
from opspec.spec.arguments import Tensor
from opspec.spec.expr import ceil_div
from opspec.spec.formats import bf16, f16, f32
from opspec.spec.kernels import Kernel
from opspec.spec.symbols import Dim, DType, Maybe

L = Dim("L", min=1, fuzz_max=3)
B = Dim("B", fuzz_max=4)
N = Dim("N", fuzz_max=600)
D = Dim("D", fuzz_max=20)
T = DType("T", f32, f16, bf16)
THREADS = 256


@op(
    inputs={"x": Tensor(T, Maybe(L), B, N, D)},
    outputs={"out": Tensor(T, B, N, D)},
    kernels=[
        Kernel(
            "token_merging/pipeline/last_layer.cu.j2",
            grid=ceil_div(B * N * D, THREADS),
            block=THREADS,
            define={"THREADS": THREADS},
        )
    ],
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
    toward `num_clusters`. Gradients reach `x` through the means and the masses, with the labels held fixed.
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


def _without_gradient(array: Any) -> Any:
    if getattr(array, "requires_grad", False):
        return array.detach()
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        return sys.modules["jax"].lax.stop_gradient(array)
    return array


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
    cosines = cosine_similarity(_without_gradient(tokens), lengths=lengths)
    labels = average_linkage(cosines, num_clusters, lengths=lengths, protect=kept)
    return saliency_merge(tokens, mass, labels, num_clusters), labels
