"""Kernels that launch a `__global__` function of the user's own."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from opspec import (
    ArgumentError,
    CompileError,
    Dim,
    Kernel,
    KernelFault,
    Operation,
    Scalar,
    Seed,
    SpecError,
    Tensor,
    TensorMap,
    Variant,
    bf16,
    f16,
    f32,
    op,
)
from opspec.codegen.bundle.contents import specialisations
from opspec.codegen.c import export
from opspec.runtime.call.selection import Selector
from opspec.runtime.store import registry
from opspec.runtime.store.building import Kernels
from opspec.testing.targets import find
from tests.codegen.c import calling
from tests.codegen.c.consumers import Consumers
from tests.commands import build, command
from tests.samples.existing import ops
from tests.samples.existing.ops import report, scale

N = Dim("N", min=1)
X = np.arange(1, 6, dtype="f4")
REPORTED = [1, 1, 5, 6, -7, 1.5, 2.5, float(np.float32(0.1)), 9, 15, 1, 0.5, 1, 5 * 2**32, 32]
TRIPLE = """struct Pair { int first; union { int a; float b; }; volatile int few[2]; void (*call)(); };
__global__ void triple(float* out, const float* x, int n, Pair pair) {
  if (threadIdx.x < n) out[threadIdx.x] = 3 * x[threadIdx.x];
}
__device__ void helper() {}
"""


def declared(template=None, **kernel):
    kernel = {"entry": "triple", "args": ("out", "x", N, None), "grid": 1, "block": 32, **kernel}
    kernel.setdefault("source", None if template else TRIPLE)

    @op(
        inputs={"x": Tensor(f32, N), "a": Scalar(f32)},
        outputs={"out": Tensor(f32, N)},
        kernels=[Kernel(template, **kernel)],
    )
    def triple(x, a=1.0):
        return 3 * x

    return triple


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(Path(ops.__file__).parent, tmp_path / "my ops")


def test_a_template_function_is_instantiated_for_each_dtype_and_param():
    for format, block in ((f32, 32), (f16, 64), (bf16, 32)):
        x = format.round(np.arange(100) / 4)
        assert (scale.specialize(BLOCK_DIM=block)(x, 0.5) == format.round(np.arange(100) / 8)).all()


def test_each_argument_is_converted_to_its_parameters_type():
    assert report(X).tolist() == REPORTED
    assert report.specialize(BLOCK_DIM=64)(X, absent=X.astype("i4"), on=False)[[0, 12, 14]].tolist() == [0, 0, 64]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (
            {"x": np.zeros(2**15 - 1, "f4")},
            r"N \+ 1 is 32768, but \.shape\[0\] of .* `const .* Settings settings` is i16",
        ),
        ({"x": X, "narrow": 2**16}, "narrow is 65536, which does not fit u16"),
    ],
)
def test_a_value_that_its_parameter_cannot_hold_refuses_the_call(arguments, words):
    out = np.zeros(15)
    with pytest.raises(ArgumentError, match=words):
        report(**arguments, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    "change, words",
    [
        ({"args": ("out", "x", N)}, "has 4 parameters, but args has 3 items. Nothing is passed for .* `Pair pair`"),
        ({"args": ("out", "x", N, None, 1)}, "has 4 parameters, but args has 5 items"),
        ({"args": ("out", N, "x", None)}, r"`const float\* x` is a pointer to f32, and cannot take the size N"),
        ({"args": ("out", "x", "x", None)}, "`int n` is i32, and cannot take x, an array of f32"),
        ({"args": ("out", "x", "a", None)}, "`int n` is i32, and cannot take a, a scalar of f32"),
        ({"args": ("out", "x", 1.5, None)}, "`int n` is i32, and cannot take the number 1.5"),
        ({"args": ("out", "x", N, 0)}, "`Pair pair` is a struct of 24 bytes, which takes a dict"),
        ({"args": ("out", "x", N, {"frist": 1})}, r'args\[3\]\.frist: error: .*no member "frist"'),
        ({"args": ("out", "x", N, {"a": 1, "b": 1.0})}, r"\.a of .* and \.b of .* share their bytes"),
        ({"args": ("out", "x", N, {"few": [1, 2, 3]})}, r"few\[2\].* not an array that has this item"),
        ({"source": TRIPLE.replace("const float* x", "const int* x")}, "pointer to i32, and cannot take x, an array"),
        ({"entry": "tripel"}, 'entry: error: identifier "tripel" is undefined'),
        ({"source": f"{TRIPLE}__global__ void triple() {{}}"}, "entry: error: .*\nentry must name one __global__"),
        ({"entry": "helper", "args": ()}, "__global__"),
        ({"options": ("--no-such",)}, "--no-such"),
        ({"include": ("gone",)}, "gone, which is not a folder"),
        ({"source": f"{TRIPLE}\nint main() {{ triple<<<1, 1>>>(0, 0, 0, {{}}); }}"}, r"cu:7: error(?s:.*)host code"),
    ],
)
def test_what_does_not_fit_the_function_is_a_compile_error_that_names_the_parameter(change, words):
    with pytest.raises(CompileError, match=words):
        declared(**change)(X)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"args": ("out", "y", N, None)}, r"args\[1\] is 'y', expected one of: x, a, out, N"),
        ({"args": "out"}, "args must be a tuple"),
        ({"args": ({"a b": 1},)}, "not the name of a struct's member"),
        ({"args": (f32,)}, "expected a name, a size"),
        ({"args": None}, "give both"),
        ({"template": "k.cu", "source": ""}, "either the name of a file, or its text"),
        ({"include": "include"}, "include must be a tuple"),
        ({"options": ("-Iinclude",)}, "Use include="),
        ({"options": ("-arch=sm_80",)}, "opspec chooses the architecture"),
        ({"min_blocks": 2}, "__launch_bounds__"),
    ],
)
def test_a_faulty_declaration_is_refused_when_it_is_made(change, words):
    with pytest.raises(SpecError, match=words):
        declared(**change)


def test_a_seed_cannot_be_passed_to_a_function_of_the_users():
    kernel = Kernel(source=TRIPLE, entry="triple", args=("seed",), grid=1, block=1)
    with pytest.raises(SpecError, match=r"Make seed a Scalar\(u64\)"):
        op(inputs={"x": Tensor(f32, N), "seed": Seed()}, outputs={"out": Tensor(f32, N)}, kernels=[kernel])(_drawn)


def _drawn(x, seed=None): ...


def test_a_template_can_have_an_entry_and_any_can_have_a_source_includes_and_options(tmp_path):
    (tmp_path / "three.h").write_text("constexpr int THREE = ONE + 2;")
    (tmp_path / "k.cu.j2").write_text(TRIPLE.replace("3 *", "{{ 1 + 2 }} * f16(1) *"))
    assert (declared(tmp_path / "k.cu.j2")(X) == 3 * X).all()
    body = "#include <three.h>\n{% call kernel() %}if (threadIdx.x < N) out[threadIdx.x] = THREE * x[threadIdx.x];"
    for one in (1, 2):
        kernel = {"source": body + "{% endcall %}", "include": (tmp_path,), "options": (f"-DONE={one}",)}
        assert (declared(entry=None, args=None, **kernel)(X) == (one + 2) * X).all()


def test_a_file_can_be_included_back_and_can_define_its_own_integers(tmp_path):
    (tmp_path / "k.cuh").write_text(f'#pragma once\ntypedef long int64_t;\n#include "other.h"\n{TRIPLE}')
    (tmp_path / "other.h").write_text('#pragma once\n#include "k.cuh"\n')
    assert (declared(tmp_path / "k.cuh")(X) == 3 * X).all()


def test_a_tensor_map_and_a_device_lambda_work():
    source = """#include <cuda.h>
