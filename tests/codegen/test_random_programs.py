"""Seeded programs that stress strides, fusion, updates in place and the scratch plan.

Their integers wrap, so every order of evaluation gives the same bits.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from tests.support import assert_same

SHAPES = [(4, 4), (2, 3, 6), (19, 2), (3, 37), (70,), (6, 6, 2), (1, 9)]


def step(rng, values, index, depth):
    """A new array with the shape of those in `values`."""
    x, y = rng.choice(values[-3:]), rng.choice(values)
    axis, order = rng.randrange(x.ndim), rng.sample(range(x.ndim), x.ndim)
    corner = [index + rng.randint(-1, 1) for _ in x.shape]
    block = lax.dynamic_slice(y, corner[::-1], [rng.randint(1, n) for n in x.shape])
    rows = jnp.stack([index, 0, index + 1])

    def body(state, i):
        inner = grow(rng, [y, *state], index + i, depth - 1, rng.randint(1, 3))
        return rng.choice(inner[-2:]), rng.choice(inner)

    plain = [
        lambda: x * y + 1,
        lambda: jnp.where(x > y, x, y ^ lax.broadcasted_iota(x.dtype, x.shape, axis)),
        lambda: jnp.flip(x, axis),
        lambda: x.transpose(order).reshape(x.shape),
        lambda: jnp.roll(x, rng.randint(1, 3), axis) - y,
        lambda: x + rng.choice([jnp.sum, jnp.max])(y, order[: axis + 1], keepdims=True),
        lambda: x.swapaxes(0, axis).cumsum(0).swapaxes(0, axis),
        lambda: x @ (y.reshape(-1, y.shape[-1]).T @ x.reshape(-1, x.shape[-1])),
        lambda: lax.dynamic_update_slice(x, block, corner),
        lambda: lax.dynamic_update_slice(x, block + 1, corner) - block.sum(),
        lambda: x.at[rows].add(y[rows[::-1]]),
        lambda: x.at[index].set(x[index - 1] * 3),
        lambda: x.at[..., ::2].set(y[..., ::-2]),
    ]
    nested = [
        lambda: jnp.subtract(*lax.fori_loop(0, index, lambda i, s: body(s, i), (x, y))),
        lambda: lax.scan(lambda s, _: (body(s, 1), s[1]), (x, x), length=3)[1].sum(0),
        lambda: lax.scan(lambda s, i: (body(s, i), None), (y, x), rows)[0][0],
        lambda: lax.cond(x.sum() > 0, lambda: body((x, y), 0), lambda: (y, x))[1],
    ]
    return rng.choice(plain + nested * depth)()


def grow(rng, values, index, depth, count):
    for _ in range(count):
        values = [*values, step(rng, values, index, depth)]
    return values


def check(seed):
    def program(x, y, index):
        rng = random.Random(seed)
        values = grow(rng, [x, y], index, 2, 6)
        return values[-1], rng.choice(values)

    x, y = np.random.default_rng(seed).integers(-99, 99, (2, *SHAPES[seed % len(SHAPES)]))
    fast = outjax.jit(program)
    assert fast.explain(x, y, 2).path == "native"
    assert_same(fast(x, y, 2), jax.jit(program)(x, y, 2))


@pytest.mark.parametrize("seed", range(14))
def test_random_program(seed):
    check(seed)
