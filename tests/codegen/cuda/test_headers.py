"""The headers that real code includes, the prelude beside them, and errors that say what to do."""

import pytest

from opspec import CompileError
from opspec.codegen.cuda import headers, nvrtc
from tests.samples.user_op import X, declared_in, template

NVIDIAS = "cuda.h cuda_runtime.h cuda_fp16.h cuda_bf16.h cuda_fp8.h cuda_fp4.h mma.h cooperative_groups.h"
NVIDIAS += " cooperative_groups/reduce.h cuda/atomic cuda/barrier cuda/pipeline cuda/std/limits"
USES = """
static_assert(std::is_same_v<std::int64_t, int64_t> && std::numeric_limits<int>::max() == INT_MAX);
static_assert(std::clamp(std::max({1, 7, 3}), 0, 5) == 5 && std::array<int, 2>{1, 2}[1] == 2);
__device__ float sum(float x) {
  __shared__ cub::WarpReduce<float>::TempStorage storage;
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> unused;
  const float total = cub::WarpReduce<float>(storage).Sum(std::fabs(x));
  return __shfl_sync(~0u, total, 0) + cooperative_groups::this_thread_block().size();
}
"""


def run(folder, value, before):
    return declared_in(folder, {"k.cu.j2": template(value, before)})(X)


@pytest.mark.parametrize("order", [1, -1])
def test_all_the_headers_work_together_without_a_warning(tmp_path, order):
    includes = "".join(f"#include <{name}>\n" for name in [*headers.stand_ins(), *NVIDIAS.split()][::order])
    body = "{% call kernel() %}\nfloat all = sum(-1);\nif (threadIdx.x < N) out[threadIdx.x] = all;\n{% endcall %}"
    op = declared_in(tmp_path, {"k.cu.j2": includes + USES + body})
    if order == 1:
        assert (op(X) == 32 + 32).all()
    else:
        assert "warning" not in nvrtc.compile_cuda(op.source(X, arch="sm_80"), "sm_80").log


def test_one_of_cubs_headers_is_enough():
    scan = "using Scan = cub::BlockScan<int, 100>; __shared__ Scan::TempStorage s; Scan(s).InclusiveSum(*x, *x);"
    assert nvrtc.compile_cuda(
        f"#include <cub/block/block_scan.cuh>\n__global__ void k(int* x) {{ {scan} }}", "sm_80"
    ).ptx


def test_nvrtc_13_takes_its_own_headers_only_if_all_are_there(tmp_path, monkeypatch):
    (tmp_path / "nvidia/cu13/include").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    for part in ("cuda_fp16.h", "crt/mma.h", "cccl/cuda/std/__cccl/version.h"):
        found = headers.folders.__wrapped__(13, None)
        assert found and not any(folder.is_relative_to(tmp_path) for folder in found)
        (tmp_path / "nvidia/cu13/include" / part).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "nvidia/cu13/include" / part).touch()
    assert tmp_path / "nvidia/cu13/include/cccl" in headers.folders.__wrapped__(13, None)


def test_narrow_floats_convert_to_and_from_nvidias(tmp_path):
    before = """#include <cuda_fp8.h>
template <class Ours> __device__ float there_and_back(float x) { Ours a = x, b = a.nvidia(); return b + b - a; }
__device__ float mixed(f16 a) { __half h(a); h = a; f16 sum = __hadd(h, a.nvidia()); return sum - a * 1.0f; }"""
    value = " + ".join(f"there_and_back<{name}>(x[i])" for name in ("f16", "bf16", "e4m3", "e5m2"))
    assert (run(tmp_path, f"{value} + mixed(x[i])", before) == 5 * X).all()


@pytest.mark.parametrize(
    "before, value",
    [
        ("#include <cuda_bf16.h>\nusing bf16 = __nv_bfloat16;", "2 * __bfloat162float(bf16(x[i]))"),
        ("struct Tuple { int a, b; }; enum Seed { ONE = 1 }; typedef double f32;", "Tuple{1, 2}.b * ONE * f32(x[i])"),
        ("template <class A, class B> struct is_same { enum { value = 2 }; };", "is_same<int, int>::value * x[i]"),
        ("#include <type_traits>\nusing namespace std;", "2 * is_same<int, int>::value * x[i]"),
        ("unsigned shared_address(const void*) { return 2; }\ntypedef long int64_t;", "shared_address(x) * x[i]"),
        ("using __half = f16;", "2 * __half(x[i])"),
        ("constexpr int pack2 = 2; float e8m0(float x) { return x; }", "pack2 * e8m0(x[i])"),
    ],
)
def test_the_users_code_can_take_a_name_of_the_preludes(tmp_path, before, value):
    assert (run(tmp_path, value, '{% include "lib/vector.cuh" %}' + before) == 2 * X).all()


def test_an_error_comes_first_and_without_warnings(tmp_path):
    with pytest.raises(CompileError) as caught:
        run(tmp_path, "missing", "#include <cuda/std/limits>\n#warning loud")
    assert "k.cu.j2:5: error" in str(caught.value).splitlines()[1] and "warning" not in str(caught.value)


@pytest.mark.parametrize(
    "before, advice",
    [
        ("#include <torch/all.h>", "looks like host code.*#ifndef __CUDACC_RTC__"),
        ("__global__ void k() {}\nvoid launch() { k<<<1, 1>>>(); }", "looks like host code"),
        ("#include <vector>\nvoid fill(std::vector<int>& v) {}", "looks like host code"),
        ('#include "lib/reduce.cuh"', 'write {% include "lib/reduce.cuh" %}'),
        ('#include "mine/gone.h"', r"Kernel\(include="),
        ("#include <cuda_gone.h>", "pip install nvidia-cuda-runtime-cu12"),
        ('void f(int a) { asm("mov.b64 _, {%0,%1};" :: "r"(a), "r"(a)); }', r"k.cu.j2:1.*Jinja.*\{% raw %\}"),
        ("int pairs[1][2] = {{5, 7}};", r"k.cu.j2:1.*Jinja.*\{% raw %\}"),
        ("int zeros[2][2] = {{0}};", "k.cu.j2:1.*Jinja"),
        ("float zeros[2][2] = {{0.0f}};", "k.cu.j2:1.*Jinja"),
    ],
)
def test_an_error_says_what_to_do(tmp_path, before, advice):
    with pytest.raises(CompileError, match=f"(?s){advice}"):
        run(tmp_path, "0", before)
