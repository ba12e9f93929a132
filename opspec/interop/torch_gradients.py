"""Ops are forward-only. Their results stay in autograd's graph, so that a backward pass fails and says why."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from opspec.errors import ArgumentError, Error
from opspec.interop.routing import leaves
from opspec.runtime.call.runner import as_tuple
from opspec.spec.declaration import Declaration


def _refuse(gradient: torch.Tensor, name: str) -> torch.Tensor:
    raise Error(
        f"{name} is forward-only, so no gradient can pass through it. "
        "Detach its inputs, call it under torch.no_grad(), or wrap it in a torch.autograd.Function of your own."
    )


# An op, so that torch.compile can trace a backward pass that may never be run.
_no_backward = torch.library.custom_op(
    "opspec::no_backward", _refuse, mutates_args=(), schema="(Tensor gradient, str name) -> Tensor"
)
_no_backward.register_fake(lambda gradient, name: gradient.new_empty(()))


class _DependsOn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Any, name: str, *sources: Any) -> Any:
        context.op_name = name
        context.layouts = [(tensor.shape, tensor.dtype) for tensor in (result, *sources)]
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        failure = _no_backward(gradient, context.op_name)
        first, *others = (failure.to(dtype).expand(shape) for shape, dtype in context.layouts)
        return first, None, *others


def forward_only(op: Declaration, run: Callable[[], Any], arguments: Mapping[str, Any], out: Any) -> Any:
    sources = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    updated = [arguments[name] for name in op.updated(arguments)]
    for tensor in leaves({"updated": updated}, out):
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.is_leaf:
            raise ArgumentError(f"{op.name} would overwrite a leaf tensor that requires grad. Use torch.no_grad().")
    with torch.no_grad():
        result = run()
    for tensor in (*as_tuple(result), *updated):
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            _DependsOn.apply(tensor, op.name, *(source for source in sources if source is not tensor))
    return result
