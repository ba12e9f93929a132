"""Ordinary f32 kernels, declared with no advice for the fuzzer, and a way to plant a bug in one."""

import dataclasses
import shutil

import numpy as np

from opspec import Dim, DType, Indices, Kernel, Operation, Scalar, Tensor, ceil_div, f16, f32, i32, op

M, N, K = Dim("M"), Dim("N"), Dim("K")
T = DType("T", f32, f16)
ROWS = {"inputs": {"x": Tensor(T, M, N)}, "outputs": {"y": Tensor(T, M, N)}}


def planted(op, folder, old, new):
    """The op, with `old` replaced in a copy of its template."""
    declaration = op._declaration
    shutil.copytree(declaration.folder, folder, dirs_exist_ok=True)
    template = folder / declaration.variants[0].kernels[0].template
    assert old in template.read_text()
    template.write_text(template.read_text().replace(old, new))
    return Operation(dataclasses.replace(declaration, folder=folder))


@op(
    inputs={"a": Tensor(T, M, K), "b": Tensor(T, K, N)},
    outputs={"c": Tensor(T, M, N)},
    kernels=[Kernel("matmul.cu.j2", grid=ceil_div(M * N, 64), block=64)],
)
def matmul(a, b):
    return a.astype("float64") @ b.astype("float64")


@op(**ROWS, kernels=[Kernel("prefix_sum.cu.j2", grid=ceil_div(M, 32), block=32)])
def prefix_sum(x):
    return np.cumsum(x.astype("float64"), axis=1)


@op(**ROWS, kernels=[Kernel("layer_norm.cu.j2", grid=M, block=64)])
def layer_norm(x):
    x = x.astype("float64")
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)


@op(**ROWS, kernels=[Kernel("gelu.cu.j2", grid=ceil_div(M * N, 128), block=128)])
def gelu(x):
    x = x.astype("float64")
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@op(**ROWS, kernels=[Kernel("softmax.cu.j2", grid=M, block=32)])
def softmax(x):
    x = x.astype("float64")
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@op(
    inputs={
        "totals": Tensor(f32, N, inplace=True),
        "slots": Tensor(i32, K, values=Indices(N, distinct=True, stray=True)),
        "amount": Scalar(f32),
    },
    outputs={},
    kernels=[Kernel("deposit.cu.j2", grid=ceil_div(K, 32), block=32)],
)
def deposit(totals, slots, amount):
    totals[slots[(slots >= 0) & (slots < len(totals))]] += amount
