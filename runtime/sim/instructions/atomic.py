"""Atomics. Threads that share an address take their turns in ascending order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder, interleave
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.instructions.compare import select
from opspec.runtime.sim.instructions.movement import bits_source
from opspec.runtime.sim.instructions.ordering import take_ordering
from opspec.runtime.sim.ptx.formats import F32_TINY, bits_of, decode, encode, flush
from opspec.runtime.sim.ptx.syntax import DTYPES, RAW
from opspec.runtime.sim.sanitizer.access import gather, locate, share
from opspec.runtime.sim.sanitizer.flags import Flags
from opspec.runtime.sim.sanitizer.span import Span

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
    reads = bool(first) and (order in ("acquire", "acq_rel") or any(map(op.is_used, op.items(0))))
    base, offset = op.pointers(first)
    operands = op.operands[first + 1 : first + (3 if operation == "cas" else 2)]
    sources = [[bits_source(op, item, name) for item in op.items(operand)] for operand in operands]

    def step(c: Cohort) -> None:
        flags = c.wave.state(Flags)
        if order in ("release", "acq_rel"):
            flags.fence(c, scope, acquires=False, releases=True)
        locate(c, site, space, base(c), count * dtype.itemsize, "write", offset)
        values = [c.full(interleave([source(c) for source in vector])).view(dtype) for vector in sources]
        for element in range(count):
            spans = locate(c, site, space, base(c), dtype.itemsize, "write", offset + element * dtype.itemsize)
            found = []
            for span in spans:
                span.check_written()
                before = span.peek()
                if not span.claim(scope, overwrites=operation == "exch" and not reads):
                    found.append(span.threads.full(before))
                    continue
                chosen = _add_flushing if name == "f32" and span.region.owner == "grid" else update
                found.append(_take_turns(span, dtype, chosen, [share(span, value[:, element]) for value in values]))
                c.wave.version += span.peek().tobytes() != before.tobytes()
                flags.access(span, scope, reads=reads, writes=True, acquires=order in ("acquire", "acq_rel"))
            if targets:
                targets[element](c, gather(c, spans, found))

    return step
