"""Tell which calls belong to a framework: those with JAX arrays, and those with tensors that torch is following."""

import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from opspec.errors import ArgumentError

OPS_BY_TOKEN: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def enrol(op: Any) -> str:
    """Return a string that stands for the op in a traced graph, which cannot hold the op itself."""
    token = f"{op.__name__}#{next(_numbers)}"
    OPS_BY_TOKEN[token] = op
    return token


def leaves(arguments: Mapping[str, Any], out: Any = None) -> Iterator[Any]:
    for value in (*arguments.values(), out):
        yield from value if isinstance(value, list | tuple) else (value,)


def has_jax_arrays(arguments: Mapping[str, Any], out: Any = None) -> bool:
    array = getattr(sys.modules.get("jax"), "Array", None)
    return array is not None and any(isinstance(leaf, array) for leaf in leaves(arguments, out))


def needs_gradients(arguments: Mapping[str, Any], out: Any = None) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves(arguments, out))


def has_traced_tensors(arguments: Mapping[str, Any], out: Any = None) -> bool:
    """Whether some tensor has a shape but no memory of its own, as under torch.export or on the meta device."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and any(
        isinstance(leaf, tensor) and (leaf.is_meta or type(leaf).__torch_dispatch__ is not tensor.__torch_dispatch__)
        for leaf in leaves(arguments, out)
    )


def check_bindable(name: str, arguments: Mapping[str, Any], out: Any) -> None:
    if has_jax_arrays(arguments, out):
        raise ArgumentError(f"{name}: JAX arrays are immutable, so they cannot be bound. Call the op under jax.jit.")
    if needs_gradients(arguments, out):
        raise ArgumentError(f"{name}: a bound call is hidden from autograd. Detach the tensors that require grad.")
