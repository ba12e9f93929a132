"""Runnable code. Each call site gets its own copy of the callee, made on first use, so there is no call stack."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Gate, Step
from opspec.runtime.sim.engine.decoder import Decoder, Source
from opspec.runtime.sim.engine.layout import Frame, KernelLayout, Unsupported
from opspec.runtime.sim.engine.table import lookup
from opspec.runtime.sim.engine.watchers import Watcher
from opspec.runtime.sim.ptx.flow import Node
from opspec.runtime.sim.ptx.syntax import Function, Instruction, Operand, Symbol, Variable, Vector, members

MAX_CALL_DEPTH = 200


class Routine(Frame):
    """A frame with its code. `flow` gives any function's basic blocks."""

    def __init__(
        self,
        kernel: KernelLayout,
        function: Function,
        flow: Callable[[Function], list[Node]],
        caller: Block | None = None,
        bound: dict[Variable, int] | None = None,
    ) -> None:
        super().__init__(kernel, function, bound or {})
        self.flow, self.caller = flow, caller
        self.blocks = [Block(self, node) for node in flow(function)]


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
        self._steps: dict[tuple[Watcher, ...], list[Step]] = {}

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
            return definition.gate(Decoder(self.first, definition.mnemonic, self.routine))
        except Unsupported:
            return None  # its step says so

    def steps(self, watchers: tuple[Watcher, ...]) -> list[Step]:
        if watchers not in self._steps:
            body = self.node.instructions[: -1 if self.node.transfer else None]
            items = zip(body, self.node.live_after(), self.node.effects, strict=False)
            self._steps[watchers] = [self._decode(*item, watchers) for item in items]
        return self._steps[watchers]

    @cached_property
    def last_uses(self) -> list[list[int]]:
        """The registers that can be freed after each step."""
        pairs = zip(self.node.effects, self.node.live_after(), strict=True)
        return [members(((reads | writes) & ~live) << self.routine.base) for (reads, writes, _), live in pairs]

    @cached_property
    def transfer(self) -> Decoder:
        return Decoder(self.last, "", self.routine)

    @cached_property
    def selector(self) -> Source | None:
        """Reads what decides the transfer: a branch's guard, or a table's index."""
        decoder = self.transfer
        if self.node.transfer == "bra":
            return decoder.source(self.last.guard, "pred") if self.last.guard else None
        return decoder.source(0, "u32") if self.node.transfer == "brx" else None

    def addresses_called(self, c: Cohort) -> np.ndarray:
        return self.transfer.source(self.call[1], "u64")(c)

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
            self._callees[function.name] = Routine(
                self.routine.kernel, function, self.routine.flow, self, bound
            ).blocks[0]
        return self._callees[function.name]

    def _addresses(self, operand: Operand | None) -> list[int]:
        variables = [_variable(item) for item in operand.items] if isinstance(operand, Vector) else []
        if not all(variables):
            raise Unsupported("arguments in registers")
        return [self.routine.address_of(variable) for variable in variables if variable]

    def _decode(
        self, instruction: Instruction, live_after: int, effects: tuple[int, int, int], watchers: tuple[Watcher, ...]
    ) -> Step:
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
        decoder.reads, decoder.writes = effects[0] << self.routine.base, effects[1] << self.routine.base
        for watcher in watchers:
            decoder.modifiers = instruction.opcode[len(decoder.mnemonic) :].split(".")[1:]
            with suppress(Unsupported):  # the step says so
                step = watcher.wrap(decoder, step)
        if instruction.guard:
            return _guarded(step, decoder, decoder.source(instruction.guard, "pred"), watchers)
        return step


def lacking(instruction: Instruction, error: Unsupported) -> str:
    return f"the simulator lacks the instruction `{instruction.opcode}`" + (f" with {error}" if error.args else "")


def _variable(operand: Operand) -> Variable | None:
    return operand.target if isinstance(operand, Symbol) and isinstance(operand.target, Variable) else None


def _refusal(message: str) -> Step:
    def step(c: Cohort) -> None:
        raise c.fault(0, "unsupported", message)

    return step


def _guarded(step: Step, op: Decoder, guard: Source, watchers: tuple[Watcher, ...]) -> Step:
    writes = members(op.writes)

    def guarded(c: Cohort) -> None:
        for watcher in watchers:
            watcher.decide(op, c)
        mask = guard(c)
        count = np.count_nonzero(mask)
        if count == len(mask):
            step(c)
        elif count:
            chosen = c.subset(mask.nonzero()[0])
            step(chosen)
            c.absorb(chosen, writes)

    return guarded
