"""The fuzzer: for each variant in turn, compile a few specialisations and let Hypothesis search their cases."""

import dataclasses
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from opspec.errors import ArgumentError
from opspec.operation import Operation
from opspec.runtime.settings import may_compile
from opspec.testing import failures
from opspec.testing.cases import Case
from opspec.testing.coverage import Coverage, Line
from opspec.testing.report import Failure, Report
from opspec.testing.specialisations import Narrowed, Sampler, Specialisation, allows
from opspec.testing.strategies import cases
from opspec.testing.trial import Finding, Venue, run_case

_EXAMPLES, _EXAMPLES_PER_VARIANT = 100, 32
_CASES_PER_COMPILE = 8
_CASES_PER_TURN = 40
_FEWEST_TO_ROLL = 32  # a shorter run would spend much of its time on the extra compiles
_SHRINK_SECONDS = 10.0
_FINAL = ("compile", "device")  # no smaller case would say more, and a GPU that has faulted runs nothing else


@dataclass(frozen=True)
class Options:
    """As for `fuzz`. narrowed: the values allowed for some choices."""

    venue: Venue
    examples: int | None = None
    seed: int = 0
    seconds: float | None = None
    narrowed: Narrowed = field(default_factory=dict)
    coverage: bool = False
    shrink: bool = True


def fuzz(
    op: Operation,
    *,
    examples: int | None = None,
    seed: int = 0,
    seconds: float | None = None,
    backend: str | None = None,
    arch: str | None = None,
    coverage: bool = False,
) -> Report:
    """Compare the op's kernels with its reference on drawn cases; raise AssertionError with a shrunk one if any fails.

    examples: how many cases, shared among the variants. The default is 100, or 32 for each variant if that is more;
        with `seconds` it is as many as fit.
    backend: "sim", "gpu", or "both" to compare the two as well. By default, where host arrays run.
    coverage: list the template lines that no case ran, in the report's `unreached`.
    """
    __tracebackhide__ = True
    if not isinstance(op, Operation):
        raise ArgumentError(f"fuzz takes an op declared with @op, not {op!r}.")
    report = search(op, Options(Venue.of(backend, arch), examples, seed, seconds, coverage=coverage))
    if report.failure:
        raise AssertionError(str(report.failure))
    return report


def replay(op: Operation, case: Case, *, backend: str | None = None, arch: str | None = None) -> None:
    """Run one case again, and raise AssertionError if it fails."""
    __tracebackhide__ = True
    venue = Venue.of(backend, arch)
    if finding := run_case(op, case, venue).finding:
        raise AssertionError(str(Failure.of(op, case, venue, finding)))


def search(op: Operation, options: Options) -> Report:
    if options.examples is not None and options.examples < 1:
        raise ArgumentError(f"examples is {options.examples}, expected at least 1.")
    if options.seconds is not None and not options.seconds > 0:
        raise ArgumentError(f"The time limit is {options.seconds}, expected a positive number of seconds.")
    if options.coverage and options.venue.backend == "gpu":
        raise ArgumentError("Coverage is measured on the simulator: choose the backend sim or both.")
    return _Search(op, options).run()


class _Stop(BaseException):
    """Ends a search from inside. Hypothesis would take an Exception for a failure to shrink."""


