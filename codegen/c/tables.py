"""Ops and plans as rows of numbers, in the order of the structs in templates/host/c/types.c."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opspec.codegen.architecture import capability, shared_limit
from opspec.codegen.bundle.contents import Specialisation
from opspec.codegen.c import signature
from opspec.codegen.c.signature import CODES
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.lowering.choices import format_of
from opspec.codegen.lowering.plan import KernelPlan, MapLayout, Parameter, Plan, longest_list
from opspec.spec.arguments import Scalar, Tensor, TensorList
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Node, Size, Symbol, substitute, where
from opspec.spec.formats import Format
from opspec.spec.symbols import ARCH, Dim, DType, Maybe, given

NONE = -1
_OPERATORS = {
    **{"+": "ADD", "-": "SUB", "*": "MUL", "//": "DIV", "%": "MOD", "minimum": "LEAST", "maximum": "MOST"},
    **{"<": "LT", "<=": "LE", ">": "GT", ">=": "GE", "==": "EQ", "!=": "NE"},
}  # the others are their own names, in capitals

Row = tuple[Any, ...]


@dataclass(frozen=True)
class Image:
    cubin: bytes
    symbol: str
    shared_limit: int


@dataclass(frozen=True)
class PlanRows:
    label: str
    regions: list[Row]
    launches: list[tuple[Row, list[Row]]]


class Shared:
    """What a library's ops have in common. Equal things are stored once."""

    def __init__(self, builds: Mapping[KernelPlan, Build]) -> None:
        self.builds = builds
        self.nodes: dict[Row, int] = {}
        self.images: dict[Image, int] = {}

    def node(self, op: str, *operands: int) -> int:
        return self.nodes.setdefault((op, *operands, 0, 0)[:4], len(self.nodes))

    def image(self, kernel: KernelPlan, arch: str) -> int:
        binary, is_dynamic = self.builds[kernel].binary, not isinstance(kernel.shared, int) or kernel.shared > 0
        room = (shared_limit(arch) - binary.static_shared_bytes) * is_dynamic
        return self.images.setdefault(Image(binary.cubin, kernel.symbol, room), len(self.images))


