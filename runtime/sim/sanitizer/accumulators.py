"""Products in flight, and the check that nothing reads their accumulators.

A product's result is in its registers at once, but marked with its time, and may not be read until the warpgroup has
waited for that time. The compiler renames accumulators with `mov` while they are in flight, so marks follow moves.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.table import Step
from opspec.runtime.sim.ptx.syntax import Function, Instruction, Register, members, registers_in

if TYPE_CHECKING:
    from opspec.runtime.sim.engine.wave import Wave

PRODUCT = "wgmma.mma_async"
GROUPS = 64  # more than any wait can leave pending


class Products:
    """Arrays are by warp, and hold times."""

    def __init__(self, wave: Wave) -> None:
        warps = wave.size // 32
        self.issued, self.finished = np.zeros(warps, np.int32), np.zeros(warps, np.int32)
        self.groups = np.zeros((warps, GROUPS), np.int32)  # the last product of each committed group, latest first
        self.marks: dict[int, np.ndarray] = {}  # by register; several may share an array, which never changes
        self.busy = False

    def issue(self, c: Cohort, keys: list[int]) -> None:
        self.issued[c.warps], self.busy = c.wave.clocks.timeline.now, True
        self.mark(c, keys, self.issued)

    def commit(self, c: Cohort) -> None:
        self.groups[c.warps] = np.column_stack((self.issued[c.warps], self.groups[c.warps, :-1]))

    def wait(self, c: Cohort, pending: int) -> None:
        self.finished[c.warps] = np.maximum(self.finished[c.warps], self.groups[c.warps, min(pending, GROUPS - 1)])
        self.busy = bool(np.count_nonzero(self.issued > self.finished))

    def mark(self, c: Cohort, keys: list[int], times: np.ndarray | None) -> None:
        updated: dict[int, np.ndarray] = {}
        for key, old in [(key, self.marks.get(key)) for key in keys]:
            if id(old) not in updated:
                new = updated[id(old)] = np.zeros_like(self.issued) if old is None else old.copy()
                new[c.warps] = 0 if times is None else times[c.warps]
            self.marks[key] = updated[id(old)]

    def check(self, c: Cohort, keys: list[int]) -> None:
        for key in keys:
            if key in self.marks and np.count_nonzero(early := (self.marks[key] > self.finished)[c.warp]):
                site = c.wave.clocks.timeline.sites[self.marks[key][c.warp[early.argmax()]]]
                assert site is not None
                cause = f"the wgmma at {site.location} has not been committed and waited for"
                raise c.fault(early, f"missing wait: read of an accumulator, but {cause}")


def _is_renaming(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("mov.") and all(isinstance(item, Register) for item in instruction.operands)


def accumulator_registers(function: Function) -> int:
    """Return the set of registers that can hold the result of a product."""
    found = 0
    for instruction in function.body:
        if instruction.opcode.startswith(PRODUCT):
            found |= registers_in(instruction.operands[0])
    moves = [[registers_in(item) for item in move.operands] for move in function.body if found and _is_renaming(move)]
    while fresh := [to for to, source in moves if source & found and not to & found]:
        for register in fresh:
            found |= register
    return found


def watched(step: Step, instruction: Instruction, reads: int, writes: int) -> Step:
    """Add the check to a step that reads or writes these sets of accumulator registers."""
    if not reads | writes or instruction.opcode.startswith(PRODUCT):
        return step
    sources, targets, renames = members(reads), members(writes), bool(reads) and _is_renaming(instruction)

    def checked(c: Cohort) -> None:
        products = c.wave.state(Products)
        if products.busy and np.count_nonzero((products.issued > products.finished)[c.warps]):
            if not renames:
                products.check(c, sources)
            products.mark(c, targets, products.marks.get(sources[0]) if renames else None)
        step(c)

    return checked