class _Search:
    def __init__(self, op: Operation, options: Options) -> None:
        self.op, self.options, self.venue = op, options, options.venue
        self.narrowed = {**options.narrowed, **{name: [value] for name, value in op._pins.items()}}
        self.variants = [v for v in op._declaration.variants if v.name in self.narrowed.get("variant", [v.name])]
        counts = {variant.name: 0 for variant in self.variants}
        self.report = Report(op.__name__, self.venue.backend, self.venue.arch, options.seed, counts)
        self.coverage = Coverage(op._declaration)
        self.started = time.monotonic()
        self.deadline = self.started + (options.seconds or math.inf)
        self.failing: tuple[Case, Finding] | None = None
        self.seen: dict[str, Finding | None] = {}
        self.rolls = may_compile() and (options.examples or _EXAMPLES) >= _FEWEST_TO_ROLL
        self.lines_rolled: set[Line] = set()

    def run(self) -> Report:
        try:
            self.retry()
            for pool, examples in self.turns():
                self.explore(pool, examples)
        except _Stop:
            pass
        if self.failing:
            failures.remember(self.op._declaration, self.venue, self.failing[0])
            self.report.failure = Failure.of(self.op, self.failing[0], self.venue, self.failing[1])
        elif self.options.coverage:
            self.report.unreached = self.coverage.unreached()
        self.report.seconds = time.monotonic() - self.started
        return self.report

    def retry(self) -> None:
        """Try the case that failed last time, unless the declaration has changed so that it no longer fits."""
        case = failures.recall(self.op._declaration, self.venue)
        if case is None or not allows(self.narrowed, {"variant": case.variant or "", **case.choices}):
            return
        try:
            finding = run_case(self.op, case, self.venue).finding
        except (KeyError, TypeError, ValueError, AttributeError):
            finding = None
        if finding and finding.kind != "refusal":
            self.failing, self.report.cases = (case, finding), 1
            raise _Stop
        failures.forget(self.op._declaration, self.venue)

    def turns(self) -> Iterator[tuple[list[Specialisation], int]]:
        op, venue, options = self.op._declaration, self.venue, self.options
        samplers = [Sampler(op, v, venue.arch, venue.sm_counts, self.narrowed, options.seed) for v in self.variants]
        firsts = {sampler: first for sampler in samplers if (first := sampler.take()) is not None}
        if not firsts:
            raise ArgumentError(f"{op.name}: found no small call that these variants take on {venue.arch}.")
        samplers = list(firsts)
        total = options.examples or max(_EXAMPLES, _EXAMPLES_PER_VARIANT * len(samplers))
        left = math.inf if options.seconds and not options.examples else max(4, -(-total // len(samplers)))
        while firsts or (left > 0 and time.monotonic() < self.deadline):
            examples = int(min(left, _CASES_PER_TURN if left >= 1.5 * _CASES_PER_TURN else left))
            if options.seconds is not None and firsts:
                examples = min(examples, _CASES_PER_COMPILE)  # reach every variant before the time is up
            left -= examples
            for sampler in samplers:
                count = max(1, round(examples / _CASES_PER_COMPILE))
                pool = [firsts.pop(sampler, None) or sampler.take() for _ in range(count)]
                yield [specialisation for specialisation in pool if specialisation], examples

    def explore(self, pool: list[Specialisation], examples: int) -> None:
        from hypothesis import Phase, Verbosity, errors, find, settings

        phases = (Phase.generate, Phase.shrink)
        chosen = settings(max_examples=examples, database=None, deadline=None, phases=phases, verbosity=Verbosity.quiet)
        rng = random.Random(f"{self.options.seed} {self.op.__name__} {self.report.cases}")
        try:
            case = find(cases(self.op, pool), self.fails, settings=chosen, random=rng) if pool else None
        except errors.NoSuchExample:
            return
        if case is not None and (finding := self.seen[repr(case)]):
            self.failing = self.like_failing(case), finding
            raise _Stop

    def try_fresh(self, case: Case) -> tuple[Case, Finding | None]:
        """A case that passes, and is the first to reach some line, is run again with rolled loops."""
        outcome = run_case(self.op, case, self.venue)
        self.report.count(outcome)
        self.coverage.add(outcome)
        if outcome.finding or not self.rolls or outcome.lines <= self.lines_rolled:
            return case, outcome.finding
        self.lines_rolled |= outcome.lines
        case = dataclasses.replace(case, rolled=True)
        return case, run_case(self.op, case, self.venue).finding

    def like_failing(self, case: Case) -> Case:
        """A fault that took rolled loops to find takes them to shrink."""
        return dataclasses.replace(case, rolled=self.failing is not None and self.failing[0].rolled)

    def fails(self, case: Case | None) -> bool:
        if time.monotonic() > self.deadline and self.report.cases:
            raise _Stop
        if case is None:
            return False
        key = repr(case)
        if key not in self.seen:
            if self.failing:
                case = self.like_failing(case)
                finding = run_case(self.op, case, self.venue).finding
            else:
                case, finding = self.try_fresh(case)
                self.deadline = time.monotonic() + _SHRINK_SECONDS if finding else self.deadline
            self.seen[key] = finding
            if finding and (self.failing is None or _bulk(case) <= _bulk(self.failing[0])):
                self.failing = case, finding
            if finding and (finding.kind in _FINAL or not self.options.shrink):
                raise _Stop
        return self.seen[key] is not None


def _bulk(case: Case) -> tuple[int, int]:
    return math.prod(size + 1 for size in case.sizes.values()), len(case.layouts)
