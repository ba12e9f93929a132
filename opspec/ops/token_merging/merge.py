"""The mass-weighted mean of each cluster of tokens."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Argument, Tensor
from opspec.spec.domains import Indices, Values
from opspec.spec.expr import Size, ceil_div, maximum, where
from opspec.spec.formats import bf16, f16, f32, i32, i64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SM_COUNT, Dim, DType, Param, aligned, given

B = Dim("B", fuzz_max=3)
N = Dim("N", max=2**30, edges=(32, 64, 256, 4096), fuzz_max=4200)
D = Dim("D", max=2**30, edges=(8, 128, 384), fuzz_max=400)
CLUSTERS = Dim("num_clusters", min=1, max=2**30, fuzz_max=40)
T = DType("T", f32, f16, bf16)
MASS = DType("MASS", f32, f16, bf16)
LABEL = DType("LABEL", i32, i64)
WARPS = Param("WARPS", (2, 4, 8), default=2)

CHUNK = 32  # tokens in a piece of a large cluster
RANGE, SORT_WARPS = 256, 32  # the clusters that one block sorts, and its warps
SLOTS = N // CHUNK
TOTALS = Tensor(f32, B, CLUSTERS)  # each cluster's mass
WHOLE_VECTORS = (D * T.size % 16 == 0) & aligned("x", 16) & aligned("out", 16)


def _slicing(width: Size, vectors: int, rows: int) -> dict[str, Size]:
    """A warp takes a slice of the columns, `rows` tokens at a time. Each lane has `vectors` runs of `width`."""
    columns = where(given("totals"), maximum(D, 1), D)  # masses are summed even without a column
    return {"WIDTH": width, "RUNS": vectors, "ROWS": rows, "SLICES": ceil_div(columns, 32 * width * vectors)}


def _searched(name: str, width: Size, vectors: int, when: Size) -> Variant:
    slicing = _slicing(width, vectors, 4)
    blocks = B * CLUSTERS * slicing["SLICES"]
    kernel = Kernel("token_merging/merge/search.cu.j2", grid=blocks, block=256, define={"SEARCHERS": 8})
    small = (N <= 1024) & (blocks * N <= 8192 * SM_COUNT)
    return Variant(name, [kernel], when=when, prefer=small, define=slicing)


def _sorted(name: str, width: Size, vectors: int, rows: int, when: Size, prefer: Size = True) -> Variant:
    slicing = _slicing(width, vectors, rows)
    slices, ranges = slicing["SLICES"], ceil_div(CLUSTERS, RANGE)
    sorting = {"RANGE": RANGE, "RANGES": ranges, "SORT_WARPS": SORT_WARPS}
    kernels = [
        Kernel("token_merging/merge/sort.cu.j2", grid=B * ranges, block=32 * SORT_WARPS, define=sorting),
        Kernel(
            "token_merging/merge/gather.cu.j2", grid=ceil_div(B * (SLOTS + CLUSTERS) * slices, WARPS), block=32 * WARPS
        ),
    ]
    scratch = {
        "members": Tensor(i32, B, N, 2),
        "tasks": Tensor(i32, B, SLOTS + CLUSTERS, 4),
        "parts": Tensor(f32, B, SLOTS, slices, width * vectors + 1, 32),
        "arrivals": Tensor(i32, B, SLOTS, slices),
    }
    define: dict[str, Size] = slicing | {"SLOTS": SLOTS, "CHUNK": CHUNK}
    return Variant(name, kernels, when=when, prefer=prefer, scratch=scratch, define=define)


def _weighted_means(x: np.ndarray, mass: np.ndarray, labels: np.ndarray, num_clusters: int) -> np.ndarray:
    sequence, token = np.nonzero((labels >= 0) & (labels < num_clusters))
    cluster, weight = (sequence, labels[sequence, token]), mass[sequence, token, None].astype(np.float64)
    sums, totals = np.zeros((len(x), num_clusters, x.shape[2])), np.zeros((len(x), num_clusters, 1))
    np.add.at(sums, cluster, weight * x[sequence, token].astype(np.float64))
    np.add.at(totals, cluster, weight)
    return np.divide(sums, totals, out=np.zeros_like(sums), where=~(totals <= 1e-8))


def _rounding_error(expected: np.ndarray, x: np.ndarray, **others: Any) -> np.ndarray:
    """Each f32 addition in a chain may lose half a step, in the sum and in the mass. Long sums go in a tree."""
    return 2.0**-23 * (min(x.shape[1], 1024) + 2) * _weighted_means(np.abs(x), **others)


_INPUTS: dict[str, Argument] = {
    "x": Tensor(T, B, N, D),
    "mass": Tensor(MASS, B, N, values=Values(0)),
    "labels": Tensor(LABEL, B, N, values=Indices(CLUSTERS, stray=True)),
    "num_clusters": CLUSTERS,
}


def _backward_variant(name: str, width: Size, runs: Size, when: Size = True) -> Variant:
    tokens = Kernel("token_merging/merge/backward_tokens.cu.j2", grid=ceil_div(B * N, WARPS), block=32 * WARPS)
    ranges = ceil_div(CLUSTERS, RANGE // 2)
    masses = Kernel(
        "token_merging/merge/backward_masses.cu.j2",
        grid=where(given("grad_mass"), B * ranges, 0),
        block=32 * 16,
        min_blocks=2,
        define={"RANGE": RANGE // 2, "RANGES": ranges, "SUM_WARPS": 16},
    )
    return Variant(name, [tokens, masses], when=when, define={"WIDTH": width, "RUNS": runs})


def _token_gradient_error(expected: np.ndarray, x: np.ndarray, **_: Any) -> np.ndarray:
    """It is divided by the forward's sum of masses; see `_rounding_error`."""
    return 2.0**-24 * (min(x.shape[1], 1024) + 4) * np.abs(expected)


