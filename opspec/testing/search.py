"""One op's run: for each variant, Hypothesis searches the cases of a few specialisations, and then a sweep follows."""

import dataclasses
import math
import os
import random
import time
from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from opspec.codegen.lowering.choices import describe
from opspec.errors import ArgumentError
from opspec.operation import Operation
from opspec.runtime import settings
from opspec.testing import failures
from opspec.testing.cases import Case
from opspec.testing.coverage import Coverage, Line
from opspec.testing.execution import compile_ahead
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.report import Failure, Report
from opspec.testing.shrinking import SHRINK_SECONDS, bulk, shrink_sizes
from opspec.testing.sizes import WORK
from opspec.testing.specialisations import Narrowed, Sampler, Specialisation, allows
from opspec.testing.strategies import cases
from opspec.testing.subjects import backward_op, forward_of, subject, wanted_gradients
from opspec.testing.sweep import Sweep
from opspec.testing.trial import Finding, Outcome, run_case

_EXAMPLES, _EXAMPLES_PER_VARIANT = 100, 32
_CASES_PER_COMPILE = 8
_CASES_PER_TURN = 40
_CASES_PER_SUBSET = 4  # of the gradients
_FEWEST_SIMULATED = 12
_FINAL = ("compile", "device")  # no smaller case would say more, and a GPU that has faulted runs nothing else

_Turn = tuple[list[Specialisation], int]  # and how many cases to draw from them


@dataclass(frozen=True)
class Options:
    """As for `fuzz`. narrowed: the values allowed for some choices. only: variants, named as in the report."""

    fuzz_target: FuzzTarget
    examples: int | None = None
    seed: int = 0
    seconds: float | None = None
    narrowed: Narrowed = field(default_factory=dict)
    coverage: bool = False
    shrink: bool = True
    only: Collection[str] | None = None
    compile_ahead: bool = True


def is_short(examples: int | None) -> bool:
    """A short run has only drawn cases: the sweep and rolled loops would take most of its time."""
    return examples is not None and examples < _EXAMPLES_PER_VARIANT


def search(op: Operation, options: Options) -> Report:
    if options.examples is not None and options.examples < 1:
        raise ArgumentError(f"examples is {options.examples}, expected at least 1.")
    if options.seconds is not None and not options.seconds > 0:
        raise ArgumentError(f"The time limit is {options.seconds}, expected a positive number of seconds.")
    if options.coverage and options.fuzz_target.backend == "gpu":
        raise ArgumentError("Coverage is measured on the simulator: choose the backend sim or both.")
    return _Search(op, options).run()


def samplers(op: Operation, options: Options) -> Iterator[tuple[str, Sampler]]:
    """For each variant of the op and of its backward, with its name. More follow for subsets of the gradients.

    A short run tries each subset in one variant only, since each has kernels of its own to compile.
    """
    fuzz_target, forward = options.fuzz_target, forward_of(op)
    narrowed = {**options.narrowed, **{name: [value] for name, value in op._pins.items()}}
    declaration = (forward or op)._declaration
    gradients = list(wanted_gradients(declaration))
    for gradient in [()] * (forward is None) + gradients:
        drawn, is_own = subject(declaration, gradient), forward is not None or not gradient
        allowed = {
            name: values for name, values in narrowed.items() if is_own or name not in ("variant", *drawn.params)
        }
        variants = drawn.variants
        if is_short(options.examples) and gradient in gradients[1:]:
            variants = (variants[(gradients.index(gradient) + options.seed) % len(variants)],)
        for variant in variants:
            name = variant.name if is_own else f"{drawn.declared_name}.{variant.name}"
            if variant.name in allowed.get("variant", [variant.name]) and name in (options.only or [name]):
                yield (
                    name,
                    Sampler(drawn, variant, fuzz_target.arch, fuzz_target.sm_counts, allowed, options.seed, gradient),
                )


class _Stop(BaseException):
    """Ends a search from inside. Hypothesis would take an Exception for a failure to shrink."""


