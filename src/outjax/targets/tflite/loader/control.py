"""Builtins that hold subgraphs."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from outjax.errors import Refusal
from outjax.loading import loops
from outjax.loading.graphs import ALL_OPERANDS, Closure
from outjax.loading.randomness import KEY
from outjax.loading.values import Value
from outjax.targets.tflite.loader.table import RULES

Ints = Sequence[int]


@RULES.add("IF", raw=ALL_OPERANDS)
def _load_if(condition: Value, *operands: Value, **branches: Closure) -> loops.State:
    bound = [functools.partial(branches[name], *operands) for name in ("else", "then")]
    return loops.branch(condition, bound)


@RULES.add("WHILE", "STABLEHLO_WHILE", raw=ALL_OPERANDS)
def _load_while(*state: Value, cond: Closure, body: Closure) -> list[Value]:
    if KEY in cond.graph.free | body.graph.free:
        raise Refusal("draws random numbers at each step, which outjax does not read")
    loop = loops.Loop(body, state, loops.unchanged(body.graph))
    trips = loops.count_trips(lambda state: cond.foresee(*state)[0], body, state)
    if trips is None:
        return loop.repeat_while(lambda state: cond(*state)[0])
    return loop.repeat(trips)


@RULES.add("STABLEHLO_COMPOSITE", raw=ALL_OPERANDS)
def _load_stablehlo_composite(*operands: Value, decomposition: Closure) -> list[Value]:
    return decomposition(*operands)


_COMBINERS = {
    "ADD": "add",
    "MUL": "mul",
    "MULTIPLY": "mul",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "LOGICAL_OR": "max",
    "LOGICAL_AND": "min",
}


def _combiner(body: Closure) -> str:
    """The name in `lax` of what a subgraph does with its two inputs, or "set"."""
    graph = body.graph
    if not graph.steps and graph.outputs == graph.inputs[1:]:
        return "set"
    if len(graph.steps) == 1 and set(graph.steps[0].inputs) == set(graph.inputs):
        name = graph.steps[0].label.removeprefix("STABLEHLO_")
        if name in _COMBINERS:
            return _COMBINERS[name]
    raise Refusal("combines elements by something other than a sum, product, maximum or minimum")


def _vectors_last(indices: Array, axis: int) -> Array:
    return indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)


@RULES.add("STABLEHLO_SCATTER")
def _load_stablehlo_scatter(
    x: Array,
    indices: Array,
    updates: Array,
    *,
    update_computation: Closure,
    update_window_dims: Ints = (),
    inserted_window_dims: Ints = (),
    scatter_dims_to_operand_dims: Ints = (),
    index_vector_dim: int = 0,
) -> Array:
    name = _combiner(update_computation)
    scatter = lax.scatter if name == "set" else getattr(lax, f"scatter_{name}")
    axes = (update_window_dims, inserted_window_dims, scatter_dims_to_operand_dims)
    numbering = lax.ScatterDimensionNumbers(*map(tuple, axes))
    return scatter(x, _vectors_last(indices, index_vector_dim), updates, numbering, mode="drop")


@RULES.add("STABLEHLO_GATHER")
def _load_stablehlo_gather(
    x: Array,
    indices: Array,
    *,
    offset_dims: Ints = (),
    collapsed_slice_dims: Ints = (),
    start_index_map: Ints = (),
    index_vector_dim: int = 0,
    slice_sizes: Ints = (),
) -> Array:
    axes = (offset_dims, collapsed_slice_dims, start_index_map)
    numbering = lax.GatherDimensionNumbers(*map(tuple, axes))
    return lax.gather(
        x, _vectors_last(indices, index_vector_dim), numbering, slice_sizes, mode="clip"
    )


@RULES.add("STABLEHLO_REDUCE_WINDOW", raw=(1,))
def _load_stablehlo_reduce_window(
    x: Array,
    initial: Value,
    *,
    body: Closure,
    window_dimensions: Ints,
    window_strides: Ints = (),
    base_dilations: Ints = (),
    window_dilations: Ints = (),
    padding: Ints = (),
) -> Array:
    pairs = list(zip(padding[::2], padding[1::2])) or [(0, 0)] * x.ndim
    optional = (base_dilations or None, window_dilations or None)
    combine = getattr(lax, _combiner(body))
    return lax.reduce_window(
        x, initial.reshape(()), combine, window_dimensions, window_strides or None, pairs, *optional
    )
