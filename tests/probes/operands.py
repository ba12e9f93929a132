"""Operands for the probes, as bits: special values first, then a fixed pseudo-random stream."""

import ml_dtypes
import numpy as np

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
# Values at which conversions tie, saturate or become subnormal.
EDGES = [0.5, 1.5, 2.5, 127.5, 128, 255.5, 256, 448, 464, 465, 32767.5, 32768, 57344, 61440, 65504, 65519, 65520, 65536]
EDGES += [2.0**n for n in (-25, -24, -17, -16, -14, -10, -9, -6, 24, 31, 32, 63, 64, 126, 127)]
EDGES += [1 + k * 2.0**-n for n in (3, 4, 8, 11, 24) for k in (1, 3)] + [
    3 * 2.0**-10,
    3.3961775e38,
    2.0**-126 * (1 - 2.0**-25),
]


def width(kind):
    """Return the bits in a register for this kind of operand."""
    if kind.endswith("x2"):
        return 16 if kind[0] == "e" else 32
    digits = kind.lstrip("subf")
    return max(int(digits), 16) if digits.isdigit() else 64 if kind.endswith("64") else 32


def noise(count, stream):
    """SplitMix64, which unlike NumPy's generators is the same in every version."""
    x = (np.arange(count, dtype=np.uint64) + np.uint64(1 + (stream << 32))) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def _bits(values, dtype):
    with np.errstate(all="ignore"):
        wide = np.float64 if dtype in (np.float16, np.float64) else np.float32  # ml_dtypes' versions differ on float64
        array = np.asarray(values, np.float64).astype(wide).astype(dtype)
    return array.view(f"u{array.itemsize}").astype(np.uint64)


def _floats(kind, random):
    dtype = FLOATS[kind]
    info, bits = ml_dtypes.finfo(dtype), 8 * np.dtype(dtype).itemsize
    eps, tiny, least, most = map(float, (info.eps, info.tiny, info.smallest_subnormal, info.max))
    values = [0.0, -0.0, 1, -1, np.inf, -np.inf, least, least - tiny, tiny, most, -most, 1 - eps / 2, 1 + eps, 3]
    infinity = int(_bits([np.inf], dtype)[0])
    nans = [infinity | 1 << info.nmant - 1 | 5, 1 << bits - 1 | infinity | 1]
    specials = np.concatenate([_bits(values, dtype), np.array(nans, np.uint64)])
    edges = _bits(EDGES, dtype)
    edges = np.concatenate([edges, edges | 1 << bits - 1, edges - 1, edges + 1]) & (1 << bits) - 1
    moderate = _bits((random >> 11).astype(np.float64) * 2.0**-50 - 4, dtype)
    return specials, edges, np.where(random & 3, moderate, random >> 64 - bits)


def _integers(bits, random):
    top = 1 << bits - 1
    values = [0, 1, 2, 3, -1, -2, -7, top, top - 1, top + 1, 0x7F, 0x80, 0xFF, 0x8000, 0xFFFF, 0x1000001]
    edges = [
        sign * ((1 << n) + k) for n in (7, 8, 15, 16, 24, 25, 31, 32, 53, 54) for k in (-1, 0, 1, 3) for sign in (1, -1)
    ]
    specials, edges = (np.array([item % (1 << bits) for item in items], np.uint64) for items in (values, edges))
    return specials, edges, random >> 64 - bits >> (random & 63) % bits * (random >> 6 & 1)


def column(kind, position, operands, count):
    """Return operand `position` of `operands`. A shorter column is a prefix of a longer one."""
    random = noise(count, position)
    if kind == "pred":
        return random & 1
    if kind == "amount":
        return np.where(random >> 8 & 7, random % 70, random >> 32)
    if kind.startswith("below"):
        return random % int(kind[5:])
    if kind == "bits":
        return random >> 32
    if kind.startswith(("whole.", "unit.")):  # a register packed with small integers, or with values in (-1, 1)
        scale, name = kind.split(".")
        dtype = np.dtype({**FLOATS, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}[name])
        parts = [noise(count, 16 * position + part) for part in range(max(4 // dtype.itemsize, 1))]
        values = [part % 7 - 3.0 if scale == "whole" else (part >> 11) * 2.0**-52 - 1 for part in parts]
        return sum(_bits(value, dtype) << 8 * dtype.itemsize * part for part, value in enumerate(values))
    if kind in ("e4m3x2", "e5m2x2"):
        return np.arange(count, dtype=np.uint64) % 256 | (random & 0xFF00)
    if kind.endswith("x2"):
        return column(kind[:-2], position, operands, count) | column(kind[:-2], position + 1, operands, count) << 16
    specials, edges, values = _floats(kind, random) if kind in FLOATS else _integers(width(kind), random)
    index = np.arange(256)
    head = (
        np.concatenate([specials, edges])
        if operands == 1
        else specials[(index // 16 * position + index * (position != 1)) % 16]
    )
    return np.concatenate([head, values[len(head) :]])
