"""A quick check of an op: a few fixed cases, which need only kernels that a plain call or a bundle has."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

from opspec.codegen.lowering.choices import Choices, call_choices
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.specialisation import plans
from opspec.errors import ArgumentError
from opspec.operation import Operation
from opspec.runtime.call.selection import current_bundle
from opspec.testing.cases import Case
from opspec.testing.report import Failure, Report
from opspec.testing.search import Options
from opspec.testing.sizes import Sizes
from opspec.testing.specialisations import allows
from opspec.testing.strategies import fitted
from opspec.testing.subjects import forward_of, subject, wanted_gradients
from opspec.testing.trial import run_case

_ROUND, _RAGGED = 128, 37


def check(op: Operation, options: Options) -> Report:
    """Of the options, only the target and the narrowed choices count."""
    started, fuzz_target = time.monotonic(), options.fuzz_target
    report = Report(op.__name__, fuzz_target.backend, fuzz_target.arch, 0, {}, short=True)
    for tested, case in _all_cases(op, options):
        outcome = run_case(tested, case, fuzz_target)
        report.count(case, outcome)
        if outcome.finding:
            report.failure = Failure.of(tested, case, fuzz_target, outcome.finding)
            break
    if not report.cases:
        raise ArgumentError(f"{op.__name__}: found no small call with these settings on {fuzz_target.arch}.")
    report.close()
    report.seconds = time.monotonic() - started
    return report


def _all_cases(op: Operation, options: Options) -> Iterator[tuple[Operation, Case]]:
    """For each combination of the variants and Params that were asked for."""
    asked = {name: values for name, values in options.narrowed.items() if name in (*op._declaration.params, "variant")}
    bundle = current_bundle()
    stored = None if bundle is None else bundle.plans(op._declaration, options.fuzz_target.arch)
    for values in itertools.product(*asked.values()):
        pins = dict(zip(asked, values, strict=True))
        pinned = op.specialize(**pins)
        if stored is not None:
            held = [plan for plan in stored if allows({name: [value] for name, value in pins.items()}, plan.settings)]
            yield from ((pinned, case) for case in _bundled_cases(pinned, options, held))
        elif forward := forward_of(op):
            yield from ((forward, case) for case in _gradient_cases(forward, pinned._pins, options))
        else:
            yield from ((pinned, case) for case in _usual_cases(pinned, options))


def _usual_cases(op: Operation, options: Options) -> Iterator[Case]:
    """Round sizes with the first dtypes and every option off; ragged ones with the last dtypes and every option on."""
    declaration, fuzz_target = op._declaration, options.fuzz_target
    every = list(call_choices(declaration, options.narrowed))
    for wish, ordered in ((_ROUND, every), (_RAGGED, every[::-1])):
        usable = ((choices, plans(declaration, choices, fuzz_target.arch, op._pins)) for choices in ordered)
        choices, candidates = next((entry for entry in usable if entry[1]), ({}, []))
        for plan in candidates if wish == _ROUND else candidates[::-1]:
            if cases := _cases(op, plan, options, wish, plan.variant if "variant" in op._pins else None, choices):
                yield from cases
                break


def _gradient_cases(forward: Operation, pins: Choices, options: Options) -> Iterator[Case]:
    """For a backward that has no reference of its own."""
    gradient = next(wanted_gradients(forward._declaration))
    for case in _usual_cases(Operation(subject(forward._declaration, gradient), pins), options):
        params = {name: value for name, value in pins.items() if name != "variant"}
        yield dataclasses.replace(case, choices={**case.choices, **params}, gradient=gradient)


def _bundled_cases(op: Operation, options: Options, stored: list[Plan]) -> Iterator[Case]:
    """The first and the last plan that a bundle holds, and one of each variant."""
    declaration = op._declaration
    stored = [plan for plan in stored if allows(options.narrowed, plan.settings)]
    chosen = dict.fromkeys([*stored[:1], *{plan.variant: plan for plan in stored}.values()])
    for index, plan in enumerate(chosen):
        # Since the bundle was built, a library op may have gained an option, or lost a variant or a Param's value.
        choices = next(call_choices(declaration, {name: [value] for name, value in plan.choices.items()}))
        params = {name: value for name, value in plan.choices.items() if name not in choices}
        known = any(variant.name == plan.variant for variant in declaration.variants) and all(
            name in declaration.params and value in declaration.params[name].values for name, value in params.items()
        )
        pins = (plan.variant, choices | params) if known else (None, choices)
        yield from _cases(op, dataclasses.replace(plan, choices=choices), options, _RAGGED if index else _ROUND, *pins)


def _cases(op: Operation, plan: Plan, options: Options, wish: int, variant: str | None, choices: Choices) -> list[Case]:
    sm_count = options.fuzz_target.sm_counts[0]
    space = Sizes(op._declaration, plan, sm_count)
    if space.smallest is None:
        return []
    # The last axes matter most to a kernel, so they get their wish first.
    sizes = space.nearest(dict.fromkeys(reversed(space.ranges), wish), least=2) or space.smallest
    dense = Case(variant, choices, sizes, sm_count=sm_count)
    case = fitted(op, plan, dense) if variant else dense
    return [case, dataclasses.replace(case, data="special" if wish == _RAGGED else "scaled", seed=1)] if case else []
