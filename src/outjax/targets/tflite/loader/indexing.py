"""Gathers, scatters and selections."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.loading import shapes
from outjax.loading.counts import nonzero
from outjax.loading.graphs import Rule
from outjax.loading.values import Value, known, number, numbers, to_jax
from outjax.targets.tflite.loader.table import RULES

RULES["GATHER_ND"] = Rule(shapes.gather_nd)
RULES["EMBEDDING_LOOKUP"] = Rule(lambda indices, table: shapes.take(table, indices, 0))
RULES["TOPK_V2"] = Rule(lambda x, k: lax.top_k(x, number(k)), static=(1,))
RULES["WHERE"] = Rule(nonzero, raw=(0,))


@RULES.add("GATHER", folds=True, raw=(1,), affine=True)
def _load_gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    if not batch_dims:
        return shapes.take(x, indices, axis)
    batch_axes = batch_dims % indices.ndim if batch_dims < 0 else batch_dims
    take = functools.partial(shapes.take, axis=range(x.ndim)[axis] - batch_axes)
    return shapes.over_batch(take, batch_axes)(to_jax(x), to_jax(indices))


@RULES.add("DYNAMIC_UPDATE_SLICE")
def _load_dynamic_update_slice(x: Array, update: Array, starts: Array) -> Array:
    return lax.dynamic_update_slice(x, update, list(starts), allow_negative_indices=False)


@RULES.add("SCATTER_ND", static=(2,))
def _load_scatter_nd(indices: Array, updates: Array, shape: Value) -> Array:
    at = jnp.zeros(numbers(shape), updates.dtype).at[shapes.coordinates(indices)]
    return at.max(updates) if updates.dtype == np.bool_ else at.add(updates)


@RULES.add("SPARSE_TO_DENSE", static=(1,))
def _load_sparse_to_dense(indices: Array, shape: Value, values: Array, default: Array) -> Array:
    at = shapes.coordinates(indices if indices.ndim == 2 else indices.reshape(-1, 1))
    return jnp.full(numbers(shape), default.reshape(())).at[at].set(values)


def _segments(combine: str, x: Array, ids: Array, count: Value) -> Array:
    """An empty segment holds the identity, which is finite. Negative ids are dropped."""
    limits: Any = jnp.finfo(x.dtype) if x.dtype.kind == "f" else jnp.iinfo(x.dtype)
    identity = {"add": 0, "multiply": 1, "max": limits.min, "min": limits.max}[combine]
    start = jnp.full((number(count), *x.shape[ids.ndim :]), identity, x.dtype)
    return getattr(start.at[ids], combine)(x, mode="drop", wrap_negative_indices=False)


for _kind, _combine in {"SUM": "add", "PROD": "multiply", "MAX": "max", "MIN": "min"}.items():
    RULES[f"UNSORTED_SEGMENT_{_kind}"] = Rule(functools.partial(_segments, _combine), static=(2,))


@RULES.add("SEGMENT_SUM", static=(1,))
def _load_segment_sum(x: Array, ids: Value) -> Array:
    return _segments("add", x, ids, known(ids).max(initial=-1) + 1)


@RULES.add("ONE_HOT", static=(1,))
def _load_one_hot(indices: Array, depth: Value, on: Array, off: Array, *, axis: int = 0) -> Array:
    hot = indices[..., None] == jnp.arange(number(depth))
    return jnp.where(jnp.moveaxis(hot, -1, axis), on.reshape(()), off.reshape(()))


@RULES.add("MATRIX_SET_DIAG")
def _load_matrix_set_diag(x: Array, diagonal: Array) -> Array:
    index = jnp.arange(diagonal.shape[-1])
    return x.at[..., index, index].set(diagonal)


@RULES.add("UNIQUE", static=(0,))
def _load_unique(x: Value) -> list[Value]:
    values, _, inverse, _ = shapes.unique(known(x), None, in_order=False)
    return [values, inverse]
