"""Send a call to the framework that has to see it, or else straight to the runtime."""

import functools
from collections.abc import Mapping
from typing import Any

from opspec.errors import ArgumentError
from opspec.interop import routing
from opspec.runtime.call.runner import Runner, as_result, as_tuple


def run(runner: Runner, arguments: Mapping[str, Any], out: Any, stream: Any) -> Any:
    op = runner.op
    if routing.has_jax_arrays(arguments, out):
        if out is not None or stream is not None:
            raise ArgumentError(f"{op.name}: JAX owns its arrays and its stream, so out= and stream= cannot be used.")
        if updated := op.updated(arguments):
            raise ArgumentError(
                f"{op.name} updates {updated[0]} in place, but JAX arrays are immutable. "
                f"{op.name}.functional(...) returns the new {updated[0]} after the outputs."
            )
        return functional(runner, arguments)
    routing.check_followable(op.name, arguments, out)
    launch = functools.partial(runner.run, arguments, out, stream)
    if routing.has_traced_tensors(arguments, out):
        from opspec.interop import torch_ops

        launch = functools.partial(torch_ops.call, runner, arguments, out, stream)
    if routing.needs_gradients(arguments, out):
        from opspec.interop import torch_gradients

        return torch_gradients.forward_only(op, launch, arguments, out)
    return launch()


def functional(runner: Runner, arguments: Mapping[str, Any]) -> Any:
    """Change no argument: return the outputs, followed by an updated copy of each that the op would change."""
    if routing.has_jax_arrays(arguments):
        from opspec.interop import jax_ops

        return jax_ops.call(runner, arguments)
    copies = {}
    for name in runner.op.updated(arguments):
        copy = getattr(arguments[name], "clone", None) or getattr(arguments[name], "copy", None)
        if copy is None:
            raise ArgumentError(f"{runner.op.name}: {name} has neither clone() nor copy(). Copy it, and call the op.")
        copies[name] = copy()
    args, kwargs = runner.op.as_passed({**arguments, **copies})
    return as_result(dict(enumerate((*as_tuple(runner.call(*args, **kwargs)), *copies.values()))))
