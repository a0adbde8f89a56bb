"""Random operators. They draw from a key that follows the file's own inputs."""

from dataclasses import replace

import jax
from jax import Array

from outjax.loading.graphs import Graph, Key, Rule, Step
from outjax.loading.values import Value

KEY: Key = ("key",)  # holds the key's words, as its port does
_UNUSED: Key = ("unused key",)


def as_key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _fold_in(words: Array, salt: Value) -> Array:
    return jax.random.key_data(jax.random.fold_in(as_key(words), salt.reshape(()).astype("uint32")))


def salted(graph: Graph, salt: Key) -> Graph:
    """The graph, drawing other numbers for each value of its tensor `salt`."""
    step = Step("a key", Rule(_fold_in), (KEY, salt), (KEY,), {})
    return replace(graph, steps=(step, *graph.steps))


def _split(words: Array) -> list[Array]:
    return list(jax.random.key_data(jax.random.split(as_key(words))))


def with_own_draws(graph: Graph) -> Graph:
    """Give each step that draws, or that calls a graph that does, a key of its own."""
    steps, source = [], KEY
    for step in graph.steps:
        if KEY in step.reads:
            steps.append(Step("a key", Rule(_split), (source,), (KEY, _UNUSED), {}))
            source = _UNUSED
        steps.append(step)
    return replace(graph, steps=tuple(steps))


def taking_key(graph: Graph) -> Graph:
    return replace(graph, inputs=(*graph.inputs, KEY))


def categorical(words: Array, logits: Array, count: int) -> Array:
    """`count` classes for each row of logits."""
    return jax.random.categorical(as_key(words), logits[:, None], shape=(logits.shape[0], count))
