"""Serialise call programs as the rows of numbers that templates/host/c/steps.c reads."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opspec.codegen.architecture import shared_limit
from opspec.codegen.c.signature import CODES, passed_as
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.cuda.nvrtc import Binary
from opspec.codegen.lowering import steps as s
from opspec.codegen.lowering.entry import bound_plan
from opspec.codegen.lowering.plan import KernelPlan, Plan
from opspec.spec.expr import Node, Size, Symbol
from opspec.spec.formats import Format, f64

_OPERATORS = {
    **{"+": "ADD", "-": "SUB", "*": "MUL", "//": "DIV", "%": "MOD", "minimum": "LEAST", "maximum": "MOST"},
    **{"<": "LT", "<=": "LE", ">": "GT", ">=": "GE", "==": "EQ", "!=": "NE"},
}  # the others are their own names, in capitals

Row = tuple[Any, ...]


@dataclass(frozen=True)
class Image:
    cubin: bytes
    symbol: str
    shared_limit: int


class Tables:
    """What a library's ops have in common. Equal things are stored once."""

    def __init__(self, builds: Mapping[KernelPlan, Build]) -> None:
        self.builds = builds
        self._bound: dict[KernelPlan, KernelPlan] = {}  # each kernel as it was built, by the one that is launched
        self.nodes: dict[Row, int] = {}
        self.images: dict[Image, int] = {}
        self.scalars: dict[Row, int] = {}
        self.sections: dict[tuple[Row, ...], int] = {}  # each one's offset in the code
        self.most_slots = self.most_parameters = self.most_parameter_bytes = 1
        self._code_length = 0

    def node(self, op: str, *operands: int) -> int:
        return self.nodes.setdefault((op, *operands, 0, 0)[:4], len(self.nodes))

    def launchable(self, plan: Plan) -> Plan:
        launched = bound_plan(plan, [self.builds[kernel].binary.signature for kernel in plan.kernels])
        self._bound.update(zip(launched.kernels, plan.kernels, strict=True))
        return launched

    def binary(self, kernel: KernelPlan) -> Binary:
        return self.builds[self._bound[kernel]].binary

    def image(self, kernel: KernelPlan, arch: str) -> int:
        binary, is_dynamic = self.binary(kernel), not isinstance(kernel.shared, int) or kernel.shared > 0
        room = (shared_limit(arch) - binary.static_shared_bytes) * is_dynamic
        return self.images.setdefault(Image(binary.cubin, kernel.symbol, room), len(self.images))

    def section(self, rows: Sequence[Row]) -> int:
        if (key := (*rows, ("END",))) not in self.sections:
            self.sections[key] = self._code_length
            self._code_length += sum(map(len, key))
        return self.sections[key]


def argument(name: str) -> Symbol:
    """The slot in which a C function leaves what it was passed."""
    return Symbol(f"c.{name}.argument")


