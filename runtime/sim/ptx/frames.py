"""Gives each of a function's local arrays its own bounds.

The compiler packs them all into one variable, the depot. It lays that out last, so it takes the address of each array
as the frame pointer plus a constant, and never works one array's address out from another's.
"""

from __future__ import annotations

import math

from opspec.runtime.sim.ptx.syntax import Function, Immediate, Instruction, Symbol, Variable, Vector, registers_in


def _depot(instruction: Instruction) -> Variable | None:
    source = instruction.operands[1] if instruction.opcode.startswith("mov.") else None
    target = source.target if isinstance(source, Symbol) else None
    return target if isinstance(target, Variable) and target.name.startswith("__local_depot") else None


def split_depot(function: Function) -> None:
    """Rewrite each `add d, frame, offset` to name a variable. A frame that is used in any other way stays whole."""
    first, *body = function.body
    if (depot := _depot(first)) is None:
        return
    opcodes = {first.operands[0]: "mov.u64"}  # by frame pointer, what takes an array's address in its place
    if body[0].opcode == "cvta.local.u64" and body[0].operands[1] in opcodes:
        opcodes[body.pop(0).operands[0]] = "cvta.local.u64"
    pointers = registers_in(Vector(tuple(opcodes)))
    offsets: dict[Instruction, int] = {}
    for instruction in body:
        if registers_in(Vector(instruction.operands)) & pointers:
            last = instruction.operands[-1]
            if instruction.opcode != "add.u64" or not isinstance(last, Immediate):
                return
            offsets[instruction] = int(last.value)
    starts = sorted(set(offsets.values()))
    arrays = {
        start: Variable(depot.name, "local", end - start, math.gcd(depot.align, start), depot.type)
        for start, end in zip(starts, [*starts[1:], depot.size], strict=False)
    }
    for instruction, offset in offsets.items():
        to, frame, _ = instruction.operands
        instruction.opcode, instruction.operands = opcodes[frame], (to, Symbol(arrays[offset]))
