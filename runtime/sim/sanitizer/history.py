"""Stamps, which say who made an access and when, and what a launch remembers from one wave to the next.

Time counts memory instructions. From its lowest bit, a stamp has the actor, the scope if the access is atomic or
volatile, the time, and two flags for asynchronous accesses.
"""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.wave import ACTOR, ACTOR_BITS, COLUMN, COLUMN_BITS
from opspec.runtime.sim.ptx.syntax import Instruction
from opspec.runtime.sim.reports import NotSimulated

WEAK, CTA, CLUSTER, GPU = range(4)  # scopes; with one GPU, the system's is the same as the GPU's
BLOCK = ACTOR >> COLUMN_BITS
SCOPE = GPU << ACTOR_BITS
TIME_SHIFT = ACTOR_BITS + 2
TIME = (1 << 27) - 1
BY_AGENT = 1 << 61
PENDING = 1 << 62  # unordered with everything, until it is waited for


def time_of(stamps: np.ndarray) -> np.ndarray:
    return stamps >> TIME_SHIFT & TIME


def block_of(stamps: np.ndarray) -> np.ndarray:
    """Return the place in the launch of each stamp's block."""
    return (stamps & ACTOR) >> COLUMN_BITS


class Timeline:
    """The instruction that ran at each time. It spans all the launches on one `Memory`."""

    def __init__(self) -> None:
        self.sites: list[Instruction | None] = [None]
        self.launches: list[int] = []  # the least stamp of each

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

    def check_room(self) -> None:
        if self.now > TIME // 2:
            raise NotSimulated(f"The call has run {TIME // 2:,} memory instructions, which is the simulator's limit.")


class Releases:
    """What blocks have published of their own accesses: each release is a time for every thread of one block.

    A set of releases is an integer with a bit for each, so sets are cheap to join and to pass from flag to flag.
    """

    def __init__(self, blocks: int) -> None:
        self.count = 0
        self._latest = np.full(min(blocks, BLOCK + 1), -1)  # by block
        self._previous = np.zeros(0, np.int64)  # by release: the one before it from the same block
        self._made = np.zeros(0, np.int32)
        self._times = np.zeros((0, 0), np.int32)

    def add(self, block: int, times: np.ndarray, now: int) -> int:
        """Return the new release's number."""
        number = self.count
        if number == len(self._previous):
            room = max(2 * number, 64)
            self._previous, self._made = np.resize(self._previous, room), np.resize(self._made, room)
            self._times = np.resize(self._times, (room, len(times)))
        self._previous[number], self._made[number], self._times[number] = self._latest[block], now, times
        self._latest[block], self.count = number, number + 1
        return number

    def times(self, numbers: list[int]) -> np.ndarray:
        return self._times[numbers].max(axis=0)

    def cover(self, known: int, stamps: np.ndarray) -> np.ndarray:
        """Mask the accesses of this launch that some release in the set comes after."""
        covered = np.zeros(len(stamps), bool)
        if not known:
            return covered
        bits = np.unpackbits(np.frombuffer(known.to_bytes(self.count // 8 + 1, "little"), np.uint8), bitorder="little")
        time, column = time_of(stamps), stamps & COLUMN
        open_, numbers = np.arange(len(stamps)), self._latest.take(block_of(stamps), mode="clip")
        while np.count_nonzero(going := (numbers >= 0) & (self._made[numbers] >= time[open_])):
            open_, numbers = open_[going], numbers[going]
            found = covered[open_] = (bits[numbers] != 0) & (self._times[numbers, column[open_]] >= time[open_])
            open_, numbers = open_[~found], self._previous[numbers[~found]]
        return covered


class History:
    """Stamps below `start` are from earlier launches. Those below `floor` are ordered before all of this one."""

    def __init__(self, timeline: Timeline, blocks: int, pdl: bool) -> None:
        self.timeline, self.pdl = timeline, pdl
        self.start = timeline.now + 1 << TIME_SHIFT
        self.is_first = not timeline.launches
        self.floor = timeline.launches[-1] if pdl and timeline.launches else self.start
        timeline.launches.append(self.start)
        self.releases = Releases(blocks)
        self.proxy_fenced: dict[tuple[str, int], np.ndarray] = {}  # by state space and block: a time for each thread
