import math

import numpy as np
import pytest

from examples.axpy.axpy import axpy
from opspec import ArgumentError, Dim, Kernel, Tensor, TensorList, bf16, f32, op
from opspec.ops import fused_stack_quant
from tests.samples.ops import histogram, reverse, update

X = np.arange(8, dtype="f4")
LABELS = np.array([1, 1, 0], "i4")
ROOM = np.arange(1600, dtype="f4").reshape(40, 40)
VIEWS = {
    "transposed": lambda a: a[:20, :20].T,
    "stepped": lambda a: a[::2, ::2],
    "reversed": lambda a: a[19::-1, 19::-1],
    "rows reversed": lambda a: a[19::-1, :20],
    "padded": lambda a: a[:20, :20],
    "offset by one": lambda a: a.reshape(-1)[1:401].reshape(20, 20),
    "off its element size": lambda a: a.reshape(-1).view("u1")[1:1601].view("f4").reshape(20, 20),
}


@pytest.mark.parametrize(
    "view", [*VIEWS.values(), lambda a: np.broadcast_to(a[0, :20], (20, 20))], ids=[*VIEWS, "broadcast"]
)
def test_any_view_is_read_as_its_dense_copy_is(view):
    x = view(np.ones_like(ROOM) if view is VIEWS["off its element size"] else ROOM)
    state = np.zeros((20, 20), "f4")
    update(state, x)
    assert (state == x).all()
    assert fused_stack_quant([x, x])[0].tobytes() == fused_stack_quant([x.copy(), x.copy()])[0].tobytes()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_is_written_and_nothing_around_it(view):
    states, outs, expected_states, expected_outs = (np.zeros_like(ROOM) for _ in range(4))
    view(states)[...] = view(expected_outs)[...] = ROOM[:20, :20]
    view(expected_states)[...] = ROOM[:20, :20] + 1
    out = view(outs)
    assert update(view(states), np.ones((20, 20), "f4"), out=out) is out
    assert states.tobytes() == expected_states.tobytes() and outs.tobytes() == expected_outs.tobytes()


@pytest.mark.parametrize("bias", [None, np.array([1, 2], "f4"), np.array([[1, 2, 3], [4, 5, 6]], "f2")])
def test_optional_inputs_axes_flags_and_tuples_reach_the_kernel(bias):
    state, expected = np.ones((2, 3), "f2"), np.ones((2, 3), "f2")
    update(state, state + 1, bias, limits=(-5, math.inf), negate=True)
    update.reference(expected, expected + 1, bias, limits=[-5, math.inf], negate=True)
    step = np.maximum(-2 - (0 if bias is None else bias.reshape(2, -1)), -5)
    assert (state == 1 + step).all() and (expected == state).all()


def test_empty_inputs_keep_their_shapes_and_other_outputs_are_still_written():
    assert axpy(X[:0], X[:0]).shape == (0,)
    assert [result.tolist() for result in histogram(LABELS[:0], 2)] == [[0, 0], [2**40 + 1] * 2]


@pytest.mark.parametrize("five", [5, 5.0, np.float16(5), np.int64(5), np.array(5.0), bf16.round(5)[()]])
def test_a_scalar_is_packed_as_declared(five):
    assert (axpy(X, X, five) == 6 * X).all() and histogram(LABELS, 2, five)[0].tolist() == [5, 10]


