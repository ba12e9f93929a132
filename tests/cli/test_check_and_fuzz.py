import json

import pytest

from opspec.cli.app import main
from opspec.runtime.store import registry
from tests.commands import copy_of_axpy
from tests.testing.samples.ordinary import gelu, planted


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path))

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([*arguments, *(() if arguments[0] == "build" else ("--backend", "sim"))])
        return exit.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Its gelu is wrong, and its other ops are right."""
    folder = tmp_path_factory.mktemp("ops")
    planted(gelu, folder, "0.5f", "0.6f")
    return folder / "ordinary.py"


def test_check_prints_one_table_and_exits_with_1_on_a_finding(command, file):
    status, printed = command("check", f"{file}:gelu", f"{file}:deposit")
    rows = {line.split()[0]: line for line in printed.splitlines()[:3]}
    assert status == 1 and "FAIL (mismatch)" in rows["gelu"] and "ok" in rows["deposit"]
    assert "1 of 2 ops match" in printed and "replay(gelu, case" in printed


def test_check_tries_every_value_that_is_set(command):
    status, printed = command("check", "dispatch_probability", "--set=variant=portable,wide", "--json")
    assert status == 0 and json.loads(printed)[0]["variants"].keys() == {"portable", "wide"}


def test_check_does_not_count_an_op_without_a_reference_as_a_mismatch(command, tmp_path):
    original, _ = copy_of_axpy(tmp_path / "ops")
    file = original.with_name("unreferenced.py")
    file.write_text(original.read_text().replace("return a *", "return NotImplemented  #"))
    status, printed = command("check", str(file), "--set", "T=f32")
    assert status == 0 and "No fault was found in axpy" in printed and "ops match" not in printed


def test_check_needs_the_same_kernels_every_time(command, monkeypatch):
    assert command("check", "dispatch_probability")[0] == 0
    monkeypatch.setenv("OPSPEC_JIT", "0")
    compiles = registry.current().compiles
    status, printed = command("check", "dispatch_probability", "--json")
    assert (status, json.loads(printed)[0]["cases"], registry.current().compiles) == (0, 4, compiles)


def test_check_runs_what_a_bundle_holds_and_compiles_nothing(command, monkeypatch, tmp_path):
    narrowed = [f"--set={setting}" for setting in ("MAX_COPIES=20", "ID=i64", "SLOT=i32", "random_vals=no", "LANES=4")]
    assert command("build", "dispatch_probability", "--arch", "sm_80", *narrowed, "--out", f"{tmp_path}/b")[0] == 0
    for name, value in {
        "OPSPEC_BUNDLE": f"{tmp_path}/b",
        "OPSPEC_JIT": "0",
        "OPSPEC_CACHE_DIR": f"{tmp_path}/c",
    }.items():
        monkeypatch.setenv(name, value)
    status, printed = command("check", "--arch", "sm_80", "--json")
    (report,) = json.loads(printed)
    assert status == 0 and {"wide", "wide_unaligned"} <= report["variants"].keys()
    assert command("check") == (
        1,
        f"Error: The bundle {tmp_path}/b has no sm_90a kernels for any library op. It has sm_80: pass --arch.\n",
    )
    assert command("check", "dispatch_probability", "block_dequant", "--arch", "sm_80")[0] == 1


def test_fuzz_reports_each_op_in_order_from_several_processes(command, file):
    status, printed = command("fuzz", f"{file}:deposit", f"{file}:gelu", "--examples", "4", "--jobs", "2", "--json")
    deposit, wrong = json.loads(printed)
    assert status == 1 and deposit["failure"] is None and wrong["failure"]["kind"] == "mismatch"


def test_fuzz_prints_its_seed_and_its_coverage(command, file):
    status, printed = command("fuzz", f"{file}:deposit", "--examples", "8", "--seed", "7", "--coverage")
    assert status == 0 and "--seed 7" in printed and "every line was reached" in printed


def test_set_narrows_the_cases(command, file):
    _, printed = command("fuzz", f"{file}:softmax", "--examples", "16", "--set", "T=f16", "--json")
    assert json.loads(printed)[0]["specialisations"] == 1


@pytest.mark.parametrize("arguments", [("--examples", "0"), ("--time", "0"), ("--arch", "sm_60"), ("--set", "Q=1")])
def test_a_wrong_call_exits_with_2(command, file, arguments):
    assert command("fuzz", f"{file}:deposit", *arguments)[0] == 2
