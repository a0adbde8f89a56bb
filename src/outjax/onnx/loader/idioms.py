"""Runs of operators whose inner shapes depend on the data, although their result's does not."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from outjax.interpreting.graphs import Graph, Key, Rule, Step
from outjax.onnx.loader.table import rules


def _masked_scatter(
    x: Array, indices: Array, updates: Array, mask: Array, **reduction: str
) -> Array:
    kept = mask.astype(bool).reshape(indices.shape[0], *[1] * (indices.ndim - 1))
    beyond = jnp.where(kept, indices, jnp.asarray(x.shape[0], indices.dtype))
    return rules["ScatterND"].function(x, beyond, updates, **reduction)


def _source(graph: Graph, key: Key, *operators: str) -> Step | None:
    """The first of a run of operators that ends in `key`. They are given last first."""
    step = None
    for operator in operators:
        step = graph.producers.get(key)
        if step is None or step.rule is not rules[operator] or not step.inputs:
            return None
        key = step.inputs[0]
    return step


def _with_mask(graph: Graph, step: Step) -> Step:
    """ONNX has no scatter that drops rows, so exporters gather the others through NonZero."""
    if step.rule is not rules["ScatterND"] or len(step.inputs) != 3:
        return step
    indices, updates = (_source(graph, key, "Gather") for key in step.inputs[1:])
    if not indices or not updates or indices.inputs[1:] != updates.inputs[1:]:
        return step
    nonzero = _source(graph, indices.inputs[-1], "Squeeze", "Transpose", "NonZero")
    if not nonzero or indices.attributes.get("axis") or updates.attributes.get("axis"):
        return step
    inputs = (step.inputs[0], indices.inputs[0], updates.inputs[0], nonzero.inputs[0])
    return replace(step, rule=Rule(_masked_scatter), inputs=inputs)


def with_fixed_shapes(graph: Graph) -> Graph:
    return replace(graph, steps=tuple(_with_mask(graph, step) for step in graph.steps))
