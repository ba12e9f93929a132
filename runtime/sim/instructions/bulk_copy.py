"""`cp.async.bulk`: tensor and plain copies between global and shared memory, and from one block to others.

The bytes move at once, in pieces of 16. The race detector keeps them out of reach until the copy has been waited for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.findings import ThreadFault
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.instructions.async_copy import Copies
from opspec.runtime.sim.instructions.cluster import in_block, require_ranks
from opspec.runtime.sim.instructions.mbarrier import barrier_operand, find_barriers
from opspec.runtime.sim.instructions.phases import Mbarrier, by_value
from opspec.runtime.sim.ptx import tensor_map
from opspec.runtime.sim.ptx.syntax import RAW, Address, Instruction
from opspec.runtime.sim.sanitizer.access import gather, locate, share
from opspec.runtime.sim.sanitizer.proxy import check_async_read, check_async_write
from opspec.runtime.sim.sanitizer.span import Span


class _Pieces(NamedTuple):
    """The 16-byte pieces of some threads' copies. `inside` counts the bytes of each that lie within the tensor."""

    owners: np.ndarray  # positions in the cohort
    shared: np.ndarray
    far: np.ndarray  # global addresses, or the source of a copy between blocks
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
            where = transfer.span.site.location
            message = f"missing wait: the block ended while the store at {where} may still be reading its shared memory"
            raise ThreadFault("wait", message, int(transfer.span.threads.ids[0]))
        for transfer in self.writes.transfers:
            transfer.span.finish_write()


def _require_multiple(c: Cohort, values: np.ndarray, unit: int, what: str) -> None:
    if np.count_nonzero(wrong := values % unit != 0):
        raise c.fault(
            wrong,
            "alignment",
            f"misaligned copy: {what} is {values[wrong.argmax()] % unit} past a multiple of {unit} bytes",
        )


def _read_map(c: Cohort, site: Instruction, address: int, rank: int) -> tensor_map.TensorMap:
    _require_multiple(c, np.array([address]), 64, "the tensor map's address")
    offsets = np.arange(0, tensor_map.SIZE, 32)
    (span,) = locate(c.subset(offsets * 0), site, "", address + offsets, 32, "read")
    if span.region.owner != "grid":
        raise c.fault(
            0, "operand", "the tensor map is a copy: pass the kernel's `const __grid_constant__` parameter by reference"
        )
    layout = tensor_map.decode_tensor_map(span.read().tobytes())
    if layout is None:
        raise c.fault(0, "operand", f"{span.region.name} holds no tensor map")
    if len(layout.shape) != rank:
        raise c.fault(0, "operand", f"a copy with {rank} coordinates uses a tensor map with {len(layout.shape)} axes")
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
                raise threads.fault(
                    negative, "bounds", "out of bounds: a tensor store cannot start at a negative coordinate"
                )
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
            raise c.fault(
                over, "bounds", f"out of bounds: a copy of {sizes[over.argmax()]} bytes is larger than shared memory"
            )
        owners, steps = np.nonzero(np.arange(0, sizes.max(), 16) < sizes[:, None])
        if len(owners):
            yield _Pieces(owners, shared[owners] + 16 * steps, far[owners] + 16 * steps, np.full(len(owners), 16))

    return cut


