"""A read of unwritten shared memory is a fault when its value matters, and not when the compiler made it up."""

import numpy as np
import pytest

from opspec.errors import KernelFault
from tests.runtime.sim.kernels import floats, run

X = np.arange(32, dtype=np.float32)


def outcome(body, arch="sm_90a"):
    return run(body, arch=arch, x=X, out=floats(32), n=np.int32(2))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120"])
@pytest.mark.parametrize(
    "members", ["{ float v; char k; }", "{ double v; int k; }", "alignas(16) _ { float v, k, w; }"]
)
def test_a_structure_may_be_copied_with_its_padding(arch, members):
    body = f"""
    typedef struct {members} Item;
    __shared__ Item s[32];
    s[t].v = x[t], s[t].k = t;
    for (int half = 16; half; half /= 2) {{
      __syncthreads();
      if (t < half) {{ Item a = s[t], b = s[t + half]; s[t] = a.v > b.v ? a : b; }}
    }}
    __syncthreads();
    out[t] = s[0].v + s[0].k;"""
    assert outcome(body, arch).tolist() == [62] * 32


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120"])
def test_a_load_that_the_compiler_hoists_out_of_its_guard_is_no_fault(arch):
    body = """
    __shared__ float s[4];
    if (t < n) s[t] = x[t + 1];
    __syncthreads();
    float sum = 0;
    for (int j = 0; j < 4; ++j) if (j < n) sum += s[j];
    out[t] = n > 3 && s[3] > 0 ? -1 : sum;"""
    assert outcome(body, arch).tolist() == [3] * 32


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120"])
@pytest.mark.parametrize(("first", "expected"), [("x[t]", X % 8), ("0", 0 * X), ("7", 0 * X + 7)])
def test_a_bit_field_may_be_the_first_thing_written_to_its_word(arch, first, expected):
    body = f"""
    __shared__ struct {{ unsigned low : 2, field : 3, high : 9; }} s[32];
    s[31 - t].field = unsigned({first});
    __syncthreads();
    out[31 - t] = s[t].field;"""
    assert outcome(body, arch).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "use",
    [
        "out[t] = v;",
        "out[t] = 0 * v + 1;",
        "out[t] = fminf(v, x[t]);",
        "out[t] = v == 12345 ? x[t] : 7;",
        "out[t] = 1; if (v > 0) atomicAdd(out + t, 1);",
        "out[t] = x[__float_as_int(v) & 1];",
        "out[t] = __float_as_int(v) & 6;",
        "*(int*)(out + t) = __float_as_int(v) & 6 | t << 3;",
        "__syncthreads(); ((int*)s)[t] = __float_as_int(v) | t; __syncthreads(); out[t] = s[31 - t];",
        "out[t] = __shfl_sync(~0u, v, 31);",
        "__syncthreads(); s[t] = v + 1; __syncthreads(); out[t] = s[31 - t];",
    ],
)
@pytest.mark.parametrize("index", ["3", "t"])
def test_an_unwritten_value_that_matters_is_reported_at_its_read(index, use):
    body = f"__shared__ float s[32]; if (t < n) s[t] = 1; __syncthreads();\nfloat v = s[{index}];\n{use}"
    with pytest.raises(KernelFault, match=r"k.cu:2: read of byte \d+ of .*`s`, which was never written and is used at"):
        outcome(body)


def test_a_copy_of_something_unwritten_is_still_unwritten():
    body = """__shared__ float s[32], copy[32]; copy[t] = 1; if (t < n) s[t] = 1; __syncthreads();
    copy[t] = s[31 - t]; __syncthreads();
    out[t] = copy[t ^ 1];"""
    with pytest.raises(
        KernelFault, match=r"k.cu:3: read of byte 4 of the shared array `copy`, which was never written"
    ):
        outcome(body)
