"""Values read from shared or local memory that was never written.

Correct code makes such reads: the compiler copies a structure with its padding, and hoists a load from a fixed address
out of the `if` that guards it. So the value is marked and followed, and the read is a fault once the value matters.
It also assigns to a bit-field by reading the word, masking it and storing it back: the word then counts as written.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, ThreadFault
from opspec.runtime.sim.engine.decoder import Decoder, Source
from opspec.runtime.sim.engine.table import Step, lookup
from opspec.runtime.sim.ptx.syntax import (
    DTYPES,
    Address,
    Immediate,
    Instruction,
    Operand,
    Vector,
    members,
    registers_in,
)
from opspec.runtime.sim.sanitizer.access import Span, locate

if TYPE_CHECKING:
    from opspec.runtime.sim.engine.wave import Wave

# A mark is 0, or the number of its read with these flags.
_FLAGS, _MASKED, _HOISTED, _COMPUTED = 8, 4, 2, 1


class FirstUnwrittenRead(Exception):
    """Tells the scheduler to run this step again, and all later ones of the wave, with `followed` around them."""


class _Read(NamedTuple):
    site: Instruction
    span: Span
    byte: int


class Marks:
    def __init__(self, wave: Wave) -> None:
        self.size = wave.size
        self.marks: dict[int, np.ndarray] = {}  # by register and thread
        self.reads: list[_Read] = []

    def get(self, c: Cohort, keys: list[int]) -> np.ndarray:
        found = np.zeros(c.size, np.int64)
        for key in keys:
            if key in self.marks:
                np.maximum(found, self.marks[key][c.ids], out=found)
        return found

    def set(self, c: Cohort, key: int, marks: np.ndarray | int) -> None:
        if key in self.marks or np.count_nonzero(marks):
            self.marks.setdefault(key, np.zeros(self.size, np.int64))[c.ids] = marks
            if not np.count_nonzero(self.marks[key]):
                del self.marks[key]

    def forbid(self, c: Cohort, marks: np.ndarray, use: Instruction) -> None:
        if np.count_nonzero(marks):
            position = int((marks != 0).argmax())
            site, span, byte = self.reads[marks[position] // _FLAGS - 1]
            thread = int(c.ids[position])
            place = span.describe(int(span.threads.ids.searchsorted(thread)), byte)
            where = f" and is used at {use.location}" if use.location != site.location else ""
            raise ThreadFault(f"read of {place}, which was never written{where}", thread, site)


def note_read(span: Span, site: Instruction, keys: list[int | None], missing: np.ndarray, hoisted: bool) -> None:
    """Mark the registers of a load that get nothing but unwritten bytes. Only if `hoisted` may they be computed on."""
    c, empty = span.threads, np.asarray(missing.reshape(len(missing), len(keys), -1).all(axis=2))
    for position, key in enumerate(keys):
        if key is not None and empty[:, position].any():
            if not c.wave.follows_marks:
                raise FirstUnwrittenRead
            marks = c.wave.state(Marks)
            marks.reads.append(_Read(site, span, position * span.size // len(keys)))
            marks.set(c, key, empty[:, position] * (len(marks.reads) * _FLAGS | hoisted * _HOISTED))


def _keys(op: Decoder, *operands: Operand) -> list[int]:
    return members(registers_in(Vector(operands)) << op.routine.base)


def check_decision(op: Decoder, c: Cohort) -> None:
    """Refuse a guard, or a transfer's operand, that is marked."""
    site, marks = op.instruction, c.wave.state(Marks)
    marks.forbid(c, marks.get(c, _keys(op, site.guard) if site.guard else _keys(op, *site.operands)), site)


def checked_guard(op: Decoder, guard: Source) -> Source:
    def read(c: Cohort) -> np.ndarray:
        check_decision(op, c)
        return guard(c)

    return read


def _result_marks(op: Decoder, sources: list[int]) -> Callable[[Cohort, Marks], np.ndarray]:
    site = op.instruction
    if op.mnemonic == "selp":
        a, b, p = (_keys(op, operand) for operand in site.operands[1:])
        first = op.source(site.operands[3], "pred")

        def selected(c: Cohort, marks: Marks) -> np.ndarray:
            chosen = np.where(first(c), marks.get(c, a), marks.get(c, b))
            return np.maximum(chosen, _computed(c, marks, marks.get(c, p), site))

        return selected
    if site.opcode in ("and.pred", "or.pred"):
        sides = [(_keys(op, operand), op.source(operand, "pred")) for operand in site.operands[1:]]

        def short_circuit(c: Cohort, marks: Marks) -> np.ndarray:
            a, b = ((marks.get(c, keys) == 0) & (read(c) == (op.mnemonic == "or")) for keys, read in sides)
            return marks.get(c, sources) * ~(a | b)

        return short_circuit
    if op.mnemonic == "mov":
        return lambda c, marks: marks.get(c, sources)
    if op.mnemonic == "bfi" or (op.mnemonic in ("and", "or") and isinstance(site.operands[2], Immediate)):
        return lambda c, marks: (found := marks.get(c, sources)) | (found != 0) * _MASKED
    if op.mnemonic == "or":

        def filled(c: Cohort, marks: Marks) -> np.ndarray:
            found = marks.get(c, sources)
            return found | _computed(c, marks, found * (found & _MASKED == 0), site)

        return filled
    return lambda c, marks: _computed(c, marks, marks.get(c, sources), site)


def _computed(c: Cohort, marks: Marks, found: np.ndarray, site: Instruction) -> np.ndarray:
    marks.forbid(c, found * (found & _HOISTED == 0), site)
    return found | (found != 0) * _COMPUTED


def _copy(op: Decoder, step: Step) -> Step:
    """A store may pass unwritten bytes on within shared and local memory, where they stay unwritten."""
    site, space, size = op.instruction, op.take_space(), DTYPES[op.take_type()].itemsize
    address, base, values = op.address(0), _keys(op, site.operands[0]), [_keys(op, item) for item in op.items(1)]

    def store(c: Cohort) -> None:
        marks = c.wave.state(Marks)
        marks.forbid(c, marks.get(c, base), site)
        step(c)
        for position, keys in enumerate(values):
            found = marks.get(c, keys)
            marks.forbid(c, found * (found & _COMPUTED), site)
            if len(pick := np.flatnonzero(found)):
                for span in locate(c.subset(pick), space, c.full(address(c))[pick] + position * size, size, "write"):
                    stored = marks.get(span.threads, keys)
                    if span.region.owner == "grid":
                        marks.forbid(span.threads, stored, site)
                    span.subset(np.flatnonzero(stored & _MASKED == 0)).forget()

    return store


def followed(op: Decoder, step: Step, reads: int, writes: int) -> Step:
    """Wrap a step so that it carries marks from its sources to its results, or refuses them."""
    site, definition = op.instruction, lookup(op.instruction.opcode)
    sources, targets = members(reads << op.routine.base), members(writes << op.routine.base)
    pure = (
        targets and definition and not definition.gate and not any(isinstance(item, Address) for item in site.operands)
    )
    store = _copy(op, step) if op.mnemonic == "st" else None
    result = _result_marks(op, sources) if pure else None

    def run(c: Cohort) -> None:
        marks = c.wave.state(Marks)
        found: np.ndarray | int = 0
        if not marks.marks.keys().isdisjoint(sources):
            if store:
                return store(c)
            if result:
                found = result(c, marks)
            else:
                marks.forbid(c, marks.get(c, sources), site)
        for key in targets:
            marks.set(c, key, found)
        return step(c)

    return run
