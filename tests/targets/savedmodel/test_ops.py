"""Where TensorFlow's kernels differ from JAX's, both on the CPU and under XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

from outjax.tf import convert
from tests.support import assert_same, normal

ODD = np.array([[1, np.nan, 3, np.nan], [-np.inf] * 4, [2, 5, 5, -0.0]], np.float32)
INTEGERS = np.array([-128, -7, 0, 7, 127], np.int8)


def not_a_number(x):
    rows = jnp.argsort(x[2])[:3] // 2
    searches = x.argmax(1), x.argmin(1), x.max(1), jnp.minimum(x, 2), jnp.sign(x), jnp.sort(x)
    return searches, x.at[rows].min(x[::-1]), x.at[rows].max(x[::-1]), x.at[rows].multiply(x)


def integers(x):
    unsigned = x.astype(np.uint32)
    shifts = lax.shift_right_logical(x, x & 15), x >> 2, unsigned << unsigned, unsigned >> 3
    return shifts, x // x[::-1], x % 3, x * x, -unsigned, jnp.bincount(x, length=8), x.cumsum()


def many_axes(x):
    y = x.transpose(6, 0, 5, 1, 4, 2, 3)
    return x + y, jnp.where(x > 0, y, 1), jnp.pad(x, 1).argmax(3), jnp.broadcast_to(x, (2,) * 7)


def convolutions(x):
    def conv(x, shape, *arguments, **options):
        layout = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(
            x, normal(*shape), *arguments, dimension_numbers=layout, **options
        )

    return (
        conv(x, (3, 2, 4, 2), (2, 1), "SAME", rhs_dilation=(2, 2)),
        conv(x, (3, 3, 1, 8), (2, 2), [(2, 0), (1, 1)], feature_group_count=4),
        conv(x, (3, 3, 1, 4), (1, 2), "SAME", rhs_dilation=(2, 1), feature_group_count=4),
        conv(x, (1, 3, 2, 6), (1, 1), "VALID", feature_group_count=2),
        conv(x[0], (3, 4, 2), (2,), "SAME"),
        conv(x, (3, 2, 4, 2), (1, 1), [(1, 4), (0, 1)], lhs_dilation=(2, 3)),
        conv(x[0], (3, 4, 2), (1,), [(1, 1)], lhs_dilation=(2,)),
        lax.conv(x[None], normal(3, 2, 2, 2, 2), (1, 2, 1), "SAME"),
    )


def resampling(x):
    def pool(x, start, combine, padding):
        return lax.reduce_window(x, start, combine, (1, 3, 2, 1), (1, 2, 1, 1), padding)

    uneven = [(0, 0), (2, 0), (0, 1), (0, 0)]
    return (
        [pool(x, -np.inf, lax.max, padding) for padding in ("SAME", uneven)],
        [
            pool(x, 0.0, lax.add, "SAME") / n
            for n in (6, pool(jnp.ones_like(x), 0.0, lax.add, "SAME"))
        ],
        [jax.image.resize(x, (2, 14, n, 4), how) for n in (9, 12) for how in ("nearest", "linear")],
        jax.nn.log_softmax(x, 1),
    )


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (not_a_number, ODD),
        (integers, INTEGERS),
        (many_axes, normal(2, 1, 2, 1, 2, 1, 2)),
        (convolutions, normal(2, 7, 6, 4)),
        (resampling, normal(2, 7, 6, 4)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_kernels_give_jaxs_answers(function, x):
    converted, expected = convert(function), jax.jit(function)(x)
    assert_same(converted(x), expected)
    assert_same(tf.function(converted, jit_compile=True)(x), expected)
