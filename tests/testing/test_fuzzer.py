import dataclasses
import re
import subprocess
import sys

import pytest

from opspec import ARCH, ArgumentError, DeviceError, Kernel, Operation, Variant
from opspec.ops import selective_scan
from opspec.runtime.gpu import device
from opspec.testing import Case, failures, fuzz, replay
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.search import Options, search
from opspec.testing.targets import find
from opspec.testing.trial import Outcome
from tests.testing.samples.ordinary import deposit, gelu, layer_norm, matmul, planted, prefix_sum, softmax

SIMULATOR = FuzzTarget("sim", "sm_90a")
BUGS = {
    "a bound off by one": (gelu, "i < M * N", "i <= M * N", "out of bounds"),
    "a last element left out": (gelu, "i < M * N", "i + 1 < M * N", "unwritten"),
    "a constant wrong in its fourth digit": (gelu, "0.044715f", "0.044815f", "expected"),
    "a wrong epsilon": (layer_norm, "1e-5f", "1e-6f", "expected"),
    "a sum that starts undefined": (prefix_sum, "float sum = 0.0f;", "float sum;", "expected"),
    "a missing barrier": (layer_norm, "__syncthreads();  // the", "// the", "race"),
    "a sum kept in f16": (matmul, "sum += float(a", "sum = float(f16(sum)) + float(a", "expected"),
    "a maximum that starts at 0": (softmax, "top = -INFINITY", "top = 0.0f", "expected"),
    "a wrong update in place": (deposit, "+= amount", "-= amount", r"totals\[\d+\] is"),
    "a negative index let through": (deposit, "slots[i] >= 0 && ", "", "out of bounds"),
    "a template that does not compile": (gelu, "tanhf", "tanhg", r"gelu.cu.j2:5"),
}


def first_failure(op, **options):
    return search(op, Options(SIMULATOR, **options)).failure


@pytest.mark.parametrize("op", [matmul, prefix_sum, layer_norm, gelu, softmax, deposit], ids=lambda op: op.__name__)
def test_a_correct_f32_kernel_raises_no_alarm(op):
    report = fuzz(op, examples=32, backend="sim")
    assert report.variants["portable"] >= 24


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, tmp_path):
    op, old, new, words = BUGS[bug]
    assert re.search(words, first_failure(planted(op, tmp_path, old, new), shrink=False).message)


def test_an_overrun_that_unrolling_erases_is_found_with_rolled_loops_and_replays(tmp_path):
    fill = "float v[2];\n#pragma unroll\nfor (int j = 0; j <= 2; ++j) v[j] = i < M * N ? float(x[i]) : 0.0f;\n"
    op = planted(gelu, tmp_path, "  if (i < M * N)", f"{fill}if (i < M * N && v[0] == v[1])")
    failure = first_failure(op)
    assert re.search(r"gelu.cu.j2:\d+: out of bounds: 4-byte write at byte 8 of a local array", failure.message)
    replay(op, dataclasses.replace(failure.case, rolled=False), backend="sim")
    with pytest.raises(AssertionError, match="loops left rolled"):
        replay(op, failure.case, backend="sim")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("i < M * N", "i + 1 < M * N", "is nan"), ("    y[i] =", "    y[i + 1] = y[i] =", "wrote outside y")],
)
def test_poison_and_guards_show_a_bug_on_the_gpu(old, new, words, tmp_path):
    with pytest.raises(AssertionError, match=words):
        fuzz(planted(gelu, tmp_path, old, new), backend="gpu")


@pytest.mark.gpu
def test_an_empty_strided_array_goes_through_the_generated_launcher():
    choices = {"fp8_input": True, "T": "f16", "STATE_DIM": 3}
    case = Case(None, choices, {"BATCH": 0, "LENGTH": 1, "CHANNELS": 1})
    assert replay(selective_scan, case, backend="gpu") is None


@pytest.fixture(scope="module")
def wrong_from_100(tmp_path_factory):
    op = planted(gelu, tmp_path_factory.mktemp("gelu"), "float(x[i])", "float(x[N >= 100 ? 0 : i])")
    return op, first_failure(op)


def test_a_failure_is_shrunk_and_names_the_specialisation_and_the_worst_element(wrong_from_100):
    _, failure = wrong_from_100
    assert failure.case.sizes["M"] == 1 and 100 <= failure.case.sizes["N"] <= 129 and not failure.case.layouts
    assert re.search(r"^y\[0, \d+\] is.*\n\ngelu\[variant=portable, T=f\d+\] on the simulator", str(failure))


def test_a_failure_is_tried_first_next_time_and_forgotten_once_fixed(wrong_from_100):
    op, failure = wrong_from_100
    report = search(op, Options(SIMULATOR, seed=99))
    assert (report.cases, report.failure.case) == (1, failure.case)
    template = op._declaration.folder / "gelu.cu.j2"
    broken = template.read_text()
    template.write_text(broken.replace("N >= 100 ? 0 : i", "i"))
    fuzz(Operation(op._declaration), examples=4, backend="sim")
    template.write_text(broken)
    assert search(Operation(op._declaration), Options(SIMULATOR, shrink=False)).cases > 1


