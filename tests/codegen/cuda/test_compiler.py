import numpy as np
import pytest

from opspec import CompileError
from opspec.codegen.cuda import nvrtc
from tests.commands import python
from tests.samples.user_op import X, declared_in, template

MACROS = "{% macro good(v) %}\n({{ v }})\n{% endmacro %}\n{% macro bad() -%}\n\n  int n = missing;\n{%- endmacro %}\n"
BRACES = "{% macro one() %}float{1}{% endmacro %}"
USES_MACROS = '{% from "macros.j2" import good, bad %}'


@pytest.mark.parametrize(
    "files, place, words",
    [
        ({"k.cu.j2": template("missing")}, "k.cu.j2:4", '"missing" is undefined'),
        ({"k.cu.j2": template("{{ MISSING }}")}, "k.cu.j2:4", "'MISSING' is undefined"),
        ({"k.cu.j2": template("{% if %}")}, "k.cu.j2:4", "Expected an expression"),
        ({"k.cu.j2": template("{{ 1 // 0 }}")}, "k.cu.j2:4", "ZeroDivisionError"),
        ({"k.cu.j2": template(before='{{ fail("too wide") }}')}, "k.cu.j2:1", "too wide"),
        ({"k.cu.j2": template(before='{% include "gone.cuh" %}')}, "k.cu.j2:1", "no template gone.cuh"),
        (
            {"k.cu.j2": template("missing", "{% for i in range(9) %}int f{{ i }}();\n{% endfor %}")},
            "k.cu.j2:5",
            "missing",
        ),
        (
            {"k.cu.j2": template(before='{% include "a/b.cuh" %}'), "a/b.cuh": "\n{# a\nnote #}\nwrong;\n"},
            "a/b.cuh:4",
            "error",
        ),
        (
            {"k.cu.j2": template(before='{% include "b.cuh" %}'), "b.cuh": "\n{{ MISSING }}\n"},
            "b.cuh:2",
            "reached from",
        ),
        ({"k.cu.j2": template(before='#include "b.h"'), "b.h": "\n\nint n = missing;\n"}, "b.h:3", "missing"),
        ({"k.cu.j2": template("0; {{ bad() }}", USES_MACROS), "macros.j2": MACROS}, "macros.j2:6", "missing"),
        ({"k.cu.j2": template("{{ good(1) }} + missing", USES_MACROS), "macros.j2": MACROS}, "k.cu.j2:4", "missing"),
        ({"k.cu.j2": template("{{ one() }} + missing", BRACES)}, "k.cu.j2:4", "missing"),
        ({"k.cu.j2": template('0; asm volatile("nonsense.f32;")')}, "k.cu.j2:4", "nonsense"),
        ({"k.cu.j2": "int f();\n"}, "k.cu.j2", "must have one {% call kernel"),
    ],
)
def test_an_error_names_the_templates_own_file_and_line(tmp_path, files, place, words):
    with pytest.raises(CompileError) as caught:
        declared_in(tmp_path, files)(X)
    assert f"{tmp_path / place}" in str(caught.value) and words in str(caught.value)


def test_a_broken_template_fails_each_time_and_writes_nothing_until_it_is_mended(tmp_path):
    op, out = declared_in(tmp_path, {"k.cu.j2": template("missing")}), np.full(5, 7, "f4")
    for _ in range(3):
        with pytest.raises(CompileError, match=r"k\.cu\.j2:4"):
            op(X, out=out)
    assert (out == 7).all()
    (tmp_path / "k.cu.j2").write_text(template())
    assert (op(X) == 2 * X).all()


def test_a_missing_template_names_where_it_was_looked_for(tmp_path):
    with pytest.raises(CompileError, match=f"k.cu.j2 is not in {tmp_path}"):
        declared_in(tmp_path)(X)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_crlf_marks_accents_and_spaces_in_paths_make_no_difference(tmp_path, encoding):
    text = template("TWO * x[i]", "// größer, façade\n#define TWO \\\n  2").replace("\n", "\r\n")
    assert (declared_in(tmp_path / "my kernels", {"k.cu.j2": text.encode(encoding)})(X) == 2 * X).all()


def test_a_header_is_emitted_once_however_often_it_is_included(tmp_path):
    files = {"two.cuh": "constexpr int TWO = 2;\n", "a.cuh": '{% include "two.cuh" %}\n'}
    op = declared_in(
        tmp_path, files | {"k.cu.j2": template("TWO * x[i]", '{% include "a.cuh" %}{% include "two.cuh" %}')}
    )
    assert (op(X) == 2 * X).all()


def test_the_source_shown_is_plain_cuda_that_compiles(tmp_path):
    source = declared_in(tmp_path, {"k.cu.j2": template()}).specialize(BLOCK_DIM=64).source(X, arch="sm_75")
    assert "constexpr int BLOCK_DIM = 64;" in source and "#line" not in source and source.isascii()
    assert nvrtc.compile_cuda(source, "sm_75").registers > 0


def test_the_prelude_has_limits_and_shared_narrow_floats(tmp_path):
    before = "__shared__ f16 h[32]; __shared__ bf16 b[32]; __shared__ e4m3 e[32];"
    value = "(h[i] = fmaxf(NAN, M_PI), b[i] = float(h[i]), e[i] = float(b[i]), e[i]) + (INFINITY > FLT_MAX)"
    assert (declared_in(tmp_path, {"k.cu.j2": template(value, before)})(X) == 3.25 + 1).all()


@pytest.mark.parametrize(
    "version, arch, package",
    [((12, 9), "sm_110a", "nvidia-cuda-nvrtc>=13"), ((12, 8), "sm_100f", "nvidia-cuda-nvrtc-cu12>=12.9")],
)
def test_an_architecture_that_nvrtc_lacks_names_the_package_that_has_it(monkeypatch, version, arch, package):
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    monkeypatch.setattr(nvrtc, "architectures", lambda: ["sm_80", "sm_100"])
    with pytest.raises(CompileError, match=f'cannot compile for {arch}. It has: sm_80.*pip install .*"{package}"'):
        nvrtc.compile_cuda("", arch)


@pytest.mark.parametrize(
    "version, driver, advice",
    [
        ((13, 0), (12, 4), 'pip uninstall -y nvidia-cuda-nvrtc && pip install "cuda-python==12.*"'),
        ((13, 2), (13, 0), 'pip install "nvidia-cuda-nvrtc==13.0.*"'),
        ((12, 9), (12, 8), 'pip install "nvidia-cuda-nvrtc-cu12==12.8.*"'),
        ((12, 9), (12, 2), "Update the driver to one for CUDA 12.8"),
    ],
)
def test_the_advice_for_an_old_driver_leaves_no_newer_nvrtc_to_load(monkeypatch, version, driver, advice):
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    assert advice in nvrtc.advice_for_driver(driver)


def test_a_toolkit_of_another_version_in_cuda_path_is_not_used(tmp_path):
    (tmp_path / "lib64").mkdir()
    for major in (11, 12, 13):
        (tmp_path / "lib64" / f"libnvrtc.so.{major}").write_text("another toolkit's")
    code = "from opspec.codegen.cuda import nvrtc; print(nvrtc.identity(), bool(nvrtc.compile_cuda('', 'sm_80').cubin))"
    printed, _ = python(code, CUDA_PATH=tmp_path, CUDA_HOME=tmp_path).communicate()
    assert printed.split() == [nvrtc.identity(), "True"]
