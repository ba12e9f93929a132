"""The three stages of attention, as declared ops. `attention.py` adds the checks that wait for the device."""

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
from opspec.ops.padding import optional_lengths, real_tokens
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div
from opspec.spec.formats import bf16, f16, f32, f64, u32
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SHARED_LIMIT, SM_COUNT, Dim, DType

T = Dim("T", max=2**31 - 1, edges=(16, RUN, SPAN, 17 * SPAN), fuzz_max=8800)
LONG_T = Dim("T", min=1, max=2**31 - 1, edges=(32, 128, 256, 512, 1024, 8 * THREADS), fuzz_max=9000)
P = DType("P", f32, f16, bf16)
Q = any_float("Q")

_LOGIT_ERROR = Within(
    rtol=2**-23, bound=lambda _, query, keys, lengths: formulas.summing_error(query.shape[-1], query, keys)
)
_AGGREGATE_ERROR = Within(
    rtol=2**-23,
    bound=lambda _, probabilities, values, lengths: formulas.summing_error(values.shape[-2], probabilities, values),
)


def _logit_variants(grouped: bool) -> list[Variant]:
    def variant(name: str, queries: int, vectors: bool, when: Size = True, prefer: Size = True) -> Variant:
        kernels = [key_kernel("kv_quality/logits.cu.j2", T, G if grouped else 1, queries, vectors)]
        define = {"THREADS": THREADS, "RUN": RUN, "QUERIES": queries, "ALIGNED": vectors}
        return Variant(name, kernels, when=when, prefer=prefer, define=define if grouped else define | {"G": 1})

    vectors = whole_vectors(D, "query", "keys")
    tiled = (
        [variant("grouped", TILE, True, vectors & (D <= WIDEST_TILE) & HAS_F64_TENSOR_CORES, G > 1)] if grouped else []
    )
    return [*tiled, variant("vectorised", 1, True, vectors & (D <= WIDEST_QUERY)), variant("portable", 1, False)]


