"""Correctly rounded arithmetic that NumPy lacks: fused multiply-add, and the directed roundings."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from opspec.runtime.sim.ptx.formats import round_to

_F64 = np.dtype(np.float64)
_BELOW_HALFWAY = np.array(0x0FFFFFFF)


def _two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a + b and its rounding error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def sum_to_odd(a: np.ndarray, b: np.ndarray, mode: str = "rn") -> np.ndarray:
    """Add float64 values, making an inexact sum odd: rounding that to a narrower format is then a single rounding."""
    total, error = _two_sum(a, b)
    inexact = np.abs(error) > 0
    if np.count_nonzero(inexact):
        overshot = inexact & (np.signbit(error) != np.signbit(total))
        total = (total.view(np.int64) - overshot | inexact).view(_F64)
    return np.where(total == 0, -(-a - b), total) if mode == "rm" else total


def fma32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product, addend = a.astype(_F64) * b.astype(_F64), c.astype(_F64)
    total = product + addend
    result = total.astype(np.float32)
    # Rounding twice is wrong only when the first rounding is inexact, and lands halfway between two float32 values.
    short = total.view(np.int64) & _BELOW_HALFWAY
    if np.count_nonzero(short) < len(short) and np.count_nonzero(near := np.logical_not(short) & (total != result)):
        inexact = (total - product != addend) | (total - addend != product)
        if np.count_nonzero(near & inexact & np.isfinite(total)):
            return sum_to_odd(product, addend).astype(np.float32)
    return result


def narrow(operation: str, name: str, mode: str) -> Callable[..., np.ndarray]:
    """Return an operation on float32 values that rounds once to a format of at most 24 bits."""
    # A float64 product of such values is exact, and a quotient or root is never so near a boundary as to cross it.
    operations: dict[str, Callable[..., np.ndarray]] = {
        "add": lambda a, b: sum_to_odd(a, b, mode),
        "sub": lambda a, b: sum_to_odd(a, -b, mode),
        "fma": lambda a, b, c: sum_to_odd(a * b, c, mode),
        "mul": np.multiply,
        "div": np.divide,
        "rcp": np.reciprocal,
        "sqrt": np.sqrt,
    }
    wide = operations[operation]
    return lambda *values: round_to(wide(*[value.astype(_F64) for value in values]), name, mode)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product = a * b
    if not np.count_nonzero((a.view(np.int64) | b.view(np.int64)) & (1 << 27) - 1):
        result = product + c  # the factors have 26 bits, as when they came from float32, so the product is exact
    else:
        (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
        low = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
        high, error = _two_sum(c, product)
        rest = sum_to_odd(error, low)
        result = np.where(rest == 0, high, high + rest)
    hard = ~np.isfinite(result) | ((np.abs(product) < 2.0**-900) & (a != 0) & (b != 0))
    if np.count_nonzero(hard):  # near overflow or underflow, where the error terms are not exact
        a, b, c = (np.broadcast_to(value, result.shape)[hard] for value in (a, b, c))
        result[hard] = double("fma", "rn")(a, b, c)
    return result


def _root(x: Fraction) -> Fraction:
    """Return a number that rounds to float64 as the square root does."""
    scaled = int(x * 4**1200)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2**1201)


def _round_fraction(exact: Fraction, mode: str) -> float:
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    if mode == "rn" or nearest == exact:
        return nearest
    upward = mode == "rp" or (mode == "rz" and exact < 0)
    if math.isinf(nearest):
        return nearest if upward == (nearest > 0) else math.copysign(sys.float_info.max, nearest)
    return nearest if upward == (nearest > exact) else math.nextafter(nearest, math.inf if upward else -math.inf)


def double(operation: str, mode: str) -> Callable[..., np.ndarray]:
    """Return a float64 operation in any rounding mode. It works on rationals, one element at a time."""
    formulas: dict[str, Callable[..., np.ndarray]] = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul": lambda a, b: a * b,
        "div": lambda a, b: a / b,
        "rcp": lambda a: 1 / a,
        "fma": lambda a, b, c: a * b + c,
        "sqrt": np.sqrt,
    }
    formula = formulas[operation]
    rational: Callable[..., object] = _root if operation == "sqrt" else formula

    def apply(*values: np.ndarray) -> np.ndarray:
        values = np.broadcast_arrays(*values)
        result = formula(*values)
        ordinary = np.logical_and.reduce([np.isfinite(value) for value in values])
        if operation == "fma":  # a product that overflows only by itself must not cancel an infinite addend
            result = np.where(np.isfinite(values[0]) & np.isfinite(values[1]) & np.isinf(values[2]), values[2], result)
        elif operation in ("div", "rcp", "sqrt"):
            ordinary &= values[-1] > 0 if operation == "sqrt" else values[-1] != 0
        if mode == "rm" and operation in ("add", "sub", "fma"):  # an exact zero sum is negative
            result = np.where(result == 0, -formula(-values[0], *values[1:-1], -values[-1]), result)
        for position in np.flatnonzero(ordinary):
            exact = rational(*[Fraction(value[position]) for value in values])
            if isinstance(exact, Fraction) and exact:
                result[position] = _round_fraction(exact, mode)
        return result

    return apply
