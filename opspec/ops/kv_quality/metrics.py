"""The declared op behind `compare_attention`: both attentions and their differences, in one pass over the caches."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.kv_quality import formulas
from opspec.ops.kv_quality.kernels import (
    BATCH,
    HAS_F64_TENSOR_CORES,
    RUN,
    SPAN,
    THREADS,
    TILE,
    WIDEST_QUERY,
    WIDEST_TILE,
    D,
    F,
    G,
    any_float,
    key_kernel,
    shares,
    value_kernels,
    whole_vectors,
)
from opspec.ops.padding import optional_lengths
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, where
from opspec.spec.formats import f32, f64, i64, u32, u64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Dim, given

T = Dim("T", min=1, max=2**31 - 1, edges=(8, RUN, SPAN), fuzz_max=1100)
DV = Dim("DV", min=1, max=2**20, edges=(8, 64, 256), fuzz_max=270)

_VECTORS = whole_vectors(D, "query", "raw_keys", "decoded_keys") & whole_vectors(DV, "raw_values", "decoded_values")


def _variant(name: str, queries: int, vectors: bool, when: Size = True, prefer: Size = True) -> Variant:
    kernels = [
        key_kernel("kv_quality/keys.cu.j2", T, G, queries, vectors),
        Kernel("kv_quality/rows.cu.j2", grid=BATCH * G * 2 * (1 + shares(T)), block=THREADS),
        *value_kernels("kv_quality/values.cu.j2", T, DV, G, queries, sides=2),
        Kernel("kv_quality/metrics.cu.j2", grid=BATCH * G, block=THREADS),
    ]
    counts = {"RUNS": ceil_div(T, RUN), "SPANS": ceil_div(T, SPAN), "SHARES": shares(T), "SHORTEST": 1}
    define = {"THREADS": THREADS, "RUN": RUN, "SPAN": SPAN, "QUERIES": queries, "ALIGNED": vectors, **counts}
    return Variant(name, kernels, when=when, prefer=prefer, define=define)


def _pair(raw: np.ndarray, decoded: np.ndarray) -> np.ndarray:
    return np.stack([raw.astype(np.float64), decoded.astype(np.float64)])


def _bound(expected: np.ndarray, query: np.ndarray, raw_keys: np.ndarray, **others: Any) -> np.ndarray:
    """What is left where a sum cancels to nothing, so that the relative tolerance does not cover it."""
    logit = formulas.summing_error(query.shape[-1], query, _pair(raw_keys, others["decoded_keys"]))
    aggregate = formulas.summing_error(raw_keys.shape[-2], _pair(others["raw_values"], others["decoded_values"]))
    return np.broadcast_to([0, 1e-12, logit**2, 1e-9, 1e-9, 0, aggregate**2, 0, 0], expected.shape)


def _metrics(query: np.ndarray, keys: np.ndarray, values: np.ndarray, top_k: int) -> np.ndarray:
    """The first axis of `keys` and `values` holds the raw cache and the decoded one."""
    logits = formulas.logits(query, keys)
    weights = formulas.softmax(logits).astype(np.float64)
    aggregates = formulas.aggregate(weights, values)
    p, q = np.maximum(weights, 1e-12)
    k = min(max(int(top_k), 1), logits.shape[-1])
    in_top_k = np.argsort(np.argsort(-logits, axis=-1, kind="stable"), axis=-1) < k
    norms = np.sqrt((keys**2).sum(axis=(-2, -1)))
    metrics = np.broadcast_arrays(
        ((keys[0] - keys[1]) ** 2).mean(axis=(-2, -1)),
        (keys[0] * keys[1]).sum(axis=(-2, -1)) / (norms[0] * norms[1]),
        ((logits[0].astype(np.float64) - logits[1]) ** 2).mean(axis=-1),
        np.abs(weights[0] - weights[1]).sum(axis=-1) / 2,
        (p * np.log(p / q)).sum(axis=-1),
        in_top_k.all(axis=0).sum(axis=-1) / k,
        ((aggregates[0].astype(np.float64) - aggregates[1]) ** 2).mean(axis=-1),
        *norms,
    )
    return np.stack(metrics, axis=-1)


@op(
    inputs={
        "raw_keys": Tensor(F, BATCH, T, D),
        "decoded_keys": Tensor(any_float("DECODED_KEY"), BATCH, T, D),
        "raw_values": Tensor(F, BATCH, T, DV),
        "decoded_values": Tensor(any_float("DECODED_VALUE"), BATCH, T, DV),
        "query": Tensor(F, BATCH, G, D),
        # Often smaller than the number of runs, since only then are some runs left unread.
        "top_k": Scalar(i64, values=Values(-1, 300, shape=lambda k, rng, _: k >> int(rng.integers(2)) * 7)),
        "lengths": optional_lengths(BATCH, G, up_to=T),
    },
    outputs={"metrics": Tensor(f64, BATCH, G, 9)},
    variants=[
        _variant("grouped", TILE, True, _VECTORS & (D <= WIDEST_TILE) & HAS_F64_TENSOR_CORES, prefer=G > 1),
        _variant("vectorised", 1, True, _VECTORS & (D <= WIDEST_QUERY)),
        _variant("portable", 1, False),
    ],
    scratch={
        "logits": Tensor(f32, BATCH, G, 2, T),
        "peaks": Tensor(u32, BATCH, G, 2, ceil_div(T, RUN)),
        "key_sums": Tensor(f64, BATCH, where(given("lengths"), G, 1), ceil_div(T, RUN), 4),
        "cutoffs": Tensor(u64, BATCH, G, 2),
        "maxima": Tensor(f32, BATCH, G, 2),
        "totals": Tensor(f64, BATCH, G, 2, shares(T)),
        "weight_sums": Tensor(f64, BATCH, G, ceil_div(T, SPAN), 4),
        "partials": Tensor(f64, BATCH, G, 2, ceil_div(T, SPAN), DV),
        "aggregates": Tensor(f32, BATCH, G, 2, DV),
    },
    compare=Within(rtol=1e-6, bound=_bound),
    example={"BATCH": 256, "G": 1, "T": 8192, "D": 128, "DV": 128},
)
def attention_metrics(
    raw_keys: np.ndarray,
    decoded_keys: np.ndarray,
    raw_values: np.ndarray,
    decoded_values: np.ndarray,
    query: np.ndarray,
    top_k: int,
    lengths: np.ndarray | None = None,
) -> np.ndarray:
    """Return, for each query, the seven metrics of `compare_attention` and the norms of the raw and decoded keys.

    A length outside `[1, T]` is clamped, and makes the first metric NaN.
    """
    keys, values = _pair(raw_keys, decoded_keys), _pair(raw_values, decoded_values)
    if lengths is None:
        return _metrics(query, keys[..., None, :, :], values[..., None, :, :], top_k)
    metrics = np.empty((*lengths.shape, 9))
    for index, seen in formulas.each_query(lengths, least=1):
        part: tuple[Any, ...] = (slice(None), *index[:-1], seen)
        metrics[index] = _metrics(query[index], keys[part], values[part], top_k)
    metrics[(lengths < 1) | (lengths > raw_keys.shape[-2]), 0] = np.nan
    return metrics
