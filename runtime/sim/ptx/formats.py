"""Floating-point formats and their rounding.

A register that holds a float32 array holds the result of arithmetic, in which any NaN stands for the GPU's only NaN
result, 0x7FFFFFFF. `bits_of` puts that right when the bits come to matter. Loads and moves keep integer arrays, and
with them every payload.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.ptx.syntax import RAW

TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}
F32_TINY = np.float32(2.0**-126)
_ONE, _HALF_WORD, _UNDER_HALF = (np.array(n, np.uint32) for n in (1, 16, 0x7FFF))  # faster than Python's integers


class FloatFormat(NamedTuple):
    precision: int  # significant bits, with the hidden one
    min_exponent: int  # of the smallest normal number
    largest: float


FORMATS = {
    "f32": FloatFormat(24, -126, (2 - 2.0**-23) * 2.0**127),
    "tf32": FloatFormat(11, -126, (2 - 2.0**-10) * 2.0**127),
    "bf16": FloatFormat(8, -126, (2 - 2.0**-7) * 2.0**127),
    "f16": FloatFormat(11, -14, 65504.0),
    "e4m3": FloatFormat(4, -6, 448.0),
    "e5m2": FloatFormat(3, -14, 57344.0),
}


def bits_of(value: np.ndarray) -> np.ndarray:
    """Return a register's value as unsigned integers; a predicate stays as it is."""
    kind = value.dtype.kind
    if kind in "ubV":
        return value
    bits = value.view(RAW[value.itemsize])
    if kind == "f" and value.itemsize == 4 and np.count_nonzero(nan := np.isnan(value)):
        return np.where(nan, np.uint32(0x7FFFFFFF), bits)
    return bits


def flush(x: np.ndarray, tiny: float | np.floating = F32_TINY) -> np.ndarray:
    """Turn subnormal numbers into zeros of the same sign."""
    small = np.abs(x) < tiny
    return np.where(small, x * 0, x) if np.count_nonzero(small) else x


def flush_result(x: np.ndarray, doubled: Callable[[], np.ndarray], tiny: float | np.floating = F32_TINY) -> np.ndarray:
    """Flush a result, and also one that reached the least normal number only by rounding as a subnormal does."""
    if np.count_nonzero(edge := np.abs(x) == tiny):
        x = np.where(edge & (np.abs(doubled()) < 2 * tiny), x * 0, x)
    return flush(x, tiny)


def saturate(x: np.ndarray) -> np.ndarray:
    """Clamp to [+0, 1]; NaN gives 0."""
    return np.where(x > 0, np.minimum(x, 1), 0)


def round_to(x: np.ndarray, name: str, mode: str = "rn") -> np.ndarray:
    """Round float64 values to those of a narrower format, and return them as float32."""
    if name == "f32" and mode == "rn":
        return x.astype(np.float32)
    precision, min_exponent, largest = FORMATS[name]
    quantum = np.maximum(np.frexp(x)[1], min_exponent + 1) - precision
    scaled = np.ldexp(x, -quantum)
    rounded = np.ldexp(TO_INTEGER[mode](scaled), quantum)
    if np.count_nonzero(over := (np.abs(rounded) > largest) & np.isfinite(x)):
        above = largest if mode in ("rz", "rm") else np.inf
        below = largest if mode in ("rz", "rp") else np.inf
        rounded = np.where(over, np.where(x > 0, above, -below), rounded)
    return rounded.astype(np.float32)


@cache
def _values(name: str) -> np.ndarray:
    """Return the value of every code of a 16- or 8-bit format."""
    if name == "f16":
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    if name == "e5m2":
        return _values("f16")[::256].copy()
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10).astype(np.float32)
    positive[127] = np.nan
    return np.concatenate((positive, -positive))


def decode(codes: np.ndarray, name: str) -> np.ndarray:
    """Return the float32 values of f16, bf16, e4m3 or e5m2 codes."""
    if name == "bf16":
        return (codes.astype(np.uint32) << _HALF_WORD).view(np.float32)
    return _values(name).take(codes)


@cache
def _fp8_codes(name: str) -> np.ndarray:
    """Return the saturated code for each upper half of a float32."""
    x = decode(np.arange(1 << 16, dtype=np.uint16), "bf16").astype(np.float64)
    magnitude = round_to(np.minimum(np.abs(x), FORMATS[name].largest), name)
    codes = np.searchsorted(_values(name)[: 127 if name == "e4m3" else 124], magnitude) | np.signbit(x) << 7
    return np.where(np.isnan(x), 0x7F, codes).astype(np.uint8)


def encode(x: np.ndarray, name: str) -> np.ndarray:
    """Round float32 values to the nearest f16, bf16, e4m3 or e5m2 code. The 8-bit formats saturate."""
    bits = x.view(np.uint32)
    if name in ("e4m3", "e5m2"):  # any bit of the lower half breaks a tie, so fold them all into the upper half
        return _fp8_codes(name).take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16)
    if name == "f16":
        codes = x.astype(np.float16).view(np.uint16)
    else:
        codes = ((bits + (bits >> _HALF_WORD & _ONE) + _UNDER_HALF) >> _HALF_WORD).astype(np.uint16)
    if np.count_nonzero(nan := np.isnan(x)):
        codes[nan] = 0x7FFF
    return codes
