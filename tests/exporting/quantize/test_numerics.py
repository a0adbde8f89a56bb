import numpy as np
import pytest

from outjax.exporting.quantize.numerics import along, best_axis, channel_scales, to_int8
from tests.support import normal


@pytest.mark.parametrize(
    ("shape", "window", "summed"),
    [((8, 3, 3, 16), (1, 2), (1, 2)), ((8, 16, 5), (2,), 2), ((8, 1, 1, 64), (1, 2), (1, 2, 3))],
)
def test_rounding_errors_cancel_over_a_kernels_window(shape, window, summed):
    kernel = normal(*shape)
    scales = channel_scales(kernel, 0)
    errors = to_int8(kernel, 0, scales, window) - kernel / along(0, kernel.ndim, scales)
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(summed)).max() <= 0.501


def test_the_axis_whose_channels_differ_gets_the_scales():
    matrix = normal(32, 32) * np.logspace(-2, 2, 32, dtype=np.float32)
    assert (best_axis(matrix), best_axis(matrix.T)) == (1, 0)
