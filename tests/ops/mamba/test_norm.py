import numpy as np
import pytest

from opspec import ArgumentError
from opspec.ops import gated_rms_norm
from opspec.ops.mamba.norm import gated_rms_norm_rows
from opspec.ops.mamba.norm_backward import gated_rms_norm_rows_backward
from opspec.testing import Case, replay

pytestmark = pytest.mark.usefixtures("on_simulated_hopper")


def test_each_group_is_divided_by_its_own_root_mean_square():
    y = gated_rms_norm(np.float32([1, 7, -2, 2]), None, np.float32([5, 10, 1, 3]), eps=0, group_size=2)
    np.testing.assert_allclose(y, [1, 14, -1, 3], rtol=1e-6)


@pytest.mark.parametrize(("norm_before_gate", "group_size"), [(False, None), (True, 12)])
def test_the_result_and_gradients_are_torchs_for_slices_with_several_axes(norm_before_gate, group_size):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    wide, weight = torch.randn(2, 3, 2 * 264, requires_grad=True), torch.randn(264, requires_grad=True)
    (x, z), size = wide.split(264, dim=-1), group_size or 264
    gate = torch.nn.functional.silu(z)
    values = (x if norm_before_gate else x * gate).unflatten(-1, (-1, size))
    exact = (
        torch.nn.functional.rms_norm(values, (size,), eps=1e-5).flatten(2) * weight * (gate if norm_before_gate else 1)
    )
    y = gated_rms_norm(x, z, weight, group_size=group_size, norm_before_gate=norm_before_gate)
    torch.testing.assert_close(y, exact)
    grad_y = torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(result, (wide, weight), grad_y, True) for result in (y, exact)))


def test_the_backward_of_a_group_too_wide_to_keep_in_f32_matches_its_reference():
    grad_y, x, z = np.random.default_rng(0).standard_normal((3, 2, 5128), np.float32)
    backward = gated_rms_norm_rows_backward
    for result, exact in zip(
        *(f(grad_y, x, z, x[0], group_size=5128) for f in (backward, backward.reference)), strict=True
    ):
        np.testing.assert_allclose(result, exact, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4), (3, 0)])
def test_an_empty_array_gives_an_empty_result(shape):
    x = np.ones(shape, np.float32)
    assert gated_rms_norm(x, None, np.ones(shape[-1], np.float32)).shape == shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"z": np.ones((3, 2, 4), np.float32)}, r"z has shape \[3, 2, 4\], expected x's, \[2, 3, 4\]"),
        ({"group_size": 3}, "gated_rms_norm: .*whole number of groups"),
        ({"x": 1.0}, "at least one axis"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ArgumentError, match=message):
        gated_rms_norm(**{"x": np.ones((2, 3, 4), np.float32), "z": None, "weight": np.ones(4, np.float32)} | changes)


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    grad_y, x, z = np.random.default_rng(0).standard_normal((3, 3000, 2048), np.float32)
    runs = [gated_rms_norm_rows_backward(grad_y, x, z, x[0], z[0], group_size=512) for _ in range(4)]
    assert len({b"".join(array.tobytes() for array in run) for run in runs}) == 1


def test_the_fuzzer_accepts_the_gradient_at_zero_among_values_that_dwarf_eps():
    # With groups of 1 the norm is nearly a sign function, whose whole bend lies within one step of the differences.
    flags = {"z": False, "bias": True, "norm_before_gate": False}
    choices = flags | {"T": "bf16", "GATE": "bf16", "WEIGHT": "f32", "GROUP_SIZE": 1, "SM_THREADS": 640}
    case = Case("portable", choices, {"ROWS": 1, "CHANNELS": 5}, "ties", 288, gradient=("x", "z", "weight", "bias"))
    assert case.arguments(gated_rms_norm_rows)["x"].tolist() == [[-50, -150, 100, -100, 0]]
    replay(gated_rms_norm_rows, case, backend="sim", arch="sm_90a")
