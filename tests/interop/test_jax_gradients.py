"""Expected gradients come from JAX's own, on the same formula in jax.numpy."""

import os
import subprocess
import sys

import numpy as np
import pytest

import opspec
from examples.axpy.axpy import axpy
from tests.samples.trainable import dropout, shifted_exp, wave, weighted_total

jax = pytest.importorskip("jax")
jnp = jax.numpy


def formula(x, w, bias=None, gain=1.0):
    return gain * jnp.sin(x * w + (0 if bias is None else bias)), 2 * x


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.standard_normal(shape, "f4")) for shape in shapes]


def assert_same_gradients(ours, theirs, inputs):
    results = [jax.jit(jax.value_and_grad(f, range(len(inputs))))(*inputs) for f in (ours, theirs)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), *results)


def loss(op):
    def function(x, w, bias):
        y, doubled = op(x, w, bias, gain=3.0)
        return (op(y, w)[0] * doubled + op(y, w)[1]).sum()

    return function


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.checkpoint, lambda f: lambda *inputs: jax.vmap(f, (0, None, None))(*inputs).sum()],
    ids=["jit", "checkpoint", "vmap"],
)
def test_gradients_are_jaxs(wrap):
    assert_same_gradients(wrap(loss(wave)), loss(formula), normal((3, 2, 4), 4, 4))


def test_lists_flat_inputs_and_left_out_axes_get_gradients_of_their_own_shapes():
    assert_same_gradients(
        lambda a, b, base, flat: (weighted_total([a, b], base, flat) ** 2).sum(),
        lambda a, b, base, flat: ((a + 2 * b + base[:, None] - flat.reshape(2, 3)) ** 2).sum(),
        normal((2, 3), (2, 3), 2, 6),
    )


def test_a_gradient_has_its_inputs_dtype_and_unwanted_ones_are_not_computed():
    x, w = (array.astype("bfloat16") for array in normal((2, 5), 5))
    assert jax.grad(lambda w: wave(x, w)[0].sum())(w).dtype == jnp.bfloat16
    by_x, by_w = (jax.make_jaxpr(jax.grad(lambda x, w: wave(x, w)[0].sum(), argument))(x, w) for argument in (0, 1))
    assert ":f32[5]" in str(by_w) and ":f32[5]" not in str(by_x)
    assert "2x5xf32" not in jax.jit(wave).lower(x, w).as_text()  # the saved array


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint], ids=["jit", "checkpoint"])
def test_a_gradient_does_not_depend_on_which_were_taken_before(wrap):
    x, w = normal((2, 7), 7)
    for argument in (1, 0, 1, (0, 1), 0):
        ours, theirs = (jax.grad(wrap(lambda x, w, f=f: f(x, w)[0].sum()), argument)(x, w) for f in (wave, formula))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, theirs)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("seed", [None, 7, "traced"])
def test_the_backward_gets_the_forwards_draws(wrap, seed):
    seed = jnp.uint32(7) if seed == "traced" else seed

    @jax.jit
    def step(x):
        y, pull = jax.vjp(wrap(lambda x: dropout(x, seed) * x), x)
        return y, pull(jnp.ones(200))[0]

    (y, gradient), (again, _) = step(jnp.ones(200)), step(jnp.ones(200))
    assert (gradient == 2 * y).all() and 60 < (y > 0).sum() < 140 and (y == again).all() == (seed is not None)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda x: jax.grad(lambda shift: shifted_exp(x, shift)[0].sum())(x), "no gradient for shift"),
        (lambda x: jax.grad(lambda y: shifted_exp(y, x)[1].sum())(x), "its backward takes no grad_total"),
        (lambda x: jax.grad(lambda gain: wave(x, x, gain=gain)[0].sum())(x[0]), "no gradient for gain"),
        (lambda x: jax.grad(lambda x: jax.grad(lambda x: wave(x, x)[0].sum())(x).sum())(x), "no second derivative"),
    ],
)
def test_a_gradient_that_the_backward_lacks_is_refused(call, words):
    with pytest.raises(opspec.Error, match=words):
        call(jnp.ones(3))


def test_an_op_without_a_backward_can_compute_a_metric_inside_a_differentiated_loop():
    def total(x):
        def step(y, _):
            return wave(y, x)[0], axpy(y, y)

        y, metrics = jax.lax.scan(step, x, length=2)
        return y.sum(), metrics

    x = jnp.full(2, 0.5)
    gradient, metrics = jax.grad(total, has_aux=True)(x)
    np.testing.assert_allclose(gradient, jax.grad(lambda x: jnp.sin(jnp.sin(x * x) * x).sum())(x), rtol=1e-5)
    assert metrics[0].tolist() == [1, 1]


def on_four_devices():
    P, mesh = jax.P, jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))

    def sharded(op):
        def function(*inputs):
            return jax.lax.psum(loss(op)(*inputs), "data")

        return jax.shard_map(function, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P())

    assert_same_gradients(sharded(wave), loss(formula), normal((4, 3), 3, 3))

    def scaled(w, x):  # the op's result is a constant here, but one that differs between the shards
        return jax.lax.psum((w * wave(x, jnp.ones(2))[1]).sum(), "data")

    scaled = jax.shard_map(scaled, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    assert jax.grad(scaled)(1.0, jnp.arange(8.0).reshape(4, 2)) == 56

    ones = jax.device_put(jnp.ones(400), jax.NamedSharding(mesh, P("data")))
    by_shard = jax.shard_map(lambda x: dropout(x), mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    for draw in (dropout, jax.jit(dropout), by_shard, jax.jit(by_shard)):
        y, pull = jax.vjp(draw, ones)
        halves = np.concatenate([y, draw(ones)]).reshape(4, 200)
        assert len(np.unique(halves, axis=0)) == 4 and (pull(ones)[0] == y).all()
        for shard in y.addressable_shards:
            assert np.array_equal(shard.data, np.asarray(y)[shard.index])

    jax.sharding.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,)))
    x, w, bias = normal((4, 3), 3, 3)
    assert_same_gradients(loss(wave), loss(formula), [jax.device_put(x, P("data")), w, bias])


def test_gradients_and_draws_are_right_on_sharded_arrays():
    """JAX fixes its devices when it starts, so this takes a process of its own."""
    program = "from tests.interop.test_jax_gradients import on_four_devices; on_four_devices()"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "OPSPEC_BACKEND": "sim"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)


def test_a_seed_may_be_a_numpy_array_but_not_a_prng_key():
    assert (dropout(jnp.ones(32), seed=np.array(3)) == dropout(np.ones(32, "f4"), seed=3)).all()
    with pytest.raises(opspec.ArgumentError, match="seed is a PRNG key, expected a number"):
        dropout(jnp.ones(32), seed=jax.random.key(0))
