"""Join an op's C function to its call programs.

A C caller passes dtypes, flags and Dims as numbers, supplies every output and the workspace, and gets no dense copies.
So the function selects a signature, and each Read of that signature's program becomes an expression of its arguments.
"""

import itertools
from collections.abc import Iterator, Sequence

from opspec.codegen.architecture import served
from opspec.codegen.bundle.contents import Specialisation
from opspec.codegen.c import signature as c
from opspec.codegen.c.tables import Row, Serialiser, Tables, argument
from opspec.codegen.lowering.aliasing import lower_lent_workspace
from opspec.codegen.lowering.arithmetic import all_of, any_of, row_major
from opspec.codegen.lowering.choices import Choices, is_set
from opspec.codegen.lowering.launches import WORKSPACE
from opspec.codegen.lowering.layouts import copied
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.program import CallProgram, Specialiser
from opspec.codegen.lowering.signature import Signature
from opspec.codegen.lowering.specialisation import candidates
from opspec.codegen.lowering.steps import Let, Read, Repeat, Require, Step, Steps
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Node, Size, Symbol, substitute
from opspec.spec.symbols import ARCH, Maybe


def _slot_name(passed: c.Argument) -> str:
    suffix = f".{passed.role}" if passed.role in ("strides", "axis") else ""
    return argument(passed.subject + suffix).name


def _number(index: int, passed: c.Argument) -> str:
    """The C expression for an argument's slot."""
    if passed.role in ("flag", "axis"):
        return f"!!a{index}"
    if passed.role == "scalar" or passed.c_type.endswith("*"):
        return f"(intptr_t){'' if passed.c_type.endswith('*') else '&'}a{index}"
    return f"(int64_t)a{index}"


class Function:
    """`numbers` are the C expressions that fill the first slots, and `start` is where its code begins."""

    def __init__(self, op: Declaration, contents: Sequence[Specialisation], tables: Tables) -> None:
        self.op, self.tables, self.arguments = op, tables, c.arguments(op)
        self.numbers = list(itertools.starmap(_number, enumerate(self.arguments)))
        self.serialiser = Serialiser(tables, [*map(_slot_name, self.arguments)])
        groups: dict[tuple[tuple[str, int | str], ...], list[Specialisation]] = {}
        for entry in contents:
            groups.setdefault(tuple((n, v) for n, v in entry.choices.items() if n not in op.dims), []).append(entry)
        branches = [
            (condition, _Body(self, program).section(entries))
            for chosen, entries in groups.items()
            for condition, program in self._programs(dict(chosen))
        ]
        self.start = tables.section([self.serialiser.select(branches)])

    def _programs(self, choices: Choices) -> Iterator[tuple[Size, CallProgram]]:
        """One for each way to leave axes out, with the condition that a call is for it."""
        op = self.op
        conditions: list[Size] = [(argument(name) != 0) == bool(choices[name]) for name in op.switches]
        passed = (one.subject for one in self.arguments if one.role == "dtype")
        conditions += [argument(name) == c.CODES[str(choices[name])] for name in passed if is_set(op, name, choices)]
        ranks = {name: len(tensor.shape) for name, tensor in op.tensors.items() if choices.get(name, True)}
        flexible = [name for name in ranks if any(isinstance(axis, Maybe) for axis in op.tensors[name].shape)]
        for has_axes in itertools.product((1, 0), repeat=len(flexible)):
            kept = dict(zip(flexible, has_axes, strict=True))
            inputs = tuple((name, rank - 1 + kept.get(name, 1)) for name, rank in ranks.items())
            shapes = CallProgram(Signature(op, tuple(choices.items()), inputs)).shapes.shapes
            ranked = (*inputs, *((name, len(shapes[name])) for name in op.outputs))
            program = CallProgram(Signature(op, tuple(choices.items()), ranked, op.list_input is not None))
            yield all_of([*conditions, *(argument(f"{name}.axis") == has for name, has in kept.items())]), program


