"""Caches as a model holds them: with an unused tail, under a causal mask, in two dtypes, and shared by queries."""

import numpy as np
import pytest

from opspec import ArgumentError, bf16
from opspec.ops import attention_logits, compare_attention, softmax, value_aggregation
from opspec.ops.kv_quality.metrics import attention_metrics
from tests.ops.kv_quality.test_attention import OnlyDLPack, caches, metrics_of


@pytest.mark.parametrize(
    ("width", "lengths"), [(8, [530, 3]), (5, [[1, 257]]), (8, [[513, 512, 1, 256, 7, 530, 9, 9, 300]])], ids=str
)
def test_each_query_gets_the_metrics_of_its_real_tokens_alone(width, lengths):
    lengths = np.array(lengths)
    query, *arrays = caches(lengths.shape[:1], 800, width, lengths.shape[1:])
    for array in arrays:
        for head, own in enumerate(lengths):
            array[head, own.max() :] = np.nan
    found = metrics_of(compare_attention(query, *arrays, 5, lengths=lengths))
    for index, length in np.ndenumerate(lengths):
        keys, *others = (array[index[0], :length] for array in arrays)
        alone = attention_metrics.reference(keys, *others, query[index][None], 5)[0, :7]
        np.testing.assert_allclose(found[index], alone, rtol=1e-9)


def test_identical_caches_stay_perfect_under_a_mask_and_in_two_dtypes():
    query, keys, _, values, _ = caches((), 300, 16, (9,), np.float16)
    lengths = np.arange(9, dtype=np.int32) * 37 + 1
    report = compare_attention(query, keys, keys.astype("f4"), values, values.astype("f4"), 7, lengths=lengths)
    assert (metrics_of(report) == [0, 1, 0, 0, 0, 1, 0]).all()


def test_a_decoded_cache_in_another_dtype_is_not_rounded_to_the_raw_ones():
    query, keys, _, values, _ = caches(dtype=bf16.numpy)
    decoded = keys.astype("f4") * np.float32(1 + 2**-12)  # less than a step of bf16
    report = compare_attention(query, keys, decoded, values, values, 3)
    assert report.reconstruction_mse == pytest.approx(np.mean(keys.astype("f8") ** 2) * 2**-24)
    np.testing.assert_allclose(attention_logits(query, decoded), decoded @ query.astype("f8") / 8**0.5, rtol=2e-7)


def test_the_stages_give_torchs_causal_grouped_query_attention():
    torch = pytest.importorskip("torch")
    query, keys, _, values, _ = map(torch.from_numpy, caches((2,), 11, 16, (3, 11)))
    lengths = torch.arange(1, 12).repeat(2, 3)
    weights = softmax(attention_logits(query.flatten(1, 2), keys, lengths=lengths), lengths=lengths)
    found = value_aggregation(weights, values, lengths=lengths)
    arrays = (array.double()[None] for array in (query.flatten(0, 1), keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(found.view(6, 11, 16), expected[0].float(), rtol=0, atol=1e-6)


def test_a_nan_reaches_only_the_queries_that_see_it():
    lengths, values = np.array([0, 2, 3]), np.ones((4, 8), "f4")
    values[2:] = np.nan
    logits = attention_logits(np.ones((3, 8), "f4"), values, lengths=lengths, check_finite=False)
    root, masked = np.float32(8**0.5), -np.inf
    np.testing.assert_array_equal(logits, [[masked] * 4, [root, root, masked, masked], [root, root, np.nan, masked]])
    weights = softmax(values.T[:3], lengths=lengths, check_finite=False)
    np.testing.assert_array_equal(weights, [[0] * 4, [0.5, 0.5, 0, 0], [np.nan] * 3 + [0]])
    sums = value_aggregation(np.ones((3, 4), "f4"), values, lengths=lengths, check_finite=False)
    np.testing.assert_array_equal(sums[:, 0], [0, 2, np.nan])


@pytest.mark.parametrize("convert", [np.asarray, OnlyDLPack])
def test_the_checks_look_at_real_tokens_only(convert):
    cache = np.ones((2, 4, 8), "f4")
    cache[1, 2] = np.inf
    query, rows, good = convert(cache[:, 0].copy()), convert(cache[..., 0].copy()), convert(np.ones_like(cache))
    cache = convert(cache)
    for name, call in [
        ("keys", lambda lengths: attention_logits(query, cache, lengths=lengths)),
        ("logits", lambda lengths: softmax(rows, lengths=lengths)),
        ("probabilities", lambda lengths: value_aggregation(rows, cache, lengths=lengths)),
        ("raw_values", lambda lengths: compare_attention(query, good, good, cache, good, 1, lengths=lengths)),
    ]:
        call(convert(np.array([4, 2])))
        for lengths, complaint in [
            ([4, 3], f"{name} holds infinity"),
            ([5, 2], r"lengths\[0\] is 5, expected [01] to T = 4"),
            ([4, -1], r"lengths\[1\] is -1"),
            ([4, 2, 2], "lengths has shape"),
        ]:
            with pytest.raises(ArgumentError, match=complaint):
                call(convert(np.array(lengths)))


def test_a_query_that_sees_nothing_has_no_metrics():
    with pytest.raises(ArgumentError, match=r"lengths\[1\] is 0, expected 1 to T = 40"):
        compare_attention(*caches((2,)), 1, lengths=np.array([3, 0]))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "group", "tokens"), [(64, 1, 8192), (16, 13, 5000), (1, 2, 300_001)])
def test_full_sizes_match_calls_on_the_real_tokens(heads, group, tokens):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    query = torch.randn(heads, group, 128, device="cuda").bfloat16()
    raw = torch.randn(heads, tokens, 128, device="cuda").bfloat16()
    lengths = torch.randint(1, tokens, (heads, group), device="cuda")
    raw[torch.arange(tokens, device="cuda") >= lengths.amax(1, keepdim=True)] = torch.nan
    decoded = raw + 0.2 * torch.randn(raw.shape, device="cuda")
    found = metrics_of(compare_attention(query, raw, decoded, raw, decoded, 16, lengths=lengths))
    weights = softmax(attention_logits(query, decoded, lengths=lengths), lengths=lengths)
    sums = value_aggregation(weights, raw, lengths=lengths)
    for member, length in enumerate(lengths[-1].tolist()):
        own, a, b = query[-1, member], raw[-1, :length], decoded[-1, :length]
        np.testing.assert_allclose(found[-1, member], metrics_of(compare_attention(own, a, b, a, b, 16)), rtol=1e-7)
        expected = (b.double() @ own.double() / 128**0.5).softmax(0) @ a.double()
        torch.testing.assert_close(sums[-1, member], expected.float(), rtol=0, atol=1e-6)
