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


def _tensors(arguments: Mapping[str, Any], out: Any) -> list[Any]:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return [] if tensor is None else [leaf for leaf in leaves(arguments, out) if isinstance(leaf, tensor)]


def needs_gradients(arguments: Mapping[str, Any], out: Any = None) -> bool:
    return any(tensor.requires_grad for tensor in _tensors(arguments, out)) and sys.modules["torch"].is_grad_enabled()


def has_traced_tensors(arguments: Mapping[str, Any], out: Any = None) -> bool:
    """Whether make_fx is recording, or some tensor has no memory, as under torch.export or on the meta device."""
    if not (tensors := _tensors(arguments, out)):
        return False
    proxies, plain = sys.modules.get("torch.fx.experimental.proxy_tensor"), sys.modules["torch"].Tensor
    if proxies is not None and proxies.get_proxy_mode() is not None:
        return True
    return any(t.is_meta or type(t).__torch_dispatch__ is not plain.__torch_dispatch__ for t in tensors)


def check_followable(name: str, arguments: Mapping[str, Any], out: Any) -> None:
    """Refuse what torch would get wrong in silence, since it does not see a launch."""
    if not (tensors := _tensors(arguments, out)):
        return
    torch = sys.modules["torch"]
    if torch.jit.is_tracing():
        raise ArgumentError(f"{name}: torch.jit.trace cannot record an op. Use torch.export or torch.compile.")
    if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise ArgumentError(f"{name} has no derivative, so no tangent can pass through it. Pass the primal alone.")


def check_bindable(name: str, arguments: Mapping[str, Any], out: Any) -> None:
    if has_jax_arrays(arguments, out):
        raise ArgumentError(f"{name}: JAX arrays are immutable, so they cannot be bound. Call the op under jax.jit.")
    check_followable(name, arguments, out)
    if has_traced_tensors(arguments, out):
        raise ArgumentError(f"{name}: a bound call cannot be traced. Call the op itself.")
    if needs_gradients(arguments, out):
        raise ArgumentError(f"{name}: a bound call is hidden from autograd. Detach the tensors that require grad.")
