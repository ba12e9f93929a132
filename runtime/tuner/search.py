"""Find the fastest variant and Params that agree with the reference, for one call."""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opspec.codegen.lowering.choices import Choice, Choices, describe
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.specialisation import plans
from opspec.codegen.lowering.tuned import Winner
from opspec.errors import ArgumentError, CompileError, DeviceError, Error, KernelFault
from opspec.runtime import settings
from opspec.runtime.call.runner import Runner
from opspec.runtime.call.selection import Selector
from opspec.runtime.oracle import Oracle
from opspec.runtime.store import registry, tuning
from opspec.runtime.tuner.workbench import Workbench
from opspec.spec.compare import Results
from opspec.spec.expr import evaluate
from opspec.spec.kernels import Variant

_EXHAUSTIVE = 32  # a variant with more combinations is searched one Param at a time
_AXIS_CAP = 4096  # the default bound grows with the longest axis, and at millions of elements would pass anything
_NOISE_SHARE, _NOISE_MICROSECONDS = 0.03, 0.3


@dataclass(frozen=True)
class Candidate:
    """`pins` are the arguments for `specialize`. One that was discarded has a `problem` and no time."""

    pins: Choices
    microseconds: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Tuning:
    """The result of a search. `default` is what the declaration alone would choose."""

    best: Candidate
    default: Candidate
    candidates: tuple[Candidate, ...]
    entry: Winner

    def __str__(self) -> str:
        return f"{self.entry.op}: {describe(self.best.pins)}: {self.entry.note}"


def save(result: Tuning, path: Path | None = None) -> None:
    """Calls in this process use it from now on."""
    try:
        tuning.save(path or settings.tuning_file(), result.entry)
    except Error as error:
        raise Error(f"{error} OPSPEC_TUNING can name another file. The result, not saved, was:\n{result}") from None
    for runner in list(Runner.living):
        if runner.op.declared_name == result.entry.op:
            runner.forget()


