"""`cp.async.bulk`: tensor and plain copies between global and shared memory.

The bytes move at once, in pieces of 16. The race detector keeps them out of reach until the copy has been waited for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, ThreadFault
from opspec.runtime.sim.engine.decoder import Decoder, Unsupported
from opspec.runtime.sim.engine.table import Step, instruction
from opspec.runtime.sim.instructions.async_copy import Copies
from opspec.runtime.sim.instructions.mbarrier import barrier_operand
from opspec.runtime.sim.instructions.phases import by_value
from opspec.runtime.sim.instructions.proxy import require_fence
from opspec.runtime.sim.ptx import tensor_map
from opspec.runtime.sim.ptx.syntax import RAW, Address, Instruction
from opspec.runtime.sim.sanitizer.access import Span, gather, locate, share

if TYPE_CHECKING:
    from opspec.runtime.sim.engine.wave import Wave


class _Pieces(NamedTuple):
    """The 16-byte pieces of some threads' copies. `inside` counts the bytes of each that lie within the tensor."""

    owners: np.ndarray  # positions in the cohort
    shared: np.ndarray
    far: np.ndarray  # global addresses
    inside: np.ndarray

    def parts(self, c: Cohort) -> Iterator[tuple[Cohort, np.ndarray, np.ndarray | int, int]]:
        """Yield threads, piece numbers, offsets within them and a size: whole pieces first, then ragged ends."""
        if len(whole := np.flatnonzero(self.inside == 16)):
            yield c.subset(self.owners[whole]), whole, 0, 16
        if len(ragged := np.flatnonzero(self.inside & 15)):
            size = int(np.gcd.reduce(self.inside[ragged], initial=16))
            pieces, steps = np.nonzero(np.arange(0, 16, size) < self.inside[ragged, None])
            yield c.subset(self.owners[ragged[pieces]]), ragged[pieces], steps * size, size


Cutter = Callable[[Cohort], Iterator[_Pieces]]


class _Stores:
    """Stores in flight. A thread can wait for their reads alone, so the two sides are kept apart."""

    def __init__(self, wave: Wave) -> None:
        self.reads, self.writes = Copies(wave), Copies(wave)

    def finish(self) -> None:
        for transfer in self.reads.transfers:
            where = transfer.site.location
            message = f"missing wait: the block ended while the store at {where} may still be reading its shared memory"
            raise ThreadFault(message, int(transfer.span.threads.ids[0]))
        for transfer in self.writes.transfers:
            transfer.span.finish_write(transfer.site)


def _require_multiple(c: Cohort, values: np.ndarray, unit: int, what: str) -> None:
    if np.count_nonzero(wrong := values % unit != 0):
        raise c.fault(
            wrong, f"misaligned copy: {what} is {values[wrong.argmax()] % unit} past a multiple of {unit} bytes"
        )


def _read_map(c: Cohort, site: Instruction, address: int, rank: int) -> tensor_map.TensorMap:
    _require_multiple(c, np.array([address]), 64, "the tensor map's address")
    offsets = np.arange(0, tensor_map.SIZE, 32)
    (span,) = locate(c.subset(offsets * 0), "", address + offsets, 32, "read")
    if span.region.owner != "grid":
        raise c.fault(0, "the tensor map is a copy: pass the kernel's `const __grid_constant__` parameter by reference")
    layout = tensor_map.decode_tensor_map(span.read(site).tobytes())
    if layout is None:
        raise c.fault(0, f"{span.region.name} holds no tensor map")
    if len(layout.shape) != rank:
        raise c.fault(0, f"a copy with {rank} coordinates uses a tensor map with {len(layout.shape)} axes")
    return layout


def _box_cutter(op: Decoder, shared_position: int) -> Cutter:
    operand, rank = op.operands[1 - shared_position], int(op.need("1d", "2d", "3d", "4d", "5d")[0])
    op.take("tile")
    if not isinstance(operand, Address) or len(operand.coordinates) != rank:
        raise Unsupported
    shared, maps = op.address(shared_position), op.address(operand)
    coordinates = [op.source(item, "s32") for item in reversed(operand.coordinates)]

    def cut(c: Cohort) -> Iterator[_Pieces]:
        for address, threads, positions in by_value(c, maps(c)):
            layout, starts = _read_map(threads, op.instruction, address, rank), c.full(shared(c))[positions]
            corners = np.array([c.full(read(c))[positions] for read in coordinates], np.int64)
            _require_multiple(threads, starts, 128, "the shared address")
            _require_multiple(threads, corners[-1] * layout.itemsize, 16, "the last coordinate")
            if shared_position and np.count_nonzero(negative := corners.min(axis=0) < 0):
                raise threads.fault(negative, "out of bounds: a tensor store cannot start at a negative coordinate")
            index = (corners[:, :, None] + layout.pieces[:, None]).reshape(rank, -1)
            room = np.array(layout.shape)[:, None] - index
            # A load stops at the last element of a row, but a store goes on to the end of that piece.
            sizes = 16 if shared_position else np.minimum(room[-1] * layout.itemsize, 16)
            inside = sizes * ((index >= 0) & (room > 0)).all(axis=0)
            yield _Pieces(
                np.arange(c.size)[positions].repeat(layout.pieces.shape[1]),
                tensor_map.swizzled((starts[:, None] + layout.shared_offsets).ravel(), layout.swizzle),
                layout.address + np.array(layout.strides) @ index,
                inside,
            )

    return cut


