import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec import ArgumentError, Kernel, Tensor, f32, op, u32
from opspec.ops import gumbel_logits, gumbel_softmax

VARIANTS = ["warp_rows", "block_rows", "wide_rows", "portable"]


def saliencies(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_the_first_draw_of_seed_zero_is_the_published_philox_word():
    uniform = (2 * (0x6627E8D5 >> 9) + 1) / 2**24
    logit = gumbel_logits(np.float32([[1.5]]), 0.5, seed=0)
    assert logit[0, 0] == pytest.approx((1.5 - math.log(-math.log(uniform))) / 0.5, abs=2e-6)


@pytest.mark.parametrize("seed", [7, None])
def test_the_noise_has_the_gumbel_distribution(seed):
    stats = pytest.importorskip("scipy.stats")
    noise = gumbel_logits(np.zeros((8, 5000), np.float32), 1.0, seed=seed)
    assert stats.kstest(noise.ravel(), stats.gumbel_r.cdf).pvalue > 1e-7
    assert abs(np.corrcoef(noise[:, :-1].ravel(), noise[:, 1:].ravel())[0, 1]) < 0.03


@pytest.mark.parametrize("operation", [gumbel_logits, gumbel_softmax])
def test_the_argmax_follows_the_softmax(operation):
    stats = pytest.importorskip("scipy.stats")
    chances, draws = np.array([0.5, 0.25, 0.15, 0.08, 0.02]), 3000
    winners = operation(np.tile(np.log(chances, dtype=np.float32), (draws, 1)), 0.3, seed=1).argmax(axis=1)
    assert stats.chisquare(np.bincount(winners, minlength=5), draws * chances).pvalue > 1e-3


def test_random_bits_of_all_zeros_or_all_ones_give_finite_noise(tmp_path):
    (tmp_path / "noise.cu.j2").write_text(
        '{% include "token_merging/gumbel/gumbel.cuh" %}\n{% call kernel() %}\n'
        "out[threadIdx.x] = gumbel(Philox::to_uniform(bits[threadIdx.x]));\n{% endcall %}\n"
    )
    kernels = [Kernel(tmp_path / "noise.cu.j2", grid=1, block=2)]

    @op(inputs={"bits": Tensor(u32, 2)}, outputs={"out": Tensor(f32, 2)}, kernels=kernels)
    def noise(bits):
        return -np.log(-np.log((2 * (bits >> 9) + 1) / 2**24))

    expected = [-math.log(24 * math.log(2)), 24 * math.log(2)]
    np.testing.assert_allclose(noise(np.uint32([0, 2**32 - 1])), expected, rtol=5e-7)


@pytest.mark.parametrize("operation", [gumbel_logits, gumbel_softmax])
def test_a_seed_and_offset_fix_the_draws_and_no_seed_renews_them(operation):
    draws = [operation(saliencies(2, 20), 1.0, seed=s, offset=o) for s, o in [(1, 0), (2, 0), (1, 1), *[(None, 0)] * 2]]
    assert len({draw.tobytes() for draw in draws}) == 5
    np.testing.assert_array_equal(operation(saliencies(2, 20), 1.0, seed=1), draws[0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_softmax_is_that_of_the_logits_and_masked_tokens_get_nothing(variant):
    special = pytest.importorskip("scipy.special")
    saliency = saliencies(2, 2100)
    saliency[1, :2050] = -np.inf
    expected = special.softmax(gumbel_logits(saliency, 0.5, seed=3, offset=9).astype(np.float64), axis=1)
    found = gumbel_softmax.specialize(variant=variant)(saliency, 0.5, seed=3, offset=9)
    np.testing.assert_allclose(found, expected, rtol=2e-5)


@pytest.mark.parametrize("variant", ["block_rows", "portable"])
def test_a_fresh_softmax_sums_to_one(variant):
    found = gumbel_softmax.specialize(variant=variant)(saliencies(2, 1500), 0.2)
    np.testing.assert_allclose(found.sum(axis=1, dtype=np.float64), 1, rtol=1e-6)


def test_a_tiny_temperature_picks_one_token():
    saliency = saliencies(3, 20).astype(bfloat16)
    winners = gumbel_logits(saliency.astype(np.float32), 1.0, seed=5).argmax(axis=1)
    np.testing.assert_array_equal(gumbel_softmax(saliency, 1e-40, seed=5).astype(np.float32), np.eye(20)[winners])


@pytest.mark.parametrize("operation", [gumbel_logits, gumbel_softmax])
@pytest.mark.parametrize("temperature", [0.0, -1.0, math.nan])
def test_a_temperature_that_is_not_positive_is_refused(operation, temperature):
    with pytest.raises(ArgumentError, match="temperature"):
        operation(saliencies(1, 4), temperature)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 4096), (70_000, 9), (3, 200_003)])
def test_large_calls_match_the_reference(shape):
    saliency = saliencies(*shape)
    for operation, atol in [(gumbel_logits, 1e-5), (gumbel_softmax, 0)]:
        expected = operation.reference(saliency, 0.5, seed=2)
        np.testing.assert_allclose(operation(saliency, 0.5, seed=2), expected, rtol=2e-5, atol=atol)
