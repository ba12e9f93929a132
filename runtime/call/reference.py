"""Run an op's reference, which is written in NumPy or torch, on a checked call."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from opspec.codegen.lowering.choices import format_of
from opspec.errors import SpecError
from opspec.runtime.arrays.library import fresh_key
from opspec.runtime.arrays.transfer import download, upload
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.call.checks import Call
from opspec.runtime.gpu import device as gpu
from opspec.spec.arguments import Scalar, Seed, Tensor
from opspec.spec.callbacks import copies
from opspec.spec.formats import find_format
from opspec.spec.symbols import Dim, DType
from opspec.spec.tracing import Hook, rebound, traced, tracing


def reference_arguments(call: Call) -> dict[str, Any]:
    """What the reference receives: dense NumPy copies, a list as its stack, scalars as rounded, dtypes as NumPy's."""
    arguments: dict[str, Any] = {}
    for name, kind in call.op.inputs.items():
        if isinstance(kind, Tensor):
            arrays = [_host_copy(view, call.stream) for view in call.views.get(name, [])]
            arguments[name] = np.stack(arrays) if call.is_list(name) else arrays[0] if arrays else None
        elif isinstance(kind, Scalar):
            value = call.scalars.get(name)
            arguments[name] = None if value is None else tuple(value) if kind.count else value[()]
        elif isinstance(kind, Seed):
            arguments[name] = fresh_key() if call.scalars[name] is None else call.scalars[name]
        elif isinstance(kind, Dim):
            arguments[name] = call.match.sizes[kind.name]
        elif isinstance(kind, DType):
            arguments[name] = format_of(kind, call.match.choices).numpy
        else:
            arguments[name] = call.match.choices[name]
    return arguments


def _host_copy(view: View, stream: int) -> np.ndarray:
    return np.array(view.numpy() if view.device == HOST else download(gpu.get(view.device), view, stream), order="C")


def evaluate_reference(
    call: Call, arguments: Mapping[str, Any], hook: Hook | None = None
) -> dict[str, np.ndarray] | None:
    """Return each output unrounded, and each in-place input as the reference left it; or None if there is no reference.

    The reference gets copies of the arrays. With a hook, it is traced.
    """
    op, passed = call.op, copies(arguments)
    if op.arrays == "torch" or hook:
        passed = {name: (_to_torch if op.arrays == "torch" else traced)(value) for name, value in passed.items()}
    args, kwargs = op.as_passed(passed)
    with np.errstate(all="ignore"), tracing(hook) if hook else contextlib.nullcontext():
        returned = (rebound(op.reference) if hook else op.reference)(*args, **kwargs)
    if returned is NotImplemented:
        return None
    results = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    declared = [name for name in (op.written or op).outputs if name not in op.saved]
    if len(results) != len(declared):
        raise SpecError(f"{op.name}: the reference returned {len(results)} values for the outputs {declared}.")
    outputs = {}
    for name, result in zip(declared, results, strict=True):
        if name in op.outputs:
            shape = call.match.outputs[name].shape
            outputs[name] = np.zeros(shape) if result is None and 0 in shape else _to_numpy(result)
            if (got := outputs[name].shape) != shape:
                raise SpecError(f"{op.name}: the reference's {name} has shape {got}, but {shape} is declared.")
    return outputs | {name: _to_numpy(passed[name]) for name in call.written if name in op.tensors}


def _to_torch(value: Any) -> Any:
    import torch

    if isinstance(value, np.ndarray):  # by its bits, since torch does not read NumPy's narrow floats
        return torch.from_numpy(value.view(f"i{value.itemsize}")).view(_to_torch(value.dtype))
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    if isinstance(value, tuple):
        return tuple(map(_to_torch, value))
    return value.item() if isinstance(value, np.generic) else value


def _to_numpy(result: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(result, torch.Tensor):
        return np.asarray(result)
    format = find_format(result.dtype)
    if format is None:
        raise SpecError(f"The reference returned a tensor of {result.dtype}, which is not one of opspec's dtypes.")
    bits = result.detach().cpu().view(getattr(torch, f"int{8 * format.size}"))
    return bits.numpy().view(format.numpy)


def run_reference(call: Call) -> dict[str, np.ndarray]:
    """Return the outputs, rounded to their dtypes, and update in-place arguments as the op would."""
    results = evaluate_reference(call, reference_arguments(call))
    if results is None:
        raise SpecError(f"{call.op.name} has no reference: its function returns NotImplemented.")
    for name in call.written:
        view = call.views[name][0]
        if view.device == HOST:
            view.numpy()[...] = results[name]
        else:
            upload(gpu.get(view.device), view, results[name], call.stream)
    return {name: output.format.round(results[name]) for name, output in call.match.outputs.items()}
