"""QuickMerge++ from end to end, and the small ops that join its stages on the device."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.composition import on_behalf
from opspec.ops.token_merging.gumbel import gumbel_softmax
from opspec.ops.token_merging.linkage import average_linkage
from opspec.ops.token_merging.merge import saliency_merge
from opspec.ops.token_merging.similarity import attention_entropy, cosine_similarity
from opspec.spec.accuracy import Exact, Within
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div
from opspec.spec.formats import bf16, f16, f32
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
    inputs={"entropy": Tensor(f32, B, N, values=Values(0))},
    outputs={"out": Tensor(f32, B, N)},
    kernels=_kernel("saliency", B),
    compare=Within(atol=2.0**-21),
    example={"B": 64, "N": 197},
)
def token_saliency(entropy: np.ndarray) -> np.ndarray:
    """Return `1 - (H - min H) / (max H - min H + 1e-8)` for each sequence's entropies `H`."""
    above = entropy.astype(np.float64) - entropy.min(axis=1, keepdims=True, initial=np.inf)
    return 1 - above / (above.max(axis=1, keepdims=True, initial=0) + 1e-8)


@op(
    inputs={
        "saliency": Tensor(f32, B, N, values=Values(0, 1)),
        "selection": Tensor(f32, B, N, values=Values(0, 1)),
        "epsilon": Scalar(f32, min=0, values=Values(0, 1)),
    },
    outputs={"out": Tensor(f32, B, N)},
    kernels=_kernel("mass", ceil_div(B * N, THREADS)),
    compare=Within(rtol=2.0**-22),
    example={"B": 64, "N": 197},
)
def token_mass(saliency: np.ndarray, selection: np.ndarray, epsilon: float) -> np.ndarray:
    """Return `selection * saliency + (1 - selection) * epsilon`."""
    chosen = selection.astype(np.float64)
    return chosen * saliency + (1 - chosen) * float(epsilon)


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
    x: Any, num_clusters: int, *, temperature: float = 0.1, epsilon: float = 0.01, seed: int | None = None
) -> tuple[Any, Any]:
    """Merge the last layer's tokens into `num_clusters`; return them, `[B, num_clusters, D]`, and the labels `[B, N]`.

    `x` is `[L, B, N, D]`, or `[B, N, D]` for one layer. Saliency `s` is `attention_entropy`, scaled so that each
    sequence's lowest gives 1 and its highest 0. With `π = gumbel_softmax(s, temperature)`, a token's mass is
    `π s + (1 - π) epsilon`. The clusters are `average_linkage` of `cosine_similarity`. Nothing waits for the device.
    """
    results: tuple[Any, Any] = on_behalf("quickmerge", _run_stages, x, num_clusters, temperature, epsilon, seed)
    return results


def _run_stages(x: Any, num_clusters: int, temperature: float, epsilon: float, seed: int | None) -> tuple[Any, Any]:
    saliency = token_saliency(attention_entropy(x))
    mass = token_mass(saliency, gumbel_softmax(saliency, temperature, seed=seed), epsilon)
    tokens = last_layer(x) if not hasattr(x, "__getitem__") else x[-1] if len(x.shape) == 4 else x
    labels = average_linkage(cosine_similarity(tokens), num_clusters)
    return saliency_merge(tokens, mass, labels, num_clusters), labels
