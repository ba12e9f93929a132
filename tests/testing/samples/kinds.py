"""Each function declares an op for one kind of verdict: a right one, or with `fault` a wrong one."""

import numpy as np

from opspec import (
    Dim,
    DType,
    Kernel,
    Predicate,
    Tensor,
    Values,
    Variant,
    bf16,
    ceil_div,
    f32,
    i32,
    minimum,
    op,
)

M, N = Dim("M", fuzz_max=70), Dim("N", fuzz_max=70)
VECTORS = {"inputs": {"x": Tensor(f32, N)}, "outputs": {"y": Tensor(f32, N)}}


def kernel(case, fault, threads=N, block=64, grid=None, **define):
    grid = ceil_div(threads, block) if grid is None else grid
    return Kernel("kinds.cu.j2", grid=grid, block=block, define={"CASE": case, "FAULT": int(fault), **define})


def negate(x):
    return -x


def no_reference(x):
    return NotImplemented


def capped_grid(fault):
    return op(**VECTORS, kernels=[kernel("strided_negate", fault, grid=minimum(ceil_div(N, 64), 300))])(negate)


def large_variant(fault, start=70_000):
    large = Variant("large", [kernel("negate", fault)], when=(start < N) & (N % 12 == 5))
    return op(**VECTORS, variants=[large, Variant("small", [kernel("negate", False)])])(negate)


def second_pass(fault):
    tiles = ceil_div(N, 512)

    @op(
        inputs={"x": Tensor(f32, N)},
        outputs={"y": Tensor(i32, 1, fill=0)},
        scratch={"tiles": Tensor(i32, tiles)},
        kernels=[kernel("count_tiles", False, block=512), kernel("add_tiles", fault, 32, 32, TILES=tiles)],
    )
    def count_positive(x):
        return (x > 0).sum(keepdims=True)

    return count_positive


def empty_axis(fault):
    @op(inputs={"x": Tensor(f32, M, N)}, outputs={"y": Tensor(f32, M)}, kernels=[kernel("first_column", fault, M)])
    def first_column(x):
        return x[:, :1].sum(axis=1)

    return first_column


def narrow_offset(fault, most_rows=None):
    rows, wide = Dim("M", max=most_rows, fuzz_max=70), Dim("WIDE", min=1, max=1000, fuzz_max=9)

    @op(
        inputs={"x": Tensor(f32, rows, wide)},
        outputs={"y": Tensor(f32, rows)},
        kernels=[kernel("last_column", fault, rows)],
    )
    def last_column(x):
        return x[:, -1]

    return last_column


def rows_along_y(**options):
    return op(**VECTORS, kernels=[kernel("copy_rows", False, block=1, grid=(1, N))], **options)(copy)


def copy(x):
    return x


def large_values(fault, values=None):
    @op(
        inputs={"x": Tensor(f32, M, 4, values=values)},
        outputs={"y": Tensor(f32, M)},
        kernels=[kernel("row_max", fault, M)],
    )
    def row_max(x):
        return x.max(axis=1)

    return row_max


def wide_integers(fault):
    @op(inputs=dict.fromkeys("ab", Tensor(i32, N)), outputs={"y": Tensor(i32, N)}, kernels=[kernel("midpoint", fault)])
    def midpoint(a, b):
        return (a.astype("int64") + b) // 2

    return midpoint


def index_from_nan(fault):
    @op(inputs={"x": Tensor(f32, M, 2)}, outputs={"y": Tensor(f32, M)}, kernels=[kernel("pick", fault, M)])
    def larger(x):
        return x.max(axis=1)

    return larger


def unused_tail(fault):
    def tail(lengths):
        return np.arange(8) >= lengths[:, None]

    @op(
        inputs={"x": Tensor(f32, M, 8, unused=tail), "lengths": Tensor(i32, M, values=Values(0, 8))},
        outputs={"y": Tensor(f32, M)},
        kernels=[kernel("page_sum", fault, M)],
    )
    def page_sum(x, lengths):
        return (x.astype("float64") * ~tail(lengths)).sum(axis=1)

    return page_sum


def any_order(fault):
    def same_elements(got, expected, count):
        return np.sort(got[: count[0]]) == np.sort(expected[: count[0]])

    @op(
        inputs={"x": Tensor(f32, N)},
        outputs={
            "count": Tensor(i32, 1, fill=0),
            "kept": Tensor(f32, N, unused=lambda count, N: np.arange(N) >= count),
        },
        kernels=[kernel("compact", fault)],
        compare={"kept": Predicate(same_elements)},
    )
    def keep_positive(x):
        return (x > 0).sum(keepdims=True), np.resize(x[x > 0][::-1], len(x))

    return keep_positive


def plain(case="negate", reference=negate, **options):
    return op(**VECTORS, kernels=[kernel(case, False)], **options)(reference)


def gate(fault, dtypes=(f32, bf16)):
    """The backward's faults: 1 leaves out a term, 2 is 1% off, and 3 is wrong in the first element of a tile."""
    vector = Tensor(DType("T", *dtypes), N)

    @op(
        inputs=dict.fromkeys(("x", "w", "grad_y"), vector),
        outputs=dict.fromkeys(("grad_x", "grad_w"), vector),
        kernels=[kernel("gate_backward", fault)],
    )
    def gate_backward(x, w, grad_y):
        return NotImplemented

    @op(
        inputs=dict.fromkeys("xw", vector),
        outputs={"y": vector},
        variants=[Variant("even", [kernel("gate", 0)], when=N % 2 == 0), Variant("any", [kernel("gate", 0)])],
        backward=gate_backward,
    )
    def gate(x, w):
        x, w = x.astype("float64"), w.astype("float64")
        return np.maximum(x, 0) * w + np.clip(x, -1, 1) + np.tanh(w)

    return gate
