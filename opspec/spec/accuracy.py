"""How close to the reference an op promises to be."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from opspec.spec.formats import Format, f32
from opspec.spec.symbols import DType


@dataclass(frozen=True)
class Exact:
    """Equal bits, except that all NaNs are equal."""


@dataclass(frozen=True, eq=False)
class Within:
    """Each element is within `atol + rtol * |expected| + bound(expected, **arguments)`, plus the output's own rounding.

    `rtol` and `atol` are numbers, or a number per output dtype. `bound` gets the unrounded expected array and the
    reference's arguments by name (in-place ones as they were before the call), and returns a number or an array.
    """

    _: KW_ONLY
    rtol: float | Mapping[Format, float] = 0.0
    atol: float | Mapping[Format, float] = 0.0
    bound: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """The default for floats: each element's bound follows from how far rounding the inputs would move it.

    `precision` is the format that the kernel keeps intermediate values in.
    """

    precision: Format | DType = f32


Accuracy: TypeAlias = Exact | Within | Sensitivity
