"""A case: the few plain values from which one call is rebuilt, the same every time."""

import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opspec.codegen.lowering.choices import Choice, facts, format_of
from opspec.codegen.lowering.plan import longest_list
from opspec.operation import Operation
from opspec.spec.arguments import Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.callbacks import unused_mask
from opspec.spec.declaration import Declaration
from opspec.spec.domains import Values
from opspec.spec.expr import Node, Symbol, evaluate, walk
from opspec.spec.formats import Format
from opspec.spec.symbols import Axes, Dim, DType, Maybe
from opspec.testing.layouts import lay_out
from opspec.testing.subjects import backward_op, subject
from opspec.testing.values import EXTREME_KINDS, LARGE_LEVELS, fill

_MOST_FILLED = 1 << 20  # in a far case, a larger array is zeros that take no memory


@dataclass(frozen=True)
class Case:
    """One call of an op.

    variant: None leaves the choice to opspec. choices: dtypes, flags, optional inputs, static Dims and Params.
    sizes: the dynamic Dims. data, seed: the kind of values, and what draws them. layouts: of the arrays not dense.
    sm_count, waves, shuffle: for the simulator; the blocks run in this many groups, in an order shuffled or not.
    rolled: only check bounds, on the simulator, with the kernels' loops left rolled.
    simulated: run on the simulator, whatever the backend.
    long: the sizes are beyond those that are drawn. far: only run a few blocks, to look for 32-bit overflow.
    gradient: check the gradients of these inputs. The variant and the Params are then the backward's.
    """

    variant: str | None
    choices: Mapping[str, Choice]
    sizes: Mapping[str, int]
    data: str = "unit"
    seed: int = 0
    layouts: Mapping[str, str] = field(default_factory=dict)
    sm_count: int = 8
    waves: int = 1
    shuffle: bool = False
    rolled: bool = False
    simulated: bool = False
    long: bool = False
    far: bool = False
    gradient: tuple[str, ...] = ()

    def __repr__(self) -> str:
        stated = ((f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self)[3:])
        rest = "".join(f", {name}={value!r}" for name, value, default in stated if value not in (default, {}))
        return f"Case({self.variant!r}, {self.choices!r}, {self.sizes!r}{rest})"

    def specialized(self, op: Operation) -> Operation:
        """The op, or its backward, with this case's variant and Params pinned."""
        op = backward_op(op, self.gradient) if self.gradient else op
        pins = {name: value for name, value in self.choices.items() if name in op._declaration.params}
        return op.specialize(**pins, **({"variant": self.variant} if self.variant else {}))

    def arguments(self, op: Operation, poisoned: bool = True) -> dict[str, Any]:
        """Fresh NumPy arguments for the call, by name; `out` is among them. `poisoned` puts NaN in unused elements."""
        builder = _Builder(subject(op._declaration, self.gradient), self)
        return builder.poisoned(builder.arguments()) if poisoned and not self.far else builder.arguments()


