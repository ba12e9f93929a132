"""Checked reads and writes."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.wave import ACTOR_BITS
from opspec.runtime.sim.ptx.syntax import RAW
from opspec.runtime.sim.sanitizer import races
from opspec.runtime.sim.sanitizer.equal_stores import CHANGED, EqualStore
from opspec.runtime.sim.sanitizer.history import BY_AGENT, GPU, PENDING, SCOPE, WEAK
from opspec.runtime.sim.sanitizer.place import Place
from opspec.runtime.sim.sanitizer.shadow import Shadow


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize <= 8:
        return a == b.view(a.dtype)
    same = a.view(RAW[8]) == np.ascontiguousarray(b).view(RAW[8])
    return same[::2] & same[1::2] if a.itemsize == 16 else np.asarray(same.reshape(len(a), -1).all(axis=1))


class Span(Place):
    """`pick` says where the threads are in the cohort that was given to `locate`, or is None if they are all of it.

    A `scope` makes an access strong. One with an `agent`, from `Clocks.agent`, is checked as the thread's own but
    recorded as the agent's: it is ordered before only those who acquire that agent's column.
    """

    pick: np.ndarray | None = None

    def subset(self, pick: np.ndarray) -> Span:
        threads = self.threads.subset(pick)
        return Span(self.region, threads, self.site, self.index.take(pick), self.size, self.low, self.high)

    def unwritten_bytes(self) -> np.ndarray | None:
        """Mask the bytes that were never written, as [thread, byte], or return None if there are none."""
        shadow = self.region.shadow
        if shadow is None or shadow.initialised:
            return None
        seen = shadow.writes_at(self.index, self.size)
        return None if np.count_nonzero(seen) == seen.size else (seen == 0).repeat(shadow.granule, axis=1)

    def check_written(self, used: np.ndarray | None = None) -> None:
        missing = self.unwritten_bytes()
        if missing is not None and (missing := missing if used is None else missing & used).any():
            position, byte = divmod(int(missing.argmax()), self.size)
            self.report(position, "unwritten", f"read of {self.describe(position, byte)}, which was never written")

    def check_constant(self, used: np.ndarray | None) -> None:
        """For `ld.global.nc`, which the assembler may move above a wait, and which may hit a stale line of L1."""
        shadow, start = self.region.shadow, self.clocks.history.start
        if shadow is None or shadow.latest_write < start:
            return
        stamps = shadow.writes_at(self.index, self.size) & ~(BY_AGENT | PENDING)
        changed = (stamps >= start).repeat(shadow.granule, axis=1)
        if (changed := changed if used is None else changed & used).any():
            position, byte = divmod(int(changed.argmax()), self.size)
            other = self.clocks.timeline.site(int(stamps[position, byte // shadow.granule]))
            message = (
                f"stale read: {self.describe(position, byte)} is loaded as a constant, but this launch wrote it at "
                f"{other.location}. No fence orders such a load: read it with __ldcg, or through a volatile pointer"
            )
            self.report(position, "stale", message, other)

    def forget(self) -> None:
        """Count the bytes as never written."""
        if self.region.shadow is not None:
            self.region.shadow.table("write", self.size)[self.index] = 0

    def read(
        self,
        *,
        scope: int = WEAK,
        used: np.ndarray | None = None,
        may_be_unwritten: bool = False,
        agent: np.ndarray | None = None,
        pending: bool = False,
    ) -> np.ndarray:
        """Read. `used` masks the bytes that matter. If `pending`, they are unwritable until `finish_read`."""
        shadow = self.region.shadow
        if self.clocks.history.pdl:
            self._check_previous_call("read")
        if shadow is not None:
            if not may_be_unwritten:
                self.check_written(used)
            if self.region.owner != "thread":
                floor, (actors, mark) = self.floor, self._stamp(scope, agent)
                if shadow.latest_write >= floor:
                    seen = shadow.writes_at(self.index, self.size)
                    if used is not None:
                        seen = seen * used.reshape(-1, shadow.granule).any(axis=1)
                    if found := races.unordered(self, seen, floor, mark, are_reads=False):
                        races.judge(self, "read", "write", found)
                if pending:
                    shadow.hold(self.index, self.size, 1, self.threads.actor | mark)
                else:
                    shadow.note_read(self.low, self.high, self.size, self.index, actors, mark, floor)
        return self.peek()

    def write(
        self, values: np.ndarray, *, scope: int = WEAK, agent: np.ndarray | None = None, pending: bool = False
    ) -> None:
        """Write. If `pending`, the bytes are unreadable and unwritable until `finish_write`."""
        values, wave, shadow = self.threads.full(values), self.threads.wave, self.region.shadow
        unchanged = _equal(self.peek(), values)
        count = int(np.count_nonzero(unchanged))
        wave.version += not wave.runs_long or count < len(values)
        if shadow is None or self.region.owner == "thread":
            if self.claim():
                self.poke(values)
            return
        actors, mark = self._stamp(scope, agent)
        at_once = not pending and agent is None
        displaced = None
        if count and at_once:
            displaced = shadow.writes_at(self.index, self.size).max(axis=1)
            if not shadow.initialised:
                unchanged &= shadow.writes_at(self.index, self.size).all(axis=1)
            displaced[~unchanged] = CHANGED
        self._check_write(shadow, mark, unchanged if count and at_once else None, overwrites=True)
        stamps = actors | (mark | PENDING if pending else mark)
        shadow.note_write(self.index, self.size, stamps)
        self.poke(values)
        shared = self._check_simultaneous(shadow, stamps, values) if scope != GPU and agent is None else False
        if at_once and (count or shared):
            displaced = np.full(len(values), CHANGED) if displaced is None else displaced
            shadow.note_equal(EqualStore(self.size, self.index, actors, mark, displaced))
        if flags := self.region.flags:  # a store ends what earlier ones had published there
            for offset in flags.keys() & set((self.index * self.size).tolist()):
                del flags[offset]

    def claim(self, scope: int = WEAK, overwrites: bool = False) -> bool:
        """Check and record a write that the caller will make, and tell whether it may."""
        shadow = self.region.shadow
        if not self.region.writable:
            self.report(0, "read-only", f"write to {self.describe(0)}, which is read-only")
        elif shadow is not None and self.region.owner == "thread":
            shadow.note_write(self.index, self.size, self.threads.ids | 1)
        elif shadow is not None:
            actors, mark = self._stamp(scope, None)
            self._check_write(shadow, mark, None, overwrites)
            shadow.note_write(self.index, self.size, actors | mark)
            if scope != GPU:
                self._check_simultaneous(shadow, actors | mark, None)
        return self.region.writable

    def finish_read(self) -> None:
        """End a pending read. It becomes an ordinary read, made now."""
        if shadow := self.region.shadow:
            shadow.hold(self.index, self.size, -1)
            shadow.note_read(self.low, self.high, self.size, self.index, *self._stamp(WEAK, None), self.floor)

    def finish_write(self, agent: int | None = None) -> None:
        """End a pending write. It becomes an ordinary write, made now by the thread or by an agent of its block."""
        if shadow := self.region.shadow:
            actors, mark = self._stamp(WEAK, None if agent is None else self.clocks.agent(self.threads.slot, agent))
            shadow.note_write(self.index, self.size, actors | mark)

    def _stamp(self, scope: int, agent: np.ndarray | None) -> tuple[np.ndarray, int]:
        mark = self.clocks.timeline.tick(self.site) | scope << ACTOR_BITS
        return (self.threads.actor, mark) if agent is None else (agent, mark | BY_AGENT)

    def _check_write(self, shadow: Shadow, mark: int, unchanged: np.ndarray | None, overwrites: bool) -> None:
        """A write that `overwrites` drops what was there, so its order matters even if both writes are strong."""
        floor, index, size = self.floor, self.index, self.size
        if self.clocks.history.pdl:
            self._check_previous_call("write")
        if shadow.latest_write >= floor:
            seen = shadow.writes_at(index, size)
            if found := races.unordered(self, seen, floor, mark & ~SCOPE if overwrites else mark, are_reads=False):
                races.judge(self, "write", "write", found, unchanged)
        if "holds" in shadow.stamps and np.count_nonzero(holds := shadow.under("holds", index, size)):
            races.judge(self, "write", "read", races.listed(shadow.under("held", index, size), holds > 0, size))
        shadow.record_reads(floor, self.low, self.high)
        for name in ("read", "other read") if shadow.latest_read >= floor else ():
            if found := races.unordered(self, shadow.under(name, index, size), floor, mark, are_reads=True):
                races.judge(self, "write", "read", found, unchanged)

    def _check_simultaneous(self, shadow: Shadow, stamps: np.ndarray, values: np.ndarray | None) -> bool:
        """Check the threads of this write against each other, and tell whether any share an address."""
        table = shadow.table("write", self.size)
        winners = table.ravel().take(self.index * table.shape[1] if table.shape[1] > 1 else self.index)
        if winners.tobytes() == stamps.tobytes():
            return False
        if found := races.simultaneous(self, stamps & ~PENDING, winners & ~PENDING):
            races.judge(self, "write", "write", found, None if values is None else _equal(self.peek(), values))
        return True

    def _check_previous_call(self, verb: str) -> None:
        """What comes before a call's first launch is unknown, and may write any of the call's arrays."""
        early = self.clocks.overlaps_previous_launch(self.threads.warp)
        if self.clocks.history.is_first and self.region.is_argument and np.count_nonzero(early):
            access = f"{verb} of {self.describe(int(early.argmax()))} before `griddepcontrol.wait`"
            message = f"early access: {access}, which is wrong if the kernel before this call writes that array"
            self.threads.wave.launch.findings.note("pdl", self.site, message)
