import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outjax import ops
from tests.ops.definitions.support import AWKWARD, assert_conforms, on_both_targets
from tests.support import assert_exports, assert_same, normal


@pytest.mark.parametrize(
    ("name", "options", "nan"),
    [("f.onnx", {}, np.nan), ("f.onnx", {"opset": 26}, -np.nan), ("f.tflite", {}, -np.nan)],
)
def test_order_of_nan_zeros_ties_and_neighbours(tmp_path, name, options, nan):
    def function(x, group):
        by_two_keys = lax.sort((group, x, jnp.arange(x.size)), num_keys=2)
        return jnp.argsort(x), by_two_keys, lax.top_k(x, x.size), lax.top_k(group, 3)

    largest = np.finfo(np.float32).max
    x = np.array([*AWKWARD, nan, largest, -largest, 1 + 2**-23, 1 - 2**-24], np.float32)
    group = np.resize([2**32 - 1, 0, 2**31], x.size).astype(np.uint32)
    assert_exports(function, (x, group), tmp_path / name, tolerance=0, **options)


@pytest.mark.parametrize("length", [1, 6, 17])
def test_the_sorting_network_agrees_with_top_k(length):
    x = np.round(normal(2, length)) + 0.0
    assert_same(ops.ordered_top_k.definition(jnp.asarray(x), k=length), lax.top_k(x, length))


@on_both_targets
def test_reductions_by_any_function(target):
    def larger(a, b):
        return tuple(jnp.where(a[0] >= b[0], x, y) for x, y in zip(a, b))

    def function(x, n):
        return (
            lax.reduce((x, n), (np.float32(-np.inf), np.int32(0)), larger, (1,)),
            lax.reduce_window(x, np.float32(2), lax.mul, (2, 3), (1, 2), "SAME"),
            lax.reduce_window(n, np.int32(0), lax.bitwise_xor, (5, 7), (2, 1), "SAME"),
            jnp.bitwise_or.reduce(n, 0),
            lax.cumlogsumexp(x, 1, reverse=True),
        )

    assert_conforms(target, function, normal(5, 7), np.arange(35, dtype="i4").reshape(5, 7) ** 3)


@on_both_targets
def test_derivatives_of_a_max_pool_with_ties(target):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME")

    def function(x, tangent):
        return jax.grad(lambda x: jnp.sum(pool(x) ** 2))(x), jax.jvp(pool, (x,), (tangent,))

    assert_conforms(target, function, np.round(normal(2, 5, 4, 3)), normal(2, 5, 4, 3, seed=1))


@pytest.mark.parametrize(
    ("target", "length"), [("onnx", 1), ("tflite", 7), ("tflite", 400), ("onnx", 75), ("onnx", 331)]
)
def test_fourier_transforms(target, length):
    def function(x, z):
        return jnp.fft.rfft(x), jnp.fft.irfft(z, length), jnp.fft.ifft2(z)

    z = normal(3, length) + 1j * normal(3, length, seed=1)
    assert_conforms(target, function, normal(2, length), z.astype(np.complex64))


def test_a_long_fourier_transform():
    assert_conforms("onnx", lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 1j), normal(16000))


@pytest.mark.parametrize("ending", ["onnx", "tflite"])
def test_a_free_length(tmp_path, ending):
    def function(x):
        product = lax.reduce(x, np.float32(1), lambda a, b: a * b + 0 * b, (1,))
        return jnp.argsort(x), lax.cummax(x, 1), product, jnp.abs(jnp.fft.fft(x))

    path, others = tmp_path / f"f.{ending}", [(normal(3, 11),), (normal(1, 1),)]
    assert_exports(function, (normal(2, 4),), path, shapes="b, n", other_args=others)
