"""Decide which plans go into a bundle."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opspec.codegen.architecture import specific_first
from opspec.codegen.lowering.choices import Choice, Choices, call_choices, is_set
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.specialisation import specialise
from opspec.codegen.lowering.tuned import Winner, tuned_plans
from opspec.spec.declaration import Declaration

Narrowed = Mapping[str, Sequence[Choice]]


@dataclass(frozen=True, eq=False)
class Specialisation:
    """The plans for the calls of an op that make these choices, in the order in which they are tried."""

    op: Declaration
    arch: str
    choices: Choices
    plans: tuple[Plan, ...]


def unset_sizes(op: Declaration, narrowed: Narrowed) -> list[str]:
    """The static Dims that a build cannot do without."""
    fullest = {name: any(narrowed.get(name, [True])) for name in op.switches}
    open_sizes = (name for name, dim in op.dims.items() if dim.static and dim.min != dim.max)
    return [name for name in open_sizes if name not in narrowed and is_set(op, name, fullest)]


def specialisations(
    op: Declaration, arch: str, narrowed: Narrowed, winners: Sequence[Winner]
) -> Iterator[Specialisation]:
    """Every variant and specialisation within `narrowed`. A Param not in it takes its default and tuned values."""
    for choices in call_choices(op, narrowed):
        found = [
            plan
            for plan in tuned_plans(op, choices, arch, winners)
            if all(value in narrowed.get(n, [value]) for n, value in plan.settings.items() if n not in choices)
        ]
        for variant in op.variants:
            if variant.name in narrowed.get("variant", [variant.name]):
                options = {name: narrowed.get(name, [p.default]) for name, p in op.params_of(variant).items()}
                for values in itertools.product(*options.values()):
                    plan = specialise(op, variant, {**choices, **dict(zip(options, values, strict=True))}, arch)
                    found += [plan] if plan else []
        if found:
            yield Specialisation(op, arch, choices, tuple(found))


def merged(parts: Iterable[Specialisation]) -> list[Specialisation]:
    """One for each op, architecture and choices, in an order that does not depend on the order of `parts`."""
    groups: dict[tuple[str, tuple[object, ...], str], list[Specialisation]] = {}
    for part in parts:
        groups.setdefault((part.op.name, specific_first(part.arch), repr(part.choices)), []).append(part)
    return [_joined(groups[key]) for key in sorted(groups)]


def _joined(parts: list[Specialisation]) -> Specialisation:
    op, variants = parts[0].op, [variant.name for variant in parts[0].op.variants]
    plans = {(plan.tuned, str(plan), repr(plan.prefer)): plan for part in parts for plan in part.plans}.values()

    def rank(plan: Plan) -> tuple[object, ...]:
        params = [
            (value != op.params[name].default, value) for name, value in plan.choices.items() if name in op.params
        ]
        return (0,) if plan.tuned else (1, variants.index(plan.variant), params)

    return Specialisation(op, parts[0].arch, parts[0].choices, tuple(sorted(plans, key=rank)))
