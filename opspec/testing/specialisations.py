"""Choose a few specialisations that differ as much as they can, so that many cases share each compile."""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from opspec.codegen.architecture import capability, shared_limit
from opspec.codegen.lowering.choices import Choice, allowed_formats, example_size, facts, is_set
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.specialisation import specialise
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Node, Size, conjuncts, show, substitute, symbols
from opspec.spec.kernels import Variant
from opspec.spec.symbols import Dim
from opspec.testing.sizes import MOST_WORK, Range, Sizes, edges
from opspec.testing.solver import names

Narrowed: TypeAlias = Mapping[str, Sequence[Choice]]
Facts: TypeAlias = Mapping[str, int]
_Result = TypeVar("_Result")

_ATTEMPTS = 300
_SMALL, _LARGEST = 3, 2**62
_RIVALS = 8  # of which the one with the most untried pairs of choices is taken


def allows(narrowed: Narrowed, choices: Mapping[str, Choice]) -> bool:
    return all(value in narrowed.get(name, [value]) for name, value in choices.items())


def _static_parts(op: Declaration, expressions: Iterable[Size]) -> list[Size]:
    """The largest parts that mention a static Dim and no other. A `prefer` can have thousands of nodes."""
    dims: dict[int, set[bool]] = {}
    found: dict[int, Size] = {}

    def visit(size: Size) -> set[bool]:
        """Whether each Dim in it is static."""
        if id(size) not in dims:
            parts = size.args if isinstance(size, Node) else ()
            dims[id(size)] = {size.static} if isinstance(size, Dim) else set().union(*map(visit, parts))
            found.update({id(part): part for part in parts if dims[id(part)] == {True} != dims[id(size)]})
        return dims[id(size)]

    roots = list(expressions)
    return [*(size for size in roots if visit(size) == {True}), *found.values()]


def _remembered(expressions: Sequence[Size], work: Callable[[Facts], _Result]) -> Callable[[Facts], _Result]:
    """`work`, done once for each set of values of the symbols in `expressions`, which are all that it depends on."""
    mentioned = sorted({symbol.name for symbol in symbols(*expressions)})
    once = functools.cache(lambda *items: work(dict(items)))
    return lambda known: once(*[(name, known[name]) for name in mentioned if name in known])


def _edges_given(dim: Dim, expressions: Sequence[Size]) -> Callable[[Facts], set[int]]:
    own = [size for size in expressions if dim.name in names(size)]
    return _remembered(own, lambda known: edges(dim, (substitute(size, known) for size in own)))


@dataclass(frozen=True, eq=False)
class Specialisation:
    plan: Plan
    sm_count: int
    sizes: Sizes
    gradient: tuple[str, ...] = ()  # as in Case

    @property
    def static_sizes(self) -> list[int]:
        return [int(self.plan.choices[name]) for name, dim in self.sizes.op.dims.items() if dim.static]

    @property
    def is_empty(self) -> bool:
        return 0 in self.static_sizes


