"""What the sanitizer remembers about a writable region: for each granule, its last write and its last two readers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opspec.runtime.sim.sanitizer.clocks import ACTOR, BY_AGENT, PENDING, STRONG

if TYPE_CHECKING:
    from opspec.runtime.sim.sanitizer.access import Span

_LOG_ENTRIES, _LOG_ELEMENTS = 256, 1 << 20
_NOTHING = None, np.zeros(0)


class Conflict(NamedTuple):
    position: int  # in the span
    stamp: int
    earlier: str  # "read" or "write"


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
        self._latest_read = 0
        self._log: list[_Read] = []
        self._logged = 0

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

    def writes_at(self, span: Span) -> np.ndarray:
        """Return the stamps under a read. Its two checks, one straight after the other, share them."""
        if self._gathered[0] is not span.index:
            self._gathered = span.index, self.table("write", span.size).take(span.index, axis=0)
        return self._gathered[1]

    def conflict_with_read(self, span: Span, floor: int, mark: int, used: np.ndarray | None) -> Conflict | None:
        if self.latest_write < floor:
            return None
        seen = self.writes_at(span)
        if used is not None:
            seen = seen * used.reshape(-1, self.granule).any(axis=1)
        return _conflict(span, seen, floor, mark, "write")

    def conflict_with_write(self, span: Span, floor: int, mark: int, values: np.ndarray | None) -> Conflict | None:
        if self.latest_write >= floor:
            seen = self.table("write", span.size).take(span.index, axis=0)
            found = _conflict(span, seen, floor, mark, "write")
            if found and values is not None:  # threads may all store the same value
                same = (span.peek().view(np.uint8) == values.view(np.uint8)).reshape(len(seen), -1, self.granule)
                found = _conflict(span, seen * ((seen >= BY_AGENT) | ~same.all(axis=2)), floor, mark, "write")
            if found:
                return found
        if "holds" in self.stamps:
            holds = self.table("holds", span.size).take(span.index, axis=0)
            if np.count_nonzero(holds):
                return _conflict(span, self.table("held", span.size)[span.index] * (holds > 0), floor, 0, "read")
        if self._log:
            self._record_reads(floor, span.low, span.high)
        if self._latest_read >= floor:
            for name in ("read", "other read"):
                seen = self.table(name, span.size).take(span.index, axis=0)
                if found := _conflict(span, seen, floor, mark, "read"):
                    return found
        return None

    def note_write(self, span: Span, actors: np.ndarray, mark: int) -> None:
        table, stamps = self.table("write", span.size), actors | mark
        if table.shape[1] == 1:
            table.ravel()[span.index] = stamps
        else:
            table[span.index] = stamps[:, None]
        self.latest_write = max(self.latest_write, mark)
        self._gathered = _NOTHING

    def note_read(self, span: Span, floor: int, actors: np.ndarray, mark: int) -> None:
        self._log.append(_Read(span.low, span.high, span.size, span.index, actors, mark))
        self._logged += len(actors)
        if len(self._log) > _LOG_ENTRIES or self._logged > _LOG_ELEMENTS:
            self._log = [read for read in self._log if read.mark >= floor]
            self._logged = sum(len(read.actors) for read in self._log)
            if 2 * len(self._log) > _LOG_ENTRIES or 2 * self._logged > _LOG_ELEMENTS:
                self._record_reads(floor, 0, 1 << 63)

    def hold(self, span: Span, change: int, mark: int = 0) -> None:
        """Count asynchronous reads in or out. While there are any, every write conflicts."""
        holds = self.table("holds", span.size)
        np.add.at(holds.ravel(), _granules(span.index, holds.shape[1]), change)
        if change > 0:
            self.table("held", span.size)[span.index] = (span.threads.actor | mark | PENDING)[:, None]

    def _record_reads(self, floor: int, low: int, high: int) -> None:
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
            if self._latest_read >= floor:
                displaced = ((before ^ after) & ACTOR != 0) & (before >= floor)
                other[index[displaced]] = before[displaced]
            if np.count_nonzero(shared := after != stamps):  # of several readers at once, keep the first and last
                other[index[shared][::-1]] = stamps[shared][::-1]
            self._latest_read = max(self._latest_read, read.mark)


def _granules(index: np.ndarray, count: int) -> np.ndarray:
    return index if count == 1 else (index[:, None] * count + np.arange(count)).ravel()


def _conflict(span: Span, seen: np.ndarray, floor: int, mark: int, earlier: str) -> Conflict | None:
    """Return an access among those `seen` that is not ordered before this one."""
    latest = seen.item(seen.argmax())
    if latest < floor:
        return None
    c = span.threads
    suspect = c.wave.clocks.unseen(seen, c) if span.region.owner == "block" else seen >= floor
    if not np.count_nonzero(suspect):
        return None
    suspect &= seen & ACTOR != c.actor[:, None]
    if latest >= PENDING:
        suspect |= seen >= PENDING
    if mark & STRONG:
        suspect &= seen & STRONG == 0
    if not np.count_nonzero(suspect):
        return None
    if seen.shape[1] > 1:
        suspect[:, 1:] &= seen[:, 1:] != seen[:, :-1]
    places = suspect.ravel().nonzero()[0]
    positions, stamps = places // seen.shape[1], seen.take(places)
    ordered = c.wave.clocks.ordered(stamps, c.warp.take(positions), earlier == "read")
    first = ordered.argmin()
    return None if ordered[first] else Conflict(int(positions[first]), int(stamps[first]), earlier)
