"""Arrays of points, which are stored as one plane for each component where that is cheaper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.codegen import kernels
from outjax.codegen.arrays import Layout
from outjax.codegen.planes import _in_planes
from tests.codegen.test_large_kernels import plan_of
from tests.support import assert_same, normal


def gravity(x):
    def energy(x):
        return jnp.sum(lax.rsqrt(jnp.square(x[:, None] - x).sum(-1) + 0.1))

    return lax.fori_loop(0, 5, lambda _, x: x + 1e-3 * jax.grad(energy)(x), x)


def sliced_and_reversed(x):
    def step(n, y):
        y = y / jnp.linalg.norm(y, axis=1, keepdims=True)
        y = y[:, ::-1] * y[:, :1] + jnp.roll(y, 1, 0) + y[n]
        return y.at[n].set(y[1:, 1:].sum())

    return lax.fori_loop(0, 5, step, x).sum(1)


def flattened(x):
    d = x / jnp.linalg.norm(x, axis=1, keepdims=True)
    return d.ravel()[1:-1] * 2, (d * d[:, :1]).max(1), d.reshape(-1, 2).sum(1)


@pytest.mark.parametrize("fn", [gravity, sliced_and_reversed, flattened])
@pytest.mark.parametrize("shape", [(34, 3), (40, 2), (18, 5)])
def test_values(fn, shape):
    x = normal(*shape)
    assert_same(outjax.jit(fn, native=True)(x), jax.jit(fn)(x), 1e-4)


def test_differences_between_points_lie_in_planes():
    steps = kernels.walk(plan_of(gravity, normal(32, 3)).steps)
    pairs = [x.target for x in steps if type(x) is kernels.Map and x.target.shape == (32, 32, 3)]
    assert {x.layout.strides for x in pairs} == {(32, 1, 1024)}


def elements(layout):
    return layout.offset + np.tensordot(layout.strides, np.indices(layout.shape), 1)


@pytest.mark.parametrize(
    "layout", [Layout((8, 3), (3, 1)), Layout((3, 2), (-6, -1), 23), Layout((4, 2), (0, 2), 3)]
)
def test_a_view_keeps_its_elements(layout):
    memory = np.arange(24)
    moved = memory.reshape(8, 3).T.ravel()[elements(_in_planes(layout, 24, 3))]
    np.testing.assert_array_equal(moved, memory[elements(layout)])


@pytest.mark.parametrize("layout", [Layout((6,), (1,)), Layout((2,), (1,), 2), Layout((2,), (4,))])
def test_a_view_across_points_cannot_follow(layout):
    assert _in_planes(layout, 24, 3) is None
