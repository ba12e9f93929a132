"""The sizes that are worth trying, and a search for the nearest ones that an op and its variant accept."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opspec.codegen.architecture import capability, shared_limit
from opspec.codegen.lowering.choices import Choices, facts, format_of, is_set
from opspec.codegen.lowering.plan import LIST_CAPACITY, Plan
from opspec.spec.declaration import Declaration
from opspec.spec.domains import Indices, Offsets
from opspec.spec.expr import Node, Size, Symbol, conjuncts, evaluate, show, substitute, where
from opspec.spec.symbols import Dim
from opspec.testing.solver import Solver, holds, names

WORK = 1 << 18  # the elements, threads and (in 32s) operations of one case
MOST_WORK = 1 << 27  # a larger case takes gigabytes to check
_WARP = 32
_LARGEST = 1 << 16
_SEARCH_STEPS = 20_000
_DIVISIONS_AND_COMPARISONS = ("ceil_div", "//", "%", "<", "<=", ">", ">=", "==", "minimum", "maximum")


def edges(dim: Dim, expressions: Iterable[Size]) -> set[int]:
    """The Dim's stated edges, and the numbers that it is divided by or compared with."""
    found, roots, visited = set(dim.edges), list(expressions), dict[int, bool]()

    def visit(size: Size) -> bool:
        """Whether it mentions the Dim."""
        if not isinstance(size, Node):
            return isinstance(size, Symbol) and size.name == dim.name
        if id(size) not in visited:
            visited[id(size)] = sum(map(visit, size.args)) > 0
            if visited[id(size)] and size.op in _DIVISIONS_AND_COMPARISONS:
                for number, other in (size.args, size.args[::-1]):
                    if isinstance(number, int):
                        product = other.args if isinstance(other, Node) and other.op == "*" else ()
                        found.add(number // max(1, math.prod(factor for factor in product if isinstance(factor, int))))
        return visited[id(size)]

    for root in roots:
        visit(root)
    return {edge for edge in found if 1 < edge <= _LARGEST}


class Range:
    """The values of one Dim, from `start` on, that the conditions on it alone allow, in order."""

    def __init__(
        self, dim: Dim, tiles: set[int], conditions: Sequence[Size], hints: Iterable[int] = (), start: int = 0
    ) -> None:
        def allowed(top: int) -> list[int]:
            first = -(-max(dim.min, start) // dim.multiple_of) * dim.multiple_of
            span = range(first, min(top, top if dim.limit is None else dim.limit) + 1, dim.multiple_of)
            return [n for n in span if all(holds(condition, {dim.name: n}) for condition in own)]

        own = [condition for condition in conditions if names(condition) == {dim.name}]
        usual = max(70, min(3 * max(tiles or hints, default=0) + 2, 8200), 3 * dim.multiple_of, 2 * dim.min)
        self.values = allowed(start + min(usual, 8200) if start else usual if dim.fuzz_max is None else dim.fuzz_max)
        if not any(self.values):  # the variant starts beyond what the Dim advises: take its smallest sizes
            beyond = allowed(2 * max(usual, *tiles, 0))
            self.values = [n for n in beyond if n <= 1.25 * next(filter(None, beyond), 0) + 8]
        self.rare: list[int] = []
        self.positive = [n for n in self.values if n] or self.values
        # Repeats are weights: the Dim's own tiles count for more than the warp and the block.
        centres = [k * tile for tile in tiles for k in (1, 1, 1, 2, 2, 3)]
        centres += [k * tile for tile in {*hints, _WARP} - tiles for k in (1, 2)]
        top = self.values[-1] if self.values else 0
        around = [1, top, top, *(centre + step for centre in centres for step in (-1, 0, 1))]
        self.edges = sorted(next(self.near(n)) for n in around if 0 < n <= top) or self.values

    def near(self, wish: int) -> Iterator[int]:
        """All values, nearest first; 0 comes last unless it is wished for."""
        if wish in self.rare or wish == self.values[0]:
            yield wish
        split = bisect.bisect_left(self.positive, wish)
        for pair in itertools.zip_longest(self.positive[split:], reversed(self.positive[:split])):
            yield from (n for n in pair if n is not None)
        if wish and self.values[0] == 0:
            yield 0


def domain_conditions(op: Declaration, choices: Choices) -> Iterator[Size]:
    """What the sizes must satisfy for the inputs' domains not to be empty."""
    for name, tensor in op.tensors.items():
        if choices.get(name, True):
            count, domain = math.prod(tensor.sizes), tensor.values
            if isinstance(domain, Indices) and not domain.stray:
                yield domain.below >= count if domain.distinct else (count == 0) | (domain.below > 0)
            elif isinstance(domain, Offsets) and tensor.sizes:
                yield (tensor.sizes[-1] > 1) | (domain.end == 0)
    for tensor in (*op.tensors.values(), *op.outputs.values()):
        yield from (size >= 0 for size in tensor.sizes if isinstance(size, Node))


def _dense_strides(op: Declaration) -> dict[str, Size]:
    return {
        f"{name}_stride{axis}": where(tensor.sizes[axis] > 1, math.prod(tensor.sizes[axis + 1 :]), 0)
        for name, tensor in op.tensors.items()
        for axis in tensor.strides
    }


class Sizes:
    """The dynamic Dims of one plan."""

    def __init__(self, op: Declaration, plan: Plan, sm_count: int) -> None:
        self.op, self.plan = op, plan
        dims = {name: dim for name, dim in op.dims.items() if not dim.static}
        self.unset = {name: 1 for name in dims if not is_set(op, name, plan.choices)}
        known = {name: param.default for name, param in op.params.items()} | facts(op, plan.choices) | self.unset
        known |= {"SM_COUNT": sm_count, "ARCH": capability(plan.arch), "SHARED_LIMIT": shared_limit(plan.arch)}
        addresses = {f"{name}.address": 0 for name in (*op.tensors, *op.outputs)}
        self._layout, self._known, settled = _dense_strides(op) | addresses, known, self.settled
        stated = (plan.when, *(condition for condition, _ in op.requires), *domain_conditions(op, plan.choices))
        parts = (part for condition in stated for part in conjuncts(substitute(condition, known)))
        # Layouts see to addresses.
        self.conditions = [settled(part) for part in parts if not names(part) & addresses.keys()]
        grids = [[settled(size) for size in kernel.grid] for kernel in plan.kernels]
        blocks = [[settled(size) for size in kernel.block] for kernel in plan.kernels]
        arrays = [t for name, t in {**op.tensors, **op.outputs}.items() if plan.choices.get(name, True)]
        shapes = [[settled(size) for size in tensor.sizes] for tensor in arrays]
        self._arrays = [(math.prod(s), format_of(t.dtype, plan.choices)) for s, t in zip(shapes, arrays, strict=True)]
        self._arrays += [(settled(scratch.count), scratch.format) for scratch in plan.scratch]
        self._products = shapes + [[*grid, *block] for grid, block in zip(grids, blocks, strict=True)]
        self._products += [[0 if op.flops is None else settled(op.flops // _WARP)]]
        shown = [*self.conditions, *itertools.chain(*self._products[:-1]), *(settled(s.count) for s in plan.scratch)]
        shown += [settled(parameter.size) for kernel in plan.kernels for parameter in kernel.parameters]
        hints = {size for block in blocks for size in block if isinstance(size, int) and size > 1}
        self.ranges = {
            name: Range(dim, edges(dim, shown), self.conditions, hints)
            for name, dim in dims.items()
            if name not in self.unset
        }
        if op.list_input is not None:  # a list that takes two launches
            count = show(op.tensors[op.list_input].sizes[0])
            self.ranges[count].rare = [n for n in (LIST_CAPACITY + 2,) if not op.dims[count].objection(n)]
        self.solver = Solver({name: dims[name] for name in self.ranges}, self.conditions, self.work)
        self.budget, self.smallest = math.inf, None
        if not all(condition for condition in self.conditions if isinstance(condition, int)):
            return
        if all(span.values for span in self.ranges.values()):
            self.smallest = self.nearest(dict.fromkeys(self.ranges, 1))
        if self.smallest is None and (point := self.solver.at_least(dict.fromkeys(self.ranges, 1))) is not None:
            self.smallest = point | self.unset  # the variant is for large sizes only
            for name, span in self.ranges.items():
                if point[name] not in span.values:
                    self.ranges[name] = Range(dims[name], edges(dims[name], shown), self.conditions, hints, point[name])
        if self.smallest is not None:
            least = self.work(self.smallest)
            self.budget = WORK + min(6 * least, least + 8 * WORK)

    @property
    def start(self) -> dict[str, int]:
        """The smallest valid sizes, of a plan that has some."""
        assert self.smallest is not None
        return self.smallest

    def settled(self, size: Size) -> Size:
        """In the dynamic Dims alone, for arrays that are dense and aligned."""
        return substitute(substitute(size, self._layout), self._known)

    def bytes(self, sizes: Mapping[str, int]) -> float:
        try:
            return sum(evaluate(count, sizes) * format.size for count, format in self._arrays)
        except ZeroDivisionError:
            return math.inf

    def longest_along(self, name: str, sizes: Mapping[str, int]) -> int:
        """The elements of the largest array whose size depends on this Dim."""
        return max((evaluate(count, sizes) for count, _ in self._arrays if name in names(count)), default=0)

    def work(self, sizes: Mapping[str, int]) -> float:
        try:
            return sum(math.prod(evaluate(size, sizes) for size in product) for product in self._products)
        except ZeroDivisionError:
            return math.inf

    def nearest(self, wishes: Mapping[str, int], least: int = 1) -> dict[str, int] | None:
        """Valid sizes within the budget. The earlier a Dim comes in `wishes`, the closer it gets to its wish.

        Room is kept for each later Dim to be `least`.
        """
        order = list(wishes)
        due = [
            [c for c in self.conditions if name in names(c) and names(c) <= {*order[: i + 1]}]
            for i, name in enumerate(order)
        ]
        floor = {name: next(self.ranges[name].near(max(1, min(least, wishes[name])))) for name in order}
        steps = itertools.count()

        def extend(chosen: dict[str, int]) -> dict[str, int] | None:
            if len(chosen) == len(order):
                return chosen
            name, wish = order[len(chosen)], wishes[order[len(chosen)]]
            while wish > floor[name] and self.work(floor | chosen | {name: wish}) > self.budget:
                wish = max(floor[name], wish * 2 // 3)
            for value in self.ranges[name].near(wish):
                trial = chosen | {name: value}
                if next(steps) > _SEARCH_STEPS:
                    return None
                if all(holds(condition, trial) for condition in due[len(chosen)]):
                    fits = self.work(floor | trial) <= 2 * self.budget
                    if fits and (found := extend(trial)) is not None:
                        return found
            return None

        found = extend({})
        return None if found is None else {name: found[name] for name in self.ranges} | self.unset