class Search:
    """`narrowed` limits the variants and Params that are tried."""

    def __init__(self, bench: Workbench, narrowed: Mapping[str, Sequence[Choice]]) -> None:
        self.bench, self.op, self.narrowed = bench, bench.call.op, narrowed
        self.choices, self.values = bench.call.match.choices, bench.call.values | {"SM_COUNT": bench.sm_count}
        self.oracle = Oracle(bench.call, _AXIS_CAP)
        self.tried: dict[str, Candidate] = {}
        self._verdicts: dict[bytes, str | None] = {}
        self._first: tuple[Choices, Results] | None = None

    def run(self) -> Tuning:
        declared = plans(self.op, self.choices, self.bench.arch)
        first = next(
            plan for plan in declared if evaluate(plan.when, self.values) and evaluate(plan.prefer, self.values)
        )
        pins = {name: value for name, value in first.settings.items() if name not in self.choices}
        variants = {v.name: v for v in self.op.variants if v.name in self.narrowed.get("variant", [v.name])}
        self._try([pins, *(opening for variant in variants.values() for opening in self._openings(variant))])
        best = self._fastest()
        while self._try(list(self._neighbours(best.pins))):
            best = self._fastest()
        default = self.tried[describe(pins)]
        if default.microseconds is not None and best is not default and self._is_allowed(default):
            best, default = self._rematch(best, default)
        return Tuning(best, default, tuple(self.tried.values()), self._entry(best, default))

    def _options(self, name: str) -> Sequence[Choice]:
        return self.narrowed.get(name, self.op.params[name].values)

    def _openings(self, variant: Variant) -> Iterator[Choices]:
        params = self.op.params_of(variant)
        options = [self._options(name) for name in params]
        if math.prod(map(len, options)) <= _EXHAUSTIVE:
            for values in itertools.product(*options):
                yield {"variant": variant.name, **dict(zip(params, values, strict=True))}
        else:
            start = {n: p.default if p.default in self._options(n) else self._options(n)[0] for n, p in params.items()}
            yield from self._neighbours({"variant": variant.name, **start})

    def _neighbours(self, pins: Choices) -> Iterator[Choices]:
        return ({**pins, name: value} for name in pins if name != "variant" for value in self._options(name))

    def _is_allowed(self, candidate: Candidate) -> bool:
        return all(value in self.narrowed.get(name, [value]) for name, value in candidate.pins.items())

    def _fastest(self) -> Candidate:
        allowed = list(filter(self._is_allowed, self.tried.values()))
        if timed := [candidate for candidate in allowed if candidate.microseconds is not None]:
            return min(timed, key=lambda candidate: candidate.microseconds or 0)
        if not allowed:
            raise ArgumentError("none of the variants that were asked for can take this call.")
        problems = "".join(f"\n  {describe(candidate.pins)}: {candidate.problem}" for candidate in allowed[:5])
        raise KernelFault(f"no candidate passed, so nothing is saved.{problems}")

    def _try(self, wanted: Sequence[Choices]) -> bool:
        """Check and time those that are new and can take the call. Return whether there were any."""
        fresh = {
            describe(pins): (pins, plan)
            for pins in wanted
            for plan in plans(self.op, self.choices, self.bench.arch, pins)
            if describe(pins) not in self.tried and evaluate(plan.when, self.values)
        }
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            list(pool.map(self._compile, (plan for _, plan in fresh.values())))
        finally:
            pool.shutdown(cancel_futures=True)
        problems = {key: self._problem(pins) for key, (pins, _) in fresh.items()}
        for key, (pins, _) in fresh.items():
            self.tried[key] = Candidate(pins, problem=problems[key]) if problems[key] else self._timed(pins)
        return bool(fresh)

    def _compile(self, plan: Plan) -> None:
        with contextlib.suppress(CompileError):  # running it will say so
            for kernel in plan.kernels:
                registry.current().binary(plan, kernel, self.op.folder)

    def _timed(self, pins: Choices) -> Candidate:
        return Candidate(pins, self.bench.time(Selector(self.op, pins, serving=False)))

    def _problem(self, pins: Choices) -> str | None:
        try:
            results = self.bench.run(Selector(self.op, pins, serving=False))
        except Error as error:
            try:
                self.bench.check_health()
            except DeviceError:
                raise KernelFault(
                    f"{describe(pins)} faulted on the GPU, and this process cannot use it again: {error}\n"
                    "`opspec fuzz --backend sim` can find the line."
                ) from None
            return f"{type(error).__name__}: {error}"
        digest = hashlib.sha256()  # most candidates give the same bits, which need judging only once
        for result in results.values():
            digest.update(np.ascontiguousarray(result).reshape(-1).view(np.uint8).data)
        if digest.digest() not in self._verdicts:
            self._verdicts[digest.digest()] = self.oracle.judge(results).objection or self._disagreement(pins, results)
        return self._verdicts[digest.digest()]

    def _disagreement(self, pins: Choices, results: Results) -> str | None:
        """With no reference, the first candidate that ran stands in for it. That is the default, unless it failed."""
        if self.oracle.expected is not None:
            return None
        self._first = first_pins, first = self._first or (pins, results)
        mismatch = self.oracle.compare_kernels(results, first)
        return mismatch and f"it differs from {describe(first_pins)}, and the op has no reference: {mismatch}"

    def _rematch(self, best: Candidate, default: Candidate) -> tuple[Candidate, Candidate]:
        """The least of many noisy times is too low. The default stays unless it loses again, by more than noise."""
        rounds = [[self._timed(candidate.pins).microseconds or 0 for candidate in (best, default)] for _ in range(3)]
        ours, theirs = (float(time) for time in np.median(rounds, axis=0))
        best, default = Candidate(best.pins, ours), Candidate(default.pins, theirs)
        return best if theirs - ours > max(_NOISE_SHARE * theirs, _NOISE_MICROSECONDS) else default, default

    def _entry(self, best: Candidate, default: Candidate) -> Winner:
        sizes = {name: size for name, size in self.bench.call.match.sizes.items() if name not in self.choices}
        against = "was discarded" if default.microseconds is None else f"took {default.microseconds:.1f} us"
        versus = "the default" if best is default else f"the default {against}"
        return Winner(
            self.op.name,
            self.bench.arch,
            self.bench.sm_count,
            dict(self.choices),
            {name: tuning.size_class(size) for name, size in sizes.items()},
            str(default.pins["variant"]),
            dict(best.pins),
            f"{best.microseconds:.1f} us ({versus}) on {self.bench.card} at {describe(sizes) or 'its one size'}",
        )