class _Body:
    """The code for one signature."""

    def __init__(self, function: Function, program: CallProgram) -> None:
        self.op, self.program, self.signature = function.op, program, program.signature
        self.serialiser, self.section_of = function.serialiser, function.tables.section
        self.strided = {one.subject for one in function.arguments if one.role == "strides"}

    def section(self, entries: Sequence[Specialisation]) -> int:
        program = self.program
        specialise = Specialiser({}, {copied(name).name: 0 for name in self.signature.ranks})
        rows = self._rows(specialise, [*program.shapes.steps, *program.scalars, *program.layouts.steps])
        rows.append(("UNLESS_MEASURING", self.section_of(self._rows(specialise.fork(), program.aliasing))))
        branches = []
        for entry in entries:
            is_built = [any_of(capability == ARCH for capability in served(entry.arch))]
            is_built += [Symbol(name) == int(value) for name, value in entry.choices.items() if name in self.op.dims]
            for plan, condition in candidates(entry.plans, {}):
                chosen = substitute(all_of([*is_built, condition]), specialise.known)
                branches.append((chosen, self._plan(specialise.fork(), plan)))
                if isinstance(condition, int) and condition:
                    break
        return self.section_of([*rows, ("FIND_DEVICE",), self.serialiser.select(branches)])

    def _plan(self, specialise: Specialiser, plan: Plan) -> int:
        plan = self.serialiser.tables.launchable(plan)
        steps = self.program.for_plan(plan)
        lent = lower_lent_workspace(self.program.layouts, WORKSPACE)
        rows = self._rows(specialise, [*steps.checks, *steps.allocations, *lent], plan)
        commands = self._rows(specialise, [*steps.before, *steps.launches, *steps.after], plan)
        return self.section_of([*rows, ("REHEARSE_AND_RUN", self.section_of(commands))])

    def _rows(self, specialise: Specialiser, steps: Steps, plan: Plan | None = None) -> list[Row]:
        scalars = [*self.program.scalars, *(self.program.for_plan(plan).conversions.values() if plan else ())]
        return self.serialiser.rows(specialise(list(self._from_arguments(steps))), scalars, plan)

    def _from_arguments(self, steps: Steps) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Repeat):
                yield Repeat(step.slot, step.count, tuple(self._from_arguments(step.steps)))
            elif isinstance(step, Read):
                yield Let(step.slot, self._fact(step))
                if step.fact == "shape":  # an array's own cannot be negative, but one computed from Dims can
                    yield Require(Symbol(step.slot) >= 0, "BAD_SIZE", "a size is negative".format_map)
            else:
                yield step

    def _fact(self, step: Read) -> Size:
        name, shapes = step.argument, self.program.shapes
        if step.fact == "integer":
            return argument(str(self.op.inputs[name]))
        if step.fact == "pointer":
            return argument(name) if step.item is None else Node("load", (argument(name), step.item))
        tensor, shape = self.signature.arrays[name], shapes.shapes[name]
        if step.fact == "shape" and name in self.op.outputs:
            return shape[step.axis]
        if step.fact == "shape":
            dims = {dim: argument(dim) if dim in shapes.sources else 1 for dim in self.op.dims}
            return substitute(tensor.sizes_at(len(shape))[step.axis], {**self.signature.facts, **dims})
        itemsize = self.signature.format(name).size
        if name in shapes.strides:
            return shapes.strides[name][step.axis] * itemsize
        dense = row_major(shape, itemsize)[step.axis]
        present = [
            i for i, axis in enumerate(tensor.shape) if len(shape) == len(tensor.shape) or not isinstance(axis, Maybe)
        ]
        if name not in self.strided or present[step.axis] == len(tensor.shape) - 1:
            return dense
        given = argument(f"{name}.strides")
        return Node("where", (given, Node("load", (given, present[step.axis])) * itemsize, dense))
