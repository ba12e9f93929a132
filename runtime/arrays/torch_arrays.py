"""torch tensors. This module is imported only once the caller has imported torch."""

import collections
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from opspec.codegen.python.snippets import Snippets
from opspec.errors import ArgumentError
from opspec.runtime.arrays.library import Library, format_of_array, stream_handle
from opspec.runtime.arrays.torch_seeds import TensorKey, key_drawer
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.gpu import device as gpu
from opspec.spec.formats import Format

# A key's tensor has to outlive the launch that reads it, and an op may draw several before it launches.
_recent_keys: collections.deque[TensorKey] = collections.deque(maxlen=4)


class Torch(Library):
    name = "torch"

    def view(self, array: Any, stream: int) -> View:
        if array.layout != torch.strided or array.is_nested:
            raise ArgumentError("is a sparse or nested tensor; pass a dense one")
        format, is_negated = format_of_array(array.dtype), array.is_neg()
        try:
            has_memory, room = array.data_ptr() != 0, array.untyped_storage().nbytes()
        except (RuntimeError, NotImplementedError):
            has_memory, room = False, None
        last = array.storage_offset() + sum((n - 1) * s for n, s in zip(array.shape, array.stride(), strict=True))
        if array.numel() and room is not None and room < (last + 1) * format.size:
            raise ArgumentError(f"has a storage of {room} bytes, too few for its elements: it was freed, as FSDP does")
        if array.numel() and not has_memory:
            raise ArgumentError(
                f"is a {type(array).__name__} with no memory of its own, as under torch.func; pass a plain tensor"
            )
        array = array.resolve_neg()
        strides = tuple(stride * format.size for stride in array.stride())
        address = array.data_ptr() if has_memory else 0
        return View(address, tuple(array.shape), strides, format, self.device(array), not is_negated, array, is_negated)

    def device(self, array: Any) -> int:
        if not (array.is_cuda or array.is_cpu):
            raise ArgumentError(f"is on the {array.device.type} device; move it to cuda or cpu")
        return array.get_device() if array.is_cuda else HOST

    def native_dtype(self, format: Format) -> Any:
        return getattr(torch, format.numpy_name)

    def empty(self, shape: tuple[int, ...], format: Format, device: int, strides: tuple[int, ...] | None = None) -> Any:
        options = {"dtype": self.native_dtype(format), "device": "cpu" if device == HOST else device}
        return torch.empty(shape, **options) if strides is None else torch.empty_strided(shape, strides, **options)

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def draw_key(self, device: int, stream: int) -> int | TensorKey:
        """A key from torch's generator. If the stream is being captured, every replay draws a new one."""
        if device != HOST and not (stream and gpu.get(device).is_capturing(stream)):
            return key_drawer(device)()
        with self.on_stream(device, stream):
            return TensorKey.draw("cpu" if device == HOST else device)

    def fresh_seed(self, device: int, stream: int) -> tuple[int, int]:
        try:
            key = self.draw_key(device, stream)
        except RuntimeError:  # the capture is another library's, so torch's generator cannot join it
            return super().fresh_seed(device, stream)
        if isinstance(key, int):
            return key, 0
        _recent_keys.append(key)
        return key.words()

    def current_stream(self, device: int) -> int:
        return torch._C._cuda_getCurrentRawStream(device)

    def on_stream(self, device: int, stream: int) -> AbstractContextManager[object]:
        if device == HOST or stream == self.current_stream(device):
            return nullcontext()
        return torch.cuda.stream(_wrap_stream(device, stream))

    def lend(self, holder: object, arrays: Sequence[Any], device: int, stream: int) -> None:
        for tensor in _tensors(arrays):
            tensor.record_stream(_wrap_stream(device, stream))

    def after_write(self, arrays: Sequence[Any]) -> None:
        """Let autograd notice if a tensor that it saved has been overwritten."""
        torch.autograd.graph.increment_version(_tensors(arrays))

    def write_noter(self, arrays: Sequence[Any]) -> Callable[[], object]:
        return functools.partial(_increment_versions, _tensors(arrays))

    def snippets(self, device: int) -> Snippets:
        # torch's own compiler allocates with this function, which skips the dispatcher but uses the current device.
        quick = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "_empty_strided_cuda", None)
        allocate = "empty_strided({shape}, {strides}, dtype={dtype}, device=place)"
        if quick and torch.cuda.device_count() == 1:
            allocate = "empty_quickly({shape}, {strides}, {dtype})"
        return Snippets(
            names={
                "device": device,
                "raw_stream": torch._C._cuda_getCurrentRawStream,
                "stream_handle": stream_handle,
                "on_stream": self.on_stream,
                "fresh_seed": self.fresh_seed,
                "next_key": key_drawer(device),
                "grad_enabled": torch.is_grad_enabled,
                "increment_versions": _increment_versions,
                "is_freed": _is_freed,
                "empty_quickly": quick,
                "empty_strided": torch.empty_strided,
                "uint8": torch.uint8,
                "place": torch.device("cuda", device),
                "jit_tracing": torch._C._is_tracing,
                "dispatch_modes": torch._C._len_torch_dispatch_stack,
                "forward_ad": torch.autograd.forward_ad,
            },
            native_dtype=self.native_dtype,
            dtype="{}.dtype",
            strides="{}.stride()",
            strides_in_bytes=False,
            address="{}.data_ptr()",
            is_unfit="{0}.get_device() != device",
            is_unfit_float="{0}.is_neg() or {0}.requires_grad and grad_enabled()",
            # Freed storage starts at 0, so a view into it has its offset for an address, and no GPU holds a terabyte.
            is_freed=f"{{address}} < {2**40} and is_freed({{array}})",
            current_stream="raw_stream(device)",
            handle="raw_stream(device) if stream is None else stream_handle(stream)",
            allocate=allocate,
            allocate_strided=allocate,
            reserve=allocate.format(shape="({size},)", strides="(1,)", dtype="uint8"),
            fresh_address="{}.data_ptr()",
            fresh_seed="(fresh_seed(device, handle) if handle else (next_key(), 0))",  # stream 0 cannot be captured
            after_write="increment_versions({})",
            remember=_remember if _guards_work() else None,
            is_tracing="jit_tracing()",
            is_watching="dispatch_modes() or forward_ad._current_level >= 0",
        )


# The public function only wraps this one, and takes as long again.
_increment_versions = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


def _tensors(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(array for array in arrays if isinstance(array, torch.Tensor))


def _wrap_stream(device: int, stream: int) -> Any:
    return torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)


def _is_freed(tensor: Any) -> bool:
    return tensor.data_ptr() == tensor.storage_offset() * tensor.element_size() and tensor.numel() > 0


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
