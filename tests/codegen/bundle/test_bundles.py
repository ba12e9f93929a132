import dataclasses
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from opspec import CompileError, Flag, Kernel, Scalar, Tensor, Variant
from opspec.codegen.bundle import manifest
from opspec.codegen.bundle.reader import Bundle
from opspec.operation import Operation
from opspec.ops import block_dequant
from opspec.runtime.store import registry
from opspec.spec.formats import e4m3, f32
from opspec.testing import fuzz
from opspec.testing.targets import find
from tests.commands import ROOT, build, command, copy_of_axpy, python
from tests.samples.ops import histogram, update

ARCH = ("--arch", "sm_90a")
X = np.arange(5, dtype="float32")
CODES, SCALE = e4m3.round(np.arange(16).reshape(2, 8)), np.full((1, 1), 0.5, "float32")


@pytest.fixture
def serve(monkeypatch):
    def serve(folder, jit="0"):
        for name, value in {"OPSPEC_BUNDLE": folder, "OPSPEC_JIT": jit, "OPSPEC_BACKEND": "sim"}.items():
            monkeypatch.setenv(name, str(value))

    return serve


@pytest.fixture
def user(tmp_path):
    """A user's file, its op, and a bundle of that for f32."""
    file, axpy = copy_of_axpy(tmp_path / "my ops")
    return file, axpy, build(file, *ARCH, "--set", "T=f32", out=tmp_path / "bundle")


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_moved_bundle_serves_a_moved_op_without_nvrtc_or_a_cache(user, tmp_path):
    file, _, bundle = user
    moved, before = bundle.rename(tmp_path / "else where"), contents(tmp_path / "else where")
    code = f"""
import sys, numpy as np
sys.path.append({str(file.parent.rename(tmp_path / "deployed"))!r})
from axpy import axpy
x = np.ones(2, "f4")
print(axpy(x, x, a=2), "libnvrtc" in open("/proc/self/maps").read(), "jinja2" in sys.modules)
"""
    program = python(code, OPSPEC_BUNDLE=moved, OPSPEC_JIT=0, OPSPEC_CACHE_DIR=tmp_path / "cache")
    assert program.communicate()[0] == "[3. 3.] False False\n"
    assert contents(moved) == before
    assert not (tmp_path / "cache").exists()


def test_scratch_fills_strides_and_tensor_maps_survive_being_stored(tmp_path, serve):
    matmul = f"{ROOT}/examples/hopper_matmul/matmul.py"
    serve(build("tests.samples.ops:histogram", matmul, *ARCH, "--set", "T=f16", out=tmp_path))
    fuzz(histogram, examples=4)
    a, b = np.ones((8, 16), "float16"), np.arange(16 * 8, dtype="float16").reshape(16, 8)
    assert (find([matmul])[0].specialize(variant="hopper")(a, b) == a @ b).all()


def test_the_same_inputs_give_the_same_bytes(user, tmp_path, monkeypatch):
    first = build(user[0], *ARCH, "--emit", "c,cuda", "--set", "T=f32,f16", out=tmp_path / "first")
    monkeypatch.setenv("OPSPEC_CACHE_DIR", str(tmp_path / "cold"))
    elsewhere, _ = copy_of_axpy(tmp_path / "other")
    second = build(elsewhere, *ARCH, "--emit", "cuda,c", "--set", "T=f16,f32", "--jobs", 1, out=tmp_path / "second")
    assert contents(first) == contents(second)
    assert len(list(first.glob("kernels/*.cu"))) == 2


def test_a_missing_kernel_is_compiled_or_else_named_with_a_command_that_builds_it(user, serve, tmp_path):
    _, axpy, bundle = user
    half = X.astype("float16")
    serve(bundle)
    with pytest.raises(CompileError, match="is not in the bundle") as error:
        axpy(half, half)
    serve(build(*shlex.split(str(error.value).splitlines()[-1])[2:-2], out=tmp_path / "advised"))
    assert (axpy(half, half) == 2 * X).all()
    serve(bundle, jit="1")
    assert (axpy(half, half) == 2 * X).all()


def test_another_architecture_is_named(user, serve, monkeypatch):
    serve(user[2])
    monkeypatch.setenv("OPSPEC_SIM_ARCH", "sm_80")
    with pytest.raises(CompileError, match=r"(?s)only for sm_90a.*--arch sm_80"):
        user[1](X, X)


