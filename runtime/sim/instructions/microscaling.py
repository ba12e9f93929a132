"""Blackwell's conversions for pairs of e2m1, the 4-bit float, and of ue8m0, the power of two that scales a block."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.cohort import Step
from opspec.runtime.sim.engine.decoder import Decoder, interleave
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.ptx.formats import decode, encode

TYPES = ("e2m1x2", "ue8m0x2")
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_MIDPOINTS = (_E2M1[1:] + _E2M1[:-1]) / 2
_E8M0_NAN = 255


def _to_e2m1(x: np.ndarray) -> np.ndarray:
    """Round to nearest even, and saturate. NaN gives the largest positive number."""
    below, above = (_MIDPOINTS.searchsorted(np.abs(x), side) for side in ("left", "right"))
    codes = (np.where(below % 2, above, below) | (np.signbit(x) & ~np.isnan(x)) << 3).astype(np.uint8)
    return codes[::2] | codes[1::2] << 4


def _from_e2m1(pairs: np.ndarray) -> np.ndarray:
    return np.concatenate((_E2M1, -_E2M1)).take(interleave((pairs & 15, pairs >> 4)).ravel())


def _to_e8m0(x: np.ndarray, upward: bool, saturating: bool) -> np.ndarray:
    """The sign is dropped. Code 0 stands for 2**-127, which in f32 is subnormal; there is no zero."""
    bits = np.abs(x).view(np.uint32)
    codes = bits >> 23
    if upward:
        codes = codes + (bits & 0x7FFFFF > np.where(codes, 0, 1 << 22))
    return np.where(np.isnan(x), _E8M0_NAN, np.minimum(codes, _E8M0_NAN - saturating)).astype(np.uint8).view(np.uint16)


def _from_e8m0(pairs: np.ndarray) -> np.ndarray:
    codes = pairs.view(np.uint8).astype(np.int32)
    return np.where(codes == _E8M0_NAN, np.nan, np.ldexp(1.0, codes - 127)).astype(np.float32)


def conversion(op: Decoder, to: str, source: str) -> Step:
    mode, saturating, relu = op.need("rn", "rz", "rp"), bool(op.take("satfinite")), op.take("relu")

    def finish(x: np.ndarray) -> np.ndarray:
        x = np.where(x <= 0, np.float32(0), x) if relu else x
        if to in TYPES:
            return _to_e2m1(x) if to == "e2m1x2" else _to_e8m0(x, mode == "rp", saturating)
        return encode(x, to.removesuffix("x2")).view(np.uint32)

    if source == "f32":
        return op.compute(lambda high, low: finish(interleave((low, high)).ravel()), to, source, source)
    if source in TYPES:
        return op.compute(lambda pairs: finish((_from_e2m1 if source == "e2m1x2" else _from_e8m0)(pairs)), to, source)
    if source not in ("f16x2", "bf16x2"):
        raise Unsupported
    return op.compute(lambda pairs: finish(decode(pairs.view(np.uint16), source.removesuffix("x2"))), to, source)
