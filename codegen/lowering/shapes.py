"""The rules for shapes: each Dim takes its value from the first input that has it, and every shape must then agree."""

import math
from collections.abc import Iterator, Sequence

from opspec.codegen.lowering.arithmetic import all_of, product, row_major
from opspec.codegen.lowering.plan import longest_list
from opspec.codegen.lowering.signature import Signature, label
from opspec.codegen.lowering.steps import Let, Message, Read, Require, Slots, Step
from opspec.spec.arguments import MAX_LIST_LENGTH, MAX_RANK, Tensor, TensorList
from opspec.spec.expr import Size, Symbol, evaluate, show, substitute, symbols
from opspec.spec.symbols import Axes, Dim, Maybe


def expand(tensor: Tensor, rank: int) -> list[Size | tuple[Axes, int]] | None:
    """Give each axis of an array of this rank its declared size, or its place in an Axes. None: the rank is wrong."""
    expanded: list[Size | tuple[Axes, int]] = []
    spare = rank - len(tensor.shape)
    for axis in tensor.shape:
        if isinstance(axis, Axes):
            expanded += [(axis, index) for index in range(spare + 1)]
        elif isinstance(axis, Maybe):
            expanded += [axis.dim] if spare == 0 else []
        else:
            expanded.append(axis)
    return expanded if len(expanded) == rank else None


def values_of(sizes: Sequence[Size], slots: Slots) -> tuple[int, ...]:
    return tuple(evaluate(size, slots) for size in sizes)


