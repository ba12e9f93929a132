"""Clusters of blocks: their barrier, and addresses in each other's shared memory."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Gate, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.layout import RANK_SHIFT
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.sanitizer.clocks import Clocks, Knowledge
from opspec.runtime.sim.sanitizer.flags import Flags
from opspec.runtime.sim.sanitizer.history import CLUSTER

_RANK_BITS = 0xFF << RANK_SHIFT


def in_block(c: Cohort, addresses: np.ndarray, ranks: np.ndarray | int) -> np.ndarray:
    """Return the same shared or generic addresses in the blocks of these ranks."""
    if c.wave.launch.cluster_size == 1:
        return addresses
    return addresses - (addresses & _RANK_BITS) + (np.asarray(ranks, addresses.dtype) + 1 << RANK_SHIFT)


def require_ranks(c: Cohort, ranks: np.ndarray) -> None:
    size = c.wave.launch.cluster_size
    if np.count_nonzero(over := c.full(ranks >= size)):
        message = f"there is no block of rank {c.full(ranks)[over.argmax()]} in a cluster of {size}"
        raise c.fault(over, "cluster", message)


@instruction("mapa")
def _map_address(op: Decoder) -> Step:
    op.take_space()
    name = op.need("u32", "u64")
    write, address, rank = op.target(0, name), op.source(1, name), op.source(2, "u32")

    def step(c: Cohort) -> None:
        require_ranks(c, rank(c))
        write(c, in_block(c, address(c), rank(c)))

    return step


@instruction("getctarank")
def _rank_of_address(op: Decoder) -> Step:
    op.take_space()
    write, address = op.target(0, "u32"), op.source(1, op.need("u32", "u64"))

    def step(c: Cohort) -> None:
        field = ((address(c) & _RANK_BITS) >> RANK_SHIFT).astype(np.uint32)
        write(c, np.where(field, field - 1, c["%cluster_ctarank"]))

    return step


class _Barriers:
    """One for each cluster of a wave. A round ends when every thread that has not exited has arrived."""

    def __init__(self, wave: Wave) -> None:
        self.wave, self.clocks, self.flags = wave, wave.state(Clocks), wave.state(Flags)
        self.size = wave.launch.cluster_size
        self.arrivals, self.waits = np.zeros((2, wave.size), np.int64)  # by thread
        self.rounds = np.zeros(len(wave.blocks) // self.size, np.int64)  # that have ended, by cluster
        self.released, self.reached = self.clocks.new_objects(), self.clocks.new_objects()
        self.results = [Knowledge()] * len(self.rounds)

    def arrive(self, c: Cohort, releases: bool) -> None:
        if np.count_nonzero(again := self.arrivals[c.ids] > self.waits[c.ids]):
            raise c.fault(again, "cluster", "a second arrival at the cluster's barrier, with no wait since the first")
        self.arrivals[c.ids] += 1
        self.clocks.release(c, self.reached)
        if releases:
            self.clocks.release(c, self.released)
        self.wave.version += 1

    def passing(self, c: Cohort) -> np.ndarray:
        arrived = self.arrivals.reshape(len(self.rounds), -1) > self.rounds[:, None]
        ended = (arrived | ~self.wave.alive.reshape(arrived.shape)).all(axis=1) & arrived.any(axis=1)
        for cluster in np.flatnonzero(ended).tolist():
            self._end_round(cluster)
        return self.rounds[c.slot // self.size] > self.waits[c.ids]

    def wait(self, c: Cohort) -> None:
        self.waits[c.ids] += 1
        for warp in c.warps.tolist():
            result = self.results[warp // self.clocks.warps_per_block // self.size]
            self.flags.acquire(warp, result.acquired)
            self.clocks.learn(warp, result)

    def _end_round(self, cluster: int) -> None:
        slots, width = slice(cluster * self.size, (cluster + 1) * self.size), self.wave.width
        exited = ~self.wave.alive.reshape(-1, width)[slots]
        self.released[slots, :width][exited] = self.reached[slots, :width][exited] = self.clocks.timeline.now
        acquired = heard = 0
        for slot in range(slots.start, slots.stop):
            fenced = self.flags.fenced_part(slot, self.reached[slot], CLUSTER)
            acquired |= self.flags.message(slot, np.maximum(self.released[slot], fenced))
            heard |= self.flags.message(slot, self.reached[slot])
        self.results[cluster] = Knowledge(acquired=acquired, heard=heard)
        self.rounds[cluster] += 1
        self.wave.version += 1


@instruction("barrier.cluster.arrive")
def _arrive(op: Decoder) -> Step:
    op.take("aligned")
    releases = op.take("release", "relaxed") != "relaxed"
    return lambda c: c.wave.state(_Barriers).arrive(c, releases)


def _gate(op: Decoder) -> Gate:
    return lambda c: c.wave.state(_Barriers).passing(c)


@instruction("barrier.cluster.wait", gate=_gate)
def _wait(op: Decoder) -> Step:
    op.ignore("acquire", "aligned")
    return lambda c: c.wave.state(_Barriers).wait(c)
