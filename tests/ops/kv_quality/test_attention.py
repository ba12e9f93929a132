import json
import math

import numpy as np
import pytest

from opspec import ArgumentError
from opspec.ops import attention_logits, compare_attention, softmax, value_aggregation
from opspec.ops.kv_quality.metrics import attention_metrics
from opspec.ops.kv_quality.report import FIELDS

ARGUMENTS = ("query", "raw_keys", "decoded_keys", "raw_values", "decoded_values")


def caches(heads=(), tokens=40, width=8, group=(), dtype=np.float32, seed=0):
    """A query, and a raw and a noisy cache, in the order that compare_attention takes them."""
    generator = np.random.default_rng(seed)
    keys, values, noise = generator.standard_normal((3, *heads, tokens, width), np.float32)
    query = generator.standard_normal((*heads, *group, width))
    return [array.astype(dtype) for array in (query, keys, keys + 0.3 * noise, values, values - 0.2 * noise)]


def metrics_of(report):
    return np.stack([getattr(report, name) for name in FIELDS], axis=-1)


def agreement(raw_logits, decoded_logits, k):
    """The top-k agreement of a cache whose logits are these."""
    raw, decoded = np.zeros((2, len(raw_logits), 8), np.float32)
    raw[:, 0], decoded[:, 0], raw[:, 1], decoded[:, 1] = raw_logits, decoded_logits, 1, 1
    return compare_attention(np.eye(8, dtype=np.float32)[0], raw, decoded, raw, decoded, k).topk_attention_agreement


def agreement_by_sorting(raw_logits, decoded_logits, k):
    best = [set(sorted(range(len(row)), key=lambda i: (-row[i], i))[:k]) for row in (raw_logits, decoded_logits)]
    return len(best[0] & best[1]) / k


def test_a_case_worked_by_hand():
    # With sqrt(D) = 2 the logits are (1, 0) raw and (0, 2) decoded.
    query = np.float32([2, 0, 0, 0])
    raw_keys, decoded_keys = np.float32([[1, 0, 0, 0], [0, 2, 0, 0]]), np.float32([[0, 0, 0, 0], [2, 2, 0, 0]])
    raw_values, decoded_values = np.float32([[4, 0, 0, 0], [0, 4, 0, 0]]), np.float32([[4, 0, 0, 0], [0, 2, 0, 0]])
    p, q = math.e / (math.e + 1), 1 / (1 + math.e**2)  # of the first token

    assert attention_logits(query, decoded_keys).tolist() == [0, 2]
    assert softmax(np.float32([1, 0])).tolist() == np.float32([p, 1 - p]).tolist()
    assert value_aggregation(np.float32([0.25, 0.75]), decoded_values).tolist() == [1, 1.5, 0, 0]
    summary = json.loads(compare_attention(query, raw_keys, decoded_keys, raw_values, decoded_values, 1).to_json())
    expected = {
        "reconstruction_mse": (1 + 4) / 8,
        "cosine_similarity": pytest.approx(4 / math.sqrt(5 * 8), rel=1e-15),
        "key_logit_mse": (1 + 4) / 2,
        "attention_tv": pytest.approx(p - q),
        "attention_kl": pytest.approx(p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))),
        "topk_attention_agreement": 0,
        "value_aggregation_mse": pytest.approx(((4 * p - 4 * q) ** 2 + (4 * (1 - p) - 2 * (1 - q)) ** 2) / 4),
    }
    head = {"layer": 0, "kv_head": 0, "index": [], **expected}
    assert summary == {"schema_version": "fib_quant_kv_attention_quality_v1", **expected, "layer_head": [head]}


@pytest.mark.parametrize(("width", "group"), [(136, ()), (40, (9,)), (5, (2,))])
def test_identical_caches_give_exactly_no_error_and_full_agreement(width, group):
    query, keys, _, values, _ = caches((2,), 530, width, group)
    report = compare_attention(query, keys, keys.copy(), values, values.copy(), 7)
    assert report.attention_kl.shape == (2, *group)
    assert (metrics_of(report) == [0, 1, 0, 0, 0, 1, 0]).all()


