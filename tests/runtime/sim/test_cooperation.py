"""Correct code that shares data between threads gives the right answer, and no report."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

from opspec.runtime import sim
from tests.runtime.sim.kernels import floats, ints, run

T = np.arange(64)
SCHEDULES = [sim.Schedule(), sim.Schedule(resident=1), sim.Schedule(resident=3, seed=1)]


def test_a_tree_reduction_with_barriers_and_shuffles():
    body = """
    __shared__ float s[256];
    s[t] = x[i];
    for (int half = 128; half >= 32; half /= 2) { __syncthreads(); if (t < half) s[t] += s[t + half]; }
    if (t >= 32) return;
    float v = s[t];
    for (int d = 16; d; d /= 2) v += __shfl_down_sync(~0u, v, d);
    if (t == 0) out[blockIdx.x] = v;"""
    x = np.arange(100 * 256, dtype=np.float32) % 97
    same(run(body, grid=100, block=256, x=x, out=floats(100)), x.reshape(100, -1).sum(1))


def test_threads_that_return_early_do_not_hold_up_a_barrier():
    body = """
    __shared__ int s[64];
    if (t >= n) { out[t] = -1; return; }
    s[t] = t;
    __syncthreads();
    out[t] = s[n - 1 - t];"""
    same(run(body, block=64, out=ints(64), n=np.int32(40)), np.where(T < 40, 39 - T, -1))


def test_blocks_may_pass_different_numbers_of_barriers():
    body = """
    __shared__ int s[64];
    int v = t;
    for (int j = 0; j < blockIdx.x; ++j) { s[t] = v; __syncthreads(); v = s[(t + 1) % 64]; __syncthreads(); }
    out[i] = v + 100 * __syncthreads_count(t < blockIdx.x) + 10000 * __syncthreads_or(i == 70);"""
    block = np.arange(4)[:, None]
    same(run(body, grid=4, block=64, out=ints(4, 64)), (T + block) % 64 + 100 * block + 10000 * (block == 1))


def test_collectives_with_partial_masks_in_divergent_code():
    body = """
    unsigned mask = __ballot_sync(~0u, t % 3 == 0);
    int v = -1;
    if (t % 3 == 0) v = __shfl_sync(mask, t, __ffs(mask) - 1) + 100 * __reduce_add_sync(mask, 1);
    else if (__all_sync(~mask, t % 3)) v = __popc(__match_any_sync(~mask, t % 3));
    out[t] = v;"""
    counts = np.array([np.count_nonzero((t // 32 == T // 32) & (t % 3 == T % 3)) for t in T])
    same(run(body, block=64, out=ints(64)), np.where(T % 3, counts, 33 * (T // 32) + 100 * counts))


def test_a_warp_aggregated_counter_hands_out_distinct_tickets():
    body = """
    if (i % 5 == 0) return;
    unsigned mask = __activemask(), leader = __ffs(mask) - 1, first = 0;
    if (t % 32 == leader) first = atomicAdd(&next, __popc(mask));
    out[__shfl_sync(mask, first, leader) + __popc(mask & (1u << t % 32) - 1)] = i;"""
    out = run(body, prelude="__device__ unsigned next;", grid=4, block=50, out=ints(160))
    same(np.sort(out), [i for i in range(200) if i % 5])


def test_syncwarp_orders_a_warps_shared_memory():
    body = """
    __shared__ int s[64];
    s[t] = t; __syncwarp();
    int v = s[t ^ 1]; __syncwarp();
    s[t] = 2 * v; __syncwarp();
    out[t] = s[t ^ 2];"""
    same(run(body, block=64, out=ints(64)), 2 * (T ^ 3))


def test_a_lane_may_overwrite_what_its_warp_has_read_and_shuffled():
    body = """
    __shared__ int s[32];
    s[t] = t; __syncwarp();
    int v = s[0] + t;
    v += __shfl_xor_sync(~0u, v, 1);
    if (t == 3) s[0] = v;
    __syncwarp();
    out[t] = s[0];"""
    same(run(body, out=ints(32)), 5)


def test_threads_may_all_store_the_same_value():
    body = "__shared__ int flag; flag = 0; __syncthreads(); if (t % 7 == 0) flag = 1; __syncthreads(); *out = flag;"
    same(run(body, grid=3, block=64, out=ints(1)), [1])


def test_named_barriers_join_a_producer_to_its_consumers():
    body = """
    __shared__ int s[32];
    int sum = 0;
    for (int round = 0; round < n; ++round) {
      if (t < 32) {
        if (round) asm volatile("bar.sync 2, 96;" ::: "memory");
        s[t] = round * t;
        asm volatile("bar.arrive 1, 96;" ::: "memory");
      } else {
        asm volatile("bar.sync 1, 96;" ::: "memory");
        sum += s[31 - t % 32];
        if (round < n - 1) asm volatile("bar.arrive 2, 96;" ::: "memory");
      }
    }
    if (t >= 32) out[blockIdx.x * 64 + t - 32] = sum;"""
    same(run(body, grid=2, block=96, out=ints(2, 64), n=np.int32(5)), [10 * (31 - T % 32)] * 2)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "publish", ["__threadfence(); __syncthreads(); if (t == 0) {", "__syncthreads(); if (t == 0) { __threadfence();"]
)
def test_the_last_block_to_finish_may_read_what_the_others_wrote(schedule, publish):
    body = f"""
    __shared__ bool last;
    tmp[i] = i;
    {publish} last = atomicInc(&done, gridDim.x - 1) == gridDim.x - 1; __threadfence(); }}
    __syncthreads();
    if (!last) return;
    int sum = 0;
    for (int b = 0; b < gridDim.x; ++b) sum += tmp[b * 64 + 63 - t];
    out[t] = sum;"""
    out = run(
        body, prelude="__device__ unsigned done;", grid=7, block=64, schedule=schedule, tmp=ints(448), out=ints(64)
    )
    same(out, np.arange(448).reshape(7, 64).sum(0)[::-1])


@pytest.mark.parametrize("schedule", SCHEDULES[:2])
def test_a_block_may_poll_for_its_predecessor(schedule):
    body = """
    if (t) return;
    int b = blockIdx.x, before = 0;
    if (b) { while (!((volatile int*)io)[b - 1]) {} __threadfence(); before = out[b - 1]; }
    out[b] = before + b;
    __threadfence();
    atomicExch(io + b, 1);"""
    same(run(body, grid=20, schedule=schedule, io=ints(20), out=ints(20)), np.arange(20).cumsum())


def test_a_spin_lock_protects_plain_updates():
    body = "while (atomicCAS(io, 0, 1)) {} __threadfence(); io[1] += i; __threadfence(); atomicExch(io, 0);"
    io = ints(2)
    run(body, grid=2, block=40, io=io)
    same(io, [0, 79 * 40])


def test_a_histogram_with_shared_and_global_atomics():
    body = """
    __shared__ int bins[16];
    if (t < 16) bins[t] = 0;
    __syncthreads();
    for (int j = i; j < 5000; j += 3 * 128) { atomicAdd(bins + x[j], 1); atomicAdd(io_sum, x[j] * 0.5f); }
    __syncthreads();
    if (t < 16) { atomicAdd(io + t, bins[t]); atomicMax(io + 16, bins[t] > 0 ? t : 0); }"""
    x, io, total = np.random.default_rng(0).integers(0, 13, 5000, np.int32), ints(17), floats(1)
    run(body, grid=3, block=128, x=x, io=io, io_sum=total)
    same(io, [*np.bincount(x, minlength=16), 12])
    assert total[0] == x.sum() / 2


def test_a_pipeline_of_asynchronous_copies_fills_its_edge_with_zeros():
    body = """
    __shared__ __align__(16) int s[2][128];
    auto fetch = [&](int tile) {
      int first = tile * 128 + 4 * t, bytes = 4 * max(0, min(4, n - first));
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.commit_group;"
                   :: "r"((unsigned)__cvta_generic_to_shared(&s[tile & 1][4 * t])), "l"(io + first), "r"(bytes)
                   : "memory");
    };
    fetch(0);
    for (int tile = 0; tile < 3; ++tile) {
      fetch(tile + 1);
      asm volatile("cp.async.wait_group 1;" ::: "memory");
      __syncthreads();
      for (int j = t; j < 128; j += 32) out[tile * 128 + j] = s[tile & 1][j];
      __syncthreads();
    }"""
    x = np.arange(1, 303, dtype=np.int32)
    same(run(body, io=x, out=ints(384), n=np.int32(302)), np.pad(x, (0, 82)))


def test_lanes_may_meet_from_different_branches():
    body = """
    __shared__ int s[64];
    int v;
    if (t & 1) {
      s[t] = t; __syncwarp();
      v = __shfl_xor_sync(~0u, 2 * s[t ^ 1], 1) + 1000 * __popc(__ballot_sync(~0u, t % 32 < 10));
    } else {
      s[t] = -t; asm volatile("bar.warp.sync -1; // elsewhere" ::: "memory");
      asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;" : "=r"(v) : "r"(3 * s[t ^ 1]));
      int ayes;
      asm volatile("{ .reg .pred p; setp.eq.s32 p, 0, 0; vote.sync.ballot.b32 %0, p, -1; }" : "=r"(ayes));
    }
    out[t] = v;"""
    same(run(body, block=64, out=ints(64)), np.where(T % 2, 3 * T + 21000, -2 * T))


def test_a_loop_may_wait_for_the_clock():
    same(run("for (auto start = clock64(); clock64() - start < 30000;) {} out[t] = 1;", out=ints(32)), 1)


def test_a_compare_and_swap_loop_may_start_from_a_plain_load():
    body = """
    int old = *(int*)io, guess;
    do old = atomicCAS((int*)io, guess = old, __float_as_int(__int_as_float(old) + i)); while (old != guess);"""
    run(body, grid=2, block=20, io=(io := floats(1)))
    assert io[0] == 39 * 20
