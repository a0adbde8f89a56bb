"""Windows that come from free sizes, and the advice where JAX cannot trace."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.errors import TraceError
from tests.support import assert_exports, normal

KERNEL, X = normal(3, 3, 2, 4), normal(8, 3)
IMAGE, OTHER = normal(2, 8, 6, 2), normal(3, 4, 10, 2, seed=1)


def conv(x, kernel, strides=(1, 1), padding="SAME", **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, None, None, numbers, **options)


def halves(x):
    return x.shape[1] // 2, x.shape[2] // 2


def pyramid(x):
    return nn.avg_pool(x, halves(x), halves(x)), nn.max_pool(x, halves(x), (1, 2))


def strides(x):
    patches = conv(x, jnp.ones((*halves(x), 2, 3)), halves(x), "VALID")
    return patches, lax.slice(x, (0,) * 4, x.shape, (1, *halves(x), 1))


def kernel_for_each_example(x):
    return jax.vmap(lambda image: conv(image[None], KERNEL * image[0, 0, 0])[0])(x)


def kernel_of_free_length(x):
    return conv(x, x.transpose(1, 2, 3, 0))


def pool_gradient(x):
    return jax.grad(lambda x: (nn.max_pool(x, (3, 3), (2, 2)) ** 2).sum())(x)


def transposed_gradient(x):
    loss = lambda x, k: (lax.conv_transpose(x, k, (2, 2), "SAME") ** 2).mean()  # noqa: E731
    return jax.grad(loss, (0, 1))(x, KERNEL)


@pytest.mark.parametrize(
    ("fn", "ending"),
    [
        *((fn, "onnx") for fn in (pyramid, strides, kernel_for_each_example)),
        *((fn, "onnx") for fn in (pool_gradient, transposed_gradient)),
        (kernel_of_free_length, "tflite"),
        (pyramid, "c"),
    ],
)
def test_windows_from_free_sizes(fn, ending, tmp_path):
    shapes = "b, 2*h, 2*w, 2" if fn in (pyramid, strides) else "b, h, w, 2"
    assert_exports(fn, (IMAGE,), tmp_path / f"m.{ending}", shapes=shapes, other_args=[(OTHER,)])


ADVICE = [
    (lambda x: jnp.searchsorted(x[:, 0], x[0]), 'method="compare_all", or leave n fixed'),
    (lambda x: lax.associative_scan(jnp.add, x), "Use lax.scan"),
    (lambda x: x / np.sqrt(x.shape[0]), "jax.numpy"),
    (lambda x: x[:, 0] + jnp.ones(16)[: x.shape[0]], 'Pass constraints=["n <= 16"]'),
    (lambda x: lax.top_k(x.T, 4), 'Pass constraints=["n >= 4"]'),
    (lambda x: jnp.pad(x, ((2, 2), (0, 0)), "reflect"), 'Pass constraints=["n >= 3"]'),
    (lambda x: jnp.split(x, 2), "Write 2*n for n in shapes"),
    (
        jax.grad(lambda x: lax.conv(x.T[None], jnp.ones((1, x.shape[1], 3)), (2,), "SAME").sum()),
        "2*n",
    ),
]


@pytest.mark.parametrize(("fn", "remedy"), ADVICE)
def test_where_jax_cannot_trace_the_error_has_the_line_the_size_and_a_remedy(fn, remedy):
    with pytest.raises(TraceError, match=r"(?s)the size n free.*test_free_sizes.py:") as caught:
        outjax.trace(fn, X, shapes="n, m")
    assert remedy in str(caught.value)


def test_several_bounds_are_given_at_once_with_the_users_own():
    with pytest.raises(TraceError, match=r'\["n <= 99", "n >= 4", "m >= 2"\]'):
        outjax.trace(
            lambda x: lax.dynamic_slice(x, (0, 0), (4, 2)), X, shapes="n, m", constraints="n <= 99"
        )


def test_a_mistake_at_any_size_is_not_blamed_on_a_free_one():
    with pytest.raises(TraceError, match="Python `if`"):
        outjax.trace(lambda x: x if x.sum() else -x, X, shapes="n, 3")
