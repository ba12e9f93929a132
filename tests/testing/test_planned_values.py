"""Faults that only particular values show, on seeds whose drawn cases miss them."""

import numpy as np
import pytest

from opspec import Dim, Kernel, Tensor, Values, ceil_div, f32, i32, op
from opspec.testing import fuzz
from opspec.testing.values import can_be_small

N = Dim("N", max=4096)
X = Tensor(f32, N)


def elementwise(statement):
    body = f"const int i = blockIdx.x * 256 + threadIdx.x; if (i < N) {statement};"
    return [Kernel(source="{% call kernel() %}" + body + "{% endcall %}", grid=ceil_div(N, 256), block=256)]


@pytest.mark.parametrize("seed", [1, 2])
def test_a_tie_that_is_rounded_the_wrong_way_fails(seed):
    inputs, kernels = {"x": Tensor(f32, N, values=Values(-127, 127))}, elementwise("out[i] = roundf(x[i])")

    @op(inputs=inputs, outputs={"out": Tensor(i32, N)}, kernels=kernels)
    def nearest(x):
        return np.rint(x).astype(np.int32)

    with pytest.raises(AssertionError, match="exactly"):
        fuzz(nearest, examples=32, seed=seed, backend="sim")


@pytest.mark.parametrize(("floor", "noted"), [("1e-7f", False), ("1e-12f", True)])
def test_a_wrong_floor_under_a_norm_is_noted(floor, noted):
    @op(inputs={"x": X}, outputs={"out": X}, kernels=elementwise(f"out[i] = x[i] / fmaxf(fabsf(x[i]), {floor})"))
    def direction(x):
        return x / np.maximum(np.abs(x.astype(np.float64)), 1e-7)

    assert ("very small values" in str(fuzz(direction, examples=32, backend="sim").notes)) == noted


def test_a_gradient_that_is_nan_at_a_kink_is_noted():
    kernels = elementwise("grad_x[i] = grad_out[i] * (fmaxf(x[i], 0.0f) / x[i])")

    @op(inputs={"x": X, "grad_out": X}, outputs={"grad_x": X}, kernels=kernels)
    def relu_backward(x, grad_out):
        return NotImplemented

    @op(inputs={"x": X}, outputs={"out": X}, kernels=elementwise("out[i] = fmaxf(x[i], 0.0f)"), backward=relu_backward)
    def relu(x):
        return np.maximum(x, 0)

    assert "not finite at a kink" in str(fuzz(relu, examples=32, backend="sim").notes)


def test_stated_scales_rule_out_small_values_even_if_they_are_the_usual_ones():
    assert can_be_small(Values(), f32) and not can_be_small(Values(scales=(1e-2, 100)), f32)
