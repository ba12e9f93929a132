"""The proxy fence, which must lie between an ordinary access and a later one by TMA or wgmma to the same bytes.

The fence may be in any thread, so long as the first access is ordered before it, and it before the second.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.wave import COLUMN, Wave
from opspec.runtime.sim.ptx.syntax import Instruction
from opspec.runtime.sim.sanitizer.clocks import Clocks
from opspec.runtime.sim.sanitizer.history import BLOCK, BY_AGENT, block_of, time_of
from opspec.runtime.sim.sanitizer.place import Place
from opspec.runtime.sim.sanitizer.races import Conflicts, listed

_REMEMBERED = 32  # older fences count as seen by everyone
_ASYNC_PROXY = ("cp.async.bulk", "cp.reduce.async.bulk", "wgmma")


class _Fence(NamedTuple):
    time: int
    warps: np.ndarray
    covered: np.ndarray  # a clock for each slot: what is ordered before the fence


class _Fences:
    """Those of one state space."""

    def __init__(self, wave: Wave, space: str) -> None:
        self.clocks, self.space = wave.state(Clocks), space
        self.shared_with_others = space == "global" or self.clocks.clustered
        self.slot_of_warp = np.arange(wave.size // 32) // self.clocks.warps_per_block
        self.visible = np.zeros_like(self.clocks.rows)  # by warp: what it knows to be fenced
        self.recent: deque[_Fence] = deque()

    def add(self, c: Cohort) -> None:
        clocks, covered = self.clocks, self.clocks.new_objects()
        clocks.release(c, covered)
        self.recent.append(_Fence(clocks.timeline.now, c.warps, covered))
        if len(self.recent) > _REMEMBERED:
            np.maximum(self.visible, self.recent.popleft().covered[self.slot_of_warp], out=self.visible)
        for slot in np.unique(c.slot).tolist() if self.shared_with_others else ():
            key, fenced = (self.space, slot + clocks.first & BLOCK), clocks.history.proxy_fenced
            fenced[key] = np.maximum(fenced.get(key, 0), covered[slot, : clocks.actors])

    def unfenced(self, warps: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        """Mask the accesses that the warp at the same position has no fence for."""
        clocks, times, columns = self.clocks, time_of(stamps), stamps & COLUMN
        places, fences = warps * clocks.columns + columns, reversed(self.recent)
        foreign = ~clocks.in_own_block(stamps, warps) if self.shared_with_others else False
        while np.count_nonzero(missing := (times > self.visible.take(places)) | foreign):
            if (fence := next(fences, None)) is None:
                break
            covered = fence.covered[self.slot_of_warp]
            knows = ((covered == fence.time) & (clocks.rows >= fence.time))[:, : clocks.width].any(axis=1)
            knows[fence.warps] = True
            np.maximum(self.visible, covered, out=self.visible, where=knows[:, None])
        if len(pick := np.flatnonzero(foreign)):  # the fence may be on either side of the hand-over
            missing[pick] = ~clocks.covered(stamps[pick], warps[pick], attrgetter("observed"), self.visible)
            for block in np.unique(block_of(stamps[pick])).tolist():
                if (fenced := clocks.history.proxy_fenced.get((self.space, block))) is not None:
                    missing &= ~(foreign & (block_of(stamps) == block) & (times <= fenced[columns]))
        return missing


def _fences(wave: Wave) -> dict[str, _Fences]:
    return {space: _Fences(wave, space) for space in ("shared", "global")}


def add_fence(c: Cohort, site: Instruction, space: str) -> None:
    """Record a fence for one state space, or with "" for both."""
    c.wave.state(Clocks).timeline.tick(site)
    for name, fences in c.wave.state(_fences).items():
        if space in ("", name):
            fences.add(c)


def _unfenced(place: Place, seen: np.ndarray, floor: int) -> Iterator[tuple[Instruction, Conflicts]]:
    ordinary = (seen < BY_AGENT) & (seen >= floor)
    if np.count_nonzero(ordinary):
        found = listed(seen, ordinary, place.size)
        fences = place.threads.wave.state(_fences)["shared" if place.region.owner == "block" else "global"]
        if np.count_nonzero(missing := fences.unfenced(place.threads.warp[found.positions], found.stamps)):
            yield from (
                item for item in found.where(missing).by_site(place) if not item[0].opcode.startswith(_ASYNC_PROXY)
            )


def _message(place: Place, verb: str, earlier: str, other: Instruction, found: Conflicts) -> str:
    actor = place.threads.wave.launch.describe_actor(int(found.stamps[0]))
    return (
        f"missing proxy fence: asynchronous {verb} of {place.describe(int(found.positions[0]))}, but no "
        f"`fence.proxy.async` lies between it and the {earlier} at {other.location} by {actor}"
    )


def check_async_read(place: Place) -> None:
    """Call it after the read. Without the fence, the read may get older bytes."""
    if (shadow := place.region.shadow) and shadow.latest_write >= (start := place.clocks.history.start):
        for other, found in _unfenced(place, shadow.under("write", place.index, place.size), start):
            place.report(int(found.positions[0]), "proxy", _message(place, "read", "write", other, found), other)


def check_async_write(place: Place) -> None:
    """Call it before the write. GPUs nearly always keep this order, so it is a note; a block's barrier ends reads."""
    if not (shadow := place.region.shadow):
        return
    clocks, findings = place.clocks, place.threads.wave.launch.findings
    shadow.record_reads(place.floor, place.low, place.high)
    for name in ("write", "read", "other read"):
        if name in shadow.stamps:
            seen, earlier = shadow.under(name, place.index, place.size), name.split()[-1]
            if earlier == "read" and place.region.owner == "block":
                seen = seen * (time_of(seen) > clocks.barrier_times[place.slots, None])
            for other, found in _unfenced(place, seen, clocks.history.start):
                message = _message(place, "write", earlier, other, found)
                findings.note("proxy", place.site, message, other)
