import numpy as np
import pytest

from opspec import ArgumentError, bf16, f32
from opspec.ops import fused_stack_quant, group_dequant, group_quant, swiglu_quant
from tests.ops.fp8.test_blocks import same_bits


def test_a_row_worked_by_hand():
    x = np.zeros(131, "f4")
    x[:3], x[128:] = [7.0, -1.0, 0.3], [0.0, 1.0, -1.75]  # s is 64, then 256 in the short group
    q, scale = group_quant(x)
    assert q.astype("f4")[[0, 1, 2, 128, 129, 130]].tolist() == [448, -64, 20, 0, 256, -448]
    assert scale.tolist() == [1 / 64, 1 / 256]
    assert group_dequant(q, scale, dtype=f32)[[0, 2, 130]].tolist() == [7, 0.3125, -1.75]
    assert group_quant(x * 1.5, pow2=True)[1].tolist() == [1 / 32, 1 / 128]
    assert group_quant(x, eps=3.5)[1].tolist() == [1 / 64, 1 / 128]


def test_a_group_is_quantised_as_a_block_of_one_row_is():
    x = np.random.default_rng(0).normal(size=(6, 200)).astype(bf16.numpy)
    x[1], x[2, :128], x[3, 5], x[4, 150] = 0, 1e-38, np.nan, np.inf
    assert all(map(same_bits, group_quant(x), fused_stack_quant(x[:, None])))


@pytest.mark.parametrize("op", [group_quant, swiglu_quant])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_column_major_scales_have_deepgemms_strides(op, library):
    x = pytest.importorskip(library).asarray(np.random.default_rng(0).normal(size=(5, 600)).astype("f4"))
    (q, scale), (dense_q, dense) = op(x, column_major_scales=True), op(x)
    assert np.from_dlpack(scale).strides == (4, 8 * 4) and (scale == dense).all()
    assert (group_dequant(q, scale, dtype=f32) == group_dequant(dense_q, dense, dtype=f32)).all()


def test_swiglu_quant_is_torchs_silu_and_product_in_f32_then_group_quant():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, prob = 3 * torch.randn(2, 3, 400).bfloat16(), torch.rand(2, 3)
    gate, up = x.float().chunk(2, -1)
    expected_q, expected_scale = group_quant(torch.nn.functional.silu(gate) * up * prob[..., None])
    q, scale = swiglu_quant(x, prob)
    torch.testing.assert_close(scale, expected_scale, rtol=2e-6, atol=0)
    assert (q.float() != expected_q.float()).sum() <= 1  # a value within f32's error of a tie may round either way


def test_a_group_of_very_negative_gates_keeps_its_precision():
    gate = np.float32([-80, -81, -85])
    q, scale = swiglu_quant(np.concatenate([gate, np.ones(3, "f4")]))
    np.testing.assert_allclose(group_dequant(q, scale, dtype=f32), gate * np.exp(gate.astype("f8")), rtol=2**-4)


def test_swiglu_quant_refuses_an_odd_width():
    with pytest.raises(ArgumentError, match="a multiple of 2"):
        swiglu_quant(np.ones((2, 5), "f4"))


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True], ids=["group_quant", "swiglu_quant"])
def test_torchs_block_scaled_matmul_takes_our_activations_and_weights(fused):
    torch = pytest.importorskip("torch")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch has this matmul only on Hopper")
    torch.manual_seed(0)
    rows, depth, columns = 1000, 7168, 2048
    # Magnitudes differ from group to group and from block to block, so that a misplaced scale shows.
    x = torch.randn(rows, (1 + fused) * depth, device="cuda")
    x = (x * torch.randn(rows, x.shape[1] // 128, device="cuda").exp().repeat_interleave(128, 1)).bfloat16()
    sizes = torch.randn(columns // 128, depth // 128, device="cuda").exp()
    weight = (torch.randn(columns, depth, device="cuda") * sizes.kron(torch.ones(128, 128, device="cuda"))).bfloat16()
    q, scale = (swiglu_quant if fused else group_quant)(x, column_major_scales=True)
    weight_q, weight_scale = fused_stack_quant([weight])
    found = torch._scaled_mm(q, weight_q.T, scale, weight_scale.T, out_dtype=torch.bfloat16).double()

    x = x.double()
    exact = (torch.nn.functional.silu(x[:, :depth]) * x[:, depth:] if fused else x) @ weight.double().T
    assert (found - exact).norm() / exact.norm() < 0.04  # each factor is off by 2.65% in the mean square


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    torch = pytest.importorskip("torch")
    x = torch.randn(2**31 // 7168 + 99, 7168, device="cuda", dtype=torch.bfloat16)
    q, scale = group_quant(x)
    for found, expected in zip((q, scale), group_quant.reference(x[-3:]), strict=True):
        assert same_bits(found[-3:].float().cpu().numpy(), expected)
    assert torch.equal(group_dequant(q, scale)[-3:], group_dequant(q[-3:], scale[-3:]))
    assert torch.equal(swiglu_quant(x)[1][-3:], swiglu_quant(x[-3:])[1])
