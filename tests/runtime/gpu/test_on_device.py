"""The runtime with real device arrays. Calls are made twice where the second takes a generated launcher."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from examples.axpy.axpy import axpy
from opspec import ArgumentError, Operation
from opspec.ops import block_dequant, dispatch_probability, fused_stack_quant, fused_stack_transpose_quant
from tests.samples.launching import column_major, copy_by_fours, subtract_total, swap_blocks, two_passes
from tests.samples.ops import histogram, reverse, update

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def whole_numbers(torch, *shape, dtype=None):
    return torch.randint(-50, 50, shape, device="cuda").to(dtype or torch.float32)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_tensors_give_torch_tensors(torch, dtype):
    for size in (1000, 1000, 77, 0):
        x, y = (whole_numbers(torch, size, dtype=getattr(torch, dtype)) for _ in range(2))
        assert torch.equal(axpy(x, y, a=2), 2 * x + y)


def test_numpy_arrays_go_to_the_gpu_and_back(monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "gpu")
    x = np.arange(1000, dtype="f4")
    assert (axpy(x, x[::-1], a=3) == 2 * x + 999).all()


def test_cupy_arrays_give_cupy_arrays_on_any_stream(cupy):
    x = cupy.arange(1000, dtype="f4")
    side = cupy.cuda.Stream()
    for stream in (None, None, side, side):
        result = axpy(x, x, a=2.0, stream=stream)
        side.synchronize()
        assert isinstance(result, cupy.ndarray) and (result == 3 * x).all()
    assert (axpy(x[::-1], x) == 999).all()


def test_fp8_codes_pass_between_cupy_calls(cupy):
    x = cupy.full((1, 128, 128), 3.5, "f4")
    for _ in range(2):
        restored = block_dequant(*fused_stack_quant(x))
        assert restored.dtype.name == "bfloat16" and (restored.view("u2") == 0x4060).all()


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OnlyInterface:
    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyInterface])
def test_unknown_producers_get_a_dlpack_array(torch, wrap):
    x = whole_numbers(torch, 2, 128, 256).transpose(1, 2)
    q, scale = (torch.from_dlpack(result) for result in fused_stack_quant(wrap(x)))
    gc.collect()
    expected = fused_stack_quant(x)
    assert q.dtype == torch.float8_e4m3fn and torch.equal(q.view(torch.uint8), expected[0].view(torch.uint8))
    assert torch.equal(scale, expected[1])


def test_views_are_read_and_written_as_their_dense_copies_are(torch):
    room = whole_numbers(torch, 40, 40)
    for x in (room[:20, :20], room[:20, :20].T, room[::2, ::2], room[0, :20].expand(20, 20), room[1:21, 1:21]):
        for pick in (lambda a: a[:20, :20], lambda a: a[1::2, ::2].T, lambda a: a.view(-1)[1:401].view(20, 20)):
            for _ in range(2):
                states, outs = whole_numbers(torch, 40, 40), whole_numbers(torch, 40, 40)
                expected_states, expected_outs = states.clone(), outs.clone()
                pick(expected_outs).copy_(pick(states))
                pick(expected_states).add_(x + room[0, :20, None])
                update(pick(states), x, room[0, :20], out=pick(outs))
                assert torch.equal(states, expected_states) and torch.equal(outs, expected_outs)


def test_fills_and_scratch_start_afresh_on_each_call(torch):
    labels = torch.tensor([2, 0, 2, -1], dtype=torch.int32, device="cuda")
    for _ in range(3):
        counts, first = histogram(labels, 3, 5)
        assert counts.tolist() == [5, 0, 10] and first.tolist() == [1, 2**40 + 1, 0]
    assert histogram(labels[:0], 3, 5)[0].tolist() == [0, 0, 0]


def test_dynamic_shared_memory_goes_past_48_kib_but_not_past_the_card(torch):
    for size in (12288, 12288, 15000):
        x = whole_numbers(torch, size)
        assert torch.equal(reverse(x), x.flip(0))
    with pytest.raises(ArgumentError, match="400000 bytes of dynamic shared memory"):
        reverse(whole_numbers(torch, 100_000))


def test_work_is_ordered_on_the_given_stream(torch):
    side = torch.cuda.Stream()
    x, out = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
    step = axpy.bind(x, x, out=out)
    for value in (1, 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            step()
        result = axpy(x, x, stream=side)
        side.synchronize()
        assert (result == 2 * value).all() and (out == 2 * value).all()


def test_a_graph_outlives_its_op_and_reads_new_input(torch, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPEC_CACHE_DIR", str(tmp_path))
    op, x, graph = Operation(axpy._declaration, {"BLOCK_DIM": 512}), whole_numbers(torch, 2000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the compile and the load happen inside the capture too
        result = op(op(x[::2], x[1::2]), x[:1000])
    del op
    gc.collect()
    x.copy_(whole_numbers(torch, 2000))
    graph.replay()
    assert torch.equal(result, x[::2] + x[1::2] + x[:1000])


@pytest.mark.parametrize("seed", [None, 7])
def test_only_unseeded_draws_change_between_calls_and_replays(torch, seed):
    table = torch.ones(1, 4, device="cuda"), torch.arange(4, device="cuda")[None]
    ids, graph = torch.zeros(4096, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    draws = [dispatch_probability(ids, *table, seed=seed) for _ in range(3)]
    with torch.cuda.graph(graph):
        result = dispatch_probability(ids, *table, seed=seed)
    for _ in range(3):
        graph.replay()
        draws.append(result.clone())
    shares = [(a == b).float().mean().item() for i, a in enumerate(draws) for b in draws[:i]]
    assert all(share == 1 if seed else 0.2 < share < 0.3 for share in shares)


def test_new_threads_can_launch_at_once(torch):
    x = whole_numbers(torch, 1000)
    outs, start = [torch.empty_like(x) for _ in range(8)], threading.Barrier(8)
    steps = [axpy.bind(x, x, a=float(a), out=out, stream=0) for a, out in enumerate(outs)]
    axpy(x, x, out=outs[0])

    def work(a):
        start.wait()
        for _ in range(300):
            steps[a]() if a % 2 else axpy(x, x, a=float(a), out=outs[a])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert all(torch.equal(out, (a + 1) * x) for a, out in enumerate(outs))


def test_a_fork_works_before_the_first_launch_and_advises_spawn_after():
    program = """
