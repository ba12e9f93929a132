"""Ops as torch custom ops, with schemas from their declarations. Imported only once the caller has imported torch."""

import hashlib
import itertools
import json
import threading
from collections.abc import Mapping
from typing import Any

import torch

from opspec.errors import ArgumentError
from opspec.interop.routing import OPS_BY_TOKEN, leaves
from opspec.runtime.arrays.torch_arrays import TORCH
from opspec.runtime.call import scalars
from opspec.runtime.call.arguments import named_outputs
from opspec.runtime.call.checks import match_shapes
from opspec.runtime.call.runner import Runner, as_result, as_tuple, naming
from opspec.spec.arguments import Argument, Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.formats import Format, find_format, u64
from opspec.spec.summary import summary
from opspec.spec.symbols import DType, formats_of

_registered: dict[Runner, Any] = {}
_lock = threading.Lock()
_call_sites = itertools.count(1)


def call(runner: Runner, arguments: Mapping[str, Any], out: Any, stream: Any) -> Any:
    """Run the op through torch's dispatcher, so that a tracer sees it."""
    op = runner.op
    with naming(op.name):
        if stream is not None:
            raise ArgumentError("stream= cannot be traced. Use `with torch.cuda.stream(...)` instead.")
        match_shapes(op, arguments, out)
        outputs = named_outputs(op, out)
        returned = as_tuple(custom_op(runner)(*flatten(runner, arguments)))
    results = dict(zip(op.outputs, returned, strict=True))
    return as_result({name: array.copy_(results[name]) for name, array in outputs.items()} or results)


@torch.compiler.allow_in_graph
def _call_by_token(token: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(OPS_BY_TOKEN[token], method)(*args, **kwargs)


def call_under_dynamo(token: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo reads this function, and records the one above unread. That one then runs as Python, on fake tensors."""

    def plain(value: Any) -> Any:
        return value.name if isinstance(value, Format) else value

    return _call_by_token(
        token, method, *[plain(arg) for arg in args], **{key: plain(arg) for key, arg in kwargs.items()}
    )


def _is_float(kind: Scalar) -> bool:
    return any(f.kind == "float" for f in formats_of(kind.dtype))


def _schema_type(index: int, kind: Argument) -> str:
    optional = "?" if getattr(kind, "optional", False) else ""
    if isinstance(kind, TensorList):
        return "Tensor[]"
    if isinstance(kind, Tensor):
        return (f"Tensor(a{index}!)" if kind.inplace else "Tensor") + optional
    if isinstance(kind, Scalar):
        return ("float" if _is_float(kind) else "SymInt") + ("[]" if kind.count else "") + optional
    return {Flag: "bool", Seed: "SymInt?", DType: "str"}.get(type(kind), "SymInt")


def _is_unsigned(kind: Argument) -> bool:
    """torch's integers are signed, so the upper half of a u64 travels as negative numbers."""
    return isinstance(kind, Seed) or (isinstance(kind, Scalar) and kind.dtype is u64 and not kind.count)


def flatten(runner: Runner, arguments: Mapping[str, Any]) -> list[Any]:
    """The custom op's arguments: the op's own, whether its list is one array, and a number for the call site.

    Calls that draw afresh get different numbers, so that no compiler takes two of them for one.
    """
    flat, is_stack, fresh = [], False, False
    for name, kind in runner.op.inputs.items():
        value = arguments[name]
        fresh |= isinstance(kind, Seed) and value is None
        if isinstance(kind, TensorList):
            is_stack = not isinstance(value, list | tuple)
            value = [value] if is_stack else list(value)
        elif isinstance(kind, DType):
            value = getattr(find_format(value), "name", None)
        elif isinstance(kind, Flag):
            value = bool(value)
        elif _is_unsigned(kind) and value is not None and not isinstance(value, torch.SymInt):
            value = (scalars.integer(name, value, u64) + 2**63) % 2**64 - 2**63
        elif isinstance(value, float) and value.is_integer() and not (isinstance(kind, Scalar) and _is_float(kind)):
            value = int(value)
        flat.append(value)
    return [*flat, is_stack, next(_call_sites) if fresh else 0]


def _unflatten(runner: Runner, flat: tuple[Any, ...]) -> dict[str, Any]:
    arguments = dict(zip(runner.op.inputs, flat, strict=False))
    for name, kind in runner.op.inputs.items():
        if isinstance(kind, TensorList) and flat[-2]:
            arguments[name] = arguments[name][0]
        elif _is_unsigned(kind) and type(arguments[name]) is int:
            arguments[name] %= 2**64
    return arguments


def custom_op(runner: Runner) -> Any:
    with _lock:
        if runner not in _registered:
            _registered[runner] = _register(runner)
    return _registered[runner]


def _register(runner: Runner) -> Any:
    op = runner.op
    # torch caches compiled graphs by an op's name, so the name has to change when the declaration does.
    digest = hashlib.sha256(json.dumps([summary(op), runner.selector.pins]).encode()).hexdigest()[:8]
    name = next(n for i in itertools.count() if not hasattr(torch.ops.opspec, n := f"{op.name}_{digest}{i or ''}"))
    declared = [f"{_schema_type(index, kind)} arg{index}" for index, kind in enumerate(op.inputs.values())]
    returns = "Tensor" if len(op.outputs) == 1 else f"({', '.join(['Tensor'] * len(op.outputs))})"
    is_random = any(isinstance(kind, Seed) for kind in op.inputs.values())

    def run(*flat: Any) -> Any:
        args, kwargs = op.as_passed(_unflatten(runner, flat))
        with torch.no_grad():
            return runner.call(*args, **kwargs)

    def allocate(*flat: Any) -> Any:
        arguments = _unflatten(runner, flat)
        like = next(leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor))
        outputs = match_shapes(op, arguments).outputs
        return as_result({n: like.new_empty(o.shape, dtype=TORCH.native_dtype(o.format)) for n, o in outputs.items()})

    definition = torch.library.custom_op(
        f"opspec::{name}",
        run,
        mutates_args=[f"arg{i}" for i, kind in enumerate(op.inputs.values()) if getattr(kind, "inplace", False)],
        schema=f"({', '.join(declared)}, bool is_stack, int site) -> {returns}",
        **({"tags": (torch.Tag.nondeterministic_seeded,)} if is_random else {}),
    )
    definition.register_fake(allocate)
    return definition