def _range_cutter(op: Decoder, shared_position: int) -> Cutter:
    readers = op.address(shared_position), op.address(1 - shared_position), op.source(2, "u32")

    def cut(c: Cohort) -> Iterator[_Pieces]:
        shared, far, sizes = (c.full(read(c)).astype(np.int64) for read in readers)
        for values, what in ((shared, "the shared address"), (far, "the global address"), (sizes, "the size")):
            _require_multiple(c, values, 16, what)
        if np.count_nonzero(over := sizes > c.wave.launch.shared_bytes + 48 * 1024):
            raise c.fault(over, f"out of bounds: a copy of {sizes[over.argmax()]} bytes is larger than shared memory")
        owners, steps = np.nonzero(np.arange(0, sizes.max(), 16) < sizes[:, None])
        if len(owners):
            yield _Pieces(owners, shared[owners] + 16 * steps, far[owners] + 16 * steps, np.full(len(owners), 16))

    return cut


def _load(op: Decoder, cut: Cutter, barrier_position: int) -> Step:
    find, site = barrier_operand(op, barrier_position, "shared"), op.instruction

    def step(everyone: Cohort) -> None:
        for barrier, c, _ in find(everyone):
            for pieces in cut(c):
                data = np.zeros(len(pieces.owners), RAW[16])
                for threads, which, offsets, size in pieces.parts(c):
                    spans = locate(threads, "global", pieces.far[which] + offsets, size, "read")
                    values = gather(threads, spans, [span.read(site) for span in spans])
                    data.view(RAW[size])[(16 * which + offsets) // size] = values
                for span in locate(c.subset(pieces.owners), "shared", pieces.shared, 16, "write"):
                    span.write(site, share(span, data), agent=barrier.agent)
                barrier.start_copy(c, site, 16 * np.bincount(pieces.owners, minlength=c.size))

    return step


def _store(op: Decoder, cut: Cutter) -> Step:
    site = op.instruction

    def read(span: Span) -> np.ndarray:
        values = span.read(site, pending=True)
        require_fence(span)
        span.threads.wave.state(_Stores).reads.start(site, span, writes=False)
        return values

    def step(c: Cohort) -> None:
        for pieces in cut(c):
            if not len(which := np.flatnonzero(pieces.inside)):
                continue
            threads = c.subset(pieces.owners[which])
            spans = locate(threads, "shared", pieces.shared[which], 16, "read")
            values = gather(threads, spans, [read(span) for span in spans])
            for span in locate(threads, "global", pieces.far[which], 16, "write"):
                span.write(site, share(span, values), pending=True)
                c.wave.state(_Stores).writes.start(site, span, writes=True)

    return step


@instruction("cp.async.bulk", "cp.async.bulk.tensor")
def _copy(op: Decoder) -> Step:
    is_tensor, spaces = op.mnemonic.endswith("tensor"), (op.take_space(), op.take_space())
    cutter = _box_cutter if is_tensor else _range_cutter
    op.take("L2::cache_hint")
    if spaces == ("shared", "global"):
        op.need("mbarrier::complete_tx::bytes")
        return _load(op, cutter(op, 0), 2 if is_tensor else 3)
    if spaces == ("global", "shared"):
        op.need("bulk_group")
        return _store(op, cutter(op, 1))
    raise Unsupported


@instruction("cp.async.bulk.prefetch", first="read")
def _prefetch(op: Decoder) -> Step:
    op.modifiers.clear()
    return lambda c: None


@instruction("cp.async.bulk.commit_group")
def _commit(op: Decoder) -> Step:
    def step(c: Cohort) -> None:
        stores = c.wave.state(_Stores)
        stores.reads.committed[c.ids] += 1
        stores.writes.committed[c.ids] += 1

    return step


@instruction("cp.async.bulk.wait_group", first="read")
def _wait(op: Decoder) -> Step:
    keep, reads_only = op.constant(0), op.take("read")

    def step(c: Cohort) -> None:
        stores = c.wave.state(_Stores)
        stores.reads.wait(c, keep)
        if not reads_only:
            stores.writes.wait(c, keep)

    return step
