"""Check a call with JAX arrays, and split it into what XLA compiles in and what it passes when the op runs."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from opspec.errors import ArgumentError
from opspec.interop import jax_gradients, jax_seeds
from opspec.interop.jax_launch import vary_over, varying_axes
from opspec.runtime.call.checks import check_scalars, match_shapes
from opspec.runtime.call.runner import Runner, as_result, as_tuple, naming
from opspec.spec.arguments import Scalar, Seed
from opspec.spec.declaration import Declaration
from opspec.spec.symbols import Dim, DType


def call(runner: Runner, arguments: Mapping[str, Any]) -> Any:
    """Return the outputs, followed by a new array for each argument that the op updates."""
    op = runner.op
    with naming(op.name):
        # A scalar that is a JAX array has its value only when the op runs.
        numbers = (name for name, kind in op.inputs.items() if isinstance(kind, Scalar | Seed))
        late = [name for name in numbers if isinstance(arguments[name], jax.Array)]
        for name in late:
            if jax.dtypes.issubdtype(arguments[name].dtype, jax.dtypes.prng_key):
                raise ArgumentError(f"{name} is a PRNG key, expected a number, such as jax.random.bits(key).")
            expected = (count,) if (count := getattr(op.inputs[name], "count", None)) else ()
            if arguments[name].shape != expected:
                raise ArgumentError(f"{name} has shape {arguments[name].shape}, expected {expected}.")
        matched = match_shapes(op, arguments)
        _check_arrays(op, arguments)
        checked = check_scalars(op, arguments, matched, skip=late)
        for name, output in matched.outputs.items():
            if jax.dtypes.canonicalize_dtype(output.format.numpy) != output.format.numpy:
                raise ArgumentError(f"{name} is {output.format}, which JAX holds only with jax_enable_x64 set.")
        settings = {name: value for name, value in arguments.items() if name not in op.tensors and name not in late}
        settings |= {name: matched.sizes[kind.name] for name, kind in op.inputs.items() if isinstance(kind, Dim)}
        settings |= {name: matched.choices[kind.name] for name, kind in op.inputs.items() if isinstance(kind, DType)}
        # As bytes, since 0.0 and -0.0 are equal but not the same.
        settings |= {name: _Bits(value) if isinstance(value, np.ndarray) else value for name, value in checked.items()}
        operands = {name: arguments[name] for name in (*op.tensors, *late)}
        return as_result(dict(enumerate(_jitted(runner, tuple(settings.items()))(operands))))


def _check_arrays(op: Declaration, arguments: Mapping[str, Any]) -> None:
    for name in op.tensors:
        for array in as_tuple(arguments[name]):
            if isinstance(array, np.ma.MaskedArray):
                raise ArgumentError(f"{name} is a masked array, whose mask a kernel cannot see; pass its filled().")
            if not isinstance(array, jax.Array | np.ndarray | np.generic):
                raise ArgumentError(f"{name} is not a JAX array, as others are. Convert it with from_dlpack.")


class _Bits(bytes):
    value: Any

    def __new__(cls, array: np.ndarray) -> "_Bits":
        self = super().__new__(cls, array.dtype.name.encode() + array.tobytes())
        self.value = array.tolist()
        return self


@functools.lru_cache(maxsize=256)
def _jitted(runner: Runner, settings: tuple[tuple[str, Any], ...]) -> Any:
    values = {name: value.value if isinstance(value, _Bits) else value for name, value in settings}
    fresh = [name for name, value in values.items() if value is None and isinstance(runner.op.inputs[name], Seed)]

    def traced(operands: dict[str, Any]) -> list[Any]:
        operands = operands | {name: jax_seeds.draw_key(operands) for name in fresh}
        # Under shard_map, the transpose of this cast sums the gradient of an input that the shards share.
        operands = vary_over(operands, varying_axes(operands))
        return jax_gradients.differentiable(runner, values, operands)

    traced.__name__ = runner.op.name
    return jax.jit(traced)
