"""Check the arguments that are not arrays, and round them as declared."""

import math
import operator
from numbers import Integral, Real
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.spec.arguments import Scalar
from opspec.spec.formats import Format, u64


def integer(name: str, value: object, format: Format) -> int:
    number = _number(name, value)
    if isinstance(number, float) and not number.is_integer():
        raise ArgumentError(f"{name} is {value!r}, expected an integer.")
    if not format.min <= number <= format.max:
        raise ArgumentError(f"{name} is {value!r}, which does not fit {format} ({format.min} to {format.max}).")
    return int(number)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ArgumentError(f"{name} is {value!r}, expected True or False.")
    return bool(value)


def seed(name: str, value: object) -> int | None:
    return None if value is None else integer(name, value, u64)


def scalar(name: str, value: Any, kind: Scalar, format: Format) -> np.ndarray:
    """Return the value as an array of the declared format: of no axes, or of one for a tuple."""
    if kind.count is None:
        return _rounded(name, value, kind, format)
    if not isinstance(value, tuple | list) or len(value) != kind.count:
        raise ArgumentError(f"{name} is {value!r}, expected a tuple of {kind.count} numbers.")
    return np.stack([_rounded(f"{name}[{index}]", item, kind, format) for index, item in enumerate(value)])


def _number(name: str, value: Any) -> int | float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, Integral | np.bool_):
        return int(value)
    if isinstance(value, Real) or (isinstance(value, np.generic) and "float" in value.dtype.name):
        return float(value)
    if hasattr(value, "shape"):
        raise ArgumentError(f"{name} is a {type(value).__name__}, expected a number: convert it with float() or int().")
    raise ArgumentError(f"{name} is {value!r}, expected a number.")


def _rounded(name: str, value: object, kind: Scalar, format: Format) -> np.ndarray:
    if format.kind == "float":
        number = _number(name, value)
        finite = isinstance(number, int) or math.isfinite(number)
        # Up to half a step above the largest value rounds down to it.
        if finite and abs(number) > format.max + 2.0 ** (math.frexp(format.max)[1] - 2) * format.eps * 0.999:
            raise ArgumentError(f"{name} is {value!r}, which overflows {format} (at most {format.max:.6g}).")
        rounded = format.round(float(number))
    else:
        rounded = np.array(integer(name, value, format), format.numpy)
    result = rounded.item()
    limits = (
        (kind.min, "at least", operator.ge),
        (kind.max, "at most", operator.le),
        (kind.above, "above", operator.gt),
    )
    for bound, words, holds in limits:
        if bound is not None and not holds(result, format.round(bound).item() if format.kind == "float" else bound):
            raise ArgumentError(f"{name} is {value!r}, expected a number that is {words} {bound} in {format}.")
    return rounded
