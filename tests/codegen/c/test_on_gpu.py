import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opspec.codegen.c import export
from opspec.runtime.call import host_calls
from opspec.runtime.call.checks import check_call
from opspec.runtime.call.selection import Selector
from opspec.runtime.call.staging import Staging
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu import driver
from opspec.runtime.store.building import Kernels
from opspec.testing.targets import find, library
from tests.codegen.c import calling
from tests.commands import ROOT, build
from tests.samples.existing.ops import report
from tests.samples.launching import column_major, subtract_total, swap_blocks, two_passes
from tests.samples.ops import histogram, reverse, update

pytestmark = [pytest.mark.gpu, calling.needs_cc]

OPS = [*library(), update, histogram, reverse, *find([f"{ROOT}/examples/hopper_matmul/matmul.py"])]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, device, kernels = tmp_path_factory.mktemp("export"), gpu.get(0), Kernels()
    contents = [entry for op in OPS for entry in calling.two_specialisations(op, device.arch)[-1:]]
    for entry in contents:
        kernels.add(entry.plans, entry.op.folder)
    for name, data in export.files("opspec", contents, kernels.build(min(8, os.cpu_count()))).items():
        (folder / name).write_bytes(data)
    return calling.load(folder / "opspec.c", *calling.STRICT), device, contents


def run_in_c(c_library, device, call):
    with Staging(device, guarded=True).session() as session:
        roles = {
            name: "output" if name in call.out else "inout" if name in call.written else "input" for name in call.views
        }
        views = {n: [v.at(session.map(n, v.numpy(), roles[n]), None) for v in call.views[n]] for n in roles}
        arguments = calling.c_arguments(call, views)
        size = calling.scratch_bytes(c_library, call.op, arguments)
        scratch = device.allocate(size)
        assert calling.run(c_library, call.op, arguments, scratch.address, size) == 0


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)
def test_c_gives_the_bits_that_python_gives(exported, op):
    c_library, device, contents = exported
    compared = 0
    for case in calling.cases(op, contents, device.sm_count, each=3):
        in_c, in_python = calling.call_of(op, case), calling.call_of(op, case)
        run_in_c(c_library, device, in_c)
        host_calls.run(in_python, Selector(op._declaration, calling.UNTUNED, serving=False), Staging(device))
        for name in in_c.written:
            assert in_c.views[name][0].numpy().tobytes() == in_python.views[name][0].numpy().tobytes(), (name, case)
            compared += in_c.views[name][0].nbytes
    assert compared


def test_new_threads_call_at_once_and_the_first_call_can_be_captured(tmp_path):
    device, x = gpu.get(0), np.arange(20_000, dtype="f4")  # more than 48 KiB of shared memory
    build("tests.samples.ops:reverse", "--arch", device.arch, "--emit", "c", out=tmp_path)
    c_library, outs = calling.load(tmp_path / "opspec.c", *calling.STRICT), np.zeros((9, x.size), "f4")
    with Staging(device).session() as session, ThreadPoolExecutor(8) as pool:
        source, targets = session.map("x", x, "input"), [session.map("out", out, "inout") for out in outs]

        def launch(target, stream=None):
            arguments = {"x": ctypes.c_void_p(source), "out": ctypes.c_void_p(target), "N": ctypes.c_int64(x.size)}
            return calling.run(c_library, reverse._declaration, arguments, stream=stream)

        device.synchronize(0)
        stream = driver.call("cuStreamCreate", 0)
        driver.call("cuStreamBeginCapture", stream, driver.bindings().CUstreamCaptureMode(0))
        status = launch(targets[0], int(stream))
        graph = driver.call("cuStreamEndCapture", stream)
        driver.call("cuGraphLaunch", driver.call("cuGraphInstantiate", graph, 0), stream)
        assert {status, *pool.map(launch, targets[1:] * 50)} == {0}
    assert (outs == x[::-1]).all()


def test_launch_attributes_and_declared_strides_work_from_c(tmp_path):
    device, x = gpu.get(0), np.arange(4096, dtype="f4")
    build("tests.samples.launching", "--arch", device.arch, "--emit", "c", out=tmp_path)
    c_library = calling.load(tmp_path / "opspec.c", *calling.STRICT)
    inputs = {swap_blocks: x, subtract_total: x.astype("i4"), two_passes: x, column_major: x[:30].reshape(5, 6)}
    for op, array in inputs.items():
        out = op(array)
        out[...] = 0
        run_in_c(c_library, device, check_call(op._declaration, {"x": array}, out))
        assert (out == op.reference(array)).all()


def test_a_function_of_the_users_gets_its_struct_and_converted_scalars_from_c(tmp_path):
    device, x, out = gpu.get(0), np.arange(1, 6, dtype="f4"), np.zeros(15)
    narrowed = ("--set", "on=1", "--set", "absent=0")
    build("tests.samples.existing.ops:report", "--arch", device.arch, *narrowed, "--emit", "c", out=tmp_path)
    arguments = {"x": x, "wide": 0.1, "narrow": 9, "pair": (1.5, 2.5), "absent": None, "on": True}
    run_in_c(
        calling.load(tmp_path / "opspec.c", *calling.STRICT), device, check_call(report._declaration, arguments, out)
    )
    assert (out == report.reference(x)).all()
