"""The sizes at which a variant behaves in a new way, which drawn cases reach seldom or never."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opspec.spec.expr import Node, Size, evaluate, show, walk
from opspec.testing.sizes import WORK, Sizes
from opspec.testing.solver import Point, names

GPU_BYTES = 2**37  # what a large GPU holds
_RAGGED = 37
_SMALL, _FEW = 5, 64
_LONG = 2**18
_THRESHOLDS = ("minimum", "maximum", "<", "<=", ">", ">=", "==", "!=")


@dataclass(frozen=True)
class Goal:
    """Sizes that differ from `base` chiefly along `axis`.

    key: what is to be reached. It is the same in every specialisation of the variant.
    reason: for the report. A goal without one is tried only as far as it is cheap.
    exact: larger sizes do not serve in its place.
    """

    key: object
    axis: str
    sizes: Point
    base: Point
    reason: str = ""
    exact: bool = False
    caps_grid: bool = False


def bases(space: Sizes) -> list[Point]:
    """Where to start from: every Dim at 2, and at 1, or as near as is valid."""
    found = [space.solver.at_least(dict.fromkeys(space.ranges, size)) for size in (2, 1)]
    return [point for point in found if point is not None] or [{name: space.start[name] for name in space.ranges}]


def empty_and_single(space: Sizes) -> Iterator[Goal]:
    """Each axis in turn at 0 and at 1, or at the least that it takes, beside others that are not empty."""
    base = space.solver.at_least(dict.fromkeys(space.ranges, _SMALL)) or bases(space)[0]
    for name in space.ranges:
        for size in (0, 1):
            if (sizes := space.solver.at_least(base | {name: size}, [name])) is not None:
                yield Goal((name, size), name, sizes, base, exact=True)


def large(space: Sizes) -> Iterator[Goal]:
    yield from examples(space)
    yield from (thresholds := list(_thresholds(space)))
    yield from _crowded(space, thresholds)
    yield from _second_passes(space)
    for name, dim in space.solver.dims.items():
        base, top = bases(space)[0], _LONG + _RAGGED if dim.fuzz_max is None else dim.fuzz_max
        if (sizes := space.solver.at_most(base | {name: top}, name)) is not None:
            yield Goal((name, "long"), name, sizes, base)


def examples(space: Sizes) -> Iterator[Goal]:
    for name, size in space.op.example.items():
        if name in space.ranges:
            found = [
                (base, sizes) for base in bases(space) if (sizes := space.solver.at_least(base | {name: size}, [name]))
            ]
            for base, sizes in _lightest(space, found):
                yield Goal((name, "example"), name, sizes, base, "its example size", exact=True)


def _lightest(space: Sizes, options: list[tuple[Point, Point]]) -> list[tuple[Point, Point]]:
    """Of pairs of a base and sizes, the first that is light, or else the lightest. None if there are none."""
    return sorted(options, key=lambda option: max(space.work(option[1]), WORK))[:1]


def _thresholds(space: Sizes) -> Iterator[Goal]:
    """Both sides of the variant's own `when`, well past each cap on a grid, and past every other comparison."""
    variant = next(variant for variant in space.op.variants if variant.name == space.plan.variant)
    grids = [size for kernel in variant.kernels for size in kernel.grid]
    others = [*variant.expressions(), *(size for other in space.op.variants for size in (other.when, other.prefer))]
    seen = set[str]()
    for role, expressions in (("when", [variant.when]), ("grid", grids), ("other", others)):
        nodes = (part for size in expressions for part in walk(size) if isinstance(part, Node))
        for node in {id(node): node for node in nodes if node.op in _THRESHOLDS}.values():
            settled = space.settled(node)
            if not isinstance(settled, Node) or (text := show(settled)) in seen or "%" in text:
                continue
            seen.add(text)
            reason = f"past the threshold in {text}" if len(text) < 80 else "past a threshold in its declaration"
            crossings = list(_crossings(space, settled.args[0] - settled.args[1]))
            if role == "other":
                crossings = sorted(crossings, key=lambda found: space.work(found[0] | {found[1]: found[2]}))[:1]
            for base, name, past in crossings:
                further = past + _RAGGED + (past if role == "grid" and past < 2**20 else 0)
                if role == "when":
                    points = [space.solver.at_most(base | {name: past - 1}, name)]
                    points += [space.solver.at_least(base | {name: past}, [name])]
                else:
                    points = [space.solver.at_least(base | {name: further if past > _FEW else past}, [name])]
                for index, sizes in enumerate(points):
                    if sizes is not None and space.bytes(sizes) <= GPU_BYTES:
                        yield Goal((id(node), name, index), name, sizes, base, reason, role == "when", role == "grid")


