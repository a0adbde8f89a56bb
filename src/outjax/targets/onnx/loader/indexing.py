"""Gathers, scatters, and selections whose size depends on the data."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from outjax.ir.sizes import Dim
from outjax.loading import shapes
from outjax.loading.counts import nonzero
from outjax.loading.graphs import Context, Key, Rule
from outjax.loading.obstacles import expect
from outjax.loading.values import Value, is_float, is_known, known, number, to_jax
from outjax.targets.onnx.loader.table import RULES

RULES["GatherND"] = Rule(lambda x, at, *, batch_dims=0: shapes.gather_nd(x, at, batch_dims))
RULES["NonZero"] = Rule(lambda x: nonzero(x).T, raw=(0,), untrained=(0,))

_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def _count_limit(context: Context, key: Key) -> Dim | None:
    """What traced indices stay below, if they count positions up to a free size."""
    step = context.closure.graph.producers.get(key)
    if step is None:
        return None
    operands: list[Value] = [context.scope.get(name) for name in step.inputs]
    if step.rule is shapes.RANGE and all(map(is_known, operands)):
        return number(operands[1]) if number(operands[2]) == 1 else None
    if any(step.rule is RULES[name] for name in ("Cast", "Expand", "Reshape", "Unsqueeze")):
        return _count_limit(context, step.inputs[0])
    if step.rule is RULES["Add"] and is_known(operands[1]) and operands[1].size == 1:
        limit = _count_limit(context, step.inputs[0])
        return None if limit is None else limit + number(operands[1])
    return None


@RULES.add("Gather", folds=True, raw=(1,), affine=True)
def _load_gather(x: Value, indices: Value, *, axis: int = 0, context: Context) -> Value:
    if (limit := _count_limit(context, context.step.inputs[1])) is not None:
        expect(x.shape[axis], limit)
    return shapes.take(x, indices, axis)


def _scatter(x: Array, at: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction != "mean":
        return getattr(x.at[at], _UPDATES[reduction])(updates, mode="drop")
    total, count = x.at[at].add(updates), jnp.ones_like(x).at[at].add(1)
    return total / count if is_float(x.dtype) else total // count


@RULES.add("ScatterND")
def _load_scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter(x, shapes.coordinates(indices), updates, reduction)


@RULES.add("ScatterElements", "Scatter")
def _load_scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    at = shapes.grid(indices.shape)
    at[axis] = indices
    return _scatter(x, tuple(at), updates, reduction)


@RULES.add("GatherElements")
def _load_gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    limits = list(indices.shape)
    limits[axis] = x.shape[axis]
    return jnp.take_along_axis(lax.slice(x, [0] * x.ndim, limits), indices, axis, mode="clip")


@RULES.add("TensorScatter")
def _load_tensor_scatter(
    cache: Array, update: Array, starts: Value = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    cache, update = jnp.moveaxis(cache, axis, 1), jnp.moveaxis(update, axis, 1)
    positions = jnp.arange(update.shape[1]) + (0 if starts is None else starts[:, None])
    if mode == "circular":
        positions %= cache.shape[1]
    return jnp.moveaxis(
        cache.at[jnp.arange(cache.shape[0])[:, None], positions].set(update), 1, axis
    )


@RULES.add("OneHot", static=(1,), untrained=(2,))
def _load_one_hot(indices: Array, depth: Value, values: Array, *, axis: int = -1) -> Array:
    count = number(depth)
    count = int(count) if isinstance(count, float) else count
    indices = indices.astype(jnp.int32)
    hot = jnp.where(indices < 0, indices + count, indices)[..., None] == jnp.arange(count)
    return jnp.where(jnp.moveaxis(hot, -1, axis), values[1], values[0])


@RULES.add("TopK", static=(1,))
def _load_top_k(
    x: Array, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Array]:
    def ordered(values: Array) -> Array:
        return values if largest else -values if is_float(x.dtype) else ~values

    values, indices = lax.top_k(ordered(jnp.moveaxis(x, axis, -1)), number(k))
    return [jnp.moveaxis(ordered(values), -1, axis), jnp.moveaxis(indices, -1, axis)]


@RULES.add("Compress")
def _load_compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return jnp.take(x, to_jax(nonzero(condition)[:, 0]), axis)


@RULES.add("Unique", static=(0,))
def _load_unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Any]:
    return shapes.unique(known(x), axis, bool(sorted))
