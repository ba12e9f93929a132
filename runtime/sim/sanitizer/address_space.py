"""Finds the region that an address points into."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.layout import (
    GRID_WORKSPACE,
    LOCAL,
    PARAM,
    SEGMENT_BITS,
    SHARED,
    WINDOWS,
    Placement,
    segment_start,
)
from opspec.runtime.sim.engine.module import Module
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.syntax import source_name
from opspec.runtime.sim.sanitizer.clocks import Clocks
from opspec.runtime.sim.sanitizer.memory import Memory
from opspec.runtime.sim.sanitizer.region import Region

_SPACES = {SHARED: "shared", LOCAL: "local", PARAM: "param"}


class GlobalMemory:
    """A launch's regions by segment: the call's arrays, the module's variables, and the driver's own memory."""

    def __init__(self, memory: Memory, module: Module, cooperative: bool) -> None:
        self.locals_are_registers = module.locals_are_registers
        self.regions: dict[int, Region] = {**memory.regions}
        for region in self.regions.values():
            region.flags.clear()
        for segment, (variable, data) in module.variables.items():
            name = f"the {'constant' if variable.space == 'const' else 'variable'} `{source_name(variable.name)}`"
            start, writable = segment_start(segment), variable.space == "global"
            self.regions[segment] = Region(name, start, variable.size, data=data, writable=writable)
        if cooperative:
            self.regions[GRID_WORKSPACE] = Region("the grid's barrier", segment_start(GRID_WORKSPACE), 8)


class AddressSpace:
    """Adds a wave's shared and local arrays, each made on first use."""

    def __init__(self, wave: Wave) -> None:
        self.wave, self.launch, self.clocks = wave, wave.launch, wave.state(Clocks)
        self.global_memory = wave.launch.part(GlobalMemory)
        self._regions: dict[int, Region] = {}

    def find(self, space: str, address: int) -> tuple[Region | None, int]:
        """Return the region at or nearest to an address, and what to subtract to get the region's own addresses."""
        window, segment = 0, address >> SEGMENT_BITS
        if space == "param":
            space = "param" if segment == PARAM else "local"
        elif space not in WINDOWS:
            if segment not in _SPACES or (space and segment != PARAM):
                return self.global_memory.regions.get(segment), 0
            space = _SPACES[segment]
            window = WINDOWS.get(space, 0)
        placement = self.launch.kernel.spaces[space].nearest(address - window)
        if placement is None:
            return None, 0
        region = self._regions.get(id(placement))
        if region is None:
            region = self._regions[id(placement)] = self._allocate(space, placement)
        return region, window

    def _allocate(self, space: str, placement: Placement) -> Region:
        variable, start, wave = placement.variable, placement.start, self.wave
        if space == "shared":
            size = self.launch.shared_bytes if variable.external else variable.size
            name = f"the {'dynamic ' * variable.external}shared array `{source_name(variable.name)}`"
            reserved = variable.name.startswith("%")  # cooperative groups clear their bits there one by one
            return Region(name, start, size, owner="block", copies=len(wave.blocks), initialised=reserved)
        if space == "local":  # a structure passed to a function may have padding that nothing wrote
            padded = variable.space == "param" or self.global_memory.locals_are_registers
            return Region("a local array", start, variable.size, owner="thread", copies=wave.size, initialised=padded)
        number = self.launch.kernel.function.params.index(variable)
        region = Region(f"kernel parameter {number}", start, variable.size, writable=False)
        region.data[start - region.origin :][: variable.size] = np.frombuffer(self.launch.params[variable], np.uint8)
        return region