class _Search:
    def __init__(self, op: Operation, options: Options) -> None:
        self.op, self.options, self.fuzz_target = forward_of(op) or op, options, options.fuzz_target
        self.names = {sampler: name for name, sampler in samplers(op, options)}
        self.main = list({name: sampler for sampler, name in reversed(self.names.items())}.values())[::-1]
        counts = dict.fromkeys(self.names.values(), 0)
        self.report = Report(op.__name__, self.fuzz_target.backend, self.fuzz_target.arch, options.seed, counts)
        self.declaration, self.is_backward = op._declaration, self.op is not op
        self.coverage = Coverage()
        self.started = time.monotonic()
        self.deadline = self.started + (options.seconds or math.inf)
        self.failing: tuple[Case, Finding] | None = None
        self.seen: dict[str, Finding | None] = {}
        self.report.short = is_short(options.examples)
        self.is_full = not self.report.short
        self.is_swept = not self.is_full
        self.lines_rolled: set[Line] = set()
        self.simulated = Counter[object]()
        self.pools: dict[Sampler, list[Specialisation]] = {}
        self.compiler = ThreadPoolExecutor(min(4, max(1, (os.cpu_count() or 1) - 1)))

    def run(self) -> Report:
        try:
            self.retry()
            self.draw_and_sweep()
        except _Stop:
            pass
        finally:
            self.compiler.shutdown(cancel_futures=True)
        if self.failing:
            failures.remember(self.declaration, self.fuzz_target, self.failing[0])
            self.report.failure = Failure.of(self.op, self.failing[0], self.fuzz_target, self.failing[1])
        else:
            self.list_gaps()
        self.report.seconds = time.monotonic() - self.started
        return self.report

    def list_gaps(self) -> None:
        report = self.report
        report.close()
        report.unreached = self.coverage.unreached() if self.options.coverage else None
        if not self.is_swept:
            report.leave_unchecked("time", "some large sizes and extreme values: the time ran out")
        for sampler in self.main:
            if not report.variants[name := self.names[sampler]] and not sampler.is_ruled_out:
                cause = "no case launched it" if sampler in self.pools else "found no call for it that is small enough"
                report.leave_unchecked(("variant", name), f"variant {name}: {cause}")

    def retry(self) -> None:
        """Try the case that failed last time, unless the declaration has changed so that it no longer fits."""
        case = failures.recall(self.declaration, self.fuzz_target)
        if case is None or not any(
            (s.variant.name, s.gradient) == (case.variant, case.gradient) and allows(s.narrowed, case.choices)
            for s in self.names
        ):
            return failures.forget(self.declaration, self.fuzz_target) if case and not self.options.narrowed else None
        try:
            finding = run_case(self.op, case, self.fuzz_target).finding
        except (KeyError, TypeError, ValueError, AttributeError):
            finding = None
        if finding and finding.kind != "refusal":
            self.failing, self.report.cases = (case, finding), 1
            raise _Stop
        failures.forget(self.declaration, self.fuzz_target)

    def draw_and_sweep(self) -> None:
        options = self.options
        for sampler in self.names:
            planned = sampler.planned() if self.is_full and sampler in self.main else []
            if pool := planned or list(filter(None, [sampler.take()])):
                self.pools[sampler] = self.compiled_ahead(pool)
        main = [sampler for sampler in self.main if sampler in self.pools]
        if not main:
            needs = "".join(f" It requires {why or condition}." for condition, why in self.declaration.requires_arch)
            raise ArgumentError(
                f"{self.report.op}: found no call that these variants take on {self.fuzz_target.arch}.{needs}"
            )
        total = options.examples or max(_EXAMPLES, _EXAMPLES_PER_VARIANT * len(main))
        left = math.inf if options.seconds and not options.examples else max(4, -(-total // len(main)))
        is_first = True
        while is_first or (left > 0 and time.monotonic() < self.deadline):
            examples = int(min(left, _CASES_PER_TURN if left >= 1.5 * _CASES_PER_TURN else left))
            if options.seconds is not None and is_first:
                examples = min(examples, _CASES_PER_COMPILE)  # reach every variant before the time is up
            left -= examples
            turns = [self.turn(sampler, examples, is_first) for sampler in main]
            subsets = [pool for sampler, pool in self.pools.items() if is_first and sampler not in main]
            turns += [(pool, _CASES_PER_SUBSET if self.is_full else 2) for pool in subsets]
            for pool, count in turns:
                self.explore(pool, count)
            is_first = False
            if not self.is_swept and (options.seconds or left <= 0):
                self.sweep(main)

    def turn(self, sampler: Sampler, examples: int, is_first: bool) -> _Turn:
        earlier = self.pools[sampler] if is_first else []
        pool = [sampler.on_any_gpu(at) for at in earlier if not at.is_empty] if self.is_full else list(earlier)
        count = max(round(examples / _CASES_PER_COMPILE) - len(pool), self.is_full or not pool)
        fresh = self.compiled_ahead([at for _ in range(count) if (at := sampler.take())])
        self.pools[sampler] = self.pools[sampler] + fresh
        pool += fresh
        least = min((at.sizes.work(at.sizes.start) for at in pool), default=0)
        return pool, examples if least < 4 * WORK else max(2, int(examples * 4 * WORK / least))

    def compiled_ahead(self, pool: list[Specialisation]) -> list[Specialisation]:
        """NVRTC lets other threads run, so kernels compile while earlier cases do."""
        if self.options.compile_ahead and settings.bundle_folder() is None:
            for at in pool:
                self.compiler.submit(compile_ahead, at.sizes.op, at.plan)
        return pool

    def explore(self, pool: list[Specialisation], examples: int) -> None:
        from hypothesis import Phase, Verbosity, errors, find, settings

        phases = (Phase.generate, Phase.shrink)
        chosen = settings(max_examples=examples, database=None, deadline=None, phases=phases, verbosity=Verbosity.quiet)
        rng = random.Random(f"{self.options.seed} {self.op.__name__} {len(self.seen)}")
        try:
            case = find(cases(self.op, pool), self.fails, settings=chosen, random=rng) if pool else None
        except errors.NoSuchExample:
            return
        if case is not None and (finding := self.seen[repr(case)]):
            self.failing = self.like_failing(case), finding
            raise _Stop

    def sweep(self, main: list[Sampler]) -> None:
        """Each stage for every variant before the next stage, since the early ones are cheaper."""
        labels = {sampler: f"variant {self.names[sampler]}: " * (len(self.main) > 1) for sampler in main}
        sweeps = [Sweep(self.op, self.pools[s], self.run_planned, self.report, labels[s]) for s in main]
        for stage in (Sweep.small_sizes, Sweep.extreme_values, Sweep.large_sizes, Sweep.far_ends):
            for sweep in sweeps:
                stage(sweep)
        self.is_swept = True

    def run_planned(self, at: Specialisation, case: Case, may_refuse: bool) -> Outcome:
        if time.monotonic() > self.deadline:
            raise _Stop
        case, outcome = self.try_fresh(case)
        if (finding := outcome.finding) and finding.kind == "refusal" and may_refuse:
            axis = max(case.sizes, key=case.sizes.__getitem__)
            self.report.note(("refused", axis), f"a call with {describe(case.sizes)} is refused: {finding.message}")
        elif finding:
            shrinks = self.options.shrink and finding.kind not in _FINAL and not case.far
            self.failing = shrink_sizes(self.op, at, case, finding, self.fuzz_target) if shrinks else (case, finding)
            raise _Stop
        return outcome

    def try_fresh(self, case: Case) -> tuple[Case, Outcome]:
        """A case that passes, and is the first to reach some line, is run again with rolled loops."""
        outcome = run_case(self.op, case, self.fuzz_target)
        tested = (backward_op(self.op, case.gradient) if case.gradient else self.op)._declaration
        self.report.count(case, outcome, f"{tested.declared_name}." if case.gradient and not self.is_backward else "")
        self.coverage.add(tested, outcome)
        if (
            self.fuzz_target.samples_simulator
            and self.is_full
            and outcome.launched
            and not (outcome.finding or case.long)
        ):
            case, outcome = self.also_simulated(case, outcome)
        rolls = self.is_full and settings.may_compile() and outcome.seconds < 2
        if outcome.finding or outcome.lacking or not rolls or outcome.lines <= self.lines_rolled:
            return case, outcome
        self.lines_rolled |= outcome.lines
        rolled = dataclasses.replace(case, rolled=True)
        outcome.finding = run_case(self.op, rolled, self.fuzz_target).finding
        return rolled if outcome.finding else case, outcome

    def also_simulated(self, case: Case, outcome: Outcome) -> tuple[Case, Outcome]:
        """Give the first cases of each variant to the simulator too."""
        self.simulated[case.variant, case.gradient] += 1
        if self.simulated[case.variant, case.gradient] > max(_FEWEST_SIMULATED, _EXAMPLES // len(self.main) ** 2):
            return case, outcome
        twin = dataclasses.replace(case, simulated=True)
        found = run_case(self.op, twin, self.fuzz_target)
        for key, text in found.notes.items():
            self.report.note(key, text)
        if found.lacking:
            self.report.leave_unchecked(found.lacking, f"races and stray reads: {found.lacking}")
        return twin, found

    def like_failing(self, case: Case) -> Case:
        """A fault that took rolled loops or the simulator to find takes them to shrink."""
        first = self.failing[0] if self.failing else case
        return dataclasses.replace(case, rolled=first.rolled, simulated=first.simulated)

    def fails(self, case: Case | None) -> bool:
        if time.monotonic() > self.deadline and self.report.cases:
            raise _Stop
        if case is None:
            return False
        key = repr(case)
        if key not in self.seen:
            if self.failing:
                case = self.like_failing(case)
                finding = run_case(self.op, case, self.fuzz_target).finding
            else:
                case, outcome = self.try_fresh(case)
                finding = outcome.finding
                self.deadline = time.monotonic() + SHRINK_SECONDS if finding else self.deadline
            self.seen[key] = finding
            if finding and (self.failing is None or bulk(case) <= bulk(self.failing[0])):
                self.failing = case, finding
            if finding and (finding.kind in _FINAL or not self.options.shrink):
                raise _Stop
        return self.seen[key] is not None
