"""`opspec list`, `show`, `cache` and `doctor`."""

import io
import json
import sys

import pytest

from opspec import ops
from opspec.cli.app import main
from tests.commands import copy_of_axpy

AXPY = "examples/axpy/axpy.py"


@pytest.fixture
def opspec(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPEC_CACHE_DIR", str(tmp_path / "cache"))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exited:
            main(list(arguments))
        printed = capsys.readouterr()
        assert exited.value.code == status, printed
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


def test_list_has_every_public_op(opspec):
    assert set(ops.__all__) <= {row["name"] for row in opspec("list", "--json")}
    assert "Return a * x + y." in opspec("list", f"{AXPY}:axpy")


def test_list_gives_the_public_ops_a_row_each_and_only_names_the_others(opspec):
    table, internal = opspec("list").split("\nInternal ops")
    assert [line.split()[0] for line in table.splitlines()[1:] if line[0] != " "] == sorted(ops.__all__)
    assert "ssd_scan_backward" in internal and "Variants: portable" in opspec("list", AXPY)


def test_show_gives_each_value_that_is_set(opspec):
    reports = opspec("show", AXPY, "--arch", "sm_80", "--set", "T=f16,f32", "--json")
    assert [report["specialisation"].split(", ")[1] for report in reports] == ["T=f16", "T=f32"]


@pytest.mark.parametrize(
    "line, words, lines",
    [
        ("N = Dim('N')", "NameError: name 'Dim' is not defined", 5),
        ("def axpy()", "SyntaxError", 4),
        ("opspec.Dim('N') / 2", "mistaken.py:2: Sizes are integers", 1),
    ],
)
def test_a_mistake_in_the_users_file_is_shown_without_our_frames(opspec, tmp_path, line, words, lines):
    (tmp_path / "mistaken.py").write_text(f"import opspec\n{line}\n")
    text = opspec("list", str(tmp_path / "mistaken.py"), status=1)
    assert words in text and text.count("mistaken.py") == 1 and len(text.splitlines()) <= lines


def test_show_gives_the_declaration_the_listings_and_the_resources(opspec):
    text = opspec("show", AXPY, "--arch", "sm_80", "--set", "T=bfloat16", "--set", "BLOCK_DIM=512")
    for part in (
        "axpy(x, y, a=1.0) -> out",
        "using T = bf16;",
        "__launch_bounds__(512)",
        ".target sm_80",
        "0 bytes spilled",
    ):
        assert part in text
    assert opspec("show", AXPY, "--json")[0]["kernels"][0]["registers"] > 0


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["show", "no_such_op"], "is not a library op"),
        (["show", "gone.py"], "There is no file gone.py"),
        (["show", f"{AXPY}:other"], "It has: axpy"),
        (["check", "examples/axpy/axpy.cu.j2"], "a target is the Python file that declares its op"),
        (["fuzz", AXPY, "--set", "N=4"], "only tune and bench can set it"),
        (["show", "json"], "declares no op"),
        (["show", AXPY, "--set", "T=f64"], "It can be: f32, f16, bf16"),
        (["show", AXPY, "--set", "Q=1"], "nothing named Q"),
        (["show", AXPY, "--arch", "hopper"], "is not an architecture"),
        (["show", AXPY, "--arch", "sm_80a"], "is built for as sm_80"),
        (["build", AXPY, "--arch", "90", "--out", "~nobody-here/x"], "no home folder for ~nobody-here"),
        (["build", "--from", "~nobody-here/x", "--out", "x"], "no home folder for ~nobody-here"),
        (["tune", AXPY, "--out", "~nobody-here/x"], "no home folder for ~nobody-here"),
    ],
)
def test_a_wrong_call_exits_with_2(opspec, arguments, words):
    assert words in opspec(*arguments, status=2)


@pytest.mark.parametrize("arch", ["SM_90", "90", "9.0", "sm90a"])
def test_every_command_reads_an_architecture_as_people_write_it(opspec, tmp_path, monkeypatch, arch):
    narrowed = (AXPY, "--arch", arch, "--set", "T=f32", "--json")
    assert opspec("show", *narrowed)[0]["specialisation"].endswith("on sm_90a")
    assert opspec("build", *narrowed, "--out", str(tmp_path / "bundle"))["architectures"] == ["sm_90a"]
    if arch == "9.0":
        assert opspec("check", *narrowed, "--backend", "sim")[0]["arch"] == "sm_90a"
        assert opspec("fuzz", *narrowed, "--backend", "sim", "--examples", "1")[0]["arch"] == "sm_90a"


def test_show_prints_a_comment_that_the_terminal_cannot_encode(tmp_path, monkeypatch):
    file, _ = copy_of_axpy(tmp_path / "ops")
    template = file.with_name("axpy.cu.j2")
    template.write_text(f"// größer\n{template.read_text()}", "utf-8")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["show", str(file), "--cuda"])
    assert rb"// gr\xf6\xdfer" in terminal.buffer.getvalue()


def test_the_cache_is_shown_listed_and_cleared(opspec):
    assert "empty" in opspec("cache", "list")
    opspec("show", AXPY)
    assert opspec("cache", "--json")["kernels"] == 1 and "axpy[variant=portable, T=f32" in opspec("cache", "list")
    assert opspec("cache", "clear", "--json")["removed"] == 1 and "0 kernels" in opspec("cache", "show")


def test_doctor_runs_a_kernel(opspec):
    found = {finding["subject"]: finding for finding in opspec("doctor", "--json")}
    assert {"driver", "NVRTC", "cache", "torch", "jax", "cupy"} < found.keys() and found["kernel"]["status"] == "ok"


@pytest.mark.filterwarnings("ignore:opspec cannot write")
def test_doctor_gives_a_fix_for_each_problem(opspec, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file, where a folder is needed")
    monkeypatch.setenv("OPSPEC_BACKEND", "tpu")
    (tmp_path / "tuning.json").write_text("\n{")
    monkeypatch.setenv("OPSPEC_TUNING", str(tmp_path / "tuning.json"))
    text = opspec("doctor", status=1)
    assert "tuning.json:2: not JSON" in text
    assert "Set OPSPEC_CACHE_DIR" in text and "expected one of: auto, gpu, sim" in text
