"""One array in the device's address space, and where such arrays are put."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opspec.runtime.sim.ptx.syntax import RAW, Variable
from opspec.runtime.sim.sanitizer.shadow import Shadow

# The high bits of a generic address number its segment. A global array has one to itself, and starts in the middle.
SEGMENT_BITS = 36
SHARED, LOCAL, PARAM, CODE, FIRST_VARIABLE, FIRST_ARRAY = 1, 2, 3, 4, 16, 1 << 16
WINDOWS = {"shared": SHARED << SEGMENT_BITS, "local": LOCAL << SEGMENT_BITS}
WIDEST = 32  # bytes in one access
_GAP = 1024

Owner = Literal["grid", "block", "thread"]


def segment_start(segment: int) -> int:
    return (2 * segment + 1) << SEGMENT_BITS - 1


def padded_size(start: int, size: int) -> int:
    return -(-(start % WIDEST + size) // WIDEST) * WIDEST


class Region:
    """The bytes from `start` to `end`. Shared and local arrays have a copy for each owner, `stride` bytes apart."""

    def __init__(
        self,
        name: str,
        start: int,
        size: int,
        *,
        data: np.ndarray | None = None,
        owner: Owner = "grid",
        copies: int = 1,
        writable: bool = True,
        initialised: bool = True,
    ) -> None:
        self.name = name
        self.start, self.end = start, start + size
        self.origin = start - start % WIDEST  # the address of data[0]
        self.stride = padded_size(start, size)
        self.owner = owner
        self.data = np.full(copies * self.stride, 0 if initialised else 0xFF, np.uint8) if data is None else data
        self.cells = {width: self.data.view(dtype) for width, dtype in RAW.items()}
        self.shadow = Shadow(len(self.data), initialised) if writable else None
        self.gaps: np.ndarray | None = None  # for a strided array, 0 at each byte between its elements

    def describe(self, offset: int) -> str:
        """Name the place that is `offset` bytes from the start."""
        return f"byte {offset} of {self.name}"

    def extent(self) -> str:
        return f"{self.end - self.start} bytes"


@dataclass(frozen=True)
class Placement:
    variable: Variable
    start: int


class Layout:
    """Addresses for the variables of one state space, with gaps so that running off one does not reach the next."""

    def __init__(self, start: int) -> None:
        self.placements: list[Placement] = []
        self._starts: list[int] = []
        self._free = start + _GAP

    def place(self, variable: Variable) -> int:
        align = max(variable.align, 16)
        start = -(-self._free // align) * align
        if self.placements and start % (2 * align) == 0:
            start += align  # no better aligned than it asked to be
        self.placements.append(Placement(variable, start))
        self._starts.append(start)
        self._free = start + variable.size + _GAP
        return start

    def nearest(self, address: int) -> Placement | None:
        return self.placements[max(bisect_right(self._starts, address + _GAP // 2) - 1, 0)] if self._starts else None
