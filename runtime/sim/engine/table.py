"""The table of instructions. Each module in `instructions/` adds its group with `@instruction`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from opspec.runtime.sim.engine.cohort import Cohort, Gate, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.ptx.flow import First, Traits
from opspec.runtime.sim.ptx.syntax import Instruction

Decode = Callable[[Decoder], Step]


@dataclass(frozen=True)
class Definition:
    mnemonic: str
    decode: Decode
    first: First
    gate: Callable[[Decoder], Gate] | None
    polls: bool | tuple[str, ...]


_TABLE: dict[str, Definition] = {}
# The functions that the driver provides. Each takes the threads, the call, and the addresses of results and arguments.
SYSTEM_CALLS: dict[str, Callable[[Cohort, Instruction, list[int], list[int]], None]] = {}


def instruction(
    *mnemonics: str,
    first: First = "written",
    gate: Callable[[Decoder], Gate] | None = None,
    polls: bool | tuple[str, ...] = False,
) -> Callable[[Decode], Decode]:
    """Register a function that turns one instruction into a step, which runs it for a cohort of threads.

    mnemonics: dotted prefixes of the opcode, such as "cp.async". The longest that matches wins.
    first: what happens to the registers of the first operand, unless it is an address. The others are only read.
    gate: makes a test of which threads may run the step now: True, False or a mask. The rest are parked, and are
        tested again when more threads arrive or nothing else can run.
    polls: whether a loop around this may be waiting for another thread; or the modifiers that make it so.
    """

    def register(decode: Decode) -> Decode:
        for mnemonic in mnemonics:
            _TABLE[mnemonic] = Definition(mnemonic, decode, first, gate, polls)
        lookup.cache_clear()
        traits.cache_clear()
        return decode

    return register


@cache
def lookup(opcode: str) -> Definition | None:
    while opcode and opcode not in _TABLE:
        opcode = opcode.rpartition(".")[0]
    return _TABLE.get(opcode)


@cache
def traits(opcode: str) -> Traits:
    if not (definition := lookup(opcode)):
        return Traits()
    polls = definition.polls
    polls = polls if isinstance(polls, bool) else any(word in polls for word in opcode.split("."))
    return Traits(definition.first, definition.gate is not None, polls)
