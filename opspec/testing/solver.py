"""Search for valid sizes at any scale. Listing a Dim's values, as sizes.py does, reaches only small ones."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from opspec.spec.expr import Size, evaluate, symbols, walk
from opspec.spec.symbols import Dim

Point = dict[str, int]

_FARTHEST = 2**36
_REPAIRS = 8
_NEIGHBOURS = 300


def holds(condition: Size, values: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, values))
    except ZeroDivisionError:
        return False


def names(size: Size) -> set[str]:
    return {symbol.name for symbol in symbols(size)}


def first(is_past: Callable[[int], bool], start: int, limit: int) -> int | None:
    """The least number above `start`, and at most `limit`, that is past a threshold: by doubling, then halving."""
    low, high = start, start
    while high == start or not is_past(high):
        if high >= limit:
            return None
        low, high = high, min(2 * high + 1, limit)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return high


class Solver:
    """`conditions` mention only `dims`. `cost` chooses between valid sizes."""

    def __init__(self, dims: Mapping[str, Dim], conditions: Sequence[Size], cost: Callable[[Point], float]) -> None:
        self.dims, self.conditions, self.cost = dims, conditions, cost

    def limit(self, name: str) -> int:
        dim = self.dims[name]
        return (_FARTHEST if dim.limit is None else dim.limit) // dim.multiple_of * dim.multiple_of

    def allowed(self, name: str, wish: int) -> int:
        """The least value from `wish` on that the Dim takes, or else its largest."""
        dim = self.dims[name]
        return min(-(-max(wish, dim.min) // dim.multiple_of) * dim.multiple_of, self.limit(name))

    def first(self, name: str, point: Point, is_past: Callable[[Point], bool]) -> int | None:
        found = first(lambda value: is_past(point | {name: value}), point[name], self.limit(name))
        return None if found is None else self.allowed(name, found)

    def at_least(self, point: Point, kept: Collection[str] = ()) -> Point | None:
        """Valid sizes near `point`. Those in `kept` move only if they must, and then are only rounded up."""
        point = {name: self.allowed(name, value) for name, value in point.items()}
        for _ in range(_REPAIRS):
            if not (failing := self._failing(point)):
                return point
            moves = [move for move in self._moves(failing[0], point, kept) if holds(failing[0], move)]
            if not moves:
                return None
            point = min(moves, key=lambda p: (sum(p[n] != point[n] for n in kept), len(self._failing(p)), self.cost(p)))
        return None

    def at_most(self, point: Point, name: str) -> Point | None:
        """Valid sizes in which `name` is at its value in `point`, or a little below."""
        step, top = self.dims[name].multiple_of, min(point[name], self.limit(name))
        rounded = [top // unit * unit for unit in (2**power * step for power in range(13))]
        for value in sorted({*range(rounded[0], max(top - _NEIGHBOURS, 0), -step), *rounded}, reverse=True):
            if value >= max(1, self.dims[name].min) and not self._failing(point | {name: value}):
                return point | {name: value}
        found = self.at_least(point | {name: rounded[0]}, [name])
        return found if found and found[name] <= top else None

    def _failing(self, point: Point) -> list[Size]:
        return [condition for condition in self.conditions if not holds(condition, point)]

    def _moves(self, condition: Size, point: Point, kept: Collection[str]) -> Iterator[Point]:
        involved = sorted(names(condition))
        numbers = {part for part in walk(condition) if isinstance(part, int) and part > 0}
        numbers |= {point[name] for name in involved if point[name]}
        for name in involved:
            now = point[name]
            wishes = {now + step for step in range(1, 9)} | {number + step for number in numbers for step in (-1, 0, 1)}
            wishes |= {now + (rest - now) % number for number in numbers for rest in (0, *numbers)} | {1}
            wishes.add(self.first(name, point, lambda moved: holds(condition, moved)) or 1)
            for value in sorted({self.allowed(name, wish) for wish in wishes if wish > 0}):
                if name not in kept or 0 < now < value:
                    yield point | {name: value}
        for power in range(1, 32):  # a condition that no one Dim can meet
            yield point | {name: self.allowed(name, 2**power) for name in involved if name not in kept}
