"""Ordinary CUDA C++ gives the answers that C++ promises."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

from opspec.errors import KernelFault
from opspec.runtime import sim
from tests.runtime.sim.kernels import compile_ptx, floats, ints, kernel_source, launch, run

ARCHS = ["sm_75", "sm_90a", "sm_120"]
T = np.arange(64)


def test_a_ragged_grid_covers_each_element_once():
    x = np.arange(1000, dtype=np.float32)
    same(
        run("if (i < n) out[i] = 2 * x[i] + 1;", grid=11, block=100, x=x, out=floats(1000), n=np.int32(1000)), 2 * x + 1
    )


@pytest.mark.parametrize("schedule", [sim.Schedule(), sim.Schedule(resident=1), sim.Schedule(resident=5, seed=3)])
def test_three_dimensional_indices_follow_x_first(schedule):
    body = """
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    out[block * 60 + thread] = lane + 100 * block;"""
    out = run(body, grid=(2, 3, 4), block=(5, 4, 3), schedule=schedule, out=ints(24, 60))
    same(out, np.arange(60) % 32 + 100 * np.arange(24)[:, None])


@pytest.mark.parametrize("arch", ARCHS)
def test_loops_with_different_trip_counts_reconverge(arch):
    body = """
    int steps = 0;
    for (long long v = i + 1; v != 1; ++steps) v = v % 2 ? 3 * v + 1 : v / 2;
    out[i] = steps + 1000 * __popc(__activemask());"""

    def collatz(v):
        return 0 if v == 1 else 1 + collatz(3 * v + 1 if v % 2 else v // 2)

    same(run(body, arch=arch, grid=2, out=ints(64)), [collatz(v + 1) + 32000 for v in range(64)])


@pytest.mark.parametrize("arch", ARCHS)
def test_calls_recursion_and_function_pointers(arch):
    prelude = """
    struct Pair { char tag; double value; };
    __device__ __noinline__ Pair twice(Pair p, int* calls) { ++*calls; return {char(p.tag + 1), 2 * p.value}; }
    __device__ __noinline__ int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
    __device__ __noinline__ int negate(int n) { return -n; }
    __device__ int (*table[2])(int) = {fib, negate};"""
    body = """
    int calls = 0;
    Pair p = {1, double(t)};
    for (int j = 0; j < t % 3; ++j) p = twice(p, &calls);
    out[t] = table[t & 1](t % 8) + 100 * int(p.value) + 100000 * (p.tag + calls);"""
    first = np.where(T % 2, -(T % 8), np.array([0, 1, 1, 2, 3, 5, 8, 13])[T % 8])
    expected = first + 100 * (T << T % 3) + 100000 * (1 + 2 * (T % 3))
    same(run(body, prelude=prelude, arch=arch, block=64, out=ints(64)), expected)


@pytest.mark.parametrize("arch", ARCHS)
def test_switches_local_arrays_and_constant_tables(arch):
    prelude = "__constant__ short weights[5] = {3, -1, 4, -1};"
    prelude += "__device__ int cells[3] = {7, 8, 9}; __device__ int* last = &cells[2];"
    body = """
    int digits[16];
    for (int j = 0; j < n; ++j) digits[j] = j * t;
    int v = digits[t % n] + weights[t % 5] + *last;
    switch (t % 9) {
      case 0: v += 5; break;  case 1: v *= 3; break;  case 2: v = -v; break;  case 3: v ^= 85;
      case 4: v /= n; break;  case 5: v %= n; break;  case 6: v <<= 2; break;  case 7: v = cells[t % 3];
    }
    out[t] = v;"""
    v = T % 7 * T + np.array([3, -1, 4, -1, 0])[T % 5] + 9
    expected = np.choose(T % 9, [v + 5, 3 * v, -v, (v ^ 85) // 7, v // 7, v % 7, v << 2, 7 + T % 3, v])
    same(run(body, prelude=prelude, arch=arch, block=64, out=ints(64), n=np.int32(7)), expected)


def test_a_jump_table_sends_each_thread_its_own_way():
    body = r"""
    int v;
    asm("{ ts: .branchtargets A, B, C; brx.idx %1, ts; A: mov.s32 %0, 10; bra E; B: mov.s32 %0, (1 << 4) + 4; bra E;"
        "C: mov.s32 %0, 30; E: }" : "=r"(v) : "r"(t % 3));
    out[t] = v;"""
    same(run(body, block=64, out=ints(64)), 10 + 10 * (T % 3))


@pytest.mark.parametrize("arch", ARCHS)
def test_one_generic_pointer_reaches_every_space(arch):
    prelude = (
        "__device__ __noinline__ int get(const int* p) { return *p + 1000 * __isShared(p) + 2000 * __isGlobal(p); }"
    )
    body = """
    __shared__ int fixed[64];
    extern __shared__ int dynamic[];
    int own = 300 + t;
    fixed[t] = 100 + t, dynamic[t] = 200 + t;
    __syncthreads();
    out[t] = get(t % 4 == 0 ? x + t : t % 4 == 1 ? fixed + 63 - t : t % 4 == 2 ? dynamic + t : &own);"""
    out = run(body, prelude=prelude, arch=arch, block=64, shared=256, x=T.astype(np.int32), out=ints(64))
    same(out, np.choose(T % 4, [2000 + T, 1163 - T, 1200 + T, 300 + T]))


@pytest.mark.parametrize("arch", ARCHS)
def test_a_structure_of_pointers_is_passed_by_value(arch):
    source = """
    struct List { const int* rows[400]; };
    __device__ __noinline__ int first(const List* list) { return *list->rows[0]; }
    extern "C" __global__ void k(char bias, const __grid_constant__ List list, int* out) {
      out[blockIdx.x * 8 + threadIdx.x] = list.rows[blockIdx.x][threadIdx.x] + first(&list) + bias;
    }"""
    rows, out, memory = [np.arange(8, dtype=np.int32) + 10 * n + 1 for n in range(5)], ints(5, 8), sim.Memory()
    pointers = np.zeros(400, np.uint64)
    pointers[:5] = [memory.map(f"rows[{n}]", row, "input") for n, row in enumerate(rows)]
    params = [b"\x03", pointers.tobytes(), np.uint64(memory.map("out", out, "output")).tobytes()]
    sim.launch(sim.load(compile_ptx(source, arch)), "k", (5, 1, 1), (8, 1, 1), 0, params, memory)
    same(out, np.stack(rows) + 4)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_every_integer_width_wraps_and_divides_as_c_does(dtype):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 64 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    b = b >> 3 | 2
    body = "auto x = a[t], y = b[t]; out[t] = x * y - x; out[64 + t] = x / y;"
    body += "out[128 + t] = x % y; out[192 + t] = x < y ? x >> 3 : ~y;"
    expected = [a * b - a, (a - np.fmod(a, b)) // b, np.fmod(a, b), np.where(a < b, a >> 3, ~b)]
    same(run(body, block=64, a=a, b=b, out=np.zeros((4, 64), dtype)), expected)


@pytest.mark.parametrize(("dtype", "suffix", "ulps"), [("float32", "f", 8), ("float64", "", 8)])
def test_the_maths_library_is_within_its_documented_error(dtype, suffix, ulps):
    special = pytest.importorskip("scipy.special")
    functions = {
        **{
            name: getattr(np, name)
            for name in ("exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tan", "tanh", "cbrt")
        },
        **{"atan": np.arctan, "asinh": np.arcsinh, "erf": special.erf, "rsqrt": lambda x: x**-0.5, "round": np.round},
    }
    x = np.concatenate([np.geomspace(1e-3, 80, 60), [1e6, 3e20, np.inf, -2.25]]).astype(dtype)
    body = "".join(f"out[{64 * row} + t] = {name}{suffix}(x[t]);" for row, name in enumerate(functions))
    body += f"out[{64 * len(functions)} + t] = pow{suffix}(x[t], 1.5{suffix});"
    out = run(body, block=64, x=x, out=np.zeros((len(functions) + 1, 64), dtype))
    with np.errstate(all="ignore"):
        expected = [
            function(x.astype(np.float64)).astype(dtype) for function in (*functions.values(), lambda x: x**1.5)
        ]
    np.testing.assert_allclose(out, expected, rtol=ulps * np.finfo(dtype).eps)


def test_printf_writes_each_threads_line(capsys):
    run(r'if (t < 2) printf("%d|%5.2f|%s|%llx|%c|%-3u|%%\n", t - 1, t * 1.5f, "ab", 1ull << 40 + t, 65 + t, 7);')
    assert capsys.readouterr().out == "-1| 0.00|ab|10000000000|A|7  |%\n0| 1.50|ab|20000000000|B|7  |%\n"


def test_a_failed_assertion_names_its_condition_and_thread():
    with pytest.raises(
        KernelFault, match=r"(?s)k.cu:2: assertion failed: i != 37.*block \(1, 0, 0\), thread \(5, 0, 0\)"
    ):
        run("assert(i < 64);\nassert(i != 37);", grid=2)


def test_device_variables_persist_between_launches():
    source = kernel_source("if (t == 0) *out = ++count;", "__device__ int count = 40;", out=ints(1))
    module = sim.load(compile_ptx(source))
    assert [launch(module, out=ints(1))[0] for _ in range(2)] == [41, 42]


@pytest.mark.parametrize("opcode", ["vadd.s32.s32.s32", "mul.lo.frobnicate.s32"])
def test_a_missing_instruction_or_modifier_is_named(opcode):
    ptx = compile_ptx(kernel_source("out[t] = t * t;", out=ints(32))).replace("mul.lo.s32", opcode)
    with pytest.raises(KernelFault, match=f"k.cu:1: the simulator lacks the instruction `{opcode}`"):
        launch(sim.load(ptx), out=ints(32))


def test_a_missing_function_is_named():
    with pytest.raises(KernelFault, match=r"k.cu:1: the simulator lacks the function `malloc`"):
        run("out[t] = malloc(8) != nullptr;", out=ints(32))


def test_coverage_tells_lines_that_ran_from_those_that_did_not():
    prelude = "__device__ void put(int* p, int v) {\n  *p = v;\n}"
    source = kernel_source("put(out + t, 1);\nif (n > 5)\n  atomicAdd(out, n);", prelude, out=ints(32), n=np.int32(0))
    module, covered = sim.load(compile_ptx(source)), set()
    launch(module, schedule=sim.Schedule(coverage=covered), out=ints(32), n=np.int32(0))
    assert {("k.cu", 1), ("prelude.cuh", 2), ("k.cu", 2)} <= covered
    assert ("k.cu", 3) in module.lines - covered
