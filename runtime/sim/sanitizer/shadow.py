"""What the sanitizer remembers about a writable region: for each granule, its last write and its last two readers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.wave import ACTOR
from opspec.runtime.sim.sanitizer.equal_stores import EqualStore
from opspec.runtime.sim.sanitizer.history import PENDING

_LOG_ENTRIES, _LOG_ELEMENTS = 256, 1 << 20
_EQUAL_STORES = 64
_NOTHING = None, np.zeros(0)


class _Read(NamedTuple):
    low: int
    high: int
    size: int
    cells: np.ndarray
    actors: np.ndarray
    mark: int


class Shadow:
    """A granule is as large as the smallest access so far. A stamp of 0 means never.

    Reads are only logged. Most are settled by a barrier before anything overwrites them, and are dropped unseen.
    """

    def __init__(self, size: int, initialised: bool) -> None:
        self.size = size
        self.initialised = initialised
        self.granule = 0
        self.stamps: dict[str, np.ndarray] = {}  # "write", "read", "other read", "held" and the count "holds"
        self._tables: dict[tuple[str, int], np.ndarray] = {}
        self._gathered: tuple[np.ndarray | None, np.ndarray] = _NOTHING
        self.latest_write = 0
        self.latest_read = 0
        self._log: list[_Read] = []
        self._logged = 0
        self.equal_stores: list[EqualStore] = []

    def table(self, name: str, size: int) -> np.ndarray:
        """Return one kind of stamp, with a row for each aligned piece of `size` bytes."""
        if (known := self._tables.get((name, size))) is not None:
            return known
        if not self.granule:
            self.granule = size
        elif size < self.granule:
            self.stamps = {key: stamps.repeat(self.granule // size) for key, stamps in self.stamps.items()}
            self.granule, self._tables = size, {}
        if name not in self.stamps:
            self.stamps[name] = np.zeros(self.size // self.granule, np.int64)
        table = self._tables[name, size] = self.stamps[name].reshape(-1, size // self.granule)
        return table

    def under(self, name: str, index: np.ndarray, size: int) -> np.ndarray:
        """Return one kind of stamp under an access, as [thread, granule]."""
        return self.table(name, size).take(index, axis=0)

    def writes_at(self, index: np.ndarray, size: int) -> np.ndarray:
        """The checks of one access, one straight after the other, share these stamps."""
        if self._gathered[0] is not index:
            self._gathered = index, self.under("write", index, size)
        return self._gathered[1]

    def note_write(self, index: np.ndarray, size: int, stamps: np.ndarray) -> None:
        table = self.table("write", size)
        if table.shape[1] == 1:
            table.ravel()[index] = stamps
        else:
            table[index] = stamps[:, None]
        self.latest_write = max(self.latest_write, stamps.item(0))
        self._gathered = _NOTHING

    def note_equal(self, store: EqualStore) -> None:
        self.equal_stores.append(store)
        del self.equal_stores[:-_EQUAL_STORES]

    def note_read(
        self, low: int, high: int, size: int, index: np.ndarray, actors: np.ndarray, mark: int, floor: int
    ) -> None:
        self._log.append(_Read(low, high, size, index, actors, mark))
        self._logged += len(actors)
        if len(self._log) > _LOG_ENTRIES or self._logged > _LOG_ELEMENTS:
            self._log = [read for read in self._log if read.mark >= floor]
            self._logged = sum(len(read.actors) for read in self._log)
            if 2 * len(self._log) > _LOG_ENTRIES or 2 * self._logged > _LOG_ELEMENTS:
                self.record_reads(floor, 0, 1 << 63)

    def hold(self, index: np.ndarray, size: int, change: int, stamps: np.ndarray | None = None) -> None:
        """Count asynchronous reads in or out. While there are any, every write conflicts."""
        holds = self.table("holds", size)
        np.add.at(holds.ravel(), _granules(index, holds.shape[1]), change)
        if stamps is not None:
            self.table("held", size)[index] = (stamps | PENDING)[:, None]

    def record_reads(self, floor: int, low: int, high: int) -> None:
        """Move the logged reads that may touch these addresses into the tables."""
        log, self._log, self._logged = self._log, [], 0
        for read in log:
            if read.mark < floor:
                continue
            if read.high <= low or high <= read.low:
                self._log.append(read)
                self._logged += len(read.actors)
                continue
            last, other = self.table("read", read.size), self.table("other read", read.size).ravel()
            index, stamps = _granules(read.cells, last.shape[1]), (read.actors | read.mark).repeat(last.shape[1])
            last = last.ravel()
            before = last.take(index)
            last[index] = stamps
            after = last.take(index)
            if self.latest_read >= floor:
                displaced = ((before ^ after) & ACTOR != 0) & (before >= floor)
                other[index[displaced]] = before[displaced]
            if np.count_nonzero(shared := after != stamps):  # of several readers at once, keep the first and last
                other[index[shared][::-1]] = stamps[shared][::-1]
            self.latest_read = max(self.latest_read, read.mark)


def _granules(index: np.ndarray, count: int) -> np.ndarray:
    return index if count == 1 else (index[:, None] * count + np.arange(count)).ravel()
