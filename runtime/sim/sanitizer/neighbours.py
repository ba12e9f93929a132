"""A block's shared memory exists only while it runs, so others may use it only between two syncs with that block."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.findings import ThreadFault
from opspec.runtime.sim.engine.wave import COLUMN_BITS, Wave
from opspec.runtime.sim.sanitizer.clocks import Clocks
from opspec.runtime.sim.sanitizer.flags import Flags
from opspec.runtime.sim.sanitizer.history import BLOCK, TIME_SHIFT
from opspec.runtime.sim.sanitizer.place import Place


class Neighbours:
    def __init__(self, wave: Wave) -> None:
        self.wave, self.clocks, self.size = wave, wave.state(Clocks), wave.launch.cluster_size
        self.has_started = np.zeros((wave.size // 32, self.size), bool)  # as each warp knows, by rank
        self.visits = np.zeros((len(wave.blocks), self.size, wave.width), np.int64)  # by host, rank and thread: a time

    def visit(self, place: Place, awaited: bool = True) -> None:
        """Record an access to shared memory. If `awaited`, the block that owns it must not exit before it."""
        c, hosts, clocks, launch = place.threads, place.slots, self.clocks, self.wave.launch
        if not len(remote := np.flatnonzero(hosts != c.slot)):
            return
        for position in remote[~self.has_started[c.warp[remote], hosts[remote] % self.size]].tolist():
            warp, host = int(c.warp[position]), int(hosts[position])
            known = clocks.knowledge(clocks.rows[warp]).anything
            if not self.has_started[warp, host % self.size] and not known & self.wave.state(Flags).own_releases[host]:
                owner = launch.describe_block(self.wave.first + host)
                message = f"{place.describe(position)} in {owner}, which may not have started: sync the cluster first"
                place.report(position, "cluster", f"early access to another block's shared memory: {message}")
            self.has_started[warp, host % self.size] = True
        if awaited:
            clocks.timeline.tick(place.site)
            self.visits[hosts[remote], c.slot[remote] % self.size, c.tid[remote]] = clocks.timeline.now

    def finish(self) -> None:
        wave, clocks = self.wave, self.clocks
        at_exit = clocks.rows.reshape(clocks.slots, -1, clocks.columns).max(axis=1)
        for host in np.flatnonzero(self.visits.any(axis=(1, 2))).tolist():
            ranks, tids = self.visits[host].nonzero()
            slots = host - host % self.size + ranks
            stamps = self.visits[host, ranks, tids] << TIME_SHIFT | (slots + wave.first & BLOCK) << COLUMN_BITS | tids
            covered = clocks.history.releases.cover(clocks.knowledge(at_exit[host]).anything, stamps)
            for late in np.flatnonzero(~covered).tolist():
                owner = wave.launch.describe_block(wave.first + host)
                message = (
                    f"early exit: {owner} may exit while this uses its shared memory. Sync the cluster before it does"
                )
                fault = ThreadFault("cluster", message, int(slots[late] * wave.width + tids[late]))
                wave.launch.findings.report(fault, clocks.timeline.site(int(stamps[late])))