def _masked(logits: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    return np.where(real_tokens(lengths, logits.shape), logits, -np.inf)


@op(
    inputs={"query": Tensor(Q, BATCH, D), "keys": Tensor(F, BATCH, T, D), "lengths": optional_lengths(BATCH, up_to=T)},
    outputs={"logits": Tensor(f32, BATCH, T)},
    variants=_logit_variants(grouped=False),
    compare=_LOGIT_ERROR,
    example={"BATCH": 256, "T": 8192, "D": 128},
)
def unchecked_logits(query: np.ndarray, keys: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
    """Return `query · key / sqrt(D)` for each key: `attention_logits` without its checks."""
    return _masked(formulas.logits(query, keys), lengths)


@op(
    inputs={
        "query": Tensor(Q, BATCH, G, D),
        "keys": Tensor(F, BATCH, T, D),
        "lengths": optional_lengths(BATCH, G, up_to=T),
    },
    outputs={"logits": Tensor(f32, BATCH, G, T)},
    variants=_logit_variants(grouped=True),
    compare=_LOGIT_ERROR,
    example={"BATCH": 256, "G": 4, "T": 8192, "D": 128},
)
def grouped_logits(query: np.ndarray, keys: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
    """As `unchecked_logits`, where `G` queries share each head's keys."""
    return _masked(formulas.logits(query, keys[..., None, :, :]), lengths)


def _row_variant(name: str, threads: int, items: int, prefer: Size = True) -> Variant:
    kernel = Kernel("kv_quality/softmax_row.cu.j2", grid=BATCH, block=threads, shared=LONG_T * u32.size)
    fits = (threads * items >= LONG_T) & (LONG_T * u32.size + 1024 <= SHARED_LIMIT)
    define: dict[str, Size] = {"THREADS": threads, "ITEMS": items, "RESIDENT": SM_COUNT}
    return Variant(name, [kernel], when=fits, prefer=prefer, define=define)


@op(
    inputs={"logits": Tensor(F, BATCH, LONG_T), "lengths": optional_lengths(BATCH, up_to=LONG_T)},
    outputs={"probabilities": Tensor(f32, BATCH, LONG_T)},
    variants=[
        _row_variant("many_short", 32, 8, prefer=BATCH >= 8 * SM_COUNT),
        _row_variant("short", 128, 4),
        _row_variant("many_medium", 128, 16, prefer=(LONG_T <= 1024) | (BATCH >= 2 * SM_COUNT)),
        _row_variant("medium", 512, 16),
        _row_variant("long", 1024, 32, prefer=4 * BATCH >= SM_COUNT),
        Variant(
            "portable",
            [
                Kernel(f"kv_quality/softmax_{name}.cu.j2", grid=BATCH * shares(LONG_T), block=THREADS, define=define)
                for name, define in (("peaks", {}), ("shares", {"PASS": "sum"}), ("shares", {"PASS": "write"}))
            ],
            scratch={"peaks": Tensor(u32, BATCH, shares(LONG_T)), "totals": Tensor(f64, BATCH, shares(LONG_T))},
            define={"THREADS": THREADS, "SHARES": shares(LONG_T)},
        ),
    ],
    compare=Within(rtol=2**-23),
    example={"BATCH": 256, "T": 8192},
)
def unchecked_softmax(logits: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
    """Return the softmax over the last axis: `softmax` without its checks."""
    return np.where(
        real_tokens(lengths, logits.shape), formulas.softmax(_masked(logits.astype(np.float32), lengths)), 0
    )


def _aggregate_variants(grouped: bool) -> list[Variant]:
    def variant(name: str, queries: int, vectors: bool, when: Size = True, prefer: Size = True) -> Variant:
        kernels = value_kernels("kv_quality/aggregate.cu.j2", T, D, G if grouped else 1, queries, sides=1)
        spans = {"SPAN": SPAN, "SPANS": ceil_div(T, SPAN), "SHORTEST": 0}
        define = {"THREADS": THREADS, "QUERIES": queries, "ALIGNED": vectors, **spans}
        return Variant(name, kernels, when=when, prefer=prefer, define=define if grouped else define | {"G": 1})

    vectors = whole_vectors(D, "values")
    tiled = [variant("grouped", TILE, True, vectors & HAS_F64_TENSOR_CORES, G > 1)] if grouped else []
    return [*tiled, variant("vectorised", 1, True, vectors), variant("portable", 1, False)]


def _aggregates(probabilities: np.ndarray, values: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    """The leading axes of `values` are those of `probabilities`, or 1."""
    if lengths is None:
        return formulas.aggregate(probabilities, values)
    values = np.broadcast_to(values, (*probabilities.shape, values.shape[-1]))
    sums = np.empty((*lengths.shape, values.shape[-1]), np.float32)
    for query, seen in formulas.each_query(lengths):
        sums[query] = formulas.aggregate(probabilities[query][seen], values[query][seen])
    return sums


@op(
    inputs={
        "probabilities": Tensor(P, BATCH, T),
        "values": Tensor(F, BATCH, T, D),
        "lengths": optional_lengths(BATCH, up_to=T),
    },
    outputs={"aggregates": Tensor(f32, BATCH, D)},
    variants=_aggregate_variants(grouped=False),
    scratch={"partials": Tensor(f64, BATCH, ceil_div(T, SPAN), D)},
    compare=_AGGREGATE_ERROR,
    example={"BATCH": 256, "T": 8192, "D": 128},
)
def unchecked_aggregation(
    probabilities: np.ndarray, values: np.ndarray, lengths: np.ndarray | None = None
) -> np.ndarray:
    """Return the weighted sum of the values: `value_aggregation` without its checks."""
    return _aggregates(probabilities, values, lengths)


@op(
    inputs={
        "probabilities": Tensor(P, BATCH, G, T),
        "values": Tensor(F, BATCH, T, D),
        "lengths": optional_lengths(BATCH, G, up_to=T),
    },
    outputs={"aggregates": Tensor(f32, BATCH, G, D)},
    variants=_aggregate_variants(grouped=True),
    scratch={"partials": Tensor(f64, BATCH, G, ceil_div(T, SPAN), D)},
    compare=_AGGREGATE_ERROR,
    example={"BATCH": 256, "G": 4, "T": 8192, "D": 128},
)
def grouped_aggregation(probabilities: np.ndarray, values: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
    """As `unchecked_aggregation`, where `G` queries share each head's values."""
    return _aggregates(probabilities, values[..., None, :, :], lengths)
