"""`cp.async`. The bytes move at once, but the destination stays unreadable until the thread waits for them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Pointers, Step
from opspec.runtime.sim.engine.decoder import Decoder, Source
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.syntax import RAW, Instruction, Register
from opspec.runtime.sim.sanitizer.access import gather, locate, share
from opspec.runtime.sim.sanitizer.span import Span


@dataclass
class Transfer:
    span: Span
    writes: bool
    groups: np.ndarray  # for each of the span's threads, how many groups it had committed before


class Copies:
    """The copies in flight in a wave."""

    def __init__(self, wave: Wave) -> None:
        self.committed = np.zeros(wave.size, np.int64)
        self.transfers: list[Transfer] = []

    def start(self, span: Span, writes: bool) -> None:
        self.transfers.append(Transfer(span, writes, self.committed[span.threads.ids]))

    def wait(self, c: Cohort, keep: int, agent: int | None = None) -> None:
        """Finish the threads' copies, except their `keep` latest groups. With -1, uncommitted ones finish too."""
        limits = np.zeros_like(self.committed)
        limits[c.ids] = self.committed[c.ids] - keep
        transfers, self.transfers = self.transfers, []
        for transfer in transfers:
            span = transfer.span
            done = transfer.groups < limits[span.threads.ids]
            count = np.count_nonzero(done)
            if 0 < count < len(done):
                transfer.span, transfer.groups = span.subset(np.flatnonzero(~done)), transfer.groups[~done]
                span = span.subset(np.flatnonzero(done))
            if count < len(done):
                self.transfers.append(transfer)
            if count and transfer.writes:
                span.finish_write(agent)
            elif count:
                span.finish_read()

    def finish(self) -> None:
        for transfer in self.transfers:
            if not transfer.writes:
                transfer.span.finish_read()


def _read(c: Cohort, site: Instruction, addresses: Pointers | np.ndarray, size: int, offset: int = 0) -> np.ndarray:
    spans = locate(c, site, "global", addresses, size, "read", offset)
    values = gather(c, spans, [span.read(pending=True) for span in spans])
    for span in spans:
        if span.region.shadow:
            c.wave.state(Copies).start(span, writes=False)
    return values


def _read_some(c: Cohort, site: Instruction, addresses: np.ndarray, counts: np.ndarray, size: int) -> np.ndarray:
    """Read the first `counts` bytes at each address, and fill up with zeros."""
    if np.count_nonzero(over := counts > size):
        raise c.fault(over, "operand", f"a source size of {counts[over.argmax()]} is more than the {size} bytes copied")
    if np.count_nonzero(misaligned := (addresses & size - 1 != 0) & (counts > 0)):
        raise c.fault(
            misaligned,
            "alignment",
            f"misaligned address: the source of a {size}-byte copy is not on a multiple of {size}",
        )
    values = np.zeros(c.size, RAW[size])
    if len(whole := np.flatnonzero(counts == size)):
        values[whole] = _read(c.subset(whole), site, addresses[whole], size)
    if np.count_nonzero(partial := counts % size):
        threads, places = np.nonzero(np.arange(size) < partial[:, None])
        values.view(np.uint8)[threads * size + places] = _read(c.subset(threads), site, addresses[threads] + places, 1)
    return values


def _source_size(op: Decoder, size: int, hinted: bool) -> Source | None:
    if len(op.operands) - hinted < 4:
        return None
    operand = op.operands[3]
    if isinstance(operand, Register) and operand.dtype.kind == "b":
        ignored = op.source(operand, "pred")
        return lambda c: np.where(ignored(c), 0, size)
    return op.source(operand, "u32")


@instruction("cp.async.ca", "cp.async.cg")
def _copy(op: Decoder) -> Step:
    op.need("shared", "shared::cta")
    op.need("global")
    size, site = op.constant(2), op.instruction
    source_size = _source_size(op, size, bool(op.take("L2::cache_hint")))
    op.ignore("L2::")
    (to, to_offset), (source, offset) = op.pointers(0), op.pointers(1)

    def step(c: Cohort) -> None:
        counts = source_size(c) if source_size else None
        if counts is None or not np.count_nonzero(counts != size):
            values = _read(c, site, source(c), size, offset)
        else:
            values = _read_some(c, site, c.full(source(c).values + offset), c.full(counts), size)
        for span in locate(c, site, "shared", to(c), size, "write", to_offset):
            span.write(share(span, values), pending=True)
            c.wave.state(Copies).start(span, writes=True)

    return step


@instruction("cp.async.commit_group")
def _commit(op: Decoder) -> Step:
    def step(c: Cohort) -> None:
        c.wave.state(Copies).committed[c.ids] += 1

    return step


@instruction("cp.async.wait_group", "cp.async.wait_all", first="read")
def _wait(op: Decoder) -> Step:
    keep = op.constant(0) if op.operands else -1
    return lambda c: c.wave.state(Copies).wait(c, keep)
