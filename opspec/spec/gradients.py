"""How an op and its backward are joined: by names, which are checked when the forward is declared."""

from collections.abc import Collection, Mapping
from typing import Any

from opspec.errors import SpecError
from opspec.spec.arguments import Argument, Scalar, Tensor, TensorList
from opspec.spec.declaration import GRAD, Declaration
from opspec.spec.expr import show
from opspec.spec.formats import f32
from opspec.spec.forms import form
from opspec.spec.symbols import Axes, Dim, DType, Maybe, formats_of


def saving(op: Declaration) -> Declaration:
    """The form of a forward that returns its saved arrays after its outputs."""
    return form(op, [*op.outputs, *op.saved])


def backward_for(op: Declaration, wanted: Collection[str]) -> Declaration:
    """The form of the backward that skips what it can, when only the gradients of these inputs are wanted."""
    assert op.backward is not None
    return form(op.backward, [GRAD + name for name in wanted])


def differentiable_inputs(op: Declaration) -> list[str]:
    """The inputs whose gradients the backward returns."""
    return [name for name in op.tensors if op.backward and GRAD + name in op.backward.outputs]


def differentiable_outputs(op: Declaration) -> list[str]:
    """The outputs whose gradients the backward takes."""
    return [name for name in op.outputs if op.backward and GRAD + name in op.backward.inputs]


def implied_inputs(op: Declaration) -> dict[str, Dim | DType]:
    """The backward's integer and dtype arguments that the forward does not have, but reads from its arrays."""
    inputs = op.backward.inputs if op.backward else {}
    return {name: kind for name, kind in inputs.items() if isinstance(kind, Dim | DType) and name not in op.inputs}


def backward_arguments(op: Declaration, known: Mapping[str, Any], symbols: Mapping[str, Any]) -> dict[str, Any]:
    """Every input of the backward, by name.

    `known` has the forward's arguments, outputs and saved arrays, and `grad_NAME` for each differentiable output.
    `symbols` has the value of each of the forward's Dims and DTypes.
    """
    assert op.backward is not None
    implied = {name: symbols[kind.name] for name, kind in implied_inputs(op).items()}
    return {name: implied[name] if name in implied else known[name] for name in op.backward.inputs}


def check_backward(op: Declaration) -> None:
    backward = op.backward
    if backward is None:
        if op.saved:
            raise SpecError("saved arrays are written for a backward, but it has none. Add backward=.")
        return
    for culprit, may_be_optional in ((op, True), (backward, False)):
        for name, tensor in culprit.tensors.items():
            if tensor.inplace and not (tensor.optional and may_be_optional):
                raise SpecError(f"{culprit.name} updates {name} in place, which no gradient can follow.")
    if backward.backward is not None:
        raise SpecError(f"its backward, {backward.name}, has a backward too, but second derivatives are not taken.")
    _check_inputs(op, backward)
    _check_outputs(op, backward)


def _is_float(tensor: Tensor) -> bool:
    return any(format.kind == "float" for format in formats_of(tensor.dtype))


def _check_inputs(op: Declaration, backward: Declaration) -> None:
    gradients = {GRAD + name: tensor for name, tensor in op.outputs.items() if _is_float(tensor)}
    offered: dict[str, Argument] = {**op.inputs, **op.outputs, **op.saved, **gradients}
    implied = {name for name, kind in implied_inputs(op).items() if kind.name in (*op.dims, *op.dtypes)}
    for name, kind in backward.inputs.items():
        if name in implied:
            continue
        if name not in offered:
            raise SpecError(f"{backward.name} takes {name}, but a backward can take only {', '.join(offered)}.")
        if _described(kind) != _described(offered[name]):
            raise SpecError(
                f"{backward.name} takes {name} as {_described(kind)}, expected {_described(offered[name])}."
            )
        if name in op.inputs and getattr(op.inputs[name], "optional", False) and name not in backward.switches:
            raise SpecError(f"{name} is optional, so {backward.name} must declare it with optional=True too.")
    if not differentiable_outputs(op):
        raise SpecError(f"{backward.name} takes the gradient of no output. Expected {' or '.join(gradients) or 'one'}.")
    if unused := op.saved.keys() - backward.inputs.keys():
        raise SpecError(f"it saves {min(unused)}, which {backward.name} does not take.")


def _check_outputs(op: Declaration, backward: Declaration) -> None:
    sources = {GRAD + name: tensor for name, tensor in op.tensors.items() if _is_float(tensor) and not tensor.inplace}
    for name, tensor in (backward.written or backward).outputs.items():
        if name not in sources:
            raise SpecError(f"{backward.name} returns {name}, but a backward can return only {', '.join(sources)}.")
        source = sources[name]
        allowed = [_described(Tensor(dtype, *source.sizes)) for dtype in (source.dtype, f32)]
        if _described(tensor) not in allowed:
            raise SpecError(f"{backward.name} returns {name} as {_described(tensor)}, expected {allowed[0]}.")


def _described(kind: Argument) -> str:
    """Two kinds that read alike here accept the same values, apart from their limits."""
    if isinstance(kind, Tensor):
        axes = (repr(a) if isinstance(a, Maybe) else "*" * isinstance(a, Axes) + show(a) for a in kind.shape)
        notes = " (a list)" * isinstance(kind, TensorList) + " (or flat)" * kind.flat
        return f"{_described_dtype(kind)}[{', '.join(axes)}]{notes}"
    if isinstance(kind, Scalar):
        return f"a scalar {_described_dtype(kind)}" + (f" × {kind.count}" if kind.count else "")
    return f"the {type(kind).__name__} {kind}" if isinstance(kind, Dim | DType) else f"a {kind}"


def _described_dtype(kind: Tensor | Scalar) -> str:
    dtype = kind.dtype
    return f"{dtype}({'|'.join(sorted(map(str, dtype.options)))})" if isinstance(dtype, DType) else str(dtype)
