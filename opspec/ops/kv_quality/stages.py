"""The declared ops behind `attention.py`. Sums are in f64, and each stage's result is rounded to f32."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, minimum, where
from opspec.spec.formats import bf16, f16, f32, f64, i64, u32, u64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import ARCH, SHARED_LIMIT, SM_COUNT, Axes, Dim, DType, aligned

THREADS = 256
RUN = 256  # the tokens whose logits one block makes
SPAN = 512  # the tokens whose values one block weighs
NAN_FOUND, INFINITY_FOUND = 1, 2

BATCH = Axes("BATCH", fuzz_max=3)
G = Dim("G", edges=(8,), fuzz_max=10)
T = Dim("T", min=1, max=2**31 - 1, edges=(8, RUN, SPAN), fuzz_max=1100)
ANY_T = Dim("T", max=2**31 - 1, edges=(16, RUN, SPAN, 17 * SPAN), fuzz_max=8800)
D = Dim("D", min=1, max=2**20, edges=(8, 32, 128), fuzz_max=270)
DV = Dim("DV", min=1, max=2**20, edges=(8, 64, 256), fuzz_max=270)
F = DType("F", f16, bf16, f32)
P = DType("P", f32, f16, bf16)


def _shares(tokens: Dim) -> Size:
    """How many blocks sum one row's exponentials. Later blocks read all their sums, so there is a limit."""
    return minimum(ceil_div(tokens, 8 * THREADS), 256)


def _whole_vectors(width: Dim, *arrays: str) -> Size:
    condition = width % 8 == 0
    for array in arrays:
        condition &= aligned(array, 16)
    return condition


def _key_kernel(template: str, tokens: Dim, teams: Size, team: int, staged: bool) -> Kernel:
    return Kernel(
        template,
        grid=BATCH * teams * ceil_div(tokens, RUN),
        block=THREADS,
        shared=ceil_div(D, 32) * 32 * team * f64.size if staged else 0,
        min_blocks=3,
        define={"STAGED": staged},
    )


def _value_kernels(template: str, tokens: Dim, width: Dim, teams: Size, rows: Size) -> list[Kernel]:
    """Weigh each stretch of tokens, and then, unless there is only one, add them up into `rows` aggregates."""
    spans = ceil_div(tokens, SPAN)
    stripes = where(width <= 64, 1, where(width <= 128, 2, 4))
    ways = where(spans <= 16, 1, where(spans <= 128, 8, 64))
    return [
        Kernel(
            template,
            grid=(BATCH * teams * spans, ceil_div(width, 256)),
            block=THREADS,
            min_blocks=3,
            define={"STRIPES": stripes, "SPAN": SPAN},
        ),
        Kernel(
            "kv_quality/gather.cu.j2",
            grid=where(spans == 1, 0, ceil_div(rows * width * ways, THREADS)),
            block=THREADS,
            define={"WAYS": ways, "COLUMNS": width, "RESULTS": rows * width},
        ),
    ]


def _logits(query: np.ndarray, keys: np.ndarray) -> np.ndarray:
    dots = np.einsum("...d,...td->...t", query.astype(np.float64), keys.astype(np.float64))
    return np.asarray(dots / np.sqrt(query.shape[-1]), np.float32)


def _softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float32)
    exponentials = np.exp((logits - logits.max(axis=-1, keepdims=True)).astype(np.float64))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True), np.float32)


def _aggregate(probabilities: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.einsum("...t,...td->...d", probabilities.astype(np.float64), values.astype(np.float64))
    return np.asarray(sums, np.float32)


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array.astype(np.float64)).max(initial=0))


def _summing_error(terms: int, *factors: np.ndarray) -> float:
    """The most that the order of an f64 sum of products can matter."""
    return terms**2 * 2.0**-53 * float(np.prod([_largest(factor) for factor in factors]))


def _logit_variant(name: str, vectors: bool, when: Size = True) -> Variant:
    kernels = [_key_kernel("kv_quality/logits.cu.j2", ANY_T, 1, 1, vectors)]
    return Variant(name, kernels, when=when, define={"THREADS": THREADS, "RUN": RUN, "TEAM": 1, "ALIGNED": vectors})


