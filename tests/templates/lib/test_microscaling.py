"""The prelude's e2m1x2 and e8m0, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from opspec import ArgumentError, Dim, Exact, Kernel, Scalar, SpecError, Tensor, ceil_div, e2m1x2, e8m0, f32, op
from opspec.codegen.cuda import nvrtc
from opspec.testing import fuzz

N = Dim("N")
QUANTISE = """{% call kernel() %}
  const int64_t i = blockIdx.x * 64ll + threadIdx.x;
  if (i < N) q[i] = e2m1x2(x[2 * i], x[2 * i + 1]), scale[i] = x[2 * i];
{% endcall %}"""
DEQUANTISE = """{% call kernel() %}
  const int64_t i = blockIdx.x * 64ll + threadIdx.x;
  if (i < N) { const float2 pair = q[i]; x[2 * i] = pair.x, x[2 * i + 1] = pair.y, factor[i] = scale[i]; }
{% endcall %}"""


def declare_quantise(source):
    @op(
        inputs={"x": Tensor(f32, N, 2)},
        outputs={"q": Tensor(e2m1x2, N), "scale": Tensor(e8m0, N)},
        kernels=[Kernel(source=source, grid=ceil_div(N, 64), block=64)],
    )
    def quantise(x):
        return e2m1x2.pack(x)[:, 0], x[:, 0]

    return quantise


quantise = declare_quantise(QUANTISE)


@op(
    inputs={"q": Tensor(e2m1x2, N), "scale": Tensor(e8m0, N)},
    outputs={"x": Tensor(f32, N, 2), "factor": Tensor(f32, N)},
    kernels=[Kernel(source=DEQUANTISE, grid=ceil_div(N, 64), block=64)],
    compare=Exact(),
)
def dequantise(q, scale):
    return e2m1x2.unpack(q[:, None]), scale


@pytest.fixture(params=["sm_80", "sm_100a", "sm_120f", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    if request.param != "gpu" and (lacking := nvrtc.lacks(request.param)):
        pytest.skip(lacking)
    monkeypatch.setenv("OPSPEC_BACKEND", "gpu" if request.param == "gpu" else "sim")
    monkeypatch.setenv("OPSPEC_SIM_ARCH", request.param.replace("gpu", ""))


def around(values):
    values = np.float32(values)
    return np.concatenate([np.nextafter(values, np.float32(0)), values, np.nextafter(values, np.float32(np.inf))])


def test_every_code_is_read(target):
    codes = np.arange(256, dtype="u1")
    x, factor = dequantise(codes.view(e2m1x2.numpy), codes.view(ml_dtypes.float8_e8m0fnu))
    assert x.tobytes() == np.stack([codes & 15, codes >> 4], 1).view(ml_dtypes.float4_e2m1fn).astype("f4").tobytes()
    np.testing.assert_array_equal(factor, [*(2.0 ** np.arange(-127, 128)), np.nan])


def test_numbers_around_every_tie_are_rounded(target):
    small = around(np.arange(33) / 4)
    x = np.stack([small, -small[::-1]], 1)
    codes = x.astype(ml_dtypes.float4_e2m1fn).view("u1")
    assert quantise(x)[0].tobytes() == (codes[:, 0] | codes[:, 1] << 4).tobytes()
    wide = around(np.outer(2.0 ** np.arange(-126, 127), [1.25, 1.5, 1.875]).ravel())
    assert quantise(np.stack([wide, wide], 1))[1].tobytes() == wide.astype(ml_dtypes.float8_e8m0fnu).tobytes()
    least = np.float32([1, 1.25, 1.499, 1.5, 1.999, 2]) * np.float32(2**-127)  # releases of ml_dtypes differ here
    assert quantise(np.stack([least, least], 1))[1].view("u1").tolist() == [0, 0, 0, 1, 1, 1]


def test_what_has_no_code_saturates(target):
    x = np.float32([[np.nan, -np.nan], [np.inf, -np.inf], [0, -0.0], [-1, 3e38]])
    for q, scale in (quantise(x), quantise.reference(x)):
        assert (q.view("u1").tolist(), scale.view("u1").tolist()) == ([0x77, 0xF7, 0x80, 0x7A], [255, 254, 0, 0])


def test_the_fuzzer_draws_both_formats_and_sees_a_code_that_is_off():
    for correct in (quantise, dequantise):
        fuzz(correct, examples=6, backend="sim")
    for old, new in (("scale[i] = x", "scale[i] = 2 * x"), ("x[2 * i + 1]", "0.5f * x[2 * i + 1]")):
        with pytest.raises(AssertionError):
            fuzz(declare_quantise(QUANTISE.replace(old, new)), examples=6, backend="sim")


def test_torchs_dtypes_go_in_and_come_back():
    torch = pytest.importorskip("torch")
    q, scale = quantise(torch.tensor([[4.0, -0.5]]))
    assert (q.dtype, scale.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    assert [array.tolist() for array in dequantise(q, scale)] == [[[4, -0.5]], [4]]


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(ArgumentError, match="even length"):
        e2m1x2.pack(np.zeros(3))
    with pytest.raises(SpecError, match="only an array can be of e8m0"):
        op(inputs={"x": Scalar(e8m0)}, outputs={"y": Tensor(f32)}, kernels=[Kernel(source="", grid=1, block=1)])(_one)


def _one(x): ...
