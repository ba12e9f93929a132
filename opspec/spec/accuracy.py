"""How close to the reference an op promises to be."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, TypeAlias

from opspec.errors import SpecError
from opspec.spec.formats import Format, f32
from opspec.spec.symbols import DType, as_dtype


@dataclass(frozen=True)
class Exact:
    """Equal bits, except that all NaNs are equal."""


@dataclass(frozen=True, eq=False)
class Within:
    """Each element is within `atol + rtol * |expected| + bound(expected, **arguments)`, plus half a step of its dtype.

    `rtol` and `atol` are numbers, or a number per output dtype. `bound` gets the unrounded expected array and the
    reference's arguments by name (in-place ones as they were before the call), and returns a number or an array.
    """

    _: KW_ONLY
    rtol: float | Mapping[Format, float] = 0.0
    atol: float | Mapping[Format, float] = 0.0
    bound: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        for name, stated in (("rtol", self.rtol), ("atol", self.atol)):
            numbers = stated.values() if isinstance(stated, Mapping) else [stated]
            if not all(isinstance(number, Real) and float(number) >= 0 for number in numbers):
                raise SpecError(f"Within: {name} must be at least 0, or a dict from dtypes to such, got {stated!r}.")
            if isinstance(stated, Mapping):
                object.__setattr__(self, name, {as_dtype(dtype): number for dtype, number in stated.items()})


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """The default for floats: each element's bound follows from how far rounding would move it.

    `precision` is the format that the kernel keeps intermediate values in.
    """

    precision: Format | DType = f32

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", as_dtype(self.precision))


@dataclass(frozen=True, eq=False)
class Predicate:
    """For a result that has several right answers: `check(got, expected, ...)` says whether `got` is one of them.

    `expected` is the reference's answer, or None if the op has no reference. Further parameters are filled by name:
    the op's arguments as they were before the call, its Dims, and the kernel's other outputs. It returns a bool, or an
    array of them that must all be true.
    """

    check: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.check):
            raise SpecError(f"Predicate takes a function of (got, expected, ...), got {self.check!r}.")


Accuracy: TypeAlias = Exact | Within | Sensitivity | Predicate
