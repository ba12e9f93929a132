"""Atomics and fences. Threads that share an address take their turns in ascending order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.decoder import Decoder, interleave
from opspec.runtime.sim.engine.table import Step, instruction
from opspec.runtime.sim.instructions.compare import select
from opspec.runtime.sim.instructions.movement import bits_source, take_ordering
from opspec.runtime.sim.ptx.formats import F32_TINY, bits_of, decode, encode, flush
from opspec.runtime.sim.ptx.syntax import DTYPES, RAW, Function, Vector, registers_in
from opspec.runtime.sim.sanitizer.access import Span, gather, locate, share

_Update = Callable[..., np.ndarray]
_UPDATES: dict[str, _Update] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "cas": lambda old, expected, new: select(new, old, old == expected),
}


def guessed_registers(function: Function) -> int:
    """Return the set of registers that a compare-and-swap expects to find.

    A loop of them may start from a plain load, which is no race: a stale value costs only one more try.
    """
    found = 0
    for item in function.body:
        if item.opcode.startswith("atom") and ".cas" in item.opcode:
            found |= registers_in(item.operands[2])
    moves = [item.operands for item in function.body if found and item.opcode.startswith(("mov.", "cvt."))]
    while fresh := [source for to, source, *_ in moves if registers_in(to) & found and registers_in(source) & ~found]:
        found |= registers_in(Vector(tuple(fresh)))
    return found


def _on_halves(operation: str, name: str) -> _Update:
    update: _Update = {"add": np.add, "min": np.fmin, "max": np.fmax}[operation]
    return lambda a, b: encode(update(decode(a.view(np.uint16), name), decode(b.view(np.uint16), name)), name).view(
        a.dtype
    )


def _add_flushing(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return flush(flush(a) + flush(b))


def _take_turns(span: Span, dtype: np.dtype, update: _Update, operands: list[np.ndarray]) -> np.ndarray:
    """Apply every thread's update to memory, and return what each found there."""
    cells = span.region.cells[span.size].view(dtype)
    order = span.index.argsort(kind="stable")
    index = span.index[order]
    starts = np.flatnonzero(np.diff(index, prepend=-1))
    counts = np.diff(starts, append=len(index))
    found = np.empty(len(index), dtype)
    scan = np.add if update is _add_flushing else update
    if isinstance(scan, np.ufunc) and len(starts) < counts.max():  # few addresses: one scan for each
        pending = []
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            turns = order[start : start + count]
            terms = np.concatenate((cells[index[start]][None], operands[0][turns]))
            history = scan.accumulate(terms, dtype=dtype)
            if scan is not update and any(((np.abs(x) < F32_TINY) & (x != 0)).any() for x in (terms, history)):
                pending.append((start, count))
            else:
                found[turns], cells[index[start]] = history[:-1], history[-1]
        starts, counts = np.array(pending, np.int64).reshape(-1, 2).T
    while len(starts):  # many addresses: one round for each turn
        turns, where = order[starts], index[starts]
        found[turns] = old = cells[where]
        cells[where] = bits_of(update(old, *[operand[turns] for operand in operands])).view(dtype)
        more = counts > 1
        starts, counts = starts[more] + 1, counts[more] - 1
    return found.view(RAW[span.size])


@instruction("atom", polls=True)
@instruction("red")
def _atomic(op: Decoder) -> Step:
    space, (order, scope), operation, name = op.take_space(), take_ordering(op), op.need(*_UPDATES), op.take_type()
    op.take("noftz")
    count, dtype, site = int(op.take("v2", "v4", "v8")[1:] or 1), DTYPES[name], op.instruction
    update = _on_halves(operation, name.removesuffix("x2")) if "f16" in name else _UPDATES[operation]
    first = int(op.mnemonic == "atom")
    targets = op.targets(0, name) if first else []
    acquires = any(map(op.is_used, op.items(0))) if first else False
    base, offset = op.pointers(first)
    operands = op.operands[first + 1 : first + (3 if operation == "cas" else 2)]
    sources = [[bits_source(op, item, name) for item in op.items(operand)] for operand in operands]

    def step(c: Cohort) -> None:
        clocks = c.wave.clocks
        if order in ("release", "acq_rel"):
            clocks.fence(c, scope)
        locate(c, space, base(c), count * dtype.itemsize, "write", offset)
        values = [c.full(interleave([source(c) for source in vector])).view(dtype) for vector in sources]
        for element in range(count):
            spans = locate(c, space, base(c), dtype.itemsize, "write", offset + element * dtype.itemsize)
            found = []
            for span in spans:
                span.check_written()
                span.claim(site, strong=True)
                before = span.peek()
                chosen = _add_flushing if name == "f32" and span.region.owner == "grid" else update
                found.append(_take_turns(span, dtype, chosen, [share(span, value[:, element]) for value in values]))
                c.wave.version += span.peek().tobytes() != before.tobytes()
            if targets:
                targets[element](c, gather(c, spans, found))
        clocks.signal(c)
        if acquires:
            clocks.observe(c, scope == "gpu" and spans[0].region.owner == "grid")

    return step


@instruction("fence", "membar")
def _fence(op: Decoder) -> Step:
    order = op.take("sc", "acq_rel", "acquire", "release")
    scope = "cta" if op.need("cta", "cluster", "gl", "gpu", "sys") in ("cta", "cluster") else "gpu"
    return (lambda c: None) if order == "acquire" else lambda c: c.wave.clocks.fence(c, scope)
