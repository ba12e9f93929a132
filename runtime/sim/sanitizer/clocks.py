"""Happens-before, as vector clocks.

Every warp has a clock: a row that says up to what time it has seen each thread of its block. So threads release one
by one, and a warp acquires as a whole. A sync object, such as a barrier, is one more row, and syncing takes maxima.

After the threads' columns come:
- the agents, which stand for asynchronous hardware. No barrier advances one unless someone at it has waited for it;
- for each warp of the block, the number of the latest `Knowledge` that it has gained through a flag;
- whether anyone has run `griddepcontrol.wait`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import attrgetter, or_
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.wave import ACTOR, COLUMN, COLUMN_BITS, Wave
from opspec.runtime.sim.sanitizer.history import BLOCK, BY_AGENT, PENDING, TIME_SHIFT, History, block_of, time_of

AGENTS = 63
_COLUMN, _NOT_BY_AGENT, _TIME_SHIFT = map(np.array, (COLUMN, ~BY_AGENT, TIME_SHIFT))  # faster than Python's integers


class Knowledge(NamedTuple):
    """Sets of releases. A relaxed read of a flag only observes them, and a later fence of that scope acquires them."""

    acquired: int = 0
    cta: int = 0
    cluster: int = 0
    gpu: int = 0
    heard: int = 0  # points that other blocks are known to have passed, with or without their memory

    @property
    def observed(self) -> int:
        return self.acquired | self.cta | self.cluster | self.gpu

    @property
    def anything(self) -> int:
        return self.observed | self.heard


class Clocks:
    """The clocks of one wave."""

    def __init__(self, wave: Wave) -> None:
        self.history = wave.launch.part(History)
        self.timeline = self.history.timeline
        self.timeline.check_room()
        self.width, self.first, self.slots = wave.width, wave.first, len(wave.blocks)
        self.warps_per_block, self.clustered = self.width // 32, wave.launch.cluster_size > 1
        self.actors = self.width + AGENTS  # the columns that stamps name
        self.columns = self.actors + self.warps_per_block + 1
        self.rows = np.zeros((wave.size // 32, self.columns), np.int32)
        self.started = self.timeline.now
        self.settled = self.started + 1 << TIME_SHIFT  # in shared memory, smaller stamps are ordered before everyone
        self.barrier_times = np.full(self.slots, self.started)
        self._converged = np.zeros(len(self.rows), np.int32)
        self._knowledge = [Knowledge()]
        self._joined: dict[bytes, Knowledge] = {}

    def agent_column(self, agent: int | np.ndarray) -> int | np.ndarray:
        return self.width + agent

    def agent(self, slots: np.ndarray, agent: int | np.ndarray) -> np.ndarray:
        """Return the actor for an agent, a number below `AGENTS`, of each of these blocks."""
        return ((slots + self.first) << COLUMN_BITS | self.agent_column(agent)) & ACTOR

    def new_objects(self) -> np.ndarray:
        """Return a sync object for each block, to be indexed by slot."""
        return np.zeros((self.slots, self.columns), np.int32)

    def release(self, c: Cohort, objects: np.ndarray) -> None:
        """Put what the threads have done and seen into their blocks' objects."""
        slots, seen = c.warps // self.warps_per_block, self.rows.take(c.warps, axis=0)
        if np.count_nonzero(slots[1:] == slots[:-1]):  # several warps of a block
            rows = np.zeros(self.rows.shape, np.int32)
            rows[c.warps] = seen
            np.maximum(objects, rows.reshape(self.slots, -1, self.columns).max(axis=1), out=objects)
        else:
            objects[slots] = np.maximum(objects.take(slots, axis=0), seen)
        objects[c.slot, c.tid] = self.timeline.now

    def acquire(self, c: Cohort, objects: np.ndarray) -> None:
        """Let the threads' warps see what is in their blocks' objects."""
        self.rows[c.warps] = np.maximum(self.rows[c.warps], objects[c.warps // self.warps_per_block])

    def sync_blocks(self, slots: np.ndarray | slice, running: np.ndarray) -> None:
        """Record a barrier of all the threads of these blocks. `running` masks the blocks that have not exited."""
        blocks = self.rows.reshape(self.slots, -1, self.columns)
        blocks[slots, :, : self.width] = self.barrier_times[slots] = self.timeline.now
        blocks[slots, :, self.width :] = blocks[slots, :, self.width :].max(axis=1, keepdims=True)
        if not self.clustered:
            self.settled = int(self.barrier_times[running].min()) + 1 << TIME_SHIFT

    def sync_warps(self, c: Cohort) -> None:
        self.rows[c.warp, c.tid] = self.timeline.now

    def converge(self, c: Cohort) -> None:
        """Record a shuffle or the like. It orders no writes, but the warp's earlier reads have been made."""
        self._converged[c.warps] = self.timeline.now

    def await_previous_launch(self, c: Cohort) -> None:
        self.rows[c.warps, -1] = 1

    def overlaps_previous_launch(self, warps: np.ndarray) -> np.ndarray:
        return (self.rows[warps, -1] == 0) & self.history.pdl

    @property
    def knows_anything(self) -> bool:
        return len(self._knowledge) > 1

    def knowledge(self, row: np.ndarray) -> Knowledge:
        """Return all that a clock has learnt through flags."""
        numbers = row[self.actors : -1]
        if (key := numbers.tobytes()) not in self._joined:
            parts = [self._knowledge[number] for number in set(numbers.tolist())]
            self._joined[key] = Knowledge(*(reduce(or_, sets) for sets in zip(*parts, strict=True)))
        return self._joined[key]

    def learn(self, warp: int, news: Knowledge) -> bool:
        """Add to a warp's knowledge, and tell whether any of it was new."""
        known = self.knowledge(self.rows[warp])
        if (joined := Knowledge(*map(or_, known, news))) == known:
            return False
        self.rows[warp, self.actors + warp % self.warps_per_block] = len(self._knowledge)
        self._knowledge.append(joined)
        return True

    def unseen(self, stamps: np.ndarray, c: Cohort) -> np.ndarray:
        """Mask the accesses, a row for each thread and all from its own block, that its warp's clock has not seen."""
        columns, offsets = stamps & _COLUMN, (c.warp * self.columns)[:, None]
        columns += offsets if stamps.shape[1] == 1 else offsets.repeat(stamps.shape[1], axis=1)
        return (stamps & _NOT_BY_AGENT) >> _TIME_SHIFT > self.rows.take(columns).astype(np.int64)

    def in_own_block(self, stamps: np.ndarray, warps: np.ndarray) -> np.ndarray:
        slots = block_of(stamps) - self.first & BLOCK
        return (time_of(stamps) > self.started) & (slots == warps // self.warps_per_block)

    def ordered(self, stamps: np.ndarray, warps: np.ndarray, are_reads: bool) -> np.ndarray:
        """Tell whether each of other threads' accesses happens before what a warp does now."""
        time, column, inside = time_of(stamps), stamps & COLUMN, self.in_own_block(stamps, warps)
        ordered = inside & (time <= self.rows[warps, column * inside])
        if np.count_nonzero(ordered) < len(ordered):
            if are_reads and len(rest := np.flatnonzero(inside & ~ordered & (column < self.width))):
                ordered[rest] = self._read_by_a_known_warp(time[rest], column[rest] >> 5, warps[rest])
            earlier = time < self.history.start >> TIME_SHIFT
            ordered |= earlier & ~self.overlaps_previous_launch(warps)
            if self.knows_anything and len(rest := np.flatnonzero(~inside & ~earlier)):
                ordered[rest] = self.covered(stamps[rest], warps[rest], attrgetter("acquired"))
        return ordered & (stamps < PENDING)

    def covered(
        self, stamps: np.ndarray, warps: np.ndarray, part: Callable[[Knowledge], int], rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Tell whether each access comes before a release in some part of a warp's knowledge."""
        rows, covered = self.rows if rows is None else rows, np.zeros(len(stamps), bool)
        groups: dict[int, int] = {}
        group_of = np.zeros(len(rows), np.int64)
        for warp in np.unique(warps).tolist():
            group_of[warp] = groups.setdefault(part(self.knowledge(rows[warp])), len(groups))
        for known, group in groups.items():
            pick = np.flatnonzero(group_of[warps] == group)
            covered[pick] = self.history.releases.cover(known, stamps[pick])
        return covered

    def _read_by_a_known_warp(self, time: np.ndarray, warp_in_block: np.ndarray, warps: np.ndarray) -> np.ndarray:
        """Once a warp has converged after a read, any of its lanes can vouch for that read."""
        reader = warps - warps % self.warps_per_block + warp_in_block
        latest = self.rows[:, : self.width].reshape(len(self.rows), -1, 32).max(axis=2)[warps, warp_in_block]
        return (time <= self._converged[reader]) & ((reader == warps) | (time <= latest))


def clocks_of(c: Cohort) -> Clocks:
    return c.wave.state(Clocks)
