"""Runs a grid, one wave of blocks after another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from opspec.errors import ArgumentError, KernelFault
from opspec.runtime.sim.engine.collector import collector_paused
from opspec.runtime.sim.engine.findings import Findings
from opspec.runtime.sim.engine.module import Module
from opspec.runtime.sim.engine.order import BlockOrder, Extents
from opspec.runtime.sim.engine.progress import Progress
from opspec.runtime.sim.engine.scheduler import Scheduler, Supervision
from opspec.runtime.sim.engine.watchers import Watcher
from opspec.runtime.sim.engine.wave import LaunchState, Wave
from opspec.runtime.sim.ptx.syntax import Function
from opspec.runtime.sim.reports import Fault, Note
from opspec.runtime.sim.sanitizer.accumulators import WGMMA_REGISTERS
from opspec.runtime.sim.sanitizer.address_space import AddressSpace, GlobalMemory
from opspec.runtime.sim.sanitizer.history import History
from opspec.runtime.sim.sanitizer.memory import Memory
from opspec.runtime.sim.sanitizer.overflow import OVERFLOW, SampleEnded
from opspec.runtime.sim.sanitizer.undefined import ABSENT_LANES

_WAVE_THREADS = 1 << 14  # enough to hide Python's overhead, and few enough for registers to stay in cache
_WAVE_BYTES = 1 << 23  # of shared and local memory
_MAX_STEPS = 5_000_000
_MAX_CLUSTER = 16


@dataclass(frozen=True)
class Schedule:
    """How to run a launch.

    resident: how many blocks run together, rounded up to whole clusters; None picks what is fastest.
    seed: shuffles the blocks; None runs them in ascending order.
    max_steps: the instructions that blocks running together may issue with no new element written: the runaway limit.
    coverage: receives each (file, line) that ran.
    notes: receives a `Note` for each kind and line.
    sample: run only the corners of the grid, and skip to the end of long loops, in search of 32-bit overflow. That is
        then the only fault, and the results mean nothing.
    """

    resident: int | None = None
    seed: int | None = None
    max_steps: int | None = None
    coverage: set[tuple[str, int]] | None = None
    notes: list[Note] | None = None
    sample: bool = False

    def __post_init__(self) -> None:
        if self.resident is not None and self.resident < 1:
            raise ArgumentError(f"resident is {self.resident}, expected at least 1 block.")


def launch(
    module: Module,
    entry: str,
    grid: Extents,
    block: Extents,
    shared_bytes: int,
    params: Sequence[bytes],
    memory: Memory,
    schedule: Schedule = Schedule(),
    *,
    cluster: Extents = (1, 1, 1),
    cooperative: bool = False,
    pdl: bool = False,
) -> None:
    """Run a kernel to its end, or raise `KernelFault`. `params` holds the bytes of each parameter.

    The grid counts blocks. All of a cooperative grid is resident. With `pdl`, the launch may overlap the one before.
    """
    with module.lock, np.errstate(all="ignore"), collector_paused():
        kernel = module.kernel(entry).kernel
        _check(kernel.function, block, params)
        order = BlockOrder(grid, _cluster(kernel.function, grid, cluster), schedule.seed, schedule.sample)
        findings = Findings(module.program.waivers, None if schedule.sample else schedule.notes)
        state = LaunchState(kernel, order, block, shared_bytes, params, findings, cooperative)
        state.attach(History(memory.timeline, order.count, pdl))
        state.attach(GlobalMemory(memory, module, cooperative))
        watchers: tuple[Watcher, ...] = (ABSENT_LANES, WGMMA_REGISTERS)
        before = [(data, data.copy()) for variable, data in module.variables.values() if variable.space == "global"]
        try:
            if schedule.sample:
                _run_sample(state, module, memory)
            else:
                _run(state, module, memory, schedule, watchers[:1] if module.locals_are_registers else watchers)
                before.clear()
        finally:  # a launch that did not run whole must not leave, say, a counter half way for the next call
            for data, saved in before:
                data[:] = saved


def _run(state: LaunchState, module: Module, memory: Memory, schedule: Schedule, watchers: tuple[Watcher, ...]) -> None:
    total, done = state.order.count, 0
    progress = Progress(state.kernel.function.name, total)
    supervision = Supervision(
        watchers,
        _MAX_STEPS if schedule.max_steps is None else schedule.max_steps,
        memory.granules_written,
        lambda wave: progress.update(wave.first, wave.steps),
    )
    try:
        while done < total:
            resident = total if state.cooperative else schedule.resident or _resident(state)
            count = min(-(-resident // state.cluster_size) * state.cluster_size, total - done)
            _run_wave(Wave(state, done, count), module, supervision)
            done += count
            progress.update(done)
    finally:
        progress.close()
        if schedule.coverage is not None:
            schedule.coverage.update(*(item.node.lines for item in supervision.visited))


def _run_wave(wave: Wave, module: Module, supervision: Supervision) -> None:
    wave.state(AddressSpace)  # its clocks must start before the first instruction
    Scheduler(wave, module, supervision).run()


def _run_sample(state: LaunchState, module: Module, memory: Memory) -> None:
    """The blocks that do not run leave data unwritten and flags unset, so other faults may not be real."""
    memory.stop_checking()
    supervision = Supervision((OVERFLOW,), _MAX_STEPS, lambda: 0, lambda wave: None)
    try:
        with suppress(SampleEnded):
            if state.order.count:
                _run_wave(Wave(state, 0, state.order.count), module, supervision)
    except Fault as fault:
        if fault.kind == "overflow":
            raise


def _resident(state: LaunchState) -> int:
    spaces, total = state.kernel.spaces, state.order.count
    shared, local = (sum(item.variable.size for item in spaces[space].placements) for space in ("shared", "local"))
    block_bytes = shared + state.shared_bytes + local * state.block_size
    most = max(1, min(_WAVE_THREADS // max(state.block_size, 32), _WAVE_BYTES // max(block_bytes, 1)))
    return -(-total // -(-total // most))  # waves of equal size


def _check(function: Function, block: Extents, params: Sequence[bytes]) -> None:
    expected, given = [variable.size for variable in function.params], [len(param) for param in params]
    if given != expected:
        raise KernelFault(f"{function.name} takes parameters of {expected} bytes, but was given {given}.")
    most = math.prod(function.directives.get("maxntid", (1024,)))
    if not 1 <= math.prod(block) <= most or block[2] > 64:
        raise KernelFault(f"{function.name} was launched with blocks of {block}, expected 1 to {most} threads.")
    required = function.directives.get("reqntid")
    if required and (*required, 1, 1)[:3] != tuple(block):
        raise KernelFault(f"{function.name} was launched with blocks of {block}, but requires {required}.")


def _cluster(function: Function, grid: Extents, given: Extents) -> Extents:
    """Return the cluster's shape, which `__cluster_dims__` may have fixed."""
    x, y, z = (*function.directives.get("reqnctapercluster", given), 1, 1)[:3]
    launched = f"{function.name} was launched with clusters of"
    if math.prod(given) > 1 and tuple(given) != (x, y, z):
        raise KernelFault(f"{launched} {given}, but requires {x, y, z}.")
    (most,) = function.directives.get("maxclusterrank", (_MAX_CLUSTER,))
    if min(x, y, z) < 1 or x * y * z > most:
        raise KernelFault(f"{launched} {x, y, z}, expected 1 to {most} blocks.")
    if grid[0] % x or grid[1] % y or grid[2] % z:
        raise KernelFault(f"{launched} {x, y, z}, which do not divide its grid of {grid}.")
    return x, y, z
