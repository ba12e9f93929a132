"""Where a kernel's variables and registers are."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opspec.runtime.sim.ptx.syntax import Function, Program, Variable

# The high bits of a generic address number its segment. A global array has one to itself, and starts in the middle.
SEGMENT_BITS = 40
SHARED, LOCAL, PARAM, CODE, GRID_WORKSPACE, FIRST_VARIABLE, FIRST_ARRAY = 1, 2, 3, 4, 5, 16, 1 << 16
WINDOWS = {"shared": SHARED << SEGMENT_BITS, "local": LOCAL << SEGMENT_BITS}
RANK_SHIFT = 24  # above this, a shared address has 0 for the thread's own block, or 1 more than a rank in its cluster
_GAP = 1024
_Fact = TypeVar("_Fact")


class Unsupported(Exception):
    """The simulator lacks this form of an instruction."""


def segment_start(segment: int) -> int:
    return (2 * segment + 1) << SEGMENT_BITS - 1


@dataclass(frozen=True)
class Placement:
    variable: Variable
    start: int


class VariableLayout:
    """Addresses for the variables of one state space, with gaps so that running off one does not reach the next."""

    def __init__(self, start: int) -> None:
        self.placements: list[Placement] = []
        self._starts: list[int] = []
        self._free = start + _GAP

    def place(self, variable: Variable) -> int:
        align = max(variable.align, 16)
        start = -(-self._free // align) * align
        if self.placements and start % (2 * align) == 0:
            start += align  # no better aligned than it asked to be
        self.placements.append(Placement(variable, start))
        self._starts.append(start)
        self._free = start + variable.size + _GAP
        return start

    def nearest(self, address: int) -> Placement | None:
        return self.placements[max(bisect_right(self._starts, address + _GAP // 2) - 1, 0)] if self._starts else None


class KernelLayout:
    """The addresses and registers of an entry point and of everything that it calls."""

    def __init__(self, program: Program, function: Function, module_addresses: dict[Variable | str, int]) -> None:
        self.function = function
        self.register_dtypes: list[np.dtype] = []
        self.spaces = {
            "shared": VariableLayout(0),
            "local": VariableLayout(0),
            "param": VariableLayout(segment_start(PARAM)),
        }
        self.addresses = module_addresses | {item: self.spaces["param"].place(item) for item in function.params}
        functions = [function, *(item for item in program.functions.values() if not item.is_entry)]
        shared = list(dict.fromkeys(variable for item in functions for variable in item.shared))
        for variable in shared:
            if not variable.external:
                self.addresses[variable] = self.spaces["shared"].place(variable)
        if dynamic := [variable for variable in shared if variable.external]:  # they are all the same bytes
            widest = max(dynamic, key=lambda variable: variable.align)
            self.addresses.update(dict.fromkeys(dynamic, self.spaces["shared"].place(widest)))


class Frame:
    """One copy of a function: its registers start at `base`, and its formal parameters are the caller's variables."""

    def __init__(self, kernel: KernelLayout, function: Function, bound: dict[Variable, int]) -> None:
        self.kernel, self.function = kernel, function
        self.base = len(kernel.register_dtypes)
        kernel.register_dtypes += function.registers
        self._locals = bound
        self._facts: dict[Callable[[Function], Any], Any] = {}

    def address_of(self, target: Variable | str) -> int:
        if target in self.kernel.addresses:
            return self.kernel.addresses[target]
        if isinstance(target, str):
            raise Unsupported(target)
        if target not in self._locals:
            self._locals[target] = self.kernel.spaces["local"].place(target)
        return self._locals[target]

    def fact(self, analyse: Callable[[Function], _Fact]) -> _Fact:
        """Return what an analysis finds in the function. It runs once."""
        if analyse not in self._facts:
            self._facts[analyse] = analyse(self.function)
        return self._facts[analyse]
