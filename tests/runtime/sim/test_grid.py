"""Launching: the order of blocks, bounded memory, progress, and what is refused."""

import tracemalloc
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from opspec.errors import ArgumentError, KernelFault
from opspec.runtime import sim
from opspec.runtime.sim.engine import progress
from tests.runtime.sim.kernels import compile_ptx, ints, kernel_source, launch, run

TICKETS = "if (t == 0) out[atomicAdd(io, 1)] = blockIdx.x;"


def test_a_seed_shuffles_the_blocks_the_same_way_each_time():
    orders = [
        run(TICKETS, grid=20, schedule=sim.Schedule(seed=seed), io=ints(1), out=ints(20)).tolist()
        for seed in (None, 1, 1, 2)
    ]
    assert orders[0] == sorted(orders[1]) == list(range(20))
    assert orders[0] != orders[1] == orders[2] != orders[3]


def test_a_huge_shuffled_grid_runs_each_block_once():
    out = run("out[blockIdx.x] = blockIdx.x;", grid=70000, block=1, schedule=sim.Schedule(seed=5), out=ints(70000))
    np.testing.assert_array_equal(out, np.arange(70000))


def test_memory_does_not_grow_with_the_grid():
    body = "__shared__ int s[256]; s[t] = i; __syncthreads(); if (s[255 - t] == 0) atomicAdd(io, 1);"
    module, peaks = sim.load(compile_ptx(kernel_source(body, io=ints(1)))), []
    for grid in (128, 6400):
        tracemalloc.start()
        launch(module, grid=grid, block=256, io=ints(1))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_a_slow_launch_shows_progress_and_a_quick_one_does_not(monkeypatch, capsys):
    run(TICKETS, grid=4, schedule=sim.Schedule(resident=1), io=ints(1), out=ints(4))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    run(TICKETS, grid=4, schedule=sim.Schedule(resident=1), io=ints(1), out=ints(4))
    assert "simulating k: 1 of 4 blocks" in capsys.readouterr().err


def test_progress_gives_a_long_wait_in_hours_and_says_nothing_of_a_finished_launch(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 180, 360]).__next__))
    shown = progress.Progress("k", 101)
    shown.update(1)
    shown.update(101)
    assert capsys.readouterr().err == "opspec: simulating k: 1 of 101 blocks in 3 min, about 5 h left\n"


def test_a_module_is_usable_after_an_interrupt(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    module = sim.load(compile_ptx(kernel_source("while (n--) io[t] += io[t] / 1000 + 1;", io=ints(32), n=np.uint32(0))))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Progress, "update", interrupt)
        launch(module, io=ints(32), n=np.uint32(2**31))
    launch(module, io=(io := ints(32)), n=np.uint32(3))
    assert io.tolist() == [3] * 32


def test_a_later_launch_may_read_what_an_earlier_one_wrote():
    source = 'extern "C" __global__ void fill(int* p) { p[blockIdx.x] = blockIdx.x; }'
    source += 'extern "C" __global__ void swap(int* p) { int& v = p[1 - blockIdx.x]; v += 10 * blockIdx.x; }'
    module, memory, array = sim.load(compile_ptx(source)), sim.Memory(), ints(2)
    pointer = np.uint64(memory.map("p", array, "scratch")).tobytes()
    for entry in ("fill", "swap"):
        sim.launch(module, entry, (2, 1, 1), (1, 1, 1), 0, [pointer], memory)
    assert array.tolist() == [10, 1]


def test_a_wait_for_a_block_that_is_not_resident_says_so():
    with pytest.raises(KernelFault, match=r"(?s)deadlock.*2 of 3 blocks are resident"):
        run(
            "atomicAdd(io, 1); while (*(volatile int*)io < 96) {}",
            grid=3,
            schedule=sim.Schedule(resident=2),
            io=ints(1),
        )


def test_an_address_keeps_the_hosts_alignment():
    array = np.zeros(300, ml_dtypes.bfloat16)[3:]
    assert sim.Memory().map("x", array, "input") % 256 == array.ctypes.data % 256


def test_a_broadcast_input_is_only_as_large_as_its_data():
    x = np.broadcast_to(np.arange(4, dtype=np.int32), (8, 4))
    np.testing.assert_array_equal(run("out[t] = x[t % 4];", x=x, out=ints(8, 4)), x)
    with pytest.raises(KernelFault, match="out of bounds"):
        run("out[t] = x[t];", x=x, out=ints(8, 4))


@pytest.mark.parametrize(
    ("array", "role", "expected"),
    [
        (ints(4), "result", "role"),
        (ints(4)[::-1], "input", "negative"),
        (np.broadcast_to(ints(1), 4), "output", "read-only"),
    ],
)
def test_an_array_that_cannot_be_mapped_is_refused(array, role, expected):
    with pytest.raises(ArgumentError, match=expected):
        sim.Memory().map("x", array, role)


@pytest.mark.parametrize(
    ("entry", "block", "params", "expected"),
    [
        ("other", 32, [bytes(4)], "no kernel named other. It has: k"),
        ("k", 32, [bytes(8)], r"takes parameters of \[4\] bytes, but was given \[8\]"),
        ("k", 128, [bytes(4)], "expected 1 to 64 threads"),
    ],
)
def test_a_launch_that_a_gpu_would_refuse_is_refused(entry, block, params, expected):
    module = sim.load(compile_ptx('extern "C" __global__ void __launch_bounds__(64) k(int n) {}'))
    with pytest.raises(KernelFault, match=expected):
        sim.launch(module, entry, (1, 1, 1), (block, 1, 1), 0, params, sim.Memory())


def test_text_that_is_not_ptx_is_quoted():
    with pytest.raises(KernelFault, match="cannot read the PTX `#include <x>`"):
        sim.load("#include <x>")
