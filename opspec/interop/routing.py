"""Tell which framework a call's arrays belong to, without importing any."""

import itertools
import sys
import weakref
from collections.abc import Mapping
from typing import Any

from opspec.errors import ArgumentError
from opspec.spec.declaration import Declaration

OPS_BY_TOKEN: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def enrol(op: Any) -> str:
    """Return a string that stands for the op in a traced graph, which cannot hold the op itself."""
    token = f"{op.__name__}#{next(_numbers)}"
    OPS_BY_TOKEN[token] = op
    return token


def register_torch_ops() -> None:
    """Make every op that has been declared so far known to torch, as `torch.export.load` needs."""
    from opspec.interop import torch_ops

    for op in list(OPS_BY_TOKEN.values()):
        torch_ops.register(op._runner)


def arrays_of(op: Declaration, arguments: Mapping[str, Any], out: Any = None) -> list[Any]:
    """Whatever the call passes where an array belongs, with lists opened."""
    found: list[Any] = []
    for name in op.tensors:
        if (value := arguments[name]) is not None:
            found += value if isinstance(value, list | tuple) else (value,)
    return found if out is None else [*found, *(out if isinstance(out, list | tuple) else (out,))]


def torch_tensors(arrays: list[Any]) -> list[Any]:
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    return [array for array in arrays if isinstance(array, tensor)]


def has_jax_arrays(arrays: list[Any], arguments: Mapping[str, Any]) -> bool:
    array = getattr(sys.modules.get("jax"), "Array", ())
    return any(isinstance(value, array) for value in (*arrays, *arguments.values()))


def check_bindable(op: Declaration, arguments: Mapping[str, Any], out: Any) -> None:
    arrays = arrays_of(op, arguments, out)
    if has_jax_arrays(arrays, arguments):
        raise ArgumentError(f"{op.name}: JAX arrays are immutable, so they cannot be bound. Call the op under jax.jit.")
    if tensors := torch_tensors(arrays):
        from opspec.interop import torch_calls

        torch_calls.check_bindable(op.name, tensors)