def _crowded(space: Sizes, thresholds: list[Goal]) -> Iterator[Goal]:
    """Each tiled axis several tiles long, while another is past a small cap on the grid, as of one block to an SM."""
    capped = [goal for goal in thresholds if goal.caps_grid and goal.sizes[goal.axis] <= _FEW]
    for name, span in space.ranges.items():
        others = [goal for goal in capped if goal.axis != name]
        if others and span.values[-1] > _FEW:
            base = max(others, key=lambda goal: space.work(goal.sizes)).sizes
            sizes = space.solver.at_least(base | {name: span.values[-1]}, [name])
            if sizes is not None:
                yield Goal((name, "crowded"), name, sizes, base, "with the grid past its cap")


def _crossings(space: Sizes, difference: Size) -> Iterator[tuple[Point, str, int]]:
    """For each axis, a base and the least size from which `difference` has the other sign."""

    def sign(point: Point) -> int:
        try:
            value = evaluate(difference, point)
        except ZeroDivisionError:
            return 0
        return (value > 0) - (value < 0)

    def cross(base: Point, name: str) -> tuple[Point, Point] | None:
        before = sign(base)
        past = space.solver.first(name, base, lambda point: sign(point) not in (0, before))
        return None if past is None else (base, base | {name: past})

    solver, axes = space.solver, sorted(names(difference) & space.ranges.keys())
    if len(axes) != len(names(difference)):
        return
    starts = bases(space)
    for name in axes:
        capped = {axis: solver.limit(axis) for axis in axes if axis != name and solver.dims[axis].limit is not None}
        found = [crossing for base in starts if (crossing := cross(base, name))]
        if not found and capped and space.work(starts[0] | capped) < 2**24:
            found = list(filter(None, [cross(starts[0] | capped, name)]))
        for base, sizes in _lightest(space, found):
            yield base, name, sizes[name]


def _second_passes(space: Sizes) -> Iterator[Goal]:
    """Sizes at which an axis of a scratch array, such as one of partial sums, is longer than a block."""
    variant, base = next(v for v in space.op.variants if v.name == space.plan.variant), bases(space)[0]
    block = max(math.prod(evaluate(space.settled(size), base) for size in kernel.block) for kernel in variant.kernels)
    counts = [(size, len(tensor.shape) == 1) for tensor in variant.scratch.values() for size in tensor.sizes]
    if len(variant.kernels) > 1 or any(tensor.fill is not None for tensor in space.op.outputs.values()):
        counts += [(kernel.grid[0], False) for kernel in variant.kernels[:1]]
    for size, alone in counts:
        for factor in _factors(size):
            needed = alone or (isinstance(factor, Node) and factor.op in ("ceil_div", "//"))
            for blocks in (1, 4):
                reason = "where a second pass has more than one block's work" if needed and blocks == 1 else ""
                for start, name, past in _crossings(space, space.settled(factor) - blocks * block):
                    sizes = space.solver.at_least(start | {name: past + past // 8}, [name])
                    if sizes is not None and evaluate(space.settled(factor), sizes) > block:
                        yield Goal((id(factor), name, "pass", blocks), name, sizes, start, reason)


def _factors(size: Size) -> list[Size]:
    if isinstance(size, Node) and size.op == "*":
        return [factor for part in size.args for factor in _factors(part)]
    return [size]
