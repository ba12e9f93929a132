"""The calls that `tune` and `bench` make: an op's example, changed by `--set`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from opspec.cli.narrowing import narrow
from opspec.cli.targets import find
from opspec.codegen.lowering.choices import Choice, call_choices, describe, example_size
from opspec.errors import ArgumentError
from opspec.operation import Operation
from opspec.runtime.call.checks import Call, check_call
from opspec.spec.arguments import Flag, Scalar
from opspec.spec.declaration import Declaration
from opspec.testing.cases import Case

_ELEMENTS_LOG2 = 24  # shared among the Dims, for an op that declares no example

Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=V1,V2", help="Choose a size, dtype, flag, optional input, Param or variant."),
]


@dataclass(frozen=True)
class Workload:
    op: Operation
    case: Case
    knobs: Mapping[str, Sequence[Choice]]  # the values asked for of the Params and the variant

    def __str__(self) -> str:
        shown = {name: value for name, value in self.case.choices.items() if value is not False}
        return describe({**shown, **self.case.sizes})

    def call(self) -> Call:
        """Drawn arrays on the host, with the op's default scalars."""
        declaration, arguments = self.op._declaration, self.case.arguments(self.op)
        for name, parameter in declaration.signature.parameters.items():
            is_given = isinstance(declaration.inputs[name], Scalar) and arguments[name] is not None
            if is_given and parameter.default is not None and parameter.default is not parameter.empty:
                arguments[name] = parameter.default
        del arguments["out"]
        return check_call(declaration, arguments)


def workloads(targets: Sequence[str] | None, settings: Sequence[str] | None) -> list[Workload]:
    ops = find(targets)
    narrowings = narrow([op._declaration for op in ops], settings, sizes=True)
    found = [workload for op, narrowed in zip(ops, narrowings, strict=True) for workload in _of(op, narrowed)]
    if not found:
        raise ArgumentError("No op takes a call with these settings.")
    return found


def _of(op: Operation, narrowed: Mapping[str, Sequence[Choice]]) -> Iterator[Workload]:
    """One for each combination of the values that were set. Other flags are at their defaults, and dtypes the first."""
    declaration = op._declaration
    knobs = {name: values for name, values in narrowed.items() if name in (*declaration.params, "variant")}
    asked = {name: values for name, values in narrowed.items() if name not in knobs}
    for values in itertools.product(*asked.values()) if all(knobs.values()) else ():
        chosen = dict(zip(asked, values, strict=True))
        valid = list(call_choices(declaration, {name: [value] for name, value in chosen.items()}))
        if valid:
            choices = min(valid, key=lambda option: _departures(declaration, option))
            dims = (name for name, dim in declaration.dims.items() if not dim.static)
            sizes = {name: int(chosen.get(name, _typical(declaration, name))) for name in dims}
            yield Workload(op, Case(None, choices, sizes), knobs)


def _departures(op: Declaration, choices: Mapping[str, Choice]) -> int:
    defaults = {name: op.signature.parameters[name].default for name in op.switches}
    usual = {name: d is True if isinstance(op.inputs[name], Flag) else d is not None for name, d in defaults.items()}
    return sum(choices[name] != usual[name] for name in op.switches)


def _typical(op: Declaration, name: str) -> int:
    if op.example:
        return example_size(op, name)
    dim = op.dims[name]
    size = min(2 ** (_ELEMENTS_LOG2 // len(op.dims)), dim.limit or 2**_ELEMENTS_LOG2)
    return max(size // dim.multiple_of * dim.multiple_of, example_size(op, name))