def _read_global(c: Cohort, site: Instruction, pieces: _Pieces) -> np.ndarray:
    data = np.zeros(len(pieces.owners), RAW[16])
    for threads, which, offsets, size in pieces.parts(c):
        spans = locate(threads, site, "global", pieces.far[which] + offsets, size, "read")
        data.view(RAW[size])[(16 * which + offsets) // size] = gather(threads, spans, [span.read() for span in spans])
        for span in spans:
            check_async_read(span)
    return data


def _deliver(barrier: Mbarrier, at: Span, owners: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
    threads = at.threads.subset(owners)
    for span in locate(threads, at.site, "shared", addresses, 16, "write"):
        if span.clocks.clustered and np.count_nonzero(apart := span.slots != share(span, at.slots[owners])):
            raise span.threads.fault(apart, "cluster", "a copy's destination and its mbarrier are in different blocks")
        check_async_write(span)
        span.write(share(span, data), agent=span.clocks.agent(span.slots, barrier.agent))
    barrier.start_copy(at, 16 * np.bincount(owners, minlength=at.threads.size))


def _destinations(c: Cohort, masks: np.ndarray | None) -> Iterator[tuple[Cohort, int | None]]:
    """Yield each rank that a multicast reaches, with its senders. An ordinary copy goes where its address says."""
    if masks is None:
        yield c, None
        return
    require_ranks(c, np.array([max(int(masks.max()).bit_length() - 1, 0)]))
    for rank in range(c.wave.launch.cluster_size):
        if len(pick := np.flatnonzero(c.full(masks) >> rank & 1)):
            yield c.subset(pick), rank


def _load(op: Decoder, cut: Cutter, barrier_position: int) -> Step:
    address, site = op.address(barrier_position), op.instruction
    masks = op.source(barrier_position + 1, "b16") if op.take("multicast::cluster") else None

    def step(everyone: Cohort) -> None:
        for c, rank in _destinations(everyone, masks(everyone) if masks else None):
            barriers = address(c) if rank is None else in_block(c, address(c), rank)
            for barrier, at, _ in find_barriers(c, site, "shared", barriers):
                for pieces in cut(at.threads):
                    shared = pieces.shared if rank is None else in_block(c, pieces.shared, rank)
                    _deliver(barrier, at, pieces.owners, shared, _read_global(at.threads, site, pieces))

    return step


def _send(op: Decoder, cut: Cutter) -> Step:
    """Copy to another block's shared memory. The source is in use until the barrier there has been waited for."""
    find, site = barrier_operand(op, 3, "shared"), op.instruction

    def step(c: Cohort) -> None:
        for barrier, at, _ in find(c):
            for pieces in cut(at.threads):
                threads, agents = (
                    at.threads.subset(pieces.owners),
                    at.clocks.agent(at.slots[pieces.owners], barrier.agent),
                )
                spans = locate(threads, site, "shared", pieces.far, 16, "read")
                data = gather(threads, spans, [span.read(agent=share(span, agents)) for span in spans])
                for span in spans:
                    check_async_read(span)
                _deliver(barrier, at, pieces.owners, pieces.shared, data)

    return step


def _store(op: Decoder, cut: Cutter) -> Step:
    site = op.instruction

    def read(span: Span) -> np.ndarray:
        values = span.read(pending=True)
        check_async_read(span)
        span.threads.wave.state(_Stores).reads.start(span, writes=False)
        return values

    def step(c: Cohort) -> None:
        for pieces in cut(c):
            if not len(which := np.flatnonzero(pieces.inside)):
                continue
            threads = c.subset(pieces.owners[which])
            spans = locate(threads, site, "shared", pieces.shared[which], 16, "read")
            values = gather(threads, spans, [read(span) for span in spans])
            for span in locate(threads, site, "global", pieces.far[which], 16, "write"):
                check_async_write(span)
                span.write(share(span, values), pending=True)
                c.wave.state(_Stores).writes.start(span, writes=True)

    return step


@instruction("cp.async.bulk", "cp.async.bulk.tensor")
def _copy(op: Decoder) -> Step:
    is_tensor, spaces = op.mnemonic.endswith("tensor"), (op.take_space(), op.take_space())
    cutter = _box_cutter if is_tensor else _range_cutter
    op.take("L2::cache_hint")
    if spaces == ("shared", "global"):
        op.need("mbarrier::complete_tx::bytes")
        return _load(op, cutter(op, 0), 2 if is_tensor else 3)
    if spaces == ("shared", "shared") and not is_tensor:
        op.need("mbarrier::complete_tx::bytes")
        return _send(op, cutter(op, 0))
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
