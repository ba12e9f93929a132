"""`cvt`: conversions between number types."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Step
from opspec.runtime.sim.engine.decoder import Decoder, interleave
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.instructions import microscaling
from opspec.runtime.sim.ptx.exact import sum_to_odd
from opspec.runtime.sim.ptx.formats import (
    FORMATS,
    TO_INTEGER,
    bits_of,
    decode,
    encode,
    flush,
    flush_result,
    round_to,
    saturate,
)
from opspec.runtime.sim.ptx.syntax import DTYPES, RAW

_Stage = Callable[[np.ndarray], np.ndarray]
_WHOLE = {f"{mode}i": function for mode, function in TO_INTEGER.items()}
_FP8 = ("e4m3", "e5m2")
_CODED = ("f16", "bf16", *_FP8)


def _is_integer(name: str) -> bool:
    return name[0] in "su"


def _to_integer(x: np.ndarray, dtype: np.dtype, nan: int) -> np.ndarray:
    """Convert whole floats, saturating."""
    limits = np.iinfo(dtype)
    result = x.astype(dtype)
    if np.count_nonzero((x >= np.float32(limits.min)) & (x < np.float32(limits.max + 1))) < len(x):
        result[x < np.float32(limits.min)] = limits.min
        result[x >= np.float32(limits.max + 1)] = limits.max
        result[np.isnan(x)] = np.array(nan, RAW[dtype.itemsize]).view(dtype)
    return result


def _from_integer(x: np.ndarray, name: str, mode: str) -> np.ndarray:
    if mode == "rn" and name in ("f32", "f64"):
        return x.astype(DTYPES[name])
    if x.itemsize < 8:
        return x.astype(np.float64)
    high, low = (x >> 32 << 32).astype(np.float64), (x & 0xFFFFFFFF).astype(np.float64)
    if name != "f64":
        return sum_to_odd(high, low)
    nearest = high + low
    error = low - (nearest - high)
    direction = np.where(x < 0, 1, -1) if mode == "rz" else 1 if mode == "rp" else -1
    return np.where(error * direction > 0, np.nextafter(nearest, direction * np.inf), nearest)


def _between_integers(op: Decoder, to: str, source: str) -> _Stage:
    dtype = DTYPES[to]
    if not op.take("sat"):
        return lambda x: x.astype(dtype)
    limits = np.iinfo(dtype), np.iinfo(DTYPES[source])
    low, high = max(limit.min for limit in limits), min(limit.max for limit in limits)
    return lambda x: x.clip(low, high).astype(dtype)


def _to_float(op: Decoder, to: str, source: str) -> list[_Stage]:
    """Return the stages from a source's value to a float result, as it is held in a register."""
    mode = op.take(*TO_INTEGER) or "rn"
    stages: list[_Stage] = [lambda x: _from_integer(x, to, mode)] if _is_integer(source) else []
    if to == "f64":
        stages.append(lambda x: x.astype(np.float64, copy=False))
    elif mode == "rn" and to != "tf32" and (to == "f32" or source in ("f32", *_CODED)):
        stages.append(lambda x: x.astype(np.float32, copy=False))
    else:
        stages.append(lambda x: round_to(x.astype(np.float64), to, mode))
    if op.take("satfinite") and to not in _FP8:
        stages.append(lambda x: x.clip(-FORMATS[to].largest, FORMATS[to].largest))
    if op.take("sat"):
        stages.append(saturate)
    if op.take("relu"):
        stages.append(lambda x: np.where(x <= 0, 0, x))
    if to == "tf32":
        stages.append(lambda x: bits_of(x) & 0xFFFFE000)
    return stages


def _tf32(x: np.ndarray) -> np.ndarray:
    """Round to nearest with ties away from zero. A NaN is only cut short."""
    return x.view(np.uint32) + np.isfinite(x) * np.uint32(0x1000) & 0xFFFFE000