import os, numpy, opspec
from examples.axpy.axpy import axpy
x = numpy.ones(4, "f4")
def in_child():
    if os.fork() == 0:
        try:
            print(axpy(x, x)[0], flush=True)
        except opspec.DeviceError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
in_child()
axpy(x, x)
in_child()
"""
    before, after = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert before == "2.0" and "spawn" in after


def test_a_call_takes_no_device_memory_beyond_its_outputs(torch):
    xs = [whole_numbers(torch, 512, 512) for _ in range(300)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    q, _scale = fused_stack_quant(xs)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2
    assert torch.equal(q[-512:].view(torch.uint8), fused_stack_quant(xs[-1:])[0].view(torch.uint8))


@pytest.mark.parametrize("rows, columns", [(8_388_608, 128), (2**17 + 1, 2**14)])
def test_the_last_block_of_a_huge_matrix_is_right(torch, rows, columns):
    x = torch.ones(1, rows, columns, dtype=torch.bfloat16, device="cuda")
    x[0, -1, -1] = -7
    for quantise in (fused_stack_quant, fused_stack_transpose_quant):
        q, scale = quantise(x)
        assert scale[-1, -1].item() == 1 / 64 and q[-1, -2:].float().tolist()[1] == -448
        assert block_dequant(q, scale)[-1, -1].item() == -7 and q[0, 0].float().item() == 448


def test_launch_attributes_and_declared_strides_work_in_eager_calls_and_graphs(torch):
    x, graph = whole_numbers(torch, 4096), torch.cuda.CUDAGraph()

    def results():
        rows = x[:30].view(5, 6)
        return swap_blocks(x), subtract_total(x.int()), two_passes(x), copy_by_fours(x[1:-3]), column_major(rows)

    calls = [results(), results()]
    with torch.cuda.graph(graph):
        calls.append(results())
    graph.replay()
    expected = x.view(-1, 2, 32).flip(1).view(-1), (x - x.sum()).int(), 2 * (x.flip(0) + 1), x[1:-3], x[:30].view(5, 6)
    assert all(all(map(torch.equal, call, expected)) and call[-1].stride() == (1, 8) for call in calls)
    with pytest.raises(ArgumentError, match="must all be resident"):
        subtract_total(torch.ones(2**20, dtype=torch.int32, device="cuda"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(3, 256, 512), (2, 333, 191)])
def test_a_transposed_list_or_stack_is_read_as_its_dense_copy_is(torch, dtype, shape):
    xs = whole_numbers(torch, *shape, dtype=getattr(torch, dtype)).mT
    expected = fused_stack_quant(xs.contiguous())[0].view(torch.uint8)
    for passed in (xs, xs, list(xs), list(xs), [xs[0].contiguous(), *xs[1:]]):
        assert torch.equal(fused_stack_quant(passed)[0].view(torch.uint8), expected)
