"""Read `--set NAME=v1,v2`."""

from collections.abc import Sequence

from opspec.codegen.choices import Choice
from opspec.errors import ArgumentError
from opspec.spec.declaration import Declaration
from opspec.spec.formats import find_format

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def settable(op: Declaration) -> list[str]:
    return [*op.dtypes, *op.switches, *(name for name, dim in op.dims.items() if dim.static), *op.params, "variant"]


def narrow(ops: Sequence[Declaration], settings: Sequence[str] | None) -> list[dict[str, list[Choice]]]:
    """For each op, the values allowed for the names that it has. A name that no op has is an error."""
    narrowed: list[dict[str, list[Choice]]] = [{} for _ in ops]
    for setting in settings or ():
        name, equals, values = (part.strip() for part in setting.partition("="))
        if not equals or not values:
            raise ArgumentError(f"--set {setting}: expected NAME=VALUE, or NAME=VALUE,VALUE.")
        holders = [(op, found) for op, found in zip(ops, narrowed, strict=True) if name in settable(op)]
        if not holders:
            names = ", ".join(dict.fromkeys(name for op in ops for name in settable(op)))
            raise ArgumentError(f"--set {setting}: there is nothing named {name} to set. There are: {names}.")
        for text in values.split(","):
            parsed = [(found, _parse(op, name, text.strip())) for op, found in holders]
            if all(isinstance(value, ArgumentError) for _, value in parsed):
                raise ArgumentError(f"--set {setting}: {parsed[0][1]}")
            for found, value in parsed:
                allowed = found.setdefault(name, [])
                if not isinstance(value, ArgumentError) and value not in allowed:
                    allowed.append(value)
    return narrowed


def _parse(op: Declaration, name: str, text: str) -> Choice | ArgumentError:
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
