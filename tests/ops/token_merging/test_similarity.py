import math

import ml_dtypes
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy

from opspec import ArgumentError, bf16, f16
from opspec.ops import attention_entropy, cosine_similarity

BF16 = ml_dtypes.bfloat16


@pytest.fixture(params=["sm_90a", "sm_75"])
def arch(request, monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    monkeypatch.setenv("OPSPEC_SIM_ARCH", request.param)


def tokens(*shape, dtype=np.float32, spread=0.5):
    return (spread * np.random.default_rng(0).standard_normal(shape, np.float32)).astype(dtype)


def scipy_entropy(x, scale=None):
    x = x.astype(np.float64)
    scale = x.shape[-1] ** -0.5 if scale is None else scale
    return entropy(softmax(scale * x @ x.swapaxes(-1, -2), axis=-1), axis=-1)


def scipy_cosine(x):
    return np.stack([1 - cdist(rows, rows, "cosine") for rows in x.astype(np.float64)])


def test_entropy_of_two_orthogonal_tokens_is_that_of_a_biased_coin():
    x = np.eye(2, dtype=np.float32)[None]
    expected = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    np.testing.assert_allclose(attention_entropy(x, math.log(3)), [[expected] * 2], atol=1e-6)
    np.testing.assert_allclose(attention_entropy.reference(x, math.log(3)), [[expected] * 2], atol=1e-6)


def test_entropy_is_the_mean_over_layers(arch):
    x = tokens(2, 2, 131, 21)
    np.testing.assert_allclose(attention_entropy(x), scipy_entropy(x).mean(axis=0), atol=3e-6)


def test_entropy_takes_more_layers_than_it_has_warps():
    x = tokens(19, 1, 5, 4, spread=1)
    np.testing.assert_allclose(attention_entropy(x), scipy_entropy(x).mean(axis=0), atol=3e-6)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_entropy_ignores_padding_at_any_sign_of_scale(scale):
    x = tokens(1, 131, 12)
    np.testing.assert_allclose(attention_entropy(x, scale), scipy_entropy(x, scale), atol=3e-6)


def test_entropy_survives_a_zero_token_and_massive_activations():
    x = tokens(1, 140, 32)
    x[0, 3] = 0
    x[0, 0, 7] = x[0, 135, 7] = 3000
    x[0, 135] = x[0, 0]
    result = attention_entropy(x)
    np.testing.assert_allclose(result[0, [3, 0, 135]], [math.log(140), math.log(2), math.log(2)], atol=1e-6)
    np.testing.assert_allclose(result, scipy_entropy(x), atol=2e-5)


def test_entropy_comes_in_f32_or_in_the_dtype_of_x():
    x = tokens(1, 9, 8, dtype=BF16)
    result = attention_entropy(x, dtype=bf16)
    assert result.dtype == BF16
    np.testing.assert_allclose(result.astype(np.float64), scipy_entropy(x), rtol=2**-8)
    with pytest.raises(ArgumentError, match="dtype"):
        attention_entropy(x, dtype=f16)


@pytest.mark.parametrize("variant", ["wgmma_symmetric", "wgmma"])
def test_entropy_of_more_panels_than_one_band_or_one_sweep_each(variant, monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    x = tokens(1, 9 * 128 + 1, 8, dtype=BF16, spread=1)
    np.testing.assert_allclose(attention_entropy.specialize(variant=variant)(x), scipy_entropy(x), atol=1e-5)


def test_cosine_adds_eps_to_the_product_of_the_norms():
    x = np.array([[[3, 4], [4, 3], [0, 0]]], np.float32)
    expected = [[[25 / 30, 24 / 30, 0], [24 / 30, 25 / 30, 0], [0, 0, 0]]]
    np.testing.assert_allclose(cosine_similarity(x, 5.0), expected, rtol=1e-6)
    np.testing.assert_allclose(cosine_similarity.reference(x, 5.0), expected, rtol=1e-6)


def test_f32_cosine_is_accurate_and_symmetric_at_any_magnitude(arch):
    x = tokens(1, 133, 70) * np.logspace(-36, 36, 133, dtype=np.float32)[:, None]
    result = cosine_similarity(x, 0.0)
    np.testing.assert_allclose(result, scipy_cosine(x), atol=1e-6)
    np.testing.assert_array_equal(result, result.swapaxes(1, 2))


def test_f32_cosine_does_not_drift_over_long_parallel_tokens():
    x = 1 + tokens(1, 5, 4096, spread=0.1)
    np.testing.assert_allclose(cosine_similarity(x), scipy_cosine(x), atol=2e-6)


def test_a_nan_spoils_only_its_own_row_and_column_of_the_cosines():
    x = tokens(1, 5, 6)
    x[0, 2, 1] = np.nan
    spoiled = np.arange(5) == 2
    np.testing.assert_array_equal(np.isnan(cosine_similarity(x)[0]), spoiled[:, None] | spoiled)


def test_cosine_stores_left_over_from_one_tile_are_written_during_the_next(monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    x = tokens(3, 520, 136, dtype=np.float16)
    result = cosine_similarity(x)
    np.testing.assert_allclose(result, scipy_cosine(x), rtol=2**-11, atol=2e-6)
    np.testing.assert_array_equal(result, result.swapaxes(1, 2))


@pytest.mark.parametrize(("batch", "count"), [(0, 4), (2, 0)])
def test_no_tokens_give_empty_results(batch, count):
    x = np.zeros((batch, count, 8), np.float32)
    assert attention_entropy(x).shape == (batch, count)
    assert cosine_similarity(x).shape == (batch, count, count)


def gpu_tokens(shape, dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch, torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") / 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(4, 8, 2048, 768), (3, 5, 2731, 385), (1, 1, 65536, 768)])
def test_entropy_at_full_size_is_accurate_repeatable_and_lean(shape, dtype):
    torch, x = gpu_tokens(shape, dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = attention_entropy(x)
    assert torch.cuda.max_memory_allocated() - before < 2 * x.nbytes
    assert torch.equal(result, attention_entropy(x))
    step = shape[2] // 500
    logits = x[:, :, ::step].double() @ x.double().mT * shape[-1] ** -0.5
    expected = torch.special.entr(logits.softmax(dim=-1)).sum(dim=-1).mean(dim=0)
    torch.testing.assert_close(result[:, ::step].double(), expected, rtol=0, atol=1e-5 if dtype == "float32" else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(32, 2048, 768), (5, 2731, 385), (2, 1024, 8192)])
def test_cosine_at_full_size_is_accurate_repeatable_and_symmetric(shape, dtype):
    torch, x = gpu_tokens(shape, dtype)
    x[0] += 4
    result = cosine_similarity(x)
    assert torch.equal(result, result.mT)
    assert torch.equal(result, cosine_similarity(x))
    for ours, rows in zip(result, x, strict=True):
        unit = torch.nn.functional.normalize(rows.double(), dim=-1)
        rtol = 0 if dtype == "float32" else torch.finfo(x.dtype).eps
        torch.testing.assert_close(ours.double(), unit @ unit.T, rtol=rtol, atol=1e-5)


@pytest.mark.gpu
def test_cosine_reaches_past_two_to_the_31_elements():
    torch, x = gpu_tokens((1, 46400, 64), "bfloat16")
    unit = torch.nn.functional.normalize(x[0].double(), dim=-1)
    torch.testing.assert_close(cosine_similarity(x)[0, -1].double(), unit @ unit[-1], rtol=2**-8, atol=1e-5)
