"""Ops over plain CUDA that knows nothing of opspec."""

import numpy as np

from opspec import Dim, DType, Exact, Flag, Kernel, Param, Scalar, Tensor, bf16, ceil_div, f16, f32, f64, i32, i64, op

N = Dim("N", min=1)
T = DType("T", f32, f16, bf16)
BLOCK_DIM = Param("BLOCK_DIM", (32, 64))
BUILD = {"include": ("include",), "options": ("-std=c++20", "-DOFFSET=BLOCK_DIM")}


@op(
    inputs={"x": Tensor(T, N), "factor": Scalar(f32)},
    outputs={"out": Tensor(T, N)},
    kernels=[
        Kernel(
            "kernels.cu",
            entry="mine::scale<T, BLOCK_DIM>",
            args=("out", "x", N, "factor"),
            grid=ceil_div(N, BLOCK_DIM),
            block=BLOCK_DIM,
            **BUILD,
        )
    ],
)
def scale(x, factor=2.0):
    return x.astype("float64") * factor


SETTINGS = {"on": "on", "span": {"data": "x", "length": N}, "shape": [N + 1, -7], "pair": "pair", "out": "out"}


@op(
    inputs={
        "x": Tensor(f32, N),
        "wide": Scalar(f32),
        "narrow": Scalar(i64, min=0, max=70000),
        "pair": Scalar(f32, count=2),
        "absent": Tensor(i32, N, optional=True),
        "on": Flag(),
    },
    outputs={"out": Tensor(f64, 15)},
    kernels=[
        Kernel(
            "kernels.cu",
            entry="mine::report",
            args=(SETTINGS, "wide", "narrow", 3 * N, 1, 0.5, "absent", N * 2**32),
            grid=1,
            block=1,
            **BUILD,
        )
    ],
    params=[BLOCK_DIM],
    compare=Exact(),
)
def report(x, wide=0.1, narrow=9, pair=(1.5, 2.5), absent=None, on=True):
    n = len(x)
    return np.array([on, x[0], n, n + 1, -7, *pair, wide, narrow, 3 * n, 1, 0.5, absent is None, n * 2**32, 32], "f8")
