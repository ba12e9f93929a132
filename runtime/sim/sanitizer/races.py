"""Finds the earlier accesses that nothing orders before this one, and judges each: a fault, a note or neither."""

from __future__ import annotations

import re
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.findings import Kind
from opspec.runtime.sim.engine.wave import ACTOR, ACTOR_BITS
from opspec.runtime.sim.ptx.syntax import Instruction
from opspec.runtime.sim.sanitizer.equal_stores import value_is_certain
from opspec.runtime.sim.sanitizer.flags import Flags
from opspec.runtime.sim.sanitizer.history import BY_AGENT, CLUSTER, CTA, GPU, PENDING, SCOPE, block_of, time_of
from opspec.runtime.sim.sanitizer.place import Place

_STRONG = re.compile(r"^(atom|red)\.|\.(volatile|relaxed|acquire|release|cv)\b")
_PASSES_L1 = re.compile(r"\.cg\b|^cp\.async\.bulk")


class Conflicts(NamedTuple):
    """Pairs of accesses: a thread's by its position in the place, and an earlier one by its stamp."""

    positions: np.ndarray
    bytes: np.ndarray  # within the thread's access
    stamps: np.ndarray

    def where(self, mask: np.ndarray) -> Conflicts:
        return Conflicts(self.positions[mask], self.bytes[mask], self.stamps[mask])

    def by_site(self, place: Place) -> Iterator[tuple[Instruction, Conflicts]]:
        times, sites = time_of(self.stamps), dict[Instruction, list[int]]()
        for time in dict.fromkeys(times.tolist()):
            site = place.clocks.timeline.sites[time]
            assert site is not None
            sites.setdefault(site, []).append(time)
        for site, chosen in sites.items():
            yield site, self if len(sites) == 1 else self.where(np.isin(times, chosen))


