"""`wmma`: whole tiles loaded, multiplied and stored by a warp.

PTX does not say which lane holds which element. The layouts here are an H100's: 8-row tiles as in `mma.sync`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder, interleave
from opspec.runtime.sim.engine.lanes import whole_warp_gate
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.instructions.matrix import ELEMENTS, sums_to_registers
from opspec.runtime.sim.ptx.exact import fma64
from opspec.runtime.sim.ptx.syntax import DTYPES
from opspec.runtime.sim.sanitizer.access import gather, locate, share
from opspec.runtime.sim.sanitizer.clocks import clocks_of
from opspec.runtime.sim.sanitizer.span import Span

_Shape = tuple[int, ...]  # m, n, k


def _take_shape(op: Decoder) -> _Shape:
    word = op.need("m16n16k16", "m8n32k16", "m32n8k16", "m16n16k8", "m8n8k4")
    return tuple(map(int, re.findall(r"\d+", word)))


def _extents(matrix: str, shape: _Shape) -> tuple[int, int]:
    m, n, k = shape
    return {"a": (m, k), "b": (k, n)}.get(matrix, (m, n))


@cache
def _coordinates(matrix: str, shape: _Shape, itemsize: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of each of a lane's `count` elements, as [lane, element]. Some may repeat."""
    rows, columns = _extents(matrix, shape)
    transposed = matrix == "b" or (matrix != "a" and shape[:2] == (8, 32))
    outer, inner = (columns, rows) if transposed else (rows, columns)
    run = max(4 // itemsize, 1) if matrix in "ab" else 2  # neighbours along the inner axis
    lane, element = np.indices((32, count))
    tile, tiles_down, tiles_across = element // run, outer // 8, inner // (4 * run)
    if matrix == "b" and outer == 16:
        down, across = tile // tiles_across, tile
    else:  # pairs of tiles, as one `mma.sync` takes them
        pair = min(tiles_down, 2)
        down, across = tile % pair + tile // (pair * tiles_across) * pair, tile // pair
    first, second = down % tiles_down * 8 + lane // 4, (across % tiles_across * 4 + lane % 4) * run + element % run
    return (second, first) if transposed else (first, second)


def _tile_access(
    op: Decoder, address: int, verb: str
) -> tuple[Callable[[Cohort], tuple[Cohort, list[Span]]], str, int]:
    """Return a function that locates every lane's elements, the type of the registers, and how many there are."""
    matrix, by_rows, shape = op.need("a", "b", "c", "d"), op.need("row", "col") == "row", _take_shape(op)
    op.ignore("sync", "aligned")
    space, itemsize, site = op.take_space(), DTYPES[op.need(*ELEMENTS)].itemsize, op.instruction
    registers, bits = len(op.items(1 - address)), "b64" if itemsize == 8 else "b32"
    count = registers * DTYPES[bits].itemsize // itemsize
    outer, inner = _coordinates(matrix, shape, itemsize, count)[:: 1 if by_rows else -1]
    dense = _extents(matrix, shape)[by_rows]
    base, stride = op.address(address), op.source(2, "s32") if len(op.operands) > 2 else lambda c: np.array([dense])

    def find(c: Cohort) -> tuple[Cohort, list[Span]]:
        starts, pitches = (c.full(x).astype(np.int64).reshape(-1, 32) for x in (base(c), stride(c) * itemsize))
        if np.count_nonzero(differs := (starts != starts[:, :1]) | (pitches != pitches[:, :1])):
            raise c.fault(differs.ravel(), "operand", "the lanes of a warp give wmma different addresses or strides")
        if np.count_nonzero(misaligned := (starts | pitches) % (unit := min(16, dense * itemsize)) != 0):
            message = f"misaligned address: wmma needs every row of a tile to start on a multiple of {unit} bytes"
            c.wave.launch.findings.report(c.fault(misaligned.ravel(), "alignment", message), site)
        addresses = starts[:, :, None] + outer * pitches[:, :, None] + inner * itemsize
        threads = c.subset(np.arange(c.size).repeat(count))
        clocks_of(c).sync_warps(c)  # no lane knows which elements are its own, so the warp acts as one
        return threads, locate(threads, site, space, addresses.ravel(), itemsize, verb)

    return find, bits, registers


@instruction("wmma.load", gate=whole_warp_gate)
def _load(op: Decoder) -> Step:
    find, bits, registers = _tile_access(op, 1, "read")
    targets = op.targets(0, bits)

    def step(c: Cohort) -> None:
        threads, spans = find(c)
        values = gather(threads, spans, [span.read() for span in spans]).view(DTYPES[bits])
        for write, column in zip(targets, values.reshape(-1, registers).T.copy(), strict=True):
            write(c, column)
        clocks_of(c).sync_warps(c)

    return step


@instruction("wmma.store", gate=whole_warp_gate)
def _store(op: Decoder) -> Step:
    find, bits, _ = _tile_access(op, 0, "write")
    sources = op.sources(1, bits)

    def step(c: Cohort) -> None:
        values = c.full(interleave([source(c) for source in sources])).ravel()
        for span in find(c)[1]:
            span.write(share(span, values.view(f"u{span.size}")))
        clocks_of(c).sync_warps(c)

    return step


def _matrix_reader(op: Decoder, position: int, matrix: str, shape: _Shape, name: str) -> Callable[[Cohort], np.ndarray]:
    sources = op.sources(position, "b64" if name == "f64" else "b32")

    def read(c: Cohort) -> np.ndarray:
        values = ELEMENTS[name](c.full(interleave([source(c) for source in sources])).ravel()).reshape(
            c.size // 32, 32, -1
        )
        rows, columns = _coordinates(matrix, shape, DTYPES[name].itemsize, values.shape[2])
        whole = np.empty((len(values), *_extents(matrix, shape)))
        whole[:, rows[:, ::-1], columns[:, ::-1]] = values[:, :, ::-1]  # of repeated elements, the first counts
        return whole

    return read


@instruction("wmma.mma", gate=whole_warp_gate)
def _multiply(op: Decoder) -> Step:
    op.ignore("sync", "aligned", "row", "col")
    op.take("rn")
    shape, saturating, types = _take_shape(op), bool(op.take("satfinite")), list(iter(lambda: op.take(*ELEMENTS), ""))
    if len(types) not in (2, 4):
        raise Unsupported
    result, a_type, b_type, c_type = types if len(types) == 4 else (types[0], "f16", "f16", types[1])
    read_a, read_b = _matrix_reader(op, 1, "a", shape, a_type), _matrix_reader(op, 2, "b", shape, b_type)
    read_c, targets = _matrix_reader(op, 3, "c", shape, c_type), op.targets(0, "b64" if result == "f64" else "b32")
    rows, columns = _coordinates("d", shape, DTYPES[result].itemsize, shape[0] * shape[1] // 32)

    def step(c: Cohort) -> None:
        a, b, total = read_a(c), read_b(c), read_c(c)
        if result == "f64":  # one fused multiply-add after another
            for k in range(shape[2]):
                factors = (x.ravel() for x in np.broadcast_arrays(a[:, :, k, None], b[:, None, k]))
                total = fma64(next(factors), next(factors), total.ravel()).reshape(total.shape)
        else:
            total += a @ b
        held = np.ascontiguousarray(total[:, rows, columns].reshape(c.size, -1, 2).transpose(1, 2, 0))
        held = held if result == "f64" else sums_to_registers(held, result, saturating)
        for write, values in zip(targets, held.reshape(len(targets), -1), strict=True):
            write(c, values)
        clocks_of(c).converge(c)

    return step