def _joined(op: str, parts: Sequence[Size]) -> Size:
    """Balanced, so that evaluating it takes little stack."""
    if len(parts) < 2:
        return parts[0] if parts else {"and": True, "or": False, "*": 1}[op]
    return substitute(Node(op, (_joined(op, parts[: len(parts) // 2]), _joined(op, parts[len(parts) // 2 :]))), {})


class Tables:
    """One op. `numbers` and `pointers` are the C expressions with which its functions pass their arguments on."""

    def __init__(self, op: Declaration, contents: Sequence[Specialisation], shared: Shared) -> None:
        self.op, self.shared = op, shared
        self.arguments = signature.arguments(op)
        self.slots = {"SM_COUNT": 0, "ARCH": 1}
        self.numbers: list[str] = []
        self.pointers: list[str] = []
        self._pointer_of: dict[str, int] = {}
        self._take_arguments()
        self._tensors = {**op.tensors, **op.outputs}
        self._scalars = {name: kind for name, kind in op.inputs.items() if isinstance(kind, Scalar)}
        self.defaults = list(self._defaults())
        self.arrays = [self._array(name, tensor) for name, tensor in self._tensors.items()]
        self.scalars = [self._scalar(name, kind) for name, kind in self._scalars.items()]
        self.list_slot = NONE if op.list_input is None else self._slot(str(op.tensors[op.list_input].sizes[0]))
        self.is_valid = self._expr(_joined("and", [*self._limits(), *(condition for condition, _ in op.requires)]))
        self.plans: list[PlanRows] = []
        self.candidates = [row for specialisation in contents for row in self._candidates(specialisation)]

    def _slot(self, name: str) -> int:
        return self.slots.setdefault(name, len(self.slots))

    def _take_arguments(self) -> None:
        for index, argument in enumerate(self.arguments):
            role, subject, variable = argument.role, argument.subject, f"a{index}"
            if role in ("array", "list", "strides", "scalar", "seed"):
                self._pointer_of[f"{subject}.strides" if role == "strides" else subject] = len(self.pointers)
                self.pointers.append(variable if argument.c_type.endswith("*") else f"&{variable}")
            if role in ("dtype", "size"):
                self._slot(subject)
                self.numbers.append(variable)
            elif role == "axis" or (role != "strides" and subject in self.op.switches):
                self._slot(f"{subject}.{'has_axis' if role == 'axis' else 'given'}")
                self.numbers.append(f"!!{variable}")

    def _expr(self, size: Size) -> int:
        node = self.shared.node
        if isinstance(size, Node):
            return node(_OPERATORS.get(size.op, size.op.upper()), *map(self._expr, size.args))
        if not isinstance(size, Symbol):
            assert isinstance(size, int)
            return node("CONSTANT", int(size))
        subject, _, fact = size.name.partition(".")
        if fact == "size":
            return node("SIZE_OF", self._expr(Symbol(subject)))
        if fact.startswith("is_"):
            return self._expr(Symbol(subject) == CODES[fact.removeprefix("is_")])
        return node("SLOT", self._slot(size.name))

    def _code(self, dtype: Format | DType) -> Size:
        return Symbol(dtype.name) if isinstance(dtype, DType) else CODES[dtype.name]

    def _present(self, name: str) -> Size:
        return given(name) if name in self.op.switches else True

    def _is_set(self, name: str) -> Size:
        """The condition that some argument which is present has this Dim or DType."""
        ways: list[Size] = []
        for argument, kind in self.op.inputs.items():
            for part in (kind.dtype, *kind.shape) if isinstance(kind, Tensor) else (kind,):
                if isinstance(part, Dim | DType) and part.name == name:
                    ways.append(self._present(argument))
                elif isinstance(part, Maybe) and part.dim.name == name:
                    ways.append(self._present(argument) & Symbol(f"{argument}.has_axis"))
        return _joined("or", ways)

    def _defaults(self) -> Iterator[Row]:
        fallbacks = {name: self._code(dtype.options[0]) for name, dtype in self.op.dtypes.items()}
        for name, fallback in (fallbacks | dict.fromkeys(self.op.dims, 1)).items():
            is_passed = self._is_set(name) if name in self.slots else False
            if is_passed is not True:
                yield self._slot(name), self._expr(where(is_passed, Symbol(name), fallback))

    def _limits(self) -> Iterator[Size]:
        for name, dim in self.op.dims.items():
            limit = longest_list(self.op) if self._slot(name) == self.list_slot else 2**62
            parts = [dim >= dim.min, dim <= min(limit, limit if dim.limit is None else dim.limit)]
            yield where(self._is_set(name), _joined("and", [*parts, dim % dim.multiple_of == 0]), True)

    def _array(self, name: str, tensor: Tensor) -> tuple[Row, list[int], Row]:
        has_axis = Symbol(f"{name}.has_axis")
        shape = [where(has_axis, axis.dim, 1) if isinstance(axis, Maybe) else axis for axis in tensor.shape]
        strides = [self._slot(f"{name}_stride{axis}") for axis in tensor.strides]
        pointers = self._pointer_of[name], self._pointer_of.get(f"{name}.strides", NONE)
        traits = int(tensor.inplace or name in self.op.outputs), int(isinstance(tensor, TensorList))
        return (
            (*pointers, self._expr(self._present(name)), self._expr(self._code(tensor.dtype))),
            [*map(self._expr, shape)],
            (self._slot(f"{name}.address"), strides[0] if strides else NONE, len(strides), *traits),
        )

    def _scalar(self, name: str, kind: Scalar) -> Row:
        bounds = kind.min, kind.max, kind.above
        types = CODES[signature.passed_as(kind.dtype).name], self._expr(self._code(kind.dtype))
        stated = (*(bound is not None for bound in bounds), *(float(bound or 0) for bound in bounds))
        return self._pointer_of[name], *types, kind.count or 1, kind.optional, *stated

    def _candidates(self, specialisation: Specialisation) -> Iterator[Row]:
        """As a bundle chooses: the first plan that is preferred, or else the first that is correct."""
        chosen: list[Size] = [capability(specialisation.arch) == ARCH]
        for name, choice in specialisation.choices.items():
            symbol = given(name) if name in self.op.switches else Symbol(name)
            chosen.append(symbol == (CODES[choice] if isinstance(choice, str) else choice))
        is_chosen, fallbacks = self._expr(_joined("and", chosen)), []

        def row(condition: Size, index: int) -> Row:
            return self.shared.node("AND", is_chosen, self._expr(condition)), index

        for plan in specialisation.plans:
            preferred = _joined("and", [plan.when, plan.prefer])
            yield row(preferred, len(self.plans))
            fallbacks.append((plan.tuned, len(self.plans), plan.when))
            self.plans.append(self._plan(plan))
            if isinstance(preferred, int) and preferred:
                return
        yield from (row(when, index) for _, index, when in sorted(fallbacks, key=lambda fallback: fallback[:2]))

    def _plan(self, plan: Plan) -> PlanRows:
        arrays = [*self._tensors, *(scratch.name for scratch in plan.scratch)]
        parts = [
            (n, format_of(t.dtype, plan.choices), _joined("*", t.sizes), t.fill) for n, t in self.op.outputs.items()
        ]
        regions = [
            (arrays.index(name), self._expr(count), format.size, fill is not None, _pattern(format, fill))
            for name, format, count, fill in (*parts, *((s.name, s.format, s.count, s.fill) for s in plan.scratch))
        ]
        launches = [
            (
                (
                    self.shared.image(k, plan.arch),
                    [*map(self._expr, k.grid)],
                    [*map(self._expr, k.block)],
                    self._expr(k.shared),
                ),
                [self._parameter(parameter, arrays) for parameter in k.parameters],
            )
            for k in plan.kernels
        ]
        return PlanRows(str(plan), regions, launches)

    def _parameter(self, parameter: Parameter, arrays: list[str]) -> Row:
        kind, name = parameter.kind, parameter.name
        if parameter.map is not None:
            return "MAP", arrays.index(parameter.map.array), self._map(parameter.map)
        if kind == "size":
            return "SIZE", self._expr(parameter.size), None
        if kind == "seed":
            return "SEED", self._pointer_of[name], None
        return kind.upper(), (list(self._scalars) if kind == "scalar" else arrays).index(name), None

    def _map(self, layout: MapLayout) -> Row:
        shape, strides = ([*map(self._expr, sizes[::-1])] or [0] for sizes in (layout.shape, layout.strides))
        return layout.format.size, len(shape), layout.swizzle, shape, strides, layout.box[::-1]


def _pattern(format: Format, fill: float | None) -> str:
    return f"{int.from_bytes(format.round(fill or 0).tobytes(), 'little')}u"


def format_row(format: Format) -> Row:
    mantissa_bits = -int(math.log2(format.eps)) if format.eps else 0
    return format.size, format.kind == "float", mantissa_bits, format.tiny, float(format.min), float(format.max)
