"""Files with awkward names, and processes with unusual settings."""

import numpy as np
import pytest

from opspec import ArgumentError
from tests.commands import ROOT, command, copy_of_axpy, python


@pytest.mark.parametrize("name", ["my-op.py", "2.ops.py"])
def test_the_reproduction_runs_for_a_file_that_cannot_be_imported_by_name(tmp_path, name):
    file, _ = copy_of_axpy(tmp_path / "ops")
    template = file.with_name("axpy.cu.j2")
    template.write_text(template.read_text().replace("+ float(y[i])", "- float(y[i])"))
    status, printed = command(
        "fuzz", file.rename(file.with_name(name)), "--seed", 0, "--backend", "sim", "--set", "T=f32"
    )
    reproduction = printed[printed.index("from opspec.testing") :].split("\n\n")[0]
    program = python(f"try: exec({reproduction!r})\nexcept AssertionError: print('reproduced')")
    assert (status, program.communicate()[0]) == (1, "reproduced\n")


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_numpys_error_state_changes_no_result(tmp_path, dtype):
    _, axpy = copy_of_axpy(tmp_path / "ops")
    x, zeros = np.ones(2, dtype), np.zeros(2, dtype)
    expected = np.full(2, 1e-40).astype(dtype)
    with np.errstate(all="raise"):
        results = axpy(x, zeros, a=1e-40), axpy.reference(x, zeros, a=1e-40)
        with pytest.raises(ArgumentError, match="overflows"):
            axpy(x, zeros, a=1e40)
    assert all(result.tobytes() == expected.tobytes() for result in results)


def test_the_readme_says_that_even_the_simulator_needs_linux():
    assert "Linux only, for the simulator too" in (ROOT / "README.md").read_text()
