"""Skips the middle of a long loop, such as a grid-stride loop over billions of elements.

Where two trips in a row move every comparison's operands by equal steps, no branch can go another way until some pair
of operands meets. The counters are moved on to just before that. What the skipped trips would have stored is lost.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.syntax import Instruction

_WORTH_SKIPPING = 16  # trips
_MARGIN = 2


class _Trip(NamedTuple):
    threads: bytes
    counters: dict[int, np.ndarray]  # at its end
    end: int  # in the list of comparisons


class Loops:
    def __init__(self, wave: Wave) -> None:
        self._sites: list[tuple[Instruction, bytes]] = []  # each comparison, and the threads that made it
        self._gaps: list[np.ndarray] = []
        self._trips: dict[object, list[_Trip]] = {}

    def compared(self, site: Instruction, ids: np.ndarray, gap: np.ndarray) -> None:
        self._sites.append((site, ids.tobytes()))
        self._gaps.append(gap)

    def skip(self, head: object, ids: np.ndarray, counters: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Record the end of a trip, with the live integer registers. Return the new values of any that jump ahead."""
        trips = self._trips[head] = [*self._trips.get(head, [])[-2:], _Trip(ids.tobytes(), counters, len(self._gaps))]
        if len(trips) < 3 or len({trip.threads for trip in trips}) > 1:
            return {}
        first, second, third = trips
        if self._sites[first.end : second.end] != self._sites[second.end :]:
            return {}
        rooms = []
        for before, gap in zip(self._gaps[first.end : second.end], self._gaps[second.end :], strict=True):
            gap, change = np.broadcast_arrays(gap, gap - before)
            if np.count_nonzero(closing := (change != 0) & (np.sign(gap) != np.sign(change))):
                rooms.append(int((np.abs(gap[closing]) // np.abs(change[closing])).min()))
        count = min(rooms, default=0) - _MARGIN
        if count < _WORTH_SKIPPING:
            return {}
        trips.clear()
        moved = {}
        for key in first.counters.keys() & second.counters.keys() & counters.keys():
            stride = third.counters[key] - second.counters[key]
            if np.count_nonzero(stride) and (stride == second.counters[key] - first.counters[key]).all():
                moved[key] = counters[key] + count * stride
        return moved
