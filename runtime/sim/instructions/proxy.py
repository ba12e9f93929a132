"""The proxy fence. TMA and wgmma see an ordinary write to shared memory only if a fence lies between the two.

The fence may be in any thread, so long as the write is ordered before it, and it before the asynchronous read.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.table import Step, instruction
from opspec.runtime.sim.ptx.syntax import Instruction
from opspec.runtime.sim.sanitizer.access import Span
from opspec.runtime.sim.sanitizer.clocks import BY_AGENT, COLUMN, TIME, TIME_SHIFT

if TYPE_CHECKING:
    from opspec.runtime.sim.engine.wave import Wave

_REMEMBERED = 32  # older fences count as seen by everyone


class _Fence(NamedTuple):
    time: int
    warps: np.ndarray
    covered: np.ndarray  # a clock for each slot: the writes ordered before the fence


class _Fences:
    def __init__(self, wave: Wave) -> None:
        self.clocks, self.width = wave.clocks, wave.width
        self.slot_of_warp = np.arange(wave.size // 32) // (wave.width // 32)
        self.visible = np.zeros((wave.size // 32, wave.width), np.int32)  # by warp: the writes known to be fenced
        self.recent: deque[_Fence] = deque()

    def add(self, c: Cohort, site: Instruction) -> None:
        self.clocks.timeline.tick(site)
        covered = self.clocks.new_objects()
        self.clocks.release(c, covered)
        self.recent.append(_Fence(self.clocks.timeline.now, c.warps, covered[:, : self.width]))
        if len(self.recent) > _REMEMBERED:
            np.maximum(self.visible, self.recent.popleft().covered[self.slot_of_warp], out=self.visible)

    def unfenced(self, warps: np.ndarray, stamps: np.ndarray) -> int | None:
        """Return the position of a write that the warp at that position has no fence for."""
        places, times = warps * self.width + (stamps & COLUMN), stamps >> TIME_SHIFT & TIME
        fences = reversed(self.recent)
        while np.count_nonzero(missing := times > self.visible.take(places)):
            if (fence := next(fences, None)) is None:
                return int(missing.argmax())
            covered = fence.covered[self.slot_of_warp]
            knows = ((covered == fence.time) & (self.clocks.rows[:, : self.width] >= fence.time)).any(axis=1)
            knows[fence.warps] = True
            np.maximum(self.visible, covered, out=self.visible, where=knows[:, None])
        return None


def require_fence(span: Span) -> None:
    """Check that what an asynchronous read of shared memory finds has crossed to the async proxy."""
    c, region = span.threads, span.region
    assert region.shadow is not None
    stamps = region.shadow.table("write", span.size).take(span.index, axis=0)
    ordinary = np.flatnonzero(stamps < BY_AGENT)
    if not len(ordinary):
        return
    positions, stamps = ordinary // stamps.shape[1], stamps.take(ordinary)
    if (found := c.wave.state(_Fences).unfenced(c.warp.take(positions), stamps)) is not None:
        launch, stamp, position = c.wave.launch, int(stamps[found]), int(positions[found])
        place = region.describe(int(span.index[position]) * span.size % region.stride - region.start + region.origin)
        raise c.fault(
            position,
            f"missing proxy fence: asynchronous read of {place}, but no `fence.proxy.async` lies between it and the "
            f"write at {launch.timeline.site(stamp).location} by {launch.describe_actor(stamp)}",
        )


@instruction("fence.proxy.async")
def _fence_proxy(op: Decoder) -> Step:
    if op.take_space() == "global":
        return lambda c: None
    return lambda c: c.wave.state(_Fences).add(c, op.instruction)


@instruction("fence.mbarrier_init.release.cluster")
def _fence_barrier_init(op: Decoder) -> Step:
    """It matters only to the other blocks of a cluster."""
    return lambda c: None
