"""Floating-point arithmetic. The 16-bit types are widened to float32 and rounded back."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from opspec.runtime.sim.engine.cohort import Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.layout import Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.ptx import exact
from opspec.runtime.sim.ptx.formats import F32_TINY, TO_INTEGER, decode, encode, flush, flush_result, saturate
from opspec.runtime.sim.ptx.syntax import DTYPES

Operation = Callable[..., np.ndarray]
FLOATS = ("f32", "f64", "f16", "bf16", "f16x2", "bf16x2")
TINY: dict[str, float | np.floating] = {"f16": 2.0**-14, "bf16": F32_TINY, "f32": F32_TINY, "f64": 2.0**-1022}

_NEAREST: dict[str, Operation] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
# The hardware's approximations are within a few units in the last place of these.
_APPROXIMATED: dict[str, Operation] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def on_halves(operation: Operation, dtype: np.dtype) -> Operation:
    """Apply an operation on 16-bit values to both halves of 32-bit registers."""

    def apply(*values: np.ndarray) -> np.ndarray:
        size = max(map(len, values))
        halves = [(value if len(value) == size else value.repeat(size)).view(dtype) for value in values]
        return operation(*halves).view(np.uint32)

    return apply


def _extreme(larger: bool, propagate_nan: bool) -> Operation:
    choose = (np.maximum if larger else np.minimum) if propagate_nan else (np.fmax if larger else np.fmin)

    def apply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = choose(a, b)
        if np.count_nonzero(np.isnan(result)) and not propagate_nan:  # libm passes a signalling NaN on
            result = np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))
        if np.count_nonzero(zeros := result == 0):  # -0 is less than +0
            result = np.where(zeros & (a == b), a + b if larger else -(-a - b), result)
        return result

    return apply


def _min_or_max(op: Decoder) -> Operation:
    pair = _extreme(op.mnemonic == "max", bool(op.take("NaN")))
    if op.take("xorsign") and op.need("abs"):
        return lambda a, b: np.copysign(
            pair(np.abs(a), np.abs(b)), np.where(np.signbit(a) ^ np.signbit(b), -1, 1).astype(a.dtype)
        )
    if op.take("abs"):
        return lambda *values: reduce(pair, map(np.abs, values))
    return pair if len(op.operands) == 3 else lambda *values: reduce(pair, values)


def _divide_approximately(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(np.float32(0), b), a / b)


def _upper_word(operation: Operation) -> Operation:
    """The `approx.ftz.f64` instructions read and write only the upper 32 bits."""

    def cut(x: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(x), np.uint64(0x7FFFFFFF << 32), x.view(np.uint64) >> 32 << 32).view(np.float64)

    return lambda x: cut(operation((x.view(np.uint64) >> 32 << 32).view(np.float64)))


def _operation(op: Decoder, name: str, flushing: bool) -> Operation:
    """Return the operation on float32 or float64 values, before flushing and clamping."""
    mnemonic = "fma" if op.mnemonic == "mad" else op.mnemonic
    if mnemonic in ("min", "max"):
        return _min_or_max(op)
    if mnemonic in ("abs", "neg"):
        return np.abs if mnemonic == "abs" else np.negative
    if op.take("approx"):
        operation = _divide_approximately if mnemonic == "div" else (_APPROXIMATED | _NEAREST)[mnemonic]
        return _upper_word(operation) if name == "f64" and flushing else operation
    if mnemonic != "fma" and mnemonic not in _NEAREST:
        raise Unsupported
    mode = op.take(*TO_INTEGER) or "rn"
    if mnemonic == "div":
        op.take("full")
    if mode == "rn" and mnemonic != "fma":  # float32 has over twice the digits of a 16-bit type: no double rounding
        return _NEAREST[mnemonic]
    if name == "f64":
        return exact.fma64 if mode == "rn" else exact.double(mnemonic, mode)
    return exact.fma32 if (name, mode) == ("f32", "rn") else exact.narrow(mnemonic, name, mode)


def _then(operation: Operation, after: Operation) -> Operation:
    return lambda *values: after(operation(*values))


def _around(operation: Operation, before: Operation, after: Operation) -> Operation:
    return lambda *values: after(operation(*map(before, values)))


def _flushing(operation: Operation, mnemonic: str, tiny: float | np.floating) -> Operation:
    def apply(*values: np.ndarray) -> np.ndarray:
        values = tuple(flush(value, tiny) for value in values)
        if mnemonic not in ("mul", "div", "fma", "mad"):
            return flush(operation(*values), tiny)
        a, b, *c = values
        return flush_result(operation(*values), lambda: operation(2 * a, b, *[2 * item for item in c]), tiny)

    return apply


@instruction("fma", "rcp", "sqrt", *_APPROXIMATED)
def arithmetic(op: Decoder) -> Step:
    packed = op.need(*FLOATS, "f32x2")
    name, flushing = packed.removesuffix("x2"), bool(op.take("ftz"))
    operation = _operation(op, name, flushing)
    if flushing:
        if name in ("f16", "bf16"):  # what counts is whether the result is subnormal once rounded
            operation = _then(operation, lambda x: decode(encode(x, name), name))
        operation = _flushing(operation, op.mnemonic, TINY[name])
    if op.take("sat"):
        operation = _then(operation, saturate)
    if op.take("relu"):
        operation = _then(operation, lambda x: np.where(x <= 0, 0, x))
    if name in ("f16", "bf16"):
        operation = _around(operation, lambda x: decode(x, name), lambda x: encode(x, name))
    if packed == "f32x2":
        operation = _then(on_halves(operation, DTYPES["f32"]), lambda x: x.view(np.uint64))
    elif packed != name:
        operation = on_halves(operation, DTYPES["u16"])
    return op.compute(operation, packed, *[packed] * (len(op.operands) - 1))


@instruction("copysign")
def _copysign(op: Decoder) -> Step:
    name = "b" + op.need("f32", "f64")[1:]
    sign = 1 << int(name[1:]) - 1
    return op.compute(lambda a, b: a & sign | b & sign - 1, name, name, name)


@instruction("testp")
def _test(op: Decoder) -> Step:
    name = op.need("f32", "f64")
    tests: dict[str, Operation] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= TINY[name]) | (x == 0)),
        "subnormal": lambda x: (np.abs(x) < TINY[name]) & (x != 0),
    }
    return op.compute(tests[op.need(*tests)], "pred", name)
