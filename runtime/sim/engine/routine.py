"""Runnable code. Each call site gets its own copy of the callee, made on first use, so there is no call stack."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.decoder import Decoder, Source, Unsupported
from opspec.runtime.sim.engine.table import Gate, Step, lookup
from opspec.runtime.sim.instructions.atomic import guessed_registers
from opspec.runtime.sim.ptx.flow import Node
from opspec.runtime.sim.ptx.syntax import Function, Instruction, Operand, Symbol, Variable, Vector, members
from opspec.runtime.sim.sanitizer.accumulators import accumulator_registers, watched
from opspec.runtime.sim.sanitizer.region import PARAM, Layout, segment_start
from opspec.runtime.sim.sanitizer.unwritten import checked_guard, followed

if TYPE_CHECKING:
    from opspec.runtime.sim.engine.module import Module

MAX_CALL_DEPTH = 200


class Kernel:
    """An entry point, with the addresses and registers of everything that it calls."""

    def __init__(self, module: Module, function: Function) -> None:
        self.module, self.function = module, function
        self.register_dtypes: list[np.dtype] = []
        self.layouts = {"shared": Layout(0), "local": Layout(0), "param": Layout(segment_start(PARAM))}
        self.addresses = {variable: self.layouts["param"].place(variable) for variable in function.params}
        shared = self._shared_variables()
        for variable in shared:
            if not variable.external:
                self.addresses[variable] = self.layouts["shared"].place(variable)
        if dynamic := [variable for variable in shared if variable.external]:  # they are all the same bytes
            widest = max(dynamic, key=lambda variable: variable.align)
            self.addresses.update(dict.fromkeys(dynamic, self.layouts["shared"].place(widest)))
        self.entry = Routine(self, function, None, {}).blocks[0]

    def _shared_variables(self) -> list[Variable]:
        functions = [self.function, *(item for item in self.module.functions.values() if not item.is_entry)]
        return list(dict.fromkeys(variable for function in functions for variable in function.shared))


class Routine:
    """One copy of a function. Its formal parameters are the caller's own variables, in local memory."""

    def __init__(self, kernel: Kernel, function: Function, caller: Block | None, bound: dict[Variable, int]) -> None:
        self.kernel, self.caller = kernel, caller
        self.base = len(kernel.register_dtypes)
        kernel.register_dtypes += function.registers
        self.accumulators = 0 if kernel.module.locals_are_registers else accumulator_registers(function)
        self.guesses = guessed_registers(function)
        self._locals = bound
        self.blocks = [Block(self, node) for node in kernel.module.flow(function)]

    def address_of(self, target: Variable | str) -> int:
        kernel = self.kernel
        if target in kernel.module.addresses:
            return kernel.module.addresses[target]
        if isinstance(target, str):
            raise Unsupported(target)
        if target in kernel.addresses:
            return kernel.addresses[target]
        if target not in self._locals:
            self._locals[target] = kernel.layouts["local"].place(target)
        return self._locals[target]


