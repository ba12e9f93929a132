"""Exact integer arithmetic, beside the wrapping kind.

With each integer register goes its excess: what exact arithmetic would have given, less what it holds as a signed
number. Masks, remainders and loads end an excess.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.formats import bits_of
from opspec.runtime.sim.ptx.syntax import (
    Address,
    Immediate,
    Instruction,
    Operand,
    Register,
    Symbol,
    Vector,
)
from opspec.runtime.sim.sanitizer.address_space import GlobalMemory

INTEGERS = ("s32", "u32", "b32", "s64", "u64", "b64")
_Exact = Callable[[Cohort], np.ndarray]
# These give the same bits whether their operands are signed or not, so the type in their opcode means nothing.
MODULAR: dict[str, Callable[..., np.ndarray]] = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "not": np.invert,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "shl": lambda a, b: a << b.clip(0, 63),
}
TYPED: dict[str, Callable[..., np.ndarray]] = {
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "shr": lambda a, b: a >> b.clip(0, 63),
}
_LOGICAL: dict[str, Callable[..., np.ndarray]] = {
    "mov": lambda a: a,
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
}


class _Excess(NamedTuple):
    amounts: np.ndarray  # by thread of the wave
    origin: Instruction  # where it first wrapped


def as_signed(value: np.ndarray) -> np.ndarray:
    return bits_of(value).view(f"i{value.itemsize}").astype(np.int64)


class Values:
    def __init__(self, wave: Wave) -> None:
        self.size, self.regions = wave.size, wave.launch.part(GlobalMemory).regions
        self.largest = 2 * max((region.end - region.start for region in self.regions.values()), default=0)
        self.excess: dict[int, _Excess] = {}
        self.writers: dict[int, Instruction] = {}
        self.raised: dict[int, np.ndarray] = {}  # by register: the value that was shifted into its upper half

    def exact(self, c: Cohort, key: int) -> np.ndarray:
        return as_signed(c[key]) + (self.excess[key].amounts[c.ids] if key in self.excess else 0)

    def origin(self, keys: list[int]) -> Instruction | None:
        return next((self.excess[key].origin for key in keys if key in self.excess), None)

    def record(self, c: Cohort, key: int, amounts: np.ndarray | int, origin: Instruction) -> None:
        if key in self.excess or np.count_nonzero(amounts):
            spread = self.excess.pop(key).amounts if key in self.excess else np.zeros(self.size, np.int64)
            spread[c.ids] = amounts
            if np.count_nonzero(spread):
                self.excess[key] = _Excess(spread, origin)

    def plausible(self, exact: np.ndarray) -> np.ndarray:
        return (exact >= 0) & (exact <= self.largest)


def operand_readers(op: Decoder, operand: Operand, name: str) -> tuple[_Exact, _Exact]:
    """Return readers of an operand's exact value, and of the one that the instruction takes it for."""
    bits = op.source(operand, f"s{name[1:]}")
    is_whole = isinstance(operand, Register) and 8 * operand.dtype.itemsize >= int(name[1:])
    key = op.key(operand) if isinstance(operand, Register) else -1

    def taken(c: Cohort) -> np.ndarray:
        value = bits(c).astype(np.int64)
        return value & 0xFFFFFFFF if name == "u32" else value

    def exact(c: Cohort) -> np.ndarray:
        value = c.wave.state(Values).exact(c, key) if is_whole else bits(c).astype(np.int64)
        return np.where((value < 0) & (value >= -(1 << 31)), value + (1 << 32), value) if name == "u32" else value

    return exact, taken


def _predicate_reader(op: Decoder, operand: Operand) -> _Exact:
    if not isinstance(operand, Register):
        return op.source(operand, "pred")
    key, negated = op.key(operand), operand.negated
    return lambda c: (c.wave.state(Values).exact(c, key) != 0) != negated


def _narrowed_parameter(op: Decoder) -> _Exact | None:
    """The compiler loads only the low half of a 64-bit size that is cast to `int`."""
    address = op.operands[1]
    variable = address.base.target if isinstance(address, Address) and isinstance(address.base, Symbol) else None
    for parameter in op.frame.kernel.function.params:
        if parameter is variable and parameter.type in INTEGERS[3:] and address == Address(Symbol(parameter)):
            return lambda c: np.frombuffer(c.wave.launch.params[parameter], np.int64)
    return None


