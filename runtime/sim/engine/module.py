"""A loaded PTX file: its functions, and the variables that persist between launches."""

from __future__ import annotations

import threading
from functools import cached_property

import numpy as np

from opspec.errors import KernelFault
from opspec.runtime.sim.engine.collector import collector_paused
from opspec.runtime.sim.engine.decoder import literal
from opspec.runtime.sim.engine.routine import Kernel
from opspec.runtime.sim.ptx.flow import Node, analyse
from opspec.runtime.sim.ptx.frames import split_depot
from opspec.runtime.sim.ptx.parser import parse
from opspec.runtime.sim.ptx.syntax import DTYPES, Function, Immediate, Symbol, Variable, source_name
from opspec.runtime.sim.sanitizer.region import CODE, FIRST_VARIABLE, Region, segment_start


class Module:
    def __init__(self, ptx: str, locals_are_registers: bool) -> None:
        program = parse(ptx)
        self.functions, self.locals_are_registers = program.functions, locals_are_registers
        for function in self.functions.values():
            split_depot(function)
        self.lock = threading.RLock()  # launches share the variables, so they take turns
        self.regions: dict[int, Region] = {}
        self.addresses: dict[Variable | str, int] = {
            name: segment_start(CODE) + 16 * number for number, name in enumerate(self.functions)
        }
        self._flows: dict[Function, list[Node]] = {}
        self._kernels: dict[str, Kernel] = {}
        for segment, variable in enumerate(program.variables, FIRST_VARIABLE):
            start = self.addresses[variable] = self.addresses[variable.name] = segment_start(segment)
            name = f"the {'constant' if variable.space == 'const' else 'variable'} `{source_name(variable.name)}`"
            self.regions[segment] = Region(name, start, variable.size, writable=variable.space == "global")
        for variable, region in zip(program.variables, self.regions.values(), strict=True):
            initial = b"".join(self._initial_bytes(variable, position) for position in range(len(variable.items)))
            region.data[: len(initial)] = np.frombuffer(initial, np.uint8)

    @cached_property
    def lines(self) -> set[tuple[str, int]]:
        """Every (file, line) that has instructions, with the sites of inlined calls."""
        return {line for function in self.functions.values() for node in self.flow(function) for line in node.lines}

    def flow(self, function: Function) -> list[Node]:
        if function not in self._flows:
            self._flows[function] = analyse(function)
        return self._flows[function]

    def kernel(self, entry: str) -> Kernel:
        if entry not in self._kernels:
            entries = [name for name, function in self.functions.items() if function.is_entry]
            if entry not in entries:
                raise KernelFault(f"The PTX has no kernel named {entry}. It has: {', '.join(entries) or 'none'}.")
            self._kernels[entry] = Kernel(self, self.functions[entry])
        return self._kernels[entry]

    def _initial_bytes(self, variable: Variable, position: int) -> bytes:
        item = variable.items[position]
        if isinstance(item, Symbol) and item.target in self.addresses:
            item = Immediate(self.addresses[item.target] + item.offset)
        if not isinstance(item, Immediate):
            raise KernelFault(f"The simulator cannot read the initial value of {variable.name}.")
        return literal(item, DTYPES[variable.type]).tobytes()


def load(ptx: str, *, locals_are_registers: bool = False) -> Module:
    """Parse PTX. Each instruction is decoded when it is first reached.

    locals_are_registers: local arrays stand for registers, so they may be read unwritten, or hold a product in flight.
    """
    with collector_paused():
        return Module(ptx, locals_are_registers)