@pytest.mark.parametrize(("dtype", "width", "group"), [(np.float16, 72, 3), (np.float32, 264, 1), (np.float32, 7, 2)])
def test_the_report_follows_from_the_three_stages(dtype, width, group):
    query, *arrays = caches((), 600, width, (group,), dtype)
    report = compare_attention(query, *arrays, 5)
    keys, values = np.stack(arrays[:2]), np.stack(arrays[2:])
    logits = attention_logits(np.stack([query[-1], query[-1]]), keys)
    weights = softmax(logits)
    (a, b), (x, y), (p, q), (u, v) = (
        s.astype("f8") for s in (keys, logits, weights, value_aggregation(weights, values))
    )
    expected = [
        np.mean((a - b) ** 2),
        np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b),
        np.mean((x - y) ** 2),
        np.abs(p - q).sum() / 2,
        np.sum(p * np.log(p / q)),
        agreement_by_sorting(x, y, 5),
        np.mean((u - v) ** 2),
    ]
    np.testing.assert_allclose(metrics_of(report)[-1], expected, rtol=1e-12)


def test_sums_keep_what_f32_would_lose():
    keys = np.float32([[2**40, 1, -(2**40), 0]])
    assert attention_logits(np.ones(4, np.float32), keys).tolist() == [0.5]
    assert value_aggregation(np.ones(4, np.float32), keys.T).tolist() == [1]


@pytest.mark.parametrize("tokens", [1, 513, 9000])
def test_softmax_matches_scipy_to_the_last_bit_even_for_large_logits(tokens):
    special = pytest.importorskip("scipy.special")
    logits = np.random.default_rng(0).integers(8000, 8400, (2, tokens)).astype(np.float32) / 8
    np.testing.assert_array_equal(softmax(logits), special.softmax(logits.astype("f8"), axis=-1).astype(np.float32))


def test_softmax_is_right_down_to_the_probabilities_that_round_to_zero():
    logits = np.float32([*np.linspace(0, -110, 500), -699, -701, -3e38])
    exponentials = [math.exp(logit) for logit in logits]
    np.testing.assert_array_equal(softmax(logits), np.float32(np.divide(exponentials, math.fsum(exponentials))))
    assert np.isnan(softmax(np.float32([0, np.nan, 1]), check_finite=False)).all()


def test_kl_floors_both_probabilities():
    raw, decoded = np.float32([[100], [-100]]), np.float32([[-100], [100]])
    report = compare_attention(np.float32([1]), raw, decoded, raw, raw, 1)
    assert report.attention_kl == pytest.approx((1 - 1e-12) * math.log(1e12), rel=1e-14)
    assert report.attention_tv == 1


def test_a_heads_metrics_do_not_depend_on_its_batch():
    arrays = caches((3,), 600, 16)
    alone = compare_attention(*(array[2] for array in arrays), 4)
    assert metrics_of(alone).tobytes() == metrics_of(compare_attention(*arrays, 4))[2].tobytes()


@pytest.mark.parametrize(
    ("raw", "decoded", "k", "expected"),
    [
        ([1, 1, 1, 1], [3, 2, 0, 0], 2, 1),
        ([1, 1, 1, 1], [0, 0, 2, 3], 2, 0),
        ([-1e-45, 0, -1], [1, 0, 0], 1, 1),  # the first logit rounds to -0, which ties with 0
        ([-3, -1, -2], [-1, -2, -3], 2, 0.5),
        ([2, 1, 0], [2, 0, 1], -5, 1),
        ([2, 1, 0], [0, 1, 2], 0, 0),
        ([2, 1, 0], [0, 1, 2], 2**70, 1),
    ],
)
def test_ties_go_to_the_lower_index_and_k_is_clamped(raw, decoded, k, expected):
    assert agreement(raw, decoded, k) == expected


@pytest.mark.parametrize("levels", [3, 10**6])
@pytest.mark.parametrize("k", [1, 5, 6, 300, 1399])
def test_top_k_agrees_with_sorting(levels, k):
    raw, noise = np.random.default_rng(k).integers(-levels, levels, (2, 1400))
    decoded = raw + noise // (levels // 200 + 1)
    assert agreement(raw, decoded, k) == agreement_by_sorting(raw, decoded, k)


@pytest.mark.parametrize(
    ("leaders", "k"),
    [({0: 3, 300: 2.5}, 1), ({0: 2.5, 300: 3}, 1), ({255: 3, 256: 3}, 1), ({0: 9, 511: 3, 512: 3, 999: 3}, 2)],
)
def test_runners_up_in_stretches_that_are_never_read_stay_out_of_the_top_k(leaders, k):
    logits = [leaders.get(token, 0) for token in range(1000)]
    assert agreement(logits, logits, k) == 1


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_compare_attention_names_the_argument_that_is_not_finite(name, value, word):
    arrays = dict(zip(ARGUMENTS, caches((2,), group=(2,)), strict=True))
    arrays[name][-1, -1, -1] = value
    with pytest.raises(ArgumentError, match=f"^compare_attention: {name} holds {word}"):
        compare_attention(**arrays, top_k=3)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (attention_logits, {"query": (8,), "keys": (3, 8)}),
        (softmax, {"logits": (3,)}),
        (value_aggregation, {"probabilities": (3,), "values": (3, 8)}),
    ],
)
def test_a_stage_names_an_infinity_even_beside_zeros_unless_told_not_to_check(function, shapes):
    for name in shapes:
        arrays = {other: np.zeros(shape, np.float32) for other, shape in shapes.items()}
        arrays[name].flat[-1] = -np.inf
        with pytest.raises(ArgumentError, match=f"^{function.__name__}: {name} holds infinity"):
            function(**arrays)
        last = function(**arrays, check_finite=False)[-1]
        assert last == 0 if function is softmax else np.isnan(last)


