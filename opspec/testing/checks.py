"""A quick check of an op: a few fixed cases, which need only kernels that a plain call would use."""

import dataclasses
import time
from collections.abc import Iterator

from opspec.codegen.choices import call_choices
from opspec.codegen.specialisation import plans
from opspec.errors import ArgumentError
from opspec.operation import Operation
from opspec.testing.cases import Case
from opspec.testing.fuzzer import Options
from opspec.testing.report import Failure, Report
from opspec.testing.sizes import Sizes
from opspec.testing.trial import run_case

_ROUND, _RAGGED = 128, 37


def check(op: Operation, options: Options) -> Report:
    """Of the options, only the venue and the narrowed choices count."""
    started, venue = time.monotonic(), options.venue
    pinnable = (*op._declaration.params, "variant")
    op = op.specialize(**{name: values[0] for name, values in options.narrowed.items() if name in pinnable})
    report = Report(op.__name__, venue.backend, venue.arch, 0, {})
    for case in _fixed_cases(op, options):
        outcome = run_case(op, case, venue)
        report.count(outcome)
        if outcome.finding:
            report.failure = Failure.of(op, case, venue, outcome.finding)
            break
    if not report.cases:
        raise ArgumentError(f"{op.__name__}: found no small call with these settings on {venue.arch}.")
    report.seconds = time.monotonic() - started
    return report


def _fixed_cases(op: Operation, options: Options) -> Iterator[Case]:
    """Round sizes with the first dtypes and every option off; ragged ones with the last dtypes and every option on."""
    declaration, venue = op._declaration, options.venue
    every = list(call_choices(declaration, options.narrowed))
    sm_count, variant = venue.sm_counts[0], op._pins.get("variant")
    for wish, ordered in ((_ROUND, every), (_RAGGED, every[::-1])):
        usable = ((choices, plans(declaration, choices, venue.arch, op._pins)) for choices in ordered)
        choices, candidates = next((entry for entry in usable if entry[1]), ({}, []))
        for plan in candidates if wish == _ROUND else candidates[::-1]:
            space = Sizes(declaration, plan, sm_count)
            if space.smallest is not None:
                # The last axes matter most to a kernel, so they get their wish first.
                sizes = space.nearest(dict.fromkeys(reversed(space.ranges), wish), least=2) or space.smallest
                case = Case(None if variant is None else plan.variant, choices, sizes, sm_count=sm_count)
                yield case
                yield dataclasses.replace(case, data="special" if wish == _RAGGED else "scaled", seed=1)
                break
