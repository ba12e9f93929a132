"""Send a call that no launcher took to the framework that has to see it, or else straight to the runtime."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from opspec.errors import ArgumentError
from opspec.interop import routing
from opspec.runtime.call.runner import Runner, as_result, as_tuple


@functools.cache
def _module(name: str) -> Any:
    """These import their framework. An import statement on every call would cost a microsecond."""
    return importlib.import_module(f"opspec.interop.{name}")


def run(runner: Runner, arguments: Mapping[str, Any], out: Any, stream: Any) -> Any:
    op = runner.op
    arrays = routing.arrays_of(op, arguments, out)
    tensors = routing.torch_tensors(arrays)
    is_all_torch = tensors and len(tensors) == len(arrays)
    if not is_all_torch and routing.has_jax_arrays(arrays, arguments):
        if out is not None or stream is not None:
            raise ArgumentError(f"{op.name}: JAX owns its arrays and its stream, so out= and stream= cannot be used.")
        if updated := op.updated(arguments):
            raise ArgumentError(
                f"{op.name} updates {updated[0]} in place, but JAX arrays are immutable. "
                f"{op.name}.functional(...) returns the new {updated[0]} after the outputs."
            )
        return _module("jax_calls").call(runner, arguments)
    if tensors:
        return _module("torch_calls").run(runner, arguments, tensors, out, stream)
    return runner.run(arguments, out, stream)


def functional(runner: Runner, arguments: Mapping[str, Any]) -> Any:
    """Change no argument: return the outputs, followed by an updated copy of each that the op would change."""
    if routing.has_jax_arrays(routing.arrays_of(runner.op, arguments), arguments):
        return _module("jax_calls").call(runner, arguments)
    copies = {}
    for name in runner.op.updated(arguments):
        copy = getattr(arguments[name], "clone", None) or getattr(arguments[name], "copy", None)
        if copy is None:
            raise ArgumentError(f"{runner.op.name}: {name} has neither clone() nor copy(). Copy it, and call the op.")
        copies[name] = copy()
    args, kwargs = runner.op.as_passed({**arguments, **copies})
    return as_result(dict(enumerate((*as_tuple(runner.call(*args, **kwargs)), *copies.values()))))
