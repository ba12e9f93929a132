"""A call's signature: its flags, its dtypes and the ranks of its arrays. Calls that share one share a call program."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from opspec.codegen.lowering.choices import Choice, Choices, allowed_formats, facts, format_of
from opspec.errors import ArgumentError
from opspec.spec.arguments import Tensor
from opspec.spec.declaration import Declaration
from opspec.spec.formats import Format
from opspec.spec.symbols import DType


@dataclass(frozen=True)
class Signature:
    op: Declaration
    chosen: tuple[tuple[str, Choice], ...]  # the switches and the DTypes
    ranked: tuple[tuple[str, int], ...]  # the arrays that the caller passes, its outputs last; a list as its stack
    is_list: bool = False  # whether the TensorList came as a list

    @cached_property
    def choices(self) -> dict[str, Choice]:
        return dict(self.chosen)

    @cached_property
    def ranks(self) -> dict[str, int]:
        return dict(self.ranked)

    @cached_property
    def facts(self) -> dict[str, int]:
        return facts(self.op, self.choices)

    @cached_property
    def arrays(self) -> dict[str, Tensor]:
        return {**self.op.tensors, **self.op.outputs}

    @cached_property
    def written(self) -> list[str]:
        """The caller's arrays that the op changes."""
        return [name for name in self.ranks if name in self.op.outputs or self.op.tensors[name].inplace]

    @property
    def listed(self) -> str | None:
        """The argument that came as a list."""
        return self.op.list_input if self.is_list else None

    def format(self, name: str) -> Format:
        return format_of(self.arrays[name].dtype, self.choices)


def label(op: Declaration, name: str) -> str:
    """What the caller calls this array."""
    if name not in op.outputs:
        return name
    return op.out_keyword + f"[{list(op.outputs).index(name)}]" * (len(op.outputs) > 1)


def choose_dtypes(op: Declaration, formats: Mapping[str, Format], switches: Choices) -> dict[str, Choice]:
    """Add each DType's choice to the switches. `formats` has those of the call's arrays and dtype arguments."""
    choices = dict(switches)
    kinds = {**op.inputs, **op.outputs}
    declared = {name: getattr(kinds[name], "dtype", kinds[name]) for name in formats}

    def refuse(name: str, expected: str) -> ArgumentError:
        verb = "is" if isinstance(kinds[name], DType) else "has dtype"
        return ArgumentError(f"{label(op, name)} {verb} {formats[name]}, expected {expected}.")

    for dtype in op.dtypes.values():
        allowed = allowed_formats(dtype, choices)
        uses = [name for name in op.inputs if declared.get(name) == dtype]
        for name in uses:
            if formats[name] is not formats[uses[0]]:
                raise refuse(name, f"{formats[uses[0]]}.\n{dtype} = {formats[uses[0]]} comes from {uses[0]}")
            if formats[name] not in allowed:
                raise refuse(name, either(allowed))
        choices[dtype.name] = (formats[uses[0]] if uses else allowed[0]).name
    for name, kind in declared.items():
        assert isinstance(kind, Format | DType)
        if formats[name] is not format_of(kind, choices):
            raise refuse(name, format_of(kind, choices).name)
    return choices


def either(formats: tuple[Format, ...]) -> str:
    *others, last = (format.name for format in formats)
    return f"{', '.join(others)} or {last}" if others else last
