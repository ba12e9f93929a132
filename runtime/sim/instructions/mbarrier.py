"""`mbarrier` instructions. The token that an arrival returns holds the phase, and above it the pending count."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.decoder import Decoder, Source
from opspec.runtime.sim.engine.table import Step, instruction
from opspec.runtime.sim.instructions.async_copy import Copies
from opspec.runtime.sim.instructions.phases import Mbarrier, Mbarriers, Positions, locate_barriers

Finder = Callable[[Cohort], Iterator[tuple[Mbarrier, Cohort, Positions]]]


def barrier_operand(op: Decoder, position: int, space: str) -> Finder:
    """Return a function that yields each barrier named, with its threads and their positions."""
    address, site = op.address(position), op.instruction

    def find(c: Cohort) -> Iterator[tuple[Mbarrier, Cohort, Positions]]:
        for span, positions in locate_barriers(c, space, address(c)):
            yield c.wave.state(Mbarriers).find(span, site), span.threads, positions

    return find


def _space(op: Decoder) -> str:
    op.take("cta", "cluster")
    op.need("b64")
    return op.take_space()


def _counts(op: Decoder, position: int) -> Source:
    read = op.source(position, "u32")
    return lambda c: c.full(read(c)).astype(np.int64)


@instruction("mbarrier.init", "mbarrier.inval")
def _set_up(op: Decoder) -> Step:
    space, address, site = _space(op), op.address(0), op.instruction
    counts = _counts(op, 1) if op.mnemonic.endswith("init") else None

    def step(c: Cohort) -> None:
        for span, positions in locate_barriers(c, space, address(c)):
            if counts:
                c.wave.state(Mbarriers).create(span, site).init(span.threads, counts(c)[positions])
            else:
                span.write(site, np.zeros(1, np.uint64))

    return step


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(op: Decoder) -> Step:
    op.take("relaxed")
    find, sizes = barrier_operand(op, 0, _space(op)), _counts(op, 1)
    count = Mbarrier.announce if op.mnemonic.endswith("expect_tx") else Mbarrier.deliver

    def step(c: Cohort) -> None:
        for barrier, threads, positions in find(c):
            count(barrier, threads, op.instruction, sizes(c)[positions])
            barrier.advance()

    return step


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(op: Decoder) -> Step:
    releases, drops = op.take("release", "relaxed") != "relaxed", op.mnemonic.endswith("drop")
    kind, find, write = op.take("expect_tx", "noComplete"), barrier_operand(op, 1, _space(op)), op.target(0, "b64")
    third = _counts(op, 2) if len(op.operands) > 2 else None

    def step(c: Cohort) -> None:
        counts = third(c) if third and kind != "expect_tx" else np.ones(c.size, np.int64)
        tokens = np.empty(c.size, np.uint64)
        for barrier, threads, positions in find(c):
            tokens[positions] = (barrier.phase | barrier.pending << 32)[threads.slot]
            if releases:
                c.wave.clocks.release(threads, barrier.gathering)
            barrier.arrive(threads, counts[positions])
            if third and kind == "expect_tx":
                barrier.announce(threads, op.instruction, third(c)[positions])
            if kind == "noComplete" and np.count_nonzero(last := barrier.pending[threads.slot] == 0):
                raise threads.fault(last, "an arrival marked .noComplete is the last of its phase")
            if drops:
                np.subtract.at(barrier.expected, threads.slot, counts[positions])
            barrier.advance()
        write(c, tokens)

    return step


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(op: Decoder) -> Step:
    counts, find = op.take("noinc"), barrier_operand(op, 0, _space(op))

    def step(c: Cohort) -> None:
        for barrier, threads, _ in find(c):
            c.wave.state(Copies).wait(threads, -1, barrier.agent)
            barrier.release_agent(threads)
            if counts:
                barrier.arrive(threads, np.ones(1, np.int64))
                barrier.advance()

    return step


@instruction("mbarrier.test_wait", "mbarrier.try_wait", polls=True)
def _test(op: Decoder) -> Step:
    acquires, phases = op.take("acquire", "relaxed") != "relaxed", op.source(2, "s32" if op.take("parity") else "s64")
    find, write = barrier_operand(op, 1, _space(op)), op.target(0, "pred")

    def step(c: Cohort) -> None:
        ended = np.empty(c.size, bool)
        for barrier, threads, positions in find(c):
            ended[positions] = barrier.test(threads, c.full(phases(c))[positions], acquires)
        write(c, ended)

    return step


@instruction("mbarrier.pending_count.b64")
def _pending_count(op: Decoder) -> Step:
    return op.compute(lambda token: (token >> 32).astype(np.uint32), "u32", "u64")
