"""Shrink a planned case, which Hypothesis did not draw and so cannot shrink."""

import dataclasses
import math
import time

from opspec.operation import Operation
from opspec.testing.cases import Case
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.specialisations import Specialisation
from opspec.testing.strategies import fitted
from opspec.testing.trial import Finding, run_case

SHRINK_SECONDS = 10.0


def bulk(case: Case) -> tuple[int, int]:
    return math.prod(size + 1 for size in case.sizes.values()), len(case.layouts)


def shrink_sizes(
    op: Operation, at: Specialisation, case: Case, finding: Finding, fuzz_target: FuzzTarget
) -> tuple[Case, Finding]:
    """Bisect each axis, the longest first, for the least size that still fails in the same way."""
    deadline, space = time.monotonic() + SHRINK_SECONDS / 2, at.sizes
    for axis in sorted(space.ranges, key=lambda name: -case.sizes[name]):
        low, high = 0, case.sizes[axis]
        while high - low > 1 and time.monotonic() < deadline:
            middle = (low + high) // 2
            sizes = space.solver.at_least({name: case.sizes[name] for name in space.ranges} | {axis: middle}, [axis])
            smaller = sizes and fitted(op, at.plan, dataclasses.replace(case, sizes=sizes | space.unset))
            found = run_case(op, smaller, fuzz_target).finding if smaller and bulk(smaller) < bulk(case) else None
            if smaller and found and found.kind == finding.kind:
                case, finding, high = smaller, found, middle
            else:
                low = middle
    return case, finding
