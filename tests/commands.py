"""Run the `opspec` command, and small programs, as a user would."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opspec.cli.app import main
from opspec.testing.targets import find

ROOT = Path(__file__).parents[1]


def command(*arguments):
    """Return the exit status, and all that was printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code, printed.getvalue()


def build(*arguments, out):
    status, printed = command("build", *arguments, "--out", out)
    assert status == 0, printed
    return out


def python(code, **variables):
    """Start a program on the simulator."""
    environment = (
        os.environ | {"OPSPEC_BACKEND": "sim", "PYTHONPATH": str(ROOT)} | {n: str(v) for n, v in variables.items()}
    )
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)


def copy_of_axpy(folder):
    """The example's file in a folder of its own, and its op."""
    file = shutil.copytree(ROOT / "examples/axpy", folder) / "axpy.py"
    return file, find([str(file)])[0]
