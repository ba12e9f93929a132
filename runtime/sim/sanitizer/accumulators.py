"""The registers of `wgmma`: its accumulators, and the fragments of A.

A product's result is in its registers at once, but marked with its time, and they may not be used until the warpgroup
has waited for that time. The compiler renames accumulators with `mov` while they are in flight, so marks follow moves.
In the other direction, a `wgmma.fence` must lie between other writes to these registers and the product.
"""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.watchers import Watcher
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.syntax import Function, Instruction, Register, Vector, members, registers_in
from opspec.runtime.sim.sanitizer.clocks import Clocks

PRODUCT = "wgmma.mma_async"
GROUPS = 64  # more than any wait can leave pending
_Marks = dict[int, np.ndarray]  # by register, a time for each warp; several may share an array, which never changes


class Products:
    """Arrays are by warp, and hold times."""

    def __init__(self, wave: Wave) -> None:
        self.timeline, self.findings = wave.state(Clocks).timeline, wave.launch.findings
        self.issued, self.finished, self.fenced, self.waited = np.zeros((4, wave.size // 32), np.int32)
        self.groups = np.zeros((wave.size // 32, GROUPS), np.int32)  # each committed group's last product, latest first
        self.results: _Marks = {}  # the product that writes it
        self.operands: _Marks = {}  # the product that reads it as A
        self.written: dict[int, tuple[Instruction, np.ndarray]] = {}  # since the warp's last fence, as a mask of warps
        self.busy = False

    def issue(self, c: Cohort, site: Instruction, results: list[int], operands: list[int]) -> None:
        self._check_fence(c, site, results + operands)
        self.issued[c.warps], self.busy = self.timeline.now, True
        self.mark(self.results, c, results, self.issued)
        self.mark(self.operands, c, operands, self.issued)

    def fence(self, c: Cohort, site: Instruction) -> None:
        self.timeline.tick(site)
        self.fenced[c.warps] = self.timeline.now
        others = np.ones(len(self.fenced), bool)
        others[c.warps] = False
        kept = {id(warps): warps & others for _, warps in self.written.values()} if others.any() else {}
        kept = {key: warps for key, warps in kept.items() if warps.any()}
        self.written = {key: (at, kept[id(warps)]) for key, (at, warps) in self.written.items() if id(warps) in kept}

    def commit(self, c: Cohort) -> None:
        self.groups[c.warps] = np.column_stack((self.issued[c.warps], self.groups[c.warps, :-1]))

    def wait(self, c: Cohort, site: Instruction, pending: int) -> None:
        self.timeline.tick(site)
        self.waited[c.warps] = self.timeline.now
        self.finished[c.warps] = np.maximum(self.finished[c.warps], self.groups[c.warps, min(pending, GROUPS - 1)])
        self.busy = bool(np.count_nonzero(self.issued > self.finished))

    def mark(self, marks: _Marks, c: Cohort, keys: list[int], times: np.ndarray | None) -> None:
        updated: dict[int, np.ndarray] = {}
        for key, old in [(key, marks.get(key)) for key in keys]:
            if id(old) not in updated:
                new = updated[id(old)] = np.zeros_like(self.issued) if old is None else old.copy()
                new[c.warps] = 0 if times is None else times[c.warps]
            marks[key] = updated[id(old)]

    def note_write(self, c: Cohort, site: Instruction, keys: list[int]) -> None:
        warps = c.lanes_present != 0
        for key in keys:
            self.written[key] = site, warps | self.written[key][1] if key in self.written else warps

    def check(self, marks: _Marks, c: Cohort, site: Instruction, keys: list[int], access: str) -> None:
        for key in keys:
            if key in marks and np.count_nonzero(early := (marks[key] > self.finished)[c.warp]):
                product = self.timeline.sites[marks[key][c.warp[early.argmax()]]]
                assert product is not None
                cause = f"the wgmma at {product.location} has not been committed and waited for"
                self.findings.report(c.fault(early, "wait", f"missing wait: {access}, but {cause}"), site, product)

    def _check_fence(self, c: Cohort, site: Instruction, keys: list[int]) -> None:
        if np.count_nonzero(never := self.fenced[c.warp] == 0):
            message = "missing wgmma.fence: the warpgroup's first wgmma must come after one"
            self.findings.report(c.fault(never, "wgmma", message), site)
        for key in self.written.keys() & keys:
            other, warps = self.written[key]
            if not np.count_nonzero(late := warps[c.warp]):
                continue
            message = (
                f"missing wgmma.fence: a register of this wgmma is written at {other.location}, after the last one"
            )
            if np.count_nonzero(unfenced := late & (self.fenced < self.waited)[c.warp]):
                self.findings.report(c.fault(unfenced, "wgmma", message), site, other)
            if other.opcode.startswith("mov."):  # the compiler puts constants where it likes
                continue
            message += ". If the compiler moved that write there, pin the register with an empty asm before the fence"
            self.findings.note("wgmma", site, message, other)


def _is_renaming(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("mov.") and all(isinstance(item, Register) for item in instruction.operands)


def _product_registers(function: Function) -> int:
    """Return the set of registers that can hold the result of a product, or a fragment of its A."""
    found = 0
    for instruction in function.body:
        if instruction.opcode.startswith(PRODUCT):
            found |= registers_in(Vector(tuple(item for item in instruction.operands[:2] if isinstance(item, Vector))))
    moves = [[registers_in(item) for item in move.operands] for move in function.body if found and _is_renaming(move)]
    while fresh := [to | source for to, source in moves if bool(source & found) != bool(to & found)]:
        for registers in fresh:
            found |= registers
    return found


class _WgmmaRegisters(Watcher):
    def wrap(self, op: Decoder, step: Step) -> Step:
        watched, site = op.frame.fact(_product_registers) << op.frame.base, op.instruction
        sources, targets = members(op.reads & watched), members(op.writes & watched)
        if not (sources or targets) or site.opcode.startswith(PRODUCT):
            return step
        renames, moves = bool(sources) and _is_renaming(site), site.opcode.startswith("mov.")

        def checked(c: Cohort) -> None:
            products = c.wave.state(Products)
            if products.busy and np.count_nonzero((products.issued > products.finished)[c.warps]):
                if not renames:
                    products.check(products.results, c, site, sources, "read of an accumulator")
                if not moves:
                    products.check(products.results, c, site, targets, "write to an accumulator")
                products.check(products.operands, c, site, targets, "write to a fragment of A")
                products.mark(products.results, c, targets, products.results.get(sources[0]) if renames else None)
            if renames and sources[0] in products.written:
                products.written[targets[0]] = products.written[sources[0]]
            elif targets and not renames:
                products.note_write(c, site, targets)
            step(c)

        return checked


WGMMA_REGISTERS = _WgmmaRegisters()