def _cast_within_register(op: Decoder, constant: int) -> _Exact | None:
    """A cast to 32 bits and back is a mask of 32 bits, or a shift up by 32 and one down."""
    value, (to,) = operand_readers(op, op.operands[1], "s64")[0], op.keys(op.operands[0])
    sources = op.keys(op.operands[1])
    lowest = constant & -constant
    if op.mnemonic == "and" and constant == 0xFFFFFFFF * lowest > 0:
        return lambda c: value(c) & -lowest

    def shift_up(c: Cohort) -> np.ndarray:
        values = c.wave.state(Values)
        values.raised.setdefault(to, np.zeros(values.size, np.int64))[c.ids] = value(c)
        return value(c) << 32

    def shift_down(c: Cohort) -> np.ndarray:
        raised = c.wave.state(Values).raised.get(sources[0])
        held = value(c)
        if raised is None:
            return np.where(c.wave.state(Values).plausible(held), held, as_signed(c[sources[0]])) >> constant
        return np.where(raised[c.ids] << 32 == held, raised[c.ids] << 32 - constant, held >> constant)

    if op.mnemonic == "shl" and constant == 32:
        return shift_up
    return shift_down if op.instruction.opcode == "shr.s64" and constant <= 32 and sources else None


def exact_result(op: Decoder) -> _Exact | None:
    """Return the exact result of an instruction that carries an excess on."""
    mnemonic, words, operands = op.mnemonic, op.modifiers, op.operands[1:]
    types = [word for word in words if word in INTEGERS]
    if words == ["pred"] and mnemonic in _LOGICAL:
        predicates = [_predicate_reader(op, item) for item in operands]
        return lambda c: _LOGICAL[mnemonic](*(read(c) for read in predicates))
    if mnemonic == "ld" and types:
        return _narrowed_parameter(op)
    if not types or not {*words} <= {*INTEGERS, "lo", "wide", "to", "global"} or isinstance(operands[0], Vector):
        return None
    is_cast = mnemonic in ("and", "shl", "shr") and types[0] in INTEGERS[3:]
    if is_cast and isinstance(operands[1], Immediate) and (cast := _cast_within_register(op, int(operands[1].value))):
        return cast
    signed = f"s{types[-1][1:]}"
    if mnemonic == "cvt" and len(types) == 2:
        return operand_readers(op, operands[0], types[1])[0]
    if mnemonic == "selp":
        (a, _), (b, _), first = (
            operand_readers(op, operands[0], signed),
            operand_readers(op, operands[1], signed),
            _predicate_reader(op, operands[2]),
        )
        return lambda c: np.where(first(c), a(c), b(c))
    if mnemonic == "or":  # the compiler's way to add where no bits overlap
        (a, x), (b, y) = (operand_readers(op, item, signed) for item in operands)
        return lambda c: np.where(x(c) & y(c) == 0, a(c) + b(c), x(c) | y(c))
    if mnemonic not in MODULAR and mnemonic not in TYPED:
        return None
    names = [types[0] if "wide" in words or mnemonic in TYPED else signed] * len(operands)
    if mnemonic in ("shl", "shr"):
        names[1] = "u32"
    elif mnemonic == "mad" and "wide" in words:
        names[2] = "s64"
    readers = [operand_readers(op, item, name.replace("b", "u")) for item, name in zip(operands, names, strict=True)]
    if mnemonic in MODULAR:
        return lambda c: MODULAR[mnemonic](*(exact(c) for exact, _ in readers))

    dtype = np.uint64 if types[0] in ("u64", "b64") else np.int64

    def typed(c: Cohort) -> np.ndarray:  # dividing a hash makes it small, and it must not pass for an index then
        plausible = c.wave.state(Values).plausible
        values = (np.where(plausible(exact(c)), exact(c), taken(c)).astype(dtype) for exact, taken in readers)
        return TYPED[mnemonic](*values).astype(np.int64)

    return typed
