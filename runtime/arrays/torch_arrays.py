"""torch tensors. This module is imported only once the caller has imported torch."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from opspec.errors import ArgumentError
from opspec.runtime.arrays.library import Library, Phrases, format_of_array
from opspec.runtime.arrays.view import HOST, View
from opspec.spec.formats import Format, u8


class Torch(Library):
    name = "torch"

    def view(self, array: Any, stream: int) -> View:
        if array.layout != torch.strided or array.is_nested:
            raise ArgumentError("is a sparse or nested tensor; pass a dense one")
        writable = not array.is_neg()
        array = array.resolve_neg()
        format = format_of_array(array.dtype)
        strides = tuple(stride * format.size for stride in array.stride())
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise ArgumentError(
                f"is a {type(array).__name__} with no memory of its own, as under torch.func; pass a plain tensor"
            )
        return View(address, tuple(array.shape), strides, format, self.device(array), writable, array)

    def device(self, array: Any) -> int:
        if not (array.is_cuda or array.is_cpu):
            raise ArgumentError(f"is on the {array.device.type} device; move it to cuda or cpu")
        return array.get_device() if array.is_cuda else HOST

    def native_dtype(self, format: Format) -> Any:
        return getattr(torch, format.numpy_name)

    def empty(self, shape: tuple[int, ...], format: Format, device: int) -> Any:
        return torch.empty(shape, dtype=self.native_dtype(format), device="cpu" if device == HOST else device)

    def workspace(self, size: int, device: int, stream: int | None) -> View:
        return self.view(self.empty((size,), u8, device), 0)

    def current_stream(self, device: int) -> int:
        return torch._C._cuda_getCurrentRawStream(device)

    def on_stream(self, device: int, stream: int) -> AbstractContextManager[object]:
        if device == HOST or stream == self.current_stream(device):
            return nullcontext()
        return torch.cuda.stream(
            torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        )

    def after_write(self, arrays: Sequence[Any]) -> None:
        """Let autograd notice if a tensor that it saved has been overwritten."""
        torch.autograd.graph.increment_version([array for array in arrays if isinstance(array, torch.Tensor)])

    def phrases(self, device: int) -> Phrases:
        # torch's own compiler allocates with this function, which skips the dispatcher but uses the current device.
        quick = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "_empty_strided_cuda", None)
        return Phrases(
            address="{}.data_ptr()",
            is_dense="{}.is_contiguous()",
            strides="{}.stride()",
            strides_in_bytes=False,
            is_unfit="{0}.get_device() != device",
            is_unfit_float="{0}.is_neg() or {0}.requires_grad and grad_enabled()",
            current_stream="raw_stream(device)",
            allocate=(
                "empty_quickly({shape}, {strides}, {dtype})"
                if quick and torch.cuda.device_count() == 1
                else "empty({shape}, dtype={dtype}, device=place)"
            ),
            after_write="increment_version({})",
            names={
                "raw_stream": torch._C._cuda_getCurrentRawStream,
                "grad_enabled": torch.is_grad_enabled,
                "increment_version": torch.autograd.graph.increment_version,
                "empty_quickly": quick,
                "empty": torch.empty,
                "place": torch.device("cuda", device),
                "jit_tracing": torch._C._is_tracing,
                "dispatch_modes": torch._C._len_torch_dispatch_stack,
                "forward_ad": torch.autograd.forward_ad,
            },
            remember=_remember if _guards_work() else None,
            is_tracing="jit_tracing()",
            is_watching="dispatch_modes() or forward_ad._current_level >= 0",
        )


def _remember(*tensors: Any) -> Callable[..., bool]:
    """torch's compiler checks its inputs with this, in one call that costs about as much as one attribute."""
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if any(tensor.requires_grad and tensor.is_floating_point() for tensor in tensors):
        return lambda *others: not torch.is_grad_enabled() and guards.check(*others)
    return guards.check


@functools.cache
def _guards_work() -> bool:
    """They are private to torch, so they are used only if they tell apart all that a launcher would."""
    try:
        with torch.inference_mode(False):
            x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
            unlike = (x[:1], x.T, x.half(), x.to("meta"), x._neg_view(), x.clone().requires_grad_(), None)
            is_like = _remember(x)
            return is_like(x.clone()) and not any(is_like(other) for other in unlike)
    except (AttributeError, TypeError, RuntimeError):
        return False


TORCH = Torch()
