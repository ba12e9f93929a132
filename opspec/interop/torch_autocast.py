"""Under autocast a model's tensors come in mixed precisions. Cast those that the declaration would refuse.

Inputs that share a DType get the widest of their dtypes, as with torch's own ops that promote. Where the op lacks that
one, they get autocast's dtype or else f32. A call that is valid as it stands is never changed.
"""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from opspec.codegen.lowering.choices import allowed_formats
from opspec.runtime.arrays.library import stream_handle
from opspec.runtime.arrays.torch_arrays import TORCH
from opspec.spec.declaration import Declaration
from opspec.spec.formats import Format, bf16, f16, f32, find_format
from opspec.spec.symbols import DType

_CASTABLE = (f32, f16, bf16)


def cast(op: Declaration, arguments: Mapping[str, Any], like: Any, stream: Any) -> dict[str, Any]:
    """The arguments that have to change, on the device of the tensor `like`. They are cast on the call's stream."""
    device = "cuda" if like.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return {}
    passed = tuple([_dtypes_of(arguments[name], isinstance(kind, DType)) for name, kind in op.inputs.items()])
    targets = _targets(op, passed, torch.get_autocast_dtype(device))
    is_elsewhere = targets and stream is not None
    with TORCH.on_stream(TORCH.device(like), stream_handle(stream)) if is_elsewhere else nullcontext():
        return {name: _to(arguments[name], dtype) for name, dtype in targets.items()}


def _to(value: Any, dtype: Any) -> Any:
    return [item.to(dtype) for item in value] if isinstance(value, list | tuple) else value.to(dtype)


def _dtypes_of(value: Any, is_dtype: bool) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return (value.dtype,)
    if isinstance(value, list | tuple) and all(isinstance(item, torch.Tensor) for item in value):
        return tuple({item.dtype for item in value})
    return (value,) if is_dtype and isinstance(value, torch.dtype | Format | str) else ()


@functools.lru_cache(maxsize=1024)
def _targets(op: Declaration, passed: tuple[tuple[Any, ...], ...], preferred: Any) -> dict[str, Any]:
    formats = {name: {find_format(dtype) for dtype in dtypes} for name, dtypes in zip(op.inputs, passed, strict=True)}
    declared: dict[str, Format | DType] = {name: kind for name, kind in op.inputs.items() if isinstance(kind, DType)}
    declared |= {name: tensor.dtype for name, tensor in op.tensors.items()}
    castable = [name for name, kind in op.tensors.items() if not kind.inplace and formats[name] <= set(_CASTABLE)]
    chosen: dict[str, str] = {}
    targets = {name: dtype for name in castable if isinstance(dtype := declared[name], Format)}
    for dtype in op.dtypes.values():
        users = [name for name in declared if declared[name] == dtype and formats[name]]
        allowed = allowed_formats(dtype, chosen)
        fixed = [format for name in users if name not in castable for format in formats[name] if format]
        given = {format for name in users for format in formats[name]}
        widest = given.pop() if len(given) == 1 else f32
        options = (*fixed, widest, find_format(preferred), f32) if users else ()
        target = next((format for format in options if format is not None and format in allowed), allowed[0])
        chosen[dtype.name] = target.name
        targets |= {name: target for name in users if name in castable}
    return {
        name: getattr(torch, target.numpy_name)
        for name, target in targets.items()
        if target in _CASTABLE and formats[name] - {target}
    }
