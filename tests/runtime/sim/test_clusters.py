"""Clusters, cooperative launch and programmatic dependent launch. `tests/probes` has correct kernels from a GPU."""

import numpy as np
import pytest

from opspec.errors import KernelFault
from opspec.runtime import sim
from tests.runtime.sim.kernels import compile_ptx, fault, ints, kernel_source, notes, run

PRELUDE = """
#define SYNC asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#define RELAXED asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#define OTHER(s) ((int*)__cluster_map_shared_rank(s, __clusterRelativeBlockRank() ^ 1))
"""
EXCHANGE = "__shared__ int s[32]; s[t] = i + 1; %s\nout[i] = OTHER(s)[t];\n%s"


def pairs(**more):
    return {"prelude": PRELUDE, "grid": 6, "attributes": {"cluster": (2, 1, 1)}, "out": ints(6, 32)} | more


@pytest.mark.parametrize("schedule", [sim.Schedule(), sim.Schedule(resident=1, seed=1)])
@pytest.mark.parametrize("end", ["SYNC", "RELAXED"])
def test_the_blocks_of_a_cluster_run_together_and_read_each_other(schedule, end):
    out = run(EXCHANGE % ("SYNC", end), schedule=schedule, **pairs())
    assert out.ravel().tolist() == [(i ^ 32) + 1 for i in range(192)]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("SYNC", "", r"k.cu:2: early exit: block (0, 0, 0) may exit while this uses its shared memory"),
        ("SYNC", "__syncthreads();", "k.cu:2: early exit"),
        ("__syncthreads();", "SYNC", "k.cu:2: early access to another block's shared memory"),
        ("RELAXED", "SYNC", "k.cu:2: race in shared memory: read"),
        ("SYNC", "__syncthreads(); s[t] = 0; SYNC", "k.cu:3: race in shared memory: write"),
        ("SYNC", "if (blockIdx.x % 2) SYNC else while (*(volatile int*)s) {}", "k.cu:3: deadlock"),
    ],
)
def test_a_cluster_that_is_not_synced_is_reported(before, after, expected):
    assert fault(EXCHANGE % (before, after), **pairs()).startswith(expected)


def test_a_rank_must_be_in_the_cluster():
    message = fault(EXCHANGE % ("SYNC", "SYNC"), **pairs(attributes={}))
    assert message.startswith("k.cu:2: there is no block of rank 1 in a cluster of 1")


def test_an_atomic_of_cluster_scope_serves_one_cluster():
    body = 'asm volatile("red.cluster.global.add.u32 [%%0], 1;" :: "l"(io + %s));'
    assert notes(body % "blockIdx.x / 2", **pairs(out=ints(0), io=ints(3))) == []
    assert "scope of one" in fault(body % "0", **pairs(out=ints(0), io=ints(3)))


def test_a_cluster_must_divide_the_grid_and_fit_the_kernel():
    module = sim.load(compile_ptx('extern "C" __global__ void __cluster_dims__(2) k() {}'))
    with pytest.raises(KernelFault, match=r"clusters of \(2, 1, 1\), which do not divide its grid"):
        sim.launch(module, "k", (3, 1, 1), (32, 1, 1), 0, [], sim.Memory())
    with pytest.raises(KernelFault, match=r"clusters of \(4, 1, 1\), but requires \(2, 1, 1\)"):
        sim.launch(module, "k", (4, 1, 1), (32, 1, 1), 0, [], sim.Memory(), cluster=(4, 1, 1))


def test_the_grids_barrier_needs_a_cooperative_launch_and_makes_all_blocks_resident():
    body = "tmp[i] = i; cooperative_groups::this_grid().sync(); out[i] = tmp[95 - i];"
    options = {"prelude": "#include <cooperative_groups.h>", "grid": 3, "tmp": ints(96), "out": ints(96)}
    out = run(body, schedule=sim.Schedule(resident=1), attributes={"cooperative": True}, **options)
    assert out.tolist() == list(range(95, -1, -1))
    assert fault(body, **options).startswith("k.cu:1: the kernel trapped")


WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'


def after_a_launch(body):
    """The launch before writes `a` and reads `b`. Nothing has touched `c`."""
    arrays, memory, found = {name: ints(64) for name in "abc"}, sim.Memory(), []
    params = [np.uint64(memory.map(name, array, "inout")).tobytes() for name, array in arrays.items()]
    for text, pdl in (("\n\na[t] = b[t] + 1;", False), (body, True)):
        module = sim.load(compile_ptx(kernel_source(text, **arrays)))
        sim.launch(module, "k", (1, 1, 1), (64, 1, 1), 0, params, memory, sim.Schedule(notes=found), pdl=pdl)
    return found


@pytest.mark.parametrize("access", ["c[t] = a[t];", "a[t] = 5;", "b[t] = 5;", "atomicAdd(a, 1);"])
def test_a_dependent_launch_waits_before_it_touches_what_the_one_before_uses(access):
    assert after_a_launch(WAIT + access) == []
    assert after_a_launch(f"if (t == 0) {WAIT} __syncthreads(); {access}") == []
    for early in (access + WAIT, f"if (t < 32) {WAIT} {access}"):
        with pytest.raises(sim.Fault, match=r"k.cu:1: early access: .* before `griddepcontrol.wait`, but the kernel"):
            after_a_launch(early)


def test_a_dependent_launch_may_read_early_what_the_one_before_does_not_write():
    assert after_a_launch(f"c[t] = b[t]; {WAIT}") == []


def test_an_early_access_in_a_calls_first_launch_is_a_note():
    (note,) = notes(f"int v = x[t]; {WAIT} out[t] = v;", attributes={"pdl": True}, x=ints(32), out=ints(32))
    assert "the input `x` before `griddepcontrol.wait`" in note
