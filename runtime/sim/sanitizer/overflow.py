"""Finds 32-bit arithmetic that wrapped on its way to an address or to a condition on indices.

Hashes wrap on purpose, but their exact values point nowhere. So a value that wrapped is a fault only where the exact
address lies in an array, or where the exact index is no larger than the arrays.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.watchers import Watcher
from opspec.runtime.sim.ptx.syntax import Address, Function, Instruction, Register, Symbol, Vector, members
from opspec.runtime.sim.ptx.syntax import registers_in as registers
from opspec.runtime.sim.sanitizer.excess import (
    INTEGERS,
    MODULAR,
    TYPED,
    Values,
    as_signed,
    exact_result,
    operand_readers,
)
from opspec.runtime.sim.sanitizer.loops import Loops

_SAMPLE_STEPS = 40_000
_FIX = "Widen the index to int64_t before the arithmetic, or declare a `max` for the size"
_ORDERINGS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_ORDERINGS |= {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}


class SampleEnded(Exception):
    """The sample has run for as long as it may."""


def _index_registers(function: Function) -> int:
    """Return the registers that arithmetic derives from a block's index or a parameter, as opposed to data."""
    found, derived = 0, []
    for item in function.body:
        mnemonic, operands = item.opcode.partition(".")[0], item.operands
        if item.opcode.rpartition(".")[2] not in INTEGERS or len(operands) < 2:
            continue
        source = operands[1].target if isinstance(operands[1], Symbol) else None
        if item.opcode.startswith("ld.param") or (isinstance(source, str) and "ctaid" in source):
            found |= registers(operands[0])
        elif mnemonic in (*MODULAR, *TYPED, "cvt", "or", "selp"):
            derived.append((registers(operands[0]), registers(Vector(operands[1:]))))
    while fresh := [to for to, sources in derived if sources & found and to & ~found]:
        for to in fresh:
            found |= to
    return found


def _report(c: Cohort, where: np.ndarray, keys: list[int], use: Instruction, effect: str) -> None:
    origin = c.wave.state(Values).origin(keys) or use
    message = f"32-bit overflow: a value wraps here, and {effect} at {use.location}. {_FIX}"
    c.wave.launch.findings.report(c.fault(where, "overflow", message), origin, use)


def _address_check(op: Decoder, address: Address, key: int) -> Step:
    def check(c: Cohort) -> None:
        values = c.wave.state(Values)
        if key not in values.excess:
            return
        exact, wrapped = c.full(values.exact(c, key)) + address.offset, values.excess[key].amounts[c.ids] != 0
        for region in values.regions.values():
            if np.count_nonzero(hit := wrapped & (exact >= region.start) & (exact < region.end)):
                place = region.describe(int(exact[hit.argmax()]) - region.start)
                effect = f"so misses {place}, which has {region.extent()}, in the access"
                _report(c, hit, [key], op.instruction, effect)

    return check


def _comparison(op: Decoder) -> Callable[[Cohort], np.ndarray | None] | None:
    """Return the exact outcome of a `setp` on indices, if it may differ."""
    name, operands = op.modifiers[-1], op.operands[1:3]
    if name not in INTEGERS or len(op.operands) > 3:
        return None
    (a, x), (b, y) = (operand_readers(op, item, name.replace("b", "s")) for item in operands)
    ordering, keys = _ORDERINGS.get(op.modifiers[0]), op.keys(*operands)
    of_indices = not registers(Vector(operands)) & ~op.frame.fact(_index_registers)

    def compare(c: Cohort) -> np.ndarray | None:
        values, left, right = c.wave.state(Values), a(c), b(c)
        c.wave.state(Loops).compared(op.instruction, c.ids, left - right)
        if not (ordering and of_indices and values.origin(keys)):
            return None
        sound = (values.plausible(left) | (left == x(c))) & (values.plausible(right) | (right == y(c)))
        return np.where(sound, ordering(left, right), ordering(x(c), y(c)))

    return compare


class _Overflow(Watcher):
    def wrap(self, op: Decoder, step: Step) -> Step:
        site, sources, targets = op.instruction, members(op.reads), members(op.writes)
        addresses = [item for item in site.operands if isinstance(item, Address)]
        checks = [_address_check(op, item, op.key(item.base)) for item in addresses if isinstance(item.base, Register)]
        analyse = _comparison if op.mnemonic == "setp" else exact_result
        formula = analyse(op) if targets and isinstance(site.operands[0], Register) else None

        def followed(c: Cohort) -> None:
            values = c.wave.state(Values)
            for check in checks:
                check(c)
            exact, origin = formula(c) if formula else None, values.origin(sources) or site
            step(c)
            for key in targets:
                values.writers[key] = site
                values.record(c, key, 0 if exact is None else exact - as_signed(c[key]), origin)

        return followed

    def decide(self, op: Decoder, c: Cohort) -> None:
        guard, excess = op.instruction.guard, c.wave.state(Values).excess
        if guard and (key := op.key(guard)) in excess and np.count_nonzero(wrong := excess[key].amounts[c.ids] != 0):
            _report(c, wrong, [key], op.instruction, "so changes the outcome of the condition")

    def repeat(self, head: object, live: int, c: Cohort) -> None:
        if c.wave.steps > _SAMPLE_STEPS:
            raise SampleEnded
        values = c.wave.state(Values)
        keys = [key for key in members(live) if c[key].dtype.kind in "iu" and c[key].itemsize >= 4]
        for key, exact in c.wave.state(Loops).skip(head, c.ids, {key: values.exact(c, key) for key in keys}).items():
            c[key] = exact.astype(c[key].dtype)
            c.dirty |= 1 << key
            values.record(c, key, exact - as_signed(c[key]), values.origin([key]) or values.writers[key])


OVERFLOW = _Overflow()
