"""Moves, loads, stores and address conversions, and the instructions that change nothing."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder, Source, interleave
from opspec.runtime.sim.engine.layout import PARAM, SEGMENT_BITS, WINDOWS, Unsupported
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.instructions.ordering import STRONG, take_ordering
from opspec.runtime.sim.ptx.syntax import (
    DTYPES,
    RAW,
    Address,
    Operand,
    Register,
    Symbol,
    Variable,
    Vector,
    registers_in,
)
from opspec.runtime.sim.ptx.uses import guessed_registers, tested_registers
from opspec.runtime.sim.sanitizer.access import gather, locate, share
from opspec.runtime.sim.sanitizer.flags import Flags
from opspec.runtime.sim.sanitizer.history import WEAK
from opspec.runtime.sim.sanitizer.undefined import note_read


def take_shape(op: Decoder) -> tuple[str, int]:
    """Return the type of an element, and the bytes in the whole access."""
    count, name = int(op.take("v2", "v4", "v8")[1:] or 1), op.take_type()
    return name, count * DTYPES[name].itemsize


def bits_source(op: Decoder, operand: Operand | int, name: str) -> Source:
    """Return a reader of an operand's bits. A literal is still read as the type says."""
    size = DTYPES[name].itemsize
    if isinstance(op.items(operand)[0], Register):
        return op.source(operand, f"b{8 * size}")
    read = op.source(operand, name)
    return lambda c: read(c).view(RAW[size])


def vector_source(op: Decoder, position: int, name: str) -> Source:
    """Return a reader of what a store writes, as one value for each thread."""
    sources = [bits_source(op, item, name) for item in op.items(position)]
    whole = RAW[len(sources) * DTYPES[name].itemsize]
    return sources[0] if len(sources) == 1 else lambda c: interleave([read(c) for read in sources]).view(whole).ravel()


@instruction("mov")
def _move(op: Decoder) -> Step:
    name, (to, source) = op.take_type(), op.operands
    if isinstance(to, Vector):
        part = f"b{8 * DTYPES[name].itemsize // len(to.items)}"
        read, targets, dtype = bits_source(op, source, name), op.targets(to, part), DTYPES[part]

        def unpack(c: Cohort) -> None:
            parts = read(c).view(dtype)
            for position, write in enumerate(targets):
                write(c, parts[position :: len(targets)].copy())

        return unpack
    if isinstance(to, Register) and isinstance(source, Register) and not source.negated:
        key, other = op.key(to), op.key(source)
        return lambda c: c.__setitem__(key, c[other])
    write, read = op.target(to, name), op.source(source, name) if name == "pred" else bits_source(op, source, name)
    return lambda c: write(c, read(c))


def _kernel_parameter(op: Decoder, size: int) -> tuple[Variable, int] | None:
    """Return the parameter and offset that a load names outright, if it does."""
    address = op.operands[1]
    if isinstance(address, Address) and isinstance(address.base, Symbol):
        for variable in op.frame.kernel.function.params:
            if variable is address.base.target and 0 <= address.offset <= variable.size - size:
                return variable, address.offset
    return None


