"""Undefined values: those read from shared or local memory that was never written, or shuffled from an absent lane.

Correct code makes such reads: the compiler copies a structure with its padding, and hoists a load from a fixed address
out of the `if` that guards it, and a reduction shuffles in lanes whose results it drops. So the value is marked and
followed, and is a fault once it matters.

The compiler also assigns to a bit-field by reading the word, masking it and storing it back: the word then
counts as written.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.findings import Kind, ThreadFault
from opspec.runtime.sim.engine.lanes import FULL, LANE_BITS, by_lane, source_lanes
from opspec.runtime.sim.engine.table import lookup
from opspec.runtime.sim.engine.watchers import AddWatcher, Watcher
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.syntax import DTYPES, Address, Immediate, Instruction, members
from opspec.runtime.sim.sanitizer.access import locate
from opspec.runtime.sim.sanitizer.span import Span

# A mark is 0, or the number of its origin with these flags.
_FLAGS, _MASKED, _HOISTED, _COMPUTED = 8, 4, 2, 1


class _Origin(NamedTuple):
    kind: Kind
    site: Instruction
    describe: Callable[[int], str]  # given the thread that uses the value


class Marks:
    def __init__(self, wave: Wave) -> None:
        self.size, self.findings = wave.size, wave.launch.findings
        self.marks: dict[int, np.ndarray] = {}  # by register and thread
        self.origins: list[_Origin] = []
        self.following = False

    def new(self, origin: _Origin, hoisted: bool) -> int:
        """Return a mark. Only if `hoisted` may the value be computed on."""
        if not self.following:
            self.following = True
            raise AddWatcher(_FOLLOWER)
        self.origins.append(origin)
        return len(self.origins) * _FLAGS | hoisted * _HOISTED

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
            kind, site, describe = self.origins[marks[position] // _FLAGS - 1]
            thread = int(c.ids[position])
            where = f" and is used at {use.location}" if use.location != site.location else ""
            self.findings.report(ThreadFault(kind, describe(thread) + where, thread), site, use)


def note_read(span: Span, keys: list[int | None], missing: np.ndarray, hoisted: bool) -> None:
    """Mark the registers of a load that get nothing but unwritten bytes."""
    c, empty = span.threads, np.asarray(missing.reshape(len(missing), len(keys), -1).all(axis=2))
    for position, key in enumerate(keys):
        if key is not None and empty[:, position].any():
            first = int(empty[:, position].argmax())

            def describe(thread: int, byte: int = position * span.size // len(keys), first: int = first) -> str:
                own = np.flatnonzero(c.ids == thread)  # a shuffle may have passed the value on
                return f"read of {span.describe(int(own[0]) if len(own) else first, byte)}, which was never written"

            marks = c.wave.state(Marks)
            marks.set(c, key, empty[:, position] * marks.new(_Origin("unwritten", span.site, describe), hoisted))


def _shuffled_lanes(op: Decoder) -> Callable[[Cohort], tuple[np.ndarray, np.ndarray]]:
    """Return a function that gives the thread that each thread reads, and masks those for which it takes no part."""
    mode, lane, control = op.need("up", "down", "bfly", "idx"), op.source(2, "s32"), op.source(3, "s32")
    mask = op.source(4, "b32")

    def find(c: Cohort) -> tuple[np.ndarray, np.ndarray]:
        source, _ = source_lanes(mode, c.lane, lane(c), control(c))
        return c.ids - c.lane + source, mask(c) & c.lanes_present[c.warp] & LANE_BITS[source] == 0

    return find


class _AbsentLanes(Watcher):
    def wrap(self, op: Decoder, step: Step) -> Step:
        if op.mnemonic != "shfl.sync":
            return step
        find, mask, keys = _shuffled_lanes(op), op.source(4, "b32"), op.keys(op.items(0)[0])
        message = "undefined shuffle: it reads a lane that has exited, does not exist or is not in the mask"
        origin = _Origin("shuffle", op.instruction, lambda thread: message)

        def shuffle(c: Cohort) -> None:
            named = mask(c)
            if (len(named) > 1 or named[0] != FULL or not c.whole_warps) and np.count_nonzero(absent := find(c)[1]):
                marks = c.wave.state(Marks)
                found = np.where(absent, marks.new(origin, hoisted=True) | _COMPUTED, marks.get(c, keys))
                for key in keys:
                    marks.set(c, key, found)
            step(c)

        return shuffle


def _result_marks(op: Decoder, sources: list[int]) -> Callable[[Cohort, Marks], np.ndarray]:
    site = op.instruction
    if op.mnemonic == "shfl.sync":
        find, value, rest = _shuffled_lanes(op), op.keys(site.operands[1]), op.keys(*site.operands[2:])

        def shuffled(c: Cohort, marks: Marks) -> np.ndarray:
            marks.forbid(c, marks.get(c, rest), site)
            return by_lane(c, marks.get(c, value))[find(c)[0]]

        return shuffled
    if op.mnemonic == "selp":
        a, b, p = (op.keys(operand) for operand in site.operands[1:])
        first = op.source(site.operands[3], "pred")

        def selected(c: Cohort, marks: Marks) -> np.ndarray:
            chosen = np.where(first(c), marks.get(c, a), marks.get(c, b))
            return np.maximum(chosen, _computed(c, marks, marks.get(c, p), site))

        return selected
    if site.opcode in ("and.pred", "or.pred"):
        sides = [(op.keys(operand), op.source(operand, "pred")) for operand in site.operands[1:]]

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
    address, base, values = op.address(0), op.keys(site.operands[0]), [op.keys(item) for item in op.items(1)]

    def store(c: Cohort) -> None:
        marks = c.wave.state(Marks)
        marks.forbid(c, marks.get(c, base), site)
        step(c)
        for position, keys in enumerate(values):
            found = marks.get(c, keys)
            marks.forbid(c, found * (found & _COMPUTED), site)
            if len(pick := np.flatnonzero(found)):
                for span in locate(
                    c.subset(pick), site, space, c.full(address(c))[pick] + position * size, size, "write"
                ):
                    stored = marks.get(span.threads, keys)
                    if span.region.owner == "grid":
                        marks.forbid(span.threads, stored, site)
                    span.subset(np.flatnonzero(stored & _MASKED == 0)).forget()

    return store


def _followed(op: Decoder, step: Step) -> Step:
    """Wrap a step so that it carries marks from its sources to its results, or refuses them."""
    site, definition = op.instruction, lookup(op.instruction.opcode)
    sources, targets = members(op.reads), members(op.writes)
    carries = definition and (not definition.gate or op.mnemonic == "shfl.sync")
    pure = targets and carries and not any(isinstance(item, Address) for item in site.operands)
    store = _copy(op, step) if op.mnemonic == "st" else None
    result = _result_marks(op, sources) if pure else None
    carriers = op.keys(op.items(0)[0]) if op.mnemonic == "shfl.sync" else targets  # not a shuffle's predicate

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
            marks.set(c, key, found if key in carriers else 0)
        return step(c)

    return run


class _Follower(Watcher):
    """It joins a wave at the first undefined value."""

    def wrap(self, op: Decoder, step: Step) -> Step:
        return _followed(op, step)

    def decide(self, op: Decoder, c: Cohort) -> None:
        site, marks = op.instruction, c.wave.state(Marks)
        if marks.marks:
            marks.forbid(c, marks.get(c, op.keys(site.guard) if site.guard else op.keys(*site.operands)), site)


ABSENT_LANES, _FOLLOWER = _AbsentLanes(), _Follower()
