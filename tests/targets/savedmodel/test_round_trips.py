"""Crossings between JAX and TensorFlow, through real saves and loads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import outjax
from outjax.tf import call_tf, convert
from tests.support import assert_same, normal

X = normal(4)
OUT_OF_RANGE = np.array([0, 3, -1, 9, -9], np.int32)


@jax.custom_vjp
def wrong_on_purpose(x):
    return x * x


wrong_on_purpose.defvjp(lambda x: (wrong_on_purpose(x), x), lambda x, dy: (7 * x * dy,))


def gradient(function, x):
    return jax.grad(lambda x: function(x).sum())(x)


def test_jax_to_savedmodel_to_jax_keeps_out_of_range_indices(restored):
    def f(x, i):
        return x[i], jnp.take(x, i), x.at[i].add(1.0), jax.lax.dynamic_slice(x, [i[3]], [2])

    model = restored(convert(f), X, OUT_OF_RANGE)
    expected = jax.jit(f)(X, OUT_OF_RANGE)
    assert_same(model.f(X, OUT_OF_RANGE), expected)
    assert_same(jax.jit(call_tf(model.f))(X, OUT_OF_RANGE), expected)


def test_tensorflow_to_jax_to_savedmodel_keeps_out_of_range_indices(tmp_path):
    scale = tf.Variable(X)

    def f(x, i):
        scattered = tf.tensor_scatter_nd_add(x, i[:, None], tf.ones(5))
        return tf.gather(x * scale, i), tf.one_hot(i, 4), scattered

    outjax.export(call_tf(f), (X, OUT_OF_RANGE), tmp_path / "m", format="savedmodel")
    model = tf.saved_model.load(tmp_path / "m")
    assert_same(model(X, OUT_OF_RANGE), tf.function(f, jit_compile=True)(X, OUT_OF_RANGE))
    assert_same([v.numpy() for v in model.trainable_variables], [X])


def test_a_restored_variable_is_read_at_each_call(restored):
    weight = tf.Variable(normal(4, seed=1))
    f = convert(lambda w, x: jnp.sin(x) + w)
    model = restored(lambda x: f(weight, x), X, variables=[weight])
    eager, jitted = call_tf(model.f), jax.jit(call_tf(model.f))
    results, expected = [], []
    for step in range(20):
        results.append([eager(X), jitted(X)])
        expected.append([np.sin(X) + model.held[0].numpy()] * 2)
        model.held[0].assign(normal(4, seed=step + 2))
    assert_same(results, expected)
    assert_same(gradient(jitted, X), np.cos(X))


@pytest.mark.parametrize("stage", ["eager", "function", "savedmodel"])
def test_four_crossings_keep_values_and_gradients(stage, restored):
    def in_tensorflow(function):
        if stage == "savedmodel":
            return restored(function, X).f
        return tf.function(function, autograph=False) if stage == "function" else function

    def f0(x):
        return jnp.sin(wrong_on_purpose(x))

    g1 = convert(f0)
    f1 = in_tensorflow(lambda x: 2 * g1(x))
    g3 = convert(lambda x: 3 * call_tf(f1)(x))
    f3 = in_tensorflow(lambda x: 5 * g3(x))
    f4 = call_tf(f3)
    assert_same(f4(X), 30 * f0(X))
    assert_same(gradient(f4, X), 30 * gradient(f0, X))
    assert_same(gradient(jax.jit(f4), X), 30 * gradient(f0, X))
    x = tf.Variable(X)
    with tf.GradientTape() as tape:
        y = f3(x)
    assert_same(tape.gradient(y, x), 30 * gradient(f0, X))


def test_a_custom_vjp_survives_with_a_free_size(restored):
    model = restored(
        convert(wrong_on_purpose, polymorphic_shapes=["b, ..."]), tf.TensorSpec([None])
    )
    for x in (X, normal(7)):
        assert_same(call_tf(model.f)(x), x * x)
        assert_same(gradient(call_tf(model.f), x), 7 * x)
        variable = tf.Variable(x)
        with tf.GradientTape() as tape:
            y = model.f(variable)
        assert_same(tape.gradient(y, variable), 7 * x)


def test_without_a_gradient_the_error_names_the_option(restored, tmp_path):
    outjax.export(jnp.sin, X, tmp_path / "m", format="savedmodel", with_gradient=False, check=False)
    model = restored(convert(jnp.sin, with_gradient=False), X)
    for f in (call_tf(model.f), outjax.load(tmp_path / "m")):
        assert_same(f(X), np.sin(X))
        with pytest.raises(outjax.OutjaxError, match="with_gradient=False"):
            gradient(f, X)


def test_an_unsaved_rule_is_reported_and_no_other_takes_its_place(restored):
    @tf.custom_gradient
    def tripling(x):
        return x, lambda dy: 3 * dy

    # In this process the saved names still mean the rules that were not saved.
    for function in (
        convert(wrong_on_purpose),
        tripling,
        lambda x: tf.sort(tf.unique(tripling(x))[0]),
    ):
        model = restored(function, X, custom_gradients=False)
        assert call_tf(model.f)(X).shape == X.shape
        with pytest.raises(outjax.OutjaxError, match="experimental_custom_gradients"):
            gradient(call_tf(model.f), X)


def test_without_custom_gradients_plain_ops_still_differentiate(restored):
    assert_same(
        gradient(call_tf(restored(lambda x: tf.sin(x), X, custom_gradients=False).f), X), np.cos(X)
    )


def test_a_second_derivative_of_a_savedmodel_is_refused(restored):
    f = call_tf(restored(convert(wrong_on_purpose), X).f)
    with pytest.raises(outjax.OutjaxError, match="first-order"):
        gradient(lambda x: gradient(f, x), X)


def test_what_jax_cannot_differentiate_is_still_saved(restored):
    def doubled_past_ten(x):
        return jax.lax.while_loop(lambda x: abs(x).sum() < 10, lambda x: 2 * x, x)

    model = restored(convert(doubled_past_ten), X)
    assert_same(call_tf(model.f)(X), doubled_past_ten(X))
    with pytest.raises(outjax.OutjaxError, match="JAX cannot differentiate"):
        gradient(call_tf(model.f), X)
    x = tf.Variable(X)
    with tf.GradientTape() as tape:
        y = model.f(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="without a gradient"):
        tape.gradient(y, x)
