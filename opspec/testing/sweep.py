"""The planned cases of one variant, which every full run has, whatever its seed."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opspec.codegen.lowering.choices import describe, format_of
from opspec.operation import Operation
from opspec.testing import far_sizes, regimes
from opspec.testing.cases import Case
from opspec.testing.regimes import Goal
from opspec.testing.report import Report
from opspec.testing.sizes import MOST_WORK, WORK
from opspec.testing.solver import Point
from opspec.testing.specialisations import Specialisation
from opspec.testing.strategies import fitted
from opspec.testing.trial import Outcome
from opspec.testing.values import LARGE_LEVELS, can_be_large, can_be_nonfinite, can_be_small

# Runs a case. A failure ends the search, unless the last argument allows the call to be refused.
Run = Callable[[Specialisation, Case, bool], Outcome]

_REQUIRED_SECONDS = 30.0  # the most that a case is expected to take, where the declaration calls for it
_OPTIONAL_SECONDS = 0.5  # and where it does not
_GROWTH = 4
_NONFINITE_LEVELS = (0, 1, 2, 3, 4, 15, 16, 17)
_MOST_REPEATS = 3


@dataclasses.dataclass
class _Climb:
    """The sizes that have run along one axis, in rising order, and the seconds that each took."""

    sizes: list[int] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    top: Point | None = None

    def is_affordable(self, size: int, limit: float) -> bool:
        if not self.sizes or size <= self.sizes[-1]:
            return True
        growth, last = size / self.sizes[-1], self.seconds[-1]
        if len(self.sizes) < 2:
            return last * growth <= 4 * limit  # most of a small case's time does not grow
        before = max(self.seconds[-2], 1e-3)
        power = max(1.0, math.log(max(last, before) / before, max(2, self.sizes[-1] / self.sizes[-2])))
        # A reference whose time grows faster than its size may need memory that does too.
        return before + max(last - before, last / 4) * growth**power <= (limit if power < 1.5 else min(limit, 5))


class Sweep:
    """`pool` starts with the specialisation that is to run most of the cases."""

    def __init__(self, op: Operation, pool: Sequence[Specialisation], run: Run, report: Report, label: str) -> None:
        self.op, self.pool, self.run, self.report, self.label = op, pool, run, report, label
        self.reached = set[object]()

    def case(self, at: Specialisation, sizes: Point, **fields: Any) -> Case:
        fields.setdefault("seed", self.report.seed % 1024)
        sizes = sizes | at.sizes.unset
        return Case(at.plan.variant, at.plan.choices, sizes, sm_count=at.sm_count, gradient=at.gradient, **fields)

    def attempt(self, at: Specialisation, sizes: Point, may_refuse: bool = False, **fields: Any) -> Outcome:
        case = fitted(self.op, at.plan, self.case(at, sizes, **fields))
        return Outcome() if case is None else self.run(at, case, may_refuse)

    def new(self, goals: Iterator[Goal]) -> list[Goal]:
        found = {goal.key: goal for goal in goals if goal.key not in self.reached}
        self.reached |= found.keys()
        return list(found.values())

    def small_sizes(self) -> None:
        for at in self.pool:
            light = at.sizes.work(at.sizes.start) <= 8 * WORK
            goals = self.new(regimes.empty_and_single(at.sizes))
            points = [regimes.bases(at.sizes)[0]] * light + [goal.sizes for goal in goals]
            for sizes in {tuple(point.values()): point for point in points}.values():
                if at.sizes.work(sizes) <= MOST_WORK:
                    self.attempt(at, sizes)

    def extreme_values(self) -> None:
        """In one specialisation for each dtype of each input."""
        tried = set[object]()
        for at in (at for at in self.pool if at.sizes.work(at.sizes.start) <= WORK and not at.is_empty):
            choices, space = at.plan.choices, at.sizes
            inputs = {
                n: (t.values, format_of(t.dtype, choices)) for n, t in space.op.tensors.items() if choices.get(n, 1)
            }
            if (formats := {format for _, format in inputs.values()}) <= tried:
                continue
            tried |= formats
            sizes = space.nearest(dict.fromkeys(reversed(space.ranges), 7), least=2) or space.start
            if not at.gradient and any(can_be_large(*kind) for kind in inputs.values()):
                for level in range(LARGE_LEVELS):
                    self.attempt(at, sizes, data="large", seed=level + LARGE_LEVELS * (level % 5 == 2))
            if any(can_be_small(*kind) for kind in inputs.values()):
                longer = space.nearest(dict.fromkeys(reversed(space.ranges), 13), least=2) or sizes
                self.attempt(at, longer, data="halves")
                if not at.gradient:
                    self.attempt(at, sizes, data="small")
            if any(can_be_nonfinite(*kind) for kind in inputs.values()):
                for level in _NONFINITE_LEVELS:
                    self.attempt(at, sizes, data="nonfinite", seed=level)

    def large_sizes(self) -> None:
        # Where the second specialisation is as light as the first, it has the options off, and takes a share.
        twins = [at for at in self.pool[1:2] if at.sizes.op.switches and at.static_sizes == self.pool[0].static_sizes]
        for at, goals in (*((at, regimes.examples) for at in twins), *((at, regimes.large) for at in self.pool)):
            climbs: dict[object, _Climb] = {}
            for goal in _pruned(self.new(goals(at.sizes))) if not at.is_empty else ():
                climb = climbs.setdefault((goal.axis, *goal.base.values()), _Climb())
                if not self.reach(at, goal, climb) and goal.reason:
                    got = f"stopped at {climb.sizes[-1]}" if climb.sizes else "did not start"
                    self.report.leave_unchecked(
                        (self.label, goal.axis),
                        f"{self.label}{goal.axis}={goal.sizes[goal.axis]}, {goal.reason}, would take too long: {got}",
                    )
            for climb in climbs.values():
                if climb.top is not None and climb.seconds[-1] < _OPTIONAL_SECONDS / 2:
                    self.repeat(at, climb.top)

    def reach(self, at: Specialisation, goal: Goal, climb: _Climb) -> bool:
        """Go up to the goal in steps, each only if those before it show that it will be quick enough."""
        space, axis, target = at.sizes, goal.axis, goal.sizes[goal.axis]
        limit, drawn = _REQUIRED_SECONDS if goal.reason else _OPTIONAL_SECONDS, space.ranges[axis].values[-1]
        start = max([min(drawn, 256), goal.base[axis], *climb.sizes[-1:]])
        steps = [target // _GROWTH**k for k in range(20, 0, -1) if target // _GROWTH**k > 1.5 * start]
        for size in (*steps, target):
            sizes = goal.sizes if size == target else space.solver.at_least(goal.base | {axis: size}, [axis])
            if sizes is None:
                continue
            hopeless = climb.sizes and climb.seconds[-1] > 1 and not climb.is_affordable(target, 2 * limit)
            if hopeless or space.work(sizes) > MOST_WORK or not climb.is_affordable(size, limit):
                return False
            may_refuse = goal.key != (axis, "example") or size != target
            if may_refuse and not far_sizes.is_launchable(space, sizes):
                return True
            data = "skewed" if size == target or len(climb.sizes) % 2 else "unit"
            outcome = self.attempt(at, sizes, may_refuse, data=data, long=True)
            if outcome.finding or outcome.lacking:
                return True
            if not climb.sizes or sizes[axis] > climb.sizes[-1]:
                climb.sizes.append(sizes[axis])
                climb.seconds.append(outcome.seconds)
                climb.top = sizes
        return True

    def repeat(self, done: Specialisation, sizes: Point) -> None:
        """Run sizes that were cheap in some other specialisations too."""
        others = {str(at.plan): at for at in self.pool if at.sizes.ranges.keys() == sizes.keys()}
        others.pop(str(done.plan), None)
        for at in list(others.values())[::-1][:_MOST_REPEATS]:
            valid = at.sizes.solver.at_least(sizes, sizes)
            if (
                valid
                and at.sizes.work(valid) <= 2 * done.sizes.work(sizes)
                and far_sizes.is_launchable(at.sizes, valid)
            ):
                self.attempt(at, valid, True, data="skewed", long=True)

    def far_ends(self) -> None:
        """In the first specialisation, and in the one whose static Dims are largest, where an axis is first to fail."""
        widest = max(self.pool, key=lambda at: math.prod(at.static_sizes))
        for at in dict.fromkeys((self.pool[0], widest)):
            for axis, text in far_sizes.refusals(at.sizes):
                self.report.note(("refused", axis), f"{self.label}{text}")
            points = [sizes for elements in (2**31, 2**32) for sizes in far_sizes.far(at.sizes, elements, 2**62)]
            if at is not self.pool[0]:
                points = points[-len(at.sizes.ranges) :]
            if any(self.is_refused_far(at, sizes) for sizes in {tuple(p.values()): p for p in points}.values()):
                for sizes in far_sizes.far(at.sizes, 2**32, far_sizes.MATRIX_AXIS):
                    self.is_refused_far(at, sizes)

    def is_refused_far(self, at: Specialisation, sizes: Point) -> bool:
        outcome = self.run(at, self.case(at, sizes, data="ties", far=True), True)
        if outcome.lacking:
            self.report.leave_unchecked("far", f"32-bit overflow, with {describe(sizes)}: {outcome.lacking}")
        return outcome.finding is not None


def _pruned(goals: list[Goal]) -> list[Goal]:
    """In rising order, without those that a slightly larger one serves."""
    kept: list[Goal] = []
    for goal in sorted(goals, key=lambda goal: (-goal.sizes[goal.axis], not goal.reason)):
        larger = (other for other in kept if (other.axis, other.base) == (goal.axis, goal.base))
        served = (o for o in larger if (o.reason or not goal.reason) and o.sizes[o.axis] < 2 * goal.sizes[goal.axis])
        if not any(other.sizes == goal.sizes or not goal.exact for other in served):
            kept.append(goal)
    return kept[::-1]
