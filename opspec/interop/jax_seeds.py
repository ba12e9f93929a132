"""Keys for `seed=None`. XLA draws one on the device each time that the program runs, and the op reads it there.

The op itself is then a pure function, which XLA may replay from a command buffer and `jax.checkpoint` may run again.
The draw is a primitive with an effect, so that JAX neither repeats it, nor merges two, nor moves one out of a loop.
"""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import effects  # JAX has no public way to say where an effect is allowed
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from opspec.interop.jax_launch import varying_axes


class _Draw(effects.Effect):
    pass


for _allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _allowed.add_type(_Draw)
_EFFECT = _Draw()


def draw_key(operands: dict[str, Any]) -> Any:
    """Two 32-bit words. They differ along a `vmap` over the operands, and between the shards of a `shard_map`."""
    key = _draw.bind(*jax.lax.stop_gradient(jax.tree.leaves(operands)), batch=())
    manual = jax.sharding.get_abstract_mesh().manual_axes
    varying = varying_axes(operands) or manual
    if shared := tuple(axis for axis in manual if axis not in varying):
        key = jax.lax.pmax(key, shared)  # devices that hold the same shard must agree on one of their keys
    for axis in (axis for axis in manual if axis in varying):
        key = key * np.uint32(0x9E3779B9) + jax.lax.axis_index(axis).astype(jnp.uint32)
    return key


def _lowered(*operands: Any, batch: tuple[int, ...]) -> Any:
    """XLA's generator starts from one fixed state, so each program adds a random constant of its own."""
    words = jax.lax.rng_uniform(np.uint32(0), np.uint32(2**32 - 1), (*batch, 2))
    return words ^ np.broadcast_to(np.frombuffer(os.urandom(8), np.uint32), words.shape)


def _batched(operands: list[Any], axes: list[int | None], *, batch: tuple[int, ...]) -> tuple[Any, int]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    return _draw.bind(*operands, batch=(size, *batch)), 0


_draw = Primitive("opspec_draw_key")
_draw.def_effectful_abstract_eval(lambda *_, batch: (jax.typeof(np.empty((*batch, 2), np.uint32)), {_EFFECT}))
_draw.def_impl(lambda *_, batch: jnp.frombuffer(os.urandom(8 * math.prod(batch)), jnp.uint32).reshape(*batch, 2))
mlir.register_lowering(_draw, mlir.lower_fun(_lowered, multiple_results=False))
batching.primitive_batchers[_draw] = _batched
