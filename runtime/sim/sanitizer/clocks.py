"""Happens-before, as vector clocks.

Time counts memory instructions. Each access leaves a stamp: its time and who made it. Every warp has a clock, a row
with a column for each thread of its block, which says up to what time it has seen that thread's accesses. So threads
release one by one, and a warp acquires as a whole. A sync object, such as a barrier, is one more row.

After the threads' columns comes the time of the warp's last acquire from other blocks, and then the agents: columns
for asynchronous hardware, which no barrier advances unless someone at it has waited for the agent.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from opspec.runtime.sim.engine.cohort import ACTOR_BITS, COLUMN_BITS, Cohort
from opspec.runtime.sim.ptx.syntax import Instruction

if TYPE_CHECKING:
    from opspec.runtime.sim.engine.wave import Wave

AGENTS = 63
ACTOR = (1 << ACTOR_BITS) - 1
COLUMN = (1 << COLUMN_BITS) - 1
BLOCK = ACTOR >> COLUMN_BITS
STRONG = 1 << ACTOR_BITS  # atomic or volatile: two such accesses never race
TIME_SHIFT = ACTOR_BITS + 1
TIME = (1 << 28) - 1
BY_AGENT = 1 << 61
PENDING = 1 << 62  # unordered with everything, until it is waited for
_COLUMN, _NOT_BY_AGENT, _TIME_SHIFT = map(np.array, (COLUMN, ~BY_AGENT, TIME_SHIFT))  # faster than Python's integers


class Timeline:
    """The instruction that ran at each time. It spans all the launches on one `Memory`."""

    def __init__(self) -> None:
        self.sites: list[Instruction | None] = [None]

    @property
    def now(self) -> int:
        return len(self.sites) - 1

    def tick(self, site: Instruction) -> int:
        """Advance, and return the new time in a stamp's position."""
        self.sites.append(site)
        return len(self.sites) - 1 << TIME_SHIFT

    def site(self, stamp: int) -> Instruction:
        site = self.sites[stamp >> TIME_SHIFT & TIME]
        assert site is not None
        return site


