"""Small ops that between them use every feature of the DSL."""

import numpy as np

from opspec import (
    Dim,
    DType,
    Flag,
    Indices,
    Kernel,
    Maybe,
    Scalar,
    Tensor,
    Variant,
    aligned,
    ceil_div,
    f16,
    f32,
    i32,
    i64,
    op,
)

ROWS, COLUMNS, BINS, N = Dim("ROWS"), Dim("COLUMNS"), Dim("BINS", min=1), Dim("N")
T = DType("T", f32, f16)
_update = [Kernel("update.cu.j2", grid=ceil_div(ROWS * COLUMNS, 64), block=64)]


@op(
    inputs={
        "state": Tensor(T, ROWS, COLUMNS, inplace=True, strided=True),
        "x": Tensor(T, ROWS, COLUMNS, strided=True),
        "bias": Tensor(DType("BIAS", f32, T), ROWS, Maybe(COLUMNS), optional=True),
        "limits": Scalar(f32, count=2),
        "negate": Flag(),
    },
    outputs={"before": Tensor(T, ROWS, COLUMNS)},
    variants=[Variant("even", _update, when=(COLUMNS % 2 == 0) & aligned("x", 8)), Variant("portable", _update)],
)
def update(state, x, bias=None, *, limits=(-np.inf, np.inf), negate=False):
    """Add the clamped `x + bias` to `state`, and return the old state."""
    before = state.copy()
    step = x.astype("f8") + (0 if bias is None else bias if bias.ndim == 2 else bias[:, None])
    state[...] = state + np.minimum(np.maximum(-step if negate else step, limits[0]), limits[1])
    return before


@op(
    inputs={"labels": Tensor(i32, N, values=Indices(BINS, stray=True)), "bins": BINS, "weight": Scalar(i32)},
    outputs={"counts": Tensor(i64, BINS), "first": Tensor(i64, BINS, fill=2**40 + 1)},
    scratch={"tally": Tensor(i32, BINS, fill=0)},
    kernels=[
        Kernel("tally.cu.j2", grid=ceil_div(N, 64), block=64),
        Kernel("widen.cu.j2", grid=ceil_div(BINS, 64), block=64),
    ],
)
def histogram(labels, bins, weight=1):
    """Return `weight` times each label's count, and where each first occurs."""
    inside = (labels >= 0) & (labels < bins)
    first = np.full(bins, 2**40 + 1)
    np.minimum.at(first, labels[inside], np.flatnonzero(inside))
    return np.bincount(labels[inside], minlength=bins) * int(weight), first


@op(
    inputs={"x": Tensor(f32, N)},
    outputs={"out": Tensor(f32, N)},
    kernels=[Kernel("reverse.cu.j2", grid=1, block=256, shared=4 * N)],
)
def reverse(x):
    """Reverse through dynamic shared memory, with a little static beside it."""
    return x[::-1]
