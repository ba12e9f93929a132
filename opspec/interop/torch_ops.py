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

from opspec.codegen.python.launcher import define
from opspec.errors import ArgumentError, Error
from opspec.interop import routing, torch_gradients
from opspec.interop.torch_source import spell_arguments
from opspec.runtime.arrays.torch_arrays import TORCH
from opspec.runtime.arrays.torch_seeds import TensorKey
from opspec.runtime.call import scalars
from opspec.runtime.call.checks import match_shapes
from opspec.runtime.call.runner import Runner, as_result, as_tuple, naming
from opspec.spec.arguments import Argument, Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.declaration import Declaration
from opspec.spec.formats import Format, find_format, u64
from opspec.spec.summary import summary
from opspec.spec.symbols import DType, formats_of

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
        keys = {name: TensorKey.draw(tensors[0].device) for name in _seeds(op) if arguments[name] is None}
        try:
            results = as_tuple(register(runner)(*flatten(op, {**arguments, **keys}, runner.selector.pins)))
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


def _seeds(op: Declaration) -> list[str]:
    return [name for name, kind in op.inputs.items() if isinstance(kind, Seed)]


def _is_float(kind: Argument) -> bool:
    return isinstance(kind, Scalar) and any(format.kind == "float" for format in formats_of(kind.dtype))


def _is_unsigned(kind: Argument) -> bool:
    """torch's integers are signed, so the upper half of a u64 travels as negative numbers."""
    return isinstance(kind, Seed) or (isinstance(kind, Scalar) and kind.dtype is u64 and not kind.count)


def _schema_type(index: int, kind: Argument) -> str:
    optional = "?" if getattr(kind, "optional", False) else ""
    if isinstance(kind, TensorList):
        return "Tensor[]"
    if isinstance(kind, Tensor):
        return (f"Tensor(a{index}!)" if kind.inplace else "Tensor") + optional
    if isinstance(kind, Scalar):
        return ("float" if _is_float(kind) else "SymInt") + ("[]" if kind.count else "") + optional
    return {Flag: "bool", Seed: "SymInt?", DType: "str"}.get(type(kind), "SymInt")


def _schema(op: Declaration) -> str:
    """The op's own arguments, a key's tensor for each seed, whether its list is one array, and its pins as JSON."""
    declared = [f"{_schema_type(index, kind)} arg{index}" for index, kind in enumerate(op.inputs.values())]
    declared += [f"Tensor? key{index}" for index in range(len(_seeds(op)))]
    declared += ["bool is_stack"] * bool(op.list_input) + ["str pins"]
    returns = "Tensor" if len(op.outputs) == 1 else f"({', '.join(['Tensor'] * len(op.outputs))})"
    return f"({', '.join(declared)}) -> {returns}"


def flatten(op: Declaration, arguments: Mapping[str, Any], pins: Mapping[str, Any]) -> list[Any]:
    flat, is_stack = [], []
    for name, kind in op.inputs.items():
        value = arguments[name]
        if isinstance(kind, TensorList):
            is_stack = [not isinstance(value, list | tuple)]
            value = list(as_tuple(value))
        elif isinstance(kind, DType):
            value = getattr(find_format(value), "name", None)
        elif isinstance(kind, Flag):
            value = bool(value)
        elif isinstance(value, TensorKey):
            value = None
        elif _is_unsigned(kind) and value is not None and not isinstance(value, torch.SymInt):
            value = (scalars.integer(name, value, u64) + 2**63) % 2**64 - 2**63
        elif isinstance(value, float) and value.is_integer() and not _is_float(kind):
            value = int(value)
        flat.append(value)
    keys = [getattr(arguments[name], "tensor", None) for name in _seeds(op)]
    return [*flat, *keys, *is_stack, json.dumps(pins, sort_keys=True)]


def _kernel(op: Declaration, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Undo `flatten`, and try the launchers. A call that none takes goes to `fallback`, as to a Runner's `general`."""
    seeds, values = _seeds(op), {}
    for index, (name, kind) in enumerate(op.inputs.items()):
        value = f"a{index}"
        if isinstance(kind, TensorList):
            value = f"{value}[0] if is_stack else {value}"
        elif isinstance(kind, Scalar) and kind.count:
            value = f"{value} and tuple({value})"
        elif _is_unsigned(kind):
            value = f"{value} % 2**64 if type({value}) is int else {value}"
        if name in seeds:
            value = f"TensorKey(k{seeds.index(name)}) if k{seeds.index(name)} is not None else {value}"
        values[name] = value
    parameters = [*(f"a{index}" for index in range(len(values))), *(f"k{index}" for index in range(len(seeds)))]
    parameters += ["is_stack"] * bool(op.list_input) + ["pins"]
    call_with = functools.cache(lambda pins: Runner(op, json.loads(pins), fallback).call)
    source = f"def generated({', '.join(parameters)}):\n    return call_with(pins)({spell_arguments(op, values)})"
    return define(source, {"call_with": call_with, "TensorKey": TensorKey})


def register(runner: Runner) -> Any:
    """Return the custom op of the runner's declaration, which serves it whatever is pinned."""
    with _lock:
        if runner.op not in _registered:
            _registered[runner.op] = _define(runner.op, runner.general)
    return _registered[runner.op]


def _name(op: Declaration) -> str:
    """torch keeps compiled and exported graphs by an op's name, so the name changes when the interface does."""
    described = summary(op)
    interface = [op.reference.__module__, _schema(op), *(described[part] for part in ("inputs", "outputs", "dtypes"))]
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
                return _registered[op](*flatten(op, arguments, runner.selector.pins))
        return runner.run(arguments)

    def allocate(runner: Runner, arguments: Mapping[str, Any], out: None, stream: None) -> Any:
        like = _on_one_device(op, arguments)[0]
        return as_result({n: _empty(like, output) for n, output in match_shapes(op, arguments).outputs.items()})

    _LIBRARY.define(name + _schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, _kernel(op, at_autograd), "Autograd")
    _LIBRARY.impl(name, _kernel(op, Runner.run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"opspec::{name}", _kernel(op, allocate), lib=_LIBRARY)
    return getattr(torch.ops.opspec, name).default


def _empty(like: Any, output: Any) -> Any:
    dtype = TORCH.native_dtype(output.format)
    if output.strides is None:
        return like.new_empty(output.shape, dtype=dtype)
    return like.new_empty_strided(output.shape, output.strides, dtype=dtype)
