"""What a function does with the values that it loads."""

from __future__ import annotations

import re
from collections.abc import Callable

from opspec.runtime.sim.ptx.syntax import Address, Function, Instruction, Vector, registers_in

_FLOAT_ARITHMETIC = re.compile(r"(add|sub|mul|fma|mad|div|min|max)\..*f(16|32|64)")
_TESTS = ("setp.", "set.", "testp.", "brx.", "match.")
_HANDS_ON = ("st.shared", "st.local", "st.param", "st.u", "st.b", "st.s")  # the last three are generic


def _with_sources(function: Function, found: int, passes: Callable[[Instruction], bool]) -> int:
    """Add the registers that flow into these through instructions that pass the test."""
    flows = [
        (registers_in(item.operands[0]), registers_in(Vector(item.operands[1:])))
        for item in function.body
        if found and item.operands and not any(isinstance(x, Address) for x in item.operands) and passes(item)
    ]
    before = 0
    while found != before:
        before = found
        for to, sources in reversed(flows):
            if to & found:
                found |= sources
    return found


def guessed_registers(function: Function) -> int:
    """Return the set of registers that a compare-and-swap expects to find.

    A loop of them may start from a plain load, which is no race: a stale value costs only one more try.
    """
    found = 0
    for item in function.body:
        if item.opcode.startswith("atom") and ".cas" in item.opcode:
            found |= registers_in(item.operands[2])
    return _with_sources(function, found, lambda item: item.opcode.startswith(("mov.", "cvt.")))


def tested_registers(function: Function) -> int:
    """Return the set of registers whose values are compared, or handed on to where they may be.

    A volatile load into one of them is a poll, and copes with an old value. Any other takes its value for settled.
    """
    found = guessed_registers(function)
    for item in function.body:
        if item.opcode.startswith(_TESTS + _HANDS_ON):
            found |= registers_in(Vector(tuple(x for x in item.operands if not isinstance(x, Address))))
    return _with_sources(function, found, lambda item: not _FLOAT_ARITHMETIC.match(item.opcode))
