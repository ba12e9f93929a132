"""One array in the device's address space."""

from __future__ import annotations

from typing import Literal

import numpy as np

from opspec.runtime.sim.ptx.syntax import RAW, WIDEST
from opspec.runtime.sim.sanitizer.shadow import Shadow

Owner = Literal["grid", "block", "thread"]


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
        self.owner, self.writable = owner, writable
        self.is_argument = False  # an array that the caller holds
        self.data = np.full(copies * self.stride, 0 if initialised else 0xFF, np.uint8) if data is None else data
        self.cells = {width: self.data.view(dtype) for width, dtype in RAW.items()}
        self.shadow = Shadow(len(self.data), initialised) if writable else None
        self.gaps: np.ndarray | None = None  # for a strided array, 0 at each byte between its elements
        self.flags: dict[int, dict[tuple[int, int], int]] = {}  # by offset and audience, the releases published there

    def describe(self, offset: int) -> str:
        """Name the place that is `offset` bytes from the start."""
        return f"byte {offset} of {self.name}"

    def extent(self) -> str:
        is_unsized = self.end == self.start and self.name.startswith("the dynamic shared")
        return f"{self.end - self.start} bytes" + " (its size is the Kernel's `shared`)" * is_unsized