def test_finite_inputs_whose_logits_overflow_are_refused():
    large = np.full((2, 8), 1e30, np.float32)
    with pytest.raises(ArgumentError, match="overflows f32"):
        attention_logits(large[0], large)
    with pytest.raises(ArgumentError, match="a logit overflows f32"):
        compare_attention(large[0], large, large, large, large, 1)


def test_keys_without_a_norm_are_refused_by_head():
    arrays = caches((2, 3))
    arrays[2][1, 2] = 0
    with pytest.raises(ArgumentError, match=r"decoded_keys\[1, 2\] is all zeros"):
        compare_attention(*arrays, 1)


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("query", lambda a: a[:, :4], r"query has shape \(2, 4\), expected \(2, 8\) or \(2, G, 8\)"),
        ("query", lambda a: a.tolist(), "query is a list"),
        ("raw_keys", lambda a: a[0, 0], r"raw_keys has shape \(8,\)"),
        ("decoded_keys", lambda a: a[:, 1:], "decoded_keys has shape"),
        ("raw_values", lambda a: a[:1], "raw_values has shape"),
        ("decoded_values", lambda a: a[..., 1:], "decoded_values has shape"),
        ("decoded_values", lambda a: a.astype(np.float64), "decoded_values has dtype f64"),
        ("top_k", lambda k: 1.5, "top_k is 1.5"),
    ],
)
def test_a_mismatched_argument_is_named(name, change, complaint):
    arguments = dict(zip(ARGUMENTS, caches((2,)), strict=True), top_k=1)
    with pytest.raises(ArgumentError, match=f"^compare_attention: {complaint}"):
        compare_attention(**arguments | {name: change(arguments[name])})


def test_empty_axes_are_refused_where_the_result_would_mean_nothing():
    no_tokens, no_width = caches(tokens=0), caches(width=0)
    for call, complaint in [
        (lambda: compare_attention(*no_tokens, 1), "raw_keys gives T = 0"),
        (lambda: compare_attention(*no_width, 1), "raw_keys gives D = 0"),
        (lambda: softmax(np.zeros((2, 0), np.float32)), "logits gives T = 0"),
        (lambda: attention_logits(*no_width[:2]), "query gives D = 0"),
        (lambda: value_aggregation(np.ones(40, np.float32), no_width[3]), "values gives D = 0"),
        (lambda: attention_logits(no_tokens[0] * np.nan, no_tokens[1]), "query holds NaN"),
        (lambda: compare_attention(*caches((0,)), 1).to_json(), "no queries"),
    ]:
        with pytest.raises(ArgumentError, match=complaint):
            call()
    assert attention_logits(*no_tokens[:2]).shape == (0,)
    assert value_aggregation(np.zeros(0, np.float32), no_tokens[3]).tolist() == [0] * 8
    assert compare_attention(*caches((0,)), 1).attention_tv.shape == (0,)


def test_json_and_the_table_list_layers_and_heads_averaged_over_the_group():
    report = compare_attention(*caches((2, 3), group=(2,)), 4)
    summary, means = json.loads(report.to_json()), metrics_of(report).mean(axis=2)
    assert [summary[name] for name in FIELDS] == pytest.approx(means.mean(axis=(0, 1)))
    assert summary["layer_head"][5] == {"layer": 1, "kv_head": 2, **dict(zip(FIELDS, means[1, 2], strict=True))}
    rows = [line.split() for line in str(report).splitlines()]
    assert [row[0] for row in rows[1:]] == ["layer", *"000111", "mean"]
    assert list(map(float, rows[7])) == pytest.approx([1, 2, *means[1, 2]], rel=1e-3)


