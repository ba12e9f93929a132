"""Route a call with torch tensors through whichever of autocast, a tracer and autograd is following it."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from opspec.errors import ArgumentError
from opspec.interop import torch_autocast, torch_gradients, torch_ops
from opspec.runtime.call.runner import Runner


def run(runner: Runner, arguments: Mapping[str, Any], tensors: list[Any], out: Any, stream: Any) -> Any:
    op = runner.op
    if cast := torch_autocast.cast(op, arguments, tensors[0], stream):
        args, kwargs = op.as_passed({**arguments, **cast})
        return runner.call(*args, **kwargs, **{op.out_keyword: out}, stream=stream)
    _check_followable(op.name, tensors)
    if _is_traced(tensors):
        return torch_ops.call(runner, arguments, out, stream)
    if torch_gradients.are_needed(tensors):
        return torch_gradients.call(runner, arguments, out, stream)
    return runner.run(arguments, out, stream)


def _is_traced(tensors: list[Any]) -> bool:
    """Whether make_fx is recording, or some tensor has no memory, as under torch.export or on the meta device."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return torch_ops.lacks_memory(tensors) or (proxies is not None and proxies.get_proxy_mode() is not None)


def _check_followable(name: str, tensors: list[Any]) -> None:
    """Refuse what torch would get wrong in silence, since it does not see a launch."""
    if torch.jit.is_tracing():
        raise ArgumentError(f"{name}: torch.jit.trace cannot record an op. Use torch.export or torch.compile.")
    if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise torch_gradients.no_tangents(name)


def check_bindable(name: str, tensors: list[Any]) -> None:
    _check_followable(name, tensors)
    if _is_traced(tensors):
        raise ArgumentError(f"{name}: a bound call cannot be traced. Call the op itself.")
    if torch_gradients.are_needed(tensors):
        raise ArgumentError(f"{name}: a bound call is hidden from autograd. Detach the tensors that require grad.")
