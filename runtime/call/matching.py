"""Match a call's shapes, dtypes and flags with the declaration. Nothing here needs an array's memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opspec.codegen.lowering.choices import Choice, allowed_formats, facts, format_of
from opspec.errors import ArgumentError
from opspec.runtime.arrays.view import Shaped
from opspec.runtime.call import scalars
from opspec.spec.arguments import MAX_LIST_LENGTH, MAX_RANK, Flag, Tensor, TensorList
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Size, evaluate, show, substitute, symbols
from opspec.spec.formats import Format, find_format, i64
from opspec.spec.symbols import Axes, Dim, DType, Maybe


@dataclass(frozen=True)
class Match:
    choices: dict[str, Choice]
    sizes: dict[str, int]  # every Dim
    axes: dict[str, tuple[int, ...]]  # what each Axes stands for
    outputs: dict[str, Shaped]


def match(op: Declaration, arguments: Mapping[str, Any]) -> Match:
    """`arguments` has every input by name, with a Shaped for each array; a list counts as its stack."""
    choices: dict[str, Choice] = {
        name: scalars.flag(name, arguments[name]) if isinstance(op.inputs[name], Flag) else arguments[name] is not None
        for name in op.switches
    }
    arrays = {name: arguments[name] for name in op.tensors if arguments[name] is not None}
    _match_dtypes(op, arguments, arrays, choices)
    solver = _Solver(op, facts(op, choices))
    solver.solve(arguments, arrays)
    choices |= {name: int(solver.values[name]) for name, dim in op.dims.items() if dim.static}
    outputs = {
        name: Shaped(solver.shape(tensor.sizes), format_of(tensor.dtype, choices))
        for name, tensor in op.outputs.items()
    }
    for name, output in outputs.items():
        if any(size < 0 for size in output.shape):
            raise ArgumentError(f"these sizes would give {name} the shape {output.shape}.")
    return Match(choices, {name: solver.values[name] for name in op.dims}, solver.axes, outputs)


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


def _match_dtypes(
    op: Declaration, arguments: Mapping[str, Any], arrays: Mapping[str, Shaped], choices: dict[str, Choice]
) -> None:
    seen: list[tuple[str, Format | DType, Format]] = []
    for name, kind in op.inputs.items():
        if isinstance(kind, DType):
            format = find_format(arguments[name])
            if format is None:
                raise ArgumentError(f"{name} is {arguments[name]!r}, expected a dtype: {_either(kind.formats)}.")
            seen.append((name, kind, format))
        elif isinstance(kind, Tensor) and name in arrays:
            seen.append((name, kind.dtype, arrays[name].format))

    def refuse(name: str, format: Format, expected: str) -> ArgumentError:
        return ArgumentError(f"{name} {'has dtype' if name in arrays else 'is'} {format}, expected {expected}.")

    for dtype in op.dtypes.values():
        allowed = allowed_formats(dtype, choices)
        uses = [(name, format) for name, declared, format in seen if declared == dtype]
        for name, format in uses:
            if format is not uses[0][1]:
                raise refuse(name, format, f"{uses[0][1]}.\n{dtype} = {uses[0][1]} comes from {uses[0][0]}")
            if format not in allowed:
                raise refuse(name, format, _either(allowed))
        choices[dtype.name] = (uses[0][1] if uses else allowed[0]).name
    for name, declared, format in seen:
        if isinstance(declared, Format) and format is not declared:
            raise refuse(name, format, declared.name)


def _either(formats: tuple[Format, ...]) -> str:
    *others, last = (format.name for format in formats)
    return f"{', '.join(others)} or {last}" if others else last


class _Solver:
    """Each Dim takes its value from the first input that has it; then every shape is checked against those values."""

    def __init__(self, op: Declaration, known: dict[str, int]) -> None:
        self.op, self.values = op, known
        self.axes: dict[str, tuple[int, ...]] = {}
        self.sources: dict[str, str] = {}

    def solve(self, arguments: Mapping[str, Any], arrays: Mapping[str, Shaped]) -> None:
        for name, kind in self.op.inputs.items():
            if isinstance(kind, Dim):
                size = arguments[name]
                if type(size).__name__ != "SymInt":  # torch's symbolic integers pass as they are
                    size = scalars.integer(name, size, i64)
                self.set(kind, size, name)
                if size != self.values[kind.name]:
                    raise ArgumentError(f"{name} is {size}, expected {self.values[kind.name]}.{self.origins([kind])}")
            elif isinstance(kind, Tensor) and name in arrays and not kind.flat:
                self.read(name, kind, arrays[name].shape)
        for name, dim in self.op.dims.items():
            self.values.setdefault(name, 1)
            if isinstance(dim, Axes):
                self.axes.setdefault(name, ())
        for name, array in arrays.items():
            self.check(name, self.op.tensors[name], array.shape)
        for condition, reason in self.op.requires:
            if not self.evaluate(condition):
                said = f"{reason.rstrip('.')}: it needs" if reason else "it needs"
                raise ArgumentError(f"{said} {show(condition)}.{self.origins([condition])}")

    def set(self, dim: Dim, size: int, source: str) -> None:
        if dim.name not in self.values:
            if objection := dim.objection(size):
                fault = f"is {size}, but" if source == dim.name else f"gives {dim} = {size}, but {dim}"
                raise ArgumentError(f"{source} {fault} must be {objection}.")
            self.values[dim.name], self.sources[dim.name] = size, source

    def read(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        expanded = expand(tensor, len(shape))
        if expanded is None:
            declared = ", ".join(f"*{axis}" if isinstance(axis, Axes) else repr(axis) for axis in tensor.shape)
            listed = " (a list counts as its stack)" if isinstance(tensor, TensorList) else ""
            raise ArgumentError(f"{name} has shape {shape}{listed}, expected the axes ({declared}).")
        if len(shape) > MAX_RANK:
            raise ArgumentError(f"{name} has {len(shape)} axes; the limit is {MAX_RANK}.")
        if isinstance(tensor, TensorList) and shape[0] > MAX_LIST_LENGTH:
            raise ArgumentError(f"{name} holds {shape[0]} arrays; the limit is {MAX_LIST_LENGTH}.")
        for axis, size in zip(expanded, shape, strict=True):
            if isinstance(axis, Dim):
                self.set(axis, size, name)
        for axes in tensor.shape:
            if isinstance(axes, Axes):
                covered = tuple(size for axis, size in zip(expanded, shape, strict=True) if isinstance(axis, tuple))
                self.set(axes, math.prod(covered), name)
                self.axes.setdefault(axes.name, covered)

    def evaluate(self, size: Size) -> int:
        try:
            return evaluate(size, self.values)
        except ZeroDivisionError:
            raise ArgumentError(f"{show(size)} divides by zero.{self.origins([size])}") from None

    def shape(self, sizes: Sequence[Size]) -> tuple[int, ...]:
        return tuple(n for s in sizes for n in (self.axes[s.name] if isinstance(s, Axes) else (self.evaluate(s),)))

    def check(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        sizes = tensor.sizes_at(len(shape))
        expected = self.shape(sizes)
        if shape == expected or (tensor.flat and shape == (math.prod(expected),)):
            return
        switches = {name: value for name, value in self.values.items() if name not in self.op.dims}
        sizes = [substitute(size, switches) for size in sizes]
        parts = [str(s) if isinstance(s, int) else f"{show(s)}={self.value_of(s)}" for s in sizes]
        wrong = sizes
        if len(shape) == len(sizes) == len(expected):
            wrong = [s for s, got, wanted in zip(sizes, shape, expected, strict=True) if got != wanted]
        flat = f" or ({math.prod(expected)},)" if tensor.flat else ""
        raise ArgumentError(f"{name} has shape {shape}, expected ({', '.join(parts)}){flat}.{self.origins(wrong)}")

    def value_of(self, size: Size) -> object:
        return self.axes[size.name] if isinstance(size, Axes) else self.evaluate(size)

    def origins(self, sizes: list[Size]) -> str:
        dims = {symbol.name: symbol for symbol in symbols(*sizes) if symbol.name in self.sources}
        return "".join(
            f"\n{name} = {self.value_of(dim)} comes from {self.sources[name]}." for name, dim in dims.items()
        )