#include <cuda/barrier>
namespace cde = cuda::device::experimental;
using Barrier = cuda::barrier<cuda::thread_scope_block>;
__global__ void triple(float* out, const __grid_constant__ CUtensorMap map, int n) {
  __shared__ alignas(128) float tile[32];
  __shared__ Barrier barrier;
  init(&barrier, 1);
  cde::fence_proxy_async_shared_cta();
  cde::cp_async_bulk_tensor_1d_global_to_shared(tile, &map, 0, barrier);
  barrier.wait(cuda::device::barrier_arrive_tx(barrier, 1, sizeof tile));
  for (int i = 0; i < n; ++i) out[i] = [&] __device__ (int at) { return std::max(3, 1) * tile[at]; }(i);
}"""
    triple = declared(source=source, args=("out", "map", N), block=1, maps={"map": TensorMap("x", box=(32,))})
    assert (triple(X) == 3 * X).all()


def test_another_kernels_shared_memory_is_not_this_ones():
    (variant,) = scale._declaration.variants
    kernel = Kernel(
        "kernels.cu",
        entry="mine::scale<T, BLOCK_DIM>",
        args=("out", "x", N, 2),
        grid=1,
        block=ops.BLOCK_DIM,
        shared=200_000,
        **ops.BUILD,
    )
    greedy = Operation(dataclasses.replace(scale._declaration, variants=(Variant(variant.name, [kernel]),)))
    assert (greedy(X) == 2 * X).all()


@pytest.mark.parametrize("is_plain", [True, False])
def test_dynamic_shared_memory_can_be_the_size_of_a_type(is_plain, monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    body = (
        "extern __shared__ float room[]; int i = threadIdx.x; room[15 + i] = x[i]; __syncthreads(); out[i] = room[15];"
    )
    head = "template <int COUNT> struct Room { double items[COUNT]; };"
    kernel = {"source": f"{head} __global__ void triple(float* out, float* x) {{ {body} }}", "args": ("out", "x")}
    if not is_plain:
        kernel = {"source": f"{head} {{% call kernel() %}} {body} {{% endcall %}}", "entry": None, "args": None}
    assert (declared(**kernel, block=N, shared="Room<COUNT>", define={"COUNT": 10})(X) == 1).all()
    with pytest.raises(KernelFault, match="out of bounds"):
        declared(**kernel, block=N, shared="Room<COUNT>", define={"COUNT": 9})(X)


def test_a_fault_and_coverage_name_the_files_own_lines(copied, monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    file, target = copied / "kernels.cu", f"{copied / 'ops.py'}:scale"
    file.write_text(file.read_text().replace("factor);\n", "factor);\n  if (n < 0)\n    out[0] = x[1];\n"))
    _, printed = command("fuzz", target, "--coverage", "--examples", 4, "--seed", 0, "--set", "T=f16")
    assert [line.strip() for line in printed.splitlines() if "lines not" in line] == [
        "lines not reached in kernels.cu: 12"
    ]
    file.write_text(file.read_text().replace("i < n", "i <= n"))
    with pytest.raises(KernelFault, match=r"kernels\.cu:10: out of bounds.*\n  in [\w:]*scale<float"):
        Operation(find([target])[0]._declaration)(X)


def test_a_volatile_member_of_a_grid_constant_is_a_fault_as_on_a_gpu(monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    source = TRIPLE.replace("Pair pair", "const __grid_constant__ Pair pair").replace("3 *", "pair.few[0] *")
    with pytest.raises(KernelFault, match="cu:3: a volatile load cannot read kernel parameter 3"):
        declared(source=source)(X)


def test_an_edit_takes_effect_on_reload_for_every_specialisation(copied):
    (edited,) = find([f"{copied / 'ops.py'}:scale"])
    pinned, file = edited.specialize(BLOCK_DIM=64), copied / "kernels.cu"
    assert (edited(X) == 2 * X).all() and (pinned(X) == 2 * X).all()
    file.write_text(file.read_text().replace("* factor", "* -factor"))
    assert (edited(X) == 2 * X).all()
    edited.reload()
    assert (edited(X) == -2 * X).all() and (pinned(X) == -2 * X).all()
    compiles = registry.current().compiles
    edited.reload()
    assert (edited(X) == -2 * X).all() and registry.current().compiles == compiles


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("ops.py", "3 * N, 1,", "3 * N, 0,"),
        ("ops.py", '=BLOCK_DIM"', '=1"'),
        ("include/mine/numbers.h", "int l", "long l"),
    ],
)
def test_a_bundle_serves_it_without_compiling_and_knows_when_it_is_stale(copied, tmp_path, monkeypatch, name, old, new):
    bundle = build(f"{copied / 'ops.py'}:report", "--arch", "sm_90a", "--set", "on=1", out=tmp_path / "bundle")
    for variable, value in {"BUNDLE": bundle, "JIT": 0, "BACKEND": "sim", "CACHE_DIR": tmp_path / "cold"}.items():
        monkeypatch.setenv(f"OPSPEC_{variable}", str(value))
    (served,) = find([f"{shutil.copytree(copied, tmp_path / 'moved') / 'ops.py'}:report"])
    assert served(X).tolist() == REPORTED
    with pytest.raises(ArgumentError, match=r"shape\[0\] of .* is i16"):
        served(np.zeros(2**15, "f4"))
    edited = shutil.copytree(copied, tmp_path / "edited", ignore=shutil.ignore_patterns("*.pyc"))
    (edited / name).write_text((edited / name).read_text().replace(old, new))
    with pytest.raises(CompileError, match="is stale"):
        find([f"{edited / 'ops.py'}:report"])[0](X)


@calling.needs_cc
def test_the_interpreter_launchers_and_c_pass_the_same_bytes_and_refuse_the_same(tmp_path, monkeypatch):
    declaration, kernels, fetch, files = report._declaration, Kernels(), Selector._fetch, export.files
    contents = list(specialisations(declaration, "sm_90a", {"on": [True], "absent": [False]}, []))
    kernels.add(contents[0].plans, declaration.folder)
    monkeypatch.setattr(export, "files", lambda name, contents, _: files(name, contents, kernels.build(1)))
    consumers = Consumers(tmp_path, contents, monkeypatch)
    monkeypatch.setattr(Selector, "_fetch", fetch)

    def agree(**change):
        arguments = {"x": X, "wide": 0.1, "narrow": 9, "pair": (1.5, 2.5), "absent": None, "on": True} | change
        return consumers.agree(declaration, arguments, [np.zeros(15)])

    (launched,) = agree()
    expected = [np.float64(np.float32(0.1)), np.uint16(9), np.float32(15), np.uint8(1), np.float16(0.5)]
    assert [*launched.parameters[1:6]] == [number.tobytes() for number in expected]
    assert agree(narrow=2**16) is None and agree(x=np.zeros(2**15, "f4")) is None


@pytest.mark.gpu
def test_it_runs_on_the_gpu_through_launchers_bound_calls_and_graphs():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, device="cuda")
    assert [report(x).tolist() for _ in range(3)] == [REPORTED] * 3
    step, graph = scale.bind(x.bfloat16(), 3.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    graph.replay()
    assert out.tolist() == (3 * X).tolist()
