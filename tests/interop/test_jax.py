"""These run on JAX's default device: the GPU if it has one, and otherwise the CPU and the simulator."""

from types import SimpleNamespace

import numpy as np
import pytest

import opspec
from examples.axpy.axpy import axpy
from opspec.ops import block_dequant, dispatch_probability, fused_stack_quant
from tests.samples.ops import histogram, update
from tests.samples.trainable import dropout

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_jax_arrays_give_jax_arrays_in_bf16_and_fp8(wrap):
    x = jnp.full((128, 8), 3.5, jnp.bfloat16)
    q, scale = wrap(lambda x: fused_stack_quant([x, -x]))(x)
    assert isinstance(q, jax.Array) and q.dtype == jnp.float8_e4m3fn and scale.tolist() == [[2**-7], [2**-7]]
    assert (wrap(block_dequant)(q, scale) == jnp.concatenate([x, -x])).all()
    assert axpy(x[:0, 0], x[:0, 0]).shape == (0,)


def test_state_is_carried_through_a_jitted_loop_and_the_original_is_unchanged():
    state, x = jnp.zeros((2, 3)), jnp.ones((2, 3))

    def body(carry):
        step, total, state = carry
        before, state = update.functional(state, x)
        return step + 1, total + before, state

    _, total, final = jax.jit(lambda s: jax.lax.while_loop(lambda c: c[0] < 4, body, (0, s, s)))(state)
    assert (total == 0 + 1 + 2 + 3).all() and (final == 4).all() and (state == 0).all()
    assert (update.functional(state, x)[1] == 1).all() and (state == 0).all()


def test_a_traced_scalar_is_read_when_the_op_runs():
    x = jnp.ones(5)
    total = jax.lax.fori_loop(0, 4, lambda i, y: axpy(x, y, a=i.astype("float32")), x)
    assert total.tolist() == [7] * 5


def test_scratch_and_64_bit_outputs_need_x64():
    labels = jnp.array([1, 1, 0], jnp.int32)
    with pytest.raises(opspec.ArgumentError, match="jax_enable_x64"):
        histogram(labels, 2)
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():  # it has moved since JAX 0.7
        assert histogram(labels, 2)[0].tolist() == [1, 2]


def test_two_unseeded_calls_are_not_merged():
    table = jnp.ones((1, 4)), jnp.arange(4)[None]
    first, second = jax.jit(lambda ids: [dispatch_probability(ids, *table) for _ in range(2)])(jnp.zeros(200, "int32"))
    assert (first != second).any()


def test_vmap_maps_the_op():
    x = jnp.arange(6.0).reshape(2, 3)
    assert (jax.vmap(axpy)(x, x) == 2 * x).all()


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda x: axpy(x[0], x[0], out=x[1]), "out= and stream= cannot"),
        (lambda x: axpy.bind(x[0], x[0]), "cannot be bound"),
        (lambda x: update(x, x + 1), r"update.functional\(...\) returns the new state"),
        (lambda x: axpy(x[0], x[0, :1]), r"y has shape \(1,\), expected \(N=2\)"),
        (lambda x: axpy(x[0], x[0], a=x[0]), r"a has shape \(2,\), expected \(\)"),
        (lambda x: axpy(x[0], SimpleNamespace(shape=(2,), dtype=x.dtype)), "y is not a JAX array"),
        (lambda x: axpy(x[0], np.ma.ones(2, "f4")), "y is a masked array"),
        (lambda x: jax.grad(lambda x: axpy(x, x).sum())(x[0]), "axpy is forward-only"),
    ],
)
def test_what_jax_cannot_do_is_refused(call, words):
    with pytest.raises(opspec.Error, match=words):
        call(jnp.ones((2, 2)))


def test_the_reference_takes_jax_arrays():
    assert np.array_equal(axpy.reference(jnp.ones(3), jnp.ones(3), a=2), [3, 3, 3])


def test_unseeded_draws_are_fresh_in_every_run_step_and_mapped_row():
    x = jnp.ones(200)
    steps = jax.jit(lambda x: jax.lax.scan(lambda _, __: (None, dropout(x)), None, length=6)[1])
    chain = jax.jit(lambda x: jnp.stack([dropout(x) for _ in range(6)]))  # long enough for a command buffer
    mapped = jax.vmap(jax.vmap(dropout))(jnp.ones((2, 2, 200))).reshape(4, 200)
    rows = np.concatenate([steps(x), steps(x), *(chain(x) for _ in range(4)), mapped, [dropout(x), dropout(x)]])
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_a_jitted_chain_follows_new_inputs_and_scalars():
    @jax.jit
    def chain(x, a):
        y = x
        for _ in range(6):
            y = axpy(x, y, a=2.0)
        return axpy(x, y, a=a)

    results = [chain(jnp.full(5, float(value)), jnp.float32(value)) for value in range(5)]
    assert [result.tolist() for result in results] == [[value * (13 + value)] * 5 for value in range(5)]


def test_subnormals_survive():
    tiny = np.float32(1e-39)
    assert np.asarray(axpy(jnp.asarray(np.full(2, tiny)), jnp.zeros(2))).tolist() == [tiny] * 2
    assert np.asarray(axpy(jnp.ones(2), jnp.zeros(2), a=jnp.asarray(tiny))).tolist() == [tiny] * 2
