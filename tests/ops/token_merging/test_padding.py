"""Padded batches, protected tokens and the entropy's scale."""

import numpy as np
import pytest

from opspec import bf16, ops
from opspec.ops import quickmerge
from tests.ops.token_merging.test_pipeline import GROUPS, layers


def padded(x, lengths, filler):
    return np.where((np.arange(x.shape[-2]) < lengths[:, None])[..., None], x, np.asarray(filler, x.dtype))


@pytest.mark.parametrize("filler", [0, np.nan])
def test_padding_takes_no_cluster_and_changes_no_result(filler):
    lengths = np.array([9, 12])
    x = padded(np.pad(layers(), ((0, 0), (0, 0), (0, 8), (0, 0))), lengths, filler)
    merged, labels = quickmerge(x, 3, seed=4, lengths=lengths)
    assert labels.tolist() == [[*GROUPS[0, :9], *[-1] * 11], [*GROUPS[1], *[-1] * 8]]
    alone, _ = quickmerge(x[:, :1, :9], 3, seed=4)  # the first sequence has the same draws on its own
    np.testing.assert_allclose(merged[:1], alone, rtol=0, atol=1e-6)
    assert np.isfinite(merged).all()


def test_a_short_sequence_keeps_its_tokens_exactly_even_in_a_batch_shorter_than_num_clusters():
    x, lengths = layers()[-1], np.array([5, 0], np.int32)
    merged, labels = quickmerge(padded(x, lengths, np.inf), 14, epsilon=0, lengths=lengths)
    assert labels.tolist() == [[0, 1, 2, 3, 4, *[-1] * 7], [-1] * 12]
    np.testing.assert_array_equal(merged[0, :5], x[0, :5])
    assert merged.shape == (2, 14, 16) and not merged[0, 5:].any() and not merged[1].any()


def test_protected_tokens_stay_as_they_are_and_count_as_clusters():
    merged, labels = quickmerge(layers(), 5, epsilon=0, protect=2, lengths=np.array([12, 1]))
    assert labels.tolist() == [[0, 1, 2, 3, 4, 4, 3, 2, 2, 3, 4, 2], [0, *[-1] * 11]]
    np.testing.assert_array_equal(merged[0, :2], layers()[-1, 0, :2])
    np.testing.assert_array_equal(quickmerge(layers(), 5, protect=2)[1][0], labels[0])


def test_scale_is_the_entropys():
    x = layers()
    scaled, doubled = quickmerge(x, 3, seed=1, scale=1.0)[0], quickmerge(2 * x, 3, seed=1)[0]  # 2² / sqrt(16) is 1
    np.testing.assert_allclose(2 * scaled, doubled, rtol=0, atol=1e-5)
    assert np.abs(scaled - quickmerge(x, 3, seed=1)[0]).max() > 1e-3


@pytest.mark.parametrize("dtype", [np.float32, bf16.numpy])
def test_what_the_padding_holds_changes_no_bit_of_the_similarities(dtype):
    x, lengths = np.random.default_rng(0).normal(scale=0.5, size=(2, 140, 8)).astype(dtype), np.array([131, 70])
    for op in (ops.attention_entropy, ops.cosine_similarity):
        zeros, nans = (op(padded(x, lengths, filler), lengths=lengths) for filler in (0, np.nan))
        assert zeros.tobytes() == nans.tobytes()


def test_each_layer_of_a_long_padded_sequence_gets_its_own_tiles(monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    x, lengths = (
        np.random.default_rng(0).normal(scale=0.5, size=(3, 3, 400, 8)).astype(bf16.numpy),
        np.array([140, 0, 9]),
    )
    entropy = ops.attention_entropy.specialize(variant="wgmma_symmetric")(x, lengths=lengths)
    np.testing.assert_allclose(entropy, ops.attention_entropy.reference(x, lengths=lengths), atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("batch", "tokens"), [(32, 197), (3, 1100), (40, 2048)])
def test_full_sizes_match_calls_on_the_real_tokens(batch, tokens, dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x = 0.3 * torch.randn(2, batch, tokens, 384, dtype=getattr(torch, dtype), device="cuda")
    lengths = torch.randint(100, tokens, (batch,), device="cuda")
    x[:, torch.arange(tokens, device="cuda") >= lengths[:, None]] = torch.nan
    entropy, cosines = ops.attention_entropy(x, lengths=lengths), ops.cosine_similarity(x[-1], lengths=lengths)
    merged, labels = quickmerge(x, 98, lengths=lengths, protect=1)
    assert merged.isfinite().all() and torch.equal(merged[:, 0], x[-1, :, 0])
    for i, n in enumerate(lengths.tolist()):
        torch.testing.assert_close(entropy[i, :n], ops.attention_entropy(x[:, i : i + 1, :n])[0], rtol=0, atol=1e-5)
        torch.testing.assert_close(cosines[i, :n, :n], ops.cosine_similarity(x[-1, i : i + 1, :n])[0])
        assert torch.equal(labels[i, 1:n], 1 + ops.average_linkage(cosines[i : i + 1, 1:n, 1:n], 97)[0])
        assert (labels[i, n:] == -1).all() and not (
            entropy[i, n:].any() or cosines[i, n:].any() or cosines[i, :, n:].any()
        )
