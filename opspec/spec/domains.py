"""Value domains: what the fuzzer may put into an argument. Calls are not checked against them."""

from __future__ import annotations  # numpy.random is slow to import

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np

from opspec.errors import SpecError
from opspec.spec.expr import Size

_USUAL_SCALES = (0.01, 100.0)


@dataclass(frozen=True, eq=False)
class Values:
    """Numbers from `low` to `high`, both included, at magnitudes within `scales`.

    Unless `scales` or both ends are stated, some cases go far beyond the usual magnitudes.
    `special` adds NaN, infinities, subnormals and the dtype's extremes, as far as they lie in range (NaN always does).
    `shape(array, rng, sizes)` may rework the drawn array, to make it symmetric for instance; it returns the new one.
    """

    low: float | None = None
    high: float | None = None
    _: KW_ONLY
    scales: tuple[float, float] = _USUAL_SCALES
    special: bool = False
    shape: Callable[[np.ndarray, np.random.Generator, Mapping[str, int]], np.ndarray] | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(bound, int | float | None) for bound in (self.low, self.high)):
            raise SpecError("Values takes plain numbers; for integers below a Dim, use Indices.")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise SpecError(f"Values({self.low}, {self.high}) is empty.")
        if not 0 < self.scales[0] <= self.scales[1]:
            raise SpecError(f"Values: scales must be positive and in order, got {self.scales}.")

    @property
    def is_bounded(self) -> bool:
        return self.low is not None and self.high is not None

    @property
    def states_scales(self) -> bool:
        return self.scales is not _USUAL_SCALES

    @property
    def may_be_large(self) -> bool:
        return not (self.states_scales or self.is_bounded)


@dataclass(frozen=True, eq=False)
class Indices:
    """Integers in `[0, below)`. `stray` adds -1 and others out of range; `distinct` repeats none that is in range."""

    below: Size
    _: KW_ONLY
    distinct: bool = False
    stray: bool = False


@dataclass(frozen=True, eq=False)
class Offsets:
    """Integers that rise from 0 to `end`, perhaps with repeats: the boundaries of packed sequences.

    padded: the first may be above 0, and the last below `end`.
    """

    end: Size
    padded: bool = False


Domain: TypeAlias = Values | Indices | Offsets
