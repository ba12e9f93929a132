import re

import numpy as np
import pytest

from opspec import Dim, Kernel, Tensor, bf16, f32, op
from opspec.runtime.call.checks import check_call
from opspec.testing import Case, fuzz, replay
from opspec.testing.checks import check
from opspec.testing.derivatives import Derivatives
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.search import Options
from tests.samples import trainable
from tests.testing.samples.kinds import gate


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize(
    ("fault", "words"),
    [(1, r"grad_x\[\d+\] is"), (2, r"grad_x\[\d+\] is"), (3, r"grad_w\[64\] is 0, but differences of gate's")],
    ids=["a missing term", "a factor of 1.01", "one element at a tile's edge"],
)
def test_a_wrong_gradient_is_caught(fault, words, dtype):
    case = Case("portable", {"T": dtype.name}, {"N": 70}, gradient=("x", "w"))
    with pytest.raises(AssertionError, match=words):
        replay(gate(fault, [dtype]), case, backend="sim")


def test_fuzzing_the_forward_finds_it_and_names_the_backward():
    with pytest.raises(AssertionError) as failure:
        fuzz(gate(2), examples=8, backend="sim")
    assert re.search(r"gate_backward\[variant=portable.*\n(.*\n)+.*gradient=\('x', 'w'\)", str(failure.value))


@pytest.mark.parametrize("data", ["ties", "zeros"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_values_at_the_kinks_of_relu_and_clamp_raise_no_alarm(data, dtype):
    op = gate(0)
    for seed in range(6):
        case = Case("portable", {"T": dtype}, {"N": 12}, data, seed, gradient=("x", "w"))
        replay(op, case, backend="sim")


def test_a_pinned_forward_gives_way_where_it_cannot_take_the_backwards_case():
    case = Case("portable", {"T": "f32"}, {"N": 3}, gradient=("x", "w"))
    assert replay(gate(0).specialize(variant="even"), case, backend="sim") is None


def test_a_quick_check_of_a_backward_without_a_reference_uses_its_forwards():
    report = check(trainable.wave_backward, Options(FuzzTarget("sim", "sm_90a")))
    assert (report.op, report.verdict, report.cases) == ("wave_backward", "ok", 4)


def test_a_right_gradient_passes_a_full_run():
    report = fuzz(gate(0), examples=32, backend="sim")
    assert report.verdict == "ok" and report.variants["gate_backward.portable"] >= 10


@pytest.mark.parametrize("name", ["wave", "shifted_exp", "dropout", "weighted_total", "wave_backward"])
def test_every_form_of_backward_can_be_checked(name):
    assert fuzz(getattr(trainable, name), examples=12, backend="sim").verdict == "ok"


def objection(function, x, got, upstream=1):
    """To a gradient that is given, so that nothing is compiled."""
    vector, kernels = Tensor(f32, Dim("N")), [Kernel("unused.cu.j2", grid=1, block=1)]

    @op(inputs={"x": vector, "grad_y": vector}, outputs={"grad_x": vector}, kernels=kernels)
    def backward(x, grad_y):
        return NotImplemented

    @op(inputs={"x": vector}, outputs={"y": vector}, kernels=kernels, backward=backward)
    def forward(x):
        with np.errstate(all="ignore"):
            return function(x.astype("float64"))

    x = np.float32(x)
    given = check_call(backward._declaration, {"x": x, "grad_y": np.full_like(x, upstream)})
    derivatives = Derivatives(check_call(forward._declaration, {"x": x}), given, seed=0)
    return derivatives.judge({"grad_x": np.float32(got)}).objection


@pytest.mark.parametrize(
    ("function", "x", "slope"), [(lambda x: x**3, 0, 3), (np.sin, 0, np.cos(1)), (np.tanh, -100, 1 - np.tanh(1) ** 2)]
)
def test_nan_is_wrong_where_the_reference_is_smooth_or_flat(function, x, slope):
    assert "grad_x[0] is nan" in objection(function, [x, 1], [np.nan, slope])


@pytest.mark.parametrize("upstream", [0, 1])
@pytest.mark.parametrize("function", [np.sqrt, np.cbrt, np.abs, np.sign, lambda x: np.sqrt(np.abs(x))])
def test_nan_passes_where_there_is_no_derivative(function, upstream):
    assert objection(function, [0], [np.nan], upstream) is None


@pytest.mark.parametrize(
    "masked", [lambda x: -1e9, lambda x: -np.inf, lambda x: x - 1e9], ids=["large", "infinite", "added"]
)
def test_a_masked_output_widens_no_other_tolerance(masked):
    def function(x):
        return np.where([True, False], masked(x), x / 8)

    first = float(np.ndim(masked(np.ones(2))))
    assert objection(function, [1, 2], [first, 0.125]) is None
    assert "grad_x[1] is 0.12625" in objection(function, [1, 2], [first, 0.12625])


def test_a_long_step_is_allowed_its_own_error():
    """Where nearly all outputs are saturated, the reference looks like one that rounds to f32."""
    x = np.array([0, 16, -16, 16, 16, -16, 16])
    assert objection(np.tanh, x, 1 - np.tanh(x) ** 2) is None
