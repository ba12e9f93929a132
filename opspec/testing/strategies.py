"""Draw cases. Each decision is a pick from a list whose first entry is the simplest, which is where shrinking leads."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from opspec.codegen.lowering.plan import Plan
from opspec.operation import Operation
from opspec.spec.expr import symbols
from opspec.testing.cases import Case
from opspec.testing.execution import checked_call
from opspec.testing.layouts import LAYOUTS
from opspec.testing.sizes import Range
from opspec.testing.solver import holds
from opspec.testing.specialisations import Specialisation
from opspec.testing.subjects import subject
from opspec.testing.values import KINDS

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

T = TypeVar("T")

_DATA = sorted((*KINDS, "unit", "scaled", "special", "special", "mixed", "mixed"), key=KINDS.index)
_DATA += ["large"]
_GRADIENT_DATA = ("unit", "unit", "unit", "scaled", "scaled", "ties", "zeros", "one_sign", "spiky")
_LAYOUTS = sorted((*LAYOUTS, "dense", "dense", "offset", "offset", "padded", "sliced", "sliced"), key=LAYOUTS.index)


class Pick(Protocol):
    def __call__(self, options: Sequence[T], /) -> T: ...


def cases(op: Operation, pool: Sequence[Specialisation]) -> "SearchStrategy[Case | None]":
    """Hypothesis draws all of a case's picks as one string of bytes.

    Given separate integers, it would spend most of a short run on near copies of earlier cases, and would mix in
    constants from whatever source files are imported, so that a seed would not fix the cases.
    """
    from hypothesis import strategies

    declaration = pool[0].sizes.op
    length = 16 + 9 * len(declaration.dims) + len(declaration.tensors) + len(declaration.outputs)

    def decode(data: bytes) -> Case | None:
        stream = iter(data)

        def pick(options: Sequence[T], /) -> T:
            place = next(stream) << 8 | (next(stream) if len(options) > 64 else 128)
            return options[place * len(options) >> 16]

        return draw_case(op, pick(pool), pick)

    return strategies.binary(min_size=length, max_size=length).map(decode)


def draw_case(op: Operation, specialisation: Specialisation, pick: Pick) -> Case | None:
    """None in the rare event that the variant takes no layout of the drawn sizes."""
    declaration, plan, space = specialisation.sizes.op, specialisation.plan, specialisation.sizes
    names = list(space.ranges)
    wishes = {name: _wish(space.ranges[name], pick) for name in names}
    if names:
        order = [names.pop(pick(range(len(names)))) for _ in list(names)]  # the first get the most of the budget
        wishes = {name: wishes[name] for name in order} | ({order[0]: 0} if pick(range(16)) == 15 else {})
    sizes = space.nearest(wishes) or space.start
    arrays = [name for name in (*declaration.tensors, *declaration.outputs) if plan.choices.get(name, True)]
    layouts = {name: pick(_LAYOUTS) for name in arrays}
    plain = pick((True, False, False))
    case = Case(
        plan.variant,
        plan.choices,
        sizes,
        data=pick(_GRADIENT_DATA if specialisation.gradient else _DATA),
        seed=pick(range(1024)),
        layouts={} if plain else {name: layout for name, layout in layouts.items() if layout != "dense"},
        sm_count=specialisation.sm_count,
        waves=pick((1, 1, 1, 1, 2, 3)),
        shuffle=pick((False, True)),
        gradient=specialisation.gradient,
    )
    return fitted(op, plan, case)


def fitted(op: Operation, plan: Plan, case: Case) -> Case | None:
    """The case, with plainer layouts if the variant's condition on addresses and strides calls for them."""
    when, declaration = plan.when, subject(op._declaration, case.gradient)
    if all(symbol.name in case.sizes for symbol in symbols(when)):
        return case
    offset = dict.fromkeys((*declaration.tensors, *declaration.outputs), "offset")
    for layouts in (case.layouts, {}, offset):
        case = dataclasses.replace(case, layouts=layouts)
        if holds(
            when, checked_call(declaration, case.arguments(op, poisoned=False)).values | {"SM_COUNT": case.sm_count}
        ):
            return case
    return None


def _wish(span: Range, pick: Pick) -> int:
    small, edge, any_size = pick(span.positive[:6]), pick(span.edges), pick(span.positive)
    return pick((*[small] * 5, *[any_size] * 5, *[edge] * 8, *span.rare))
