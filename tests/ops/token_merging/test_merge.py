import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec import ArgumentError
from opspec.ops import saliency_merge

VARIANTS = ["small", "wide", "vectorised", "small_unaligned", "portable"]


def tokens(batch, length, width, clusters, skew=0.0):
    rng = np.random.default_rng(length)
    labels = rng.integers(-1, clusters + 1, (batch, length))
    labels[rng.random(labels.shape) < skew] = clusters // 2
    return rng.standard_normal((batch, length, width), np.float32), rng.random((batch, length), np.float32), labels


def by_matrix_product(x, mass, labels, clusters):
    weights = (labels[:, None, :] == np.arange(clusters)[:, None]) * mass[:, None, :].astype(np.float64)
    return weights @ x.astype(np.float64) / np.maximum(weights.sum(axis=2, keepdims=True), 1e-30)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_case_worked_by_hand(variant):
    """The clusters: an ordinary one, an empty one, one too light, one just heavy enough; then stray labels."""
    x = np.float32([1, 5, 7, 9, np.nan, np.inf, np.nan])[None, :, None].repeat(4, axis=2)
    mass = np.float32([[3, 1, 1e-8, 2**-26, 1, np.nan, 1]])
    labels = np.int64([[0, 0, 2, 3, -1, 4, 2**32]])
    for merge in (saliency_merge.specialize(variant=variant), saliency_merge.reference):
        assert merge(x, mass, labels, 4).tolist() == [[[2] * 4, [0] * 4, [0] * 4, [9] * 4]]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("skew", [0, 0.97])
def test_means_are_right_even_if_one_cluster_takes_nearly_every_token(variant, skew):
    call = (*tokens(2, 600, 132, 9, skew), 9)
    merged = saliency_merge.specialize(variant=variant)(*call)
    np.testing.assert_allclose(merged, by_matrix_product(*call), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("length", "clusters", "skew"), [(4300, 600, 0), (4300, 300, 0.99)])
def test_long_sequences_with_many_clusters_are_sorted_by_several_blocks(length, clusters, skew):
    call = (*tokens(1, length, 4, clusters, skew), clusters)
    np.testing.assert_allclose(saliency_merge(*call), by_matrix_product(*call), rtol=0, atol=1e-6)


def test_clusters_of_every_size_around_a_piece_count_each_token_once():
    labels = np.repeat(np.arange(70), np.arange(70))[None]
    np.random.default_rng(0).shuffle(labels[0])
    x = np.random.default_rng(1).integers(0, 100, (*labels.shape, 4)).astype(np.float32)
    call = (x, np.ones(labels.shape, np.float32), labels, 70)
    np.testing.assert_allclose(saliency_merge(*call), by_matrix_product(*call), rtol=2**-22)


@pytest.mark.parametrize(
    ("dtype", "mass_dtype", "step"), [(np.float16, np.float32, 2**-10), (bfloat16, np.float16, 2**-7)]
)
def test_narrow_tokens_with_large_values_are_summed_in_f32(dtype, mass_dtype, step):
    x, mass, labels = tokens(1, 200, 24, 2)
    call = ((3000 + 100 * x).astype(dtype), (50 * mass).astype(mass_dtype), labels.astype(np.int32), 2)
    merged = saliency_merge(*call)
    assert merged.dtype == dtype
    np.testing.assert_allclose(merged.astype(np.float64), by_matrix_product(*call), rtol=step / 2)


@pytest.mark.parametrize("variant", ["small", "vectorised"])
def test_no_tokens_give_zeros(variant):
    out = np.ones((2, 3, 8), np.float32)
    saliency_merge.specialize(variant=variant)(*tokens(2, 0, 8, 3), 3, out=out)
    assert not out.any()


def test_no_clusters_are_refused():
    with pytest.raises(ArgumentError, match="num_clusters"):
        saliency_merge(*tokens(1, 4, 4, 2), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("skew", [0, 0.99])
@pytest.mark.parametrize(("shape", "clusters"), [((32, 4096, 768), 1024), ((1, 70_001, 131), 300), ((70_000, 3, 8), 2)])
def test_full_sizes_are_right_and_repeat_bit_for_bit(shape, clusters, skew):
    torch = pytest.importorskip("torch")
    arrays = tokens(*shape, clusters, skew)
    on_device = [torch.from_numpy(array).cuda() for array in arrays]
    merged = saliency_merge(*on_device, clusters)
    expected = by_matrix_product(*(array[-2:] for array in arrays), clusters)
    np.testing.assert_allclose(merged[-2:].cpu().numpy(), expected, rtol=0, atol=2e-6)
    assert all(torch.equal(saliency_merge(*on_device, clusters), merged) for _ in range(20))