def test_without_a_bundle_forbidding_compiles_gives_the_build_command_too(user, monkeypatch, tmp_path):
    for name, value in {"OPSPEC_JIT": "0", "OPSPEC_BACKEND": "sim", "OPSPEC_CACHE_DIR": str(tmp_path / "cold")}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CompileError, match=r"opspec build .*axpy\.py:axpy' --arch sm_90a --set T=f32 --out DIR"):
        user[1](X, X)


@pytest.mark.parametrize("pattern", ["manifest.json", "kernels/*.cubin", "kernels/*.ptx"])
@pytest.mark.parametrize("harm", ["empty", "halve", "flip", "remove"])
def test_a_damaged_bundle_is_named_and_never_launched(user, serve, pattern, harm):
    _, axpy, bundle = user
    (file,) = bundle.glob(pattern)
    data, out = bytearray(file.read_bytes()), np.zeros_like(X)
    data[data.find(b"256") if file.suffix == ".json" else len(data) // 2] ^= 1
    file.unlink()
    if harm != "remove":
        file.write_bytes(data[: {"empty": 0, "halve": len(data) // 2, "flip": len(data)}[harm]])
    serve(bundle, jit="1")
    with pytest.raises(CompileError, match=r"is damaged|is not a bundle"):
        axpy(X, X, out=out)
    assert not out.any()


def test_a_changed_grid_in_the_manifest_is_damage(user, serve):
    file = user[2] / "manifest.json"
    file.write_text(file.read_text().replace('"N", 256]', '"N", 257]'))
    serve(user[2])
    with pytest.raises(CompileError, match="does not match its checksum"):
        user[1](X, X)


def test_a_newer_format_asks_for_an_upgrade(user, serve):
    file = user[2] / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": manifest.VERSION + 1}))
    serve(user[2])
    with pytest.raises(CompileError, match="Upgrade opspec"):
        user[1](X, X)


@pytest.mark.parametrize(
    ("name", "old", "new", "what"),
    [("axpy.cu.j2", "a * ", "-a * ", "template"), ("axpy.py", "(N, BLOCK_DIM)", "(N + 1, BLOCK_DIM)", "declaration")],
)
def test_a_bundle_of_an_older_op_is_stale(user, serve, tmp_path, name, old, new, what):
    edited = shutil.copytree(user[0].parent, tmp_path / "edited", ignore=shutil.ignore_patterns("*.pyc"))
    (edited / name).write_text((edited / name).read_text().replace(old, new))
    serve(user[2], jit="1")
    with pytest.raises(CompileError, match=f"is stale: it was built from an older {what} of axpy"):
        find([str(edited / "axpy.py")])[0](X, X)


def test_a_library_op_runs_its_stored_plans_after_its_templates_params_and_variants_change(tmp_path, serve):
    serve(build("block_dequant", *ARCH, "--set", "T=f32", out=tmp_path))

    def reference(q, scale, *, dtype=f32, novelty=False): ...

    reference.__module__, today = block_dequant.__module__, block_dequant._declaration
    rewritten = (Variant("rewritten", [Kernel("gone.cu.j2", grid=1, block=1)]),)
    inputs = {**today.inputs, "novelty": Flag()}
    upgraded = Operation(dataclasses.replace(today, variants=rewritten, inputs=inputs, reference=reference))
    assert upgraded(CODES, SCALE).ravel().tolist() == [n / 2 for n in range(16)]
    with pytest.raises(CompileError, match="is not in the bundle"):
        upgraded(CODES, SCALE, novelty=True)


def test_a_variant_that_is_correct_serves_where_the_preferred_one_was_left_out(tmp_path, serve):
    narrowed = ("--set", "T=f32", "--set", "bias=no", "--set", "negate=no", "--set", "variant=portable")
    serve(build("tests.samples.ops:update", *ARCH, *narrowed, out=tmp_path))
    state = np.zeros((2, 4), "float32")
    update(state, np.ones_like(state))
    assert (state == 1).all()
    with pytest.raises(CompileError, match="variant=even"):
        update.specialize(variant="even")(state, np.ones_like(state))


def test_source_shows_todays_template_while_a_bundle_serves(user, serve):
    serve(user[2])
    assert "constexpr int BLOCK_DIM = 256;" in user[1].source(X, X)


@pytest.mark.parametrize("writes", [0, 2, 5])
def test_an_interrupted_build_leaves_the_earlier_bundle_whole(user, serve, monkeypatch, writes):
    file, axpy, bundle = user
    before, write_bytes, allowed = contents(bundle), Path.write_bytes, iter(range(writes))

    def interrupted(path, data):
        if bundle in path.parents and next(allowed, None) is None:
            raise KeyboardInterrupt
        write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    assert command("build", file, *ARCH, "--set", "T=f16", "--emit", "c", "--out", bundle)[0] != 0
    assert contents(bundle) == before
    serve(bundle)
    assert (axpy(X, X) == 2 * X).all()


def test_a_rebuild_removes_its_own_old_files_and_no_others(user, tmp_path):
    file, _, bundle = user
    build(file, *ARCH, "--set", "T=f32", "--emit", "c", out=bundle)
    (bundle / "notes.txt").write_text("mine")
    build(file, *ARCH, "--set", "T=f16", out=bundle)
    fresh = build(file, *ARCH, "--set", "T=f16", out=tmp_path / "fresh")
    assert contents(bundle) == contents(fresh) | {Path("notes.txt"): b"mine"}


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_is_not_a_bundle_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    status, printed = command("build", "block_dequant", *ARCH, "--out", tmp_path)
    assert (status, contents(tmp_path)) == (2, {Path(name): b"{}"})
    assert "is not a bundle" in printed


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (("selective_step", *ARCH), "--set STATE_DIM="),
        (("ssd_step", *ARCH, "--set", "STATE_DIM=16", "--set", "HEAD_DIM=8", "--max-kernels", 50), "more than"),
        (("block_dequant", *ARCH, "--max-kernels", 5), "That is 9 kernels"),
        (("block_dequant",), "--arch sm_90a"),
        (("block_dequant", "--arch", "hopper"), "not an architecture"),
        (("block_dequant", *ARCH, "--emit", "rust"), "cuda, ptx, c"),
        (("block_dequant", *ARCH, "--emit", "c", "--name", "my-lib"), "only letters"),
    ],
)
def test_a_wrong_build_is_refused_with_advice_before_anything_is_compiled(tmp_path, arguments, advice):
    compiles = registry.current().compiles
    status, printed = command("build", *arguments, "--out", tmp_path / "out")
    assert (status, registry.current().compiles, (tmp_path / "out").exists()) == (2, compiles, False)
    assert advice in printed


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda inputs: inputs | {"gain": Scalar(f32)}, "differ in gain"),
        (lambda inputs: inputs | {"q": Tensor(e4m3, *inputs["q"].shape[1:], strided=True)}, "differ in q_stride0"),
    ],
)
def test_a_library_kernel_is_not_launched_with_arguments_that_it_would_ignore(tmp_path, change, words):
    bundle, op = Bundle(build("block_dequant", *ARCH, "--set", "T=f32", out=tmp_path)), block_dequant
    later = dataclasses.replace(op._declaration, inputs=change(op._declaration.inputs))
    assert bundle.plans(op._declaration, "sm_90a")
    with pytest.raises(CompileError, match=words):
        bundle.plans(later, "sm_90a")


@pytest.mark.parametrize(
    ("built", "gpu", "serving"),
    [
        ("sm_100", "sm_100a", "sm_100"),  # as the first release named it
        ("sm_100f,sm_103a", "sm_100a", "sm_100f"),
        ("sm_100f,sm_103a", "sm_103a", "sm_103a"),
        ("sm_120f", "sm_121a", "sm_120f"),
        ("sm_100a,sm_103f", "sm_120a", None),
    ],
)
def test_a_blackwell_gpu_takes_its_own_build_or_else_its_familys(tmp_path, serve, monkeypatch, built, gpu, serving):
    file, axpy = copy_of_axpy(tmp_path / "ops")
    if built == "sm_100":
        monkeypatch.setattr("opspec.cli.build.canonical", str)
    serve(build(file, "--arch", built, "--set", "T=f32", out=tmp_path / "bundle"))
    monkeypatch.setenv("OPSPEC_SIM_ARCH", gpu)
    found = Bundle(tmp_path / "bundle").find(axpy._declaration, {"T": "f32"}, gpu)
    assert [stored.plan.arch for stored in found] == ([serving] if serving else [])
    if serving:
        assert (axpy(X, X) == 2 * X).all() and command("check", file)[0] == 0
