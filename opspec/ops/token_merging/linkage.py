"""Agglomerative clustering with average linkage, from a matrix of similarities."""

from collections.abc import Mapping

import numpy as np

from opspec.operation import op
from opspec.ops.padding import optional_lengths, real_tokens
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, maximum, minimum
from opspec.spec.formats import bf16, f16, f32, f64, i32, i64, u32, u64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SHARED_LIMIT, SM_COUNT, Dim, DType, given

B = Dim("B", fuzz_max=3)
N = Dim("N", max=65_535, edges=(32,), fuzz_max=40)  # a pair of tokens is packed in 32 bits
CLUSTERS = Dim("num_clusters", min=1, fuzz_max=40)
T = DType("T", f32, f16, bf16)

PAIRS = N * (N - 1) // 2


_ROWS = Kernel(
    "token_merging/linkage/linkage_rows.cu.j2", grid=ceil_div(B * N, 4), block=128, define={"WARPS": 4, "LOADS": 8}
)


def _joins(threads: int, loads: int, *, rows: bool, sums: bool = False, turn: str = "only") -> Kernel:
    """`rows` and `sums` say what the joining block keeps in shared memory; `turn`, where it comes among rounds."""
    shared = (16 * N if rows else 0) + (8 * PAIRS if sums else 0)
    define = {"THREADS": threads, "LOADS": loads, "SHARED_ROWS": rows, "SHARED_SUMS": sums}
    return Kernel(
        "token_merging/linkage/linkage_join.cu.j2",
        grid=B,
        block=threads,
        shared=shared,
        define={**define, "TURN": turn},
    )


def _one_block(name: str, threads: int, loads: int, *, rows: bool, sums: bool = False, prefer: Size = True) -> Variant:
    joins = _joins(threads, loads, rows=rows, sums=sums)
    fits = joins.shared + 2048 <= SHARED_LIMIT if rows else True
    return Variant(name, [_ROWS, joins], when=fits, prefer=prefer, define={"PAIRS": PAIRS})


def _rounds() -> Variant:
    """Many blocks for each sequence, which pays while there are few sequences. One block makes any joins left over."""
    threads, most_passes = 512, 128
    slots = minimum(ceil_div(N, 4), most_passes)
    workers = minimum(maximum(2 * SM_COUNT // maximum(B, 1), 1), slots)
    define = {
        "THREADS": threads,
        "LOADS": 4,
        "MOST_PASSES": most_passes,
        "SLOTS": slots,  # for a round's passes
        "WORKERS": workers,  # blocks for each sequence
        "BREAK_EVEN": 2 + 3 * B // 4,  # the joins that one block makes in the time of a round, on an H100
    }
    rounds = Kernel(
        "token_merging/linkage/linkage_rounds.cu.j2", grid=B * workers, block=threads, min_blocks=2, define=define
    )
    between, last = (_joins(1024, 4, rows=False, turn=turn) for turn in ("between", "last"))
    return Variant(
        "rounds",
        [_ROWS, rounds, between, rounds, last],
        prefer=(N > 512) & (64 * B <= N) & (8 * B <= SM_COUNT),
        define={"PAIRS": PAIRS},
        scratch={
            "counters": Tensor(u32, B, 2, fill=0),
            "progress": Tensor(u32, B, 3, fill=0),
            "past_chain": Tensor(u32, 1, fill=0),
            "cluster_states": Tensor(u32, B, N),
            "pass_states": Tensor(u64, B, 2, slots, 2),
            "new_sums": Tensor(f64, B, slots, N),
        },
    )


def _symmetric(matrices: np.ndarray, rng: "np.random.Generator", sizes: Mapping[str, int]) -> np.ndarray:
    return np.where(np.tri(sizes["N"], dtype=bool), matrices.transpose(0, 2, 1), matrices)


def _nan_as_lowest(sums: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(sums), -np.inf, sums)


def _cluster(similarity: np.ndarray, num_clusters: int) -> np.ndarray:
    """A cluster is named by its first token, which also indexes its row and column of `sums`."""
    sums = np.triu(_nan_as_lowest(similarity.astype(np.float64)), 1)
    sums = sums + sums.T
    first_token = np.arange(len(sums))
    for _ in range(len(sums) - num_clusters):
        names, sizes = np.unique(first_token, return_counts=True)
        i, j = np.triu_indices(len(names), 1)
        best = np.argmax(sums[names[i], names[j]] / (sizes[i] * sizes[j]))
        a, b = names[i[best]], names[j[best]]
        sums[a] = sums[:, a] = _nan_as_lowest(sums[a] + sums[b])
        first_token[first_token == b] = a
    return np.unique(first_token, return_inverse=True)[1]


@op(
    inputs={
        "similarity": Tensor(T, B, N, N, values=Values(special=True, shape=_symmetric)),
        "num_clusters": CLUSTERS,
        "lengths": optional_lengths(B, up_to=N),
        "protect": Scalar(i64, optional=True, min=0, values=Values(0, 12)),
    },
    outputs={"labels": Tensor(i32, B, N)},
    variants=[
        _one_block("on_chip", 256, 1, rows=True, sums=True),
        _one_block("short", 512, 1, rows=True, prefer=N <= 512),
        _rounds(),
        _one_block("long", 1024, 4, rows=True),
        _one_block("portable", 1024, 4, rows=False),
    ],
    scratch={"pair_sums": Tensor(f64, B, PAIRS), "row_states": Tensor(u64, B, N, 2)},
    requires=[((CLUSTERS <= N) | given("lengths"), "there cannot be more clusters than tokens")],
    example={"B": 64, "N": 197, "num_clusters": 98},
)
def average_linkage(
    similarity: np.ndarray, num_clusters: int, *, lengths: np.ndarray | None = None, protect: int | None = None
) -> np.ndarray:
    """Join the two clusters with the highest mean pairwise similarity, again and again, until `num_clusters` remain.

    The sums are in f64. A tie goes to the smallest pair of first tokens, and NaN counts as -inf. Labels are numbered in
    order of first token. Only the entries above the diagonal are read.

    `lengths` says how many leading tokens of each sequence are real; the others get -1. The first `protect` tokens are
    never joined. Each counts as a cluster, but at least one is left for the rest.
    """
    real, kept = real_tokens(lengths, similarity.shape[:2]), int(protect or 0)
    labels = np.where(real, np.arange(real.shape[1]), -1)
    for sequence, length in enumerate(real.sum(axis=1)):
        rest = slice(kept, length)
        labels[sequence, rest] = kept + _cluster(similarity[sequence, rest, rest], max(num_clusters - kept, 1))
    return labels
