"""A loaded PTX file: its functions, and the variables that persist between launches."""

from __future__ import annotations

import threading
from functools import cached_property

import numpy as np

from opspec.errors import KernelFault
from opspec.runtime.sim.engine.collector import collector_paused
from opspec.runtime.sim.engine.decoder import literal
from opspec.runtime.sim.engine.layout import CODE, FIRST_VARIABLE, KernelLayout, segment_start
from opspec.runtime.sim.engine.routine import Routine
from opspec.runtime.sim.engine.table import traits
from opspec.runtime.sim.ptx.flow import Node, analyse
from opspec.runtime.sim.ptx.frames import split_depot
from opspec.runtime.sim.ptx.parser import parse
from opspec.runtime.sim.ptx.syntax import DTYPES, WIDEST, Function, Immediate, Symbol, Variable
from opspec.runtime.sim.reports import NotSimulated


class Module:
    def __init__(self, ptx: str, locals_are_registers: bool) -> None:
        self.program = program = parse(ptx)
        self.functions, self.locals_are_registers = program.functions, locals_are_registers
        for function in self.functions.values():
            split_depot(function)
        self.lock = threading.RLock()  # launches share the variables, so they take turns
        self.variables: dict[int, tuple[Variable, np.ndarray]] = {}  # with their bytes, by segment
        self.addresses: dict[Variable | str, int] = {
            name: segment_start(CODE) + 16 * number for number, name in enumerate(self.functions)
        }
        self._flows: dict[Function, list[Node]] = {}
        self._kernels: dict[str, Routine] = {}
        for segment, variable in enumerate(program.variables, FIRST_VARIABLE):
            self.addresses[variable] = self.addresses[variable.name] = segment_start(segment)
            self.variables[segment] = variable, np.zeros(-(-variable.size // WIDEST) * WIDEST, np.uint8)
        for variable, data in self.variables.values():
            initial = b"".join(self._initial_bytes(variable, position) for position in range(len(variable.items)))
            data[: len(initial)] = np.frombuffer(initial, np.uint8)

    @cached_property
    def lines(self) -> set[tuple[str, int]]:
        """Every (file, line) that has instructions, with the sites of inlined calls."""
        return {line for function in self.functions.values() for node in self.flow(function) for line in node.lines}

    def flow(self, function: Function) -> list[Node]:
        if function not in self._flows:
            self._flows[function] = analyse(function, traits)
        return self._flows[function]

    def kernel(self, entry: str) -> Routine:
        if entry not in self._kernels:
            entries = [name for name, function in self.functions.items() if function.is_entry]
            if entry not in entries:
                raise KernelFault(f"The PTX has no kernel named {entry}. It has: {', '.join(entries) or 'none'}.")
            function = self.functions[entry]
            self._kernels[entry] = Routine(KernelLayout(self.program, function, self.addresses), function, self.flow)
        return self._kernels[entry]

    def _initial_bytes(self, variable: Variable, position: int) -> bytes:
        item = variable.items[position]
        if isinstance(item, Symbol) and item.target in self.addresses:
            item = Immediate(self.addresses[item.target] + item.offset)
        if not isinstance(item, Immediate):
            raise NotSimulated(f"The simulator cannot read the initial value of {variable.name}.")
        return literal(item, DTYPES[variable.type]).tobytes()


def load(ptx: str, *, locals_are_registers: bool = False) -> Module:
    """Parse PTX. Each instruction is decoded when it is first reached.

    locals_are_registers: local arrays stand for registers, so they may be read unwritten, or hold a product in flight.
    """
    with collector_paused():
        return Module(ptx, locals_are_registers)