class Shapes:
    """The steps, and what they leave in slots: every Dim under its name, and the shape of every array."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.op = signature, signature.op
        self.shapes: dict[str, tuple[Size, ...]] = {}
        self.strides: dict[str, tuple[Size, ...]] = {}  # of the outputs that declare them, in elements
        self.axes: dict[str, tuple[Size, ...]] = {}  # what each Axes stands for
        self.sources: dict[str, str] = {}  # the input that sets each Dim
        self.steps: list[Step] = []
        for step in self._lower():
            self.steps.append(step)
            if isinstance(step, Require) and step.condition is False:
                break  # a wrong rank, after which nothing has a meaning

    def origins(self, sizes: Sequence[Size], slots: Slots) -> str:
        """A line for each Dim in these sizes, to end a message with."""
        dims = {symbol.name: symbol for symbol in symbols(*sizes) if symbol.name in self.sources}
        return "".join(f"\n{n} = {self._value(dim, slots)} comes from {self.sources[n]}." for n, dim in dims.items())

    def needs(self, condition: Size, reason: str) -> Message:
        said = f"{reason.rstrip('.')}: it needs" if reason else "it needs"
        return lambda slots: f"{said} {show(condition)}.{self.origins([condition], slots)}"

    def _value(self, size: Size, slots: Slots) -> object:
        return values_of(self.axes[size.name], slots) if isinstance(size, Axes) else evaluate(size, slots)

    def _lower(self) -> Iterator[Step]:
        for name, kind in self.op.inputs.items():
            if isinstance(kind, Dim):
                yield from self._integer(name, kind)
            elif isinstance(kind, Tensor) and name in self.signature.ranks:
                yield from self._read(name)
                yield from () if kind.flat else self._set_dims(name, kind)
        for name, dim in self.op.dims.items():
            if name not in self.sources:
                yield Let(name, 1)
                self.axes |= {name: ()} if isinstance(dim, Axes) else {}
        yield from [self._input(name, self.op.tensors[name]) for name in self.shapes]
        for condition, reason in self.op.requires:
            yield Require(self._known(condition), "BAD_SIZE", self.needs(condition, reason))
        for name, tensor in self.op.outputs.items():
            yield from self._output(name, tensor)

    def _known(self, size: Size) -> Size:
        return substitute(size, self.signature.facts)

    def _read(self, name: str) -> Iterator[Step]:
        slots = [f"{name}.shape{axis}" for axis in range(self.signature.ranks[name])]
        self.shapes[name] = tuple(map(Symbol, slots))
        yield from (Read(slot, "shape", name, axis) for axis, slot in enumerate(slots))

    def _integer(self, name: str, dim: Dim) -> Iterator[Step]:
        value = Symbol(f"{name}.value")
        yield Read(value.name, "integer", name)
        yield from self._set(dim, value, name)
        yield Require(
            value == dim,
            "BAD_SIZE",
            lambda s: f"{name} is {s[value.name]}, expected {s[dim.name]}.{self.origins([dim], s)}",
        )

    def _set(self, dim: Dim, size: Size, source: str) -> Iterator[Step]:
        def objection(slots: Slots) -> str:
            value = slots[dim.name]
            fault = f"is {value}, but" if source == dim.name else f"gives {dim} = {value}, but {dim}"
            return f"{source} {fault} must be {dim.objection(value)}."

        if dim.name not in self.sources:
            self.sources[dim.name] = source
            limits = [dim >= dim.min, dim.limit is None or dim <= dim.limit]
            yield Let(dim.name, size)
            yield Require(all_of([*limits, dim.multiple_of == 1 or dim % dim.multiple_of == 0]), "BAD_SIZE", objection)

    def _set_dims(self, name: str, tensor: Tensor) -> Iterator[Step]:
        shape = self.shapes[name]
        expanded = expand(tensor, len(shape))
        if expanded is None:
            declared = ", ".join(f"*{axis}" if isinstance(axis, Axes) else repr(axis) for axis in tensor.shape)
            expected = f"{' (a list counts as its stack)' * isinstance(tensor, TensorList)}, expected the axes"
            yield Require(
                False, "BAD_SIZE", lambda s: f"{name} has shape {values_of(shape, s)}{expected} ({declared})."
            )
            return
        if len(shape) > MAX_RANK:
            yield Require(False, "BAD_SIZE", lambda _: f"{name} has {len(shape)} axes; the limit is {MAX_RANK}.")
        if isinstance(tensor, TensorList):
            yield self._length(name, shape[0])
        for axis, size in zip(expanded, shape, strict=True):
            yield from self._set(axis, size, name) if isinstance(axis, Dim) else ()
        for axes in (axis for axis in tensor.shape if isinstance(axis, Axes)):
            covered = tuple(size for axis, size in zip(expanded, shape, strict=True) if isinstance(axis, tuple))
            self.axes.setdefault(axes.name, covered)
            yield from self._set(axes, product(covered), name)

    def _length(self, name: str, count: Size) -> Require:
        limit = longest_list(self.op) if self.signature.is_list else MAX_LIST_LENGTH

        def message(slots: Slots) -> str:
            length = evaluate(count, slots)
            advice = " Pass their stack." * (length <= MAX_LIST_LENGTH)
            return f"{name} holds {length} arrays, expected 1 to {limit}.{advice}"

        return Require(count <= limit, "BAD_SIZE", message)

    def _axes_of(self, size: Size | Maybe) -> tuple[Size, ...]:
        """The axes that one entry of a declared shape stands for."""
        if isinstance(size, Maybe):
            return (size.dim,) if size.when is not None and self._known(size.when) else ()
        return self.axes[size.name] if isinstance(size, Axes) else (self._known(size),)

    def _input(self, name: str, tensor: Tensor) -> Require:
        shape = self.shapes[name]
        sizes = [self._known(size) for size in tensor.sizes_at(len(shape))]
        expected = [axis for size in sizes for axis in self._axes_of(size)]

        def message(slots: Slots) -> str:
            got, wanted = values_of(shape, slots), values_of(expected, slots)
            parts = [str(s) if isinstance(s, int) else f"{show(s)}={self._value(s, slots)}" for s in sizes]
            wrong = sizes
            if len(got) == len(sizes) == len(wanted):
                wrong = [size for size, a, b in zip(sizes, got, wanted, strict=True) if a != b]
            flat = f" or ({math.prod(wanted)},)" if tensor.flat else ""
            return f"{name} has shape {got}, expected ({', '.join(parts)}){flat}.{self.origins(wrong, slots)}"

        return Require(
            _equal(shape, [product(expected)] if tensor.flat and len(shape) == 1 else expected), "BAD_SIZE", message
        )

    def _output(self, name: str, tensor: Tensor) -> Iterator[Step]:
        groups = [self._axes_of(size) for size in tensor.shape]
        sizes = [axis for group in groups for axis in group]
        shape = tuple(Symbol(f"{name}.extent{axis}") for axis in range(len(sizes)))
        yield from (Let(slot.name, size) for slot, size in zip(shape, sizes, strict=True))
        yield Require(
            all_of(size >= 0 for size in shape),
            "BAD_SIZE",
            lambda slots: f"these sizes would give {name} the shape {values_of(shape, slots)}.",
        )
        if tensor.declared_strides is not None:  # the stride of an Axes is that of its innermost axis
            declared = zip(groups, map(self._known, tensor.declared_strides), strict=True)
            self.strides[name] = tuple(stride for group, inner in declared for stride in row_major(group, inner))
        if name in self.signature.ranks:
            yield from self._read(name)
            given, called = self.shapes[name], label(self.op, name)
            yield Require(
                _equal(given, shape),
                "BAD_SIZE",
                lambda slots: f"{called} has shape {values_of(given, slots)}, expected {values_of(shape, slots)}.",
            )
        self.shapes[name] = shape


def _equal(shape: Sequence[Size], expected: Sequence[Size]) -> Size:
    return len(shape) == len(expected) and all_of(a == b for a, b in zip(shape, expected, strict=True) if a is not b)
