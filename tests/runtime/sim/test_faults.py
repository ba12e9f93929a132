"""Each kind of fault is reported with its line, block and thread."""

import numpy as np
import pytest

from opspec.errors import KernelFault
from opspec.runtime import sim
from tests.runtime.sim.kernels import fault, floats, ints, run

COPY = """__shared__ __align__(16) int s[128]; \
asm volatile("cp.async.ca.shared.global [%0], [%1], 16; cp.async.commit_group;" :: \
"r"((unsigned)__cvta_generic_to_shared(s + 4 * t)), "l"(io + 4 * t) : "memory");"""
WAIT = 'asm volatile("cp.async.wait_group %d;" ::: "memory");'


def test_a_read_past_the_end_names_line_element_block_and_thread():
    assert fault("int j = i + 1;\nout[i] = x[j];", grid=2, x=ints(64), out=ints(64)) == (
        "k.cu:2: out of bounds: 4-byte read at element [64] (byte 256) of the input `x`, "
        "which has shape (64,) and 256 bytes\n  in k, block (1, 0, 0), thread (31, 0, 0), at `ld.global.u32` [bounds]"
    )


def test_a_fault_in_an_inlined_function_names_the_call_sites():
    prelude = "__device__ int get(int* p) { return *p; }\n__device__ int before(int* p) { return get(p - 1); }"
    message = fault("out[t] = before(x + t);", prelude=prelude, x=ints(32), out=ints(32))
    assert message.startswith("prelude.cuh:1: out of bounds")
    assert message.endswith("called from prelude.cuh:2\n  called from k.cu:1")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "__shared__ int a[32], b[32]; b[t] = t; a[t + 1] = t; __syncwarp(); out[t] = a[n] + b[n];",
            "byte 128 of the shared array `a`",
        ),
        ("extern __shared__ int s[]; s[t + 1] = t;", "dynamic shared array `s`, which has 128 bytes"),
        ("int own[8]; for (int j = 0; j < 8; ++j) own[j] = x[j]; out[t] = own[n + 7];", "out of bounds.*local array"),
        ("out[t] = *(int*)(long long)(n - 1);", "address 0x0, which is in no array"),
        ("out[t] = table[t];", "byte 16 of the constant `table`"),
        (
            "out[t] = ((int2*)(x + n))->x * ((int2*)(x + n))->y + __ldg((int2*)(x + n)).x;",
            "misaligned address: 8-byte read",
        ),
        ("x[t] = 1;", "write to element .0. .* the input `x`, which is read-only"),
        ("atomicAdd(x, 1);", "read-only"),
        ("out[t] += 1;", "the output `out`, which was never written"),
        ("atomicAdd(out, 1);", "never written"),
        (
            "__shared__ int s[32]; if (t) s[t] = t; __syncwarp(); out[t] = s[31 - t];",
            "byte 0 of the shared.*never written",
        ),
        (
            "int own[8]; for (int j = 0; j < n; ++j) own[j] = t; out[t] = own[t % 8];",
            "local array, which was never written",
        ),
        ("if (t != 9) out[t] = 1;", r"no thread wrote out\[9\]"),
        ("if (t == 9) *(short*)(out + t) = 1; else out[t] = 1;", r"no thread wrote out\[9\]"),
        ("out[t] = __shfl_sync(0xffff, t, 0);", "leaves out this thread's own lane"),
        ("if (n) __trap();", "trapped"),
    ],
)
def test_a_bad_access_is_reported(body, expected):
    with pytest.raises(KernelFault, match=expected):
        run(
            body,
            prelude="__constant__ int table[4] = {1, 2, 3, 4};",
            shared=128,
            x=ints(32),
            out=ints(32),
            n=np.int32(1),
        )


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize("arrays", ["a[8], b[8]", "b[8], a[8]"])
def test_an_index_cannot_run_from_one_local_array_into_the_next(arrays, arch):
    body = f"int {arrays}; for (int j = 0; j < 8; ++j) a[j] = x[j], b[j] = t; out[t] = a[n] + b[t % 8];"
    x = np.arange(8, dtype=np.int32)
    assert run(body, arch=arch, x=x, out=ints(32), n=np.int32(7)).tolist() == list(range(7, 39))
    assert "byte 32 of a local array, which has 32 bytes" in fault(body, arch=arch, x=x, out=ints(32), n=np.int32(8))


def test_the_gaps_of_a_strided_array_are_out_of_bounds():
    x = np.arange(40, dtype=np.float32).reshape(4, 10)[:, :8]
    np.testing.assert_array_equal(run("out[t] = x[t / 8 * 10 + t % 8];", x=x, out=floats(4, 8)), x)
    assert "between its elements" in fault("out[t] = x[t];", x=x, out=floats(32))


def test_a_strided_output_needs_only_its_own_elements_written():
    whole = ints(4, 10)
    run("out[t / 8 * 10 + t % 8] = 1;", out=whole[:, 1:9])
    assert whole.sum() == 32
    assert "out[3, 7]" in fault("if (t < 31) out[t / 8 * 10 + t % 8] = 1;", out=whole[:, 1:9])


def test_an_empty_array_has_no_readable_byte():
    assert "shape (0,)" in fault("out[t] = *x;", x=ints(0), out=ints(32))


