"""The state of mbarriers: phases, arrivals and transaction counts.

A copy's bytes are counted as late as they can be, when a thread would otherwise have to wait for them. Each barrier is
an agent of the race detector, so what its copies write can be read only by those who have waited for that phase.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.findings import ThreadFault
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.syntax import Instruction
from opspec.runtime.sim.sanitizer.access import locate
from opspec.runtime.sim.sanitizer.clocks import AGENTS, Clocks, Knowledge
from opspec.runtime.sim.sanitizer.flags import Flags
from opspec.runtime.sim.sanitizer.history import CLUSTER, CTA, TIME_SHIFT
from opspec.runtime.sim.sanitizer.span import Span

WARPGROUP_AGENTS = 8  # the first agents are the warpgroups' tensor cores
MAX_COUNT = (1 << 20) - 1
_VALID = np.array([0x7FF7_6D62_7FF7_6D62], np.uint64)  # what a barrier's own 8 bytes hold
Positions = np.ndarray | slice


class Mbarrier:
    """The barrier at one address, in every block of a wave. Arrays are by slot."""

    def __init__(self, wave: Wave, name: str, agent: int) -> None:
        self.wave, self.clocks, self.name, self.agent = wave, wave.state(Clocks), name, agent
        self._counters = np.zeros((9, len(wave.blocks)), np.int64)
        self.phase, self.expected, self.pending = self._counters[:3]
        self.announced, self.copied, self.in_flight = self._counters[3:6]  # bytes, in this phase
        self.needed, self.observed, self.issuer = self._counters[6:]  # phases that must be, and were, waited for
        self.gathering, self.released = self.clocks.new_objects(), self.clocks.new_objects()
        self.messages, self.delivered = np.zeros((2, len(wave.blocks)), object)  # likewise, releases from other blocks
        self.init_stamp = 0
        self._announcements: dict[Instruction, None] = {}
        self._copies: dict[Instruction, None] = {}

    def init(self, at: Span, counts: np.ndarray) -> None:
        if np.count_nonzero(wrong := (counts < 1) | (counts > MAX_COUNT)):
            message = f"an mbarrier for {counts[wrong.argmax()]} arrivals: expected 1 to {MAX_COUNT}"
            raise at.threads.fault(wrong, "mbarrier", message)
        self._counters[:, at.slots] = self.gathering[at.slots] = self.released[at.slots] = 0
        self.expected[at.slots] = self.pending[at.slots] = counts
        self.init_stamp = self.clocks.timeline.now << TIME_SHIFT

    def announce(self, at: Span, sizes: np.ndarray) -> None:
        np.add.at(self.announced, at.slots, sizes)
        self._announcements[at.site] = None
        if np.count_nonzero(over := (self.announced - self.copied)[at.slots] > MAX_COUNT):
            raise at.threads.fault(
                over, "mbarrier", f"wrong byte count: an mbarrier can expect at most {MAX_COUNT} bytes"
            )

    def deliver(self, at: Span, sizes: np.ndarray) -> None:
        np.add.at(self.copied, at.slots, sizes)
        self._copies[at.site] = None

    def start_copy(self, at: Span, sizes: np.ndarray) -> None:
        """Count a copy whose writes have just been recorded under this barrier's agent."""
        slots = at.slots
        np.add.at(self.in_flight, slots, sizes)
        self.needed[slots], self.issuer[slots] = self.phase[slots] + 1, at.threads.ids
        self._copies[at.site] = None
        self.release(at)
        self.release_agent(at)

    def release(self, at: Span, fenced_only: bool = False) -> None:
        """Pass what the threads have done on to those who wait for this phase."""
        c, hosts = at.threads, at.slots
        if not fenced_only and not (self.clocks.clustered and np.count_nonzero(hosts != c.slot)):
            self.clocks.release(c, self.gathering)
            return
        flags, seen = self.wave.state(Flags), self.clocks.new_objects()
        self.clocks.release(c, seen)
        for slot, host in dict.fromkeys(zip(c.slot.tolist(), hosts.tolist(), strict=True)):
            row = flags.fenced_part(slot, seen[slot], CTA if slot == host else CLUSTER) if fenced_only else seen[slot]
            if slot == host:
                np.maximum(self.gathering[slot], row, out=self.gathering[slot])
            else:
                self.messages[host] |= flags.message(slot, row)

    def release_agent(self, at: Span) -> None:
        self.gathering[at.slots, self.clocks.agent_column(self.agent)] = self.clocks.timeline.now

    def arrive(self, at: Span, counts: np.ndarray) -> None:
        before, slots = self.pending.copy(), at.slots
        np.subtract.at(self.pending, slots, counts)
        if np.count_nonzero(over := self.pending[slots] < 0):
            slot = slots[over.argmax()]
            if before[slot]:
                cause = f"too many arrivals: {before[slot] - self.pending[slot]} where it awaits {before[slot]} more"
            elif self.announced[slot] == self.copied[slot] + self.in_flight[slot]:
                cause = f"stage reused too early: nobody has waited for the copies at {_places(self._copies)}"
            else:
                cause = self._wrong_count(slot)
            phase = f"phase {self.phase[slot]} of {self.name} takes {self.expected[slot]} in all"
            raise at.threads.fault(over, "mbarrier", f"{cause}; {phase}")

    def advance(self) -> None:
        """End the phase wherever all its arrivals and bytes have come."""
        self.wave.version += 1
        ended = (self.pending == 0) & (self.expected > 0) & (self.announced == self.copied) & (self.in_flight == 0)
        if np.count_nonzero(ended):
            self.phase += ended
            self.pending[ended], self.released[ended] = self.expected[ended], self.gathering[ended]
            self.delivered[ended] = self.messages[ended]
            self.announced[ended] = self.copied[ended] = 0

    def test(self, c: Cohort, parity: np.ndarray, acquires: bool) -> np.ndarray:
        """Tell each thread whether the latest phase of its parity has ended."""
        ended = (self.phase[c.slot] ^ parity) & 1 == 1
        if np.count_nonzero(landing := ~ended & (self.in_flight[c.slot] > 0)):
            slots = c.slot[landing]
            self.copied[slots] += self.in_flight[slots]
            self.in_flight[slots] = 0
            if np.count_nonzero(excess := landing & ((self.pending == 0) & (self.copied > self.announced))[c.slot]):
                raise c.fault(excess, "mbarrier", self._wrong_count(c.slot[excess.argmax()]))
            self.advance()
            ended = (self.phase[c.slot] ^ parity) & 1 == 1
        if count := np.count_nonzero(ended):
            passing = c if count == c.size else c.subset(np.flatnonzero(ended))
            self.observed[passing.slot] = self.phase[passing.slot]
            self._acquire(passing, acquires)
        return ended

    def _acquire(self, c: Cohort, acquires: bool) -> None:
        """A relaxed wait only observes, and leaves the rest to a fence."""
        if acquires:
            self.clocks.acquire(c, self.released)
        for warp in c.warps.tolist() if self.clocks.clustered or not acquires else ():
            flags, slot = self.wave.state(Flags), warp // self.clocks.warps_per_block
            if acquires:
                flags.acquire(warp, self.delivered[slot])
            else:
                own = flags.message(slot, self.released[slot], CTA)
                self.clocks.learn(warp, Knowledge(cta=own, cluster=self.delivered[slot]))

    def check_waited(self) -> None:
        if np.count_nonzero(abandoned := self.needed > self.observed):
            message = f"missing wait: the block ended, but nobody waited for the copies at {_places(self._copies)}"
            raise ThreadFault("wait", message, int(self.issuer[abandoned.argmax()]))

    def explain(self, slot: int) -> str | None:
        """Say what about this barrier could have caused a deadlock."""
        pending, expected = self.pending[slot], self.expected[slot]
        if pending == 0 and self.announced[slot] != self.copied[slot] + self.in_flight[slot]:
            return self._wrong_count(slot)
        if (missed := self.phase[slot] - self.observed[slot]) > 1:
            return f"missing wait: {missed} phases of {self.name} have ended since anyone waited for one"
        if 0 < pending < expected:
            return f"phase {self.phase[slot]} of {self.name} has had {expected - pending} of its {expected} arrivals"
        return None

    def _wrong_count(self, slot: int) -> str:
        announced = f"{self.announced[slot]} bytes (announced at {_places(self._announcements)})"
        copied = f"{self.copied[slot] + self.in_flight[slot]} (issued at {_places(self._copies)})"
        return f"wrong byte count: {self.name} expects {announced}, but its copies bring {copied}"


