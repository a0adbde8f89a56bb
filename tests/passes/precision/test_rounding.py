import numpy as np
import pytest

from outjax.passes.precision import rounding
from outjax.passes.precision.grids import Histogram
from outjax.passes.weights import Quantized
from tests.support import normal


@pytest.mark.parametrize(
    ("shape", "window", "summed"),
    [((8, 3, 3, 16), (1, 2), (1, 2)), ((8, 16, 5), (2,), 2), ((8, 1, 1, 64), (1, 2), (1, 2, 3))],
)
def test_rounding_errors_cancel_over_a_kernels_window(shape, window, summed):
    kernel = normal(*shape)
    steps = kernel / rounding.channel_scales(kernel)
    errors = rounding.keeping_sums(steps, window) - steps
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(summed)).max() <= 0.501


def test_the_axis_whose_channels_differ_gets_the_scales():
    matrix = normal(32, 32) * np.logspace(-2, 2, 32, dtype=np.float32)
    assert (rounding.best_axis(matrix), rounding.best_axis(matrix.T)) == (1, 0)


def test_weights_make_up_for_each_other_where_their_inputs_are_alike():
    mixing, steps = normal(12, 150), normal(40, 150, seed=1) * 20
    seen, unseen = (normal(500, 12, seed=seed) @ mixing for seed in (2, 3))
    codes = rounding.compensated(steps, seen[None])
    errors = [np.linalg.norm(unseen @ (x - steps).T) for x in (codes, np.rint(steps))]
    assert errors[0] < errors[1] / 3


def test_four_bits_round_better_than_by_each_blocks_peak():
    matrix = normal(64, 256)
    blocks = matrix.reshape(-1, 32)
    scales = np.abs(blocks).max(1, keepdims=True) / 7
    plain = np.linalg.norm(np.rint(blocks / scales) * scales - blocks)
    assert np.linalg.norm(np.asarray(rounding.in_four_bits(matrix)) - matrix) < 0.92 * plain


def test_a_rare_outlier_is_cut_off_and_a_common_one_is_not():
    values = normal(1 << 22)
    values[0] = 40
    assert Histogram().add(values).best().scale < 0.75 * 45 / 255
    values[::100] = 40
    assert Histogram().add(values).best().scale > 40 / 255


@pytest.mark.parametrize(
    ("counts", "shape", "stays"),
    [
        ((4, 1, 6), (32, 6), True),
        ((4, 2, 1), (2, 16, 6), True),
        ((1, 1, 6), (4, 48), False),
        ((1, 8, 6), (4, 1, 48), True),
        ((4, 1, 1), (6, 32), False),
    ],
)
def test_a_reshape_keeps_the_values_or_declines(counts, shape, stays):
    codes = (normal(4, 8, 6) * 20).astype(np.int8)
    weights = Quantized(codes, normal(*counts), np.ones((1, 1, 1), np.int8))
    reshaped = weights.reshape(shape)
    assert (reshaped is not None) == stays
    if stays:
        np.testing.assert_array_equal(reshaped, np.asarray(weights).reshape(shape))
