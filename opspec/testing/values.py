"""Fill an argument from its declared domain. Hypothesis picks a seed and a kind of data; NumPy does the rest."""

import math
from collections.abc import Mapping

import numpy as np

from opspec.errors import SpecError
from opspec.spec.domains import Domain, Indices, Offsets, Values
from opspec.spec.expr import evaluate
from opspec.spec.formats import Format, u64

# Simplest first. "unit" is Gaussian at the scale nearest to 1; under "mixed" each argument takes a kind of its own.
KINDS = ("unit", "scaled", "ties", "zeros", "constant_rows", "one_sign", "spiky", "wide", "special", "mixed")
# Five more kinds are planned. "skewed" has a mean of 1, so that a long sum stands out from its rounding. "halves" has
# those from -3 to 3, where roundings and thresholds tie. The others go beyond the usual values: "nonfinite" has NaN and
# infinities, "small" is below a norm's usual floor, and "large" has each magnitude with either sign, or with one.
EXTREME_KINDS = ("large", "small", "nonfinite")
LARGE_LEVELS = 15
_LARGE_EXPONENTS = (9, 13, 17, 24, 36)
_SMALL = 2.0**-24

_MOST_DRAWN = 4_194_301  # larger arrays, as for timing, repeat; a prime, so that no two rows are alike

Shape = tuple[int, ...]


def fill(
    domain: Domain | None,
    format: Format,
    shape: Shape,
    kind: str,
    rng: np.random.Generator,
    sizes: Mapping[str, int],
    level: int = 0,
) -> np.ndarray:
    if kind == "mixed":
        kind = KINDS[rng.integers(len(KINDS) - 1)]
    if isinstance(domain, Indices):
        return format.round(_indices(domain, evaluate(domain.below, sizes), format, shape, kind, rng))
    if isinstance(domain, Offsets):
        return format.round(_offsets(evaluate(domain.end, sizes), domain.padded, shape, kind, rng))
    domain = domain or Values()
    draw = _floats if format.kind == "float" else _integers
    if kind == "large" and can_be_large(domain, format):
        return _large(domain, format, shape, level, rng)
    if kind == "nonfinite" and can_be_nonfinite(domain, format):
        return _nonfinite(domain, format, shape, level, rng)
    if kind in ("small", "halves") and can_be_small(domain, format):
        return _near_zero(domain, format, shape, kind, rng)
    kind = "unit" if kind in (*EXTREME_KINDS, "halves") else kind
    if math.prod(shape) > _MOST_DRAWN:
        array = np.resize(draw(domain, format, (_MOST_DRAWN,), kind, rng), shape)
    else:
        array = np.array(draw(domain, format, shape, kind, rng))
    if domain.shape is not None:
        array = format.round(domain.shape(array, rng, sizes))
        if array.shape != shape:
            raise SpecError(
                f"A Values' `shape` function was given an array of shape {shape}, but returned {array.shape}."
            )
    return array


def can_be_large(domain: Domain | None, format: Format) -> bool:
    domain = domain or Values()
    return isinstance(domain, Values) and domain.may_be_large and domain.shape is None and format.kind != "bool"


def can_be_small(domain: Domain | None, format: Format) -> bool:
    domain = domain or Values()
    is_plain = isinstance(domain, Values) and not domain.states_scales and domain.shape is None
    return is_plain and format.kind == "float" and format.min < 0


def can_be_nonfinite(domain: Domain | None, format: Format) -> bool:
    domain = domain or Values()
    return isinstance(domain, Values) and not domain.is_bounded and domain.shape is None and format.kind == "float"


