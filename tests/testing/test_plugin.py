import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.testing.samples.ordinary import gelu, planted


@pytest.fixture
def run_pytest(tmp_path):
    planted(gelu, tmp_path, "tanhf", "tanhg")
    (tmp_path / "pytest.ini").write_text("[pytest]\nopspec_targets = ordinary.py:gelu ordinary.py:deposit\n")
    (tmp_path / "test_other.py").write_text("def test_other(): pass\n")
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(Path(__file__).parents[2])}

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "opspec.testing.plugin", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_each_op_is_a_test_under_xdist(run_pytest):
    pytest.importorskip("xdist")
    result = run_pytest("-p", "xdist.plugin", "-n", "2", "--opspec-examples", "4")
    assert "FAILED opspec::gelu" in result.stdout and "gelu.cu.j2:5" in result.stdout
    assert "1 failed, 2 passed" in result.stdout


def test_naming_a_test_file_leaves_out_the_configured_ops_but_not_those_asked_for(run_pytest):
    listed = run_pytest("test_other.py", "--opspec", "ordinary.py", "-k", "not norm", "--collect-only").stdout
    assert "opspec::softmax" in listed and "layer_norm" not in listed
    assert "opspec::" not in run_pytest("test_other.py", "--collect-only").stdout


def test_a_wrong_target_is_a_usage_error(run_pytest):
    result = run_pytest("--opspec", "absent.py")
    assert result.returncode == 4 and "There is no file absent.py" in result.stderr
