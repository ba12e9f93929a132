"""Read `--set NAME=v1,v2`."""

from collections.abc import Sequence

from opspec.codegen.lowering.choices import Choice
from opspec.codegen.lowering.settable import parse_choice, settable
from opspec.errors import ArgumentError
from opspec.spec.declaration import Declaration


def narrow(
    ops: Sequence[Declaration], settings: Sequence[str] | None, sizes: bool = False
) -> list[dict[str, list[Choice]]]:
    """For each op, the values allowed for the names that it has. A name that no op has is an error.

    With `sizes`, dynamic Dims can be set too.
    """
    narrowed: list[dict[str, list[Choice]]] = [{} for _ in ops]
    for setting in settings or ():
        name, equals, values = (part.strip() for part in setting.partition("="))
        if not equals or not values:
            raise ArgumentError(f"--set {setting}: expected NAME=VALUE, or NAME=VALUE,VALUE.")
        holders = [(op, found) for op, found in zip(ops, narrowed, strict=True) if name in settable(op, sizes)]
        if not holders and any(name in op.dims for op in ops):
            raise ArgumentError(
                f"--set {setting}: {name} is not compiled in, so only tune and bench can set it. "
                "To limit the sizes that the op takes, give its Dim a min and a max."
            )
        if not holders:
            names = ", ".join(dict.fromkeys(name for op in ops for name in settable(op, sizes)))
            raise ArgumentError(f"--set {setting}: there is nothing named {name} to set. There are: {names}.")
        for text in values.split(","):
            parsed = [(found, parse_choice(op, name, text.strip())) for op, found in holders]
            if all(isinstance(value, ArgumentError) for _, value in parsed):
                raise ArgumentError(f"--set {setting}: {parsed[0][1]}")
            for found, value in parsed:
                allowed = found.setdefault(name, [])
                if not isinstance(value, ArgumentError) and value not in allowed:
                    allowed.append(value)
    return narrowed
