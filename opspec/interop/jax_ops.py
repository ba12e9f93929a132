"""Ops as JAX callbacks, on XLA's own stream and buffers. Imported only once the caller has imported JAX."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from opspec.errors import ArgumentError, Error
from opspec.runtime.arrays import dlpack
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.call.checks import check_scalars, match_shapes
from opspec.runtime.call.runner import Runner, as_result, naming
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu.staging import download
from opspec.spec.arguments import Scalar, Seed
from opspec.spec.symbols import DType

Settings = tuple[tuple[str, Any], ...]


def call(runner: Runner, arguments: Mapping[str, Any]) -> Any:
    """Return the outputs, followed by a new array for each argument that the op updates."""
    op = runner.op
    with naming(op.name):
        # A scalar that is a JAX array has its value only when the op runs.
        late = [
            n
            for n, kind in op.inputs.items()
            if isinstance(kind, Scalar | Seed) and isinstance(arguments[n], jax.Array)
        ]
        for name in late:
            expected = (count,) if (count := getattr(op.inputs[name], "count", None)) else ()
            if arguments[name].shape != expected:
                raise ArgumentError(f"{name} has shape {arguments[name].shape}, expected {expected}.")
        matched = match_shapes(op, arguments)
        for name in op.tensors:
            if not all(
                isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in jax.tree.leaves(arguments[name])
            ):
                raise ArgumentError(f"{name} is not a JAX array, as others are. Convert it with from_dlpack.")
        checked = check_scalars(op, arguments, matched, skip=late)
        for name, output in matched.outputs.items():
            if jax.dtypes.canonicalize_dtype(output.format.numpy) != output.format.numpy:
                raise ArgumentError(f"{name} is {output.format}, which JAX holds only with jax_enable_x64 set.")
        settings = {name: value for name, value in arguments.items() if name not in op.tensors and name not in late}
        settings |= {name: matched.choices[kind.name] for name, kind in op.inputs.items() if isinstance(kind, DType)}
        # As bytes, since 0.0 and -0.0 are equal but not the same.
        settings |= {name: _Bits(value) for name, value in checked.items() if isinstance(value, np.ndarray)}
        operands = {name: arguments[name] for name in (*op.tensors, *late)}
        return as_result(dict(enumerate(_jitted(runner, tuple(settings.items()))(operands))))


class _Bits(bytes):
    value: Any

    def __new__(cls, array: np.ndarray) -> "_Bits":
        self = super().__new__(cls, array.dtype.name.encode() + array.tobytes())
        self.value = array.tolist()
        return self


@functools.lru_cache(maxsize=256)
def _jitted(runner: Runner, settings: Settings) -> Any:
    values = {name: value.value if isinstance(value, _Bits) else value for name, value in settings}
    launch = jax.custom_jvp(functools.partial(_trace, runner, values))

    @launch.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise Error(
            f"{runner.op.name} is forward-only, so no gradient can pass through it. "
            "Use jax.lax.stop_gradient on its inputs, or wrap it in a jax.custom_vjp of your own."
        )

    return jax.jit(launch)


def _trace(runner: Runner, settings: Mapping[str, Any], operands: Mapping[str, Any]) -> list[Any]:
    op = runner.op
    arguments = {**settings, **operands}
    updated = op.updated(operands)
    results = [jax.ShapeDtypeStruct(o.shape, o.format.numpy) for o in match_shapes(op, arguments).outputs.values()]
    results += [jax.ShapeDtypeStruct(operands[name].shape, operands[name].dtype) for name in updated]
    flat, tree = jax.tree.flatten({name: value for name, value in operands.items() if name not in updated})

    def callback(context: Any, buffers: Any, *inputs: Any) -> None:
        *written, scratch = buffers
        stream = 0 if dlpack.device_of(scratch) == HOST else int(context.stream)
        view = functools.partial(_view, stream=stream)
        passed = jax.tree.unflatten(tree, [view(buffer) for buffer in inputs[len(updated) :]])
        passed |= {name: view(buffer) for name, buffer in zip(updated, written[len(op.outputs) :], strict=True)}
        passed |= {name: _value(late, stream) for name, late in passed.items() if name not in op.tensors}
        out = [view(buffer) for buffer in written[: len(op.outputs)]] or None
        _run(runner, {**settings, **passed}, out, view(scratch), stream)

    *returned, _ = buffer_callback(
        callback,
        [*results, jax.ShapeDtypeStruct((_scratch_size(runner, arguments) or 1,), np.uint8)],
        has_side_effect=any(isinstance(kind, Seed) and arguments[name] is None for name, kind in op.inputs.items()),
        vmap_method="sequential",
        input_output_aliases={index: len(op.outputs) + index for index in range(len(updated))},
    )(*(operands[name] for name in updated), *flat)
    return returned


def _view(buffer: Any, stream: int) -> View:
    return dataclasses.replace(dlpack.read(buffer, stream), writable=True)


def _value(view: View, stream: int) -> Any:
    return (view.numpy() if view.device == HOST else download(gpu.get(view.device), view, stream)).tolist()


def _scratch_size(runner: Runner, arguments: Mapping[str, Any]) -> int:
    """Choose the variant that dense, aligned arrays get, and compile it now, where an error can reach the caller."""
    if jax.default_backend() != "gpu":
        return 0
    return runner.workspace_bytes(arguments, gpu.current_ordinal())


def _run(runner: Runner, arguments: Mapping[str, Any], out: Any, scratch: View, stream: int) -> None:
    if scratch.device == HOST:
        runner.run(arguments, out)
        return
    runner.run_views(arguments, out, stream, scratch)
