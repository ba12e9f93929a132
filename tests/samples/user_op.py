"""An op whose templates a test writes into a folder of its own."""

import dataclasses

import numpy as np

from opspec import Dim, Kernel, Operation, Param, Tensor, ceil_div, f32, op

N = Dim("N")
X = np.arange(5, dtype="f4")


@op(
    inputs={"x": Tensor(f32, N)},
    outputs={"out": Tensor(f32, N)},
    kernels=[Kernel("k.cu.j2", grid=ceil_div(N, Param("BLOCK_DIM", (32, 64))), block=Param("BLOCK_DIM", (32, 64)))],
)
def double(x):
    return 2 * x


def template(value="2 * x[i]", before=""):
    """`before` is line 1, and `value` is on line 4."""
    body = f"  const int i = blockIdx.x * BLOCK_DIM + threadIdx.x;\n  if (i < N) out[i] = {value};\n"
    return f"{before}\n{{% call kernel() %}}\n{body}{{% endcall %}}\n"


def declared_in(folder, files=None):
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Operation(dataclasses.replace(double._declaration, folder=folder))
