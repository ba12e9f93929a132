"""The names that a command or a file can give values to, and those values as people write them."""

import json
from collections.abc import Mapping
from typing import Any

from opspec.codegen.lowering.choices import Choice
from opspec.errors import ArgumentError
from opspec.spec.declaration import Declaration
from opspec.spec.formats import find_format

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def call_names(op: Declaration) -> list[str]:
    """The choices that a call makes."""
    return [*op.switches, *op.dtypes, *(name for name, dim in op.dims.items() if dim.static)]


def settable(op: Declaration, sizes: bool = False) -> list[str]:
    return [
        *call_names(op),
        *(name for name, dim in op.dims.items() if sizes and not dim.static),
        *op.params,
        "variant",
    ]


def parse_choice(op: Declaration, name: str, text: str) -> Choice | ArgumentError:
    options: dict[str, Choice]
    if name in op.dims:
        objection = op.dims[name].objection(int(text)) if text.isdecimal() else "a whole number"
        return ArgumentError(f"{name} must be {objection}, got {text!r}.") if objection else int(text)
    if name in op.dtypes:
        options, text = {f.name: f.name for f in op.dtypes[name].formats}, getattr(find_format(text), "name", text)
    elif name in op.params:
        options = {str(value): value for value in op.params[name].values}
    elif name in op.switches:
        options, text = dict(_TRUTH), text.lower()
    else:
        options = {variant.name: variant.name for variant in op.variants}
    return options.get(text, ArgumentError(f"{name} cannot be {text!r}. It can be: {', '.join(options)}."))


def read_choices(op: Declaration, written: Mapping[str, Any], names: list[str]) -> dict[str, Choice]:
    """Check the values of a JSON object, whose keys must be among `names`."""
    choices = {}
    for name, value in written.items():
        if name not in names:
            raise ArgumentError(f"{op.name} has nothing named {name} to set here. It has: {', '.join(names)}.")
        choice = parse_choice(op, name, value.strip() if isinstance(value, str) else json.dumps(value, default=str))
        if isinstance(choice, ArgumentError):
            raise choice
        choices[name] = choice
    return choices
