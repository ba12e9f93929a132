"""Runs a grid, one wave of blocks after another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opspec.errors import ArgumentError, KernelFault
from opspec.runtime.sim.engine.collector import collector_paused
from opspec.runtime.sim.engine.module import Module
from opspec.runtime.sim.engine.progress import Progress
from opspec.runtime.sim.engine.routine import Block, Kernel
from opspec.runtime.sim.engine.scheduler import Scheduler
from opspec.runtime.sim.engine.wave import Extents, Launch, Wave
from opspec.runtime.sim.sanitizer.memory import Memory

_WAVE_THREADS = 1 << 14  # enough to hide Python's overhead, and few enough for registers to stay in cache
_WAVE_BYTES = 1 << 23  # of shared and local memory
_MAX_STEPS = 5_000_000


@dataclass(frozen=True)
class Schedule:
    """How to run a launch.

    resident: how many blocks run together; None picks what is fastest.
    seed: shuffles the blocks; None runs them in ascending order.
    max_steps: the instructions that blocks running together may issue with no new element written: the runaway limit.
    coverage: receives each (file, line) that ran.
    """

    resident: int | None = None
    seed: int | None = None
    max_steps: int | None = None
    coverage: set[tuple[str, int]] | None = None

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
) -> None:
    """Run a kernel to its end, or raise `KernelFault`. `params` holds the bytes of each parameter."""
    with module.lock, np.errstate(all="ignore"), collector_paused():
        kernel = module.kernel(entry)
        _check(kernel, block, params)
        state = Launch(kernel, grid, block, shared_bytes, params, memory, schedule.seed)
        max_steps = _MAX_STEPS if schedule.max_steps is None else schedule.max_steps
        progress = Progress(entry, state.block_count)
        visited: set[Block] = set()
        done = 0
        try:
            while done < state.block_count:
                count = min(schedule.resident or _resident(state), state.block_count - done)
                wave = Wave(state, done, count)
                Scheduler(wave, max_steps, visited, lambda wave: progress.update(wave.first, wave.steps)).run()
                done += count
                progress.update(done)
        finally:
            progress.close()
            if schedule.coverage is not None:
                schedule.coverage.update(*(item.node.lines for item in visited))


def _resident(state: Launch) -> int:
    layouts = state.kernel.layouts
    shared, local = (sum(item.variable.size for item in layouts[space].placements) for space in ("shared", "local"))
    block_bytes = shared + state.shared_bytes + local * state.block_size
    most = max(1, min(_WAVE_THREADS // max(state.block_size, 32), _WAVE_BYTES // max(block_bytes, 1)))
    return -(-state.block_count // -(-state.block_count // most))  # waves of equal size


def _check(kernel: Kernel, block: Extents, params: Sequence[bytes]) -> None:
    function, threads = kernel.function, math.prod(block)
    expected, given = [variable.size for variable in function.params], [len(param) for param in params]
    if given != expected:
        raise KernelFault(f"{function.name} takes parameters of {expected} bytes, but was given {given}.")
    most = math.prod(function.directives.get("maxntid", (1024,)))
    if not 1 <= threads <= most or block[2] > 64:
        raise KernelFault(f"{function.name} was launched with blocks of {block}, expected 1 to {most} threads.")
    required = function.directives.get("reqntid")
    if required and (*required, 1, 1)[:3] != tuple(block):
        raise KernelFault(f"{function.name} was launched with blocks of {block}, but requires {required}.")
    if math.prod(function.directives.get("reqnctapercluster", (1,))) > 1:
        raise KernelFault(f"{function.name} needs clusters of blocks, which the simulator lacks.")