def _saturated_tf32(x: np.ndarray) -> np.ndarray:
    bits = _tf32(x)
    return bits - (bits & 0x7F800000 == 0x7F800000) * np.uint32(0x2000)


def _with_payloads(x: np.ndarray, name: str) -> np.ndarray:
    """Return the bits of rounded values. Alone among conversions, those from f64 keep a NaN's sign and payload."""
    if name == "f16":
        return x.astype(np.float16).view(np.uint16)
    return x.view(np.uint32) if name == "f32" else (x.view(np.uint32) >> 16).astype(np.uint16)


def _scalar(op: Decoder, to: str, source: str) -> _Stage:
    if _is_integer(to) and _is_integer(source):
        return _between_integers(op, to, source)
    flushing = op.take("ftz")
    stages: list[_Stage] = [lambda x: decode(x, source)] if source in _CODED else []
    if flushing and source == "f32":
        stages.append(flush)
    if whole := op.take(*_WHOLE):
        stages.append(_WHOLE[whole])
    if _is_integer(to):
        op.take("sat")
        dtype = DTYPES[to]
        nan = 1 << 8 * dtype.itemsize - 1 if source == "f64" or dtype.itemsize == 8 else 0
        stages.append(lambda x: _to_integer(x, dtype, nan))
    elif (source, to) == ("bf16", "f32") and not flushing:
        stages.append(lambda x: x.view(np.uint32))  # only a shift, which keeps a NaN's payload
    elif to == "tf32" and op.take("rna"):
        stages.append(_saturated_tf32 if op.take("satfinite") else _tf32)
    else:
        rounded = _chain(_to_float(op, to, source))
        flushes = flushing and to == "f32"
        stages.append((lambda x: flush_result(rounded(x), lambda: rounded(2 * x))) if flushes else rounded)
        if source == "f64" and to in ("f32", "f16", "bf16"):
            stages.append(lambda x: _with_payloads(x, to))
        elif to in _CODED:
            stages.append(lambda x: encode(x, to))
    return _chain(stages)


def _chain(stages: list[_Stage]) -> _Stage:
    def convert(x: np.ndarray) -> np.ndarray:
        for stage in stages:
            x = stage(x)
        return x

    return stages[0] if len(stages) == 1 else convert


@instruction("cvt")
def _convert(op: Decoder) -> Step:
    to, source = op.take_type(), op.take_type()
    if to in microscaling.TYPES or source in microscaling.TYPES:
        return microscaling.conversion(op, to, source)
    if "b" in (to.rstrip("0123456789"), source.rstrip("0123456789")) or source == "tf32":
        raise Unsupported
    convert, packed = _scalar(op, to.removesuffix("x2"), source.removesuffix("x2")), DTYPES[to]
    if source.endswith("x2"):
        half = RAW[DTYPES[source].itemsize // 2]
        return op.compute(lambda x: convert(x.view(half)).view(packed), to, source)
    if to.endswith("x2"):
        return op.compute(lambda high, low: convert(interleave((low, high)).ravel()).view(packed), to, source, source)
    if to == "tf32":  # it may pass a NaN's bits on, so they must be the GPU's
        return op.compute(lambda bits: convert(bits.view(np.float32)), to, "b32")
    return op.compute(convert, to, source)


@instruction("cvt.pack")
def _pack(op: Decoder) -> Step:
    _, name, _ = op.need("sat"), op.need("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2"), op.need("s32")
    op.take("b32")
    bits = int(name[1:])
    low = -(1 << bits - 1) if name[0] == "s" else 0

    def apply(a: np.ndarray, b: np.ndarray, rest: np.ndarray | int = 0) -> np.ndarray:
        a, b = (x.clip(low, low + (1 << bits) - 1) & (1 << bits) - 1 for x in (a, b))
        return rest << 2 * bits | a << bits | b

    return op.compute(apply, "s32", *["s32"] * (len(op.operands) - 1))
