import shutil
import subprocess

import pytest

from opspec.runtime.gpu import device as gpu
from tests.commands import ROOT, build

pytestmark = pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("cc")), reason="needs CMake and a compiler")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder, arch = tmp_path_factory.mktemp("c api"), "sm_90a" if gpu.absence() else gpu.get(0).arch
    narrowed = ("--set", "T=f32", "--set", "fp8_input=true", "--set", "STATE_DIM=16")
    kernels = build(
        "selective_scan", "selective_step", "--arch", arch, "--emit", "c", *narrowed, out=folder / "kernels"
    )
    options = (f"-DKERNELS={kernels}", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror")
    subprocess.run(["cmake", "-S", ROOT / "examples/c_api", "-B", folder / "build", *options], check=True)
    subprocess.run(["cmake", "--build", folder / "build"], check=True)
    return subprocess.run(folder / "build/demo", capture_output=True, text=True)


def test_the_example_builds_without_warnings_and_says_when_there_is_no_gpu(demo):
    assert demo.stdout.startswith("mamba2 ")
    assert (demo.returncode, demo.stderr[:6]) == ((1, "error ") if gpu.absence() else (0, ""))


@pytest.mark.gpu
def test_the_scan_and_the_step_agree_with_the_cpu(demo):
    print(demo.stdout)
    assert float(demo.stdout.split()[-1]) < 1e-4
