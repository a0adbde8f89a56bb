"""Short vectors that are stacked and then indexed, as seeded random programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from outjax import ops
from outjax.frontend import trace_graph
from outjax.ir import Type, evaluate, verify
from outjax.ir.types import F32
from outjax.passes.pipeline import optimise
from outjax.passes.tune.components import split_into_components
from tests.support import assert_same, normal


def dynamics(seed, x):
    random = np.random.default_rng(seed)

    def stacked():
        picks = random.integers(x.shape[-1], size=(random.integers(2, 7), 2))
        return jnp.stack([jnp.sin(x[..., i]) * x[..., j] for i, j in picks], -1)

    steps = [
        lambda: x * normal(x.shape[-1]) - x[..., :1],
        lambda: x + x.sum(-1, keepdims=True) / 4,
        lambda: -x * (x @ normal(x.shape[-1]))[..., None],
        lambda: jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 2)], constant_values=0.5) * 2,
        lambda: jnp.concatenate([x[..., ::2], x[..., 1:], x[..., -1:]], -1)[..., :9],
        lambda: x[1:] if len(x) > 3 else x,
    ]
    results = []
    for _ in range(3):
        x = stacked()
        for n in random.permutation(len(steps))[:3]:
            x = steps[n]()
        results.append(x.T if random.integers(2) else x[..., 0])
    return results


def before_and_after(fn, x):
    graph = optimise(trace_graph(lambda x: jax.tree.leaves(fn(x)), [Type(x.shape, F32)]))
    return graph, split_into_components(graph)


@pytest.mark.parametrize("seed", range(6))
def test_values_are_kept(seed):
    x = normal(*[(4,), (9, 4), (2, 5, 4)][seed % 3])
    graph, split = before_and_after(lambda x: dynamics(seed, x), x)
    assert split is not graph
    verify(split)
    assert_same(*(jax.jit(lambda x, each=each: evaluate(each, [x]))(x) for each in (split, graph)))


def test_a_jacobian_is_stacked_only_at_the_end():
    def step(x):
        for _ in range(3):
            x = x + 0.1 * jnp.cross(x, jnp.stack([x[1], jnp.sin(x[0]), x[2] ** 2]))
        return x

    _, split = before_and_after(jax.jacfwd(step), normal(3))
    assert [node for node in split.nodes if node.op is ops.concat] == [*split.outputs]


def test_a_stack_that_is_read_whole_stays_whole():
    def embed(x):
        return (jnp.stack([jnp.sin(x), jnp.cos(x)], -1) * normal(9, 2) + 1) @ normal(2, 8)

    graph, split = before_and_after(embed, normal(9))
    assert split is graph


def test_free_sizes(tmp_path):
    def fn(x, short):
        y = jnp.stack([x[:, 1], jnp.sin(x[:, 0]), x[:, 0] * x[:, 1]], 1) * 2
        z = jnp.pad(short, (0, 3 - short.shape[0])) * 3
        return (y + z)[:, 0] * (y + z)[:, 2] + z[1]

    args, options = (normal(5, 2), normal(2)), {"constraints": ["n <= 3"], "machine": "scalar"}
    assert outjax.export(fn, args, tmp_path / "f.c", shapes=("b, 2", "n"), **options).error < 1e-5