class Clocks:
    """The clocks of one wave."""

    def __init__(self, wave: Wave) -> None:
        self.timeline = wave.launch.timeline
        self.width, self.first, self.slots = wave.width, wave.first, len(wave.blocks)
        self.columns = self.width + 1 + AGENTS
        self.rows = np.zeros((wave.size // 32, self.columns), np.int32)
        self._launched = wave.launch.floor >> TIME_SHIFT
        self.started = self.timeline.now
        self.settled = self.started + 1 << TIME_SHIFT  # within a block, smaller stamps are ordered before everyone
        self._barrier_times = np.full(self.slots, self.started)
        self._converged = np.zeros(len(self.rows), np.int32)
        # By scope ("cta", "gpu"), block and thread: what a fence has covered, and what a flag has then published.
        self._fenced: dict[str, np.ndarray] = {}
        self._published: dict[str, np.ndarray] = {}
        self._retired = wave.launch.published

    def agent_column(self, agent: int | np.ndarray) -> int | np.ndarray:
        return self.width + 1 + agent

    def new_objects(self) -> np.ndarray:
        """Return a sync object for each block, to be indexed by slot."""
        return np.zeros((self.slots, self.columns), np.int32)

    def release(self, c: Cohort, objects: np.ndarray) -> None:
        """Put what the threads have done and seen into their blocks' objects."""
        slots, seen = c.warps // (self.width // 32), self.rows.take(c.warps, axis=0)
        if np.count_nonzero(slots[1:] == slots[:-1]):  # several warps of a block
            rows = np.zeros(self.rows.shape, np.int32)
            rows[c.warps] = seen
            np.maximum(objects, rows.reshape(self.slots, -1, self.columns).max(axis=1), out=objects)
        else:
            objects[slots] = np.maximum(objects.take(slots, axis=0), seen)
        objects[c.slot, c.tid] = self.timeline.now

    def acquire(self, c: Cohort, objects: np.ndarray) -> None:
        """Let the threads' warps see what is in their blocks' objects."""
        self.rows[c.warps] = np.maximum(self.rows[c.warps], objects[c.warps // (self.width // 32)])

    def sync_blocks(self, slots: np.ndarray | slice, running: np.ndarray) -> None:
        """Record a barrier of all the threads of these blocks. `running` masks the blocks that have not exited."""
        blocks = self.rows.reshape(self.slots, -1, self.columns)
        blocks[slots, :, : self.width] = self._barrier_times[slots] = self.timeline.now
        blocks[slots, :, self.width :] = blocks[slots, :, self.width :].max(axis=1, keepdims=True)
        self.settled = int(self._barrier_times[running].min()) + 1 << TIME_SHIFT

    def sync_warps(self, c: Cohort) -> None:
        self.rows[c.warp, c.tid] = self.timeline.now

    def converge(self, c: Cohort) -> None:
        """Record a shuffle or the like. It orders no writes, but the warp's earlier reads have been made."""
        self._converged[c.warps] = self.timeline.now

    def fence(self, c: Cohort, scope: str) -> None:
        for level in ("cta",) if scope == "cta" else ("cta", "gpu"):
            if level not in self._fenced:
                self._fenced[level], self._published[level] = self.new_objects(), self.new_objects()
            self.release(c, self._fenced[level])

    def signal(self, c: Cohort) -> None:
        """Record a strong write: it publishes what was fenced before it."""
        if self._fenced:
            seen = self.new_objects()
            self.release(c, seen)
            for level, published in self._published.items():
                np.maximum(published, np.minimum(seen, self._fenced[level]), out=published)

    def observe(self, c: Cohort, across_blocks: bool) -> None:
        """Record a strong read: it acquires what has been published."""
        if self._published:
            self.acquire(c, self._published["cta"])
        if across_blocks:
            self.rows[c.warps, self.width] = self.timeline.now

    def retire(self) -> None:
        """Keep one time for each block that published anything, for later waves."""
        if "gpu" in self._published:
            places = np.arange(self.first, self.first + self.slots) & BLOCK
            self._retired[places] = self._published["gpu"][:, : self.width].max(axis=1)

    def unseen(self, stamps: np.ndarray, c: Cohort) -> np.ndarray:
        """Mask the accesses, a row for each thread and all from its own block, that its warp's clock has not seen."""
        columns = stamps & _COLUMN
        columns += c.clock_offset if stamps.shape[1] == 1 else c.clock_offset.repeat(stamps.shape[1], axis=1)
        return (stamps & _NOT_BY_AGENT) >> _TIME_SHIFT > self.rows.take(columns).astype(np.int64)

    def ordered(self, stamps: np.ndarray, warps: np.ndarray, are_reads: bool) -> np.ndarray:
        """Tell whether each of other threads' accesses happens before what a warp does now."""
        time, column = stamps >> TIME_SHIFT & TIME, stamps & COLUMN
        block = (stamps & ACTOR) >> COLUMN_BITS
        slot = block - self.first & BLOCK
        resident = time > self.started
        inside = resident & (slot == warps // (self.width // 32))
        ordered = inside & (time <= self.rows[warps, column])
        if np.count_nonzero(ordered) < len(ordered):
            if are_reads and len(rest := np.flatnonzero(inside & ~ordered & (column < self.width))):
                ordered[rest] = self._read_by_a_known_warp(time[rest], slot[rest], column[rest] >> 5, warps[rest])
            published = self._retired.take(block, mode="clip") * ~resident
            if "gpu" in self._published:
                published[resident] = self._published["gpu"][slot[resident], column[resident]]
            ordered |= ~inside & (time <= published) & (time <= self.rows[warps, self.width])
        return ordered & (stamps < PENDING) | (time < self._launched)

    def _read_by_a_known_warp(
        self, time: np.ndarray, slot: np.ndarray, warp_in_block: np.ndarray, warps: np.ndarray
    ) -> np.ndarray:
        """Once a warp has converged after a read, any of its lanes can vouch for that read."""
        reader = slot * (self.width // 32) + warp_in_block
        latest = self.rows[:, : self.width].reshape(len(self.rows), -1, 32).max(axis=2)[warps, warp_in_block]
        return (time <= self._converged[reader]) & ((reader == warps) | (time <= latest))
