"""Release and acquire patterns, as PTX's memory model has them.

A fence covers what its thread has done and seen. A later strong write leaves that on its own location, for each
audience that both their scopes reach: the block, the cluster and the GPU. Atomics add to what a location holds, and
stores replace it. A strong read observes what its scope reaches, and only an acquire makes that safe to use.

PTX wants the fence and the flag's access in one thread. GPUs also honour a barrier between them, and so does this.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.syntax import members
from opspec.runtime.sim.sanitizer.clocks import Clocks, Knowledge
from opspec.runtime.sim.sanitizer.history import BLOCK, CLUSTER, CTA, GPU
from opspec.runtime.sim.sanitizer.place import Place

_REMEMBERED_READS = 64


class _FlagRead(NamedTuple):
    place: Place
    time: int


def _is_repeat(a: Place, b: Place) -> bool:
    """Tell whether two accesses are trips of one polling loop."""
    return a.site is b.site and np.array_equal(a.index, b.index) and np.array_equal(a.threads.ids, b.threads.ids)


class Flags:
    """The fences and flags of one wave."""

    def __init__(self, wave: Wave) -> None:
        self.clocks, self.first, self.cluster_size = wave.state(Clocks), wave.first, wave.launch.cluster_size
        self.scopes = (CTA, CLUSTER, GPU) if self.cluster_size > 1 else (CTA, GPU)
        self.fenced: dict[int, np.ndarray] = {}  # by scope, a sync object for each block
        self.own_releases = [0] * len(wave.blocks)  # by slot
        self.last_read = np.zeros(len(wave.blocks), np.int64)  # by slot: when the block last read a flag
        self._reads: deque[_FlagRead] = deque(maxlen=_REMEMBERED_READS)
        self._numbers: dict[tuple[int, bytes], int] = {}

    def fence(self, c: Cohort, scope: int, *, acquires: bool, releases: bool) -> None:
        clocks = self.clocks
        if acquires and clocks.knows_anything:
            for warp in c.warps.tolist():
                known = clocks.knowledge(clocks.rows[warp])
                self.acquire(warp, known.cta | known.cluster * (scope >= CLUSTER) | known.gpu * (scope == GPU))
        for level in self.scopes if releases else ():
            if level <= scope:
                if level not in self.fenced:
                    self.fenced[level] = clocks.new_objects()
                clocks.release(c, self.fenced[level])

    def acquire(self, warp: int, releases: int) -> None:
        """Releases from the warp's own block go straight into its clock."""
        clocks = self.clocks
        if fresh := releases & ~clocks.knowledge(clocks.rows[warp]).acquired:
            clocks.learn(warp, Knowledge(acquired=fresh))
            if own := fresh & self.own_releases[warp // clocks.warps_per_block]:
                row = clocks.rows[warp, : clocks.actors]
                np.maximum(row, clocks.history.releases.times(members(own)), out=row)

    def message(self, slot: int, row: np.ndarray, scope: int = GPU) -> int:
        """Return the set of releases that says all that is in a clock of this block."""
        clocks, known = self.clocks, self.clocks.knowledge(row)
        times = row[: clocks.actors]
        if (key := (slot, times.tobytes())) not in self._numbers:
            self._numbers[key] = clocks.history.releases.add(slot + self.first & BLOCK, times, clocks.timeline.now)
            self.own_releases[slot] |= 1 << self._numbers[key]
        return 1 << self._numbers[key] | (known.acquired if scope == CTA else known.observed)

    def fenced_part(self, slot: int, row: np.ndarray, scope: int) -> np.ndarray:
        """Return what a relaxed arrival with this clock releases."""
        fenced = self.fenced.get(scope if scope in self.scopes else CTA)
        return np.zeros_like(row) if fenced is None else np.minimum(row, fenced[slot])

    def access(
        self, place: Place, scope: int, *, reads: bool, writes: bool, acquires: bool = False, polls: bool = True
    ) -> None:
        """Record a strong access that has just been made. Unless it `polls`, its value is taken as data."""
        c, held = place.threads, place.region.flags
        if reads and polls:
            self._note_read(place)
        publishes = writes and bool(self.fenced)
        if not publishes and not (reads and held):
            return
        messages = self._messages(c, scope) if publishes else {}
        for warp, offset in dict.fromkeys(zip(c.warp.tolist(), (place.index * place.size).tolist(), strict=True)):
            for byte in range(offset, offset + place.size) if reads else ():
                if byte in held:
                    self._observe(warp, held[byte], scope, acquires)
            for audience, message in messages.get(warp, ()):
                flag = held.setdefault(offset, {})
                flag[audience] = flag.get(audience, 0) | message

    def has_read(self, place: Place, positions: np.ndarray, offsets: np.ndarray, since: np.ndarray | int) -> np.ndarray:
        """Tell whether each thread's block has read the byte as a flag since that time."""
        found, slots = np.zeros(len(positions), bool), place.threads.slot[positions]
        for read, time in self._reads:
            if read.region is place.region:
                keys = read.index * len(self.last_read) + read.threads.slot
                found |= (since <= time) & np.isin(offsets // read.size * len(self.last_read) + slots, keys)
        return found

    def _note_read(self, place: Place) -> None:
        reads, now = self._reads, self.clocks.timeline.now
        if reads and _is_repeat(reads[-1].place, place):
            reads.pop()
        reads.append(_FlagRead(place, now))
        self.last_read[place.threads.slot] = now

    def _audience(self, slot: int, scope: int) -> tuple[int, int]:
        block = slot + self.first
        return scope, block if scope == CTA else block // self.cluster_size if scope == CLUSTER else 0

    def _messages(self, c: Cohort, scope: int) -> dict[int, list[tuple[tuple[int, int], int]]]:
        """Return what each warp publishes, with its audience."""
        clocks, found = self.clocks, dict[int, list[tuple[tuple[int, int], int]]]()
        seen = clocks.rows.take(c.warps, axis=0)
        seen[c.warps.searchsorted(c.warp), c.tid] = clocks.timeline.now
        slots = c.warps // clocks.warps_per_block
        for level, fenced in self.fenced.items():
            if level <= scope:
                rows = np.minimum(seen, fenced[slots])
                for position in np.flatnonzero(rows.any(axis=1)).tolist():
                    slot, warp = int(slots[position]), int(c.warps[position])
                    item = self._audience(slot, level), self.message(slot, rows[position], level)
                    found.setdefault(warp, []).append(item)
        return found

    def _observe(self, warp: int, flag: dict[tuple[int, int], int], scope: int, acquires: bool) -> None:
        slot = warp // self.clocks.warps_per_block
        cta, cluster, gpu = (
            flag.get(self._audience(slot, level), 0) if level <= scope else 0 for level in (CTA, CLUSTER, GPU)
        )
        if acquires:
            self.acquire(warp, cta | cluster | gpu)
        else:
            self.clocks.learn(warp, Knowledge(0, cta, cluster, gpu))
