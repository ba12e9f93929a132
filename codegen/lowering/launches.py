"""The rules for running one plan: CUDA's limits, the workspace, copies, fills, and the bytes of each parameter."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from opspec.codegen.lowering.aliasing import reach
from opspec.codegen.lowering.arithmetic import all_of, any_of, negation, product, round_up, row_major, total
from opspec.codegen.lowering.layouts import ALIGNMENT, ITEM, Layouts, copied, is_empty
from opspec.codegen.lowering.limits import check_launch
from opspec.codegen.lowering.plan import LIST_CAPACITY, KernelPlan, MapLayout, Parameter, Plan
from opspec.codegen.lowering.scalars import converted_scalar, lower_scalars
from opspec.codegen.lowering.steps import (
    LIST_BYTES,
    MAP_BYTES,
    SEED_BYTES,
    Allocate,
    Bytes,
    Copy,
    Field,
    Fill,
    Integer,
    Items,
    Launch,
    Layout,
    Let,
    Map,
    Packed,
    Pass,
    ReadScalar,
    ReadSeed,
    Repeat,
    Require,
    Reserve,
    Role,
    Slots,
    Step,
)
from opspec.spec.arguments import Seed
from opspec.spec.expr import Node, Size, Symbol, ceil_div, evaluate, maximum, minimum, show, substitute, where
from opspec.spec.formats import Format, i64, u8

WORKSPACE = Layout(Symbol("call.workspace"), (Symbol("call.workspace_bytes"),), (1,), u8)
LAUNCHED = Symbol("call.launched")  # whether any kernel's grid has a block
_PART = Symbol("list.part")  # a long list takes several launches of each kernel


class Launches:
    """The steps, in sections that are taken in this order. Only `checks` can refuse a call."""

    def __init__(self, layouts: Layouts, plan: Plan) -> None:
        self.layouts, self.plan = layouts, plan
        self.signature, self.op, self.shapes = layouts.signature, layouts.op, layouts.shapes.shapes
        self._values: dict[str, Symbol] = {}  # the operands that `checks` computes, by their text
        self._offsets: dict[str, Size] = {}
        self._launches: list[Step] = []
        self.conversions: dict[str, ReadScalar] = {}  # of scalars to the formats of a user's parameters
        self.checks: list[Step] = [Let(LAUNCHED.name, False)]
        for index, kernel in enumerate(plan.kernels):
            self._lower_kernel(index, kernel)
        self._lay_out_workspace()

    @cached_property
    def allocations(self) -> list[Step]:
        strides = self.layouts.shapes.strides
        steps: list[Step] = [
            Allocate(f"{name}.pointer", name, self.signature.format(name), self.shapes[name], strides.get(name))
            for name in self.op.outputs
            if name not in self.signature.ranks
        ]
        steps.append(Reserve(show(WORKSPACE.address), WORKSPACE.shape[0]))
        return steps + [ReadSeed(name) for name, kind in self.op.inputs.items() if isinstance(kind, Seed)]

    @cached_property
    def before(self) -> list[Step]:
        """Dense copies, and fills. If nothing is launched, outputs without a fill are zeroed."""
        steps = [step for name in self.signature.ranks if name in self.op.tensors for step in self._copy_in(name)]
        for name, tensor in self.op.outputs.items():
            when = all_of([negation(is_empty(name)), tensor.fill is not None or negation(LAUNCHED)])
            count, pattern = product(self.shapes[name]), _pattern(self.signature.format(name), tensor.fill or 0)
            steps.append(Fill(when, self._layout(name).address, count, pattern))
        for scratch in self.plan.scratch:
            if scratch.fill is not None:
                layout = self._layout(scratch.name)
                steps.append(
                    Fill(layout.shape[0] > 0, layout.address, layout.shape[0], _pattern(scratch.format, scratch.fill))
                )
        return steps

    @cached_property
    def launches(self) -> list[Step]:
        passes = [step for name in (*self.shapes, *(s.name for s in self.plan.scratch)) for step in self._pass(name)]
        return [*passes, *self._launches]

    @cached_property
    def after(self) -> list[Step]:
        """What was written to a dense copy goes back to the caller's array."""
        why = {name: self.layouts.why_copied(name) for name in self.op.outputs}
        return [
            Copy(self._moves(name), self._copy_of(name), self.layouts.given(name), why.get(name))
            for name in self.signature.written
        ]

    def _lower_kernel(self, index: int, kernel: KernelPlan) -> None:
        grid, parts, first, count = self._share_list(kernel)
        sizes = tuple(Symbol(f"kernel{index}.{axis}") for axis in "xyz")
        runs, ever = Symbol(f"kernel{index}.runs"), Symbol(f"kernel{index}.ever")  # for this part of a list; for any
        measuring = [*map(Let, map(show, sizes), grid), Let(runs.name, all_of(size > 0 for size in sizes))]
        self.checks += [Let(ever.name, False), *_for_parts(parts, [*measuring, Let(ever.name, any_of([ever, runs]))])]
        self.checks.append(Let(LAUNCHED.name, any_of([LAUNCHED, ever])))
        *block, shared = (self._value(size, ever) for size in (*kernel.block, kernel.shared))
        parameters = tuple(self._parameter(parameter, ever, first, count) for parameter in kernel.parameters)
        launch = Launch(runs, index, sizes, tuple(block), shared, kernel.attributes, parameters)
        again = [] if parts is None else measuring
        self.checks += _for_parts(parts, [*again, *check_launch(self.plan, launch)])
        self._launches += _for_parts(parts, [*again, launch])

    def _share_list(self, kernel: KernelPlan) -> tuple[Sequence[Size], Size | None, Size, Size]:
        """The grid, the number of launches, and each one's first item and count. A list's copy is a stack."""
        if (name := self.signature.listed) is None:
            return kernel.grid, None, 0, 0
        length = self.shapes[name][0]
        each = where(copied(name), maximum(length, 1), LIST_CAPACITY)
        first = _PART * each
        count = minimum(each, length - first)
        grid = [substitute(size, {show(self.op.tensors[name].sizes[0]): count}) for size in kernel.grid]
        return grid, maximum(ceil_div(length, each), 1), first, count

    def _value(self, size: Size, when: Size = True) -> Size:
        """Compute an operand among the checks, so that a command cannot fail. It is 0 unless `when` holds."""
        if not isinstance(size, Node):
            return size
        if (key := f"{show(size)} if {show(when)}") not in self._values:
            self._values[key] = slot = Symbol(f"call.value{len(self._values)}")
            self.checks += [
                Let(slot.name, where(when, size, 0)),
                Require(
                    (slot > -(2**63) + 1) & (slot <= 2**63 - 1),
                    "BAD_SIZE",
                    lambda slots: f"{show(size)} is {slots[slot.name]} for these sizes, which does not fit 64 bits.",
                ),
            ]
        return self._values[key]

    def _parameter(self, parameter: Parameter, when: Size, first: Size, count: Size) -> Packed:
        name = parameter.name
        if parameter.kind == "packed":
            return Packed(parameter.count, tuple((at, self._field(field, when)) for at, field in parameter.fields))
        field: Field | None = Bytes(name)
        if parameter.kind == "pointer":
            size, field = 8, Integer(self._passed(name))
        elif parameter.kind == "size":
            size, field = 8, Integer(self._value(parameter.size, when))
        elif parameter.kind == "list":
            size, field = LIST_BYTES, Items(name, first, count, self._pitch(name), self._passed(name))
        elif parameter.map is not None:
            size, field = MAP_BYTES, self._map(parameter.map, when)
        elif parameter.format is not None:
            size = parameter.count * parameter.format.size
            field = field if self.signature.choices.get(name, True) else None
        else:
            size = SEED_BYTES
        return Packed(size, () if field is None else ((0, field),))

    def _field(self, field: Parameter, when: Size) -> Field:
        """Part of a parameter of the user's own function. A value that its type cannot hold refuses the call."""
        if field.map is not None:
            return self._map(field.map, when)
        if (format := field.format) is None:
            return Integer(self._passed(field.name))
        if field.kind == "scalar":
            step = converted_scalar(self.signature, field.name, format)
            if any(read.slot == field.name and read.format is format for read in lower_scalars(self.signature)):
                return Bytes(field.name)
            if self.conversions.setdefault(step.slot, step) is step:
                self.checks.append(step)
            return Bytes(step.slot)
        value = self._value(field.size != 0 if format.kind == "bool" else field.size, when)
        if format.kind in ("int", "uint") and format is not i64:
            fits = all_of([value >= int(format.min), value <= min(int(format.max), 2**63 - 1)])

            def message(slots: Slots) -> str:
                return f"{field.name} is {evaluate(value, slots)}, but {field.c_type} is {format}, and cannot hold it."

            self.checks.append(Require(any_of([negation(when), fits]), "BAD_SIZE", message))
        return Integer(value, format)

    def _passed(self, name: str) -> Size:
        """An absent input, and scratch that never has elements, are null pointers."""
        exists = name in self.shapes or any(s.name == name and show(s.count) != "0" for s in self.plan.scratch)
        return Symbol(f"{name}.passed") if exists else 0

    def _pitch(self, name: str) -> Size:
        """The bytes from one item of a stack to the next. 0 marks a list, so empty items get some."""
        in_copy = self.layouts.fresh(name).strides[0]
        if self.signature.is_list:
            return where(copied(name), maximum(in_copy, ALIGNMENT), 0)
        pitch = where(copied(name), in_copy, row_major(self.shapes[name], self.signature.format(name).size)[0])
        return where(pitch > 0, pitch, ALIGNMENT)

    def _map(self, map: MapLayout, when: Size) -> Map:
        """An absent or empty array has nothing to copy. An axis of one element needs no stride that TMA could take."""
        shape, address = tuple(self._value(size, when) for size in map.shape), self._passed(map.array)
        strides = tuple(
            where(n > 1, self._value(stride, when), 0) for n, stride in zip(shape, map.strides, strict=False)
        )
        is_used = all_of([when, *(size != 0 for size in shape), address != 0])
        return Map(is_used, Layout(address, shape, strides, map.format), map.box, map.swizzle)

    def _lay_out_workspace(self) -> None:
        sizes = {}
        for scratch in self.plan.scratch:
            self.checks.append(Let(f"{scratch.name}.count", maximum(self._value(scratch.count), 0)))
            sizes[scratch.name] = product([Symbol(f"{scratch.name}.count"), scratch.format.size])
        for name in self.signature.ranks:
            sizes[name] = where(self._moves(name), reach(self.layouts.fresh(name))[1], 0)
        end: Size = 0
        for name, size in sizes.items():
            self._offsets[name], end = end, Symbol(f"{name}.end")
            self.checks.append(Let(show(end), total([self._offsets[name], round_up(size, ALIGNMENT)])))
        self.checks.append(Let(show(WORKSPACE.shape[0]), end))
        for name in self.layouts.shapes.strides:
            text = f"no kernel is launched for these sizes, and {name} cannot be zeroed, since it declares strides."
            self.checks.append(Require(any_of([LAUNCHED, is_empty(name)]), "BAD_SIZE", text.format_map))

    def _moves(self, name: str) -> Size:
        return all_of([copied(name), negation(is_empty(name))])

    def _copy_of(self, name: str) -> Layout:
        return self.layouts.fresh(name, total([WORKSPACE.address, self._offsets[name]]))

    def _copy_in(self, name: str) -> Sequence[Step]:
        target = self._copy_of(name)
        if name == self.signature.listed:
            address = target.address + ITEM * target.strides[0]
            target = Layout(address, target.shape[1:], target.strides[1:], target.format)
        copy = Copy(self._moves(name), self.layouts.given(name), target, self.layouts.why_copied(name))
        return self.layouts.for_each(name, [copy], self._moves(name))

    def _layout(self, name: str) -> Layout:
        """The memory that kernels work on."""
        for scratch in self.plan.scratch:
            if scratch.name == name:
                address = total([WORKSPACE.address, self._offsets[name]])
                return Layout(address, (Symbol(f"{name}.count"),), (scratch.format.size,), scratch.format)
        if name not in self.signature.ranks:
            return self.layouts.fresh(name, Symbol(f"{name}.pointer"))
        copy, given = self._copy_of(name), self.layouts.given(name)
        if name == self.signature.listed:
            return copy
        strides = tuple(where(copied(name), a, b) for a, b in zip(copy.strides, given.strides, strict=True))
        return Layout(where(copied(name), copy.address, given.address), copy.shape, strides, copy.format)

    def _pass(self, name: str) -> Iterator[Step]:
        fills = {n: t.fill for n, t in self.op.outputs.items()} | {s.name: s.fill for s in self.plan.scratch}
        role: Role = "inout" if name in self.signature.written else "input"
        if name in fills:
            role = "inout" if fills[name] is not None else "output" if name in self.op.outputs else "scratch"
        is_list = name == self.signature.listed
        if is_list:
            item = Pass(f"{name}.passed_item", True, name, self.layouts.given(name), role, ITEM)
            yield from self.layouts.for_each(name, [item], negation(copied(name)))
        if isinstance(slot := self._passed(name), Symbol):
            yield Pass(slot.name, copied(name) if is_list else True, name, self._layout(name), role)


def _for_parts(parts: Size | None, steps: Sequence[Step]) -> Sequence[Step]:
    return steps if parts is None else [Repeat(_PART.name, parts, tuple(steps))]


def _pattern(format: Format, value: float) -> bytes:
    return format.round(value).tobytes()
