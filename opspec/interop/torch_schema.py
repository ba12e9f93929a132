"""How a call travels through torch's dispatcher, which takes half a microsecond for each argument.

The required tensors come first, and then one string of JSON with every value that is known while tracing. The rest
default to None, and cost nothing unless they are used: optional tensors, symbolic integers, and each seed's tensor.
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opspec.codegen.lowering.choices import Choices
from opspec.codegen.python.launcher import define
from opspec.interop.torch_source import spell_arguments
from opspec.runtime.arrays.torch_seeds import TensorKey
from opspec.runtime.call.checks import check_scalars, match_shapes
from opspec.runtime.call.runner import Runner, as_tuple
from opspec.spec.arguments import Argument, Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.declaration import Declaration
from opspec.spec.formats import u64
from opspec.spec.symbols import Dim, DType, formats_of


def _is_integer(kind: Argument) -> bool:
    """Only these can stay symbolic. torch compiles a custom op's floats in."""
    if isinstance(kind, Scalar):
        return all(format.kind != "float" for format in formats_of(kind.dtype))
    return isinstance(kind, Dim | Seed)


def _parameters(op: Declaration, mutating: bool = False) -> dict[str, str]:
    """The type of each of the custom op's parameters. Input i is a{i}, and its key k{i}."""
    required, optional, numbers = dict[str, str](), dict[str, str](), dict[str, str]()
    for index, kind in enumerate(op.inputs.values()):
        if isinstance(kind, TensorList):
            required[f"a{index}"] = "Tensor[]"
        elif isinstance(kind, Tensor):
            tensor = f"Tensor(a{index}!)" if kind.inplace and mutating else "Tensor"
            (optional if kind.optional else required)[f"a{index}"] = tensor + "?" * kind.optional
        elif _is_integer(kind):
            numbers[f"a{index}"] = "SymInt[]?" if getattr(kind, "count", None) else "SymInt?"
        if isinstance(kind, Seed):
            optional[f"k{index}"] = "Tensor?"
    return required | {"settings": "str"} | optional | numbers


def schema(op: Declaration, mutating: bool) -> str:
    declared = (f"{kind} {name}{'=None' * kind.endswith('?')}" for name, kind in _parameters(op, mutating).items())
    returns = "Tensor" if len(op.outputs) == 1 else f"({', '.join(['Tensor'] * len(op.outputs))})"
    return f"({', '.join(declared)}) -> {returns}"


def _concrete(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_concrete, value))
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


def _stays_symbolic(kind: Argument, items: tuple[Any, ...]) -> bool:
    """The dispatcher's integers are signed, so one in the upper half of a u64, as a seed may be, is compiled in.

    An export would take the guard for a constraint that its caller failed to state.
    """
    if not any(isinstance(item, torch.SymInt) for item in items):
        return False
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports SymPy, which eager calls do without

    is_unsigned = isinstance(kind, Seed) or (isinstance(kind, Scalar) and u64 in formats_of(kind.dtype))
    return not is_unsigned or torch.compiler.is_exporting() or not any(guard_or_false(n >= 2**63) for n in items)


def flatten(op: Declaration, arguments: Mapping[str, Any], pins: Choices) -> list[Any]:
    """The custom op's arguments for a call. Its scalars are checked now, while an error can still name its caller."""
    matched, passed, known = match_shapes(op, arguments), dict[str, Any](), dict[str, Any]()
    for index, (name, kind) in enumerate(op.inputs.items()):
        value = arguments[name]
        if isinstance(value, TensorKey):
            passed[f"k{index}"] = value.tensor
        elif isinstance(kind, Tensor):
            passed[f"a{index}"] = list(as_tuple(value)) if isinstance(kind, TensorList) else value
        elif _is_integer(kind) and _stays_symbolic(kind, as_tuple(value)):
            passed[f"a{index}"] = value
        else:
            known[name] = int(value) if isinstance(kind, Dim) else _concrete(value)
    checked = check_scalars(op, known, matched, skip=[name for name in op.inputs if name not in known])
    known |= {name: value.tolist() if hasattr(value, "tolist") else value for name, value in checked.items()}
    known |= {name: matched.choices[name] for name, kind in op.inputs.items() if isinstance(kind, Flag)}
    known |= {name: matched.choices[kind.name] for name, kind in op.inputs.items() if isinstance(kind, DType)}
    if op.list_input:
        known[op.list_input] = isinstance(arguments[op.list_input], list | tuple)
    passed["settings"] = json.dumps([pins, known], sort_keys=True)
    flat = [passed.get(name) for name in _parameters(op)]
    while flat[-1] is None:
        flat.pop()
    return flat


def kernel(op: Declaration, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Undo `flatten`, and try the launchers. A call that none takes goes to `fallback`, as to a Runner's `general`."""
    runner = functools.cache(lambda *pins: Runner(op, dict(pins), fallback))

    @functools.lru_cache(maxsize=1024)
    def read(settings: str) -> tuple[Callable[..., Any], list[Any]]:
        pins, known = json.loads(settings)
        values = (known.get(name) for name in op.inputs)
        return runner(*pins.items()).call, [tuple(value) if isinstance(value, list) else value for value in values]

    parameters, values = _parameters(op), {}
    for i, (name, kind) in enumerate(op.inputs.items()):
        if isinstance(kind, Tensor):
            values[name] = f"a{i} if known[{i}] else a{i}[0]" if isinstance(kind, TensorList) else f"a{i}"
        else:
            values[name] = f"a{i} if a{i} is not None else known[{i}]" if f"a{i}" in parameters else f"known[{i}]"
        if isinstance(kind, Seed):
            values[name] = f"TensorKey(k{i}) if k{i} is not None else {values[name]}"
    lines = [
        f"def generated({', '.join(name + '=None' * kind.endswith('?') for name, kind in parameters.items())}):",
        "    call, known = read(settings)",
        f"    return call({spell_arguments(op, values)})",
    ]
    return define("\n".join(lines), {"read": read, "TensorKey": TensorKey})
