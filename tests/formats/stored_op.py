"""The op of the stored samples. Changing it, or its template, makes their bundle stale."""

from opspec import Dim, Kernel, Param, Scalar, Tensor, TensorList, TensorMap, ceil_div, f32, op

COUNT, N = Dim("COUNT", min=1), Dim("N", multiple_of=4)
BLOCK_DIM = Param("BLOCK_DIM", (32, 64))


@op(
    inputs={"xs": TensorList(f32, COUNT, N), "line": Scalar(f32, count=2)},
    outputs={"out": Tensor(f32, COUNT, N)},
    scratch={"lowest": Tensor(f32, 4, fill=-float("inf"))},
    kernels=[
        Kernel(
            "stored_op.cu.j2",
            grid=(ceil_div(N, BLOCK_DIM), COUNT),
            block=BLOCK_DIM,
            maps={"unused": TensorMap("out", box=(1, 4))},
        )
    ],
)
def affine(xs, line):
    """Return line[0] * xs + line[1]."""
    return line[0] * xs + line[1]
