"""NumPy arrays go to the GPU where there is one, so these cases run on whichever backend the machine has."""

import numpy as np
import pytest

from opspec import ArgumentError, bf16, e4m3, f16, f32
from opspec.ops import block_dequant, fused_stack_quant, fused_stack_transpose_quant
from opspec.runtime.call.host_calls import Simulator
from opspec.runtime.call.staging import Staging
from opspec.runtime.gpu import device
from opspec.runtime.store import registry

BOTH = [fused_stack_quant, fused_stack_transpose_quant]


def checked(op, *args, **kwargs):
    """Run the op, and require its reference's bits."""
    results = op(*args, **kwargs)
    for result, expected in zip(results, op.reference(*args, **kwargs), strict=True):
        assert same_bits(result, expected)
    return results


def same_bits(a, b):
    a, b = a.astype("f4"), b.astype("f4")
    return a.shape == b.shape and ((a.view("u4") == b.view("u4")) | (np.isnan(a) & np.isnan(b))).all()


def every_bf16():
    values = np.arange(2**16, dtype="u2").view(bf16.numpy).astype("f4")
    return np.where(np.isnan(values), np.float32("nan"), values)


def test_the_references_fp8_rounding_is_torchs():
    torch = pytest.importorskip("torch")
    ties = every_bf16()
    values = np.concatenate([ties, np.nextafter(ties, np.float32("inf")), np.nextafter(ties, np.float32("-inf"))])
    expected = torch.from_numpy(values).clamp(-448, 448).to(torch.float8_e4m3fn).float().numpy()
    assert same_bits(e4m3.round(values), expected)


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_89"])
def test_software_and_hardware_rounding_agree_on_every_tie(arch):
    ties = every_bf16()
    values = np.concatenate([ties, np.nextafter(ties, np.float32(0))])
    x = np.resize(values[~(np.abs(values) > 448)], (1, 640, 128))
    backend = Simulator(arch) if device.absence() else Staging(device.get(0), older_arch=arch)
    q, scale = fused_stack_quant._runner.run(
        {"xs": x, "pow2": False, "eps": 448.0, "keep_stack": False}, backend=backend
    )
    assert (scale == 1).all() and same_bits(q, e4m3.round(x[0]))
    codes = np.arange(256, dtype="u1").view(e4m3.numpy).reshape(2, 128)
    assert same_bits(block_dequant._runner.run({"q": codes, "scale": scale[:1], "dtype": f32}, backend=backend), codes)


def test_a_block_worked_by_hand():
    x = np.array([[7.0, -1.0, 0.3], [0.0, 2.0, 3.3]], "f4")  # s = 64; 19.2 lies between 18 and 20, 211.2 near 208
    q, scale = fused_stack_quant([x])
    assert q.astype("f4").tolist() == [[448, -64, 20], [0, 128, 208]] and scale.tolist() == [[1 / 64]]
    assert fused_stack_transpose_quant([x])[0].astype("f4").tolist() == [[448, 0], [-64, 128], [20, 208]]
    assert block_dequant(q, scale, dtype=f32).tolist() == [[7, -1, 0.3125], [0, 2, 3.25]]
    assert fused_stack_quant([x * 1.5], pow2=True)[1].tolist() == [[1 / 32]]
    assert fused_stack_quant([x], eps=14)[1].tolist() == [[1 / 32]]


@pytest.mark.parametrize("op", BOTH)
def test_zeros_tiny_values_nan_and_infinity(op):
    xs = np.zeros((5, 16, 16), "f4")
    xs[1, 3, 3], xs[2], xs[3], xs[4, 0, 0] = 1, 1e-37, 2, np.inf
    xs[3, 5, 5] = np.nan
    q, scale = checked(op, xs)
    q = q.astype("f4").reshape(xs.shape)
    assert scale[0] == 1 and np.isfinite(scale[:4]).all() and scale[2] > 0 and np.isinf(scale[4])
    assert not q[0].any() and np.count_nonzero(q[1]) == 1 and q[2].all()
    assert np.argwhere(np.isnan(q[:4])).tolist() == [[3, 5, 5]]


@pytest.mark.parametrize("format", [f16, bf16])
def test_an_overflowing_quotient_becomes_the_dtypes_largest_value(format):
    _, scale = checked(fused_stack_quant, np.zeros((1, 8, 8), format.numpy), eps=1e-40)
    assert scale[0, 0] == np.float32(1) / np.float32(format.max)


@pytest.mark.parametrize(
    "shape, blocks", [((129, 127), (2, 1)), pytest.param((576, 7168), (5, 56), marks=pytest.mark.gpu)]
)
def test_ragged_blocks_get_scales_of_their_own(shape, blocks):
    xs = [np.random.default_rng(seed).normal(size=shape).astype(bf16.numpy) for seed in range(2)]
    assert checked(fused_stack_quant, xs)[1].shape == (2 * blocks[0], blocks[1])
    assert checked(fused_stack_transpose_quant, xs)[1].shape == (2 * blocks[1], blocks[0])


@pytest.mark.parametrize("op", BOTH)
def test_lists_of_any_length_share_one_kernel(op):
    stack = np.random.default_rng(0).normal(size=(300, 1, 3)).astype("f4")
    checked(op, [stack[0]])
    compiles = registry.current().compiles
    for xs in (list(stack[:2]), list(stack[:256]), list(stack), stack):
        checked(op, xs)
    assert registry.current().compiles == compiles


@pytest.mark.parametrize("op", BOTH)
def test_a_kept_stack_comes_back_from_block_dequant_though_its_rows_end_in_a_partial_block(op):
    xs = np.float32([1, 64])[:, None, None] * np.full((2, 224, 224), 3.5, "f4")  # flat, its scales would also fit
    q, scale = checked(op, xs, keep_stack=True)
    assert (q.shape, scale.shape) == ((2, 224, 224), (2, 2, 2))
    np.testing.assert_array_equal(block_dequant(q, scale, dtype=f32), xs)


def test_empty_matrices_give_empty_results():
    assert [result.shape for result in fused_stack_quant([np.empty((0, 200), "f4")] * 2)] == [(0, 200), (0, 2)]


@pytest.mark.parametrize(
    "xs, words",
    [
        ([], "holds 0 arrays, expected 1 or more"),
        ([np.ones((1, 1), "f4")] * 65536, "holds 65536 arrays"),
        ([np.ones((2, 2), "f4"), np.ones((2, 3), "f4")], r"xs\[1\] is f32\[2, 3\], but xs\[0\] is f32\[2, 2\]"),
        (np.ones((2, 2), "f4"), r"expected the axes \(N, M, K\)"),
    ],
)
def test_a_wrong_list_is_refused(xs, words):
    with pytest.raises(ArgumentError, match=words):
        fused_stack_quant(xs)
