"""Integer arithmetic. Mnemonics shared with floats are registered here, and pass those to `floating`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.instructions import floating
from opspec.runtime.sim.ptx.syntax import DTYPES, RAW

INTEGERS = ("s16", "u16", "s32", "u32", "s64", "u64")
Operation = Callable[..., np.ndarray]


def _high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the upper half of a product."""
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}") >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    x0, x1, y0, y1 = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = (x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a if a.dtype.kind == "i" else high


def _unless_by_zero(result: np.ndarray, b: np.ndarray) -> np.ndarray:
    return result if np.count_nonzero(b) == len(b) else np.where(b == 0, ~np.zeros_like(b), result)


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    exact = a if a.dtype.kind == "u" or a.item(a.argmin()) >= 0 <= b.item(b.argmin()) else a - np.fmod(a, b)
    return _unless_by_zero(exact // b, b)


def _clamped(x: np.ndarray) -> np.ndarray:
    return x.clip(-(2**31), 2**31 - 1).astype(np.int32)


_SIMPLE: dict[str, Operation] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _quotient,
    "rem": lambda a, b: _unless_by_zero(np.fmod(a, b), b),
    "abs": np.abs,
    "neg": np.negative,
    "sad": lambda a, b, c: c + np.where(a < b, b - a, a - b),
}


@instruction(*_SIMPLE)
def _simple(op: Decoder) -> Step:
    name = op.take(*INTEGERS, "s16x2", "u16x2")
    if not name:
        return floating.arithmetic(op)
    if op.take("cc"):
        return _with_carry(op, name, carry_in=False, carry_out=True)
    operation = plain = _SIMPLE[op.mnemonic]
    if op.mnemonic in ("add", "sub") and op.take("sat"):
        operation = lambda a, b: _clamped(plain(a.astype(np.int64), b))  # noqa: E731
    elif op.mnemonic in ("min", "max") and op.take("relu"):
        operation = lambda a, b: np.maximum(plain(a, b), 0)  # noqa: E731
    elif op.mnemonic in ("add", "sub") and name in INTEGERS:
        name = f"u{name[1:]}"  # the same bits, and most registers are held unsigned already
    if name.endswith("x2"):
        operation = floating.on_halves(operation, DTYPES[name[:3]])
    return op.compute(operation, name, *[name] * (len(op.operands) - 1))


@instruction("mul", "mad")
def _multiply(op: Decoder) -> Step:
    name = op.take(*INTEGERS)
    if not name:
        return floating.arithmetic(op)
    if op.take("cc"):
        return _with_carry(op, name, carry_in=False, carry_out=True)
    half = op.need("lo", "hi", "wide")
    result = f"{name[0]}{2 * int(name[1:])}" if half == "wide" else name
    wide = DTYPES[result]
    products: dict[str, Operation] = {
        "lo": np.multiply,
        "hi": _high,
        "wide": lambda a, b: a.astype(wide) * b.astype(wide),
    }
    product = products[half]
    if op.mnemonic == "mul":
        return op.compute(product, result, name, name)
    if op.take("sat"):
        return op.compute(lambda a, b, c: _clamped(product(a, b).astype(np.int64) + c), result, name, name, result)
    return op.compute(lambda a, b, c: product(a, b) + c, result, name, name, result)


@instruction("mul24", "mad24")
def _multiply_24(op: Decoder) -> Step:
    name, shift = op.need("s32", "u32"), 16 if op.need("lo", "hi") == "hi" else 0

    def apply(a: np.ndarray, b: np.ndarray, c: np.ndarray | int = 0) -> np.ndarray:
        return ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift).astype(a.dtype) + c

    return op.compute(apply, name, *[name] * (len(op.operands) - 1))


def _carry_flags(wave: Wave) -> np.ndarray:
    return np.zeros(wave.size, bool)


@instruction("addc", "subc", "madc")
def _extended(op: Decoder) -> Step:
    return _with_carry(op, op.need(*INTEGERS), carry_in=True, carry_out=bool(op.take("cc")))


def _with_carry(op: Decoder, name: str, carry_in: bool, carry_out: bool) -> Step:
    raw, subtract = RAW[DTYPES[name].itemsize], op.mnemonic.startswith("sub")
    product: Operation | None = None
    if op.mnemonic.startswith("mad"):
        product = _high if op.need("lo", "hi") == "hi" else np.multiply
    elif not op.mnemonic.startswith(("add", "sub")):
        raise Unsupported
    write, sources = op.target(0, name), [op.source(operand, name) for operand in op.operands[1:]]

    def step(c: Cohort) -> None:
        flags = c.wave.state(_carry_flags)
        values = [source(c) for source in sources]
        a, b = (product(values[0], values[1]) if product else values[0]).view(raw), values[-1].view(raw)
        carry = flags[c.ids] & carry_in
        result = a - b - carry if subtract else a + b + carry
        if carry_out:
            flags[c.ids] = (a < b) | (a == b) & carry if subtract else (result < a) | (result == a) & carry
        write(c, result)

    return step


@instruction("dp4a", "dp2a")
def _dot_product(op: Decoder) -> Step:
    parts = 4 if op.mnemonic == "dp4a" else 2
    first = 2 if parts == 2 and op.need("lo", "hi") == "hi" else 0
    a_type, b_type = DTYPES[f"{op.need('s32', 'u32')[0]}{32 // parts}"], DTYPES[f"{op.need('s32', 'u32')[0]}8"]

    def apply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        x, y = a.view(a_type).reshape(-1, parts), b.view(b_type).reshape(-1, 4)[:, first : first + parts]
        return (x.astype(np.int32) * y).sum(axis=1, dtype=np.int32) + c

    return op.compute(apply, "s32", "b32", "b32", "s32")


@instruction("vabsdiff4")
def _byte_differences(op: Decoder) -> Step:
    to, a_type, b_type = (DTYPES[f"{op.need('s32', 'u32')[0]}8"] for _ in range(3))
    summed, most = op.take("add"), np.iinfo(to).max if op.take("sat") else 511

    def apply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        differences = np.abs(a.view(a_type).reshape(-1, 4).astype(np.int32) - b.view(b_type).reshape(-1, 4))
        if summed:
            return differences.sum(axis=1, dtype=np.int32) + c
        return np.minimum(differences, most).astype(np.uint8).view(np.int32).ravel()

    return op.compute(apply, "s32", "b32", "b32", "s32")
