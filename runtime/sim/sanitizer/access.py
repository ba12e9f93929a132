"""Turns addresses into spans, and checks their bounds and alignment."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Pointers
from opspec.runtime.sim.engine.findings import Kind
from opspec.runtime.sim.engine.layout import RANK_SHIFT, SEGMENT_BITS, SHARED, WINDOWS
from opspec.runtime.sim.ptx.syntax import RAW, Instruction
from opspec.runtime.sim.sanitizer.address_space import AddressSpace
from opspec.runtime.sim.sanitizer.neighbours import Neighbours
from opspec.runtime.sim.sanitizer.region import Region
from opspec.runtime.sim.sanitizer.span import Span


def locate(
    c: Cohort, site: Instruction, space: str, pointers: Pointers | np.ndarray, size: int, verb: str, offset: int = 0
) -> list[Span]:
    """Return a span for each region that an access touches.

    `space` is "" for generic addresses, and `verb` is "read" or "write", for messages.
    """
    if not isinstance(pointers, Pointers):
        pointers = Pointers(pointers)
    low, high = pointers.low + offset, pointers.high + offset + size
    region, window = c.wave.state(AddressSpace).find(space, low)
    if (
        region is None
        or low - window < region.start
        or high - window > region.end
        or (pointers.bits | offset) & size - 1
    ):
        return _locate_each(c, site, space, c.full(pointers.values + offset), size, verb)
    shift = size.bit_length() - 1
    index = pointers.indices.get((region, size))
    if index is None:
        index = pointers.values
        if region.owner != "grid":
            index = index + (c.slot if region.owner == "block" else c.ids) * region.stride
        elif region.writable:
            index = c.full(index)
        index = pointers.indices[region, size] = index >> shift
    span = Span(region, c, site, index + (offset - window - region.origin >> shift), size, low - window, high - window)
    if region.gaps is not None:
        inside = region.gaps.view(RAW[size]).take(span.index).view(np.uint8)
        if np.count_nonzero(inside) < len(inside):
            position = int(inside.argmin()) // size
            place = region.describe(int(pointers.values[position % len(pointers.values)]) + offset - region.start)
            span.report(
                position, "bounds", f"out of bounds: {size}-byte {verb} at {place} reaches between its elements"
            )
    return [span]


def _split_ranks(c: Cohort, space: str, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the addresses as each thread's own block has them, and how many slots away the block that they name is."""
    size = c.wave.launch.cluster_size
    if size == 1 or space not in ("", "shared"):
        return addresses, None
    ranks = (addresses - (0 if space else WINDOWS["shared"]) >> RANK_SHIFT) - 1
    mapped = (ranks >= 0) & (ranks < size) & (bool(space) or addresses >> SEGMENT_BITS == SHARED)
    if not np.count_nonzero(mapped):
        return addresses, None
    return addresses - mapped * (ranks + 1 << RANK_SHIFT), mapped * (ranks - c.slot % size)


def _locate_each(c: Cohort, site: Instruction, space: str, addresses: np.ndarray, size: int, verb: str) -> list[Span]:
    spans, remaining, regions = [], np.arange(c.size), c.wave.state(AddressSpace)
    addresses, distances = _split_ranks(c, space, addresses)
    while len(remaining):
        address = int(addresses[remaining[0]])
        region, window = regions.find(space, address)
        within, problem = addresses[remaining] - window, None
        if region is None:
            chosen = within >> SEGMENT_BITS == address >> SEGMENT_BITS
            problem = "bounds", f"{space or 'generic'} address {address % (1 << 64):#x}, which is in no array"
        elif not (chosen := (within >= region.start) & (within <= region.end - size))[0]:
            shift = SEGMENT_BITS if region.owner == "grid" else 0  # other addresses may be in another array
            chosen = ~chosen & (within >> shift == within[0] >> shift)
            problem = "bounds", f"{region.describe(address - window - region.start)}, which has {region.extent()}"
        elif np.count_nonzero(misaligned := chosen & (within & size - 1 != 0)):
            chosen, place = misaligned, region.describe(int(within[misaligned.argmax()]) - region.start)
            problem = "alignment", f"{place} is not on a multiple of {size}"
        pick, remaining = remaining[chosen], remaining[~chosen]
        threads = c if len(pick) == c.size else c.subset(pick)
        if problem:
            kind: Kind = "bounds" if problem[0] == "bounds" else "alignment"
            cause = "out of bounds" if kind == "bounds" else "misaligned address"
            c.wave.launch.findings.report(threads.fault(0, kind, f"{cause}: {size}-byte {verb} at {problem[1]}"), site)
            span = _nowhere(threads, site, size)
        else:
            (span,) = locate(threads, site, space, addresses[pick], size, verb)
            if distances is not None and span.region.owner == "block":
                span.index = span.index + distances[pick] * (span.region.stride // size)
                c.wave.state(Neighbours).visit(
                    span, awaited=".relaxed" not in site.opcode or "mbarrier" not in site.opcode
                )
        span.pick = None if threads is c else pick
        spans.append(span)
    return spans


def _nowhere(c: Cohort, site: Instruction, size: int) -> Span:
    """Stands for an access whose fault is waived: a write is lost, and a read gives bytes of 0xFF."""
    region = Region("no array", 0, c.size * size, initialised=False)
    region.shadow = None
    return Span(region, c, site, np.arange(c.size), size, 0, region.end)


def gather(c: Cohort, spans: list[Span], parts: list[np.ndarray]) -> np.ndarray:
    """Join a value for each span into one for the cohort."""
    if spans[0].pick is None:
        return parts[0]
    values = np.empty(c.size, parts[0].dtype)
    for span, part in zip(spans, parts, strict=True):
        values[span.pick] = part
    return values


def share(span: Span, values: np.ndarray) -> np.ndarray:
    """Return a span's part of a value for the cohort."""
    return values if span.pick is None or len(values) == 1 else values.take(span.pick, axis=0)
