"""A declaration in words, for `opspec list`, `opspec show` and the op reference."""

import inspect
from typing import Any

from opspec.spec.arguments import Argument, Scalar, Tensor, TensorList
from opspec.spec.declaration import Declaration
from opspec.spec.expr import show
from opspec.spec.gradients import differentiable_inputs
from opspec.spec.symbols import Axes, Dim, DType


def call_form(op: Declaration) -> str:
    """As `axpy(x, y, a=1.0) -> out`."""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in op.signature.parameters.values()]
    returned = ", ".join(op.outputs)
    return f"{op.name}{inspect.Signature(bare)} -> {f'({returned})' if len(op.outputs) > 1 else returned or None}"


def describe_argument(kind: Argument) -> str:
    if isinstance(kind, Dim):
        return f"an integer, which sets {kind}"
    if isinstance(kind, DType):
        return f"a dtype, which sets {kind}"
    notes = ["optional"] if getattr(kind, "optional", False) else []
    if isinstance(kind, Tensor):
        traits = {
            "or a list of its items": isinstance(kind, TensorList),
            "or flat": kind.flat,
            "partly unused": kind.unused is not None,
            "updated in place": kind.inplace,
            "strided without a copy": kind.strided,
            f"starts as {kind.fill}": kind.fill is not None,
            f"with strides {kind.declared_strides}": kind.declared_strides is not None,
        }
        notes += [note for note, holds in traits.items() if holds]
    elif isinstance(kind, Scalar):
        bounds = (("at least", kind.min), ("above", kind.above), ("at most", kind.max))
        notes += [f"{words} {bound}" for words, bound in bounds if bound is not None]
    return ", ".join([repr(kind), *notes])


def describe_dim(dim: Dim) -> str:
    traits = {
        "any number of axes": isinstance(dim, Axes),
        "compiled in": dim.static,
        f"at least {dim.min}": dim.min > 0,
        f"at most {dim.limit}": dim.limit is not None,
        f"a multiple of {dim.multiple_of}": dim.multiple_of > 1,
    }
    return ", ".join(note for note, holds in traits.items() if holds) or "any size"


def summary(op: Declaration) -> dict[str, Any]:
    return {
        "name": op.name,
        "call": call_form(op),
        "doc": inspect.getdoc(op.reference) or "",
        "inputs": {name: describe_argument(kind) for name, kind in op.inputs.items()},
        "outputs": {name: describe_argument(kind) for name, kind in op.outputs.items()},
        "saved": {name: describe_argument(kind) for name, kind in op.saved.items()},
        "backward": op.backward and op.backward.name,
        "gradients": differentiable_inputs(op),
        "dims": {name: describe_dim(dim) for name, dim in op.dims.items()},
        "dtypes": {name: ", ".join(map(repr, dtype.options)) for name, dtype in op.dtypes.items()},
        "params": {name: f"{', '.join(map(str, p.values))} (default {p.default})" for name, p in op.params.items()},
        "requires": [show(condition) for condition, _ in (*op.requires, *op.requires_arch, *op.requires_aligned)],
        "variants": {v.name: "always" if v.when is True else show(v.when) for v in op.variants},
    }