class Block:
    """A basic block of a routine. The scheduler runs the one with the lowest `position` first."""

    def __init__(self, routine: Routine, node: Node) -> None:
        self.routine, self.node = routine, node
        caller = routine.caller
        self.position: tuple[int, ...] = (*caller.position, node.rank) if caller else (node.rank,)
        self.live: int = node.live_in << routine.base | (caller.successors[0].live if caller else 0)
        self.writes = node.writes << routine.base
        self.first, self.last = node.instructions[0], node.instructions[-1]
        self.exits = node.transfer == "exit" or (node.transfer == "ret" and not caller)
        self._callees: dict[str, Block] = {}

    @cached_property
    def successors(self) -> list[Block]:
        if self.node.transfer == "ret" and self.routine.caller:
            return self.routine.caller.successors
        return [self.routine.blocks[node.rank] for node in self.node.successors]

    @cached_property
    def gate(self) -> Gate | None:
        definition = lookup(self.first.opcode)
        if not definition or not definition.gate:
            return None
        try:
            return definition.gate(Decoder(self.first, definition.mnemonic, self.routine, 0))
        except Unsupported:
            return None  # its step says so

    @cached_property
    def steps(self) -> list[Step]:
        return self._decode_all(follow=False)

    @cached_property
    def following_steps(self) -> list[Step]:
        """The steps for a wave in which some register holds a value that was never written."""
        return self._decode_all(follow=True)

    def _decode_all(self, follow: bool) -> list[Step]:
        body = self.node.instructions[: -1 if self.node.transfer else None]
        return [
            self._decode(*item, follow) for item in zip(body, self.node.live_after(), self.node.effects, strict=False)
        ]

    @cached_property
    def last_uses(self) -> list[list[int]]:
        """The registers that can be freed after each step."""
        pairs = zip(self.node.effects, self.node.live_after(), strict=True)
        return [members(((reads | writes) & ~live) << self.routine.base) for (reads, writes, _), live in pairs]

    @cached_property
    def selector(self) -> Source | None:
        """Reads what decides the transfer: a branch's guard, or a table's index."""
        decoder = Decoder(self.last, "", self.routine, 0)
        if self.node.transfer == "bra":
            return decoder.source(self.last.guard, "pred") if self.last.guard else None
        return decoder.source(0, "u32") if self.node.transfer == "brx" else None

    def addresses_called(self, c: Cohort) -> np.ndarray:
        return Decoder(self.last, "", self.routine, 0).source(self.call[1], "u64")(c)

    @cached_property
    def call(self) -> tuple[list[int], Operand, list[int]]:
        """The addresses of the results, the function, and the addresses of the arguments."""
        operands = list(self.last.operands)
        results = operands.pop(0) if isinstance(operands[0], Vector) else None
        arguments = operands[1] if len(operands) > 1 else None
        return self._addresses(results), operands[0], self._addresses(arguments)

    def callee(self, function: Function) -> Block:
        if function.name not in self._callees:
            results, _, arguments = self.call
            bound = dict(zip(function.results + function.params, results + arguments, strict=True))
            self._callees[function.name] = Routine(self.routine.kernel, function, self, bound).blocks[0]
        return self._callees[function.name]

    def _addresses(self, operand: Operand | None) -> list[int]:
        variables = [_variable(item) for item in operand.items] if isinstance(operand, Vector) else []
        if not all(variables):
            raise Unsupported("arguments in registers")
        return [self.routine.address_of(variable) for variable in variables if variable]

    def _decode(self, instruction: Instruction, live_after: int, effects: tuple[int, int, int], follow: bool) -> Step:
        definition = lookup(instruction.opcode)
        decoder = Decoder(instruction, definition.mnemonic if definition else "", self.routine, live_after)
        try:
            if not definition:
                raise Unsupported
            step = definition.decode(decoder)
            if decoder.modifiers:
                raise Unsupported("." + decoder.modifiers[0])
        except Unsupported as error:
            step = _refusal(lacking(instruction, error))
        if accumulators := self.routine.accumulators:
            step = watched(step, instruction, *((side & accumulators) << self.routine.base for side in effects[:2]))
        if follow:
            step = followed(Decoder(instruction, decoder.mnemonic, self.routine, live_after), step, *effects[:2])
        if instruction.guard:
            guard = decoder.source(instruction.guard, "pred")
            guard = checked_guard(decoder, guard) if follow else guard
            return _guarded(step, guard, members(effects[1] << self.routine.base))
        return step


def lacking(instruction: Instruction, error: Unsupported) -> str:
    return f"the simulator lacks the instruction `{instruction.opcode}`" + (f" with {error}" if error.args else "")


def _variable(operand: Operand) -> Variable | None:
    return operand.target if isinstance(operand, Symbol) and isinstance(operand.target, Variable) else None


def _refusal(message: str) -> Step:
    def step(c: Cohort) -> None:
        raise c.fault(0, message)

    return step


def _guarded(step: Step, guard: Source, writes: list[int]) -> Step:
    def guarded(c: Cohort) -> None:
        mask = guard(c)
        count = np.count_nonzero(mask)
        if count == len(mask):
            step(c)
        elif count:
            chosen = c.subset(mask.nonzero()[0])
            step(chosen)
            c.absorb(chosen, writes)

    return guarded