def _large(domain: Values, format: Format, shape: Shape, level: int, rng: np.random.Generator) -> np.ndarray:
    sign, step = (0, -1, 1)[level // 5 % 3], level % 5
    low, high = max(format.min, -math.inf if domain.low is None else domain.low), format.max
    high = min(high, math.inf if domain.high is None else domain.high)
    if format.kind != "float":  # in turn a product fits, a sum of many, a sum of two, and only the number itself
        width = int(format.max).bit_length()
        reach = 2 ** (width // 2, width // 2 + 2, 3 * width // 4, width - 1, width)[step]
        bottom, top = (0 if sign > 0 else -reach), (0 if sign < 0 and low < 0 else reach - 1)
        ends = [min(max(end, math.ceil(low)), math.floor(high)) for end in (bottom, top)]
        return format.round(rng.integers(ends[0], ends[1], shape, np.uint64 if format is u64 else np.int64, True))
    x = np.asarray(rng.standard_normal(shape))
    x = (sign * (2 + x / 4) if sign else x) * min(2.0 ** _LARGE_EXPONENTS[step], format.max / 4)
    x = low + np.abs(x) if low >= 0 else high - np.abs(x) if high <= 0 else x
    return _rounded_inwards(np.asarray(np.clip(x, low, high)), format, low, high)


def _near_zero(domain: Values, format: Format, shape: Shape, kind: str, rng: np.random.Generator) -> np.ndarray:
    if kind == "halves":
        x = (rng.permutation(max(math.prod(shape), 13))[: math.prod(shape)].reshape(shape) % 13 - 6) / 2
    else:
        x = rng.standard_normal(shape) * max(_SMALL, 4 * format.tiny / format.eps)
    low, high = -math.inf if domain.low is None else domain.low, math.inf if domain.high is None else domain.high
    x = np.abs(x) if low >= 0 else -np.abs(x) if high <= 0 else x
    return _rounded_inwards(np.asarray(np.clip(x, low, high)), format, low, high)


def _nonfinite(domain: Values, format: Format, shape: Shape, level: int, rng: np.random.Generator) -> np.ndarray:
    """In turn NaN and each infinity that is in range: first in a few elements, then in all."""
    options = [math.nan, *[-math.inf] * (domain.low is None), *[math.inf] * (domain.high is None)]
    few = (rng.random(shape) < 0.1) | (np.arange(math.prod(shape)).reshape(shape) == math.prod(shape) // 2)
    usual = _floats(domain, format, shape, "unit", rng).astype(np.float64)
    return format.round(np.where(few | (level // 3 % 2 == 1), options[level % 3 % len(options)], usual))


def _some(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """A mask of a few elements, many, some whole rows, or one element at the edge of a tile."""
    if (count := math.prod(shape)) and rng.random() < 0.25:
        edges = [index for tile in (32, 128, 256) for index in (tile - 1, tile, 2 * tile) if index < count]
        return np.arange(count).reshape(shape) == rng.choice([count - 1, *edges])
    share = rng.choice([1.5 / max(math.prod(shape), 1), 0.03, 0.3, 0.9])
    if len(shape) > 1 and rng.random() < 0.3:
        return np.broadcast_to(rng.random((*shape[:-1], 1)) < 0.4, shape)
    return np.asarray(rng.random(shape) < share)


def _patterned(x: np.ndarray, zero: float, kind: str, rng: np.random.Generator) -> np.ndarray:
    if kind == "zeros":
        return np.where(_some(x.shape, rng) | (rng.random() < 0.15), np.asarray(zero, x.dtype), x)
    if kind == "constant_rows" and x.ndim:
        return np.where(rng.random((*x.shape[:-1], 1)) < 0.7, x[..., :1], x)
    return x


def _floats(domain: Values, format: Format, shape: Shape, kind: str, rng: np.random.Generator) -> np.ndarray:
    low = (0 if format.min > 0 else -math.inf) if domain.low is None else domain.low
    high = math.inf if domain.high is None else domain.high
    ceiling = min(format.max, max(-low, high, format.tiny))
    least, most = (math.log2(min(max(scale, format.tiny), ceiling)) for scale in domain.scales)
    exponent = min(max(0.0, least), most)
    if kind not in ("unit", "skewed"):
        exponent = rng.choice([least, most, *rng.uniform(least, most, 4)])
    x = np.asarray(rng.standard_normal(shape) + (kind == "skewed"))
    if kind == "ties":
        x, exponent = np.round(x * 2) / 2, min(math.ceil(exponent), most)
    elif kind == "one_sign":
        x = (x / 4 + 2) * rng.choice([-1, 1])
    elif kind == "spiky":
        x = np.where(rng.random(shape) < 1 / math.sqrt(1 + x.size), x * 2, x / 64)
    x = x * 2.0 ** (rng.uniform(least, most, shape) if kind == "wide" else exponent)
    if high - low <= 2 * domain.scales[1] and not (kind in ("scaled", "spiky", "wide") and low <= 0 <= high):
        spot = rng.integers(0, 9, shape) / 8 if kind == "ties" else rng.random(shape)
        x = low + (high - low) * spot
    elif low >= 0 or high <= 0:
        x = low + np.abs(x) if low >= 0 else high - np.abs(x)
    bottom, top = max(low, format.min), min(high, format.max)
    x = _patterned(np.asarray(np.clip(x, bottom, top)), min(max(0, low), high), kind, rng)
    if kind == "special":
        edges = [0.0, -0.0, *(bound for bound in (low, high) if math.isfinite(bound))]
        if domain.special:
            extremes = [math.inf, format.max, format.tiny, format.tiny / format.eps, 3 * format.tiny]
            edges += [math.nan, math.nan, *extremes, *(-extreme for extreme in extremes)]
        edges = [edge for edge in edges if not (edge < low or edge > high)]
        if edges:  # a few kinds at a time, or an infinity would hide the others in every sum
            x = np.where(_some(shape, rng), rng.choice(rng.choice(edges, rng.integers(1, 4)), shape), x)
    return _rounded_inwards(x, format, low, high)


def _rounded_inwards(x: np.ndarray, format: Format, low: float, high: float) -> np.ndarray:
    rounded = format.round(x)
    with np.errstate(invalid="ignore"):
        wide = rounded.astype(np.float64)
        step = np.abs(wide) * format.eps + format.tiny
        return format.round(np.where(wide < low, wide + step, np.where(wide > high, wide - step, wide)))


def _integers(domain: Values, format: Format, shape: Shape, kind: str, rng: np.random.Generator) -> np.ndarray:
    bottom = int(format.min if domain.low is None else max(format.min, math.ceil(domain.low)))
    top = int(format.max if domain.high is None else min(format.max, math.floor(domain.high)))
    zero = min(max(0, bottom), top)
    bounded = domain.low is not None and domain.high is not None
    whole_range = bounded or ((domain.special or format is u64) and kind != "unit")  # a u64 is a counter or a key
    reach = 2 if kind == "ties" else top - bottom if whole_range else math.ceil(domain.scales[1])
    if whole_range and kind != "ties" and (root := rng.choice([1, 1, 2, 3])) > 1:
        reach = math.ceil(reach ** (1 / root))  # or a count from a wide range would hardly ever be small
    wide = np.uint64 if format is u64 else np.int64
    x = np.asarray(rng.integers(max(bottom, zero - reach), min(top, zero + reach), shape, wide, endpoint=True))
    if kind == "special":
        ends = [
            end for end, stated in ((bottom, domain.low), (top, domain.high)) if domain.special or stated is not None
        ]
        x = np.where(_some(shape, rng), rng.choice(np.array([zero, *ends], wide), shape), x)
    return format.round(_patterned(x, zero, kind, rng))


def _indices(
    domain: Indices, below: int, format: Format, shape: Shape, kind: str, rng: np.random.Generator
) -> np.ndarray:
    count, below = math.prod(shape), min(below, int(format.max) + 1)
    if domain.distinct:
        x = rng.choice(max(below, count), count, replace=False).reshape(shape)  # a surplus is stray
    else:
        x = np.asarray(rng.integers(0, max(below, 1), shape))
        if kind == "ties":
            x = np.where(x % 2, max(below - 1, 0), 0)
        elif kind == "one_sign":
            x = np.sort(x, axis=None).reshape(shape)
        x = _patterned(x, 0, kind, rng)
    if domain.stray and kind != "unit":
        strays = (-1, -1, below, below, below + 1, -2, format.min, format.max, 2**32, 1 - 2**32)
        strays_here = [int(n) for n in strays if format.min <= n <= min(format.max, 2**63 - 1) and not 0 <= n < below]
        if strays_here:
            x = np.where(rng.random(shape) < rng.choice([0.1, 0.4]), rng.choice(strays_here, shape), x)
    return x


def _offsets(end: int, padded: bool, shape: Shape, kind: str, rng: np.random.Generator) -> np.ndarray:
    x = np.asarray(rng.integers(0, end, shape or (1,), endpoint=True))
    if kind in ("ties", "zeros", "special"):  # boundaries at and around multiples of a tile, and empty sequences
        tile = 2 ** rng.integers(3, 8)
        x = np.clip(x // tile * tile + rng.integers(-1, 2, x.shape) * (kind != "ties"), 0, end)
    x = np.sort(x, axis=-1)
    if not (padded and rng.random() < 0.4):
        x[..., :1] = 0
    if not (padded and rng.random() < 0.4):
        x[..., -1:] = end
    return x.reshape(shape)
