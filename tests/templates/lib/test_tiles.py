"""The tile layer and the roles, as a user's op would use them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec import ARCH, Dim, DType, Kernel, Tensor, Variant, bf16, f16, f32, op

ROWS, D, T = Dim("ROWS", max=64), Dim("D", max=64), DType("T", bf16, f16, f32)


def kernels(wgmma):
    return [Kernel("tiles.cu.j2", grid=1, block=128 << wgmma, shared=8192 * T.size, define={"WGMMA": wgmma})]


@op(
    inputs={
        "q": Tensor(T, ROWS, D),
        "k": Tensor(T, ROWS, D),
        "row_scale": Tensor(f32, 64),
        "column_scale": Tensor(f32, 64),
    },
    outputs={"y": Tensor(f32, ROWS, D), "row_sums": Tensor(f32, 64), "column_sums": Tensor(f32, 4, 64)},
    variants=[Variant("wgmma", kernels(True), when=(ARCH == 90) & (T.size == 2)), Variant("mma", kernels(False))],
)
def attend(q, k, row_scale, column_scale):
    rows, scores = len(q), np.zeros((64, 64))
    scores[:rows, :rows] = np.tril(q.astype("f8") @ k.astype("f8").T)
    scores *= row_scale[:, None] * column_scale
    return scores[:rows, :rows] @ k.astype("f8"), scores.sum(axis=1), scores.reshape(4, 16, 64).sum(axis=1)


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "arch"), [(bfloat16, "sm_90a"), (np.float16, "sm_75"), (np.float32, "sm_80")])
@pytest.mark.parametrize(("rows", "d"), [(64, 64), (37, 24), (50, 13)])
def test_small_integers_come_out_exactly_as_in_numpy(backend, dtype, arch, rows, d, monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", backend)
    monkeypatch.setenv("OPSPEC_SIM_ARCH", arch)
    rng = np.random.default_rng(0)
    q, k = rng.integers(-1, 2, (2, rows, d)).astype(dtype)
    results = attend(q, k, *(scales := rng.integers(1, 3, (2, 64)).astype("f4")))
    for result, expected in zip(results, attend.reference(q, k, *scales), strict=True):
        np.testing.assert_array_equal(result, expected)
