"""Tell which calls belong to a framework: those with JAX arrays, and those with tensors that torch is following."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any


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
