"""What is particular to the exported C, against a fake driver."""

import ctypes
import itertools
import math
import shutil
import subprocess
from ctypes import c_char_p, c_int64, c_void_p

import numpy as np
import pytest

import opspec
from opspec import Dim, DType, Kernel, Scalar, Tensor, bf16, e4m3, e5m2, f16, f32, f64
from opspec.codegen.bundle.contents import specialisations
from opspec.runtime.arrays.numpy_arrays import aligned_empty
from opspec.runtime.call.checks import check_call
from opspec.spec.formats import i16, u8
from tests.codegen.c import calling
from tests.codegen.c.consumers import Consumers
from tests.commands import ROOT, build
from tests.samples import launching
from tests.samples.ops import histogram, update

pytestmark = calling.needs_cc

ARCH = "sm_90a"
N, NUMBER = Dim("N"), DType("NUMBER", f16, bf16, e4m3, e5m2, f32, f64)


@opspec.op(
    inputs={
        "scratch": Tensor(NUMBER, N),
        "errno": Scalar(NUMBER),
        "linux": Scalar(i16, above=0, optional=True),
    },
    outputs={"NULL_": Tensor(f16, N, fill=1.5)},
    kernels=[Kernel(ROOT / "tests/samples/widen.cu.j2", grid=N, block=1)],
)
def awkward(scratch, errno, linux=None):
    """*/ int broken(; /* ??/
    *\\
    / #error "\u202e" \0 é *??/
    /"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    contents = [
        entry
        for op in (opspec.ops.fused_stack_quant, update, histogram)
        for entry in calling.two_specialisations(op, ARCH)
    ]
    contents += [entry for op in (awkward, *launching.ALL) for entry in specialisations(op._declaration, ARCH, {}, [])]
    with pytest.MonkeyPatch.context() as patch:
        yield Consumers(tmp_path_factory.mktemp("export"), contents, patch)


def assert_twins(exported, call):
    return len(exported.agree(call.op, call.arguments, list(call.out.values())))


def test_a_long_list_takes_several_launches(exported):
    xs, out = (
        [bf16.round(np.ones((1, 8))) for _ in range(300)],
        (np.empty((300, 8), e4m3.numpy), np.empty((300, 1), "f4")),
    )
    call = check_call(
        opspec.ops.fused_stack_quant._declaration, {"xs": xs, "pow2": False, "eps": 0.0, "keep_stack": False}, out
    )
    assert assert_twins(exported, call) == 2


def awkward_call(format, value, linux=None):
    arguments = {"scratch": format.round([1, 2]), "errno": value, "linux": linux}
    return check_call(awkward._declaration, arguments, np.empty(2, "f2"))


@pytest.mark.parametrize("format", NUMBER.formats)
def test_scalars_are_rounded_as_in_python(exported, format):
    halves = [(1 + step * format.eps / 2) * scale for step in range(5) for scale in (1, -64, format.tiny / format.eps)]
    for value in (
        0.0,
        -0.0,
        0.1,
        format.max,
        format.tiny,
        format.tiny / 2,
        1.5 * format.tiny,
        -math.inf,
        math.nan,
        *halves,
    ):
        assert_twins(exported, awkward_call(format, value, linux=7))


def refusal(exported, call, scratch=(None, 0), **changes):
    arguments = calling.c_arguments(call)
    assert changes.keys() <= arguments.keys()
    status, commands = exported.in_c(call.op, arguments | changes, scratch=scratch)
    assert not commands
    return status


def test_the_scratch_is_measured_before_there_are_arrays(exported):
    call = check_call(
        histogram._declaration, {"labels": np.zeros(3, "i4"), "bins": 65, "weight": 1}, tuple(np.zeros((2, 65), "i8"))
    )
    arguments = calling.c_arguments(call) | dict.fromkeys(("labels", "counts", "first"))
    assert calling.scratch_bytes(exported.library, call.op, arguments) == 512  # 65 of int32, rounded up to 256 bytes


def test_strided_arrays_may_interleave_but_not_overlap(exported):
    room, before, outcomes = np.zeros(400, "f4"), np.zeros((3, 4), "f4"), set()
    arguments = {
        "state": room[:12].reshape(3, 4),
        "x": room[12:24].reshape(3, 4),
        "bias": None,
        "limits": (0, 1),
        "negate": False,
    }
    like = check_call(update._declaration, arguments, before)
    for first, second, offset in itertools.product((8, 9, 12), (8, 18), range(-5, 14)):
        starts = (100, first), (100 + offset, second)
        state, x = (np.lib.stride_tricks.as_strided(room[start:], (3, 4), (4 * stride, 4)) for start, stride in starts)
        is_refused = exported.agree(like.op, arguments | {"state": state, "x": x}, [before], like) is None
        elements = [
            {start + row * stride + column for row in range(3) for column in range(4)} for start, stride in starts
        ]
        assert is_refused == bool(elements[0] & elements[1])
        outcomes.add(is_refused)
    assert outcomes == {False, True}


def test_a_wrong_call_gets_its_status_and_queues_nothing(exported):
    counts, first = np.full(4, 9), np.full(4, 9)
    call = check_call(histogram._declaration, {"labels": np.zeros(3, "i4"), "bins": 4, "weight": 1}, (counts, first))
    memory = aligned_empty((512,), u8)
    room = memory.ctypes.data, 256
    for status, changes in [
        ("BAD_SIZE", {"BINS": c_int64(0)}),
        ("BAD_SIZE", {"N": c_int64(-1)}),
        ("BAD_SIZE", {"N": c_int64(2**62)}),
        ("BAD_POINTER", {"labels": None}),
        ("BAD_POINTER", {"counts": c_void_p(counts.ctypes.data + 4)}),
        ("BAD_SCALAR", {"weight": c_int64(2**31)}),
        ("OVERLAP", {"first": c_void_p(counts.ctypes.data + 24)}),
        ("OVERLAP", {"first": c_void_p(room[0] + 128)}),
        ("TOO_LARGE", {"N": c_int64(2**40), "labels": c_void_p(2**60)}),
    ]:
        assert refusal(exported, call, room, **changes) == status, changes
    for scratch in ((None, 256), (room[0], 255), (room[0] + 16, 256)):
        assert refusal(exported, call, scratch) == "BAD_SCRATCH"
    assert (counts == 9).all() and (first == 9).all()
    call = awkward_call(f16, 1.0)
    assert refusal(exported, call, arg_errno_=ctypes.c_double(65520)) == "BAD_SCALAR"
    assert refusal(exported, call, arg_linux_=(c_int64 * 1)(0)) == "BAD_SCALAR"
    assert {refusal(exported, call, NUMBER=code) for code in (-1, 0, 7, 99)} == {"NOT_BUILT"}


def test_strides_that_make_written_elements_meet_are_refused(exported):
    state, x, before = np.zeros((3, 2, 4), "f4")
    arguments = {"state": state, "x": x, "bias": None, "limits": (0, 1), "negate": False}
    call = check_call(update._declaration, arguments, before)
    for stride in (0, 3, -4):
        assert refusal(exported, call, state_strides=(c_int64 * 1)(stride)) == "BAD_POINTER"
    assert refusal(exported, call, state_strides=(c_int64 * 1)(4), x=c_void_p(state.ctypes.data)) == "OVERLAP"


def test_statuses_and_the_version_have_texts(exported):
    text, version = exported.library.opspec_status_text, exported.library.opspec_version
    text.restype = version.restype = c_char_p
    assert [text(code) for code in (0, 1002, 1003, -5)] == [b"success", b"out of memory", *[b"unknown status"] * 2]
    assert version().decode() == opspec.__version__


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_two_libraries_go_into_one_cpp_program(tmp_path):
    for name in ("one", "two"):
        build("tests.samples.ops:reverse", "--arch", ARCH, "--emit", "c", "--name", name, out=tmp_path / name)
    (tmp_path / "main.cpp").write_text(
        '#include "one/one.h"\n#include "two/two.h"\nbool same = one_reverse == two_reverse;\n'
    )
    subprocess.run(["c++", "-fsyntax-only", tmp_path / "main.cpp"], check=True)


def test_a_cooperative_grid_that_cannot_be_resident_is_refused(exported):
    for blocks, is_refused in ((264, False), (265, True)):  # the fake GPU holds two on each of 132 SMs
        x, out = np.zeros((2, 32 * blocks), "i4")
        assert (exported.agree(launching.subtract_total._declaration, {"x": x}, [out]) is None) == is_refused


def test_launch_attributes_reach_the_driver(exported):
    x, out = (aligned_empty((128,), f32) for _ in range(2))
    cluster, dependent = (
        exported.agree(op._declaration, {"x": x}, [out])[-1] for op in (launching.swap_blocks, launching.two_passes)
    )
    cooperative = exported.agree(launching.subtract_total._declaration, {"x": x.view("i4")}, [out.view("i4")])[-1]
    assert [one.attributes for one in (cluster, cooperative, dependent)] == [
        ((4, 2, 1, 1),),
        ((2, 1, 0, 0),),
        ((6, 1, 0, 0),),
    ]


def test_c_refuses_what_python_would_copy(exported):
    room, x = aligned_empty((64,), f32), np.zeros((5, 6), "f4")
    assert len(exported.agree(launching.copy_by_fours._declaration, {"x": room[1:9]}, [room[32:40]])) == 2
    assert len(exported.agree(launching.column_major._declaration, {"x": x}, [room[:48].reshape(6, 8).T[:5]])) == 1


@pytest.mark.parametrize("major, arch", [(9, "sm_90a"), (10, "sm_100a")])
def test_a_small_tensors_map_loses_the_bit_that_old_drivers_get_wrong_on_blackwell(tmp_path, monkeypatch, major, arch):
    maps = {"x_map": opspec.TensorMap("x", box=(32,))}
    mapped = opspec.op(inputs=launching.X, outputs=launching.OUT, kernels=[launching.kernel("first", maps=maps)])
    declaration = mapped(launching.two_passes.__wrapped__)._declaration
    consumers = Consumers(tmp_path, list(specialisations(declaration, arch, {}, [])), monkeypatch, major)
    for size, is_set in ((2**15 - 1, major == 9), (2**15, True)):
        x, out = (aligned_empty((size,), f32) for _ in range(2))
        (launch,) = consumers.agree(declaration, {"x": x}, [out])
        assert int.from_bytes(launch.parameters[-1], "little") >> 85 & 1 == is_set
