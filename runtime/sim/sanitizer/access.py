"""Checked reads and writes: `locate` turns addresses into spans, and a span moves the bytes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, ThreadFault
from opspec.runtime.sim.ptx.syntax import RAW, Instruction
from opspec.runtime.sim.sanitizer.clocks import BY_AGENT, COLUMN, PENDING, STRONG
from opspec.runtime.sim.sanitizer.region import Region

if TYPE_CHECKING:
    from opspec.runtime.sim.sanitizer.shadow import Conflict


class Pointers:
    """An address for each thread, or one for all, with what the checks need to know about them."""

    __slots__ = ("bits", "high", "indices", "low", "register", "values")

    def __init__(self, register: np.ndarray) -> None:
        self.register = register
        self.values = values = (
            register.view(np.int64) if register.itemsize == 8 else register.view(np.int32).astype(np.int64)
        )
        if len(values) == 1:
            self.low = self.high = self.bits = values.item()
        else:
            self.low, self.high = values.item(values.argmin()), values.item(values.argmax())
            self.bits = int(np.bitwise_or.reduce(values))
        self.indices: dict[tuple[Region, int], np.ndarray] = {}


class Span:
    """One access of `size` bytes by each of some threads, all within one region.

    `index` counts in units of `size` through the region's data. `pick` says where the threads are in the cohort that
    was given to `locate`, or is None if they are all of it. Values have the dtype `RAW[size]`.

    An access with an `agent` (a number below `clocks.AGENTS`) is checked as the thread's own, but recorded as the
    agent's: it is ordered before only those who acquire that agent's column.
    """

    __slots__ = ("high", "index", "low", "pick", "region", "size", "threads")

    def __init__(self, region: Region, threads: Cohort, index: np.ndarray, size: int, low: int, high: int) -> None:
        self.region, self.threads, self.index, self.size = region, threads, index, size
        self.low, self.high = low, high
        self.pick: np.ndarray | None = None

    def subset(self, pick: np.ndarray) -> Span:
        return Span(self.region, self.threads.subset(pick), self.index.take(pick), self.size, self.low, self.high)

    def peek(self) -> np.ndarray:
        """Read without any check or record."""
        return self.region.cells[self.size].take(self.index)

    def poke(self, values: np.ndarray) -> None:
        self.region.cells[self.size].put(self.index, values)

    def unwritten_bytes(self) -> np.ndarray | None:
        """Mask the bytes that were never written, as [thread, byte], or return None if there are none."""
        shadow = self.region.shadow
        if shadow is None or shadow.initialised:
            return None
        seen = shadow.writes_at(self)
        return None if np.count_nonzero(seen) == seen.size else (seen == 0).repeat(shadow.granule, axis=1)

    def check_written(self, used: np.ndarray | None = None) -> None:
        missing = self.unwritten_bytes()
        if missing is not None and (missing := missing if used is None else missing & used).any():
            position, byte = divmod(int(missing.argmax()), self.size)
            raise self.threads.fault(position, f"read of {self.describe(position, byte)}, which was never written")

    def check_constant(self, used: np.ndarray | None) -> None:
        """For `ld.global.nc`, which the assembler may move above a wait, and which may hit a stale line of L1."""
        shadow, launch = self.region.shadow, self.threads.wave.launch
        if shadow is None or shadow.latest_write < launch.floor:
            return
        stamps = shadow.writes_at(self) & ~(BY_AGENT | PENDING)
        changed = (stamps >= launch.floor).repeat(shadow.granule, axis=1)
        if (changed := changed if used is None else changed & used).any():
            position, byte = divmod(int(changed.argmax()), self.size)
            site = launch.timeline.site(int(stamps[position, byte // shadow.granule]))
            raise self.threads.fault(
                position,
                f"stale read: {self.describe(position, byte)} is loaded as a constant, but this launch wrote it at "
                f"{site.location}. No fence orders such a load: read it with __ldcg, or through a volatile pointer",
            )

    def forget(self) -> None:
        """Count the bytes as never written."""
        assert self.region.shadow is not None
        self.region.shadow.table("write", self.size)[self.index] = 0

    def read(
        self,
        site: Instruction,
        *,
        strong: bool = False,
        used: np.ndarray | None = None,
        may_be_unwritten: bool = False,
        agent: int | np.ndarray | None = None,
        pending: bool = False,
    ) -> np.ndarray:
        """Read. `used` masks the bytes that matter. If `pending`, they are unwritable until `finish_read`."""
        shadow = self.region.shadow
        if shadow is not None:
            if not may_be_unwritten:
                self.check_written(used)
            if self.region.owner != "thread":
                floor, (actors, mark) = self._floor(), self._stamp(site, strong, agent)
                if conflict := shadow.conflict_with_read(self, floor, mark, used):
                    raise self._race("read", conflict)
                if pending:
                    shadow.hold(self, 1, mark)
                else:
                    shadow.note_read(self, floor, actors, mark)
        return self.peek()

    def write(
        self,
        site: Instruction,
        values: np.ndarray,
        *,
        strong: bool = False,
        agent: int | np.ndarray | None = None,
        pending: bool = False,
    ) -> None:
        """Write. If `pending`, the bytes are unreadable and unwritable until `finish_write`."""
        values = self.threads.full(values)
        self.claim(site, None if pending or agent is not None else values, strong=strong, agent=agent, pending=pending)
        wave, data = self.threads.wave, values.tobytes()
        wave.version += not wave.runs_long or self.peek().tobytes() != data
        self.poke(values)
        if not strong and self.region.owner != "thread" and (kept := self.peek()).tobytes() != data:
            loser = int((kept.view(np.uint8) != values.view(np.uint8)).argmax()) // self.size
            winner = np.flatnonzero(self.index == self.index[loser])[-1]
            stamp = int(self.threads.actor[winner]) | self.threads.wave.launch.timeline.tick(site)
            raise self._race("write", (loser, stamp, "write"))

    def claim(
        self,
        site: Instruction,
        values: np.ndarray | None = None,
        *,
        strong: bool = False,
        agent: int | np.ndarray | None = None,
        pending: bool = False,
    ) -> None:
        """Check and record a write, without making it."""
        shadow = self.region.shadow
        if shadow is None:
            raise self.threads.fault(0, f"write to {self.describe(0)}, which is read-only")
        if self.region.owner == "thread":
            shadow.note_write(self, self.threads.ids, 1)
            return
        actors, mark = self._stamp(site, strong, agent)
        if conflict := shadow.conflict_with_write(self, self._floor(), mark, values):
            raise self._race("write", conflict)
        shadow.note_write(self, actors, mark | PENDING if pending else mark)

    def finish_read(self, site: Instruction) -> None:
        """End a pending read. It becomes an ordinary read, made now."""
        if shadow := self.region.shadow:
            shadow.hold(self, -1)
            shadow.note_read(self, self._floor(), *self._stamp(site, False, None))

    def finish_write(self, site: Instruction, agent: int | np.ndarray | None = None) -> None:
        """End a pending write. It becomes an ordinary write, made now."""
        assert self.region.shadow is not None
        self.region.shadow.note_write(self, *self._stamp(site, False, agent))

    def _floor(self) -> int:
        """Return the least stamp that could be unordered with this access."""
        wave = self.threads.wave
        return wave.clocks.settled if self.region.owner == "block" else wave.launch.floor

    def _stamp(self, site: Instruction, strong: bool, agent: int | np.ndarray | None) -> tuple[np.ndarray, int]:
        c = self.threads
        mark = c.wave.launch.timeline.tick(site) | (STRONG if strong else 0)
        if agent is None:
            return c.actor, mark
        return c.actor & ~COLUMN | c.wave.clocks.agent_column(agent), mark | BY_AGENT

    def describe(self, position: int, byte: int = 0) -> str:
        region = self.region
        return region.describe(
            int(self.index[position]) * self.size % region.stride + byte - region.start + region.origin
        )

    def _race(self, verb: str, conflict: Conflict | tuple[int, int, str]) -> ThreadFault:
        position, stamp, earlier = conflict
        launch, place = self.threads.wave.launch, self.describe(position)
        site = launch.timeline.site(stamp)
        if stamp >= BY_AGENT:
            cause = f"the asynchronous {earlier} at {site.location} (`{site.opcode}`) has not been waited for"
        else:
            cause = f"nothing orders it after the {earlier} at {site.location} by {launch.describe_actor(stamp)}"
        memory = "shared" if self.region.owner == "block" else "global"
        return self.threads.fault(position, f"race in {memory} memory: {verb} of {place}, but {cause}")


def locate(c: Cohort, space: str, pointers: Pointers | np.ndarray, size: int, verb: str, offset: int = 0) -> list[Span]:
    """Check the bounds and alignment of an access, and return a span for each region that it touches.

    `space` is "" for generic addresses, and `verb` is "read" or "write", for messages.
    """
    if not isinstance(pointers, Pointers):
        pointers = Pointers(pointers)
    low, high = pointers.low + offset, pointers.high + offset + size
    region, window = c.wave.find_region(space, low)
    if (
        region is None
        or low - window < region.start
        or high - window > region.end
        or (pointers.bits | offset) & size - 1
    ):
        return _locate_each(c, space, c.full(pointers.values + offset), size, verb)
    shift = size.bit_length() - 1
    index = pointers.indices.get((region, size))
    if index is None:
        index = pointers.values
        if region.owner != "grid":
            index = index + (c.slot if region.owner == "block" else c.ids) * region.stride
        elif region.shadow is not None:
            index = c.full(index)
        index = pointers.indices[region, size] = index >> shift
    span = Span(region, c, index + (offset - window - region.origin >> shift), size, low - window, high - window)
    if region.gaps is not None:
        inside = region.gaps.view(RAW[size]).take(span.index).view(np.uint8)
        if np.count_nonzero(inside) < len(inside):
            position = int(inside.argmin()) // size
            place = region.describe(int(pointers.values[position % len(pointers.values)]) + offset - region.start)
            raise c.fault(position, f"out of bounds: {size}-byte {verb} at {place} reaches between its elements")
    return [span]


def _locate_each(c: Cohort, space: str, addresses: np.ndarray, size: int, verb: str) -> list[Span]:
    spans = []
    remaining = np.arange(c.size)
    while len(remaining):
        position, address = int(remaining[0]), int(addresses[remaining[0]])
        region, window = c.wave.find_region(space, address)
        if region is None:
            where = f"{space or 'generic'} address {address % (1 << 64):#x}"
            raise c.fault(position, f"out of bounds: {size}-byte {verb} at {where}, which is in no array")
        within = addresses[remaining] - window
        inside = (within >= region.start) & (within <= region.end - size)
        if not inside[0]:
            place = region.describe(address - window - region.start)
            raise c.fault(position, f"out of bounds: {size}-byte {verb} at {place}, which has {region.extent()}")
        if np.count_nonzero(misaligned := inside & (within & size - 1 != 0)):
            place = region.describe(int(within[misaligned.argmax()]) - region.start)
            message = f"misaligned address: {size}-byte {verb} at {place} is not on a multiple of {size}"
            raise c.fault(int(remaining[misaligned.argmax()]), message)
        pick, remaining = remaining[inside], remaining[~inside]
        spans += locate(c.subset(pick), space, addresses[pick], size, verb)
        spans[-1].pick = pick
    return spans


def gather(c: Cohort, spans: list[Span], parts: list[np.ndarray]) -> np.ndarray:
    """Join a value for each span into one for the cohort."""
    if spans[0].pick is None:
        return parts[0]
    values = np.empty(c.size, parts[0].dtype)
    for span, part in zip(spans, parts, strict=True):
        values[span.pick] = part
    return values


def share(span: Span, values: np.ndarray) -> np.ndarray:
    """Return a span's part of a value for the cohort."""
    return values if span.pick is None or len(values) == 1 else values.take(span.pick, axis=0)
