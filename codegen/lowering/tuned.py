"""The plans that a tuner's winners stand for."""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opspec.codegen.architecture import serves
from opspec.codegen.lowering.choices import Choice, Choices
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.settable import call_names, read_choices
from opspec.codegen.lowering.specialisation import plans
from opspec.errors import ArgumentError
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Node, Size, substitute, where
from opspec.spec.symbols import SM_COUNT


@dataclass(frozen=True)
class Winner:
    """A GPU is told by its architecture and its number of SMs. Whatever is left out matches every call."""

    op: str
    arch: str
    multiprocessors: int | None
    choices: Mapping[str, Any]
    sizes: Mapping[str, list[int]]  # the least and the most of each dynamic Dim
    replaces: str | None  # the variant that the declaration would take: other alignments and sizes keep theirs
    use: Mapping[str, Any]  # the variant and its Params
    note: str = ""
    place: str = ""

    @property
    def scope(self) -> tuple[object, ...]:
        return self.op, self.arch, self.multiprocessors, self.choices, self.sizes, self.replaces

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "place" and value not in (None, "")}


def tuned_plans(op: Declaration, choices: Choices, arch: str, winners: Sequence[Winner]) -> Iterator[Plan]:
    """Each winner's plan, preferred only on its GPU and in its size class. They go ahead of the declared plans."""
    for winner in winners:
        if not serves(arch, winner.arch):
            continue
        try:
            scope = read_choices(op, winner.choices, call_names(op))
            pins = read_choices(op, winner.use, [*op.params, "variant"])
            condition = substitute(_condition(op, winner), {n: v for n, v in choices.items() if isinstance(v, int)})
            replaced = read_choices(op, {"variant": winner.replaces} if winner.replaces else {}, ["variant"])
        except ArgumentError as error:  # the op may have changed since, which is no reason to stop a program
            warnings.warn(f"{winner.place}: this entry is not used: {error}", stacklevel=2)
            continue
        if scope.items() <= choices.items():
            if replaced:
                condition = Node("and", (condition, _takes(plans(op, choices, arch), replaced["variant"])))
            for plan in plans(op, choices, arch, pins):
                prefer = condition if "variant" in pins else Node("and", (condition, plan.prefer))
                yield dataclasses.replace(plan, prefer=substitute(prefer, {}), tuned=True)


def _takes(declared: Sequence[Plan], variant: Choice) -> Size:
    """The condition on which this variant is the first whose own conditions hold."""
    condition: Size = False
    for plan in reversed(declared):
        condition = where(Node("and", (plan.when, plan.prefer)), plan.variant == variant, condition)
    return condition


def _condition(op: Declaration, winner: Winner) -> Size:
    parts: list[Size] = [] if winner.multiprocessors is None else [winner.multiprocessors == SM_COUNT]
    for name, (least, most) in winner.sizes.items():
        if name not in op.dims:
            raise ArgumentError(f"{op.name} has no size {name}. It has: {', '.join(op.dims)}.")
        parts += [op.dims[name] >= least, op.dims[name] <= min(most, 2**62)]
    return functools.reduce(operator.and_, parts, True)