class Serialiser:
    """For one op, whose arguments fill the slots after SM_COUNT and ARCH. Reads and Passes must be Lets already."""

    def __init__(self, tables: Tables, arguments: Sequence[str]) -> None:
        self.tables = tables
        self._slots = {name: index for index, name in enumerate(("SM_COUNT", "ARCH", *arguments))}

    def slot(self, name: str) -> int:
        index = self._slots.setdefault(name, len(self._slots))
        self.tables.most_slots = max(self.tables.most_slots, len(self._slots))
        return index

    def expr(self, size: Size) -> int:
        if isinstance(size, Node):
            return self.tables.node(_OPERATORS.get(size.op, size.op.upper()), *map(self.expr, size.args))
        if isinstance(size, Symbol):
            return self.tables.node("SLOT", self.slot(size.name))
        assert isinstance(size, int)
        return self.tables.node("CONSTANT", int(size))

    def select(self, branches: Sequence[tuple[Size, int]]) -> Row:
        """Go on with the first section whose condition holds."""
        return "SELECT", len(branches), *(n for condition, at in branches for n in (self.expr(condition), at))

    def rows(self, steps: s.Steps, scalars: Sequence[s.ReadScalar] = (), plan: Plan | None = None) -> list[Row]:
        return [self._row(step, scalars, plan) for step in steps if not isinstance(step, s.ReadSeed)]

    def _row(self, step: s.Step, scalars: Sequence[s.ReadScalar], plan: Plan | None) -> Row:
        expr, tables = self.expr, self.tables
        match step:
            case s.Let():
                return "LET", self.slot(step.slot), expr(step.value)
            case s.Require():
                return "REQUIRE", expr(step.condition), f"OPSPEC_{step.status}"
            case s.RequireApart():
                return "APART", expr(step.when), *self._layout(step.first), *self._layout(step.second)
            case s.ReadScalar():
                return "SCALAR", self._scalar(step)
            case s.Repeat():
                body = tables.section(self.rows(step.steps, scalars, plan))
                return "REPEAT", self.slot(step.slot), expr(step.count), body
            case s.Reserve():
                return "RESERVE", self.slot(step.slot), expr(step.size)
            case s.Fill():
                pattern = expr(int.from_bytes(step.pattern, "little", signed=True))
                return "FILL", *map(expr, (step.when, step.address, step.count)), len(step.pattern), pattern
            case s.Ask() if plan is not None:
                kernel = plan.kernels[step.kernel]
                if step.fact == "shared_limit":
                    room = shared_limit(plan.arch) - tables.binary(kernel).static_shared_bytes
                    return "LET", self.slot(step.slot), expr(room)
                cluster, image = kernel.attributes.cluster, tables.image(kernel, plan.arch)
                return "RESIDENT", self.slot(step.slot), expr(step.when), image, *map(expr, (*cluster, *step.operands))
            case s.Launch() if plan is not None:
                return self._launch(step, {scalar.slot: scalar for scalar in scalars}, plan)
        raise AssertionError(f"C has no step {step}")

    def _layout(self, layout: s.Layout) -> Row:
        axes = itertools.zip_longest(layout.shape, layout.strides, fillvalue=layout.format.size)
        return self.expr(layout.address), layout.format.size, len(layout.shape), *map(self.expr, itertools.chain(*axes))

    def _scalar(self, step: s.ReadScalar) -> int:
        formats = CODES[passed_as(step.kind.dtype).name], CODES[(step.through or f64).name], CODES[step.format.name]
        limits = step.limits is not None, *map(float, step.limits or (0, 0))
        row = self.slot(argument(step.argument).name), *formats, step.kind.count or 1, step.largest, *limits
        return self.tables.scalars.setdefault(row, len(self.tables.scalars))

    def _launch(self, step: s.Launch, scalars: Mapping[str, s.ReadScalar], plan: Plan) -> Row:
        tables, (cluster, *switches) = self.tables, step.attributes
        room = sum(parameter.size + -parameter.size % s.MAP_BYTES for parameter in step.parameters)
        tables.most_parameters = max(tables.most_parameters, len(step.parameters))
        tables.most_parameter_bytes = max(tables.most_parameter_bytes, room)
        row = ["LAUNCH", self.expr(step.when), tables.image(plan.kernels[step.kernel], plan.arch)]
        row += [*map(self.expr, (*step.grid, *step.block, step.shared)), *cluster, *map(int, switches)]
        for parameter in step.parameters:
            row += ["PARAMETER", parameter.size]
            row += [n for offset, field in parameter.fields for n in self._field(offset, field, scalars)]
        return *row, "END"

    def _field(self, offset: int, field: s.Field, scalars: Mapping[str, s.ReadScalar]) -> Iterator[Any]:
        match field:
            case s.Integer() if field.format.kind == "float":
                yield from ("REAL", offset, CODES[field.format.name], self.expr(field.value))
            case s.Integer():
                yield from ("INTEGER", offset, field.format.size, self.expr(field.value))
            case s.Bytes() if field.slot in scalars:
                yield from ("SCALAR", offset, self._scalar(scalars[field.slot]))
            case s.Bytes():  # a seed, which C always gives
                yield from ("INTEGER", offset, 8, self.expr(argument(field.slot)))
            case s.Items():
                yield from ("ITEMS", offset, *map(self.expr, (argument(field.argument), field.first, field.count)))
            case s.Map():
                yield from (
                    "MAP",
                    offset,
                    self.expr(field.when),
                    field.swizzle,
                    *self._layout(field.layout),
                    *field.box,
                )


def format_row(format: Format) -> Row:
    mantissa_bits = -int(math.log2(format.eps)) if format.eps else 0
    return format.size, format.kind == "float", mantissa_bits, format.tiny, float(format.min), float(format.max)
