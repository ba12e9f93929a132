"""Ops with launch attributes, with requirements on where they run, and with an output that is not dense."""

from opspec import ARCH, Dim, Kernel, Tensor, Values, aligned, ceil_div, f32, i32, op

N, ROWS = Dim("N"), Dim("ROWS")
X, OUT = {"x": Tensor(f32, N)}, {"out": Tensor(f32, N)}
PITCH = ceil_div(ROWS, 4) * 4


def kernel(case, threads=N, define=None, **attributes):
    return Kernel(
        "launching.cu.j2", grid=ceil_div(threads, 32), block=32, define={"CASE": case, **(define or {})}, **attributes
    )


@op(inputs=X, outputs=OUT, kernels=[kernel("swap", cluster=2)], requires=[N % 32 == 0, (ARCH >= 90, "it has clusters")])
def swap_blocks(x):
    """Each pair of blocks swaps its values through distributed shared memory."""
    return x.reshape(-1, 2, 32)[:, ::-1].reshape(-1)


@op(
    inputs={"x": Tensor(i32, N, values=Values(-9, 9))},
    outputs={"out": Tensor(i32, N)},
    scratch={"total": Tensor(i32, 1, fill=0)},
    kernels=[kernel("normalise", cooperative=True)],
)
def subtract_total(x):
    return x - x.sum()


@op(inputs=X, outputs=OUT, scratch={"half": Tensor(f32, N)}, kernels=[kernel("first"), kernel("second", pdl=True)])
def two_passes(x):
    return 2 * (x[::-1] + 1)


@op(
    inputs=X,
    outputs=OUT,
    kernels=[kernel("fours", N // 4)],
    requires=[(N % 4 == 0) & aligned("x", 16), aligned("out", 16)],
)
def copy_by_fours(x):
    return x


@op(
    inputs={"x": Tensor(f32, ROWS, N)},
    outputs={"out": Tensor(f32, ROWS, N, strides=(1, PITCH))},
    kernels=[kernel("columns", ROWS * N, {"PITCH": PITCH})],
)
def column_major(x):
    return x


ALL = swap_blocks, subtract_total, two_passes, copy_by_fours, column_major
