"""Give a launch its declared backward as a `jax.custom_vjp`. Where there is no gradient, asking for one says why."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from opspec.errors import Error
from opspec.interop import backward
from opspec.interop.jax_launch import launch, vary_over, varying_axes
from opspec.runtime.call.runner import Runner
from opspec.spec import gradients
from opspec.spec.arguments import Tensor
from opspec.spec.declaration import GRAD

_ADVICE = " Use jax.lax.stop_gradient, or wrap the op in a jax.custom_vjp of your own."


def differentiable(runner: Runner, settings: Mapping[str, Any], operands: dict[str, Any]) -> list[Any]:
    """As in torch, a gradient is refused only if the backward pass reaches the op, so it can still compute a metric."""
    op, updated = runner.op, runner.op.updated(operands)
    types, axes = jax.tree.map(jax.typeof, operands), varying_axes(operands)
    second = f"{op.name} can be differentiated once at most, so no second derivative can be taken."

    def forward(primals: dict[str, Any]) -> tuple[list[Any], Any]:
        """Under jit, JAX traces this for each set of wanted inputs, but keeps only the last structure of the residuals.

        So that is the same for all sets, and the set travels as the bits of an empty array's size.
        """
        bits = sum(any(map(_is_wanted, jax.tree.leaves(primals[name]))) << bit for bit, name in enumerate(types))
        values, saving, marker = custom_vjp_primal_tree_values(primals), gradients.saving(op), jnp.zeros((0, bits))
        if op.backward is None or backward.obstacle(op, updated, []):
            return _refusing(runner, settings, values, second), ({}, marker)
        results = _refusing(backward.runner_of(runner, saving), settings, values, second)
        known = values | dict(zip(saving.outputs, results, strict=True))
        return results[: len(op.outputs)], ({name: known[name] for name in op.backward.inputs if name in known}, marker)

    def reverse(residuals: Any, incoming: list[Any]) -> tuple[dict[str, Any]]:
        kept, marker = residuals
        wanted = [name for bit, name in enumerate(types) if marker.shape[1] >> bit & 1]
        # JAX 0.7 wants one structure whatever is wanted, so the others are zeros, which it drops.
        zeros = jax.tree.map(lambda type: SymbolicZero(type.to_tangent_aval()), types)
        if not wanted or all(map(_is_missing, incoming)):
            return (zeros,)
        if obstacle := backward.obstacle(op, updated, wanted):
            raise Error(obstacle + _ADVICE)
        form = backward.form_for(op, wanted)
        for name, gradient in zip(op.outputs, incoming, strict=True):
            is_missing = _is_missing(gradient)
            if GRAD + name not in form.inputs:
                if not is_missing:
                    raise Error(backward.unfollowed(op, name) + _ADVICE)
            elif is_missing and not form.tensors[GRAD + name].optional:
                kept = kept | {GRAD + name: vary_over(jnp.zeros(gradient.shape, gradient.dtype), axes)}
            else:
                kept = kept | {GRAD + name: None if is_missing else gradient}
        constants = {name: value for name, value in settings.items() if name in form.inputs}
        constants |= backward.implied_arguments(op, {**settings, **types})
        results = _refusing(backward.runner_of(runner, form), constants, kept, second)
        returned = dict(zip(form.outputs, results, strict=True))
        found = {name: _like(returned[GRAD + name], op.tensors[name], types[name]) for name in wanted}
        return (zeros | found,)

    function = jax.custom_vjp(lambda operands: launch(runner, settings, operands))
    function.defvjp(forward, reverse, symbolic_zeros=True)
    return function(operands)


def _is_wanted(primal: Any) -> bool:
    return primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)


def _is_missing(gradient: Any) -> bool:
    return isinstance(gradient, SymbolicZero) or gradient.dtype == jax.dtypes.float0


def _like(gradient: Any, tensor: Tensor, passed: Any) -> Any:
    if isinstance(passed, list | tuple):
        return type(passed)(map(_typed, gradient, passed))
    return _typed(backward.shaped_like(gradient, tensor, passed.shape), passed)


def _typed(gradient: Any, like: Any) -> Any:
    """On a mesh with explicit axes, an array's sharding is part of its type, and its gradient must have that too."""
    gradient = gradient.astype(like.dtype)
    return jax.sharding.reshard(gradient, like.sharding) if any(like.sharding.spec) else gradient


def _refusing(runner: Runner, settings: Mapping[str, Any], operands: dict[str, Any], reason: str) -> list[Any]:
    function = jax.custom_jvp(lambda operands: launch(runner, settings, operands))

    @function.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise Error(reason + _ADVICE)

    return function(operands)
