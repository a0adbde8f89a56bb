import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import outjax
from outjax.tf import call_tf, convert
from tests.support import assert_same, normal

MODES = {
    "eager": lambda f: f,
    "function": tf.function,
    "compiled": lambda f: tf.function(f, jit_compile=True),
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@jax.custom_vjp
def cubic_slope(x):
    return jnp.sin(x)


cubic_slope.defvjp(lambda x: (cubic_slope(x), x), lambda x, dy: (dy * x**3,))


@every_mode
def test_nests_of_tensors_variables_and_numbers(mode):
    def f(params, x, *, shift):
        return {"y": x @ params["w"] + params["b"][0] + shift, "top": jnp.argmax(x, 1)}

    module = tf.Module()
    module.params = {"w": tf.Variable(normal(3, 2)), "b": [tf.constant(normal(2))]}
    x = normal(4, 3).astype(np.float64)
    actual = mode(lambda x: convert(f)(module.params, x, shift=2))(x)
    assert_same(actual, jax.jit(f)({"w": normal(3, 2), "b": [normal(2)]}, x, shift=2))


@every_mode
def test_the_gradient_is_jaxs_to_second_order(mode):
    def f(x, n):
        return jnp.sum(cubic_slope(x) * lax.stop_gradient(x) * n), n + 1

    def derivatives(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y, _ = converted(x, 2)
            first = inner.gradient(y, x)
        return first, outer.gradient(first, x)

    converted, x = convert(f), normal(3)
    first = jax.grad(lambda x: f(x, 2)[0])
    assert_same(
        mode(derivatives)(tf.constant(x)), (first(x), jax.grad(lambda x: first(x).sum())(x))
    )


@every_mode
def test_loops_updates_and_random_bits_at_free_sizes(mode):
    def f(x, start):
        last, sums = lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(3), x)
        grown = lax.while_loop(lambda x: abs(x).sum() < 50, lambda x: 2 * x, x)
        chosen = lax.cond(last[0] > 0, jnp.sin, jnp.cos, x)
        updated = lax.dynamic_update_slice(x, jnp.ones((1, 2)), (start, start))
        return sums, grown, chosen, updated, jax.random.bits(jax.random.key(start), (x.shape[0],))

    converted = mode(convert(f, polymorphic_shapes=["b, 3", None]))
    if hasattr(converted, "get_concrete_function"):
        converted = converted.get_concrete_function(
            tf.TensorSpec([None, 3]), tf.TensorSpec([], tf.int32)
        )
    for x in (normal(2, 3), normal(5, 3, seed=1)):
        assert_same(converted(tf.constant(x), tf.constant(3)), jax.jit(f)(x, 3))


def test_the_graph_holds_plain_high_level_ops():
    f = tf.function(convert(lambda x: jax.nn.softmax(x.mean((1, 2)))))
    types = {op.type for op in f.get_concrete_function(normal(2, 3, 3, 5)).graph.get_operations()}
    assert {"Mean", "Softmax"} <= types
    assert not [name for name in types if name.startswith("Xla") or name in ("Exp", "Sum")]


def test_complex_numbers_cross_with_tensorflows_gradient():
    z = tf.Variable((normal(3) + 1j * normal(3, seed=1)).astype(np.complex64))
    with tf.GradientTape(persistent=True) as tape:
        ours, theirs = convert(lambda z: z * z * 1j)(z), z * z * 1j
    assert_same((ours, tape.gradient(ours, z)), (theirs, tape.gradient(theirs, z)))


def test_a_variable_behind_call_tf_is_read_again():
    weight = tf.Variable(2.0)
    f = convert(jax.jit(call_tf(lambda x: x * weight)))
    assert f(3.0) == 6
    weight.assign(5.0)
    assert f(3.0) == 15


@every_mode
def test_what_call_tf_cannot_translate_is_embedded(mode):
    scale = tf.Variable(2.0)

    def inner(x):
        return tf.math.bessel_i0e(x * scale)

    def with_gradient(f, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return y, tape.gradient(y, x)

    converted, x = convert(lambda x: jnp.sin(call_tf(inner)(x))), tf.constant(normal(3))
    both = mode(lambda x: with_gradient(converted, x))
    for value in (2.0, 3.0):
        scale.assign(value)
        assert_same(both(x), with_gradient(lambda x: tf.sin(inner(x)), x))


def test_an_embedded_graph_may_look_words_up():
    words = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["7"], [3]), -1)

    def look_up(x):
        declared = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return call_tf(lambda x: words[tf.as_string(x)], False, output_shape_dtype=declared)(x) + 1

    assert_same(convert(look_up, polymorphic_shapes="b")(np.int32([7, 8])), np.int32([4, 0]))


def test_keys_and_the_tangents_of_integers_keep_their_types():
    keys = jax.random.split(jax.random.key(0), 3)
    draw = jax.vmap(lambda key: jax.random.uniform(key) + key.ndim)
    assert_same(convert(draw)(keys), draw(keys))
    nothing = np.zeros(2, jax.dtypes.float0)
    assert convert(lambda x: x.dtype == jax.dtypes.float0)(nothing)


def by_platform(x):
    return lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos)


def test_jax2tfs_other_keywords_are_accepted():
    options = {"enable_xla": False, "native_serialization_platforms": ["cpu", "tpu"]}
    assert_same(
        convert(jnp.diagonal, native_serialization=True, **options)(np.eye(2)),
        np.ones(2, np.float32),
    )


@pytest.mark.parametrize("mode", [MODES["eager"], MODES["function"]])
def test_without_a_gradient_tensorflow_refuses_one(mode):
    x = tf.Variable(1.0)
    with pytest.raises(LookupError, match="with_gradient=False"), tf.GradientTape() as tape:
        tape.gradient(mode(convert(jnp.sin, with_gradient=False))(x), x)


def test_sizes_are_held_to_their_relations():
    f = convert(jnp.add, polymorphic_shapes="2*b", polymorphic_constraints=["b <= 3"])
    traced = tf.function(f).get_concrete_function(tf.TensorSpec([None]), tf.TensorSpec([None]))
    assert_same(traced(tf.ones(4), tf.ones(4)), np.full(4, 2, np.float32))
    for left, right in [(4, 1), (5, 5), (8, 8)]:
        with pytest.raises(outjax.OutjaxError, match="they need"):
            f(tf.ones(left), tf.ones(right))
        with pytest.raises(tf.errors.InvalidArgumentError, match="they need"):
            traced(tf.ones(left), tf.ones(right))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: tf.function(convert(jnp.sin)).get_concrete_function(tf.TensorSpec([None])),
            "needs a name",
        ),
        (lambda: convert(jnp.sin, polymorphic_shapes="b, 3")(normal(2, 4)), r"'b, 3'.*\(2, 4\)"),
        (lambda: convert(jnp.sin)("text"), "not this str"),
        (lambda: convert(jnp.negative)(2**40), "does not fit in int32"),
        (lambda: convert(by_platform, native_serialization_platforms=["tpu"])(1.0), "a branch"),
        (lambda: jax.jit(convert(jnp.sin))(1.0), "call_tf"),
        (lambda: convert(lambda x: x if x > 0 else -x)(1.0), "test_convert.py"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(outjax.OutjaxError, match=message):
        mistake()