@instruction("ld", "ldu", polls=(*STRONG, "cv"))
def _load(op: Decoder) -> Step:
    space, (name, size), (order, scope) = op.take_space(), take_shape(op), take_ordering(op)
    constant = op.take("nc")
    volatile, loaded = op.take("ca", "cg", "cs", "lu", "cv") == "cv" or bool(order), registers_in(op.operands[0])
    is_flag = order == "acquire" or (volatile and loaded & op.frame.fact(tested_registers))
    stamped = scope if is_flag or loaded & op.frame.fact(guessed_registers) else WEAK
    targets, dtype, site = op.targets(0, name), RAW[DTYPES[name].itemsize], op.instruction
    if parameter := _kernel_parameter(op, size):
        variable, start = parameter

        def load_parameter(c: Cohort) -> None:
            for position, write in enumerate(targets):
                write(c, np.frombuffer(c.wave.launch.params[variable], dtype, 1, start + position * dtype.itemsize))

        return load_parameter
    base, offset = op.pointers(1)
    # The compiler widens loads past what the source reads.
    keys = [op.key(item) if isinstance(item, Register) and op.is_used(item) else None for item in op.items(0)]
    needed = [key is not None for key in keys]
    used = np.repeat(needed, dtype.itemsize) if any(needed) and not all(needed) else None

    def load(c: Cohort) -> None:
        spans = locate(c, site, space, base(c), size, "read", offset)
        parts = []
        for span in spans:
            if order and span.region.start >> SEGMENT_BITS == PARAM:  # on a GPU, an illegal address
                raise c.fault(0, "operand", f"a {order} load cannot read {span.region.name}: read a copy of it")
            lenient = span.region.owner != "grid" and not order
            if lenient and (missing := span.unwritten_bytes()) is not None:
                note_read(span, keys, missing, hoisted=len(base(c).values) == 1)
            parts.append(span.read(scope=stamped, used=used, may_be_unwritten=lenient))
            if constant:
                span.check_constant(used)
            if volatile and span.region.shadow and span.region.owner != "thread":
                c.wave.state(Flags).access(
                    span, scope, reads=True, writes=False, acquires=order == "acquire", polls=bool(is_flag)
                )
        values = gather(c, spans, parts)
        if len(targets) == 1:
            targets[0](c, values)
        else:
            for write, column in zip(targets, values.view(dtype).reshape(-1, len(targets)).T.copy(), strict=True):
                write(c, column)

    return load


@instruction("st")
def _store(op: Decoder) -> Step:
    space, (name, size), (order, scope) = op.take_space(), take_shape(op), take_ordering(op)
    op.take("wb", "cg", "cs", "wt")
    (base, offset), site = op.pointers(0), op.instruction
    read = vector_source(op, 1, name)

    def store(c: Cohort) -> None:
        values = read(c)
        if order == "release":
            c.wave.state(Flags).fence(c, scope, acquires=False, releases=True)
        for span in locate(c, site, space, base(c), size, "write", offset):
            span.write(share(span, values), scope=scope if order else WEAK)
            if order and span.region.owner != "thread":
                c.wave.state(Flags).access(span, scope, reads=False, writes=True)

    return store


@instruction("cvta")
def _convert_address(op: Decoder) -> Step:
    inward, window, name = op.take("to"), WINDOWS.get(op.take_space(), 0), op.need("u64")
    if not window:
        write, read = op.target(0, name), op.source(1, name)
        return lambda c: write(c, read(c))
    return op.compute(lambda address: address - window if inward else address + window, name, name)


@instruction("isspacep")
def _is_in_space(op: Decoder) -> Step:
    space = op.take_space()
    if space == "global":
        return op.compute(lambda address: address >> SEGMENT_BITS >= PARAM, "pred", "u64")
    if space not in WINDOWS:
        raise Unsupported
    return op.compute(lambda address: (address ^ WINDOWS[space]) >> SEGMENT_BITS == 0, "pred", "u64")


@instruction("createpolicy")
def _create_policy(op: Decoder) -> Step:
    op.modifiers.clear()
    write, policy = op.target(0, "b64"), np.zeros(1, np.uint64)
    return lambda c: write(c, policy)


@instruction("nanosleep", first="read", polls=True)
@instruction("prefetch", "prefetchu", "applypriority", "griddepcontrol.launch_dependents", "pmevent", first="read")
def _hint(op: Decoder) -> Step:
    op.modifiers.clear()
    return lambda c: None


@instruction("trap", "brkpt")
def _trap(op: Decoder) -> Step:
    def step(c: Cohort) -> None:
        raise c.fault(0, "trap", "the kernel trapped")

    return step
