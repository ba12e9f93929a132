import inspect

import numpy as np
import pytest

from opspec import Axes, Dim, DType, Flag, Kernel, Operation, Scalar, SpecError, Tensor, f16, f32, given, i32, op
from opspec.spec import forms, gradients
from tests.commands import command
from tests.samples.trainable import shifted_exp_backward, wave, wave_backward

N = Dim("N")
X = Tensor(f32, N)


def declare(name, inputs, outputs, **options):
    def reference(): ...

    reference.__name__ = name
    reference.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in inputs])
    return op(inputs=inputs, outputs=outputs, kernels=[Kernel("k.cu.j2", grid=1, block=32)], **options)(reference)


def backward(takes=None, returns=None, **options):
    return declare("back", {"x": X, "grad_y": X} | (takes or {}), returns or {"grad_x": X}, **options)


def forward(backward, takes=None, **options):
    return declare("ahead", {"x": X} | (takes or {}), {"y": X}, backward=backward, **options)


@pytest.mark.parametrize(
    "fault, words",
    [
        (lambda: forward(print), "ahead: backward must be an op"),
        (lambda: forward(backward().specialize(variant="portable")), "with nothing pinned"),
        (lambda: forward(None, saved={"s": X}), "it has none"),
        (lambda: forward(backward(), saved={"s": X}), "saves s, which back does not take"),
        (lambda: forward(backward(), saved={"y": X}), "both an output and saved"),
        (lambda: forward(backward(), saved={"x": X}), "x is used twice"),
        (lambda: forward(backward(), saved=[X]), "saved must be a dict"),
        (lambda: forward(backward(), saved={"s": Tensor(f32, N, strided=True)}), "saved s: optional, inplace"),
        (lambda: forward(backward(), saved={"s": Tensor(f32, Dim("M"))}), "no input sets Dim M"),
        (lambda: forward(backward({"z": X})), "back takes z, but a backward can take only x, y, grad_y"),
        (lambda: forward(backward({"n": Dim("M")})), "back takes n"),
        (lambda: forward(backward({"grad_y": Tensor(f32, N + 1)})), r"grad_y as f32\[N \+ 1\], expected f32\[N\]"),
        (lambda: forward(backward({"y": Tensor(f16, N)})), r"y as f16\[N\], expected f32\[N\]"),
        (lambda: forward(backward({"w": Tensor(f32, Dim("A"))}), {"w": Tensor(f32, Axes("A"))}), r"f32\[\*A\]"),
        (lambda: forward(backward({"a": Flag()}), {"a": Scalar(f32)}), "a as a flag, expected a scalar f32"),
        (lambda: forward(backward({"b": X}), {"b": Tensor(f32, N, optional=True)}), "b is optional, so back must"),
        (
            lambda: forward(backward({"w": Tensor(DType("T", f32), N)}), {"w": Tensor(DType("T", f32, f16), N)}),
            r"expected T\(f16\|f32\)",
        ),
        (lambda: forward(declare("back", {"x": X}, {"grad_x": X})), "gradient of no output. Expected grad_y"),
        (lambda: forward(backward(returns={"dx": X})), "returns dx, but a backward can return only grad_x"),
        (lambda: forward(backward(returns={"grad_i": X}), {"i": Tensor(i32, N)}), "returns grad_i"),
        (lambda: forward(backward(returns={"grad_x": Tensor(f32, N, 1)})), r"grad_x as f32\[N, 1\], expected f32\[N\]"),
        (lambda: forward(backward(), {"state": Tensor(f32, N, inplace=True)}), "ahead updates state in place"),
        (lambda: forward(backward({"x": Tensor(f32, N, inplace=True)})), "back updates x in place"),
    ],
)
def test_a_backward_that_does_not_fit_is_refused(fault, words):
    with pytest.raises(SpecError, match=words):
        fault()


def test_only_the_saving_form_writes_the_saved_arrays():
    x, w = np.full((2, 3), 0.5, "f4"), np.ones(3, "f4")
    y, _ = wave(x, w)
    same, _, slope = Operation(gradients.saving(wave._declaration))(x, w)
    assert np.array_equal(y, same) and np.allclose(slope, np.cos(0.5))


def test_a_backward_skips_the_gradients_of_unwanted_and_absent_inputs():
    x, w = np.full((2, 3), 0.5, "f4"), np.full(3, 4, "f4")
    arguments = (x, w, None, 1.0, np.ones_like(x), np.ones_like(x))
    grad_x, grad_w, grad_bias = wave_backward(*arguments)
    assert (grad_x == 4).all() and grad_w.tolist() == [1] * 3 and grad_bias.shape == (0,)
    only_x = gradients.backward_for(wave._declaration, ["x"])
    assert np.array_equal(Operation(only_x)(*arguments), grad_x)
    assert only_x.name == "wave_backward_00" and forms.form_named(wave_backward._declaration, only_x.name) is only_x


def test_a_backward_can_take_an_output_named_out():
    out, grad_x = np.full(2, 3, "f4"), np.zeros(2, "f4")
    shifted_exp_backward(out=out, grad_out=out, grads=grad_x)
    assert grad_x.tolist() == [9, 9]


def test_plain_cuda_gets_a_null_pointer_for_an_array_that_is_not_saved():
    source = "__global__ void twice(float* y, float* s, bool on) { *y = 2 * on + (s != nullptr); if (s) *s = 5; }"

    @op(
        inputs={"x": X},
        outputs={"y": X},
        saved={"s": X},
        backward=backward({"s": X}),
        kernels=[Kernel(source=source, entry="twice", args=("y", "s", given("s")), grid=1, block=1)],
    )
    def ahead(x):
        return NotImplemented

    x = np.ones(1, "f4")
    assert ahead(x) == 0 and np.concatenate(Operation(gradients.saving(ahead._declaration))(x)).tolist() == [3, 5]


def test_show_names_the_backward():
    status, printed = command("show", "tests.samples.trainable:wave")
    assert status == 0 and "wave_backward, for the gradients of x, w, bias" in printed and "\nsaved\n  slope" in printed
