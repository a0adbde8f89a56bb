import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf

import outjax
from outjax.tf import call_tf
from tests.support import assert_exports, assert_same, normal

IMAGE, MATRIX = normal(2, 6, 6, 4), normal(4, 6)
KERNEL, IDS = normal(3, 3, 4, 2, seed=1), np.array([2, 0, 2, 1], np.int32)


def tape_gradient(function, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = sum(
            tf.reduce_sum(tf.sin(y)) for y in tf.nest.flatten(function(x)) if y.dtype.is_floating
        )
    return tf.convert_to_tensor(tape.gradient(total, x))


def jax_gradient(function, x):
    def total(x):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(x)) if y.dtype.kind == "f")

    return jax.jit(jax.grad(total))(x)


def assert_translates(function, x):
    translated = call_tf(function)
    assert "callback" not in str(jax.make_jaxpr(translated)(x))
    expected = jax.tree.map(lambda y: jnp.asarray(y.numpy()), function(tf.constant(x)))
    assert_same(translated(x), expected)
    assert_same(jax_gradient(translated, x), tape_gradient(function, x), 1e-3)


def kinks(x):
    x = tf.round(x) + (x - tf.stop_gradient(x))
    return tf.maximum(x, 0.0), tf.abs(x), tf.clip_by_value(x, -1.0, 1.0), tf.nn.leaky_relu(x)


def slices(x):
    rows = tf.shape(x)[0]
    pieces = tf.split(x, [1, -1, 2], 1), tf.unstack(x), tf.pad(x, [[1, 0], [2, 1]], "REFLECT")
    return (
        x[::-2, None, ..., 1:-1],
        x[tf.argmax(x[:, 0]), 1:3],
        tf.reshape(x, [rows * 2, -1]),
        pieces,
    )


def indexing(x):
    return (
        tf.gather(x, IDS, batch_dims=1),
        tf.gather_nd(x, [[0, 1], [3, 5]]),
        tf.math.unsorted_segment_sum(x, IDS - 1, 3),
        tf.math.unsorted_segment_max(x, IDS, 3),
        tf.math.top_k(x, 2).values,
        tf.cumsum(x, 1, exclusive=True, reverse=True),
        tf.linalg.band_part(x, 1, 0),
    )


def losses(x):
    return (
        tf.nn.sparse_softmax_cross_entropy_with_logits(IDS, x),
        tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(IDS, 6), x),
        tf.reduce_logsumexp(tf.einsum("ij,kj->ik", x, x), 0),
        tf.math.divide_no_nan(x, tf.nn.relu(x)),
        tf.abs(tf.signal.rfft(x, [8])),
    )


def convolutions(x):
    return (
        tf.nn.conv2d(x, KERNEL, 2, "SAME"),
        tf.nn.atrous_conv2d(x, KERNEL, 2, "SAME"),
        tf.nn.depthwise_conv2d(x, KERNEL, [1, 1, 1, 1], "VALID"),
        tf.nn.conv2d_transpose(x, KERNEL.swapaxes(2, 3), [2, 12, 12, 2], 2),
    )


def resampling(x):
    return (
        tf.nn.max_pool(x, 3, 2, "SAME"),
        tf.nn.avg_pool(x, 3, 2, "SAME"),
        tf.image.resize(x, [9, 4]),
        tf.image.resize(x, [9, 4], "nearest"),
        tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2), 3),
    )


def counted_loop(x):
    return tf.scan(lambda total, row: tf.tanh(total + row), x)


def open_ended_loop(x):
    return tf.while_loop(lambda y: tf.reduce_sum(y * y) < 200, lambda y: [y * 1.3 + 0.1 * x], [x])


def python_branch(x):
    if tf.reduce_sum(x) > 0:
        x = x * 2
    return tf.switch_case(tf.cast(x[0, 0], tf.int32) - 5, [lambda: x, lambda: tf.exp(x)])


@pytest.mark.parametrize(
    "function", [kinks, slices, indexing, losses, counted_loop, open_ended_loop, python_branch]
)
def test_matrix_ops_translate_with_their_gradients(function):
    assert_translates(function, MATRIX)


@pytest.mark.parametrize("function", [convolutions, resampling])
def test_image_ops_translate_with_their_gradients(function):
    assert_translates(function, IMAGE)


