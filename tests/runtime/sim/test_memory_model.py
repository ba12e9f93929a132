"""Flags order what PTX's release and acquire patterns say, and no more. `test_litmus.py` has the GPU's side."""

import numpy as np
import pytest

from opspec.runtime import sim
from tests.runtime.sim.kernels import fault, ints, notes

PRELUDE = """
#define FLAG(n) (*(volatile int*)(io + n))
#define PUBLISH(n) { __threadfence(); FLAG(n) = 1; }
#define AWAIT(n) { while (!FLAG(n)) {} __threadfence(); }
"""
each_residency = pytest.mark.parametrize("resident", [None, 1])


def blocks(*bodies):
    """Give line n to the only thread of block n - 1."""
    return "\n".join(f"if (blockIdx.x == {block}) {{ {body} }}" for block, body in enumerate(bodies))


def options(body, **more):
    return {"prelude": PRELUDE, "grid": body.count("\n") + 1, "block": 1, "io": ints(4), "io_data": ints(4)} | more


@each_residency
def test_one_flag_does_not_publish_what_was_released_on_another(resident):
    body = blocks("io_data[0] = 1; PUBLISH(0)", "io_data[1] = 1; PUBLISH(1)", "AWAIT(1) io_data[2] = io_data[%d];")
    assert notes(body % 1, resident=resident, **options(body)) == []
    assert fault(body % 0, schedule=sim.Schedule(resident), **options(body)).startswith("k.cu:3: race in global")


@each_residency
def test_order_passes_along_a_chain_of_flags(resident):
    body = blocks("io_data[0] = 1; PUBLISH(0)", "AWAIT(0) PUBLISH(1)", "AWAIT(1) io_data[2] = io_data[0];")
    assert notes(body, resident=resident, **options(body)) == []


@pytest.mark.parametrize(("update", "keeps"), [("atomicAdd(io, 1)", True), ("FLAG(0) = 2", False)])
def test_an_atomic_keeps_a_flags_release_and_a_store_ends_it(update, keeps):
    wait = "while (FLAG(0) != 2) {} __threadfence(); io_data[1] = io_data[0];"
    body = blocks("io_data[0] = 1; PUBLISH(0)", f"while (!FLAG(0)) {{}} {update};", wait)
    if keeps:
        assert notes(body, resident=1, **options(body)) == []
    else:
        assert fault(body, schedule=sim.Schedule(1), **options(body)).startswith("k.cu:3: race")


@pytest.mark.parametrize(
    "bodies",
    [
        ("__threadfence(); io_data[0] = 1; FLAG(0) = 1;", "AWAIT(0) io_data[1] = io_data[0];"),
        ("io_data[0] = 1; PUBLISH(0)", "__threadfence(); while (!FLAG(0)) {} io_data[1] = io_data[0];"),
        ("io_data[0] = 1; PUBLISH(0)", "atomicAdd(io, 1); __threadfence(); io_data[1] = io_data[0];"),
        ("io_data[0] = 1; __threadfence(); atomicExch_block(io + 1, 1);", "AWAIT(1) io_data[1] = io_data[0];"),
    ],
    ids=["write after the fence", "fence before the read", "a reduction reads nothing", "flag of block scope"],
)
def test_a_broken_pattern_orders_nothing(bodies):
    body = blocks(*bodies)
    assert fault(body, schedule=sim.Schedule(1), **options(body)).startswith("k.cu:2: race in global memory")


@each_residency
def test_an_atomic_of_block_scope_serves_one_block(resident):
    assert notes("atomicAdd_block(io + blockIdx.x, 1);", resident=resident, grid=2, block=64, io=ints(2)) == []
    message = fault("atomicAdd_block(io, 1);", schedule=sim.Schedule(resident), grid=2, io=ints(1))
    assert "the scope of one leaves the other's block out" in message


def test_a_fence_of_block_scope_orders_the_warps_of_a_block():
    body = """if (t == 0) { io_data[0] = 1; __threadfence_block(); FLAG(0) = 1; }
    if (t == 32) { while (!FLAG(0)) {} %s io_data[1] = io_data[0]; }"""
    assert notes(body % "__threadfence_block();", **options("", block=64)) == []
    (note,) = notes(body % "", **options("", block=64))
    assert note.startswith("k.cu:2: race") and "no acquire" in note


def test_the_last_block_may_reset_the_counter():
    body = """__shared__ bool last;
    if (t == 32) last = atomicAdd(io, 1) == gridDim.x - 1;
    __syncthreads();
    if (last && t == 0) io[0] = 0;"""
    assert notes(body, grid=5, block=64, io=ints(1)) == []


def test_a_volatile_load_may_poll_but_not_take_an_unordered_value():
    polled = blocks("FLAG(0) = 7;", "int v; while (!(v = FLAG(0))) {} io_data[0] = v;")
    assert notes(polled, **options(polled)) == []
    taken = blocks("FLAG(1) = 7; FLAG(0) = 1;", "while (!FLAG(0)) {} io_data[0] = FLAG(1);")
    assert "Volatile accesses are not ordered" in fault(taken, schedule=sim.Schedule(1), **options(taken))


def test_a_volatile_reduction_is_a_note_within_a_warp_and_a_fault_between_warps():
    body = "__shared__ volatile float s[64]; s[t] = t + 1;\nio[t] = s[t ^ %d] * 2;"
    (note,) = notes(body % 1, block=64, io=np.zeros(64, np.float32))
    assert note.startswith("k.cu:2: race in shared memory")
    assert fault(body % 32, block=64, io=np.zeros(64, np.float32)).startswith("k.cu:2: race in shared memory")


def test_volatile_stores_in_no_order_are_a_note_unless_the_location_is_a_flag():
    data = blocks("FLAG(0) = 1;", "FLAG(0) = 2;")
    (note,) = notes(data, resident=1, **options(data))
    assert "either value may stay" in note
    assert notes("while (atomicCAS(io, 0, 1)) {} FLAG(0) = 0;", **options("", grid=4)) == []


BULK_LOAD = """__shared__ __align__(16) int s[4]; __shared__ long long barrier; \
asm volatile("{ .reg .pred p; mbarrier.init.shared.b64 [%1], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%1], 16;" \
"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], 16, [%1];" \
"again: mbarrier.try_wait.parity.shared.b64 p, [%1], 0; @!p bra again; }" :: "r"((int)__cvta_generic_to_shared(s)), \
"r"((int)__cvta_generic_to_shared(&barrier)), "l"(io_data) : "memory");"""


@each_residency
@pytest.mark.parametrize("fence", ["writer", "reader", "too early", "shared only"])
def test_tma_reads_an_ordinary_write_to_global_memory_only_across_a_proxy_fence(fence, resident):
    def at(place, space="global"):
        return f'asm volatile("fence.proxy.async.{space};" ::: "memory");' * (fence == place)

    reader = f"{at('too early')} AWAIT(0) {at('reader')} {at('shared only', 'shared::cta')} {BULK_LOAD}"
    body = blocks(f"io_data[1] = 1; {at('writer')} PUBLISH(0)", reader)
    if fence in ("writer", "reader"):
        assert notes(body, resident=resident, **options(body)) == []
    else:
        assert fault(body, schedule=sim.Schedule(resident), **options(body)).startswith("k.cu:2: missing proxy fence")
