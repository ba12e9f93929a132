"""Logic, shifts and bit fields."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Step
from opspec.runtime.sim.engine.decoder import Decoder, interleave
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.ptx.syntax import DTYPES, RAW, Immediate

_LOGIC: dict[str, Callable[..., np.ndarray]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
}
_REVERSED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
# Each mode of `prmt` is the default mode with one of four selectors.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def bit_length(a: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(np.uint32)


def _low_bits(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ~(~np.zeros(1, dtype) << count.astype(dtype))


@instruction(*_LOGIC)
def _logic(op: Decoder) -> Step:
    name = op.take_type()
    return op.compute(_LOGIC[op.mnemonic], name, *[name] * (len(op.operands) - 1))


@instruction("lop3")
def _lop3(op: Decoder) -> Step:
    name, table = op.take_type(), op.constant(4)
    op.operands = op.operands[:4]

    def apply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        result = np.zeros(1, a.dtype)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.compute(apply, name, name, name, name)


@instruction("shl", "shr")
def _shift(op: Decoder) -> Step:
    name, shift = op.take_type(), np.left_shift if op.mnemonic == "shl" else np.right_shift
    dtype = DTYPES[name]
    if isinstance(op.operands[2], Immediate):  # NumPy, like PTX, shifts everything out when the amount is too large
        op.operands = (*op.operands[:2], Immediate(min(op.constant(2) % 2**32, 64)))
        return op.compute(shift, name, name, name)
    return op.compute(lambda a, b: shift(a, np.minimum(b, 64).astype(dtype)), name, name, "u32")


@instruction("shf")
def _funnel_shift(op: Decoder) -> Step:
    left, clamp, name = op.need("l", "r") == "l", op.need("clamp", "wrap") == "clamp", op.need("b32")

    def apply(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        amount = np.minimum(amount, 32) if clamp else amount & 31
        return high << amount | low >> 32 - amount if left else low >> amount | high << 32 - amount

    return op.compute(apply, name, name, name, name)


@instruction("popc")
def _population_count(op: Decoder) -> Step:
    return op.compute(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", op.need("b32", "b64"))


@instruction("clz")
def _leading_zeros(op: Decoder) -> Step:
    return op.compute(lambda a: 8 * a.itemsize - bit_length(a), "u32", op.need("b32", "b64"))


@instruction("bfind")
def _find_bit(op: Decoder) -> Step:
    as_shift = op.take("shiftamt")

    def apply(a: np.ndarray) -> np.ndarray:
        length = bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, length - 1, 8 * a.itemsize - length) if as_shift else length - 1

    return op.compute(apply, "u32", op.take_type())


@instruction("fns")
def _find_nth_set(op: Decoder) -> Step:
    def apply(mask: np.ndarray, base: np.ndarray, offset: np.ndarray) -> np.ndarray:
        mask, base, offset = mask[:, None], base[:, None], offset[:, None]
        place = base + np.sign(offset) * np.arange(32)
        is_set = (place >= 0) & (place < 32) & (mask >> place.clip(0, 31) & 1 == 1)
        found = is_set & (is_set.cumsum(axis=1) == np.maximum(np.abs(offset), 1))
        return np.where(found, place, -1).max(axis=1).astype(np.int32)

    return op.compute(apply, "s32", op.need("b32"), "u32", "s32")


@instruction("brev")
def _reverse_bits(op: Decoder) -> Step:
    name = op.need("b32", "b64")
    return op.compute(lambda a: _REVERSED_BYTES.take(a.byteswap().view(np.uint8)).view(a.dtype), name, name)


@instruction("bfe")
def _extract_field(op: Decoder) -> Step:
    name = op.take_type()
    raw, top = RAW[DTYPES[name].itemsize], 8 * DTYPES[name].itemsize - 1

    def apply(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = start & 0xFF, length & 0xFF
        mask = _low_bits(length, raw).view(a.dtype)
        field = a >> start.astype(a.dtype) & mask
        if a.dtype.kind == "u":
            return field
        sign = a >> np.minimum(start + length - 1, top).astype(a.dtype) & 1
        return field | -sign * (length != 0) & ~mask

    return op.compute(apply, name, name, "u32", "u32")


@instruction("bfi")
def _insert_field(op: Decoder) -> Step:
    name = op.need("b32", "b64")
    if all(isinstance(operand, Immediate) for operand in op.operands[3:]):  # the usual way to join two words
        first, count = (np.array(op.constant(position) & 0xFF, DTYPES[name]) for position in (3, 4))
        inside = (_low_bits(count, DTYPES[name]) << first).reshape(())
        op.operands, outside = op.operands[:3], np.array(~inside)
        return op.compute(lambda field, into: into & outside | field << first & inside, name, name, name)

    def apply(field: np.ndarray, into: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start = (start & 0xFF).astype(into.dtype)
        mask = _low_bits(length & 0xFF, into.dtype) << start
        return into & ~mask | field << start & mask

    return op.compute(apply, name, name, name, "u32", "u32")


@instruction("bmsk", "szext")
def _mask_or_extend(op: Decoder) -> Step:
    clamp, name = op.need("clamp", "wrap") == "clamp", op.take_type()

    def limit(count: np.ndarray) -> np.ndarray:
        return np.minimum(count, 32) if clamp else count & 31

    def extend(a: np.ndarray, width: np.ndarray) -> np.ndarray:
        spare = (32 - limit(width)).astype(a.dtype)
        return a << spare >> spare

    if op.mnemonic == "szext":
        return op.compute(extend, name, name, "u32")
    return op.compute(lambda start, width: _low_bits(limit(width), start.dtype) << limit(start), name, "u32", "u32")


@instruction("prmt")
def _permute(op: Decoder) -> Step:
    name, mode = op.need("b32"), op.take(*_PERMUTE_MODES)
    if len(op.operands) != 4:
        raise Unsupported

    def apply(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        if mode:
            selector = np.array(_PERMUTE_MODES[mode], np.uint32).take(selector & 3)
        pool = interleave((a, b)).view(np.uint8)
        if len(selector) == 1 and not (fixed := selector.item()) & 0x8888:
            columns = [pool[:, fixed >> shift & 7] for shift in (0, 4, 8, 12)]
            return interleave(columns).view(np.uint32).ravel()
        nibbles = selector[:, None] >> np.arange(0, 16, 4)
        chosen = np.take_along_axis(pool, nibbles & 7, axis=1)
        return np.where(nibbles & 8, (chosen >> 7) * 0xFF, chosen).view(np.uint32).ravel()

    return op.compute(apply, name, name, name, name)