@pytest.mark.parametrize(
    ("first", "second", "kinds"),
    [
        ("s[t] = t + 1;", "out[t] = s[63 - t];", ("read", "write")),
        ("s[t] = t + 1;", "out[t] = s[t ^ 1];", ("read", "write")),
        ("s[t] = t + 1; __syncwarp();", "out[t] = s[t ^ 32];", ("read", "write")),
        ("out[t] = s[63 - t];", "s[t] = t + 1;", ("write", "read")),
        ("out[t] = s[0];", "if (t == 63) s[0] = 1;", ("write", "read")),
        ("out[t] = s[0];", "if (t == 0) s[0] = 1;", ("write", "read")),
        ("int v = s[(t + 1) % 64]; v += s[t * n];", "s[t] = v + 1;", ("write", "read")),
        ("s[t] = t + 1;", "s[63 - t] = t + 1;", ("write", "write")),
        ("((char*)s)[4 * t + 3] = 1;", "out[t] = s[t ^ 1];", ("read", "write")),
        ("atomicAdd(s, 1);", "out[t] = s[0];", ("read", "write")),
    ],
)
def test_a_race_in_shared_memory_names_both_lines(first, second, kinds):
    body = f"extern __shared__ int s[]; s[t] = x[t]; __syncthreads();\n{first}\n{second}"
    message = fault(body, block=64, shared=256, x=ints(64), out=ints(64), n=np.int32(1))
    assert f"k.cu:3: race in shared memory: {kinds[0]} of" in message
    assert "k.cu:2 by block (0, 0, 0), thread" in message
    assert f"after the {kinds[1]} at" in message


def test_a_constant_load_of_what_the_launch_wrote_is_stale_even_after_a_barrier():
    body = "if (t < 32) io[t] = t;\n__syncthreads();\nout[t] = {}(io + {});"
    with pytest.raises(KernelFault, match=r"k.cu:3: stale read: element \[31\].* wrote it at k.cu:1"):
        run(body.format("__ldg", "31 - t"), io=ints(64), out=ints(32))
    assert run(body.format("__ldcg", "31 - t"), io=ints(64), out=ints(32)).tolist() == list(range(31, -1, -1))
    assert run(body.format("__ldg", "32 + t"), io=ints(64) + 7, out=ints(32)).tolist() == [7] * 32


def test_threads_that_store_different_values_at_once_race():
    assert "race in global memory: write" in fault("out[t / 2] = t;", out=ints(16))


@pytest.mark.parametrize("resident", [None, 1])
def test_a_barrier_does_not_order_two_blocks(resident):
    body = "int v = io[i ^ 32];\n__syncthreads();\nio[i] = v + 1;"
    assert "race in global memory" in fault(body, grid=2, schedule=sim.Schedule(resident=resident), io=ints(64))


@pytest.mark.parametrize("publish", ["__syncthreads();", "__threadfence_block(); __syncthreads();", "__threadfence();"])
def test_a_counter_publishes_only_what_was_fenced_and_waited_for(publish):
    body = f"""__shared__ bool last; tmp[i] = i; {publish}
    if (t == 0) last = atomicAdd(io, 1) == 1; __syncthreads();
    if (last) out[t] = tmp[t] + tmp[64 + t];"""
    message = fault(body, grid=2, block=64, io=ints(1), tmp=ints(128), out=ints(64))
    assert message.startswith("k.cu:3: race in global memory: read")


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("__syncthreads(); out[t] = s[4 * t];", "asynchronous write at k.cu:1 .* has not been waited for"),
        (WAIT % 1 + "out[t] = s[4 * t];", "has not been waited for"),
        (WAIT % 0 + "out[t] = s[t];", "nothing orders it after the write at k.cu:1"),
        ("io[4 * t] = 1;", "asynchronous read at k.cu:1 .* has not been waited for"),
    ],
)
def test_an_asynchronous_copy_must_be_waited_for(rest, expected):
    with pytest.raises(KernelFault, match=f"k.cu:2: race.*{expected}"):
        run(f"{COPY}\n{rest}", io=ints(128), out=ints(32))


@pytest.mark.parametrize(
    "body",
    [
        "if (t < 16) __syncthreads();\nout[t] = t;",
        "if (t < 32) __syncthreads();\nif (t < n) out[t] = t;",
        "for (int j = t; j < n + 9; j += 64) __syncthreads();\nout[t] = t;",
        "if (t < 32) { __syncthreads(); out[t] = 1; } else {\nout[t] = 2; __syncthreads(); }",
    ],
)
def test_a_barrier_that_some_threads_skip_is_divergent(body):
    message = fault(body, block=64, out=ints(64), n=np.int32(64))
    assert "divergent barrier" in message
    assert "k.cu:1" in message


@pytest.mark.parametrize(
    "body",
    [
        "if (t < 32) while (!*(volatile int*)io) {}\n__syncthreads(); *io = 1;",
        'if (t < 32) asm volatile("bar.sync 1, 64;"); else\nasm volatile("bar.sync 2, 64;");',
        "if (t & 1) *io = __shfl_sync(~0u, 1, 1);\n__syncthreads();",
    ],
)
def test_a_deadlock_lists_where_the_threads_wait(body):
    message = fault(body, block=64, io=ints(1))
    assert "deadlock" in message
    assert "k.cu:1" in message
    assert "k.cu:2" in message


def test_a_loop_that_outlasts_the_limit_is_runaway():
    body = "for (unsigned j = 0; j != n; j += 2) io[t] += io[t] / n;"
    message = fault(body, schedule=sim.Schedule(max_steps=2000), io=ints(32), n=np.int32(7))
    assert message.startswith("k.cu:1: runaway loop")


def test_a_loop_that_keeps_writing_new_elements_is_not_runaway():
    out = run(
        "for (int j = t; j < n; j += 32) out[j] = j;",
        schedule=sim.Schedule(max_steps=200),
        out=ints(9000),
        n=np.int32(9000),
    )
    assert out.tolist() == list(range(9000))


def test_a_loop_that_changes_nothing_is_reported_long_before_the_limit():
    message = fault("while (n) { io[t] = 1; __syncwarp(); }", io=ints(32), n=np.int32(1))
    assert message.startswith("k.cu:1: runaway loop: it repeats with nothing changing")