def test_a_remembered_case_that_no_longer_fits_the_declaration_is_dropped():
    failures.remember(gelu._declaration, SIMULATOR, Case("gone", {"U": "f32"}, {"Q": 3}))
    fuzz(gelu, examples=4, backend="sim")
    assert failures.recall(gelu._declaration, SIMULATOR) is None


def test_the_printed_lines_reproduce_the_failure_in_a_fresh_process(tmp_path):
    planted(gelu, tmp_path, "0.5f", "0.6f")
    failure = first_failure(find([f"{tmp_path}/ordinary.py:gelu"])[0], shrink=False)
    rerun = subprocess.run([sys.executable, "-c", failure.reproduction], capture_output=True, text=True)
    assert failure.message in rerun.stderr


def test_replay_passes_a_case_that_is_right():
    case = Case("portable", {"T": "f16"}, {"M": 3, "N": 5}, layouts={"x": "transposed"})
    assert case.arguments(gelu)["x"].strides == (2, 6)
    assert replay(gelu, case, backend="sim") is None


def test_a_seed_fixes_the_cases(monkeypatch):
    def cases_of(seed):
        seen = []
        monkeypatch.setattr(
            "opspec.testing.search.run_case", lambda op, case, fuzz_target: seen.append(case) or Outcome()
        )
        fuzz(matmul, examples=20, seed=seed, backend="sim")
        return seen

    assert cases_of(1) == cases_of(1) != cases_of(2)


def test_a_time_limit_ends_a_run_that_has_no_count():
    assert fuzz(gelu, seconds=0.01, backend="sim").cases >= 1


def test_coverage_lists_the_lines_and_the_variants_that_no_case_reached(tmp_path):
    never = "  if (N == 12345678)\n    __trap();\n{% if T == 'bf16' %}\n  return;\n{% endif %}\n{% endcall %}"
    declaration = planted(gelu, tmp_path, "{% endcall %}", never)._declaration
    old = Variant("old", declaration.variants[0].kernels, when=ARCH < 80)
    op = Operation(dataclasses.replace(declaration, variants=(old, *declaration.variants)))
    report = fuzz(op, examples=8, backend="sim", arch="sm_90a", coverage=True)
    assert report.unreached == {"gelu.cu.j2": [8, 10]}
    assert report.unreached_variants == ["old"]


@pytest.mark.parametrize(
    ("text", "call"),
    [("float{x[i]}", "const float v = {{ m() }};"), ("const float v = x[i];", "{{ m() }};")],
    ids=["expression", "statement"],
)
def test_coverage_counts_a_line_that_calls_a_macro_as_reached(tmp_path, text, call):
    op = planted(gelu, tmp_path, "const float v = float(x[i]);", f"{{% macro m() %}}{text}{{% endmacro %}}\n{call}")
    assert not fuzz(op, examples=8, backend="sim", coverage=True).unreached


def test_a_reference_that_raises_is_a_finding_with_its_line():
    def positive_only(x):
        assert (x > 0).all()

    op = Operation(dataclasses.replace(gelu._declaration, reference=positive_only))
    with pytest.raises(AssertionError, match=r"test_fuzzer.py:\d+: the reference raised AssertionError"):
        replay(op, Case(None, {"T": "f32"}, {"M": 4, "N": 4}), backend="sim")


def test_a_grid_that_is_rounded_down_to_nothing_is_named_as_the_cause():
    kernel = Kernel("gelu.cu.j2", grid=gelu._declaration.dims["N"] // 128, block=128)
    op = Operation(dataclasses.replace(gelu._declaration, variants=(Variant("portable", [kernel]),)))
    with pytest.raises(AssertionError, match="the grid is empty"):
        replay(op, Case(None, {"T": "f32"}, {"M": 1, "N": 4}), backend="sim")


def test_an_empty_case_that_numpy_refuses_is_counted_and_is_no_failure():
    report = fuzz(softmax, examples=32, backend="sim")
    assert 0 < report.uncompared < 10


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"examples": 0}, "at least 1"),
        ({"seconds": 0}, "positive"),
        ({"backend": "tpu"}, "expected one of"),
        ({"arch": "volta"}, "not an architecture"),
    ],
)
def test_a_wrong_option_is_refused(options, words):
    with pytest.raises(ArgumentError, match=words):
        fuzz(gelu, **options)


def test_asking_for_a_gpu_that_is_absent_never_falls_back(monkeypatch):
    monkeypatch.setattr(device, "absence", lambda: "there is none")
    with pytest.raises(DeviceError, match="needs a GPU, but there is none"):
        fuzz(gelu, backend="both")