def _places(sites: dict[Instruction, None]) -> str:
    return " and ".join(dict.fromkeys(str(site.location) for site in sites)) or "no line"


class Mbarriers:
    """A wave's barriers, by shared address."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.at: dict[int, Mbarrier] = {}

    def create(self, span: Span) -> Mbarrier:
        span.write(_VALID)
        if span.low not in self.at:
            name = f"the mbarrier at {span.region.describe(span.low - span.region.start)}"
            agent = WARPGROUP_AGENTS + len(self.at) % (AGENTS - WARPGROUP_AGENTS)
            self.at[span.low] = Mbarrier(self.wave, name, agent)
        return self.at[span.low]

    def find(self, span: Span) -> Mbarrier:
        barrier = self.at.get(span.low)
        if np.count_nonzero(invalid := span.peek() != _VALID) or barrier is None:
            place = span.region.describe(span.low - span.region.start)
            raise span.threads.fault(
                invalid, "mbarrier", f"there is no mbarrier at {place}: it was not initialised, or overwritten"
            )
        if barrier.init_stamp >= span.clocks.settled:
            span.read()
        return barrier

    def finish(self) -> None:
        for barrier in self.at.values():
            barrier.check_waited()

    def explain(self, slot: int) -> list[str]:
        return [note for barrier in self.at.values() if (note := barrier.explain(slot))]


def by_value(c: Cohort, values: np.ndarray) -> Iterator[tuple[int, Cohort, Positions]]:
    """Yield each distinct value, with its threads and their positions."""
    if len(values) == 1 or not np.count_nonzero(values != values[0]):
        yield int(values[0]), c, slice(None)
        return
    for value in np.unique(values).tolist():
        pick = np.flatnonzero(values == value)
        yield value, c.subset(pick), pick


def locate_barriers(
    c: Cohort, site: Instruction, space: str, addresses: np.ndarray
) -> Iterator[tuple[Span, Positions]]:
    """Yield the 8 bytes of each barrier that the threads name, and those threads' positions."""
    for address, threads, positions in by_value(c, addresses):
        (span,) = locate(threads, site, space, np.array([address]), 8, "read")
        if span.region.owner != "block":
            raise threads.fault(0, "mbarrier", f"an mbarrier must be in shared memory, not in {span.region.name}")
        yield span, positions