def _mass_gradient_error(expected: np.ndarray, x: np.ndarray, grad_out: np.ndarray, **others: Any) -> np.ndarray:
    """It is a difference of two f32 dot products, a token's and its cluster's mean, over the cluster's mass."""
    mass, labels, count = others["mass"].astype(np.float64), others["labels"], others["num_clusters"]
    merged = (labels >= 0) & (labels < count)
    cluster = np.arange(len(x))[:, None], np.where(merged, labels, 0)
    dots = np.abs(x.astype(np.float64) * grad_out[cluster].astype(np.float64)).sum(axis=-1)
    totals = np.zeros((len(x), count))
    np.add.at(totals, cluster, mass * merged)
    sizes = dots + _weighted_means(dots[..., None], mass, labels, count)[cluster][..., 0]
    return 2.0**-24 * (x.shape[2] / 32 + 16) * sizes * merged / np.maximum(totals[cluster], 1e-8)


@op(
    inputs=_INPUTS | {"totals": TOTALS, "grad_out": Tensor(T, B, CLUSTERS, D)},
    outputs={"grad_x": Tensor(T, B, N, D, optional=True), "grad_mass": Tensor(MASS, B, N, optional=True)},
    variants=[
        _backward_variant(
            "vectorised",
            16 // T.size,
            3,
            (D * T.size % 16 == 0) & aligned("x", 16) & aligned("grad_out", 16) & aligned("grad_x", 16),
        ),
        _backward_variant("portable", 1, 4),
    ],
    scratch={"token_dots": Tensor(f32, where(given("grad_mass"), B, 0), N)},
    compare={
        "grad_x": Within(bound=_token_gradient_error),
        "grad_mass": Within(rtol=2.0**-21, bound=_mass_gradient_error),
    },
    example={"B": 32, "N": 4096, "D": 768, "num_clusters": 1024},
)
def saliency_merge_backward(x: Any, mass: Any, labels: Any, num_clusters: int, totals: Any, grad_out: Any) -> Any:
    """A token that is ignored, or whose cluster has no mass, gets zeros. Every run gives the same bits."""
    return NotImplemented


@op(
    inputs=_INPUTS,
    outputs={"out": Tensor(T, B, CLUSTERS, D)},
    saved={"totals": TOTALS},
    backward=saliency_merge_backward,
    variants=[
        _searched("small", 16 // T.size, 1, WHOLE_VECTORS),
        _sorted("wide", 16 // T.size, 3, 1, WHOLE_VECTORS, prefer=D * T.size > 512),
        _sorted("vectorised", 16 // T.size, 1, 4, WHOLE_VECTORS),
        _searched("small_unaligned", 1, 4, True),
        _sorted("portable", 1, 4, 4, True),
    ],
    compare=Within(bound=_rounding_error),
    example={"B": 32, "N": 4096, "D": 768, "num_clusters": 1024},
)
def saliency_merge(x: np.ndarray, mass: np.ndarray, labels: np.ndarray, num_clusters: int) -> np.ndarray:
    """Return each cluster's mean token, weighted by `mass`, or zeros where its mass sums to at most 1e-8.

    Labels outside `[0, num_clusters)` are ignored. Every run gives the same bits.
    """
    return _weighted_means(x, mass, labels, num_clusters)
