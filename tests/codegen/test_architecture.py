import json

import pytest

from opspec import ARCH, CompileError, Kernel, Tensor, f32, op
from opspec.codegen.architecture import canonical, serves
from opspec.codegen.cuda import nvrtc
from tests.commands import command


@pytest.mark.parametrize(
    "written, name",
    [("8.6", "sm_86"), (" SM_90 ", "sm_90a"), ("100", "sm_100a"), ("10.0f", "sm_100f"), ("compute_120", "sm_120a")],
)
def test_an_architecture_is_read_as_people_write_it(written, name):
    assert canonical(written) == name


@pytest.mark.parametrize("written", ["sm_70", "sm_89a", "sm_90f", "9", "H100", 90])
def test_what_no_gpu_would_ask_for_is_refused(written):
    with pytest.raises(CompileError):
        canonical(written)


def test_a_family_build_serves_its_own_gpu_and_later_ones_of_the_family():
    gpus = ("sm_90a", "sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a")
    served = {
        built: [gpu for gpu in gpus if serves(built, gpu)] for built in ("sm_100", "sm_100f", "sm_103f", "sm_120f")
    }
    assert list(served.values()) == [["sm_100a"], ["sm_100a", "sm_103a"], ["sm_103a"], ["sm_120a", "sm_121a"]]


TENSOR_MEMORY = """__global__ void copy(float* out, const float* x) {
  __shared__ unsigned column;
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.b32 [%0], 32;" :: "l"(&column));
  __syncwarp();
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" :: "r"(column));
  out[threadIdx.x] = x[threadIdx.x];
}"""


@op(
    inputs={"x": Tensor(f32, 32)},
    outputs={"out": Tensor(f32, 32)},
    kernels=[Kernel(source=TENSOR_MEMORY, entry="copy", args=("out", "x"), grid=1, block=32)],
    requires=[ARCH // 10 == 10],
)
def copy(x):
    return x


@pytest.mark.parametrize("arch", ["sm_100", "sm_103a", "sm_100f"])
def test_blackwells_own_instructions_compile_and_are_not_passed_unchecked(arch):
    if lacking := nvrtc.lacks(arch):
        pytest.skip(lacking)
    _, printed = command("check", f"{__file__}:copy", "--arch", arch, "--backend", "sim", "--json")
    assert json.loads(printed)[0]["verdict"] == "incomplete" and "tcgen05" in printed
