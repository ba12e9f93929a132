"""Generated launchers against the interpreter, and cases that need hardware which is not there, on a fake driver."""

import random
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.axpy.axpy import axpy
from opspec import ArgumentError, DeviceError, Operation, f32
from opspec.ops import dispatch_probability, fused_stack_quant, ssd_scan
from opspec.runtime.arrays.view import View
from opspec.runtime.call.runner import Runner
from opspec.runtime.gpu import device
from opspec.runtime.tuner.clock import Clock
from tests.runtime.gpu.fake_driver import OK, FakeDriver, real
from tests.samples.launching import two_passes
from tests.samples.ops import histogram, update

torch = pytest.importorskip("torch")


@pytest.fixture
def fake(monkeypatch):
    return FakeDriver().install(monkeypatch).with_torch(monkeypatch)


def outcome(fake, op, args, kwargs):
    """What the driver saw, with the addresses of fresh allocations blanked; or the refusal."""
    fake.events.clear()
    fake.allocated.clear()
    try:
        op(*args, **kwargs)
    except ArgumentError as error:
        assert not fake.events
        return str(error)
    fresh = [range(t.data_ptr(), t.data_ptr() + t.nbytes) for t in fake.allocated]

    def blank(value):
        if isinstance(value, list | tuple):
            return [blank(item) for item in value]
        if isinstance(value, bytes) and len(value) % 8 == 0:
            return "a tensor map" if len(value) == 128 else blank(struct.unpack(f"{len(value) // 8}Q", value))
        return "fresh" if isinstance(value, int) and any(value in span for span in fresh) else value

    return blank(fake.events)


def draw_update(pick):
    rows, columns, dtype = pick([1, 2, 3, 3, 0]), pick([1, 4, 4, 5]), pick([torch.float32] * 5 + [torch.float16])

    def matrix():
        room = torch.zeros(8, 12, dtype=dtype)
        dense = room.view(-1)[: rows * columns].view(rows, columns)
        odd = [room[:rows, 1 : columns + 1], room[:columns, :rows].T, room[0, :columns].expand(rows, -1), room[:2, :2]]
        return pick([dense] * 8 + [room[:rows, :columns]] * 4 + odd)

    state = matrix()
    bias = pick([None, None, torch.zeros(rows), torch.zeros(rows, columns), torch.zeros(rows + 1)])
    limits = pick([(0.0, 1.0), (0.0, 1.0), (-1, float("inf")), [2.0, 3.0], (1e39, 0.0), (1.0,)])
    out = pick([None, None, matrix(), matrix(), state])
    return (state, pick([matrix()] * 9 + [state]), bias), {
        "limits": limits,
        "negate": pick([False] * 9 + [0]),
        "out": out,
    }


def draw_histogram(pick):
    labels = torch.zeros(pick([0, 1, 64, 65]), dtype=pick([torch.int32] * 5 + [torch.int64]))
    return (labels, pick([1, 3, 200, 0, -1, 3.0, 2**64]), pick([1, -5, True, 2.0, 2**31, 0.5])), {}


def draw_quant(pick):
    count, shape = pick([1, 2, 3]), (pick([0, 1, 129, 129]), pick([8, 8, 7]))
    stack = torch.zeros(count * shape[0] * shape[1] + 1)[pick([slice(-1), slice(-1), slice(1, None)])].view(
        count, *shape
    )
    xs = pick(
        [stack, list(stack), list(stack), tuple(stack), [*stack, torch.zeros(1, 1)], [*stack, stack[0].double()], []]
    )
    return (xs,), {"eps": pick([0.0, 0.0, 1e-3, 1, -1.0, float("nan")])}


def draw_dispatch(pick):
    shape, width = pick([(6,), (6,), (2, 3), (), (0,)]), pick([3, 3, 3, 20])
    ids, table = torch.zeros(shape, dtype=torch.int32), torch.zeros(4, width)
    draws = pick([None, None, torch.zeros(shape), torch.zeros(ids.numel()), torch.zeros(5)])
    slots = pick([table.int()] * 5 + [table[:3].int()])
    return (ids, table, slots, draws), {"seed": pick([1, 2**64 - 1, 2**64, -1, 5.0]), "offset": pick([0, 7])}


