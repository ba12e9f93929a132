"""The state of a launch, and of a wave: the blocks of it that are resident together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from opspec.runtime.sim.engine.findings import Findings
from opspec.runtime.sim.engine.layout import KernelLayout
from opspec.runtime.sim.engine.order import BlockOrder, Extents, coordinates

# An actor names a thread within a launch: its block's place, and below that its number in the block.
COLUMN_BITS, ACTOR_BITS = 11, 32
ACTOR = (1 << ACTOR_BITS) - 1
COLUMN = (1 << COLUMN_BITS) - 1
State = TypeVar("State")


class LaunchState:
    def __init__(
        self,
        kernel: KernelLayout,
        order: BlockOrder,
        block: Extents,
        shared_bytes: int,
        params: Sequence[bytes],
        findings: Findings,
        cooperative: bool,
    ) -> None:
        self.kernel, self.order, self.findings, self.cooperative = kernel, order, findings, cooperative
        self.grid, self.block, self.shared_bytes = order.grid, block, shared_bytes
        self.params = dict(zip(kernel.function.params, params, strict=True))
        self.block_size, self.cluster_size = math.prod(block), order.cluster_size
        self._parts: dict[type, Any] = {}

    def attach(self, part: object) -> None:
        """Keep something of a higher layer's, such as the launch's memory, to be found by its type."""
        self._parts[type(part)] = part

    def part(self, kind: type[State]) -> State:
        return self._parts[kind]

    def describe_thread(self, place: int, tid: int) -> str:
        return f"{self.describe_block(place)}, thread {coordinates(tid, self.block)}"

    def describe_block(self, place: int) -> str:
        return f"block {coordinates(self.order.block_at(place), self.grid)}"

    def describe_actor(self, actor: int) -> str:
        return self.describe_thread((actor & ACTOR) >> COLUMN_BITS, actor & COLUMN)


class Wave:
    """Blocks `first` to `first + count` of a launch's order. A block's position among them is its slot."""

    def __init__(self, launch: LaunchState, first: int, count: int) -> None:
        self.launch, self.first = launch, first
        self.blocks: np.ndarray = np.array([launch.order.block_at(place) for place in range(first, first + count)])
        self.width = -(-launch.block_size // 32) * 32
        self.size = count * self.width
        self.slots, self.tids = np.indices((count, self.width)).reshape(2, -1)  # by thread, as are the next two
        self.actors = ((self.slots + first) << COLUMN_BITS | self.tids) & ACTOR
        self.alive = self.tids < launch.block_size
        self.alive_lanes = np.packbits(self.alive, bitorder="little").view(np.uint32)  # by warp
        self.alive_counts = np.full(count, launch.block_size)  # by slot
        self.population = count * launch.block_size
        self.steps = 0
        self.runs_long = False  # once set, a store that changes nothing leaves the version alone
        self.version = 0  # grows whenever anything changes that a polling loop or a gate may be waiting for
        self._states: dict[Callable[[Wave], Any], Any] = {}

    def state(self, factory: Callable[[Wave], State]) -> State:
        """Return what the sanitizer, or a group of instructions, keeps for this wave, made on first use.

        If it has a method `finish()`, that is called once every thread has exited. If it has `explain(slot)`, that
        gives lines for the report of a deadlock.
        """
        if factory not in self._states:
            self._states[factory] = factory(self)
        return self._states[factory]

    def retire(self, ids: np.ndarray) -> None:
        """Record that these threads have exited."""
        self.population -= len(ids)
        self.version += 1
        if self.population:
            self.alive[ids] = False
            self.alive_lanes = np.packbits(self.alive, bitorder="little").view(np.uint32)
            self.alive_counts -= np.bincount(self.slots.take(ids), minlength=len(self.blocks))

    def finish(self) -> None:
        for state in list(self._states.values()):
            if hasattr(state, "finish"):
                state.finish()
        self._states.clear()

    def explain(self, slot: int) -> list[str]:
        return [line for state in self._states.values() if hasattr(state, "explain") for line in state.explain(slot)]

    def describe_thread(self, thread: int) -> str:
        return self.launch.describe_thread(self.first + thread // self.width, thread % self.width)
