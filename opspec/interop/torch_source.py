"""Small generated functions for torch's paths. A loop over an op's arguments would cost more than its launch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opspec.codegen.python.launcher import define
from opspec.runtime.call.runner import Runner
from opspec.spec.declaration import Declaration
from opspec.spec.formats import find_format
from opspec.spec.symbols import DType

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))


def spell_arguments(op: Declaration, values: Mapping[str, str]) -> str:
    """The text between the brackets of a call of the op, given the text of each input."""
    args, kwargs = op.as_passed(values)
    return ", ".join([*args, *(f"{name}={value}" for name, value in kwargs.items())])


def _variables(op: Declaration) -> dict[str, str]:
    return {name: f"a{index}" for index, name in enumerate(op.inputs)}


def positional(runner: Runner) -> Callable[..., Any]:
    """`runner.call`, taking every input in order and then the stream."""
    variables = _variables(runner.op)
    passed = spell_arguments(runner.op, variables)
    source = f"def generated({', '.join(variables.values())}, stream):\n    return call({passed}, stream=stream)"
    return define(source, {"call": runner.call})


def guarded(op: Declaration, arguments: Mapping[str, Any], apply: Callable[..., Any]) -> Callable[..., Any] | None:
    """A launcher that hands calls like this one to `apply(inputs, stream, *tensors that require grad)`.

    They have its types, its dtypes, so that autocast has nothing to do, and the same tensors that require grad.
    """
    if not all(type(arguments[name]) in _PLAIN for name in op.tensors):
        return None
    tensors = {name: arguments[name] for name in op.tensors if arguments[name] is not None}
    traits: Any = tuple((name, type(tensor), tensor.dtype, tensor.requires_grad) for name, tensor in tensors.items())
    formats = tuple((name, find_format(arguments[name])) for name, kind in op.inputs.items() if isinstance(kind, DType))
    return _guarded(op, traits, formats, apply)


@functools.cache
def _guarded(op: Declaration, traits: tuple[Any, ...], formats: tuple[Any, ...], apply: Any) -> Callable[..., Any]:
    variables, sources = _variables(op), []
    scope = {
        "apply": apply,
        "find_format": find_format,
        "grad_enabled": torch.is_grad_enabled,
        "dispatch_modes": torch._C._len_torch_dispatch_stack,
        "jit_tracing": torch._C._is_tracing,
        "functorch": torch._C._are_functorch_transforms_active,
    }
    misses = ["not grad_enabled()", "out is not None"]
    misses += [f"{variables[name]} is not None" for name in op.tensors.keys() - {name for name, *_ in traits}]
    for name, kind, dtype, requires_grad in traits:
        tensor = variables[name]
        scope |= {f"type_{tensor}": kind, f"dtype_{tensor}": dtype}
        misses += [f"type({tensor}) is not type_{tensor}", f"{tensor}.requires_grad is not {requires_grad}"]
        misses += [f"{tensor}.dtype is not dtype_{tensor}"]
        sources += [tensor] * requires_grad
    for name, format in formats:
        scope[f"format_{variables[name]}"] = format
        misses.append(f"find_format({variables[name]}) is not format_{variables[name]}")
    inputs = "".join(f"{variable}, " for variable in variables.values())
    lines = [
        f"def generated({inputs}out, stream):",
        f"    if {' or '.join(misses)} or dispatch_modes() or functorch() or jit_tracing():",
        "        return MISS",
        f"    return apply(({inputs}), stream, {', '.join(sources)})",
    ]
    return define("\n".join(lines), scope)