def draw_scan(pick):
    """Sizes on each side of the choices between whole, split and relayed sequences."""
    batch, length, heads = pick([0, 1, 1, 1, 2, 5]), pick([0, 64, 1100, 4096, 16384]), pick([1, 24, 80])
    x, B = (torch.empty(batch, length, count, 64, dtype=torch.bfloat16) for count in (heads, 1))
    return (x, torch.empty(batch, length, heads), torch.empty(heads), B, B), {}


@pytest.mark.parametrize(
    "op, draw",
    [
        (update, draw_update),
        (histogram, draw_histogram),
        (fused_stack_quant, draw_quant),
        (dispatch_probability, draw_dispatch),
        (ssd_scan, draw_scan),
    ],
)
def test_a_launcher_does_what_the_interpreter_does(fake, monkeypatch, op, draw):
    quick, general, pick = Operation(op._declaration), Operation(op._declaration), random.Random(0).choice
    monkeypatch.setattr(general._runner.launchers, "add", lambda *_: None)
    slow_calls, launched_quickly = [], 0
    monkeypatch.setattr(quick._runner, "run", lambda *a: slow_calls.append(1) or Runner.run(quick._runner, *a))
    for _ in range(400):
        args, kwargs = draw(pick)
        slow_calls.clear()
        assert outcome(fake, quick, args, kwargs) == outcome(fake, general, args, kwargs), (args, kwargs)
        launched_quickly += not slow_calls
    assert launched_quickly > 40


def test_a_remembered_layout_does_not_outlive_a_change_to_the_same_tensor(fake):
    op, x, y = Operation(axpy._declaration), torch.zeros(300), torch.zeros(300)
    for _ in range(3):
        op(x, y)
    assert op(x.resize_(7), y.resize_(7)).shape == (7,) and fake.events[-1].parameters[-1] == struct.pack("q", 7)


def test_a_launcher_holds_no_text_from_the_declaration(fake):
    op = Operation(update._declaration)
    op(torch.zeros(2, 2), torch.zeros(2, 2), torch.zeros(2))
    source = op._runner.launchers._latest[1].source
    assert "def generated" in source and not any(name in source for name in ("state", "bias", "ROWS", "update"))


def test_each_launch_takes_the_stream_that_is_current_then(fake):
    op, x, out = Operation(axpy._declaration), torch.zeros(4), torch.zeros(4)
    following, fixed = op.bind(x, x), op.bind(x, x, stream=8192)
    for fake.stream in (4096, 12288):
        op(x, x), following(), fixed(), op(x, x, out=out, stream=8192)
    assert [event.stream for event in fake.events] == [4096, 4096, 8192, 8192, 12288, 12288, 8192, 8192]


def test_a_new_thread_gets_a_context_and_a_buffer_of_its_own(fake):
    op, x = Operation(axpy._declaration), torch.zeros(300)
    op(x, x)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda size: [op(x[:size], x[:size], a=float(size)) for _ in range(20)], range(1, 9)))
    seen = [
        (struct.unpack("f", event.parameters[2])[0], struct.unpack("q", event.parameters[-1])[0])
        for event in fake.events[1:]
    ]
    assert sorted(seen) == [(size, size) for size in range(1, 9) for _ in range(20)]


def test_arrays_on_another_device_run_there_and_the_first_is_restored(monkeypatch):
    fake = FakeDriver(count=2).install(monkeypatch).with_torch(monkeypatch)
    op, here, there = Operation(axpy._declaration), torch.zeros(4), torch.zeros(4)
    fake.homes[id(there)] = 1
    fake.cuCtxSetCurrent(100)
    step = op.bind(there, there)
    for _ in range(2):
        op(there, there), step(), op(here, here)
    assert [event[0] for event in fake.events] == [101, 101, 100] * 2 and fake.context == 100
    with pytest.raises(ArgumentError, match="y is on GPU 1, but x is on GPU 0"):
        op.bind(here, there)


