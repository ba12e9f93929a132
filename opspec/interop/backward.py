"""What torch's and JAX's gradients share: the backward's arguments and results, and the reasons for having none."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from opspec.runtime import settings
from opspec.runtime.call.checks import match_shapes
from opspec.runtime.call.runner import Runner
from opspec.runtime.call.selection import current_bundle
from opspec.spec import gradients
from opspec.spec.arguments import Tensor
from opspec.spec.declaration import GRAD, Declaration
from opspec.spec.symbols import Maybe


@functools.cache
def runner_of(runner: Runner, form: Declaration) -> Runner:
    """A runner for a form of the op, which keeps its pins, or for a form of its backward."""
    is_forward = form.reference is runner.op.reference
    return Runner(form, runner.selector.pins if is_forward else {}, runner.general)


def form_for(op: Declaration, wanted: Collection[str]) -> Declaration:
    """The backward that skips what is not wanted. Where a bundle holds only the whole one, that saves a compile."""
    form = gradients.backward_for(op, wanted)
    return op.backward if op.backward and _is_bundled(op.backward) and not _is_bundled(form) else form


def _is_bundled(op: Declaration) -> bool:
    bundle = current_bundle()
    return bundle is not None and bool(bundle.architectures(op))


def implied_arguments(op: Declaration, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The backward's sizes and dtypes that the forward reads from its arrays."""
    if not (implied := gradients.implied_inputs(op)):
        return {}
    matched = match_shapes(op, arguments)
    symbols = {**matched.choices, **matched.sizes}
    return {name: symbols[kind.name] for name, kind in implied.items()}


def shaped_like(gradient: Any, tensor: Tensor, shape: tuple[int, ...]) -> Any:
    """A backward returns every declared axis, but the input may have been flat, or have left a Maybe out."""
    if gradient.ndim == len(shape):
        return gradient
    if tensor.flat:
        return gradient.reshape(shape)
    return gradient.sum(next(index for index, axis in enumerate(tensor.shape) if isinstance(axis, Maybe)))


def obstacle(op: Declaration, updated: list[str], wanted: list[str]) -> str | None:
    """Why a call cannot give the gradients of these inputs, if it cannot."""
    if op.backward is None and all(name.startswith(GRAD) for name in op.outputs) and op.outputs:
        return f"{op.declared_name} is a backward, and has none of its own, so no second derivative can be taken."
    if op.backward is None:
        return f"{op.name} is forward-only: it declares no backward, so no gradient can pass through it."
    if updated:
        return f"{op.declared_name} updated {updated[0]} in place, so no gradient can pass through that call."
    if not settings.may_compile() and _is_bundled(op) and not _is_bundled(gradients.saving(op)):
        return f"The bundle was built without {op.name}'s backward, and OPSPEC_JIT=0 forbids compiling it."
    covered = gradients.differentiable_inputs(op)
    missing = next((name for name in wanted if name not in covered), None)
    return missing and f"{op.declared_name} has no gradient for {missing}: its backward returns no {GRAD}{missing}."


def unfollowed(op: Declaration, output: str) -> str:
    return f"No gradient can pass through {op.declared_name}'s output {output}: its backward takes no {GRAD}{output}."
