"""Convolutions, pools and resizing, in and out of the kernels' own cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

from tests.support import normal

LAYOUTS = {3: ("NWC", "WIO", "NWC"), 4: ("NHWC", "HWIO", "NHWC"), 5: ("NDHWC", "DHWIO", "NDHWC")}


def convolve(x, kernel, strides, padding, **options):
    y = lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=LAYOUTS[x.ndim], **options
    )
    return jax.nn.relu(y + normal(y.shape[-1]))


@pytest.mark.parametrize(
    ("shape", "kernel", "strides", "padding", "options", "builtin"),
    [
        ((2, 9, 4), (3, 4, 5), (2,), "SAME", {}, "CONV_2D"),
        ((2, 8, 7, 4), (3, 2, 4, 5), (2, 1), ((1, 1), (0, 3)), {}, "CONV_2D"),
        ((2, 8, 7, 4), (3, 3, 4, 5), (2, 2), "SAME", {"rhs_dilation": (2, 3)}, "CONV_2D"),
        ((2, 8, 7, 4), (3, 3, 2, 6), (1, 1), "VALID", {"feature_group_count": 2}, "CONV_2D"),
        (
            (2, 8, 7, 4),
            (3, 3, 1, 8),
            (1, 2),
            "SAME",
            {"feature_group_count": 4},
            "DEPTHWISE_CONV_2D",
        ),
        ((2, 5, 4, 4, 2), (2, 3, 3, 2, 3), (2, 1, 1), "SAME", {}, "CONV_2D"),
    ],
)
def test_convolutions(exported, shape, kernel, strides, padding, options, builtin):
    def fn(x, kernel=normal(*kernel)):  # noqa: B008
        return convolve(x, kernel, strides, padding, **options)

    assert builtin in exported(fn, normal(*shape))
    exported(fn, normal(*shape), normal(*kernel))


def test_a_kernel_given_at_run_time_keeps_infinities(exported):
    x = normal(1, 5, 5, 2)
    x[0, 1, 1, 0] = np.inf
    exported(lambda x, k: lax.conv(x, k, (1, 1), "VALID"), x, normal(3, 5, 2, 1))


@pytest.mark.parametrize("padding", ["SAME", "VALID", ((1, 2), (0, 1)), ((4, 4), (3, 3))])
@pytest.mark.parametrize(("window", "strides"), [((3, 4), (2, 2)), ((2, 2), (3, 2))])
def test_transposed_convolutions(exported, padding, window, strides):
    def fn(x):
        return lax.conv_transpose(x, normal(*window, 3, 2), strides, padding) + normal(2)

    x = normal(2, 4, 5, 3)
    exported(fn, x)
    exported(fn, x, shapes="b, ...", other_args=[(normal(3, 4, 5, 3),)])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("padding", ["SAME", "VALID", (1, 1), (0, 2)])
def test_pools(exported, rank, padding):
    padding = padding if isinstance(padding, str) else (padding,) * rank
    window = {"window_shape": (3,) * rank, "strides": (2,) * rank, "padding": padding}

    def fn(x):
        averages = [linen.avg_pool(x, **window, count_include_pad=flag) for flag in (True, False)]
        return linen.max_pool(x, **window), linen.max_pool(jax.nn.relu(x), **window), averages

    operators = exported(fn, normal(2, *(6, 7, 8)[:rank], 3) - 1)
    assert {"MAX_POOL_2D", "AVERAGE_POOL_2D"} <= set(operators)
    assert "PADV2" not in operators


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
@pytest.mark.parametrize("shape", [(2, 8, 12, 3), (2, 7, 5, 3), (2, 4, 12, 6), (4, 4, 6, 9)])
def test_resizing(exported, method, shape):
    exported(lambda x: jax.image.resize(x, shape, method, antialias=False), normal(2, 4, 6, 3))


def test_free_height_and_width(exported):
    def fn(x):
        y = convolve(x, normal(3, 3, 2, 4), (2, 2), "SAME")
        y = linen.max_pool(y, (2, 2), (2, 2), "SAME")
        return y, jnp.mean(y, (1, 2)), jax.image.resize(x, (1, 2 * x.shape[1], 8, 2), "bilinear")

    operators = exported(
        fn, normal(1, 8, 6, 2), shapes="1, h, w, 2", other_args=[(normal(1, 5, 7, 2),)]
    )
    assert "PAD" not in operators


@pytest.mark.parametrize("taps", [2, 3, 7])
def test_a_filter_spreads_nan_no_further_than_its_window(exported, taps):
    signal = normal(40)
    signal[20] = np.nan
    exported(lambda x: jnp.convolve(x, normal(taps), "same"), signal)