class _Builder:
    def __init__(self, op: Declaration, case: Case) -> None:
        self.op, self.case = op, case
        self.values = facts(op, case.choices) | dict(case.sizes)
        self.alignments = _alignments(op, case)

    def rng(self, name: str) -> np.random.Generator:
        """A stream for each name, so that shrinking one argument leaves the others as they were."""
        return np.random.default_rng([self.case.seed, zlib.crc32(name.encode())])

    def arguments(self) -> dict[str, Any]:
        arguments = {name: self.input(name) for name in self.op.inputs}
        out = tuple(self.output(name, tensor) for name, tensor in self.op.outputs.items())
        return arguments | {self.op.out_keyword: out if len(out) > 1 else out[0] if out else None}

    def poisoned(self, arguments: dict[str, Any]) -> dict[str, Any]:
        partly = {name: t for name, t in self.op.tensors.items() if t.unused and arguments[name] is not None}
        named = {n: np.stack(v) if isinstance(v, list) else v for n, v in arguments.items()} if partly else {}
        masks = {
            n: unused_mask(n, t.unused, arguments[n].shape, self.values | named) for n, t in partly.items() if t.unused
        }
        for name, mask in masks.items():
            format = format_of(partly[name].dtype, self.case.choices)
            arguments[name][mask] = math.nan if format.kind == "float" else format.max
        return arguments

    def input(self, name: str) -> Any:
        kind, choices = self.op.inputs[name], self.case.choices
        if isinstance(kind, Flag):
            return bool(choices[name])
        if isinstance(kind, Dim):
            return self.values[kind.name]
        if isinstance(kind, DType):
            return format_of(kind, choices)
        if isinstance(kind, Seed):
            return int(self.rng(name).integers(2**64, dtype=np.uint64))
        if kind.optional and not choices[name]:
            return None
        return self.scalar(name, kind) if isinstance(kind, Scalar) else self.array(name, kind)

    def scalar(self, name: str, kind: Scalar) -> Any:
        rng, format = self.rng(name), format_of(kind.dtype, self.case.choices)
        parameter = self.op.signature.parameters[name]
        if parameter.default is not None and parameter.default is not parameter.empty and rng.random() < 0.35:
            return parameter.default
        domain = kind.values or Values()
        lows, highs = [domain.low, kind.min], [domain.high, kind.max]
        if kind.above is not None and (domain.low is None or domain.low <= kind.above):
            gap = min(domain.scales[0], (math.inf if kind.max is None else kind.max - kind.above) / 2)
            lows.append(kind.above + gap if format.kind == "float" else math.floor(kind.above) + 1)
        low = max((bound for bound in lows if bound is not None), default=None)
        high = min((bound for bound in highs if bound is not None), default=None)
        domain = dataclasses.replace(domain, low=low, high=high)
        data = "unit" if self.case.data in (*EXTREME_KINDS, "halves") else self.case.data
        drawn = fill(domain, format, (kind.count,) if kind.count else (), data, rng, self.values)
        if format.kind == "float":
            drawn = drawn.astype(np.float64)
            if (limit := next((b for b in (kind.min, kind.above, kind.max) if b is not None), None)) is not None:
                drawn = np.where(np.isnan(drawn), limit if low is None else low, drawn)  # calls refuse a NaN here
        return tuple(drawn.tolist()) if kind.count else drawn.item()

    def array(self, name: str, tensor: Tensor) -> Any:
        rng, format = self.rng(name), format_of(tensor.dtype, self.case.choices)
        omit, other_form = rng.random(2) < 0.5
        shape = self.shape(tensor, omit=omit and self.may_omit(tensor))
        if self.case.far and math.prod(shape) > _MOST_FILLED:
            unit = max(1, self.alignments.get(name, 1) // format.size) if tensor.strided else 1
            return _sparse((*shape[:-1], shape[-1] + -shape[-1] % unit), format)[..., : shape[-1]]
        data = self.case.data
        if data in ("large", "nonfinite") and self.case.seed >= LARGE_LEVELS and rng.random() < 0.5:
            data = "unit"  # with later seeds, only some of the arrays are extreme
        array = fill(tensor.values, format, shape, data, rng, self.values, self.case.seed)
        if tensor.flat and other_form:
            array = array.reshape(-1)
        if isinstance(tensor, TensorList) and 0 < len(array) <= longest_list(self.op):
            stacks = array[0].nbytes % self.alignments.get(name, 1) == 0
            if not (other_form and stacks and len(array) < 256):
                return [self.placed(name, tensor, array[index, ...]) for index in range(len(array))]
        return self.placed(name, tensor, array)

    def output(self, name: str, tensor: Tensor) -> np.ndarray:
        format = format_of(tensor.dtype, self.case.choices)
        shape, strides = self.shape(tensor), self.declared_strides(tensor)
        if strides is not None and name not in self.case.layouts:
            span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
            memory = _sparse((span,), format) if self.case.far else lay_out(_stale((span,), format), format, "dense")
            return as_strided(memory, shape, [stride * format.size for stride in strides])
        return _sparse(shape, format) if self.case.far else self.placed(name, tensor, _stale(shape, format))

    def declared_strides(self, tensor: Tensor) -> list[int] | None:
        """In elements, for each axis of the array."""
        if tensor.declared_strides is None:
            return None
        strides: list[int] = []
        for axes, stride in zip(self.axes(tensor), tensor.declared_strides, strict=True):
            strides += [evaluate(stride, self.values) * math.prod(axes[index + 1 :]) for index in range(len(axes))]
        return strides

    def placed(self, name: str, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        format, layout = format_of(tensor.dtype, self.case.choices), self.case.layouts.get(name, "dense")
        if layout == "broadcast" and not isinstance(tensor.values, Values | None):
            layout = "dense"  # repeats would leave the domain
        if layout == "broadcast" and isinstance(tensor.values, Values) and tensor.values.shape:
            layout = "dense"
        written = tensor.inplace or name in self.op.outputs or tensor.unused is not None
        return lay_out(array, format, layout, self.alignments.get(name, 1), tensor.strided, written)

    def may_omit(self, tensor: Tensor) -> bool:
        """Leaving an axis out must not change its Dim."""
        present = [t for name, t in self.op.tensors.items() if not t.flat and self.case.choices.get(name, True)]
        stated = {axis.name for other in present for axis in other.shape if isinstance(axis, Dim)}
        stated |= {kind.name for kind in self.op.inputs.values() if isinstance(kind, Dim)}
        optional = [axis.dim.name for axis in tensor.shape if isinstance(axis, Maybe)]
        return all(name in stated or self.values[name] == 1 for name in optional)

    def shape(self, tensor: Tensor, omit: bool = False) -> tuple[int, ...]:
        return tuple(size for axes in self.axes(tensor, omit) for size in axes)

    def axes(self, tensor: Tensor, omit: bool = False) -> Iterator[list[int]]:
        """The array's axes for each declared one."""
        for axis, size in zip(tensor.shape, tensor.sizes, strict=True):
            if isinstance(axis, Axes):
                yield _factors(self.values[axis.name], self.rng(axis.name))
            elif isinstance(axis, Maybe) and (omit if axis.when is None else not evaluate(axis.when, self.values)):
                yield []
            else:
                yield [evaluate(size, self.values)]


def _stale(shape: tuple[int, ...], format: Format) -> np.ndarray:
    return np.full((*shape, format.size), 0x5B if format.kind != "bool" else 1, np.uint8).view(format.numpy)[..., 0]


def _sparse(shape: tuple[int, ...], format: Format) -> np.ndarray:
    from opspec.runtime import sim

    return sim.sparse_array(shape, format.numpy)


def _factors(product: int, rng: np.random.Generator) -> list[int]:
    """Up to three axes with this many elements."""
    rank = rng.choice([1, 1, 2, 3])
    if product == 1 and rank == 1:
        return [] if rng.random() < 0.7 else [1]
    axes = []
    for _ in range(rank - 1):
        axes.append(int(rng.choice([n for n in range(1, 9) if product % n == 0])))
        product //= axes[-1]
    return [*axes, product]


def _alignments(op: Declaration, case: Case) -> dict[str, int]:
    """The bytes to which each array may have to be aligned. One case in four leaves `requires` to opspec's copy."""
    found: dict[str, int] = {}
    conditions = [variant.when for variant in op.variants if variant.name == case.variant]
    conditions += [condition for condition, _ in op.requires_aligned if case.seed % 4 != 3]
    for part in (part for condition in conditions for part in walk(condition)):
        if isinstance(part, Node) and part.op == "%":
            subject, size = part.args
            if isinstance(subject, Symbol) and subject.name.endswith(".address") and isinstance(size, int):
                name = subject.name.removesuffix(".address")
                found[name] = max(size, found.get(name, 1))
    return found
