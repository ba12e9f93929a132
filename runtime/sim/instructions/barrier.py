"""A block's 16 barriers: `__syncthreads` and its kin, and named barriers for some of the warps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Gate, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.flow import is_block_barrier
from opspec.runtime.sim.sanitizer.clocks import Clocks

_MNEMONICS = [f"{name}{scope}" for name in ("bar", "barrier") for scope in ("", ".cta")]
_WAITING = [f"{name}.{kind}" for name in _MNEMONICS for kind in ("sync", "arrive")]
_REDUCING = [f"{name}.red" for name in _MNEMONICS]


@dataclass
class _Round:
    """The warps that have arrived at one barrier of one block."""

    expected: int  # threads, or 0 for all that have not exited
    clock: np.ndarray
    warps: list[int] = field(default_factory=list)
    waiters: list[int] = field(default_factory=list)


class _Barriers:
    def __init__(self, wave: Wave) -> None:
        self.wave, self.clocks = wave, wave.state(Clocks)
        self.rounds: dict[tuple[int, int], _Round] = {}
        self.arrived = np.zeros(wave.size, bool)  # by thread
        self.votes = np.zeros(wave.size, bool)
        self.counted = np.zeros(wave.size // 32, bool)  # by warp
        self.released = np.zeros(wave.size // 32, bool)
        self.ayes = np.zeros(wave.size // 32, np.uint32)
        self.voters = np.zeros(wave.size // 32, np.uint32)

    def arrive(self, c: Cohort, number: np.ndarray, expected: np.ndarray, waits: bool) -> np.ndarray:
        """Count the warps that are complete, and return the threads that may go on."""
        wave, clocks = self.wave, self.clocks
        self.arrived[c.ids] |= ~self.released[c.warp]
        complete = np.packbits(self.arrived, bitorder="little").view(np.uint32) == wave.alive_lanes
        fresh = c.warps[(complete & ~self.counted)[c.warps]]
        for warp, position in zip(fresh.tolist(), c.warp.searchsorted(fresh).tolist(), strict=True):
            slot, first = divmod(32 * warp, wave.width)
            key, count = (slot, number.item(position)), expected.item(position)
            if key[1] > 15 or count % 32:
                raise c.fault(
                    position, "operand", f"barrier {key[1]} for {count} threads: expected 0 to 15, and whole warps"
                )
            if (turn := self.rounds.get(key)) is None:
                turn = self.rounds[key] = _Round(count, np.zeros(clocks.columns, np.int32))
            if (turn.expected or wave.width) != (count or wave.width):
                raise c.fault(
                    position, "operand", f"barrier {key[1]} is given {count} threads here and {turn.expected} elsewhere"
                )
            np.maximum(turn.clock, clocks.rows[warp], out=turn.clock)
            turn.clock[first : first + 32] = clocks.timeline.now
            turn.warps.append(warp)
            turn.waiters += [warp] * waits
            self.counted[warp], self.released[warp] = True, not waits
            wave.version += 1
            self._complete(key)
        for key in [key for key, turn in self.rounds.items() if not turn.expected]:  # threads may have exited
            self._complete(key)
        passing = self.released[c.warp]
        self.arrived[c.ids[passing]] = False
        done = self.released & ~self.arrived.reshape(-1, 32).any(axis=1)
        self.counted[done] = self.released[done] = False
        return passing

    def _complete(self, key: tuple[int, int]) -> None:
        wave, turn = self.wave, self.rounds[key]
        needed = turn.expected // 32 or np.count_nonzero(wave.alive_lanes.reshape(len(wave.blocks), -1)[key[0]])
        if len(turn.warps) >= needed:
            del self.rounds[key]
            waiters = np.array(turn.waiters, np.int64)
            self.clocks.rows[waiters], self.released[waiters] = turn.clock, True
            voters = wave.alive.reshape(-1, 32).take(waiters, axis=0)
            self.voters[waiters] = np.count_nonzero(voters)
            self.ayes[waiters] = np.count_nonzero(self.votes.reshape(-1, 32).take(waiters, axis=0) & voters)
            wave.version += 1


def _whole_blocks(c: Cohort) -> bool | np.ndarray:
    wave = c.wave
    if c.size == wave.population:
        wave.state(Clocks).sync_blocks(slice(None), wave.alive_counts > 0)
        return True
    running = wave.alive_counts > 0
    complete = running & (np.bincount(c.slot, minlength=len(running)) == wave.alive_counts)
    if complete.any():
        wave.state(Clocks).sync_blocks(complete, running)
    return complete[c.slot]


def _gate(op: Decoder) -> Gate:
    reduces = op.mnemonic in _REDUCING
    operands = op.operands[1:-1] if reduces else op.operands
    number, votes = op.source(operands[0], "u32"), op.source(op.operands[-1], "pred") if reduces else None
    expected = op.source(operands[1], "u32") if len(operands) > 1 else lambda c: np.zeros(1, np.uint32)
    waits = not op.mnemonic.endswith("arrive")

    def named(c: Cohort) -> np.ndarray:
        barriers = c.wave.state(_Barriers)
        if votes:
            barriers.votes[c.ids] = votes(c)
        return barriers.arrive(c, c.full(number(c)), c.full(expected(c)), waits)

    return _whole_blocks if is_block_barrier(op.instruction) else named


@instruction(*_WAITING, first="read", gate=_gate)
def _wait(op: Decoder) -> Step:
    op.take("aligned")
    return lambda c: None


@instruction(*_REDUCING, gate=_gate)
def _reduce(op: Decoder) -> Step:
    op.take("aligned")
    outcomes: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
        "popc": lambda ayes, voters: ayes.astype(np.uint32),
        "and": np.equal,
        "or": lambda ayes, voters: ayes != 0,
    }
    outcome, write = outcomes[op.need(*outcomes)], op.target(0, op.need("u32", "pred"))
    votes, whole = op.source(op.operands[-1], "pred"), is_block_barrier(op.instruction)

    def step(c: Cohort) -> None:
        if whole:
            write(c, outcome(np.bincount(c.slot, c.full(votes(c)))[c.slot], c.wave.alive_counts[c.slot]))
        else:
            barriers = c.wave.state(_Barriers)
            write(c, outcome(barriers.ayes[c.warp], barriers.voters[c.warp]))

    return step
