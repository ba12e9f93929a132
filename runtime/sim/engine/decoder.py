"""What an instruction's definition is given: its modifiers, and readers and writers for its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Pointers, Step
from opspec.runtime.sim.engine.layout import Frame, Unsupported
from opspec.runtime.sim.engine.special import CLOCKS, FIXED, clock
from opspec.runtime.sim.ptx.formats import bits_of
from opspec.runtime.sim.ptx.syntax import (
    DTYPES,
    RAW,
    SINK,
    Address,
    Immediate,
    Instruction,
    Operand,
    Register,
    Symbol,
    Vector,
    members,
    registers_in,
)

Source = Callable[[Cohort], np.ndarray]
Target = Callable[[Cohort, np.ndarray], None]
_F32 = DTYPES["f32"]
_CACHED_POINTERS = 8


class Decoder:
    """One instruction being decoded. A modifier that its definition never takes makes it unsupported."""

    def __init__(self, instruction: Instruction, mnemonic: str, frame: Frame, live_after: int = 0) -> None:
        self.instruction = instruction
        self.mnemonic = mnemonic
        self.frame = frame
        self.operands = instruction.operands
        self.modifiers = instruction.opcode[len(mnemonic) :].split(".")[1:]
        self.reads = self.writes = 0  # sets of keys, filled in for watchers
        self._live_after = live_after

    def take(self, *choices: str) -> str:
        """Remove and return the first modifier that is among the choices, or return ""."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def need(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        raise Unsupported

    def take_type(self) -> str:
        return self.need(*DTYPES)

    def ignore(self, *prefixes: str) -> None:
        """Remove the modifiers that start with any of these, which change no result."""
        self.modifiers = [modifier for modifier in self.modifiers if not modifier.startswith(prefixes)]

    def take_space(self) -> str:
        """Return the state space, or "" for a generic address."""
        spaces = "global", "shared", "shared::cta", "shared::cluster", "local", "const", "param", "param::entry"
        return self.take(*spaces, "param::func").partition(":")[0]

    def items(self, operand: Operand | int) -> Sequence[Operand]:
        """Return the elements of a vector operand; any other operand is its own only element."""
        operand = self._resolve(operand)
        return operand.items if isinstance(operand, Vector) else (operand,)

    def constant(self, operand: Operand | int) -> int:
        operand = self._resolve(operand)
        if not isinstance(operand, Immediate):
            raise Unsupported
        return int(operand.value)

    def is_used(self, operand: Operand) -> bool:
        """Tell whether anything reads this destination later."""
        return isinstance(operand, Register) and bool(self._live_after >> operand.number & 1)

    def key(self, register: Register) -> int:
        """Return the register's key in a cohort."""
        return self.frame.base + register.number

    def keys(self, *operands: Operand) -> list[int]:
        """Return the keys of all the registers that these operands mention."""
        return members(registers_in(Vector(operands)) << self.frame.base)

    def source(self, operand: Operand | int, type_name: str) -> Source:
        """Return a reader of an operand, given by itself or by its position, as `DTYPES[type_name]`."""
        operand, dtype = self._resolve(operand), DTYPES[type_name]
        if isinstance(operand, Register):
            return _register_source(self.key(operand), operand.dtype.itemsize, operand.negated, dtype)
        if isinstance(operand, Vector):
            return self._packed_source(operand.items, dtype)
        if isinstance(operand, Symbol):
            if isinstance(operand.target, str) and operand.target.startswith("%"):
                return _special_source(operand.target, dtype)
            operand = Immediate(self.frame.address_of(operand.target) + operand.offset)
        if not isinstance(operand, Immediate):
            raise Unsupported
        if isinstance(operand.value, float):  # as keys, 0.0 and -0.0 would be the same
            return _literal_source.__wrapped__(*operand, dtype)
        return _literal_source(*operand, dtype)

    def sources(self, operand: Operand | int, type_name: str) -> list[Source]:
        return [self.source(item, type_name) for item in self.items(operand)]

    def target(self, operand: Operand | int, type_name: str) -> Target:
        """Return a writer of values as wide as the type. A wider register is filled by the type's signedness."""
        operand, dtype = self._resolve(operand), DTYPES[type_name]
        if operand == SINK:
            return lambda c, value: None
        if not isinstance(operand, Register):
            raise Unsupported
        key, wide = self.key(operand), operand.dtype
        if wide.itemsize > dtype.itemsize:
            narrow = dtype if dtype.kind == "i" else RAW[dtype.itemsize]
            return lambda c, value: c.__setitem__(key, bits_of(value).view(narrow).astype(wide))

        def write(c: Cohort, value: np.ndarray) -> None:
            c[key] = value

        return write

    def targets(self, operand: Operand | int, type_name: str) -> list[Target]:
        return [self.target(item, type_name) for item in self.items(operand)]

    def pointers(self, operand: Operand | int) -> tuple[Callable[[Cohort], Pointers], int]:
        """Return a reader of an address operand's base, and its constant offset: what `access.locate` takes."""
        operand = self._resolve(operand)
        if not isinstance(operand, Address):
            raise Unsupported
        if not isinstance(operand.base, Register):
            value = self.source(operand.base, "s64")
            return lambda c: Pointers(value(c)), operand.offset
        key = self.key(operand.base)

        def read(c: Cohort) -> Pointers:  # unrolled code uses one base with many offsets, so measure it once
            values, known = c[key], c.pointers.get(key)
            if known is None or known.register is not values:
                if len(c.pointers) >= _CACHED_POINTERS:
                    c.pointers.clear()
                known = c.pointers[key] = Pointers(values)
            return known

        return read, operand.offset

    def address(self, operand: Operand | int) -> Source:
        """Return a reader of an address operand, as int64."""
        base, offset = self.pointers(operand)
        return lambda c: base(c).values + offset

    def compute(self, function: Callable[..., np.ndarray], result: str, *types: str) -> Step:
        """Return the step `d = function(a, b, ...)`, for sources of the given types."""
        if len(self.operands) != len(types) + 1:
            raise Unsupported
        sources = [self.source(position, name) for position, name in enumerate(types, 1)]
        first = self.operands[0]
        if not isinstance(first, Register) or first.dtype.itemsize != DTYPES[result].itemsize or len(types) > 3:
            write = self.target(0, result)
            return lambda c: write(c, function(*[source(c) for source in sources]))
        key, (x, y, z) = self.key(first), (sources * 3)[:3]
        if isinstance(function, np.ufunc) and len(types) == 2 and isinstance(self.operands[2], Immediate):
            scalar = literal(self.operands[2], DTYPES[types[1]]).reshape(())

            def with_literal(c: Cohort) -> None:
                c[key] = function(x(c), scalar)

            return with_literal

        def unary(c: Cohort) -> None:
            c[key] = function(x(c))

        def binary(c: Cohort) -> None:
            c[key] = function(x(c), y(c))

        def binary_ufunc(c: Cohort) -> None:  # NumPy broadcasts a scalar three times as fast as an array of one
            a, b = x(c), y(c)
            if len(b) == 1:
                c[key] = function(a, b.reshape(()))
            else:
                c[key] = function(a.reshape(()) if len(a) == 1 else a, b)

        def ternary(c: Cohort) -> None:
            c[key] = function(x(c), y(c), z(c))

        return (unary, binary_ufunc if isinstance(function, np.ufunc) else binary, ternary)[len(types) - 1]

    def _resolve(self, operand: Operand | int) -> Operand:
        return self.operands[operand] if isinstance(operand, int) else operand

    def _packed_source(self, items: Sequence[Operand], dtype: np.dtype) -> Source:
        parts = [self.source(item, f"b{8 * dtype.itemsize // len(items)}") for item in items]
        return lambda c: interleave([part(c) for part in parts]).view(dtype).ravel()


