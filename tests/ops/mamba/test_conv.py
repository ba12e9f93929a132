import numpy as np
import pytest

from opspec import ArgumentError
from opspec.ops import causal_conv1d, causal_conv1d_step
from opspec.ops.mamba.conv_backward import causal_conv1d_backward

pytestmark = pytest.mark.usefixtures("on_simulated_hopper")
each_form = pytest.mark.parametrize("convolve", [causal_conv1d, causal_conv1d.reference], ids=["kernel", "reference"])

DIGITS = np.float32([[100, 10, 1]])  # a result's digits are its three inputs, the oldest first


def column(*values):
    return np.float32(values)[..., None]


def drawn(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@each_form
def test_packed_sequences_start_from_their_own_states(convolve):
    x, initial = column([9, 1, 2, 3, 4, 9]), column([5, 6], [7, 7], [8, 9])
    y, final = convolve(x, DIGITS, initial_state=initial, cu_seqlens=np.int32([1, 4, 4, 5]))
    assert y.ravel().tolist() == [0, 561, 612, 123, 894, 0]
    assert final[..., 0].tolist() == [[2, 3], [7, 7], [9, 4]]


@each_form
def test_seq_idx_starts_a_sequence_at_each_change_and_pads_where_negative(convolve):
    x, initial = column([1, 2, np.nan, 3, 4, 5]), column([8, 9])
    y, final = convolve(x, DIGITS, initial_state=initial, seq_idx=np.int32([[4, 4, -1, 4, 4, 7]]))
    assert y.ravel().tolist() == [891, 912, 0, 3, 34, 5]
    assert final.ravel().tolist() == [0, 5]


def test_the_result_and_every_gradient_are_torchs_for_a_slice_longer_than_a_block():
    torch = pytest.importorskip("torch")
    wide, weight, bias, initial, grad_y, grad_final = drawn((2, 130, 20), (8, 4), 8, (2, 3, 8), (2, 130, 8), (2, 3, 8))
    x, options = wide[..., 4:12], {"silu": True, "initial_state": initial}
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, weight, bias, initial)]
    inputs = torch.cat([leaves[3], leaves[0]], dim=1)
    y = torch.nn.functional.silu(torch.nn.functional.conv1d(inputs.mT, leaves[1][:, None], leaves[2], groups=8)).mT
    gradients = torch.autograd.grad([y, inputs[:, -3:]], leaves, [torch.tensor(grad_y), torch.tensor(grad_final)])
    ours = causal_conv1d_backward(grad_y, x, weight, bias, grad_final_state=grad_final, **options)
    for result, exact in zip([causal_conv1d(x, weight, bias, **options)[0], *ours], [y, *gradients], strict=True):
        np.testing.assert_allclose(result, exact.detach(), rtol=1e-5, atol=2e-5)


def test_a_nan_reaches_no_gradient_of_another_sequence():
    x, weight, grad_y = drawn((1, 9, 4), (4, 4), (1, 9, 4))
    x[0, 3:6] = grad_y[0, 3:6] = np.nan
    grad_x = causal_conv1d_backward(grad_y, x, weight, silu=True, cu_seqlens=np.int32([0, 3, 6, 9]))[0]
    assert np.isnan(grad_x[0]).any(axis=1).tolist() == [False] * 3 + [True] * 3 + [False] * 3


def test_thousands_of_packed_sequences_are_each_found():
    offsets = np.sort(np.random.default_rng(0).integers(0, 41, 1100, np.int32))
    x, initial = drawn((1, 40, 1), (1099, 2, 1))
    results = [
        f(x, DIGITS, initial_state=initial, cu_seqlens=offsets) for f in (causal_conv1d, causal_conv1d.reference)
    ]
    for result, exact in zip(*results, strict=True):
        np.testing.assert_allclose(result, exact, atol=1e-4)


def test_offsets_that_are_out_of_range_or_of_order_touch_no_other_memory():
    y, _ = causal_conv1d(
        column([1, 2, 3]), DIGITS, initial_state=column([0, 0], [0, 0], [0, 0]), cu_seqlens=np.int32([-5, 2**30, 1, 7])
    )
    assert y[0, 0, 0] == 1


def test_steps_continue_from_a_final_state_and_leave_padded_slots_alone():
    _, final = causal_conv1d(column([1, 2, 3], [4, 5, 6]), DIGITS)
    slots = np.int32([1, 0, 5])
    ys = [causal_conv1d_step(final, column(x, 9, 9), DIGITS, slots=slots, pad_slot=0).ravel().tolist() for x in (7, 8)]
    assert ys == [[567, 0, 0], [678, 0, 0]]
    assert final[..., 0].tolist() == [[2, 3], [7, 8]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: causal_conv1d(column([1]), np.ones((1, 5), np.float32)), "at most 4"),
        (lambda: causal_conv1d(column([1], [2]), DIGITS, cu_seqlens=np.int32([0, 1])), "one row"),
        (
            lambda: causal_conv1d(column([1]), DIGITS, cu_seqlens=np.int32([0, 1]), seq_idx=np.int32([[0]])),
            "not by both",
        ),
        (lambda: causal_conv1d_step(column([1]), column(1), DIGITS), "at least WIDTH - 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    x, weight, bias, grad_y = drawn((3, 2000, 1024), (1024, 4), 1024, (3, 2000, 1024))
    runs = [[array.tobytes() for array in causal_conv1d_backward(grad_y, x, weight, bias, silu=True)] for _ in range(4)]
    assert all(run == runs[0] for run in runs)
