"""Seeded programs whose sizes are free, in the WebAssembly module. Their integers are exact."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from conformance.cases import Case
from conformance.verdicts import exported
from tests.support import assert_same, normal

SIZES = [(3, 4), (1, 1), (2, 17), (33, 5), (70, 41)]


def step(rng, x, first):
    """Another matrix, whose sizes may differ."""
    weights = np.random.default_rng(0).integers(-9, 9, (5, rng.choice([3, 16, 40])), np.int32)
    tail = jnp.pad(x, ((0, 0), (5, 0)))[:, -5:]
    return rng.choice(
        [
            lambda: x.T * 3,
            lambda: x[1:] + 1,
            lambda: x[::2] ^ 5,
            lambda: x[::-1, :-1] - 2,
            lambda: tail @ weights,
            lambda: x @ x.T,
            lambda: x.T @ x,
            lambda: jnp.concatenate([x, x[::-1] * 2]),
            lambda: jnp.pad(x, ((1, 2), (0, 1)), constant_values=7),
            lambda: x - x.sum(rng.randrange(2), keepdims=True),
            lambda: x.cumsum(rng.randrange(2)),
            lambda: x.reshape(x.shape[::-1]) + x.shape[0],
            lambda: x + lax.broadcasted_iota(x.dtype, x.shape, rng.randrange(2)),
            lambda: jnp.sort(x, rng.randrange(2)),
            lambda: first[x.sum(1) % first.shape[0]],
            lambda: first.at[x.sum(1) % first.shape[0]].add(1),
            lambda: lax.scan(lambda c, row: (c * 3 + row, c), x.sum(0), x)[1],
            lambda: lax.cond(x.sum() > 0, jnp.flip, jnp.negative, x),
        ]
    )()


def assert_runs(fn, calls, shapes):
    with exported("web", Case(fn, calls[0]), shapes) as run:
        for args in calls:
            assert_same(run(*args), jax.jit(fn)(*args))


def check(seed, sizes=SIZES):
    def program(x):
        rng, values = random.Random(seed), [x]
        for _ in range(4):
            values.append(step(rng, values[-1], x))
        return values[-1], rng.choice(values)

    rng = np.random.default_rng(seed)
    assert_runs(program, [(rng.integers(-99, 99, x, np.int32),) for x in sizes], "n, m")


@pytest.mark.parametrize("seed", range(3))
def test_random_program(seed):
    check(seed, SIZES[1::2])


def test_a_sum_is_not_joined_to_work_on_a_part_of_it():
    """The convolution is padded to one position, which would lie beyond its empty result."""

    def convolved(x):
        y = lax.conv(x.T[None], normal(4, 4, 3), (2,), "VALID")
        return x + 1, jax.nn.elu(y)

    assert_runs(convolved, [(normal(n, 4),) for n in (9, 1, 2)], "n, _")
