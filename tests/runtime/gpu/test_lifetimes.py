"""Memory that the GPU may still use is never handed out again, and memory that is gone is never touched."""

import gc
import time
from types import SimpleNamespace

import numpy as np
import pytest

from examples.axpy.axpy import axpy
from opspec import ArgumentError
from opspec.runtime.gpu import driver, lifetimes
from tests.samples.launching import two_passes

pytestmark = pytest.mark.gpu
SIZE, A_WHILE = 2**16, 400_000_000  # the second is in cycles


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def stall(cupy):
    source = 'extern "C" __global__ void stall(long long n) { for (auto t = clock64(); clock64() - t < n;); }'
    cupy.RawKernel(source, "stall")((1,), (1,), (np.int64(A_WHILE),))


@pytest.mark.parametrize("size", [SIZE + 1, SIZE + 1], ids=["interpreter", "launcher"])
def test_a_cupy_graph_keeps_its_scratch_and_what_passes_between_its_ops(cupy, size):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.zeros(size, "f4"), cupy.zeros(size, "f4")
        stream.begin_capture()
        two_passes(two_passes(x), out=out)
        graph = stream.end_capture()
        others = [cupy.full(size, 7, "f4") for _ in range(6)]
        graph.launch()
        assert (out == 6).all() and all((other == 7).all() for other in others)


def test_what_a_graph_kept_is_released_after_the_graph(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(SIZE, "f4")
        for _ in range(50):
            stream.begin_capture()
            two_passes(x)
            stream.end_capture().launch()
            stream.synchronize()
    assert len(lifetimes._kept_for_graphs) < 50


def test_a_dropped_bound_call_does_not_write_into_new_tensors(torch):
    side, step = torch.cuda.Stream(), two_passes.bind(torch.zeros(SIZE, device="cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(A_WHILE)
        step()
    del step
    gc.collect()
    others = [torch.full((SIZE,), 7.0, device="cuda") for _ in range(6)]
    torch.cuda.synchronize()
    assert all((other == 7).all() for other in others)


def test_a_dropped_bound_call_does_not_write_into_new_cupy_arrays(cupy):
    step = two_passes.bind(cupy.zeros(SIZE, "f4"))
    assert (cupy.full(SIZE, 7, "f4") == 7).all()
    with cupy.cuda.Stream(non_blocking=True) as side:
        stall(cupy)
        step()
    del step
    gc.collect()
    others = [cupy.full(SIZE, 7, "f4") for _ in range(6)]
    side.synchronize()
    assert all((other == 7).all() for other in others)


@pytest.mark.parametrize("offset", [0, 2**20])
def test_a_tensor_whose_storage_was_freed_is_refused_after_warm_calls(torch, offset):
    base, y = torch.ones(offset + 1024, device="cuda"), torch.ones(1024, device="cuda")
    x = base[offset:]
    for _ in range(3):
        axpy(x, y)
    base.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="x has a storage of 0 bytes"):
        axpy(x, y)


def test_dropping_a_dlpack_result_does_not_wait_for_other_kernels(torch):
    x, side = torch.ones(SIZE, device="cuda"), torch.cuda.Stream()
    foreign = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    result, _ = axpy(foreign, foreign), axpy(x, x)
    lifetimes.free_now()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(4 * A_WHILE)
    del result
    time.sleep(0.02)  # time for another thread to start freeing it
    axpy(x, x)
    assert not side.query()
    torch.cuda.synchronize()


@pytest.mark.parametrize("is_current", [True, False])
def test_arrays_of_the_callers_own_context_are_read_in_its_order(cupy, is_current):
    assert (axpy(cupy.ones(4, "f4"), cupy.ones(4, "f4")) == 2).all()  # the kernel is loaded in the primary context too
    bindings, size, result = driver.bindings(), 2**26, np.zeros(4, "f4")
    parameters = (None,) * (int(bindings.CUDA_VERSION) >= 13000)
    context = driver.call("cuCtxCreate", *parameters, 0, driver.call("cuDeviceGet", 0))
    try:
        addresses = [int(driver.call("cuMemAlloc", 4 * size)) for _ in range(2)]
        layout = {"version": 2, "shape": (4,), "typestr": "<f4"}
        x, out = (SimpleNamespace(__cuda_array_interface__=layout | {"data": (at, False)}) for at in addresses)
        for last in (3, 5, 7):  # by the interpreter, by a launcher, and bound
            for value in (*[1] * 200, last):
                driver.call("cuMemsetD32Async", addresses[0], int(np.float32(value).view("u4")), size, 0)
            if not is_current:
                driver.call("cuCtxPopCurrent")
            axpy.bind(x, x, out=out)() if last == 7 else axpy(x, x, out=out)
            if not is_current:
                driver.call("cuCtxPushCurrent", context)
            assert int(driver.call("cuCtxGetCurrent")) == int(context)
            driver.call("cuMemcpyDtoH", result.ctypes.data, addresses[1], result.nbytes)
            assert (result == 2 * last).all()
    finally:
        driver.call("cuCtxDestroy", context)
