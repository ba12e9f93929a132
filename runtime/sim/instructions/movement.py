"""Moves, loads, stores and address conversions, and the instructions that change nothing."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.decoder import Decoder, Source, Unsupported, interleave
from opspec.runtime.sim.engine.table import Step, instruction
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
from opspec.runtime.sim.sanitizer.access import gather, locate, share
from opspec.runtime.sim.sanitizer.region import PARAM, SEGMENT_BITS, WINDOWS
from opspec.runtime.sim.sanitizer.unwritten import note_read

_STRONG = ("volatile", "relaxed", "acquire", "release")


def take_ordering(op: Decoder) -> tuple[str, str]:
    """Return an access's memory order, or "" for a weak one, and its scope. Cache hints are dropped."""
    op.ignore("L1::", "L2::")
    op.take("weak", "mmio")
    order, scope = op.take(*_STRONG, "acq_rel"), op.take("cta", "cluster", "gpu", "sys")
    return order, "cta" if scope in ("cta", "cluster") else "gpu"


def _take_shape(op: Decoder) -> tuple[str, int]:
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
        for variable in op.routine.kernel.function.params:
            if variable is address.base.target and 0 <= address.offset <= variable.size - size:
                return variable, address.offset
    return None


@instruction("ld", "ldu", polls=(*_STRONG, "cv"))
def _load(op: Decoder) -> Step:
    space, (name, size), (order, scope) = op.take_space(), _take_shape(op), take_ordering(op)
    constant = op.take("nc")
    strong = bool(order) | (op.take("ca", "cg", "cs", "lu", "cv") == "cv")
    strong |= bool(registers_in(op.operands[0]) & op.routine.guesses)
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
        spans = locate(c, space, base(c), size, "read", offset)
        parts = []
        for span in spans:
            lenient = span.region.owner != "grid" and not order
            if lenient and (missing := span.unwritten_bytes()) is not None:
                note_read(span, site, keys, missing, hoisted=len(base(c).values) == 1)
            parts.append(span.read(site, strong=strong, used=used, may_be_unwritten=lenient))
            if constant:
                span.check_constant(used)
        values = gather(c, spans, parts)
        if strong:
            c.wave.clocks.observe(c, scope == "gpu" and spans[0].region.owner == "grid")
        if len(targets) == 1:
            targets[0](c, values)
        else:
            for write, column in zip(targets, values.view(dtype).reshape(-1, len(targets)).T.copy(), strict=True):
                write(c, column)

    return load


@instruction("st")
def _store(op: Decoder) -> Step:
    space, (name, size), (order, scope) = op.take_space(), _take_shape(op), take_ordering(op)
    op.take("wb", "cg", "cs", "wt")
    (base, offset), site = op.pointers(0), op.instruction
    sources = [bits_source(op, item, name) for item in op.items(1)]

    def store(c: Cohort) -> None:
        if len(sources) == 1:
            values = sources[0](c)
        else:
            values = interleave([source(c) for source in sources]).view(RAW[size]).ravel()
        if order == "release":
            c.wave.clocks.fence(c, scope)
        for span in locate(c, space, base(c), size, "write", offset):
            span.write(site, share(span, values), strong=bool(order))
        if order:
            c.wave.clocks.signal(c)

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
@instruction("prefetch", "prefetchu", "applypriority", "griddepcontrol", "pmevent", first="read")
def _hint(op: Decoder) -> Step:
    op.modifiers.clear()
    return lambda c: None


@instruction("trap", "brkpt")
def _trap(op: Decoder) -> Step:
    def step(c: Cohort) -> None:
        raise c.fault(0, "the kernel trapped")

    return step