def test_true_and_large_integers_are_numbers_too():
    assert (axpy(X, X, True) == 2 * X).all() and axpy(X, X * 0, 2**40)[1] == 2**40


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda out: axpy(X, X[:4], out=out), r"axpy: y has shape \(4,\), expected \(N=8\)\.\nN = 8 comes from x"),
        (lambda out: axpy(X[None], X, out=out), r"x has shape \(1, 8\), expected the axes \(N\)"),
        (lambda out: axpy(X, X.astype("f2"), out=out), "y has dtype f16, expected f32.\nT = f32 comes from x"),
        (lambda out: axpy(X.astype("f8"), X.astype("f8")), "x has dtype f64, expected f32, f16 or bf16"),
        (lambda out: axpy(X.astype(">f4"), X), "x has dtype >f4"),
        (lambda out: axpy(X.tolist(), X), "x is a list, expected an array"),
        (lambda out: axpy(X, None), "y is None"),
        (lambda out: axpy(np.ma.array(X), X), "masked"),
        (lambda out: axpy(X, out=out), "missing a required argument: 'y'"),
        (lambda out: axpy(X, X, b=1), "unexpected keyword argument 'b'"),
        (lambda out: axpy(X, X, "2", out=out), "a is '2', expected a number"),
        (lambda out: axpy(X, X, 1e39, out=out), "overflows f32"),
        (lambda out: axpy(X, X, 10**400, out=out), "overflows f32"),
        (lambda out: axpy(X, X, out=out, stream="main"), "stream is 'main'"),
        (lambda out: axpy(X, X, out=out[:4]), r"out has shape \(4,\), expected \(8,\)"),
        (lambda out: axpy(X, X, out=out.view("i4")), "out has dtype i32, expected f32"),
        (lambda out: axpy(X, X, out=(out, out)), "out holds 2 arrays, expected 1"),
        (lambda out: axpy(out[:4], X[:4], out=out[3:7]), "out is written, but overlaps x"),
        (lambda out: axpy(X, X, out=np.lib.stride_tricks.as_strided(out, (8,), (0,))), "its elements share memory"),
        (lambda out: axpy(X, X, out=np.frombuffer(bytes(32), "f4")), "read-only"),
        (lambda out: update(out[None], out[None]), "state is written, but overlaps x"),
        (lambda out: update(out[None], X[None], X[None].astype("f2")), "bias has dtype f16, expected f32"),
        (lambda out: update(out[None], X[None], limits=1), "expected a tuple of 2 numbers"),
        (lambda out: update(out[None], X[None], negate="no"), "expected True or False"),
        (lambda out: histogram(LABELS, 2, 2**40), "does not fit i32"),
        (lambda out: histogram(LABELS, 2, 0.5), "expected an integer"),
        (lambda out: histogram(LABELS, 0), "bins gives BINS = 0, but BINS must be at least 1"),
        (lambda out: fused_stack_quant(ROOM[None], eps=-1), "at least 0"),
        (lambda out: fused_stack_quant(ROOM[None], eps=math.nan), "at least 0"),
        (lambda out: fused_stack_quant(np.ones((1,) * 17, "f4")), "expected the axes"),
        (lambda out: reverse(np.ones(100_000, "f4")), "400000 bytes of dynamic shared memory"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(call, words):
    out = np.full(8, 7, "f4")
    with pytest.raises(ArgumentError, match=words):
        call(out)
    assert (out == 7).all()


def test_interleaved_arrays_do_not_overlap():
    pairs = np.ones((8, 2), "f4")
    axpy(pairs[:, 0], X, out=pairs[:, 1])
    assert (pairs[:, 1] == X + 1).all()


def test_dynamic_shared_memory_can_pass_48_kib():
    x = np.arange(12288, dtype="f4")
    assert (reverse(x) == x[::-1]).all()


def test_relations_and_cudas_limits_are_explained():
    n = Dim("N")

    @op(
        inputs={"x": Tensor(f32, n)},
        outputs={"y": Tensor(f32, n)},
        requires=[(n % 2 == 0, "x holds pairs")],
        kernels=[Kernel("never_compiled.cu.j2", grid=(1, n), block=1)],
    )
    def pairs(x):
        return x

    with pytest.raises(ArgumentError, match=r"x holds pairs: it needs N % 2 == 0.\nN = 3 comes from x"):
        pairs(X[:3])
    with pytest.raises(ArgumentError, match="the grid's y size, N, is 65536; CUDA's limit is 65535"):
        pairs(np.ones(65536, "f4"))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_an_unknown_producer_gets_a_dlpack_array_back():
    assert (np.from_dlpack(axpy(OnlyDLPack(X[::-1]), OnlyDLPack(X))) == 7).all()


def test_cpu_tensors_give_cpu_tensors_and_dlpack_carries_bf16_and_fp8():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[[7.0, -1.0]]], dtype=torch.bfloat16)
    for q in (fused_stack_quant(x)[0], torch.from_dlpack(fused_stack_quant(OnlyDLPack(x))[0])):
        assert q.dtype == torch.float8_e4m3fn and q.float().tolist() == [[448, -64]]


def test_a_list_that_the_grid_cannot_share_out_must_fit_one_launch(tmp_path):
    count = Dim("COUNT")
    (tmp_path / "k.cu.j2").write_text(
        "{% call kernel() %} float sum = 0; for (int i = 0; i < COUNT; ++i) sum += *xs[i]; *y = sum; {% endcall %}"
    )

    @op(
        inputs={"xs": TensorList(f32, count, 1)},
        outputs={"y": Tensor(f32, 1)},
        kernels=[Kernel(tmp_path / "k.cu.j2", grid=1, block=1)],
    )
    def total(xs):
        return xs.sum(axis=0)

    stack = np.ones((257, 1), "f4")
    assert total(stack) == 257 and total(list(stack[:256])) == 256
    with pytest.raises(ArgumentError, match=r"257 arrays, expected 1 to 256\. Pass their stack"):
        total(list(stack))
