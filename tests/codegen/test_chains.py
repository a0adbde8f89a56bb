import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from tests.support import assert_same


def mix(x, y):
    """Two results a round, with a scalar and a shorter array among them, and one read shifted."""
    short = x[:20]
    for n in range(12):
        scale, short = y[0] * n, short * short + n
        x = x * 3 + y + scale
        y = (y >> 3) ^ x
        x = jnp.roll(x, 1) if n == 9 else x
    return x.reshape(-1, 1), y, short


@pytest.mark.parametrize("length", [37, 1000])
def test_rounds_with_two_results(length):
    x, y = np.random.default_rng(0).integers(-99, 99, (2, length), np.int32)
    assert_same(outjax.jit(mix, native=True)(x, y), jax.jit(mix)(x, y))


def test_a_draw_needs_no_memory_for_its_rounds():
    def draw(key):
        return jax.random.normal(key, (50, 40))

    fast, key = outjax.jit(draw, native=True), jax.random.key(3)
    assert_same(fast(key), draw(key), 1e-5)
    scratch = fast.explain(key).reason.split(" with ")[1].split()[0]
    assert int(scratch.replace(",", "")) < 4 * 50 * 40