def _special_source(name: str, dtype: np.dtype) -> Source:
    if name in CLOCKS:
        return lambda c: clock(c.wave).astype(dtype, copy=False)
    if name not in FIXED:
        raise Unsupported(name)
    return lambda c: c[name].astype(dtype, copy=False)


def interleave(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return registers side by side: a row for each thread, or one row if all are uniform."""
    rows = np.empty((max(map(len, columns)), len(columns)), columns[0].dtype)
    for position, column in enumerate(columns):
        rows[:, position] = column
    return rows


@lru_cache(maxsize=4096)
def _literal_source(value: int | float, float_bits: int, dtype: np.dtype) -> Source:
    array = literal(Immediate(value, float_bits), dtype)
    return lambda c: array


def literal(immediate: Immediate, dtype: np.dtype) -> np.ndarray:
    value, float_bits = immediate
    if float_bits:
        exact = np.array([value], RAW[float_bits // 8])
        return exact.view(dtype) if exact.itemsize == dtype.itemsize else exact.view(f"f{exact.itemsize}").astype(dtype)
    if dtype.kind in "fb":
        return np.array([value], dtype)
    if isinstance(value, float):
        return np.array([value], f"f{dtype.itemsize}").view(dtype)
    return np.array([value % (1 << 8 * dtype.itemsize)], RAW[dtype.itemsize]).view(dtype)


@lru_cache(maxsize=1 << 15)
def _register_source(key: int, width: int, negated: bool, dtype: np.dtype) -> Source:
    if negated:
        return lambda c: ~c[key]
    if width != dtype.itemsize:
        return lambda c: bits_of(c[key]).astype(RAW[dtype.itemsize]).view(dtype)

    def read(c: Cohort) -> np.ndarray:
        value = c[key]
        held = value.dtype
        if held is dtype:
            return value
        return (bits_of(value) if held is _F32 else value).view(dtype)

    return read
