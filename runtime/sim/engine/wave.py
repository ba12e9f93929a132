"""The state of a launch, and of a wave: the blocks of it that are resident together."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from opspec.errors import KernelFault
from opspec.runtime.sim.engine.cohort import COLUMN_BITS, Cohort
from opspec.runtime.sim.engine.special import FIXED
from opspec.runtime.sim.ptx.syntax import source_name
from opspec.runtime.sim.sanitizer.clocks import ACTOR, BLOCK, COLUMN, TIME, TIME_SHIFT, Clocks
from opspec.runtime.sim.sanitizer.memory import Memory
from opspec.runtime.sim.sanitizer.region import LOCAL, PARAM, SEGMENT_BITS, SHARED, WINDOWS, Placement, Region
from opspec.runtime.sim.sanitizer.shadow import Shadow

if TYPE_CHECKING:
    from opspec.runtime.sim.engine.routine import Kernel

Extents = tuple[int, int, int]
State = TypeVar("State")
_SPACES = {SHARED: "shared", LOCAL: "local", PARAM: "param"}
_SHUFFLED_BLOCKS = 1 << 16


def _coordinates(linear: int, extents: Extents) -> Extents:
    return linear % extents[0], linear // extents[0] % extents[1], linear // (extents[0] * extents[1])


class Launch:
    def __init__(
        self,
        kernel: Kernel,
        grid: Extents,
        block: Extents,
        shared_bytes: int,
        params: Sequence[bytes],
        memory: Memory,
        seed: int | None,
    ) -> None:
        self.kernel, self.grid, self.block = kernel, grid, block
        self.shared_bytes: int = shared_bytes
        self.params = dict(zip(kernel.function.params, params, strict=True))
        self.memory, self.timeline = memory, memory.timeline
        self.floor = self.timeline.now + 1 << TIME_SHIFT  # smaller stamps are from earlier launches
        self.block_count, self.block_size = math.prod(grid), math.prod(block)
        self.published = np.zeros(min(self.block_count, BLOCK + 1), np.int32)  # see `Clocks.retire`
        self.block_at = self._order(seed)
        for region in kernel.module.regions.values():
            if region.shadow:
                region.shadow = Shadow(len(region.data), initialised=True)

    def _order(self, seed: int | None) -> Callable[[int], int]:
        """Return the map from a block's place in the launch to its linear index."""
        count = self.block_count
        if seed is None:
            return lambda place: place
        generator = random.Random(seed)
        if count <= _SHUFFLED_BLOCKS:
            return generator.sample(range(count), count).__getitem__
        step, start = generator.randrange(count), generator.randrange(count)
        while math.gcd(step, count) != 1:
            step += 1
        return lambda place: (start + place * step) % count

    def describe_thread(self, place: int, tid: int) -> str:
        return f"block {_coordinates(self.block_at(place), self.grid)}, thread {_coordinates(tid, self.block)}"

    def describe_actor(self, stamp: int) -> str:
        return self.describe_thread((stamp & ACTOR) >> COLUMN_BITS, stamp & COLUMN)


class Wave:
    """Blocks `first` to `first + count` of a launch's order. A block's position among them is its slot."""

    def __init__(self, launch: Launch, first: int, count: int) -> None:
        if launch.timeline.now > TIME // 2:
            raise KernelFault(f"The call has run {TIME // 2:,} memory instructions, which is the simulator's limit.")
        self.launch: Launch = launch
        self.first = first
        self.blocks: np.ndarray = np.array([launch.block_at(place) for place in range(first, first + count)])
        self.width = -(-launch.block_size // 32) * 32
        self.size = count * self.width
        self.slots, self.tids = np.indices((count, self.width)).reshape(2, -1)  # by thread, as are the next two
        self.actors = ((self.slots + first) << COLUMN_BITS | self.tids) & ACTOR
        self.alive = self.tids < launch.block_size
        self.alive_lanes = np.packbits(self.alive, bitorder="little").view(np.uint32)  # by warp
        self.alive_counts = np.full(count, launch.block_size)  # by slot
        self.population = count * launch.block_size
        self.clocks = Clocks(self)
        self.steps = 0
        self.runs_long = False  # once set, a store that changes nothing leaves the version alone
        self.follows_marks = False  # see `unwritten`
        self.version = 0  # grows whenever anything changes that a polling loop or a gate may be waiting for
        self._regions: dict[int, Region] = {}
        self._states: dict[Callable[[Wave], Any], Any] = {}

    def state(self, factory: Callable[[Wave], State]) -> State:
        """Return what a group of instructions keeps for this wave, made on first use.

        If it has a method `finish()`, that is called once every thread has exited.
        """
        if factory not in self._states:
            self._states[factory] = factory(self)
        return self._states[factory]

    def initial_value(self, key: int | str, everyone: Cohort) -> np.ndarray:
        if isinstance(key, str):
            return np.atleast_1d(FIXED[key](everyone)).astype(np.uint32, copy=False)
        # Not zero, or a variable that was never initialised would pass for one that was.
        dtype = np.dtype(self.launch.kernel.register_dtypes[key])
        return np.zeros(1, bool) if dtype.kind == "b" else np.full(dtype.itemsize, 0x7B, np.uint8).view(dtype)

    def retire(self, c: Cohort) -> None:
        self.population -= c.size
        self.version += 1
        if self.population:
            self.alive[c.ids] = False
            self.alive_lanes = self.alive_lanes & ~c.lanes_present
            self.alive_counts -= np.bincount(c.slot, minlength=len(self.blocks))

    def finish(self) -> None:
        for state in self._states.values():
            if hasattr(state, "finish"):
                state.finish()
        self.clocks.retire()
        self._states.clear()
        self._regions.clear()

    def describe_thread(self, thread: int) -> str:
        return self.launch.describe_thread(self.first + thread // self.width, thread % self.width)

    def find_region(self, space: str, address: int) -> tuple[Region | None, int]:
        """Return the region at or nearest to an address, and what to subtract to get the region's own addresses."""
        launch, window, segment = self.launch, 0, address >> SEGMENT_BITS
        if space == "param":
            space = "param" if segment == PARAM else "local"
        elif space not in WINDOWS:
            if segment not in _SPACES or (space and segment != PARAM):
                return launch.memory.regions.get(segment) or launch.kernel.module.regions.get(segment), 0
            space = _SPACES[segment]
            window = WINDOWS.get(space, 0)
        placement = launch.kernel.layouts[space].nearest(address - window)
        if placement is None:
            return None, 0
        region = self._regions.get(id(placement))
        if region is None:
            region = self._regions[id(placement)] = self._allocate(space, placement)
        return region, window

    def _allocate(self, space: str, placement: Placement) -> Region:
        variable, start = placement.variable, placement.start
        if space == "shared":
            size = self.launch.shared_bytes if variable.external else variable.size
            name = f"the {'dynamic ' * variable.external}shared array `{source_name(variable.name)}`"
            return Region(name, start, size, owner="block", copies=len(self.blocks), initialised=False)
        if space == "local":  # a structure passed to a function may have padding that nothing wrote
            padded = variable.space == "param" or self.launch.kernel.module.locals_are_registers
            return Region("a local array", start, variable.size, owner="thread", copies=self.size, initialised=padded)
        number = self.launch.kernel.function.params.index(variable)
        region = Region(f"kernel parameter {number}", start, variable.size, writable=False)
        region.data[start - region.origin :][: variable.size] = np.frombuffer(self.launch.params[variable], np.uint8)
        return region
