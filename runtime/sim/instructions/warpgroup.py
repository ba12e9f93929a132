"""What four warps do together: `wgmma` and `setmaxnreg`.

Each warpgroup's tensor cores are an agent of the race detector, so an operand in shared memory may be overwritten only
by someone who knows that the product has been waited for.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Gate, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.instructions.matrix import ELEMENTS, fragment_reader, sums_to_registers
from opspec.runtime.sim.ptx.syntax import Register, Vector
from opspec.runtime.sim.ptx.tensor_map import swizzled
from opspec.runtime.sim.sanitizer.access import gather, locate
from opspec.runtime.sim.sanitizer.accumulators import PRODUCT, Products
from opspec.runtime.sim.sanitizer.clocks import clocks_of
from opspec.runtime.sim.sanitizer.proxy import check_async_read

Matrices = Callable[[Cohort], np.ndarray]  # [warpgroup, m or n, k]
_SWIZZLES = (0, 128, 64, 32)
_REGISTER_FILE = 1 << 16


def _warpgroup_gate(op: Decoder) -> Gate:
    def gate(c: Cohort) -> bool | np.ndarray:
        if c.size % 128 == 0 and not np.count_nonzero(c.tid[::128] & 127 | c.ids[127::128] - c.ids[::128] - 127):
            return True
        first = c.ids - (c.tid & 127)
        living = np.concatenate(([0], c.wave.alive.cumsum()))
        if np.count_nonzero(
            short := living[np.minimum(first + 128, (c.slot + 1) * c.wave.width)] - living[first] < 128
        ):
            cause = (
                "all 128 threads from a multiple of 128 must run this instruction, but some are missing or have exited"
            )
            raise c.fault(short, "divergence", f"divergent warpgroup: {cause}")
        return np.bincount(first)[first] == 128

    return gate


@lru_cache(maxsize=2048)
def _piece_addresses(descriptor: int, rows: int, transposed: bool) -> np.ndarray:
    """Return where an operand's 16-byte pieces are, as [row, half of k], or if transposed as [row // 8, k]."""
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 62]
    if transposed:
        across, line = 16 * np.arange(rows // 8)[:, None], np.arange(16)
        if not span:
            leading, stride = stride, leading
    else:
        across, line = 16 * np.arange(2), np.arange(rows)[:, None]
    pitch = span or 16
    offsets = across // pitch * leading + across % pitch + line // 8 * stride + line % 8 * pitch
    return swizzled(start + offsets.ravel(), span, descriptor >> 49 & 7)


def _shared_operand(op: Decoder, position: int, name: str, rows: int, transposed: bool) -> Matrices:
    read, elements, site = op.source(position, "b64"), ELEMENTS[name], op.instruction
    readers = (
        np.arange(2 * rows) * 128 // (2 * rows)
    )  # each piece is checked as one thread's; a warp takes its own rows

    def load(c: Cohort) -> np.ndarray:
        descriptors = c.full(read(c)).reshape(-1, 128)
        if np.count_nonzero(differs := descriptors != descriptors[:, :1]):
            raise c.fault(differs.ravel(), "operand", "the threads of a warpgroup give different matrix descriptors")
        addresses = np.concatenate([_piece_addresses(item, rows, transposed) for item in descriptors[:, 0].tolist()])
        threads = c.subset((np.arange(0, c.size, 128)[:, None] + readers).ravel())
        spans = locate(threads, site, "shared", addresses, 16, "read")
        pieces = gather(
            threads,
            spans,
            [span.read(agent=span.clocks.agent(span.threads.slot, span.threads.tid >> 7)) for span in spans],
        )
        for span in spans:
            check_async_read(span)
        values = elements(pieces.view(np.uint32))
        if transposed:
            values = values.reshape(-1, 16, 8).swapaxes(1, 2)
        return values.astype(np.float64, order="C").reshape(len(descriptors), rows, -1)

    return load


def _flag(op: Decoder, position: int) -> Callable[[Cohort], np.ndarray]:
    operand = op.operands[position]
    read = op.source(operand, "pred" if isinstance(operand, Register) else "s32")
    return lambda c: read(c) != 0


@instruction(f"{PRODUCT}.sync.aligned", first="updated", gate=_warpgroup_gate)
def _multiply(op: Decoder) -> Step:
    shape = re.fullmatch(r"m64n(\d+)k\d+", op.need(*(word for word in op.modifiers if word.startswith("m"))))
    if not shape:
        raise Unsupported
    width, saturating = int(shape[1]), bool(op.take("satfinite"))
    result, a_type, b_type = (op.need(*ELEMENTS) for _ in range(3))
    constants = [op.constant(operand) for operand in op.operands[4:]]
    sign, transposes, accumulates = math.prod(constants[:2]), [0, 0, *constants[2:]], _flag(op, 3)
    if isinstance(op.operands[1], Vector):
        read_a = fragment_reader(op, 1, a_type, 16)
    else:
        read_a = _shared_operand(op, 1, a_type, 64, bool(transposes[-2]))
    read_b = _shared_operand(op, 2, b_type, width, bool(transposes[-1]))
    keys = [op.key(item) for item in op.items(0) if isinstance(item, Register)]
    fragments = op.keys(op.operands[1]) if isinstance(op.operands[1], Vector) else []
    addends = op.sources(0, "f32" if result == "f32" else "b32")

    def step(c: Cohort) -> None:
        groups = c.size // 128
        product = sign * read_a(c).reshape(groups, 64, -1) @ read_b(c).swapaxes(1, 2)
        # Rows are [warp, half, lane / 4] and columns [eighth, lane % 4, parity]; registers go [eighth, half, parity].
        product = product.reshape(4 * groups, 2, 8, width // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
        total = np.ascontiguousarray(product).reshape(width // 4, 2, c.size)
        if np.count_nonzero(adding := accumulates(c)):
            held = ELEMENTS[result](np.concatenate([c.full(addend(c)) for addend in addends]))
            held = held.reshape(-1, c.size, 2).swapaxes(1, 2) if result == "f16" else held.reshape(total.shape)
            total += held if adding.all() else np.where(adding, held, 0)
        c.update(zip(keys, sums_to_registers(total, result, saturating).reshape(len(keys), -1), strict=True))
        c.wave.state(Products).issue(c, op.instruction, keys, fragments)
        clocks_of(c).converge(c)

    return step


@instruction("wgmma.fence.sync.aligned", gate=_warpgroup_gate)
def _fence(op: Decoder) -> Step:
    return lambda c: c.wave.state(Products).fence(c, op.instruction)


@instruction("wgmma.commit_group.sync.aligned", gate=_warpgroup_gate)
def _commit(op: Decoder) -> Step:
    return lambda c: c.wave.state(Products).commit(c)


@instruction("wgmma.wait_group.sync.aligned", first="read", gate=_warpgroup_gate)
def _wait(op: Decoder) -> Step:
    pending = op.constant(0)

    def step(c: Cohort) -> None:
        products, clocks = c.wave.state(Products), clocks_of(c)
        products.wait(c, op.instruction, pending)
        clocks.rows[c.warps, clocks.agent_column(c.tid[::32] >> 7)] = products.finished[c.warps]

    return step


def _register_counts(wave: Wave) -> np.ndarray:
    """By slot and warpgroup: the registers per thread that it last asked for."""
    return np.zeros((len(wave.blocks), -(-wave.width // 128)), np.int64)


@instruction("setmaxnreg", first="read", gate=_warpgroup_gate)
def _set_registers(op: Decoder) -> Step:
    count = op.constant(0)
    op.ignore("inc", "dec", "sync", "aligned", "u32")
    (blocks,) = op.frame.kernel.function.directives.get("minnctapersm", (1,))

    def step(c: Cohort) -> None:
        counts = c.wave.state(_register_counts)
        counts[c.slot[::128], c.tid[::128] >> 7] = count
        budget = _REGISTER_FILE // blocks // c.wave.width // 8 * 8 * c.wave.width
        if np.count_nonzero(over := 128 * counts.sum(axis=1)[c.slot] > budget):
            asked = counts[c.slot[over.argmax()]].tolist()
            raise c.fault(
                over,
                "deadlock",
                f"deadlock: the warpgroups ask for {asked} registers a thread, and have {budget // 128}",
            )

    return step
