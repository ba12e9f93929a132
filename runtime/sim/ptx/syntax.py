"""A parsed PTX file, as plain data."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# How a value of each PTX type is held. Floats that NumPy lacks, and f16 with them, are held as their bits.
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(dtype)
    for dtype, names in {
        "bool": "pred",
        "uint8": "b8 u8 e2m1x2",
        "uint16": "b16 u16 f16 bf16 e4m3x2 e5m2x2 ue8m0x2",
        "uint32": "b32 u32 f16x2 bf16x2 tf32 u16x2 s16x2",
        "uint64": "b64 u64 f32x2",
        "int8": "s8",
        "int16": "s16",
        "int32": "s32",
        "int64": "s64",
        "float32": "f32",
        "float64": "f64",
        "V16": "b128",
    }.items()
    for name in names.split()
}
WIDEST = 32  # bytes in one access
RAW: dict[int, np.dtype] = {size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, 32)}
_NVIDIA_HEADER = re.compile(r"(^|/)(nvidia|cuda[-.\d]*)/(.*/)?include/|__nv_nvrtc_builtin_header")


class Location(NamedTuple):
    """A line of source, and the call that it was inlined into."""

    file: str
    line: int
    caller: Location | None = None

    def chain(self) -> Iterator[tuple[str, int]]:
        if self.line:
            yield self.file, self.line
        if self.caller:
            yield from self.caller.chain()

    def own_lines(self) -> list[tuple[str, int]]:
        """Return the frames in the user's code, innermost first, or the outermost frame if all are in libraries."""
        frames = list(self.chain()) or [(self.file, self.line)]
        own = [(file, line) for file, line in frames if not (file.startswith("lib/") or _NVIDIA_HEADER.search(file))]
        return own or frames[-1:]

    @property
    def is_nvidias(self) -> bool:
        return bool(_NVIDIA_HEADER.search(self.file))

    def __str__(self) -> str:
        return ", called from ".join(f"{file}:{line}" for file, line in self.own_lines())


@dataclass(frozen=True, eq=False)
class Variable:
    """An array in a state space. `items` initialise it, `itemsize` bytes each; an unsized array has size 0."""

    name: str
    space: str
    size: int
    align: int
    type: str
    items: tuple[Operand, ...] = ()
    external: bool = False


def source_name(symbol: str) -> str:
    """Return the variable's own name from a mangled one, such as `tile` from `_ZZ6kernelE4tile`."""
    if symbol.startswith("_Z"):
        for match in re.finditer(r"\d+", symbol):
            for start in range(match.start(), match.end()):
                end = match.end() + int(symbol[start : match.end()])
                if match.end() < end <= len(symbol) and re.fullmatch(r"E?(_\d+)?(_\$_\d+)*", symbol[end:]):
                    return symbol[match.end() : end]
    return symbol


class Register(NamedTuple):
    number: int
    dtype: np.dtype
    negated: bool = False


class Immediate(NamedTuple):
    """A literal. One written as 0f or 0d keeps its bits in `value`, and their width in `float_bits`."""

    value: int | float
    float_bits: int = 0


class Symbol(NamedTuple):
    """A variable, or the name of a label, a function or a special register."""

    target: Variable | str
    offset: int = 0


class Address(NamedTuple):
    """`[base + offset]`, or `[base, coordinates]` for a tensor map."""

    base: Operand
    offset: int = 0
    coordinates: tuple[Operand, ...] = ()


class Vector(NamedTuple):
    """`{a, b}`, `(a, b)` or `a|b`."""

    items: tuple[Operand, ...]


Operand = Register | Immediate | Symbol | Address | Vector
SINK = Symbol("_")


def registers_in(operand: Operand) -> int:
    """Return the set of registers that an operand mentions, one bit for each."""
    if isinstance(operand, Register):
        return 1 << operand.number
    found = 0
    if isinstance(operand, Vector):
        for item in operand.items:
            found |= registers_in(item)
    elif isinstance(operand, Address):
        found = registers_in(operand.base) | registers_in(Vector(operand.coordinates))
    return found


def members(registers: int) -> list[int]:
    """List a set of registers."""
    found = []
    while registers:
        found.append(registers.bit_length() - 1)
        registers ^= 1 << found[-1]
    return found


@dataclass(eq=False, slots=True)
class Label:
    """A branch target: the number of the instruction after it, or for `brx` a table of labels."""

    position: int = -1
    table: tuple[Label, ...] = ()


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: Register | None
    location: Location
    merged: bool = False  # the compiler made it from several lines, so `location` is only the nearest one
    label: Label | None = None


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    params: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]
    registers: list[np.dtype] = field(default_factory=list)
    shared: list[Variable] = field(default_factory=list)  # the shared arrays that it names
    body: list[Instruction] = field(default_factory=list)


@dataclass
class Program:
    target: str = ""
    variables: list[Variable] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)
    waivers: dict[tuple[str, int], frozenset[str]] = field(default_factory=dict)  # kinds of finding, by file and line
