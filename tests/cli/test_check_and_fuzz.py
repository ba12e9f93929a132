import json

import pytest

from opspec.cli.app import main
from opspec.runtime import registry
from tests.testing.samples.ordinary import gelu, planted


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path))

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([*arguments, "--backend", "sim"])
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


def test_check_needs_the_same_kernels_every_time(command, monkeypatch):
    assert command("check", "dispatch_probability")[0] == 0
    monkeypatch.setenv("OPSPEC_JIT", "0")
    compiles = registry.current().compiles
    status, printed = command("check", "dispatch_probability", "--json")
    assert (status, json.loads(printed)[0]["cases"], registry.current().compiles) == (0, 4, compiles)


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
