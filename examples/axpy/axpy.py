from opspec import Dim, DType, Kernel, Param, Scalar, Tensor, bf16, ceil_div, f16, f32, op

N = Dim("N")
T = DType("T", f32, f16, bf16)
BLOCK_DIM = Param("BLOCK_DIM", (128, 256, 512), default=256)


@op(
    inputs={"x": Tensor(T, N), "y": Tensor(T, N), "a": Scalar(f32)},
    outputs={"out": Tensor(T, N)},
    kernels=[Kernel("axpy.cu.j2", grid=ceil_div(N, BLOCK_DIM), block=BLOCK_DIM)],
)
def axpy(x, y, a=1.0):
    """Return a * x + y."""
    return a * x.astype("float64") + y.astype("float64")
