"""Small ops that between them use every feature of `backward=` and `saved=`."""

import numpy as np

from opspec import (
    Axes,
    Dim,
    DType,
    Kernel,
    Maybe,
    Scalar,
    Seed,
    Tensor,
    TensorList,
    bf16,
    ceil_div,
    f32,
    given,
    op,
    where,
)
from opspec.ops.philox import philox_uniform

ROWS, D, N, COUNT = Axes("ROWS"), Dim("D"), Dim("N"), Dim("COUNT", min=1)
T = DType("T", f32, bf16)
X, BIAS, VECTOR = Tensor(T, ROWS, D), Tensor(T, D, optional=True), Tensor(f32, N)


def kernel(case, elements):
    return Kernel("trainable.cu.j2", grid=ceil_div(elements, 32), block=32, define={"CASE": case, "SIZE": elements})


@op(
    inputs={
        "x": X,
        "w": Tensor(T, D),
        "bias": BIAS,
        "gain": Scalar(f32),
        "slope": Tensor(f32, ROWS, D),
        "grad_y": X,
        "grad_doubled": Tensor(T, ROWS, D, optional=True),
    },
    outputs={"grad_x": X, "grad_w": Tensor(f32, D, optional=True), "grad_bias": Tensor(T, D, optional=True)},
    kernels=[kernel("wave_x", ROWS * D), kernel("wave_columns", where(given("grad_w") | given("grad_bias"), D, 0))],
)
def wave_backward(x, w, bias, gain, slope, grad_y, grad_doubled=None):
    return NotImplemented


@op(
    inputs={"x": X, "w": Tensor(T, D), "bias": BIAS, "gain": Scalar(f32)},
    outputs={"y": X, "doubled": X},
    saved={"slope": Tensor(f32, ROWS, D)},
    kernels=[kernel("wave", ROWS * D)],
    backward=wave_backward,
)
def wave(x, w, bias=None, gain=1.0):
    """Return `gain * sin(x * w + bias)` and `2 * x`."""
    x = x.astype("float64")
    return float(gain) * np.sin(x * w.astype("float64") + (0 if bias is None else bias.astype("float64"))), 2 * x


@op(inputs={"out": VECTOR, "grad_out": VECTOR}, outputs={"grad_x": VECTOR}, kernels=[kernel("exp_backward", N)])
def shifted_exp_backward(out, grad_out):
    return out * grad_out


@op(
    inputs={"x": VECTOR, "shift": VECTOR},
    outputs={"out": VECTOR, "total": VECTOR},
    kernels=[kernel("exp", N)],
    backward=shifted_exp_backward,
)
def shifted_exp(x, shift):
    """Return `exp(x + shift)` and `x + shift`. The backward leaves out `shift` and the second output."""
    total = x.astype("float64") + shift
    return np.exp(total), total


@op(inputs={"grad_out": VECTOR, "seed": Seed()}, outputs={"grad_x": VECTOR}, kernels=[kernel("dropout_backward", N)])
def dropout_backward(grad_out, seed):
    return np.where(philox_uniform(grad_out.shape, seed, 0) < 0.5, 2 * grad_out, 0)


@op(
    inputs={"x": VECTOR, "seed": Seed()},
    outputs={"out": VECTOR},
    kernels=[kernel("dropout", N)],
    backward=dropout_backward,
)
def dropout(x, seed=None):
    """Zero half of the elements, and double the others."""
    return np.where(philox_uniform(x.shape, seed, 0) < 0.5, 2 * x, 0)


@op(
    inputs={"grad_out": Tensor(f32, N, D), "count": COUNT},
    outputs={"grad_xs": Tensor(f32, COUNT, N, D), "grad_base": Tensor(f32, N, D), "grad_flat": Tensor(f32, N, D)},
    kernels=[kernel("total_backward", N * D)],
)
def weighted_total_backward(grad_out, count):
    return np.arange(1, count + 1)[:, None, None] * grad_out, grad_out, -grad_out


@op(
    inputs={
        "xs": TensorList(f32, COUNT, N, D),
        "base": Tensor(f32, N, Maybe(D)),
        "flat": Tensor(f32, N, D, flat=True),
    },
    outputs={"out": Tensor(f32, N, D)},
    kernels=[kernel("total", N * D)],
    backward=weighted_total_backward,
)
def weighted_total(xs, base, flat):
    """Return `base - flat + 1 * xs[0] + 2 * xs[1] + ...`."""
    total = (np.arange(1.0, len(xs) + 1)[:, None, None] * xs).sum(axis=0)
    return total + (base if base.ndim == 2 else base[:, None]) - flat.reshape(total.shape)


@op(inputs={"grad_out": VECTOR}, outputs={"grad_x": VECTOR}, kernels=[kernel("double_backward", N)])
def tallied_double_backward(grad_out):
    return 2 * grad_out


@op(
    inputs={"x": VECTOR, "total": Tensor(f32, N, optional=True, inplace=True)},
    outputs={"out": VECTOR},
    kernels=[kernel("double", N)],
    backward=tallied_double_backward,
)
def tallied_double(x, total=None):
    """Return `2 * x`, and add `x` to `total`."""
    if total is not None:
        total += x
    return 2 * x
