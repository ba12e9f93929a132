"""Warp-wide matrix instructions: `ldmatrix`, `stmatrix`, `movmatrix` and `mma.sync`.

All fragments are built from one shape of tile, held in one register across the warp: 8 rows, with lane `4 * r + q`
holding the `q`-th quarter of row `r`. B is held transposed.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.lanes import whole_warp_gate
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.ptx.exact import fma64
from opspec.runtime.sim.ptx.formats import decode, encode
from opspec.runtime.sim.ptx.syntax import Register
from opspec.runtime.sim.sanitizer.access import gather, locate, share
from opspec.runtime.sim.sanitizer.clocks import clocks_of

_RECENT_FRAGMENTS = 24
_F32_PRECISION = np.int64(-1 << 29)  # the bits of a float64 that a float32 keeps
# The elements in registers, in order, as float32 or float64. Both hold any of them exactly.
ELEMENTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "f16": lambda bits: decode(bits.view(np.uint16), "f16"),
    "bf16": lambda bits: decode(bits.view(np.uint16), "bf16"),
    "e4m3": lambda bits: decode(bits.view(np.uint8), "e4m3"),
    "e5m2": lambda bits: decode(bits.view(np.uint8), "e5m2"),
    "tf32": lambda bits: (bits & 0xFFFFE000).view(np.float32),
    "f32": lambda bits: bits.view(np.float32),
    "f64": lambda bits: bits.view(np.float64),
    "s8": lambda bits: bits.view(np.int8).astype(np.float32),
    "u8": lambda bits: bits.view(np.uint8).astype(np.float32),
    "s32": lambda bits: bits.view(np.int32).astype(np.float64),
}


def transpose_tiles(registers: np.ndarray) -> np.ndarray:
    """Transpose each 8 x 8 tile of 16-bit elements in a contiguous array."""
    return np.ascontiguousarray(registers.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2)).view(np.uint32).ravel()


def _tile_form(op: Decoder) -> tuple[int, bool, str]:
    """Return how many tiles a load or store moves, whether it transposes them, and its state space."""
    op.need("m8n8")
    op.need("b16")
    return int(op.need("x1", "x2", "x4")[1]), bool(op.take("trans")), op.take_space()


@instruction("ldmatrix.sync.aligned", gate=whole_warp_gate)
def _load_matrix(op: Decoder) -> Step:
    count, transposed, space = _tile_form(op)
    targets, (base, offset), site = op.targets(0, "b32"), op.pointers(1), op.instruction

    def step(c: Cohort) -> None:
        rows = c if count == 4 else c.subset(np.flatnonzero(c.lane < 8 * count))  # the lanes that give an address
        spans = locate(rows, site, space, base(rows), 16, "read", offset)
        tiles = gather(rows, spans, [span.read() for span in spans]).view(np.uint32)
        tiles = (transpose_tiles(tiles) if transposed else tiles).reshape(-1, count, 32)
        for position, write in enumerate(targets):
            write(c, tiles[:, position].ravel())
        clocks_of(c).converge(c)

    return step


@instruction("stmatrix.sync.aligned", gate=whole_warp_gate)
def _store_matrix(op: Decoder) -> Step:
    count, transposed, space = _tile_form(op)
    sources, (base, offset), site = op.sources(1, "b32"), op.pointers(0), op.instruction

    def step(c: Cohort) -> None:
        rows = c if count == 4 else c.subset(np.flatnonzero(c.lane < 8 * count))
        tiles = np.stack([c.full(source(c)).reshape(-1, 32) for source in sources], axis=1).ravel()
        values = (transpose_tiles(tiles) if transposed else tiles).view("V16")
        for span in locate(rows, site, space, base(rows), 16, "write", offset):
            span.write(share(span, values))
        clocks_of(c).converge(c)

    return step


@instruction("movmatrix.sync.aligned.m8n8.trans.b16", gate=whole_warp_gate)
def _move_matrix(op: Decoder) -> Step:
    write, read = op.target(0, "b32"), op.source(1, "b32")
    return lambda c: write(c, transpose_tiles(c.full(read(c))))


def _recent_fragments(wave: object) -> dict[tuple[object, ...], tuple[np.ndarray, list[np.ndarray]]]:
    """A fragment usually serves several products. Its registers are kept with it, so that their ids stay theirs."""
    return {}


def fragment_reader(op: Decoder, position: int, name: str, rows: int) -> Callable[[Cohort], np.ndarray]:
    """Return a reader of A, or of B transposed, as [warp, row, k]. Registers go down the rows, then along k."""
    elements, sources = ELEMENTS[name], op.sources(position, "b64" if name == "f64" else "b32")
    keys = [op.key(item) if isinstance(item, Register) else None for item in op.items(position)]

    def read(c: Cohort) -> np.ndarray:
        registers = [source(c) if key is None else c[key] for key, source in zip(keys, sources, strict=True)]
        key, recent = (name, rows, c.size, *map(id, registers)), c.wave.state(_recent_fragments)
        if key not in recent:
            if len(recent) >= _RECENT_FRAGMENTS:
                del recent[next(iter(recent))]
            values = elements(np.concatenate([c.full(source(c)) for source in sources]))
            tiles = values.reshape(len(sources) * 8 // rows, rows // 8, c.size // 32, 8, -1).transpose(2, 1, 3, 0, 4)
            recent[key] = tiles.astype(np.float64, order="C").reshape(c.size // 32, rows, -1), registers
        return recent[key][0]

    return read


def sums_to_registers(total: np.ndarray, result: str, saturating: bool) -> np.ndarray:
    """Turn sums, as [column pair and row half, column % 2, thread], into registers."""
    if result == "f32":  # tensor cores truncate, which biases long sums toward zero
        return (total.view(np.int64) & _F32_PRECISION).view(np.float64).astype(np.float32)
    if result == "f16":
        return encode(total.swapaxes(1, 2).astype(np.float32).ravel(), "f16").view(np.uint32)
    return (total.clip(-(2**31), 2**31 - 1) if saturating else total).astype(np.int64).astype(np.int32)


@instruction("mma.sync.aligned", gate=whole_warp_gate)
def _multiply_matrices(op: Decoder) -> Step:
    shape = re.fullmatch(r"m(8|16)n8k(\d+)", op.need(*(word for word in op.modifiers if word.startswith("m"))))
    if not shape or [op.need("row", "col"), op.need("row", "col")] != ["row", "col"]:
        raise Unsupported
    result, a_type, b_type, c_type = (op.need(*ELEMENTS) for _ in range(4))
    rows, saturating, bits = int(shape[1]), bool(op.take("satfinite")), "b64" if result == "f64" else "b32"
    if (a_type == "f16" and rows == 8) or result != c_type:
        raise Unsupported
    op.take("rn")
    read_a, read_b = fragment_reader(op, 1, a_type, rows), fragment_reader(op, 2, b_type, 8)
    targets, addends = op.targets(0, bits), op.sources(3, "f32" if result == "f32" else bits)

    def step(c: Cohort) -> None:
        # Lane 4r + q holds columns 2q and 2q + 1 of rows r and r + 8, so `total` is [row / 8, column % 2, lane].
        a, b = read_a(c), read_b(c).swapaxes(1, 2)
        total = ELEMENTS[result](np.concatenate([c.full(addend(c)) for addend in addends]))
        total = total.reshape(rows // 8, -1, 2).swapaxes(1, 2) if result == "f16" else total.reshape(rows // 8, 2, -1)

        def spread(product: np.ndarray) -> np.ndarray:
            return product.reshape(-1, rows // 8, 32, 2).transpose(1, 3, 0, 2).reshape(rows // 8, 2, -1)

        if result == "f64":  # one fused multiply-add after another
            for k in range(a.shape[2]):
                x, y = (spread(factor).ravel() for factor in np.broadcast_arrays(a[:, :, k, None], b[:, None, k]))
                total = fma64(x, y, total.ravel())
        elif a_type in ("e4m3", "e5m2") and result == "f32":  # an H100 adds these outside its tensor cores
            total = (spread(a @ b) + total).astype(np.float32)
        else:
            total = sums_to_registers(spread(a @ b) + total, result, saturating)
        for write, values in zip(targets, np.ascontiguousarray(total).reshape(len(targets), -1), strict=True):
            write(c, values)
        clocks_of(c).converge(c)

    return step
