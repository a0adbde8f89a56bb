"""Our own files come back as the functions that they were."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import outjax
from benchmarks.round_trips import differences
from outjax.errors import UsageError
from outjax.loading.load import describe
from tests.support import assert_exports, assert_same, normal

W, B = normal(4, 3), normal(3, seed=1)


class Pair(NamedTuple):
    low: jax.Array
    high: jax.Array


def dense(x):
    return jnp.tanh(x @ W + B)


@pytest.fixture(params=[".onnx", ".tflite"])
def path(request, tmp_path):
    return tmp_path / f"model{request.param}"


def round_trip(fn, args, path, **options):
    outjax.export(fn, args, path, check=False, **options)
    return outjax.load(path)


@pytest.mark.parametrize("name", ["equinox_cnn_vmap", "lstm_scan", "metropolis"])
def test_workloads_keep_values_and_gradients(name, path):
    assert max(differences(name, path)) < 1e-4


def test_pytrees_come_back(path):
    def fn(obs, pair):
        return {"sum": obs["a"] + obs["b"][0], "pair": Pair(pair.high, -pair.low), "none": None}

    args = ({"b": [normal(2, seed=1)], "a": normal(2)}, Pair(normal(3), normal(1)))
    loaded = round_trip(fn, args, path)
    result = loaded(*args)
    assert_same(result, fn(*args))
    assert (result["none"], result["pair"]._fields) == (None, Pair._fields)
    with pytest.raises(UsageError, match="should have the keys"):
        loaded({"a": normal(2), "c": [normal(2)]}, args[1])


def test_keys_complex_numbers_and_dropped_inputs(path):
    def fn(key, unused, z):
        return jax.random.split(key)[0], z * z

    args = (jax.random.key(1), normal(2), normal(3) + 1j * normal(3, seed=1))
    key, square = round_trip(fn, args, path, keep_unused=False)(*args)
    assert key == fn(*args)[0]
    assert_same(square, args[2] ** 2)


def test_transformations(path):
    loaded, x = round_trip(dense, normal(2, 4), path), normal(2, 4)
    for transform in (jax.jit, jax.jacrev, jax.jacfwd, jax.hessian):
        assert_same(transform(loaded)(x), transform(dense)(x))
    assert_same(jax.vmap(loaded)(normal(5, 2, 4)), dense(normal(5, 2, 4)))
    assert "callback" not in str(jax.make_jaxpr(loaded)(x))


@pytest.mark.parametrize("again", ["again.onnx", "again.tflite"])
def test_free_sizes_survive_another_export(path, again):
    def fn(x):
        total, sums = jax.lax.scan(lambda h, row: (h + row, h), jnp.zeros(3), dense(x))
        return total / x.shape[0], sums.reshape(-1, 6)[::-1], jnp.arange(x.shape[0])

    loaded = round_trip(fn, normal(4, 4), path, shapes="2*b, 4")
    assert_same(loaded(normal(6, 4)), fn(normal(6, 4)))
    options = {"shapes": "2*n, 4", "other_args": [(normal(2, 4),), (normal(8, 4),)]}
    assert_exports(loaded, (normal(4, 4),), path.with_name(again), **options)
    assert describe(path.with_name(again)).signatures["serving_default"].inputs[0].name == "x"
    with pytest.raises(UsageError, match=r"cannot take the shape \(5, 4\)"):
        loaded(normal(5, 4))


def test_updates_at_traced_positions_and_padding_that_follows_a_free_size(path):
    kernel = normal(5, 2, 2)

    def fn(x, at):
        x = jax.lax.dynamic_update_slice(x, jnp.ones((x.shape[0], 2, 2)), (0, at, 0))
        return jax.lax.conv_general_dilated(
            x, kernel, [3], "SAME", None, None, ("NWC", "WIO", "NWC")
        )

    args, other = (normal(2, 6, 2), np.int32(3)), (normal(3, 10, 2), np.int32(1))
    sizes = {"shapes": ("b, t, 2", None), "constraints": ["t >= 2"]}
    loaded = round_trip(fn, args, path, **sizes)
    assert_same(jax.jit(loaded)(*other), fn(*other))
    assert_same(round_trip(loaded, args, path, **sizes)(*other), fn(*other))


def test_constraints_hold_for_the_loaded_function(path):
    loaded = round_trip(lambda x: x[:3], normal(4), path, shapes="n", constraints=["n >= 3"])
    with pytest.raises(UsageError, match="n >= 3"):
        loaded(normal(2))


def test_optax_trains_the_weights(path):
    x = normal(16, 4)
    loaded, optimiser = round_trip(dense, x, path), optax.adam(0.1)
    assert sum(weight.size for weight in loaded.weights.values()) == W.size + B.size

    @jax.jit
    def step(weights, state):
        loss, gradients = jax.value_and_grad(lambda w: jnp.mean(loaded(x, weights=w) ** 2))(weights)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    weights, state = loaded.weights, optimiser.init(loaded.weights)
    for _ in range(60):
        weights, state, loss = step(weights, state)
    assert loss < 0.05 * jnp.mean(dense(x) ** 2)
    tuned = functools.partial(loaded, weights=weights)
    assert_same(round_trip(tuned, x, path)(x), tuned(x))


@jax.custom_vjp
def rounded(x):
    return jnp.round(x)


rounded.defvjp(lambda x: (rounded(x), x), lambda x, g: (g * jnp.cos(x),))


def test_a_custom_rule_survives_with_the_gradient(path):
    table = normal(4, 300)

    def fn(x, count):
        return rounded(x @ table) * count, count + 1

    def total(function):
        return lambda x: jnp.sum(function(x, np.int32(2))[0] ** 2)

    x, batch = normal(2, 4), normal(3, 5, 4)
    args, shapes = (x, np.int32(2)), ("b, 4", None)
    assert not jax.grad(total(round_trip(fn, args, path)))(x).any()
    loaded = round_trip(fn, args, path, with_gradient=True, shapes=shapes)
    assert list(loaded.signatures) == ["serving_default"]
    assert [weight.size for weight in loaded.weights.values()] == [table.size]
    expected = jax.grad(total(fn))
    assert_same(jax.grad(total(loaded))(x), expected(x), 1e-3)
    assert_same(jax.jacfwd(total(loaded))(x), expected(x), 1e-3)
    assert_same(jax.vmap(jax.grad(total(loaded)))(batch), jax.vmap(expected)(batch), 1e-3)
    again = round_trip(loaded, args, path, with_gradient=True)
    assert_same(jax.grad(total(again))(x), expected(x), 1e-3)


def test_several_functions_share_their_weights(tmp_path):
    functions = {"dense": dense, "plain": lambda x: x @ W}
    x = normal(2, 4)
    loaded = round_trip(functions, dict.fromkeys(functions, (x,)), tmp_path / "model.tflite")
    assert sum(weight.size for weight in loaded.weights.values()) == W.size + B.size
    for name, function in functions.items():
        assert_same(loaded.signatures[name](x), function(x))
    with pytest.raises(UsageError, match=r"signatures\['dense'\]"):
        loaded(x)


def test_composites_and_branches(path):
    block = outjax.composite("example.dense")(dense)

    def fn(x):
        return jax.lax.cond(x.sum() > 0, block, lambda x: x[:, :3], x)

    loaded = round_trip(fn, normal(2, 4), path)
    for x in (abs(normal(2, 4)), -abs(normal(2, 4))):
        assert_same(jax.jacrev(loaded)(x), jax.jacrev(fn)(x))


def test_a_slice_that_starts_at_a_gathered_position(path):
    def fn(x, starts, i):
        return jax.lax.dynamic_slice_in_dim(x, jnp.clip(starts, 0, 4)[i], 2)

    x, starts = normal(6, 3), np.int32([3, 0, 2, 1])
    loaded = jax.jit(round_trip(fn, (x, starts, np.int32(0)), path))
    for i in np.int32([0, 1, 2, 9]):
        assert_same(loaded(x, starts, i), fn(x, starts, i))
