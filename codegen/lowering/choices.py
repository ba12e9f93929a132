"""The compile-time choices of an op, and how to list them.

`Choices` maps a name to a value: a DType to a format's name, a flag or optional input to a bool, and a static Dim or a
Param to an integer. A call fixes all but the Params.
"""

import functools
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TypeAlias

from opspec.spec.arguments import Tensor
from opspec.spec.declaration import Declaration
from opspec.spec.expr import substitute, symbols
from opspec.spec.formats import FORMATS, Format
from opspec.spec.symbols import Dim, DType

Choice: TypeAlias = int | str
Choices: TypeAlias = Mapping[str, Choice]


def format_of(dtype: Format | DType, choices: Choices) -> Format:
    return FORMATS[str(choices[dtype.name])] if isinstance(dtype, DType) else dtype


def allowed_formats(dtype: DType, choices: Choices) -> tuple[Format, ...]:
    """What `dtype` may be, once the DTypes that it refers to are chosen. The first stands in when nothing sets it."""
    return tuple(dict.fromkeys(format_of(option, choices) for option in dtype.options))


def facts(op: Declaration, choices: Choices) -> dict[str, int]:
    """The values that these choices give to the symbols in expressions."""
    known: dict[str, int] = {}
    for name, choice in choices.items():
        if isinstance(choice, str):
            known[f"{name}.size"] = FORMATS[choice].size
            known.update({f"{name}.is_{format}": format == choice for format in FORMATS})
        else:
            known[f"{name}.given" if name in op.switches else name] = choice
    return known


def is_set(op: Declaration, name: str, choices: Choices) -> bool:
    """Whether an input that is present under `choices` sets the DType or Dim `name`."""
    for argument, kind in op.inputs.items():
        parts = (kind.dtype, *kind.sizes) if isinstance(kind, Tensor) else (kind,)
        absent = argument in op.switches and not choices[argument]
        if not absent and any(isinstance(part, Dim | DType) and part.name == name for part in parts):
            return True
    return False


def call_choices(
    op: Declaration, narrowed: Mapping[str, Sequence[Choice]] | None = None
) -> Iterator[dict[str, Choice]]:
    """Yield the choices that valid calls can make, within `narrowed`. A static Dim defaults to its example value."""
    narrowed = narrowed or {}

    def options(name: str, chosen: Choices, unset: Container[str]) -> Sequence[Choice]:
        if name in op.dtypes:
            formats = [format.name for format in allowed_formats(op.dtypes[name], chosen)]
            return formats[:1] if name in unset else [f for f in formats if f in narrowed.get(name, formats)]
        return [1] if name in unset else narrowed.get(name, [example_size(op, name)])

    def extend(chosen: dict[str, Choice], names: list[str], unset: Container[str]) -> Iterator[dict[str, Choice]]:
        if not names:
            yield chosen
            return
        for option in options(names[0], chosen, unset):
            yield from extend({**chosen, names[0]: option}, names[1:], unset)

    # An op may have tens of thousands of choices, of which its conditions tell only a few apart.
    mentioned = {symbol.name.partition(".")[0] for condition, _ in op.requires for symbol in symbols(condition)}

    @functools.cache
    def is_allowed(choices: tuple[tuple[str, Choice], ...]) -> bool:
        conditions = (substitute(condition, facts(op, dict(choices))) for condition, _ in op.requires)
        return all(condition for condition in conditions if isinstance(condition, int))

    rest = [*op.dtypes, *(name for name, dim in op.dims.items() if dim.static)]
    for values in itertools.product(*(narrowed.get(name, (False, True)) for name in op.switches)):
        switches = dict(zip(op.switches, values, strict=True))
        for choices in extend(switches, rest, {name for name in rest if not is_set(op, name, switches)}):
            if is_allowed(tuple(item for item in choices.items() if item[0] in mentioned)):
                yield choices


def example_size(op: Declaration, name: str) -> int:
    """A typical value of a Dim: the declared example, or else a small valid one."""
    dim = op.dims[name]
    small = -(-max(dim.min, 4) // dim.multiple_of) * dim.multiple_of
    return op.example.get(name, small if dim.max is None else min(small, dim.max // dim.multiple_of * dim.multiple_of))


def describe(choices: Choices) -> str:
    return ", ".join(f"{name}={value}" for name, value in choices.items())
