"""Run the opening sections of a call program: all that can be checked before a plan is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opspec.codegen.lowering.choices import Choice, format_of
from opspec.codegen.lowering.program import lower
from opspec.codegen.lowering.scalars import read_scalar
from opspec.runtime.arrays.library import Library
from opspec.runtime.arrays.view import Shaped, View
from opspec.runtime.call import scalars
from opspec.runtime.call.arguments import Arrays, is_list, named_outputs, read_arrays, read_shapes, signature_of
from opspec.runtime.call.interpreter import Interpreter
from opspec.spec.arguments import Scalar, Seed
from opspec.spec.declaration import Declaration


@dataclass(frozen=True)
class Match:
    """What a call's shapes, dtypes and flags say."""

    choices: dict[str, Choice]
    sizes: dict[str, int]  # every Dim
    axes: dict[str, tuple[int, ...]]  # what each Axes stands for
    outputs: dict[str, Shaped]


@dataclass(frozen=True)
class Call:
    op: Declaration
    arguments: Mapping[str, Any]  # as they were passed
    out: Mapping[str, Any]  # the caller's own outputs: all of them, or none
    state: Interpreter  # after the checks
    views: dict[str, list[View]]
    scalars: dict[str, Any]  # an array of the declared format for each Scalar, an integer or None for each Seed
    library: Library
    device: int
    stream: int

    @cached_property
    def match(self) -> Match:
        return match_of(self.state)

    @property
    def values(self) -> dict[str, int]:
        """The slots, among which is every Dim, stride and address that a declaration can mention."""
        return self.state.slots

    @property
    def written(self) -> list[str]:
        """The caller's arrays that the op changes."""
        return self.state.program.signature.written

    @property
    def written_arrays(self) -> list[Any]:
        return [self.out[name] if name in self.out else self.arguments[name] for name in self.written]

    def is_list(self, name: str) -> bool:
        return is_list(self.op, name, self.arguments)


def check_shapes(op: Declaration, arguments: Mapping[str, Any], arrays: Mapping[str, Sequence[Any]]) -> Interpreter:
    state = Interpreter(lower(signature_of(op, arguments, arrays)), arguments, arrays)
    state.run(state.program.shapes.steps)
    return state


def match_of(state: Interpreter) -> Match:
    signature, shapes = state.program.signature, state.program.shapes
    sizes = {name: state.slots[name] for name in signature.op.dims}
    static = {name: int(sizes[name]) for name, dim in signature.op.dims.items() if dim.static}
    strides = {name: state.values(declared) for name, declared in shapes.strides.items()}
    outputs = {
        name: Shaped(state.values(shapes.shapes[name]), signature.format(name), strides.get(name))
        for name in signature.op.outputs
    }
    return Match(signature.choices | static, sizes, {n: state.values(a) for n, a in shapes.axes.items()}, outputs)


def match_shapes(op: Declaration, arguments: Mapping[str, Any], out: Any = None) -> Match:
    """For a tracer: each array needs only a `shape`, which may be symbolic, and a `dtype`."""
    return match_of(check_shapes(op, arguments, read_shapes(op, arguments, out)))


def check_scalars(
    op: Declaration, arguments: Mapping[str, Any], matched: Match, skip: Sequence[str] = ()
) -> dict[str, Any]:
    """For a tracer, which may not know the values of those in `skip`."""
    checked: dict[str, Any] = {}
    for name, kind in op.inputs.items():
        if isinstance(kind, Seed) and name not in skip:
            checked[name] = scalars.seed(name, arguments[name])
        elif isinstance(kind, Scalar) and name not in skip and matched.choices.get(name, True):
            step = read_scalar(name, kind, format_of(kind.dtype, matched.choices))
            checked[name] = scalars.rounded(step, arguments[name])
    return checked


def check_call(
    op: Declaration, arguments: Mapping[str, Any], out: Any = None, stream: Any = None, arrays: Arrays | None = None
) -> Call:
    """`arguments` has every input by name. `arrays` are given if they have been read already."""
    arrays = arrays or read_arrays(op, arguments, out, stream)
    state = check_shapes(op, arguments, arrays.views)
    state.run([*state.program.scalars, *state.program.layouts.steps, *state.program.aliasing])
    seeds = {name: scalars.seed(name, arguments[name]) for name, kind in op.inputs.items() if isinstance(kind, Seed)}
    place = arrays.library, arrays.device, arrays.stream
    return Call(op, arguments, named_outputs(op, out), state, arrays.views, state.scalars | seeds, *place)
