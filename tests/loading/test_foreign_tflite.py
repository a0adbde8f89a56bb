"""TFLite files that TensorFlow's converter writes, against LiteRT."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import outjax
from outjax.loading.load import describe
from tests.loading.tflite_models import run_tflite
from tests.support import assert_exports, assert_same, normal

IMAGE = normal(1, 6, 8, 4)
KERNEL, DENSE = normal(3, 3, 4, 32) / 6, normal(32, 40) / 6


def convert(folder, fn, *inputs, specs=None, **settings):
    specs = specs or [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
    module = tf.Module()
    module.fn = tf.function(fn, autograph=False)
    function = module.fn.get_concrete_function(*specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
    for name, value in settings.items():
        setattr(converter.target_spec if name.startswith("supported") else converter, name, value)
    path = folder / "model.tflite"
    path.write_bytes(converter.convert())
    return path


def images(x):
    resize = tf.compat.v1.image
    return [
        tf.nn.relu6(tf.nn.conv2d(x, KERNEL, 2, "SAME") + 1),
        tf.nn.atrous_conv2d(x, KERNEL, 2, "VALID"),
        tf.nn.depthwise_conv2d(x, KERNEL[..., :2], [1, 1, 1, 1], "SAME"),
        tf.nn.conv2d_transpose(x, normal(3, 4, 5, 4), [1, 12, 15, 5], 2, "SAME"),
        tf.nn.conv2d_transpose(x, normal(3, 3, 5, 4), [1, 13, 17, 5], 2, "VALID"),
        tf.nn.conv3d(x[None], normal(1, 2, 3, 4, 2), [1, 1, 2, 1, 1], "SAME"),
        tf.nn.conv3d_transpose(x[None], normal(2, 2, 3, 5, 4), [1, 2, 12, 16, 5], 2, "SAME"),
        tf.nn.avg_pool2d(x, 3, 2, "SAME"),
        tf.nn.max_pool2d(x, 2, 1, "VALID"),
        tf.nn.local_response_normalization(x, 1),
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2),
        tf.space_to_batch(x, [2, 4], [[1, 1], [0, 0]]),
        tf.batch_to_space(tf.reshape(x, [6, 2, 4, 4]), [3, 2], [[1, 0], [0, 2]]),
        *(
            function(x, size, **mode)
            for function in (resize.resize_bilinear, resize.resize_nearest_neighbor)
            for mode in ({}, {"align_corners": True}, {"half_pixel_centers": True})
            for size in ((12, 5), (7, 24))
        ),
    ]


def indexing(x):
    x = x[0]
    best = tf.argmax(x, -1, tf.int32)
    return [
        x[None, ..., ::-2],
        x[-1, 1:-2, None],
        x[best[0, 0], 5:1:-1],
        tf.slice(x, [best[0, 0], 2, 0], [2, -1, 3]),
        tf.gather(x, best, axis=2, batch_dims=2),
        tf.gather_nd(x, best[:, :2]),
        tf.scatter_nd(best[:, :1], x, [4, 8, 4]),
        tf.math.unsorted_segment_max(x, best[:, 0] - 1, 5),
        tf.one_hot(best, 4, axis=1),
        tf.pad(x, [[1, 2], [0, 1], [2, 0]], "REFLECT"),
        tf.pad(x, [[1, 2], [0, 1], [2, 0]], constant_values=3.0),
        tf.reverse_sequence(x, best[:, 0] + 1, 1),
        tf.tile(x, [2, 1, 2]),
        tf.linalg.diag(x),
        tf.linalg.set_diag(x, x[:, 0]),
        *tf.split(x, [1, -1, 2], 1),
        *tf.unstack(x, axis=2),
        *tf.math.top_k(x, 2),
    ]


def arithmetic(x):
    whole = tf.cast(x * 9, tf.int32)
    return [
        tf.nn.gelu(x),
        tf.nn.leaky_relu(x) + tf.nn.elu(x),
        tf.nn.softmax(x) + tf.nn.log_softmax(x),
        tf.math.l2_normalize(x, -1),
        tf.cumsum(x, 1, exclusive=True, reverse=True),
        tf.reduce_mean(x, [1, 2]),
        tf.reduce_any(x > 1, -1),
        tf.where(x > 0, x**3, tf.math.squared_difference(x, 1.0)),
        whole // 4 + whole % -3,
        tf.matmul(x, x, transpose_a=True),
        tf.abs(tf.signal.rfft2d(x)),
    ]


@pytest.mark.parametrize("fn", [images, indexing, arithmetic])
def test_builtins(tmp_path, fn):
    path = convert(tmp_path, fn, IMAGE)
    assert_same(jax.jit(outjax.load(path))(IMAGE), run_tflite(path, IMAGE))


def test_signature_names_free_sizes_and_a_counted_loop(tmp_path):
    def fn(rows, scale):
        def step(i, total):
            return i + 1, total * scale + rows[i]

        start = (0, tf.zeros_like(scale))
        return tf.while_loop(lambda i, _: i < tf.shape(rows)[0], step, start)[1]

    specs = [tf.TensorSpec([None, 2], name="rows"), tf.TensorSpec([2], name="scale")]
    path, rows, scale = convert(tmp_path, fn, specs=specs), normal(3, 2), normal(2, seed=1)
    loaded = outjax.load(path)
    assert describe(path).operators["WHILE"] == 1
    assert_same(loaded(scale=scale, rows=rows), (rows[0] * scale + rows[1]) * scale + rows[2])
    gradient = jax.grad(lambda scale: loaded(rows=rows, scale=scale).sum())(scale)
    assert_same(gradient, 2 * rows[0] * scale + rows[1])
    assert_exports(
        lambda rows: loaded(rows=rows, scale=scale),
        (rows,),
        tmp_path / "again.onnx",
        shapes="n, 2",
        other_args=[(normal(5, 2),)],
    )


def classifier(x):
    features = tf.reduce_mean(tf.nn.relu(tf.nn.conv2d(x, KERNEL, 1, "SAME") + 0.1), [1, 2])
    return features @ DENSE


@pytest.mark.parametrize(("stored", "tolerance"), [([tf.float16], 1e-4), ([], 0.02)])
def test_narrow_weights_come_back_as_float32(tmp_path, stored, tolerance):
    """With int8 weights LiteRT also quantises the activations, on the fly."""
    settings = {"optimizations": [tf.lite.Optimize.DEFAULT], "supported_types": stored}
    path = convert(tmp_path, classifier, IMAGE, **settings)
    loaded = outjax.load(path)
    assert sum(describe(path).weights.values()) < 0.6 * (KERNEL.nbytes + DENSE.nbytes)
    assert {weight.dtype.name for weight in loaded.weights.values()} == {"float32"}
    assert_same(loaded(IMAGE), run_tflite(path, IMAGE), tolerance)


def test_an_integer_model_is_within_one_step(tmp_path):
    path = convert(
        tmp_path,
        classifier,
        IMAGE,
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: [[IMAGE]],
        supported_ops=[tf.lite.OpsSet.TFLITE_BUILTINS_INT8],
        inference_input_type=tf.int8,
        inference_output_type=tf.int8,
    )
    x = (IMAGE * 30).astype(np.int8)
    result, [expected] = outjax.load(path)(x), run_tflite(path, x)
    assert result.dtype == np.int8
    assert np.abs(np.int32(result) - expected).max() <= 1
