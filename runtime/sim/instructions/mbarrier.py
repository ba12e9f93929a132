"""`mbarrier` instructions. The token that an arrival returns holds the phase, and above it the pending count."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder, Source
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.instructions.async_copy import Copies
from opspec.runtime.sim.instructions.movement import take_shape, vector_source
from opspec.runtime.sim.instructions.phases import Mbarrier, Mbarriers, Positions, locate_barriers
from opspec.runtime.sim.ptx.syntax import Instruction
from opspec.runtime.sim.sanitizer.access import locate, share
from opspec.runtime.sim.sanitizer.span import Span

Finder = Callable[[Cohort], Iterator[tuple[Mbarrier, Span, Positions]]]


def find_barriers(
    c: Cohort, site: Instruction, space: str, addresses: np.ndarray
) -> Iterator[tuple[Mbarrier, Span, Positions]]:
    """Yield each barrier named, with its bytes as those threads reach them, and their positions."""
    for span, positions in locate_barriers(c, site, space, addresses):
        yield c.wave.state(Mbarriers).find(span), span, positions


def barrier_operand(op: Decoder, position: int, space: str) -> Finder:
    address = op.address(position)
    return lambda c: find_barriers(c, op.instruction, space, address(c))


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
        for span, positions in locate_barriers(c, site, space, address(c)):
            if counts:
                c.wave.state(Mbarriers).create(span).init(span, counts(c)[positions])
            else:
                span.write(np.zeros(1, np.uint64))

    return step


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(op: Decoder) -> Step:
    op.take("relaxed")
    find, sizes = barrier_operand(op, 0, _space(op)), _counts(op, 1)
    count = Mbarrier.announce if op.mnemonic.endswith("expect_tx") else Mbarrier.deliver

    def step(c: Cohort) -> None:
        for barrier, at, positions in find(c):
            count(barrier, at, sizes(c)[positions])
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
        for barrier, at, positions in find(c):
            tokens[positions] = (barrier.phase | barrier.pending << 32)[at.slots]
            barrier.release(at, fenced_only=not releases)
            barrier.arrive(at, counts[positions])
            if third and kind == "expect_tx":
                barrier.announce(at, third(c)[positions])
            if kind == "noComplete" and np.count_nonzero(last := barrier.pending[at.slots] == 0):
                raise at.threads.fault(last, "mbarrier", "an arrival marked .noComplete is the last of its phase")
            if drops:
                np.subtract.at(barrier.expected, at.slots, counts[positions])
            barrier.advance()
        write(c, tokens)

    return step


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(op: Decoder) -> Step:
    counts, find = op.take("noinc"), barrier_operand(op, 0, _space(op))

    def step(c: Cohort) -> None:
        for barrier, at, _ in find(c):
            c.wave.state(Copies).wait(at.threads, -1, barrier.agent)
            barrier.release_agent(at)
            if counts:
                barrier.arrive(at, np.ones(1, np.int64))
                barrier.advance()

    return step


@instruction("mbarrier.test_wait", "mbarrier.try_wait", polls=True)
def _test(op: Decoder) -> Step:
    acquires, phases = op.take("acquire", "relaxed") != "relaxed", op.source(2, "s32" if op.take("parity") else "s64")
    find, write = barrier_operand(op, 1, _space(op)), op.target(0, "pred")

    def step(c: Cohort) -> None:
        ended = np.empty(c.size, bool)
        for barrier, at, positions in find(c):
            ended[positions] = barrier.test(at.threads, c.full(phases(c))[positions], acquires)
        write(c, ended)

    return step


@instruction("mbarrier.pending_count.b64")
def _pending_count(op: Decoder) -> Step:
    return op.compute(lambda token: (token >> 32).astype(np.uint32), "u32", "u64")


@instruction("st.async")
def _store_async(op: Decoder) -> Step:
    """A store into another block's shared memory, whose bytes count on a barrier there."""
    op.need("mbarrier::complete_tx::bytes")
    op.ignore("weak", "cluster")
    space, (name, size), site = op.take_space(), take_shape(op), op.instruction
    address, read, find = op.address(0), vector_source(op, 1, name), barrier_operand(op, 2, space)

    def step(c: Cohort) -> None:
        for barrier, at, positions in find(c):
            values = c.full(read(c))[positions]
            for span in locate(at.threads, site, space, c.full(address(c))[positions], size, "write"):
                span.write(share(span, values), agent=span.clocks.agent(span.slots, barrier.agent))
            barrier.start_copy(at, np.full(1, size))

    return step
