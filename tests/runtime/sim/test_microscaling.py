"""No Blackwell GPU has recorded these conversions, so `ml_dtypes` gives the expected values."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

from tests.runtime.sim.kernels import run

E2M1, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
CODES = np.arange(256, dtype=np.uint8)


def converted(text, x, operands):
    """Run PTX that leaves its result in %0. Each thread has two elements of `x`, the later one in %1."""
    inputs = f'"{operands}"(x[2 * i + 1]), "{operands}"(x[2 * i])'
    body = f'asm("{{ .reg .b8 b; .reg .b16 h; {text} }}" : "=r"(out[i]) : {inputs});'
    return run(body, arch="sm_100a", grid=len(x) // 64, x=x, out=np.zeros(len(x) // 2, np.uint32))


def test_f32_rounds_to_the_nearest_e2m1_and_saturates():
    grid = np.arange(-32, 32, dtype=np.float32) / 4
    x = np.concatenate([grid, np.nextafter(grid, 99), np.nextafter(grid, -99), grid * 1e30])
    x[[-1, -2, -3, -4]] = np.inf, -np.inf, -0.0, np.nan
    pairs = converted("cvt.rn.satfinite.e2m1x2.f32 b, %1, %2; cvt.u32.u8 %0, b;", x, "f")
    same(np.stack([pairs & 15, pairs >> 4], axis=1).ravel(), np.where(np.isnan(x), 6, x).astype(E2M1).view(np.uint8))


def test_every_pair_of_e2m1_becomes_f16():
    halves = converted("cvt.u8.u32 b, %1; cvt.rn.f16x2.e2m1x2 %0, b;", CODES.astype(np.uint32).repeat(2), "r")
    expected = np.stack([CODES & 15, CODES >> 4], axis=1).ravel().view(E2M1).astype(np.float16)
    same(halves.view(np.uint16), expected.view(np.uint16))


@pytest.mark.parametrize("mode", ["rz", "rp"])
def test_f32_rounds_down_or_up_to_a_power_of_two(mode):
    powers = CODES[:-1].view(E8M0).astype(np.float32)
    x = np.concatenate(
        [powers, np.nextafter(powers, 0), -np.nextafter(powers, np.inf), np.float32([0, np.inf, np.nan])]
    )
    codes = converted(f"cvt.{mode}.satfinite.ue8m0x2.f32 h, %1, %2; cvt.u32.u16 %0, h;", x, "f")
    expected = powers.searchsorted(np.abs(x)) if mode == "rp" else powers.searchsorted(np.abs(x), "right") - 1
    same(codes.astype(np.uint16).view(np.uint8), np.where(np.isnan(x), 255, expected.clip(0, 254)))


def test_every_e8m0_becomes_bf16():
    pairs = CODES.view(np.uint16).astype(np.uint32).repeat(2)
    halves = converted("cvt.u16.u32 h, %1; cvt.rn.bf16x2.ue8m0x2 %0, h;", pairs, "r")
    same(halves.view(ml_dtypes.bfloat16).astype(np.float32), CODES.view(E8M0).astype(np.float32))