def test_other_numbers_of_leading_axes_are_listed_by_index():
    entries = compare_attention(*caches((2, 1, 2)), 4).to_dict()["layer_head"]
    assert [entry["index"] for entry in entries] == [[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 0, 1]]
    assert [(entry["layer"], entry["kv_head"]) for entry in entries] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert str(compare_attention(*caches(), 40)).splitlines()[5].split() == ["topk_attention_agreement", "1.000"]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "cupy", None])
def test_every_array_library_gets_the_same_results(library):
    convert = pytest.importorskip(library).asarray if library else OnlyDLPack
    arrays = caches((2,))
    converted = [convert(array) for array in arrays]
    assert compare_attention(*converted, 3).to_json() == compare_attention(*arrays, 3).to_json()
    weights = softmax(attention_logits(*converted[:2]))
    assert library is None or isinstance(weights, type(converted[0]))
    np.testing.assert_array_equal(
        weights.get() if library == "cupy" else np.from_dlpack(weights, device="cpu"),
        softmax(attention_logits(*arrays[:2])),
    )


def test_jax_traces_only_what_does_not_wait():
    jax = pytest.importorskip("jax")
    arrays = [jax.numpy.asarray(array) for array in caches()]
    with pytest.raises(ArgumentError, match=r"traced by JAX\. Pass check_finite=False"):
        jax.jit(softmax)(arrays[0])
    with pytest.raises(ArgumentError, match=r"^compare_attention: .* traced by JAX"):
        jax.jit(lambda query: compare_attention(query, *arrays[1:], 1))(arrays[0])
    with pytest.raises(ArgumentError, match="traced by JAX"):
        jax.jit(lambda: softmax(arrays[0]))()
    np.testing.assert_array_equal(jax.jit(lambda x: softmax(x, check_finite=False))(arrays[0]), softmax(arrays[0]))


def test_torch_compile_traces_only_what_does_not_wait():
    torch = pytest.importorskip("torch")
    logits, compiled = torch.arange(5.0), torch.compile(softmax, fullgraph=True, backend="eager")
    assert torch.equal(compiled(logits, check_finite=False), softmax(logits))
    with pytest.raises(Exception, match=r"cannot be traced by torch\.compile"):
        compiled(logits)


@pytest.mark.gpu
def test_a_graph_captures_only_what_does_not_wait():
    torch = pytest.importorskip("torch")
    query, *arrays = (torch.asarray(array, device="cuda") for array in caches())
    attention_logits(query, arrays[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ArgumentError, match="captured in a CUDA graph"):
            compare_attention(query, *arrays, 1)
        with pytest.raises(ArgumentError, match=r"captured in a CUDA graph\. Pass check_finite=False"):
            attention_logits(query, arrays[0])
        logits = attention_logits(query, arrays[0], check_finite=False)
    query += 1
    graph.replay()
    assert torch.equal(logits, attention_logits(query, arrays[0]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "group", "tokens", "width", "dtype", "k"),
    [
        (256, 1, 8192, 128, "float16", 16),
        (1, 1, 1_000_000, 32, "float16", 16),
        (1, 2, 300_001, 16, "float32", 50_000),
        (64, 7, 8191, 192, "bfloat16", 100),
        (70_000, 1, 3, 8, "float16", 2),
        (2100, 1, 8192, 128, "float16", 16),  # more than 2**31 elements
    ],
)
def test_full_sizes_match_the_reference_and_repeat_bit_for_bit(heads, group, tokens, width, dtype, k):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    query = torch.randn(heads, group, width, device="cuda", dtype=getattr(torch, dtype))
    raw = torch.randn(heads, tokens, width, device="cuda", dtype=query.dtype)
    decoded = torch.randn_like(raw).mul_(0.2).add_(raw)
    arrays = (raw, decoded, decoded, raw)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    metrics = metrics_of(compare_attention(query, *arrays, k))
    assert torch.cuda.max_memory_allocated() - before < heads * group * (16 * tokens + 24 * width + 256) + 2**22
    assert metrics.tobytes() == metrics_of(compare_attention(query, *arrays, k)).tobytes()
    expected = attention_metrics.reference(*(array[-1].cpu() for array in (*arrays, query)), k)
    np.testing.assert_allclose(metrics[-1], expected[:, :7], rtol=1e-9)

    weights = softmax(attention_logits(query[:, 0], raw))
    exact = (raw[-1].double() @ query[-1, 0].double() / width**0.5).float()
    torch.testing.assert_close(weights[-1], (exact - exact.max()).double().softmax(-1).float(), rtol=2e-7, atol=0)
    exact = weights[-1].double() @ raw[-1].double()
    torch.testing.assert_close(value_aggregation(weights, raw)[-1], exact.float(), rtol=2e-7, atol=1e-13)
