"""The exported C against a fake driver: it must queue exactly what the Python call would."""

import collections
import ctypes
import hashlib
import math
import shutil
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest

import opspec
from opspec import Dim, DType, Kernel, Scalar, Tensor, bf16, e4m3, e5m2, f16, f32, f64
from opspec.codegen.bundle.contents import specialisations
from opspec.codegen.c import export
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.cuda.nvrtc import Binary
from opspec.runtime.arrays.numpy_arrays import aligned_empty
from opspec.runtime.call import packing
from opspec.runtime.call.checks import check_call
from opspec.runtime.call.program import Program, Selector
from opspec.spec.formats import i16, u8
from opspec.testing.targets import find, library
from tests.codegen.c import calling
from tests.commands import ROOT, build
from tests.samples.ops import histogram, reverse, update

pytestmark = calling.needs_cc

ARCH, SM_COUNT, STREAM = "sm_90a", 132, 0x5000
STAND_IN = Binary(b"not a cubin", "", "")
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


OPS = [*library(), update, histogram, reverse, *find([f"{ROOT}/examples/hopper_matmul/matmul.py"])]


class Driver:
    def __init__(self, folder):
        self.path = Path(shutil.copy(Path(__file__).with_name("fake_driver.c"), folder))
        fake, self.sizes, self.launches = calling.load(self.path), iter(()), []
        words = POINTER(c_uint64)
        self.hooks = {
            "on_launch": CFUNCTYPE(None, c_char_p, POINTER(c_uint), c_void_p, POINTER(c_void_p))(self.launch),
            "on_fill": CFUNCTYPE(None, c_uint64, c_size_t, c_uint64, c_size_t, c_size_t)(self.fill),
            "on_map": CFUNCTYPE(None, c_void_p, c_int, c_int, c_void_p, words, words, POINTER(c_uint32), c_int)(
                self.map
            ),
        }
        for name, hook in self.hooks.items():
            c_void_p.in_dll(fake, name).value = ctypes.cast(hook, c_void_p).value

    def launch(self, symbol, geometry, stream, parameters):
        values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(next(self.sizes, ()))]
        self.launches.append((symbol.decode(), tuple(geometry[:7]), stream, values))

    def fill(self, address, step, value, size, count):
        memory = np.frombuffer((ctypes.c_char * (count * step)).from_address(address), f"u{size}")
        memory[:: step // size] = value

    def map(self, map, kind, rank, address, shape, strides, box, swizzle):
        axes = (tuple(sizes)[::-1] for sizes in (shape[:rank], strides[: rank - 1], box[:rank]))
        ctypes.memmove(
            map, describe_map(address, {0: 1, 1: 2, 2: 4, 4: 8}[kind], *axes, (0, 32, 64, 128)[swizzle]), 128
        )


def describe_map(address, format, *layout):
    return hashlib.shake_128(repr((address, getattr(format, "size", format), layout)).encode()).digest(128)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Every op's tables, with no time spent on compiling kernels."""
    folder = tmp_path_factory.mktemp("export")
    contents = [entry for op in OPS for entry in calling.two_specialisations(op, ARCH)]
    contents += specialisations(awkward._declaration, ARCH, {}, [])
    for name, data in export.files("opspec", contents, collections.defaultdict(lambda: Build(STAND_IN, {}))).items():
        (folder / name).write_bytes(data)
    driver = Driver(folder)
    flags = (*calling.STRICT, "-O2", f'-DOPSPEC_DRIVER="{driver.path.with_suffix(".so")}"')
    return calling.load(folder / "opspec.c", *flags), driver, contents


def host_addresses(call):
    return {name: [view.address for view in views] for name, views in call.views.items()}


def assert_twins(exported, call):
    c_library, driver, _ = exported
    values, addresses = call.values | {"SM_COUNT": SM_COUNT}, host_addresses(call)
    plan = Selector(call.op, calling.UNTUNED, serving=False).select(call.match.choices, ARCH, values).program.plan
    arguments = calling.c_arguments(call, addresses)
    scratch = aligned_empty((calling.scratch_bytes(c_library, call.op, arguments),), u8)
    scratch[...], offset, filled = 0x5B, 0, []
    for part, count in zip(plan.scratch, packing.scratch_counts(plan, values).values(), strict=True):
        addresses[part.name] = [scratch.ctypes.data + offset]
        filled.append((scratch[offset:][: count * part.format.size].view(part.format.numpy), part.format, part.fill))
        offset += math.ceil(count * part.format.size / 256) * 256
    assert offset == scratch.size

    expected = [
        (plan.kernels[launch.kernel].symbol, (*launch.grid, *launch.block, launch.shared), STREAM, packed)
        for launch in packing.schedule(Program(plan, lambda: [STAND_IN] * len(plan.kernels)), call, values)
        for packed in [packing.pack(plan, launch, call, values, addresses, describe_map)]
    ]
    driver.sizes, driver.launches = ([*map(len, launch[3])] for launch in expected), []
    assert (
        calling.run(
            c_library, call.op, arguments, addresses[plan.scratch[0].name][0] if plan.scratch else 0, offset, STREAM
        )
        == 0
    )
    assert driver.launches == expected
    for name, output in call.op.outputs.items():
        fill = 0 if output.fill is None and not expected else output.fill
        filled.append((call.out[name], call.match.outputs[name].format, fill))
    assert all(fill is None or (array == format.round(fill)).all() for array, format, fill in filled)
    return len(expected)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)
def test_c_queues_what_python_would(exported, op):
    cases = calling.cases(op, exported[2], SM_COUNT, each=2)
    assert sum(assert_twins(exported, calling.call_of(op, case)) for case in cases)


def test_a_long_list_takes_several_launches(exported):
    xs, out = (
        [bf16.round(np.ones((1, 8))) for _ in range(300)],
        (np.empty((300, 8), e4m3.numpy), np.empty((300, 1), "f4")),
    )
    call = check_call(opspec.ops.fused_stack_quant._declaration, {"xs": xs, "pow2": False, "eps": 0.0}, out)
    assert assert_twins(exported, call) == 2


def awkward_call(format, value, linux=None):
    arguments = {"scratch": format.round([1, 2]), "errno": value, "linux": linux}
    return check_call(awkward._declaration, arguments, np.empty(2, "f2"))


@pytest.mark.parametrize("format", NUMBER.formats)
def test_scalars_are_rounded_as_in_python(exported, format):
    halves = [(1 + step * format.eps / 2) * scale for step in range(5) for scale in (1, -64, format.tiny / format.eps)]
    for value in (0.0, -0.0, 0.1, format.max, format.tiny, format.tiny / 2, 1.5 * format.tiny, -math.inf, *halves):
        assert_twins(exported, awkward_call(format, value, linux=7))


def refusal(exported, call, scratch=(None, 0), **changes):
    exported[1].launches = []
    arguments = calling.c_arguments(call, host_addresses(call))
    assert changes.keys() <= arguments.keys()
    status = calling.run(exported[0], call.op, arguments | changes, *scratch)
    assert not exported[1].launches
    return next(name for name, (code, _) in export.STATUSES.items() if code == status)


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
    text, version = exported[0].opspec_status_text, exported[0].opspec_version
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
