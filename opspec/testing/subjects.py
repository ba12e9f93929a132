"""What cases are drawn for: an op, or for a check of its gradients, the op and its backward taken as one."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator

from opspec.operation import Operation
from opspec.spec.declaration import GRAD, Declaration
from opspec.spec.forms import optional_outputs
from opspec.spec.gradients import backward_for, differentiable_inputs, saving

_MOST_SUBSETS = 4


@functools.cache
def subject(op: Declaration, gradient: tuple[str, ...]) -> Declaration:
    """With a gradient, the backward with the forward's inputs added, which bring their domains and limits."""
    if not gradient:
        return op
    backward = backward_for(op, gradient)
    joint = dataclasses.replace(
        backward,
        inputs={**backward.inputs, **op.inputs},
        requires=(*op.requires, *backward.requires),
        requires_arch=(*op.requires_arch, *backward.requires_arch),
        example={**op.example, **backward.example},
    )
    parameters = {**backward.signature.parameters, **op.signature.parameters}.values()
    vars(joint)["signature"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
    return joint


def wanted_gradients(op: Declaration) -> Iterator[tuple[str, ...]]:
    """All of the gradients, then subsets that let the backward skip some of its work."""
    if op.backward is None:
        return
    every = differentiable_inputs(op)
    optional = [name.removeprefix(GRAD) for name in optional_outputs(op.backward)]
    subsets = [[name for name in every if name not in optional], *([n for n in every if n != one] for one in optional)]
    yield tuple(every)
    yield from [subset for subset in dict.fromkeys(map(tuple, subsets)) if 0 < len(subset) < len(every)][:_MOST_SUBSETS]


@functools.cache
def _operation(form: Declaration) -> Operation:
    return Operation(form)


def backward_op(op: Operation, gradient: tuple[str, ...]) -> Operation:
    return _operation(backward_for(op._declaration, gradient))


def saving_op(op: Operation, variant: str | None = None) -> Operation:
    """It keeps the op's pinned Params."""
    pins = {name: value for name, value in op._pins.items() if name != "variant"}
    return _operation(saving(op._declaration)).specialize(**pins, **({"variant": variant} if variant else {}))


def forward_of(op: Operation) -> Operation | None:
    """For a backward with no reference of its own, the op in its module that names it."""
    declaration = op._declaration
    if "NotImplemented" not in declaration.reference.__code__.co_names:
        return None
    neighbours = vars(sys.modules[op.__module__]).values() if op.__module__ in sys.modules else ()
    return next((n for n in neighbours if isinstance(n, Operation) and n._declaration.backward is declaration), None)
