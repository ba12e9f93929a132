"""One launch as a JAX buffer callback, on XLA's own stream and buffers.

XLA records a callback's launches into a command buffer, a CUDA graph, and runs the Python again only when a buffer
moves. That is right for every call but one that reads a traced scalar back from the device.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from opspec.runtime.arrays import dlpack
from opspec.runtime.arrays.library import format_of_array, fresh_key
from opspec.runtime.arrays.transfer import download
from opspec.runtime.arrays.view import HOST, View, dense_strides
from opspec.runtime.call.checks import match_shapes
from opspec.runtime.call.runner import Runner, naming
from opspec.runtime.float_environment import default_float_environment
from opspec.runtime.gpu import device as gpu
from opspec.spec.arguments import Seed
from opspec.spec.formats import Format, u8


def varying_axes(arrays: Any) -> frozenset[Any]:
    """The mesh axes of a `shard_map` along which any of these arrays differs. JAX 0.10 renamed the attribute."""
    types = [jax.typeof(array) for array in jax.tree.leaves(arrays)]
    return frozenset().union(*(t.manual_axis_type.varying if hasattr(t, "manual_axis_type") else t.vma for t in types))


def vary_over(arrays: Any, axes: frozenset[Any]) -> Any:
    """Type each array as differing along these mesh axes. JAX 0.8.2 renamed the function."""

    def cast(array: Any) -> Any:
        if not (missing := tuple(axes - varying_axes(array))):
            return array
        has_pcast = hasattr(jax.lax, "pcast")
        return jax.lax.pcast(array, missing, to="varying") if has_pcast else jax.lax.pvary(array, missing)

    return jax.tree.map(cast, arrays)


def launch(runner: Runner, settings: Mapping[str, Any], operands: Mapping[str, Any]) -> list[Any]:
    """`operands` has the arrays, and the scalars and keys that are JAX arrays. `settings` has the other arguments."""
    op = runner.op
    arguments, updated = {**settings, **operands}, op.updated(operands)
    with naming(op.name):
        outputs = match_shapes(op, arguments).outputs
        on_gpu = jax.default_backend() == "gpu"
        workspace = runner.workspace_bytes(arguments, gpu.current_ordinal()) if on_gpu else 0
    results = [jax.ShapeDtypeStruct(output.shape, output.format.numpy) for output in outputs.values()]
    results += [jax.ShapeDtypeStruct(operands[name].shape, operands[name].dtype) for name in updated]
    flat, tree = jax.tree.flatten({name: value for name, value in operands.items() if name not in updated})
    keys = [name for name in operands if isinstance(op.inputs[name], Seed) and operands[name].shape]
    scalars = [name for name in operands if name not in op.tensors and name not in keys]
    allocated = results + [jax.ShapeDtypeStruct((workspace,), np.uint8)] * bool(workspace)
    layouts = [_layout(array) for array in (*allocated, *flat)]

    def callback(context: Any, written: list[Any], *inputs: Any) -> None:
        device, buffers = dlpack.device_of(written[0]), (*written, *inputs[len(updated) :])
        is_host = device == HOST
        stream = 0 if is_host else int(context.stream)
        views = [
            View(dlpack.address_of(buffer), shape, strides, format, device)
            for buffer, (shape, strides, format) in zip(buffers, layouts, strict=True)
        ]
        passed = {**settings, **jax.tree.unflatten(tree, views[len(written) :])}
        passed |= zip(updated, views[len(outputs) :], strict=False)
        passed |= {name: _Key(passed[name]) for name in keys}
        out = views[: len(outputs)] or None
        with default_float_environment() if is_host or scalars else contextlib.nullcontext():
            passed |= {name: _value(passed[name], stream) for name in scalars}
            if is_host:
                runner.run(passed, out)
            else:
                lent = views[len(results)] if workspace else View.dense(0, (0,), u8, device)
                runner.run_views(passed, out, stream, lent)

    returned = buffer_callback(
        callback,
        allocated,
        vmap_method="sequential",
        input_output_aliases={index: len(outputs) + index for index in range(len(updated))},
        # A call on empty arrays may launch nothing, and XLA cannot record that.
        command_buffer_compatible=not scalars and all(math.prod(array.shape) for array in (*flat, *results)),
    )(*(operands[name] for name in updated), *flat)
    return vary_over(returned[: len(results)], varying_axes(operands))


class _Key(NamedTuple):
    """A seed that XLA drew into a buffer. The kernel reads it there."""

    view: View

    def words(self) -> tuple[int, int]:
        if self.view.device == HOST:
            return int(self.view.numpy().view(np.uint64)[0]), 0
        return fresh_key(), self.view.address


def _layout(array: Any) -> tuple[tuple[int, ...], tuple[int, ...], Format]:
    """XLA gives a callback dense, row-major buffers, so only their addresses are read when it runs."""
    format = format_of_array(array.dtype)
    return array.shape, dense_strides(array.shape, format.size), format


def _value(view: View, stream: int) -> Any:
    return (view.numpy() if view.device == HOST else download(gpu.get(view.device), view, stream)).tolist()
