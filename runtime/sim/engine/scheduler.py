"""Runs one wave: the cohort at the lowest position goes first, and cohorts that meet are merged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.divergence import lies_beyond
from opspec.runtime.sim.engine.findings import Kind, ThreadFault
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.module import Module
from opspec.runtime.sim.engine.rendezvous import rendezvous
from opspec.runtime.sim.engine.routine import MAX_CALL_DEPTH, Block, lacking
from opspec.runtime.sim.engine.table import SYSTEM_CALLS
from opspec.runtime.sim.engine.watchers import AddWatcher, Watcher
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.flow import is_block_barrier
from opspec.runtime.sim.ptx.syntax import Instruction, Symbol, members

_POSITION = attrgetter("position")
_TIME_SLICE = 512  # trips round any loop before the others get a turn
_IDLE_ROUNDS = 4  # without a change to memory, before looking for a fixed point
_AUDITS = 8  # looks for progress, within the runaway limit
_LARGE_COHORT = 2048  # from this size on, freeing dead registers early keeps the work in cache


@dataclass(frozen=True)
class Supervision:
    """What the launcher asks of the scheduler, and gives it."""

    watchers: tuple[Watcher, ...]
    max_steps: int  # that may run while `work_done` stays the same
    work_done: Callable[[], int]
    on_slice: Callable[[Wave], None]  # called now and then during a long wave
    visited: set[Block] = field(default_factory=set)


class Scheduler:
    def __init__(self, wave: Wave, module: Module, supervision: Supervision) -> None:
        self.wave, self.module, self.supervision = wave, module, supervision
        self.watchers, self.max_steps, self.visited = supervision.watchers, supervision.max_steps, supervision.visited
        self.entry = module.kernel(wave.launch.kernel.function.name).blocks[0]
        self.ready: dict[Block, Cohort] = {}
        self.parked: dict[Block, Cohort] = {}  # at a gate
        self.resting: dict[Block, Cohort] = {}  # at the head of a loop, until nothing else can run
        self.site: Instruction = self.entry.first
        self._trips = 0
        self._next_audit, self._written, self._last_progress = self.max_steps // _AUDITS, -1, 0
        self._version_at_head: dict[Block, int] = {}

    def run(self) -> None:
        wave, ready = self.wave, self.ready
        ready[self.entry] = Cohort(wave, np.flatnonzero(wave.alive))
        idle, version, steps, state = 0, -1, -1, None
        try:
            while True:
                while ready:
                    block = min(ready, key=_POSITION) if len(ready) > 1 else next(iter(ready))
                    self._run_block(block, ready.pop(block))
                if not self.parked and not self.resting:
                    break
                idle = idle + 1 if wave.version == version else 0
                stuck = idle and wave.steps == steps and not self.resting
                if idle >= _IDLE_ROUNDS and idle % _IDLE_ROUNDS == 0:
                    state = self._state()
                elif idle > _IDLE_ROUNDS and idle % _IDLE_ROUNDS == 1:
                    stuck = stuck or state == self._state()
                if stuck:
                    self._last_resort()
                    continue
                version, steps = wave.version, wave.steps
                waiting = [*self.parked.items(), *self.resting.items()]
                self.parked.clear()
                self.resting.clear()
                for block, c in waiting:
                    _join(ready, block, c)
            wave.finish()
        except ThreadFault as fault:
            thread = f"{wave.launch.kernel.function.name}, {wave.describe_thread(fault.thread)}"
            raise wave.launch.findings.error(fault, fault.site or self.site, thread) from None

    def _run_block(self, block: Block, c: Cohort) -> None:
        self.site = block.first
        if self.parked:
            self._check_barriers(block, c)
        if block.gate:
            if block in self.parked:
                c = c.merge(self.parked.pop(block), block.live)
            passing = block.gate(c)
            if passing is not True:
                count = np.count_nonzero(passing)
                if not count:
                    self.parked[block] = c
                    return
                if isinstance(passing, np.ndarray) and count < len(passing):
                    c, self.parked[block] = c.split(passing, block.live)
        self._execute(block, c)

    def _execute(self, block: Block, c: Cohort, start: int = 0) -> None:
        wave, node = self.wave, block.node
        if node.polls:
            self._version_at_head[block] = wave.version
        self.visited.add(block)
        steps = block.steps(self.watchers)
        try:
            if c.size < _LARGE_COHORT or start:
                for step in steps[start:] if start else steps:
                    step(c)
            else:
                for step, dead in zip(steps, block.last_uses, strict=False):
                    step(c)
                    for key in dead:
                        c.pop(key, None)
        except ThreadFault:
            self.site = node.instructions[steps.index(step)]
            raise
        except AddWatcher as request:
            self.watchers += (request.watcher,)
            self._execute(block, c, steps.index(step))
            return
        c.dirty |= block.writes
        wave.steps += len(node.instructions)
        self.site = block.last
        if node.transfer:
            for watcher in self.watchers:
                watcher.decide(block.transfer, c)
        self._transfer(block, c)

    def _transfer(self, block: Block, c: Cohort) -> None:
        if block.exits:
            self.wave.retire(c.ids)
        elif block.node.transfer == "call":
            self._call(block, c)
        elif not block.selector:
            self._enter(block, block.successors[0], c)
        elif block.node.transfer == "bra":
            taken, (target, following) = block.selector(c), block.successors
            count = np.count_nonzero(taken)
            if count in (0, len(taken)):
                self._enter(block, target if count else following, c)
            else:
                jumping, staying = c.split(taken, target.live | following.live)
                self._enter(block, target, jumping)
                self._enter(block, following, staying)
        else:
            for index, part in _partition(c, block.selector(c)):
                if index >= len(block.successors):
                    raise part.fault(0, "operand", f"branch to entry {index} of a table of {len(block.successors)}")
                self._enter(block, block.successors[index], part)

    def _call(self, block: Block, c: Cohort) -> None:
        module = self.module
        try:
            results, callee, arguments = block.call
            if isinstance(callee, Symbol) and callee.target in SYSTEM_CALLS:
                SYSTEM_CALLS[str(callee.target)](c, block.last, results, arguments)
                self._enter(block, block.successors[0], c)
                return
            if isinstance(callee, Symbol) and callee.target not in module.functions:
                raise c.fault(0, "unsupported", f"the simulator lacks the function `{callee.target}`")
            addresses = block.addresses_called(c)
        except Unsupported as error:
            raise c.fault(0, "unsupported", lacking(block.last, error)) from None
        if len(block.position) > MAX_CALL_DEPTH:
            raise c.fault(0, "runaway", f"runaway recursion: calls are nested more than {MAX_CALL_DEPTH} deep")
        for address, part in _partition(c, addresses):
            function = next(
                (item for name, item in module.functions.items() if module.addresses[name] == address), None
            )
            if function is None or len(function.params) != len(arguments) or len(function.results) != len(results):
                raise part.fault(
                    0, "operand", f"call through {address:#x}, which is not the address of such a function"
                )
            _join(self.ready, block.callee(function), part)

    def _enter(self, origin: Block, block: Block, c: Cohort) -> None:
        wave = self.wave
        if block.exits and block.first is block.last:
            self.visited.add(block)
            wave.retire(c.ids)
            return
        queue = self.ready
        if block.position <= origin.position:
            if wave.steps > self._next_audit:
                self._audit(c)
            for watcher in self.watchers:
                watcher.repeat(block, block.live, c)
            self._trips += 1
            if self._trips % _TIME_SLICE == 0:
                self.supervision.on_slice(wave)
                wave.runs_long = True
                queue = self.resting
            elif block.node.polls and self._version_at_head.get(block) == wave.version:
                queue = self.resting
        _join(queue, block, c)

    def _audit(self, c: Cohort) -> None:
        """A long job keeps writing elements that it had not written before, and a runaway loop cannot."""
        steps, written = self.wave.steps, self.supervision.work_done()
        if written != self._written:
            self._written, self._last_progress = written, steps
        elif steps - self._last_progress >= self.max_steps:
            raise c.fault(
                0, "runaway", f"runaway loop: {self.max_steps:,} instructions have run without writing anything new"
            )
        self._next_audit = steps + self.max_steps // _AUDITS

    def _check_barriers(self, block: Block, c: Cohort) -> None:
        for barrier, waiting in self.parked.items():
            if barrier is not block and is_block_barrier(barrier.first) and lies_beyond(block, barrier):
                late = np.isin(c.slot, waiting.slot)
                if late.any():
                    message = f"other threads of the block wait here, but this one went on to {block.first.location}"
                    fault = c.fault(late, "divergence", f"divergent barrier: {message}")
                    self.wave.launch.findings.report(fault, barrier.first)

    def _last_resort(self) -> None:
        met = rendezvous(self.parked)
        if not met:
            raise self._stuck()
        self.wave.version += 1
        for block, c in met:
            self._execute(block, c, start=1)

    def _state(self) -> list[object]:
        """Return all that decides what the waiting threads do next, given that memory stays as it is."""
        waiting = sorted([*self.parked.items(), *self.resting.items()], key=lambda item: item[0].position)
        return [
            (block, c.ids.tobytes(), [c.full(c[key]).tobytes() for key in members(block.live)]) for block, c in waiting
        ]

    def _stuck(self) -> ThreadFault:
        waiting = [*self.resting.items(), *self.parked.items()]
        block, c = waiting[0]
        barriers = [item for item in self.parked.items() if is_block_barrier(item[0].first)]
        kind: Kind
        if any(not head.node.polls for head in self.resting):
            kind, headline = "runaway", "runaway loop: it repeats with nothing changing"
        elif not self.resting and sum(item.size for _, item in barriers) == self.wave.population:
            kind, headline = "divergence", "divergent barrier: the threads of a block wait at different barriers"
        else:
            kind, headline = "deadlock", "deadlock: every thread is waiting, and none can go on"
        lines = [
            f"\n  {item.size} threads {'loop' if self.resting.get(at) is item else f'wait at `{at.first.opcode}`'} "
            f"at {at.first.location}; the first is {self.wave.describe_thread(int(item.ids[0]))}"
            for at, item in waiting
        ]
        lines += [f"\n  {note}" for note in self.wave.explain(int(c.slot[0]))]
        resident, blocks = len(self.wave.blocks), self.wave.launch.order.count
        if self.resting and self.wave.first + resident < blocks:
            lines.append(f"\n  {resident} of {blocks} blocks are resident, and no more start until these have exited")
        return ThreadFault(kind, headline + "".join(lines), int(c.ids[0]), block.first)


def _join(queue: dict[Block, Cohort], block: Block, c: Cohort) -> None:
    queue[block] = queue[block].merge(c, block.live) if block in queue else c


def _partition(c: Cohort, values: np.ndarray) -> list[tuple[int, Cohort]]:
    distinct = np.unique(values).tolist()
    return [(value, c if len(distinct) == 1 else c.subset(np.flatnonzero(values == value))) for value in distinct]
