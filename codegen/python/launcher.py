"""Emit a launcher: a function that takes one path through a call program, in straight-line Python.

A failed check only returns MISS. Explaining it, or finding another path, is the interpreter's job.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opspec.codegen.lowering import steps as s
from opspec.codegen.lowering.arithmetic import negation, row_major
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.program import CallProgram, Specialiser
from opspec.codegen.python.arguments import STRUCT_CODES, Arguments, Types, miss_if
from opspec.codegen.python.printer import Printer, Text, indented, without_unused
from opspec.codegen.python.snippets import CONFIG, MISS, Services, Snippets, padded
from opspec.spec.expr import Node, Size


def emit(
    program: CallProgram,
    plan: Plan,
    guards: Sequence[Size],
    specialise: Specialiser,
    snippets: Snippets,
    services: Services,
    types: Types,
) -> Callable[..., Any]:
    """The launcher takes every input by position, then `out` and `stream`. `guards` say when `plan` is the choice."""
    launches, writer = program.for_plan(plan), _Writer(program, snippets, services, types)
    choosing = [s.Require(guard, "BAD_SIZE", "another plan is chosen".format_map) for guard in guards]
    checks = (*program.shapes.steps, *program.scalars, *program.layouts.steps, *program.aliasing, *choosing)
    checking = writer.lines(specialise([*checks, *launches.checks]))
    allocations = specialise(launches.allocations)
    running = writer.entering(allocations) + writer.lines(allocations)
    commands = writer.commands(specialise([*launches.before, *launches.launches, *launches.after]))
    return writer.define(checking, running + commands + writer.ending())


def define(source: str, names: Mapping[str, Any]) -> Any:
    """Return the function that the source calls `generated`."""
    scope = {"MISS": MISS, **names}
    exec(compile(source, "<opspec launcher>", "exec"), scope)
    generated: Any = scope["generated"]
    generated.source = source
    return generated


class _Writer:
    def __init__(self, program: CallProgram, snippets: Snippets, services: Services, types: Types) -> None:
        self.signature, self.op, self.snippets, self.services = (
            program.signature,
            program.signature.op,
            snippets,
            services,
        )
        self.printer = Printer(name for name, dim in self.op.dims.items() if dim.min > 0)
        self.code, self.constant = self.printer.code, self.printer.constant
        self.arguments = Arguments(self.signature, self.printer, snippets, services, types)
        self._ahead: list[str] = []  # what can still fail, and so goes ahead of every command
        self._in_loop = False

    def define(self, checking: list[str], running: list[str]) -> Callable[..., Any]:
        needed: set[str] = set()
        running = without_unused(running, needed)
        checking = without_unused(checking, needed)
        answers = sorted(name for name in needed if name[0] == "s")
        self.printer.settling = without_unused(self.printer.settling, needed)
        checking = [*self.arguments.opening, *self.arguments.recalling(answers), *checking]
        # A wrong rank fails to unpack, an odd tensor to answer, and a wrong scalar to convert.
        body = ["try:", *indented(checking), "except (ValueError, RuntimeError, ZeroDivisionError):", "    return MISS"]
        source = [
            *self.arguments.settling(answers),
            f"def generated({self.arguments.parameters}):",
            *indented(body + running),
        ]
        return define("\n".join(source), {"settled": {}, **self.snippets.names, **self.printer.names})

    def entering(self, allocations: s.Steps) -> list[str]:
        """Find the stream. If the GPU or the stream that allocations belong to is another, start again inside it."""
        lines, again, current = [], f"generated({self.arguments.parameters}", self.snippets.current_stream
        if self.services.entering is not None:
            entering = self.constant(self.services.entering)
            lines += [f"if inside := {entering}():", "    with inside:", f"        return {again})"]
        lines.append(f"handle = {self.snippets.handle}")
        if current and any(isinstance(step, s.Allocate) or _reserves(step) for step in allocations):
            inside = [*miss_if(f"handle != {current}"), f"return {again.removesuffix('stream')}None)"]
            lines += [f"if stream is not None and handle != {current}:", "    with on_stream(device, handle):"]
            lines += indented(indented(inside))
        return lines

    def commands(self, steps: s.Steps) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, s.Let):
                self._ahead += self.lines([step])
            else:
                lines += self.lines([step])
        return self._ahead + lines

    def ending(self) -> list[str]:
        variables, written = self.arguments.variables, self.signature.written
        noting = self.snippets.after_write.format(f"({''.join(f'{variables[name]}, ' for name in written)})")
        returning = f"return {', '.join(variables[name] for name in self.op.outputs) or None}"
        return [noting, returning] if written and noting else [returning]

    def lines(self, steps: s.Steps) -> list[str]:
        lines: list[str] = []
        for step in steps:
            self._write(step, lines)
        return lines

    def _write(self, step: s.Step, lines: list[str]) -> None:
        printer, services, constant = self.printer, self.services, self.constant
        match step:
            case s.Read():
                self._assign(step.slot, self.arguments.read(step, lines), lines)
            case s.ReadScalar():
                lines += self.arguments.read_scalar(step)
            case s.ReadSeed():
                words = f"w{self.arguments.variables[step.slot]}"
                lines.append(f"{words} = {words} or {self.snippets.fresh_seed}")
            case s.Let():
                self._assign(step.slot, printer.text(step.value), lines)
            case s.Ask():
                pattern = f"({constant(services.ask)}({step.fact!r}, {step.kernel}, *{{}}) if {{}} else 0)"
                self._assign(
                    step.slot, printer.joined(pattern, [printer.tupled(step.operands), printer.text(step.when)]), lines
                )
            case s.Require():
                text = printer.text(_failure(step.condition))
                (printer.settling if text.is_settled else lines).extend(miss_if(text.code))
            case s.RequireApart():
                layouts = ", ".join(self._layout(layout) for layout in (step.first, step.second))
                lines += miss_if(f"{self.code(step.when)} and {constant(services.share_memory)}({layouts})")
            case s.Repeat():
                lines += self._repeat(step)
            case s.Allocate() | s.Reserve():
                self._allocate(step, lines)
            case s.Fill():
                operands = f"{self.code(step.address)}, {self.code(step.count)}, {constant(step.pattern)}"
                lines += self._if(step.when, [f"{constant(services.fill)}({operands}, handle)"])
            case s.Copy():
                parts = [printer.tupled(part) for part in (step.source.shape, step.source.strides, step.target.strides)]
                copier = printer.joined(
                    f"{constant(services.copier)}({{}}, {{}}, {{}}, {step.source.format.size})", parts
                )
                addresses = f"{self.code(step.source.address)}, {self.code(step.target.address)}"
                lines += self._if(step.when, [f"{self._named(copier)}({addresses}, handle)"])
            case s.Launch():
                lines += self._if(step.when, self._launch(step))

    def _named(self, text: Text) -> str:
        return self.printer.settle(text.code) if text.is_settled else text.code

    def _assign(self, slot: str, text: Text, lines: list[str]) -> None:
        known = self.printer.slots.get(slot)
        if self._in_loop and known is not None and known.code[0] == "m":
            lines.append(f"{known.code} = {self._named(text)}")
        elif text.is_settled or (text.code.isalnum() and text.code[0] != "m"):
            self.printer.slots[slot] = Text(self._named(text), text.is_settled)
        else:
            self.printer.slots[slot] = Text(self.printer.variable("v"), False)
            lines.append(f"{self.printer.slots[slot].code} = {text.code}")

    def _repeat(self, loop: s.Repeat) -> list[str]:
        """A slot that the loop changes becomes a variable of its own, m0, m1, …. One that only it sets ends there."""
        lines, slots = [], self.printer.slots
        for slot in dict.fromkeys(step.slot for step in loop.steps if isinstance(step, s.Let) and step.slot in slots):
            slots[slot], before = Text(self.printer.variable("m"), False), slots[slot]
            lines.append(f"{slots[slot].code} = {before.code}")
        lines.append(f"for index in range({self.code(loop.count)}):")
        outside, self._in_loop = dict(slots), True
        slots[loop.slot] = Text("index", False)
        lines += indented(self.lines(loop.steps) or ["pass"])
        self.printer.slots, self._in_loop = outside, False
        return lines

    def _if(self, when: Size, lines: list[str]) -> list[str]:
        return lines if isinstance(when, int) else [f"if {self.code(when)}:", *indented(lines)]

    def _layout(self, layout: s.Layout) -> str:
        shape, strides = (self._named(self.printer.tupled(sizes)) for sizes in (layout.shape, layout.strides))
        return f"({self.code(layout.address)}, {shape}, {strides}, {self.constant(layout.format)})"

    def _allocate(self, step: s.Allocate | s.Reserve, lines: list[str]) -> None:
        snippets = self.snippets
        if isinstance(step, s.Allocate):
            array = self.arguments.variables[step.output]
            layout = (step.shape, step.strides or row_major(step.shape, 1))
            shape, strides = (self._named(self.printer.tupled(sizes)) for sizes in layout)
            allocate = snippets.allocate if step.strides is None else snippets.allocate_strided
            dtype = self.constant(snippets.native_dtype(step.format))
            lines.append(f"{array} = {allocate.format(shape=shape, strides=strides, dtype=dtype)}")
            address = snippets.fresh_address.format(array)
        elif _reserves(step):
            size = self.code(step.size)
            lines.append(f"workspace = {snippets.reserve.format(size=size)} if {size} else None")
            address = f"{snippets.fresh_address.format('workspace')} if {size} else 0"
        else:
            address = "0"
        self._assign(step.slot, Text(address, address == "0"), lines)

    def _launch(self, step: s.Launch) -> list[str]:
        kernel, layout, values = self.services.kernel(step), CONFIG, []
        for parameter in step.parameters:
            end = 0
            for offset, field in parameter.fields:
                code, value = self._field(field)
                layout, end = f"{layout}{offset - end}x{code}", offset + struct.calcsize(f"={code}")
                values.append(value)
            layout += f"{padded(parameter.size) - end}x"
        config = [*map(self.code, (*step.grid, *step.block, step.shared)), "handle", *map(str, kernel.attributes)]
        local = self.constant(kernel)
        return [
            f"buffer, config, function, pointers = {local}.parts",
            f"{self.constant(struct.Struct(layout).pack_into)}(buffer, 0, {', '.join(config + values)})",
            f"if status := {self.constant(self.services.launch)}(config, function, pointers, None):",
            f"    {local}.recover(status)",
        ]

    def _field(self, field: s.Field) -> tuple[str, str]:
        """A struct code, and the values for it."""
        if isinstance(field, s.Integer):
            return STRUCT_CODES[field.format.name], self.code(field.value)
        if isinstance(field, s.Bytes):
            return self.arguments.packed[field.slot]
        if isinstance(field, s.Items):
            first, count, stride, base = map(self.code, (field.first, field.count, field.stride, field.base))
            items = f"addresses[{first}:{first} + {count}]" if stride == "0" else f"({base},)"
            return f"{s.LIST_BYTES}s", f"{self.constant(self.services.pack_items)}({first}, {stride}, {items})"
        layout, variable = field.layout, self.printer.variable("t")
        fixed = [Text(self.constant(value), True) for value in (field.box, field.swizzle)]
        rest = self.printer.tupled(
            [layout.format.size, *map(self.printer.tupled, (layout.shape, layout.strides)), *fixed]
        )
        encode = f"{self.constant(self.services.encode_map)}({self.code(layout.address)}, *{self._named(rest)})"
        self._ahead.append(f'{variable} = {encode} if {self.code(field.when)} else b""')
        return f"{s.MAP_BYTES}s", variable


def _failure(condition: Size) -> Size:
    """The opposite. A comparison with 0, as most checks of an address are, then needs no comparing."""
    if isinstance(condition, Node) and condition.op in ("==", "!=") and str(condition.args[1]) == "0":
        return condition.args[0] if condition.op == "==" else negation(condition.args[0])
    return negation(condition)


def _reserves(step: s.Step) -> bool:
    return isinstance(step, s.Reserve) and not (isinstance(step.size, int) and step.size == 0)
