"""An op with optional outputs has a form for each choice of them, and each form is an ordinary declaration.

The arrays that a forward saves are optional outputs, and so are the gradients that a backward can skip. In a form that
leaves one out, it is an empty scratch array, so that templates can still name it, and `has_<name>` is false.
"""

import copy
import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from opspec.spec.arguments import Tensor
from opspec.spec.declaration import GRAD, Declaration
from opspec.spec.entry import Leaf
from opspec.spec.expr import Expr, Size, substitute, where
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import Axes, given


def optional_outputs(op: Declaration) -> list[str]:
    return [name for name, tensor in (op.written or op).outputs.items() if tensor.optional]


def as_optional(tensor: Tensor) -> Tensor:
    return _changed(tensor, optional=True)


def form(op: Declaration, kept: Collection[str]) -> Declaration:
    """The form of `op` that returns, of its optional outputs, those in `kept`. Equal requests get the same object."""
    written = op.written or op
    optional = optional_outputs(written)
    return _form(written, tuple(name for name in optional if name in kept)) if optional else written


def form_named(op: Declaration, name: str) -> Declaration | None:
    optional, digits = optional_outputs(op), name.rpartition("_")[2]
    requests = (optional, [output for output, digit in zip(optional, digits, strict=False) if digit == "1"])
    return next((found for kept in requests if (found := form(op, kept)).name == name), None)


def _name(op: Declaration, kept: tuple[str, ...]) -> str:
    """The form that a direct call gets has the op's name. A backward's others add a digit for each optional output."""
    optional = optional_outputs(op)
    if list(kept) == [name for name in optional if name not in op.saved]:
        return op.name
    if list(kept) == optional:
        return f"{op.name}_saving"
    return f"{op.name}_{''.join(str(int(name in kept)) for name in optional)}"


@functools.cache
def _form(op: Declaration, kept: tuple[str, ...]) -> Declaration:
    outputs, dropped = dict(op.outputs), {}
    defined: dict[str, Size] = {}
    facts: dict[str, Any] = {}
    for name in optional_outputs(op):
        tensor, source = op.outputs[name], name.removeprefix(GRAD)
        is_written: Size = name in kept
        if name not in kept:
            del outputs[name]
            dropped[name] = Tensor(tensor.dtype, *[0] * max(len(tensor.shape), 1))
            facts[f"{name}.address"] = 0
        elif name not in op.saved and source in op.tensors and op.tensors[source].optional:
            is_written, outputs[name] = given(source), _empty_unless(given(source), tensor)
        else:
            outputs[name] = _changed(tensor, optional=False)
        defined[f"has_{name}"] = facts[f"{name}.given"] = is_written
    variants = [
        _changed(
            _substituted(variant, facts),
            scratch={**_substituted(variant.scratch, facts), **dropped},
            define={**_substituted(variant.define, facts), **defined},
            params=tuple(op.params_of(variant).values()),  # even those that only a skipped kernel mentions
        )
        for variant in op.variants
    ]
    return dataclasses.replace(
        op,
        name=_name(op, kept),
        outputs=outputs,
        variants=tuple(variants),
        compare={name: accuracy for name, accuracy in op.compare.items() if name not in dropped},
        requires_aligned=_substituted(op.requires_aligned, facts),
        flops=_substituted(op.flops, facts),
        bytes_moved=_substituted(op.bytes_moved, facts),
        written=op,
    )


def _empty_unless(condition: Expr, tensor: Tensor) -> Tensor:
    """The gradient of an absent input has no elements. Where only Axes are there to shrink, it is zeros."""
    shape = list(tensor.sizes)
    plain = [index for index, size in enumerate(shape) if not isinstance(size, Axes)]
    if not plain:
        return _changed(tensor, optional=False, fill=tensor.fill or 0)
    shape[plain[0]] = where(condition, shape[plain[0]], 0)
    return _changed(tensor, optional=False, shape=tuple(shape))


def _changed(frozen: Any, **fields: object) -> Any:
    changed = copy.copy(frozen)
    vars(changed).update(fields)
    return changed


def _substituted(part: Any, facts: Mapping[str, Any]) -> Any:
    """Any part of a declaration, with these values put into all of its expressions."""
    if isinstance(part, Expr):
        return substitute(part, facts)
    if isinstance(part, Variant | Kernel | TensorMap | Tensor):
        return _changed(part, **_substituted(vars(part), facts))
    if isinstance(part, Mapping):
        return {key: _substituted(value, facts) for key, value in part.items()}
    if isinstance(part, Leaf):
        return part._replace(value=_substituted(part.value, facts))
    return tuple(_substituted(item, facts) for item in part) if isinstance(part, tuple) else part