def listed(seen: np.ndarray, mask: np.ndarray, size: int) -> Conflicts:
    """List the masked stamps among those under an access, which are [thread, granule]."""
    places, granules = mask.ravel().nonzero()[0], seen.shape[1]
    return Conflicts(places // granules, places % granules * (size // granules), seen.take(places))


def _scope(site: Instruction) -> int:
    words = site.opcode.split(".")
    return CTA if "cta" in words else CLUSTER if "cluster" in words else GPU


def _distance(place: Place, found: Conflicts) -> np.ndarray:
    """Return the least scope that holds both threads."""
    size, own = place.threads.wave.launch.cluster_size, block_of(place.threads.actor[found.positions])
    other = block_of(found.stamps)
    return np.where(own == other, CTA, np.where(own // size == other // size, CLUSTER, GPU))


def unordered(place: Place, seen: np.ndarray, floor: int, mark: int, are_reads: bool) -> Conflicts | None:
    """Return those of the stamps under an access that are in a data race with it, as PTX defines one."""
    latest = seen.item(seen.argmax())
    if latest < floor:
        return None
    c, clocks = place.threads, place.clocks
    suspect = clocks.unseen(seen, c) if place.region.owner == "block" and not clocks.clustered else seen >= floor
    if not np.count_nonzero(suspect):
        return None
    suspect &= seen & ACTOR != c.actor[:, None]
    if latest >= PENDING:
        suspect |= seen >= PENDING
    if mark & SCOPE == SCOPE:
        suspect &= seen & SCOPE != SCOPE
    if floor < clocks.history.start:
        suspect |= (seen >= floor) & (seen < clocks.history.start)
    if not np.count_nonzero(suspect):
        return None
    if seen.shape[1] > 1:
        suspect[:, 1:] &= seen[:, 1:] != seen[:, :-1]
    found = listed(seen, suspect, place.size)
    racing = ~clocks.ordered(found.stamps, c.warp.take(found.positions), are_reads)
    if mark & SCOPE:
        scopes = np.minimum(found.stamps & SCOPE, mark & SCOPE) >> ACTOR_BITS
        racing &= (scopes < _distance(place, found)) | (found.stamps < clocks.history.start)
    return found.where(racing) if np.count_nonzero(racing) else None


def judge(place: Place, verb: str, earlier: str, found: Conflicts, unchanged: np.ndarray | None = None) -> None:
    """Report races of a "read" or "write" with earlier ones. `unchanged` masks the writes that change nothing."""
    for other, group in found.by_site(place):
        _Race(place, verb, earlier, other, group).judge(unchanged)


class _Race:
    """The conflicts with one earlier instruction. Those with an excuse are taken out, until only faults are left."""

    def __init__(self, place: Place, verb: str, earlier: str, other: Instruction, found: Conflicts) -> None:
        self.place, self.verb, self.earlier, self.other, self.found = place, verb, earlier, other, found
        self.launch, self.flags = place.threads.wave.launch, place.threads.wave.state(Flags)
        self.strong, self.other_is_strong = (bool(_STRONG.search(site.opcode)) for site in (place.site, other))

    @property
    def warps(self) -> np.ndarray:
        return self.place.threads.warp[self.found.positions]

    @property
    def offsets(self) -> np.ndarray:
        return self.place.index[self.found.positions] * self.place.size + self.found.bytes

    def judge(self, unchanged: np.ndarray | None) -> None:
        place, stamp = self.place, int(self.found.stamps.max())
        if stamp >= BY_AGENT:
            cause = f"the asynchronous {self.earlier} at {self.other.location} (`{self.other.opcode}`)"
            return self._fault("race", f"{self._subject(0)}, but {cause} has not been waited for")
        if stamp < place.clocks.history.start:
            access = f"{self.verb} of {place.describe(int(self.found.positions[0]))} before `griddepcontrol.wait`"
            cause = f"the kernel before this one may still be at its {self.earlier} at {self.other.location}"
            return self._fault("pdl", f"early access: {access}, but {cause}")
        if self.strong and self.other_is_strong:
            return self._judge_strong(unchanged)
        if self.earlier == "write" and self.other_is_strong:  # such as resetting a counter
            self._excuse(self.flags.has_read(place, self.found.positions, self.offsets, time_of(self.found.stamps)))
        if len(self.found.stamps):
            self._excuse(self._changes_no_value(unchanged), "No value changed, so it did no harm here")
        if len(self.found.stamps) and place.clocks.knows_anything:
            self._judge_missing_acquire()
        if len(self.found.stamps):
            self._fault("race", self._describe(0))
        return None

    def _changes_no_value(self, unchanged: np.ndarray | None) -> np.ndarray:
        place, found, warps = self.place, self.found, self.warps
        if self.verb == "write":
            return np.zeros(len(warps), bool) if unchanged is None else unchanged[found.positions]
        assert place.region.shadow is not None
        return value_is_certain(
            place.region.shadow.equal_stores,
            self.offsets,
            found.stamps,
            place.threads.actor[found.positions],
            lambda stamps, which: place.clocks.ordered(stamps, warps[which], False),
        )

    def _judge_missing_acquire(self) -> None:
        """The flag was seen, so the earlier access has been made. Only a read that may hit in L1 can still miss it."""
        place = self.place
        observed = place.clocks.covered(self.found.stamps, self.warps, attrgetter("observed"))
        advice = "The flag between them is read with no acquire: put a `__threadfence()` after that read"
        cached = self.verb == "read" and place.region.owner == "grid" and not self.strong
        if cached and not _PASSES_L1.search(place.site.opcode):
            stale = observed & ~place.clocks.in_own_block(self.found.stamps, self.warps)
            if np.count_nonzero(stale):
                self._fault("race", f"{self._describe(int(stale.argmax()))}. {advice}", int(stale.argmax()))
        self._excuse(observed, f"{advice}. GPUs keep this order without one, but PTX does not promise it")
        if self.verb == "write" and self.earlier == "read" and len(self.found.stamps):
            passed = place.clocks.covered(self.found.stamps, self.warps, attrgetter("anything"))
            self._excuse(passed, "Only a relaxed barrier lies between them, which PTX does not count for memory")

    def _judge_strong(self, unchanged: np.ndarray | None) -> None:
        """Two strong accesses come here if a scope is too narrow, or if they treat the location as data, not a flag."""
        place, found = self.place, self.found
        narrow = _distance(place, found) > min(_scope(place.site), _scope(self.other))
        if self.verb == self.earlier and not np.count_nonzero(narrow):
            return self._judge_strong_stores(unchanged)
        self._excuse(place.clocks.covered(found.stamps, self.warps, attrgetter("observed")))
        if np.count_nonzero(narrow) and len(self.found.stamps):
            advice = "Both are atomic, but the scope of one leaves the other's block out"
            return self._fault("race", f"{self._describe(0)}. {advice}")
        self._excuse(self._changes_no_value(unchanged))
        found = self.found
        actors = place.threads.actor[found.positions]
        flagged = self.flags.last_read[place.threads.slot[found.positions]] >= time_of(found.stamps)
        near = (_distance(place, found) == CTA) & (flagged | ((found.stamps & ACTOR) >> 5 == actors >> 5))
        self._excuse(near, "Within a block GPUs keep volatile accesses in order, but PTX asks for a barrier or fences")
        if len(self.found.stamps):
            self._fault("race", f"{self._describe(0)}. Volatile accesses are not ordered without a barrier or fences")
        return None

    def _judge_strong_stores(self, unchanged: np.ndarray | None) -> None:
        """PTX allows either order. That is how flags and locks work, but a block that never reads it has no say."""
        if not all(site.opcode.startswith(("atom", "red")) for site in (self.place.site, self.other)):
            self._excuse(self._changes_no_value(unchanged))
            self._excuse(self.flags.has_read(self.place, self.found.positions, self.offsets, 0))
            self._excuse(self.found.stamps > 0, "PTX allows that of volatile stores, but either value may stay")

    def _excuse(self, mask: np.ndarray, note: str | None = None) -> None:
        """What NVIDIA's headers do among themselves gets no note, since a user cannot change it."""
        if np.count_nonzero(mask):
            if note and not (self.place.site.location.is_nvidias and self.other.location.is_nvidias):
                site, first = self.place.site, int(mask.argmax())
                self.launch.findings.note("race", site, f"{self._describe(first)}. {note}", self.other)
            self.found = self.found.where(~mask)

    def _fault(self, kind: Kind, message: str, which: int = 0) -> None:
        self.place.report(int(self.found.positions[which]), kind, message, self.other)

    def _subject(self, which: int) -> str:
        memory = "shared" if self.place.region.owner == "block" else "global"
        return f"race in {memory} memory: {self.verb} of {self.place.describe(int(self.found.positions[which]))}"

    def _describe(self, which: int) -> str:
        actor = self.launch.describe_actor(int(self.found.stamps[which]))
        earlier = f"the {self.earlier} at {self.other.location} by {actor}"
        return f"{self._subject(which)}, but nothing orders it after {earlier}"


def simultaneous(place: Place, stamps: np.ndarray, winners: np.ndarray) -> Conflicts | None:
    """Return the races among the threads of one write, given their stamps and those that stayed."""
    positions = np.flatnonzero(stamps != winners)
    found = Conflicts(positions, np.zeros_like(positions), winners[positions])
    found = found.where((found.stamps & SCOPE) >> ACTOR_BITS < _distance(place, found))
    return found if len(found.stamps) else None