def test_a_driver_too_old_for_nvrtc_names_both_and_the_fix(monkeypatch):
    FakeDriver(version=12000, load_status=real.CUresult.CUDA_ERROR_INVALID_IMAGE).install(monkeypatch).with_torch(
        monkeypatch
    )
    with pytest.raises(DeviceError, match=r"supports CUDA 12\.0, and NVRTC is 1\d\.\d+\. Update the driver"):
        Operation(axpy._declaration)(torch.zeros(4), torch.zeros(4))
    monkeypatch.setenv("OPSPEC_JIT", "0")
    with pytest.raises(DeviceError, match=r"supports CUDA 12\.0: update it, or build the kernels with NVRTC 12"):
        Operation(axpy._declaration)(torch.zeros(4), torch.zeros(4))


def test_a_call_that_needs_a_copy_gets_a_launcher_too(fake, monkeypatch):
    op, x = Operation(axpy._declaration), torch.zeros(64)
    op(x[::2], x[:32])
    monkeypatch.setattr(op._runner, "run", None)
    op(x[::4], x[:16])
    assert [event.symbol for event in fake.events] == ["opspec_strided_copy", "axpy_kernel"] * 2


def test_a_thread_keeps_its_own_context(fake):
    op, x = Operation(axpy._declaration), torch.zeros(4)
    op(x, x)
    fake.cuCtxSetCurrent(700)
    op(x, x), op.bind(x, x)(), Operation(axpy._declaration)(x, x)
    assert [event.context for event in fake.events] == [100, 700, 700, 700]


def test_foreign_arrays_run_in_the_context_that_allocated_them(fake):
    fake.cuPointerGetAttribute = lambda *_: (OK, 700)
    op, (x, out) = Operation(axpy._declaration), (View.dense(address, (4,), f32, 0) for address in (2**41, 2**42))
    fake.cuCtxSetCurrent(100)
    op(x, x, out=out), op(x, x, out=out), op.bind(x, x, out=out)()
    assert [event.context for event in fake.events] == [700] * 3 and fake.context == 100


def test_a_bound_call_lends_its_arrays_to_each_stream_that_it_runs_on(fake):
    x = torch.zeros(4)
    step = two_passes.bind(x)
    for fake.stream in (4096, 4096, 8192):
        step()
    assert [stream for stream, _ in fake.lent] == [4096, 8192]
    assert {id(array) for array in fake.lent[0][1]} == {id(array) for array in (x, *fake.allocated)}


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("is_given", [False, True])
def test_autograd_notices_that_a_bound_call_overwrote_what_it_saved(request, on_gpu, is_given):
    if on_gpu:
        request.getfixturevalue("fake")
    x, weight = torch.ones(4), torch.ones(4, requires_grad=True)
    step = axpy.bind(x, x, out=torch.zeros(4) if is_given else None)
    loss = (step() * weight).sum()
    step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize("passed", [lambda x: x[None], lambda x: [x]], ids=["array", "list"])
def test_freed_storage_is_refused_after_warm_calls(fake, offset, passed):
    op, base = Operation(fused_stack_quant._declaration), torch.zeros(offset + 8)
    xs = passed(base[offset:].view(1, 8))
    for _ in range(3):
        op(xs)
    base.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="has a storage of 0 bytes, too few for its elements"):
        op(xs)


def test_a_negated_view_is_refused_where_its_copy_would_be_stale(fake):
    op, x = Operation(axpy._declaration), torch.ones(4)
    op(x._neg_view(), x)
    with pytest.raises(ArgumentError, match=r"x can be read only through a copy.*a bound call would not follow"):
        op.bind(x._neg_view(), x)
    with pytest.raises(ArgumentError, match="not made on the stream that was given"):
        op(x._neg_view(), x, stream=4096)
    assert len(fake.events) == 1


def test_timing_needs_no_function_that_an_old_driver_lacks(monkeypatch):
    fake = FakeDriver().install(monkeypatch)
    for name in ("cuMemAlloc", "cuMemFree", "cuEventCreate", "cuEventRecord", "cuEventDestroy", "cuStreamSynchronize"):
        setattr(fake, name, lambda *_: (OK, 4096))
    fake.cuEventElapsedTime = None  # the bindings' is cuEventElapsedTime_v2, from CUDA 12.8
    assert Clock(device.get(0)).time(lambda: None) == 250