class Sampler:
    """Specialisations of one variant. `sm_counts` are the GPUs to imagine, the largest first."""

    def __init__(
        self,
        op: Declaration,
        variant: Variant,
        arch: str,
        sm_counts: Sequence[int],
        narrowed: Narrowed,
        seed: int,
        gradient: tuple[str, ...] = (),
    ) -> None:
        self.gradient = gradient
        self.op, self.variant, self.arch, self.sm_counts, self.narrowed = op, variant, arch, sm_counts, narrowed
        self.rng = random.Random(f"{seed} {op.name} {variant.name}")
        self.tried, self.taken = Counter[object](), 0
        self._hardware = {"ARCH": capability(arch), "SHARED_LIMIT": shared_limit(arch)}
        choosing = [condition for other in op.variants for condition in (other.when, other.prefer)]
        self._static, self._params = [name for name, dim in op.dims.items() if dim.static], [*op.params_of(variant)]
        self._compared, self._tiles = (
            {name: _edges_given(op.dims[name], parts) for name in self._static}
            for parts in (_static_parts(op, choosing), _static_parts(op, variant.expressions()))
        )
        self._condition: Size = variant.when
        for condition, _ in (*op.requires, *op.requires_arch):
            self._condition = self._condition & condition
        self._condition_given = _remembered([self._condition], functools.partial(substitute, self._condition))
        self._ranges: dict[object, Range] = {}

    @property
    def is_ruled_out(self) -> bool:
        """Whether the architecture, or a narrowed choice, leaves the variant no call at any size."""
        known = {symbol.name.partition(".")[0] for symbol in symbols(self._condition)}
        return bool(known & {*self._hardware, *self.narrowed}) and not any(
            self._choices({}) is not None for _ in range(_ATTEMPTS // 10)
        )

    def planned(self) -> list[Specialisation]:
        """Static Dims small, with every option on and off; then as in the example, large, and each at 1 and at 0."""
        op, static = self.op, self._static
        on, off, small = (
            dict.fromkeys(op.switches, True),
            dict.fromkeys(op.switches, False),
            dict.fromkeys(static, _SMALL),
        )
        wishes: list[dict[str, int]] = [small | on, small | off][: 1 + bool(on)]
        if not all(is_set(op, name, off) for name in static):
            small |= on  # otherwise the options of the rest are drawn, so that they differ
        if example := {name: size for name, size in op.example.items() if name in static}:
            wishes.append(example | {name: wish for name, wish in small.items() if name not in example})
        if static:
            wishes.append(dict.fromkeys(static, _LARGEST))
        for name in static:
            wishes += [{name: 0} | small | {name: size} for size in (1, 0) if size >= min(op.dims[name].min, 1)]
        found = (self.take(wish) for wish in wishes)
        return list({str(at.plan): at for at in found if at is not None}.values())

    def take(self, wishes: Mapping[str, int] | None = None) -> Specialisation | None:
        """None if no call can reach the variant. `wishes` are met as nearly as is allowed, the first ones first."""
        rivals: list[dict[str, Choice]] = []
        for attempt in range(_ATTEMPTS, 0, -1):
            if (choices := self._choices(wishes or {})) is not None:
                rivals.append(choices)
            if len(rivals) >= _RIVALS or attempt == 1:
                for choices in sorted(rivals, key=lambda rival: sum(self.tried[pair] for pair in self._traits(rival))):
                    if (found := self._specialise(choices, wishes is not None)) is not None:
                        self.tried.update(self._traits(choices))
                        self.taken += wishes is None
                        return found
                rivals.clear()
        return None

    def on_any_gpu(self, planned: Specialisation) -> Specialisation:
        """The same kernels, with a drawn number of SMs."""
        return self._specialise(dict(planned.plan.choices), planned=False) or planned

    def _traits(self, choices: Mapping[str, Choice]) -> list[object]:
        """Each choice, and each pair. Static sizes count as the same if they round up to one power of two."""
        singles = [(name, (int(v) - 1).bit_length() if name in self.op.dims else v) for name, v in choices.items()]
        return [*singles * len(singles), *itertools.combinations(singles, 2)]

    def _specialise(self, choices: dict[str, Choice], planned: bool) -> Specialisation | None:
        plan = specialise(self.op, self.variant, choices, self.arch)
        if plan is None:
            return None
        # A small case makes a persistent kernel loop only on a small GPU.
        sm_count = min(self.sm_counts) if self.taken % 4 == 2 else self.rng.choice(self.sm_counts)
        sm_count = self.sm_counts[0] if planned else sm_count
        sizes = Sizes(self.op, plan, sm_count)
        if sizes.smallest is None or sizes.work(sizes.smallest) > MOST_WORK:
            return None
        return Specialisation(plan, sm_count, sizes, self.gradient)

    def _remaining(self, choices: Mapping[str, Choice]) -> Size:
        return self._condition_given(facts(self.op, choices) | self._hardware)

    def _is_open(self, choices: Mapping[str, Choice]) -> bool:
        remaining = self._remaining(choices)
        return not isinstance(remaining, int) or bool(remaining)

    def _choices(self, wishes: Mapping[str, int]) -> dict[str, Choice] | None:
        """Make one choice after another, each among those that the conditions still allow."""
        op, chosen = self.op, dict[str, Choice]()
        static, params = self._static, self._params
        last = [*static, *params]
        self.rng.shuffle(last)
        last.sort(key=lambda name: name != next(iter(wishes), None))
        for name in (*op.switches, *op.dtypes, *last):
            options = list(self._options(name, chosen))
            self.rng.shuffle(options)
            if name in wishes:
                options.sort(key=lambda option: (int(option) < wishes[name], abs(int(option) - wishes[name])))
            elif name in static and self.taken % 4 == 1 and self.rng.random() < 0.8:
                options.sort(reverse=True)  # templates keep their rarest paths for the largest sizes
            elif name in static and self.taken % 4 == 2 and self.rng.random() < 0.5:
                options.sort(key=lambda size: not 0 < int(size) < 4)  # less than one vector, or one thread's rows
            elif name in op.example and name in static and self.taken % 4 == 3:
                options.sort(key=lambda size: size != op.example[name])  # the size that real calls have
            possible = (option for option in options if self._is_open(chosen | {name: option}))
            if (option := next(possible, None)) is None:
                return None
            chosen[name] = option
        return {name: chosen[name] for name in (*op.switches, *op.dtypes, *static, *params)}

    def _options(self, name: str, chosen: Mapping[str, Choice]) -> Sequence[Choice]:
        op = self.op
        if name in op.switches:
            return self.narrowed.get(name, (False, True))
        if name in op.params:
            return self.narrowed.get(name, op.params[name].values)
        if name in op.dtypes:
            formats = [format.name for format in allowed_formats(op.dtypes[name], chosen)]
            return (
                [f for f in formats if f in self.narrowed.get(name, formats)]
                if is_set(op, name, chosen)
                else formats[:1]
            )
        if not is_set(op, name, chosen):
            return [1]
        if name in self.narrowed:
            return self.narrowed[name]
        known = facts(op, chosen) | self._hardware
        span = self._range(name, self._tiles[name](known), self._condition_given(known))
        few = self.rng.sample(span.positive, min(len(span.positive), 3))
        dim, top = op.dims[name], max(span.values, default=0)
        compared = (tile for tile in self._compared[name](known) if tile >= top)
        past = [size for tile in compared if not dim.objection(size := tile + dim.multiple_of)]
        return [*span.edges, *span.values[:4], *few, example_size(op, name), *past]

    def _range(self, name: str, tiles: set[int], condition: Size) -> Range:
        own = [part for part in conjuncts(condition) if names(part) == {name}]
        if (key := (name, frozenset(tiles), *map(show, own))) not in self._ranges:
            self._ranges[key] = Range(self.op.dims[name], tiles, own)
        return self._ranges[key]
