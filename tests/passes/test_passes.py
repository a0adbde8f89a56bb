"""Seeded random graphs: each pass must keep what the evaluator gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outjax import ops
from outjax.errors import UnsupportedOpError
from outjax.frontend import trace_graph
from outjax.ir import Builder, Graph, Node, Trait, Type, evaluate, rewrite, sizes, verify
from outjax.ir.types import F32, I32
from outjax.passes.legalise.driver import legalise
from outjax.passes.legalise.layout import layout_rules
from outjax.passes.legalise.support import Support, max_rank, requires
from outjax.passes.recognise import recognise
from outjax.passes.simplify import CANONICAL
from outjax.passes.tune import tune
from outjax.targets.onnx.rules import support_at
from tests.support import assert_same, normal


def random_step(random, x, earlier):
    axis = int(random.integers(x.ndim))
    length = x.shape[axis]

    def weights(*shape):
        return (random.standard_normal(shape) / 2).astype(np.float32)

    def per_channel():
        return weights(*(length if n == axis else 1 for n in range(x.ndim)))

    def convolved():
        image = x.reshape(x.shape[0], x.shape[1 % x.ndim] if x.ndim > 1 else 1, -1)
        return lax.conv(image, weights(3, image.shape[1], 2), (1,), "SAME")

    def scanned():
        def step(total, row):
            return total / 2 + jnp.tanh(row * 2), total * jnp.sin(x[0])

        return lax.scan(step, x[0], x, reverse=bool(random.integers(2)))[1]

    alike = [y for y in earlier if sorted(y.shape) == sorted(x.shape)]
    steps = [
        lambda: x.transpose(random.permutation(x.ndim)),
        lambda: jnp.expand_dims(x, axis) if x.ndim < 5 else lax.collapse(x, 0, 2),
        lambda: jnp.atleast_1d(x.squeeze()),
        lambda: x.reshape(random.permutation(x.shape)),
        lambda: jnp.repeat(x, 2, axis) if x.size < 300 else x,
        lambda: lax.slice_in_dim(x, length // 2, length, 1 + int(random.integers(2)), axis),
        lambda: jnp.concatenate([x, jnp.flip(x, axis)], axis) if x.size < 300 else x,
        lambda: jnp.pad(x, [(int(n == axis), 0) for n in range(x.ndim)]),
        lambda: x + alike[random.integers(len(alike))].reshape(x.shape),
        lambda: (x - per_channel()) * per_channel() + per_channel(),
        lambda: x * 0.5 + per_channel(),
        lambda: x - x.mean(axis, keepdims=True),
        lambda: jnp.atleast_1d(x.max(axis)),
        lambda: jax.nn.softmax(x, axis),
        lambda: x * lax.rsqrt((x * x).mean(axis, keepdims=True) + 0.1) * per_channel(),
        lambda: jax.nn.gelu(x),
        lambda: jnp.cumsum(x, axis),
        lambda: jnp.tensordot(x, weights(length, 3), (axis, 0)),
        lambda: jnp.tensordot(weights(2, length), x, (1, axis)),
        lambda: jnp.take(x, random.integers(-length, length, 3), axis),
        lambda: jnp.broadcast_to(x.sum(axis, keepdims=True), x.shape),
        convolved,
        scanned,
    ]
    return steps[random.integers(len(steps))]()


def random_graph(seed):
    def program(x):
        random, values = np.random.default_rng(seed), [x]
        for _ in range(10):
            values.append(random_step(random, values[-1], values))
        return [values[-1], values[random.integers(len(values))]]

    x = normal(*[(2, 3, 4), (1, 4, 4, 3), (3, 1, 2, 2, 2)][seed % 3], seed=seed)
    return trace_graph(program, [Type.of(x)]), x, jax.jit(program)(x)


def few_axes():
    support = Support("a small runtime", support_at(23))
    support.limit = requires("at most 4 axes", lambda n: n.op is ops.reshape or fits(n))
    return support


def fits(node):
    return bool(node.regions) or max_rank(4).objection(node) is None


@pytest.mark.parametrize("seed", range(24))
def test_each_pass_keeps_values(seed):
    graph, x, expected = random_graph(seed)
    stages = [graph]
    for run_pass in (
        lambda g: rewrite(g, CANONICAL),
        recognise,
        tune,
        lambda g: rewrite(g, CANONICAL + layout_rules(channels_last=True)),
        lambda g: legalise(g, few_axes(), layout_rules(channels_last=False)),
    ):
        stages.append(run_pass(stages[-1]))
        verify(stages[-1])
    for results in jax.jit(lambda x: [evaluate(stage, [x]) for stage in stages])(x):
        assert_same(results, expected)


def test_equal_nodes_are_identical():
    b = Builder()
    x, y = b.input(Type((2,), F32)), b.input(Type((2,), F32))
    assert b(ops.add, x, y) is b(ops.add, y, x)
    assert b(ops.sub, x, y) is not b(ops.sub, y, x)
    assert b.constant(0.0) is not b.constant(-0.0)


def test_the_verifier_rejects_a_wrong_type_and_a_foreign_input():
    x, stranger = (Builder().input(Type((2,), F32)) for _ in range(2))
    with pytest.raises(TypeError, match="should have the type"):
        verify(Graph([x], [Node(ops.neg, (x,), {}, Type((2,), I32))]))
    with pytest.raises(TypeError, match="does not belong"):
        verify(Graph([x], [stranger]))


def test_a_lowering_that_loops_is_refused():
    support = Support("a circular runtime")
    support.lowers(ops.sin)(jnp.cos)
    support.lowers(ops.cos)(jnp.sin)
    with pytest.raises(UnsupportedOpError, match="lowering loops"):
        legalise(trace_graph(jnp.sin, [Type((2,), F32)]), support)


def test_folding_never_writes_out_a_broadcast():
    graph = trace_graph(lambda: jnp.arange(2000.0)[:, None] * jnp.arange(2000.0), [])
    constants = [x for x in rewrite(graph, CANONICAL).nodes if not x.inputs]
    assert sum(x.size for x in constants) <= 4000


def test_only_the_rows_that_a_slice_keeps_are_computed():
    weights = normal(8, 8)
    graph = trace_graph(lambda x: (x + jnp.tanh(x @ weights))[:, -1], [Type((2, 50, 8), F32)])
    tuned = tune(recognise(rewrite(graph, CANONICAL)))
    assert {x.size for x in tuned.nodes if x.inputs and not x.op.has(Trait.MOVES_DATA)} == {16}
    x = normal(2, 50, 8)
    assert_same(evaluate(tuned, [x]), evaluate(graph, [x]))


def test_free_sizes_are_solved_and_computed():
    h, w = jax.export.symbolic_shape("h, w")
    variables = sizes.bind([(2 * h + 1,), (h + 3 * w,)], lambda index, _: [9, 19][index])
    assert variables == {"h": 4, "w": 5}
    assert sizes.compute((h * h * w - 100) // 3 % 5, variables) == (80 - 100) // 3 % 5
