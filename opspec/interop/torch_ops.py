"""Ops as torch custom ops, with schemas from their declarations. Only tracers and compiled graphs call these.

Both the autograd kernel and the backend kernel start with the generated launchers, so a compiled graph enters Python
once for each call. `torch.library.custom_op` would enter it twice, and check the arguments again each time.
"""

import functools
import hashlib
import itertools
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opspec.errors import ArgumentError, Error
from opspec.interop import routing, torch_gradients
from opspec.interop.torch_schema import flatten, kernel, schema
from opspec.runtime.arrays.torch_arrays import TORCH
from opspec.runtime.arrays.torch_seeds import TensorKey
from opspec.runtime.call.checks import match_shapes
from opspec.runtime.call.runner import Runner, as_result, as_tuple, naming
from opspec.spec.arguments import Seed
from opspec.spec.declaration import Declaration
from opspec.spec.formats import Format
from opspec.spec.summary import summary

_LIBRARY = torch.library.Library("opspec", "FRAGMENT")
_PLAIN = torch.Tensor.__torch_dispatch__
_registered: dict[Declaration, Any] = {}
_lock = threading.Lock()


def lacks_memory(tensors: list[Any]) -> bool:
    """Meta tensors have none. Nor, perhaps, has a subclass that takes over the dispatcher, as fake tensors do."""
    return any([tensor.is_meta or type(tensor).__torch_dispatch__ is not _PLAIN for tensor in tensors])  # noqa: C419


def call(runner: Runner, arguments: Mapping[str, Any], out: Any, stream: Any) -> Any:
    """Run the op through torch's dispatcher, so that a tracer sees it."""
    op = runner.op
    with naming(op.name):
        if stream is not None:
            raise ArgumentError("stream= cannot be traced. Use `with torch.cuda.stream(...)` instead.")
        match_shapes(op, arguments, out)
        tensors = _on_one_device(op, arguments, out)
        fresh = [name for name, kind in op.inputs.items() if isinstance(kind, Seed) and arguments[name] is None]
        keys = {name: TensorKey.draw(tensors[0].device) for name in fresh}
        try:
            results = as_tuple(_dispatch(runner, {**arguments, **keys}))
        except (RuntimeError, TypeError, AssertionError) as error:
            wrappers = [type(tensor) for tensor in tensors if _is_wrapper(tensor)]
            if isinstance(error, Error) or not wrappers:
                raise
            advice = "its to_local(), and wrap the result" if hasattr(wrappers[0], "to_local") else "a plain tensor"
            raise ArgumentError(f"a {wrappers[0].__name__} cannot run an op. Pass {advice}.") from error
    if out is not None:
        results = tuple(target.copy_(result) for target, result in zip(as_tuple(out), results, strict=True))
    return as_result(dict(enumerate(results)))


def _is_wrapper(tensor: Any) -> bool:
    kind = type(tensor)
    return kind.__torch_dispatch__ is not _PLAIN and kind.__name__ not in ("FakeTensor", "FunctionalTensor")


def _on_one_device(op: Declaration, arguments: Mapping[str, Any], out: Any = None) -> list[Any]:
    """The dispatcher would take one meta tensor among real ones as a request for shapes alone."""
    named = {name: as_tuple(arguments[name]) for name in op.tensors} | {op.out_keyword: as_tuple(out)}
    arrays = [(name, array) for name, group in named.items() for array in group]
    first, like = next((name, array) for name, array in arrays if isinstance(array, torch.Tensor))
    for name, array in arrays:
        if not isinstance(array, torch.Tensor):
            raise ArgumentError(f"{name} is a {type(array).__name__}, but torch is tracing, and sees only tensors.")
        if array.device != like.device:
            raise ArgumentError(
                f"{name} is on {array.device}, but {first} is on {like.device}. Put all arrays on one device."
            )
    return [array for _, array in arrays]


@torch.compiler.allow_in_graph
def _call_by_token(token: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(routing.OPS_BY_TOKEN[token], method)(*args, **kwargs)


def call_under_dynamo(token: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo reads this function, and records the one above unread. That one then runs as Python, on fake tensors."""

    def plain(value: Any) -> Any:
        return value.name if isinstance(value, Format) else value

    return _call_by_token(
        token, method, *[plain(arg) for arg in args], **{key: plain(arg) for key, arg in kwargs.items()}
    )


def register(runner: Runner) -> Any:
    """Return the overloads of the custom op for the runner's declaration, which serve it whatever is pinned."""
    with _lock:
        if runner.op not in _registered:
            _registered[runner.op] = _define(runner.op, runner.general)
    return _registered[runner.op]


def _dispatch(runner: Runner, arguments: Mapping[str, Any]) -> Any:
    """Only a call that does update an argument says so: inductor fails on one whose mutable arguments are all None."""
    overloads = register(runner)
    overload = overloads.mutating if runner.op.updated(arguments) else overloads.default
    return overload(*flatten(runner.op, arguments, runner.selector.pins))


def _name(op: Declaration) -> str:
    """torch keeps compiled and exported graphs by an op's name, so the name changes when the interface does."""
    described = summary(op)
    interface = [
        op.reference.__module__,
        schema(op, True),
        *(described[part] for part in ("inputs", "outputs", "dtypes")),
    ]
    stem = f"{op.name}_{hashlib.sha256(json.dumps(interface).encode()).hexdigest()[:8]}"
    return next(name for i in itertools.count() if not hasattr(torch.ops.opspec, name := f"{stem}{i or ''}"))


def _define(op: Declaration, general: Callable[..., Any]) -> Any:
    name, direct = _name(op), functools.cache(lambda runner: Runner(op, runner.selector.pins, general))

    def at_autograd(runner: Runner, arguments: Mapping[str, Any], out: None, stream: None) -> Any:
        tensors = routing.arrays_of(op, arguments)
        if torch_gradients.are_needed(tensors):
            return torch_gradients.call(direct(runner), arguments, None, None)
        if lacks_memory(tensors) or torch._C._len_torch_dispatch_stack():
            with torch._C._AutoDispatchBelowAutograd(), torch.no_grad():
                return _dispatch(runner, arguments)
        return runner.run(arguments)

    def allocate(runner: Runner, arguments: Mapping[str, Any], out: None, stream: None) -> Any:
        like = _on_one_device(op, arguments)[0]
        return as_result({n: _empty(like, output) for n, output in match_shapes(op, arguments).outputs.items()})

    in_place = [tensor for tensor in op.tensors.values() if tensor.inplace]
    overloads = {name: False} if all(tensor.optional for tensor in in_place) else {}
    for overload, mutating in (overloads | ({f"{name}.mutating": True} if in_place else {})).items():
        _LIBRARY.define(overload + schema(op, mutating), tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(overload, kernel(op, at_autograd), "Autograd")
        _LIBRARY.impl(overload, kernel(op, Runner.run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"opspec::{overload}", kernel(op, allocate), lib=_LIBRARY)
    return getattr(torch.ops.opspec, name)


def _empty(like: Any, output: Any) -> Any:
    dtype = TORCH.native_dtype(output.format)
    if output.strides is None:
        return like.new_empty(output.shape, dtype=dtype)
    return like.new_empty_strided(output.shape, output.strides, dtype=dtype)
