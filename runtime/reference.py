"""Run an op's NumPy reference on a checked call."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opspec.codegen.lowering.choices import format_of
from opspec.errors import SpecError
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.call.checks import Call
from opspec.runtime.call.packing import fresh_key
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu.staging import download, upload
from opspec.spec import compare
from opspec.spec.accuracy import Sensitivity, Within
from opspec.spec.arguments import Scalar, Seed, Tensor
from opspec.spec.symbols import Dim, DType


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


def evaluate_reference(call: Call, arguments: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return each output unrounded, and each in-place input as the reference left it. `arguments` is not changed."""
    op = call.op
    changed = {name: arguments[name].copy() for name in call.written if name in op.tensors}
    args, kwargs = op.as_passed({**arguments, **changed})
    with np.errstate(all="ignore"):
        returned = op.reference(*args, **kwargs)
    results = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    if len(results) != len(op.outputs):
        raise SpecError(f"{op.name}: the reference returned {len(results)} values for the outputs {list(op.outputs)}.")
    outputs = {name: np.asarray(result) for name, result in zip(op.outputs, results, strict=True)}
    for name, output in outputs.items():
        if output.shape != (declared := call.match.outputs[name].shape):
            raise SpecError(f"{op.name}: the reference's {name} has shape {output.shape}, but {declared} is declared.")
    return outputs | changed


def run_reference(call: Call) -> dict[str, np.ndarray]:
    """Return the outputs, rounded to their dtypes, and update in-place arguments as the op would."""
    results = evaluate_reference(call, reference_arguments(call))
    for name in call.written:
        view = call.views[name][0]
        if view.device == HOST:
            view.numpy()[...] = results[name]
        else:
            upload(gpu.get(view.device), view, results[name], call.stream)
    return {name: output.format.round(results[name]) for name, output in call.match.outputs.items()}


def expectations(call: Call, axis_cap: float = np.inf) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray | None]]:
    """The reference's results, and each element's bound, or None for equal bits."""
    arguments: dict[str, Any] = reference_arguments(call)
    expected = evaluate_reference(call, arguments)
    sensitivities = compare.Sensitivities(lambda moved: evaluate_reference(call, moved), arguments)
    bounds: dict[str, np.ndarray | None] = dict.fromkeys(expected)
    for name, result in expected.items():
        accuracy, format = call.op.compare[name], call.views[name][0].format
        if isinstance(accuracy, Within):
            bounds[name] = compare.declared_bound(accuracy, result, format, arguments)
        elif isinstance(accuracy, Sensitivity) and format.kind == "float":
            precision = format_of(accuracy.precision, call.match.choices)
            bounds[name] = sensitivities.bound(name, result, format, precision, axis_cap)
    return expected, bounds