@op(
    inputs={"query": Tensor(F, BATCH, D), "keys": Tensor(F, BATCH, ANY_T, D)},
    outputs={"logits": Tensor(f32, BATCH, ANY_T)},
    variants=[
        _logit_variant("vectorised", True, _whole_vectors(D, "query", "keys") & (D <= 4096)),
        _logit_variant("portable", False),
    ],
    compare=Within(rtol=2**-23, bound=lambda _, query, keys: _summing_error(query.shape[-1], query, keys)),
    example={"BATCH": 256, "T": 8192, "D": 128},
)
def unchecked_logits(query: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return `query · key / sqrt(D)` for each key: `attention_logits` without its check for NaN and infinity."""
    return _logits(query, keys)


LONG_T = Dim("T", min=1, max=2**31 - 1, edges=(32, 128, 256, 512, 1024, 8 * THREADS), fuzz_max=9000)


def _row_variant(name: str, threads: int, items: int, prefer: Size = True) -> Variant:
    kernel = Kernel("kv_quality/softmax_row.cu.j2", grid=BATCH, block=threads, shared=LONG_T * u32.size)
    fits = (threads * items >= LONG_T) & (LONG_T * u32.size + 1024 <= SHARED_LIMIT)
    define: dict[str, Size] = {"THREADS": threads, "ITEMS": items, "RESIDENT": SM_COUNT}
    return Variant(name, [kernel], when=fits, prefer=prefer, define=define)


@op(
    inputs={"logits": Tensor(F, BATCH, LONG_T)},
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
                Kernel(f"kv_quality/softmax_{name}.cu.j2", grid=BATCH * _shares(LONG_T), block=THREADS, define=define)
                for name, define in (("peaks", {}), ("shares", {"PASS": "sum"}), ("shares", {"PASS": "write"}))
            ],
            scratch={"peaks": Tensor(u32, BATCH, _shares(LONG_T)), "totals": Tensor(f64, BATCH, _shares(LONG_T))},
            define={"THREADS": THREADS, "SHARES": _shares(LONG_T)},
        ),
    ],
    compare=Within(rtol=2**-23),
    example={"BATCH": 256, "T": 8192},
)
def unchecked_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax over the last axis: `softmax` without its check for NaN and infinity."""
    return _softmax(logits)


def _aggregate_variant(name: str, vectors: bool, when: Size = True) -> Variant:
    define = {"THREADS": THREADS, "TEAM": 1, "SIDES": 1, "ALIGNED": vectors, "SPANS": ceil_div(ANY_T, SPAN)}
    return Variant(name, _value_kernels("kv_quality/aggregate.cu.j2", ANY_T, D, 1, BATCH), when=when, define=define)


@op(
    inputs={"probabilities": Tensor(P, BATCH, ANY_T), "values": Tensor(F, BATCH, ANY_T, D)},
    outputs={"aggregates": Tensor(f32, BATCH, D)},
    variants=[
        _aggregate_variant("vectorised", True, _whole_vectors(D, "values")),
        _aggregate_variant("portable", False),
    ],
    scratch={"partials": Tensor(f64, BATCH, ceil_div(ANY_T, SPAN), D)},
    compare=Within(
        rtol=2**-23, bound=lambda _, probabilities, values: _summing_error(values.shape[-2], probabilities, values)
    ),
    example={"BATCH": 256, "T": 8192, "D": 128},
)
def unchecked_aggregation(probabilities: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the weighted sum of the values: `value_aggregation` without its check for NaN and infinity."""
    return _aggregate(probabilities, values)


def _metric_variant(name: str, team: int, vectors: bool, when: Size = True, prefer: Size = True) -> Variant:
    teams, rows = ceil_div(G, team), BATCH * G * 2
    kernels = [
        _key_kernel("kv_quality/keys.cu.j2", T, teams, team, vectors),
        Kernel("kv_quality/rows.cu.j2", grid=rows * (1 + _shares(T)), block=THREADS),
        *_value_kernels("kv_quality/values.cu.j2", T, DV, teams, rows),
        Kernel("kv_quality/metrics.cu.j2", grid=BATCH * G, block=THREADS),
    ]
    counts = {"RUNS": ceil_div(T, RUN), "SPANS": ceil_div(T, SPAN), "SHARES": _shares(T)}
    define = {"THREADS": THREADS, "RUN": RUN, "TEAM": team, "SIDES": 2, "ALIGNED": vectors, **counts}
    return Variant(name, kernels, when=when, prefer=prefer, define=define)


def _metric_bound(expected: np.ndarray, query: np.ndarray, raw_keys: np.ndarray, **others: Any) -> np.ndarray:
    """What is left where a sum cancels to nothing, so that the relative tolerance does not cover it."""
    logit = _summing_error(query.shape[-1], query, np.stack([raw_keys, others["decoded_keys"]]))
    aggregate = _summing_error(raw_keys.shape[-2], np.stack([others["raw_values"], others["decoded_values"]]))
    return np.broadcast_to([0, 1e-12, logit**2, 1e-9, 1e-9, 0, aggregate**2, 0, 0], expected.shape)


_VECTORS = _whole_vectors(D, "query", "raw_keys", "decoded_keys") & _whole_vectors(DV, "raw_values", "decoded_values")


@op(
    inputs={
        "raw_keys": Tensor(F, BATCH, T, D),
        "decoded_keys": Tensor(F, BATCH, T, D),
        "raw_values": Tensor(F, BATCH, T, DV),
        "decoded_values": Tensor(F, BATCH, T, DV),
        "query": Tensor(F, BATCH, G, D),
        # Often smaller than the number of runs, since only then are some runs left unread.
        "top_k": Scalar(i64, values=Values(-1, 300, shape=lambda k, rng, _: k >> int(rng.integers(2)) * 7)),
    },
    outputs={"metrics": Tensor(f64, BATCH, G, 9)},
    variants=[
        _metric_variant("grouped", 8, True, _VECTORS & (D <= 768) & (ARCH >= 80), prefer=G > 1),
        _metric_variant("vectorised", 1, True, _VECTORS & (D <= 4096)),
        _metric_variant("portable", 1, False),
    ],
    scratch={
        "logits": Tensor(f32, BATCH, G, 2, T),
        "peaks": Tensor(u32, BATCH, G, 2, ceil_div(T, RUN)),
        "key_sums": Tensor(f64, BATCH, ceil_div(T, RUN), 4),
        "cutoffs": Tensor(u64, BATCH, G, 2),
        "maxima": Tensor(f32, BATCH, G, 2),
        "totals": Tensor(f64, BATCH, G, 2, _shares(T)),
        "weight_sums": Tensor(f64, BATCH, G, ceil_div(T, SPAN), 4),
        "partials": Tensor(f64, BATCH, G, 2, ceil_div(T, SPAN), DV),
        "aggregates": Tensor(f32, BATCH, G, 2, DV),
    },
    compare=Within(rtol=1e-6, bound=_metric_bound),
    example={"BATCH": 256, "G": 1, "T": 8192, "D": 128, "DV": 128},
)
def attention_metrics(
    raw_keys: np.ndarray,
    decoded_keys: np.ndarray,
    raw_values: np.ndarray,
    decoded_values: np.ndarray,
    query: np.ndarray,
    top_k: int,
) -> np.ndarray:
    """Return, for each query, the seven metrics of `compare_attention` and the norms of the raw and decoded keys."""
    keys = np.stack([raw_keys, decoded_keys]).astype(np.float64)[..., None, :, :]
    logits = _logits(query, keys)
    weights = _softmax(logits).astype(np.float64)
    aggregates = _aggregate(weights, np.stack([raw_values, decoded_values])[..., None, :, :])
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


ELEMENTS = Axes("BATCH", edges=(THREADS,), fuzz_max=5000)


@op(
    inputs={"x": Tensor(F, ELEMENTS, values=Values(special=True))},
    outputs={"found": Tensor(u32, 1, fill=0)},
    kernels=[
        Kernel(
            "kv_quality/nonfinite.cu.j2",
            grid=minimum(ceil_div(ELEMENTS, 8 * THREADS), 8 * SM_COUNT),
            block=THREADS,
            define={"THREADS": THREADS},
        )
    ],
    example={"BATCH": 256 * 8192},
)
def find_nonfinite(x: np.ndarray) -> np.ndarray:
    """Return 1 if `x` holds a NaN, plus 2 if it holds an infinity."""
    x = x.astype(np.float32)
    return np.array([NAN_FOUND * np.isnan(x).any() + INFINITY_FOUND * np.isinf(x).any()], np.uint32)
