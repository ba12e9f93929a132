"""Check the arguments that are not arrays, and round them as declared."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from opspec.codegen.lowering.scalars import read_scalar
from opspec.codegen.lowering.steps import ReadScalar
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


def seed(name: str, value: Any) -> Any:
    """An integer or None; or an object whose `words()` are the kernel's Seed, by which a backward shares draws."""
    return value if value is None or hasattr(value, "words") else integer(name, value, u64)


def seed_words(name: str, value: Any) -> tuple[int, int] | None:
    """None asks for fresh draws."""
    checked = seed(name, value)
    return None if checked is None else (checked, 0) if isinstance(checked, int) else checked.words()


def scalar(name: str, value: Any, kind: Scalar, format: Format) -> np.ndarray:
    return rounded(read_scalar(name, kind, format), value)


def rounded(step: ReadScalar, value: Any) -> np.ndarray:
    """Return the value as an array of the step's format: of no axes, or of one for a tuple."""
    name, count = step.argument, step.kind.count
    if count is None:
        return _rounded(name, value, step)
    if not isinstance(value, tuple | list) or len(value) != count:
        raise ArgumentError(f"{name} is {value!r}, expected a tuple of {count} numbers.")
    return np.stack([_rounded(f"{name}[{index}]", item, step) for index, item in enumerate(value)])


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


def _rounded(name: str, value: object, step: ReadScalar) -> np.ndarray:
    format, kind = step.format, step.kind
    if format.kind == "float":
        number = _number(name, value)
        if step.largest < abs(number) != math.inf:
            raise ArgumentError(f"{name} is {value!r}, which overflows {format} (at most {format.max:.6g}).")
        result = format.round(float(number if step.through is None else step.through.round(float(number))))
    else:
        result = np.array(integer(name, value, format), format.numpy)
    if step.limits is not None and not step.limits[0] <= result.item() <= step.limits[1]:
        bounds = (("at least", kind.min), ("above", kind.above), ("at most", kind.max))
        expected = " and ".join(f"{words} {bound}" for words, bound in bounds if bound is not None)
        raise ArgumentError(f"{name} is {value!r}, expected a number that is {expected} in {format}.")
    return result