def test_a_keras_model_is_exported_again_with_a_free_batch(tmp_path):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((6, 6, 4)),
            layers.Conv2D(3, 3, activation="gelu"),
            layers.BatchNormalization(),
            layers.Reshape((4, 12)),
            layers.LSTM(5, return_sequences=True),
            layers.LayerNormalization(),
            layers.Dropout(0.5),
            layers.Flatten(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    assert_translates(lambda x: model(x, training=False), IMAGE)
    others = [(normal(3, 6, 6, 4),)]
    assert_exports(
        call_tf(model), (IMAGE,), tmp_path / "m.onnx", shapes="b, ...", other_args=others
    )


@tf.custom_gradient
def squashed(x):
    y = tf.tanh(x)
    return y, lambda dy: dy * y * 5


@tf.custom_gradient
def with_untranslatable_rule(x):
    return x, lambda dy: dy * tf.math.bessel_i0e(x)


@pytest.mark.parametrize(
    "function",
    [
        squashed,
        with_untranslatable_rule,
        lambda x: tf.map_fn(lambda item: 2 * squashed(item), x),
        lambda x: tf.math.bessel_i0e(squashed(x)),
    ],
    ids=["translated", "rule in tensorflow", "in a loop", "in tensorflow"],
)
def test_transformations_respect_custom_gradients(function):
    f, x = call_tf(function), tf.constant(MATRIX[0])
    assert_same(jax.jit(jax.vmap(f))(MATRIX), function(tf.constant(MATRIX)))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    assert_same(jax.jacrev(f)(MATRIX[0]), np.diag(tape.gradient(y, x)))


def test_a_custom_gradient_is_differentiated_again():
    second = jax.grad(jax.grad(call_tf(squashed)))(0.5)
    assert_same(second, np.float32(5 * (1 - np.tanh(0.5) ** 2)))


def test_a_tape_inside_the_function_records():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.tanh(x) * x
        return tape.gradient(y, x)

    assert_translates(slope, MATRIX)


def test_wide_arithmetic_inside_stays_wide():
    def f(x):
        hashed = tf.cast(x, tf.int64) * 2654435761 % 1000003
        return tf.cast(hashed, tf.int32), tf.cast(tf.cast(x, tf.float64) + 1e10 - 1e10, tf.float32)

    x = np.array([5, 70000], np.int32)
    assert_same(jax.jit(call_tf(f))(x), f(x))


def test_a_variable_too_wide_for_jax_is_left_to_tensorflow():
    large = tf.Variable(2**40 + 1, dtype=tf.int64)
    assert jax.jit(call_tf(lambda x: x + tf.cast(large % 7, tf.int32)))(0) == (2**40 + 1) % 7


def test_export_refuses_an_untranslated_op_by_name(tmp_path):
    with pytest.raises(outjax.OutjaxError, match="BesselI0e"):
        outjax.export(call_tf(tf.math.bessel_i0e), MATRIX, tmp_path / "m.onnx")


def test_side_effects_happen_at_each_call():
    count = tf.Variable(0.0)

    def f(x):
        count.assign_add(x)

    jitted = jax.jit(lambda: call_tf(f)(2.0))
    jitted(), jitted(), jax.effects_barrier()
    assert count.numpy() == 4


def test_shapes_that_depend_on_values_work_eagerly_only():
    f = call_tf(lambda x: tf.boolean_mask(x, x > 0))
    assert_same(f(MATRIX), MATRIX[MATRIX > 0])
    with pytest.raises(outjax.OutjaxError, match="output_shape_dtype"):
        jax.jit(f)(MATRIX)
    declared = call_tf(
        lambda x: tf.unique(x).y, output_shape_dtype=jax.ShapeDtypeStruct([3], np.int32)
    )
    assert_same(jax.jit(declared)(IDS), IDS[[0, 1, 3]])


def test_a_function_that_only_runs_eagerly():
    f = call_tf(lambda x: {"y": x * float(x.numpy().max())})
    assert_same(f(MATRIX), {"y": MATRIX * MATRIX.max()})
    with pytest.raises(outjax.OutjaxError, match="numpy"):
        jax.jit(f)(MATRIX)


def declare(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("function", [tf.sin, tf.math.bessel_i0e])
def test_a_declaration_that_disagrees_with_the_result(function, transform):
    for declared, message in [
        (
            declare(6, dtype=np.int32),
            r"is float32\[6\], but output_shape_dtype declares int32\[6\]",
        ),
        (declare(), r"declares float32\[\]"),
        (declare(7), r"declares float32\[7\]"),
        ((declare(6), declare(6)), r"declares PyTreeDef\(\(\*, \*\)\)"),
        ((6,), "takes a jax.ShapeDtypeStruct"),
    ]:
        with pytest.raises(outjax.OutjaxError, match=message):
            transform(call_tf(function, output_shape_dtype=declared))(MATRIX[0])
    right = call_tf(function, output_shape_dtype=tf.TensorSpec([6]))
    assert_same(transform(right)(MATRIX[0]), function(MATRIX[0]))


def test_a_declaration_is_held_to_sizes_that_tensorflow_learns_late():
    f = call_tf(lambda x: tf.unique(x).y, output_shape_dtype=declare(2, dtype=np.int32))
    with pytest.raises(outjax.OutjaxError, match=r"is int32\[3\]"):
        f(IDS)
    with pytest.raises(Exception, match=r"gave the shape \(3,\)"):  # JAX wraps a callback's error
        jax.jit(f)(IDS).block_until_ready()
    with pytest.raises(outjax.OutjaxError, match="declares int32"):
        call_tf(lambda x: x.numpy(), output_shape_dtype=declare(dtype=np.int32))(0.5)
    [b] = jax.export.symbolic_shape("b")
    with pytest.raises(outjax.OutjaxError, match=r"is float32\[b\].*float32\[b \+ 5\]"):
        jax.eval_shape(call_tf(tf.sin, output_shape_dtype=declare(b + 5)), declare(b))


@pytest.mark.parametrize("result", [lambda: tf.constant("a"), lambda: tf.TensorArray(tf.int32, 1)])
def test_results_that_jax_cannot_hold(result):
    with pytest.raises(outjax.OutjaxError, match=r"returns (strings|a TensorArray)"):
        call_tf(result)()
