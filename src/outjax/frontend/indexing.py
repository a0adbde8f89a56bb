"""Rules for gathers, scatters and dynamic slices, with JAX's rules for indices out of range."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.frontend.importer import Importer, expand, jax_rule, rule
from outjax.ir import Graph, Node, Shape, evaluate
from outjax.ir.types import BOOL, I32
from outjax.ops.indexing import clamp_index

Mode = lax.GatherScatterMode
_PAIRWISE = {"add": jnp.add, "multiply": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum}


def _clamped(starts: Sequence[Array], shape: Shape, sizes: Shape) -> list[Array]:
    return [clamp_index(start, n - size) for start, n, size in zip(starts, shape, sizes)]


@jax_rule("dynamic_slice")
def _import_dynamic_slice(x: Array, *starts: Array, slice_sizes: Shape) -> Array:
    return ops.dynamic_slice(x, *_clamped(starts, x.shape, slice_sizes), sizes=slice_sizes)


@jax_rule("dynamic_update_slice")
def _import_dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    return ops.dynamic_update_slice(x, update, *_clamped(starts, x.shape, update.shape))


def _as_int32(index: Array) -> Array:
    """What is out of range stays out of range."""
    if np.can_cast(index.dtype, I32):
        return index.astype(I32)
    return jnp.clip(index, 0 if index.dtype.kind == "u" else -1, np.iinfo(I32).max).astype(I32)


def _window_starts(
    indices: Array, addressed: Sequence[int], batched: Mapping[int, int], shape: Shape, sizes: Shape
) -> tuple[dict[int, Array], Array]:
    """Each window's clamped start on the operand's indexed axes, and whether none was clamped."""
    batch = indices.shape[:-1]
    starts = {axis: lax.broadcasted_iota(I32, batch, along) for axis, along in batched.items()}
    inside = jnp.ones(batch, bool)
    for column, axis in enumerate(addressed):
        index = _as_int32(indices[..., column])
        starts[axis] = clamp_index(index, shape[axis] - sizes[axis])
        inside &= starts[axis] == index
    return starts, inside


def _positions(starts: Mapping[int, Array], axes: list[int], batch: Shape, sizes: Shape) -> list:
    """For each of `axes`, the index of every element, as `[*batch, *window on those axes]`."""
    shape = (*batch, *(sizes[axis] for axis in axes))
    zero = jnp.zeros(batch, I32)
    return [
        starts.get(axis, zero).reshape(batch + (1,) * len(axes))
        + lax.broadcasted_iota(I32, shape, len(batch) + n)
        for n, axis in enumerate(axes)
    ]


def _gather(
    x: Array, indices: Array, fill: Array, *, numbers: Any, sizes: Shape, clip: bool
) -> Array:
    batch, addressed = indices.shape[:-1], numbers.start_index_map
    batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    starts, inside = _window_starts(indices, addressed, batched, x.shape, sizes)
    x = lax.slice(
        x, (0,) * x.ndim, [x.shape[n] if n in starts else sizes[n] for n in range(x.ndim)]
    )
    moving = [axis for axis in sorted(starts) if sizes[axis] != x.shape[axis]]
    whole = [axis for axis in range(x.ndim) if axis not in moving]
    batch_axes = [-1 - n for n in range(len(batch))]
    # `order` names the axes of `found`: the operand's by their number, the batch's by negatives.
    order = [*batch_axes, *range(x.ndim)]
    if len(starts) == len(addressed) == 1 and sizes[addressed[0]] == 1:
        [axis] = addressed
        found = ops.take(x, _as_int32(indices[..., 0]), fill, axis=axis, wrap=False, clip=clip)
        found = lax.expand_dims(found, [axis + len(batch)])
        order, clip = [*range(axis), *batch_axes, *range(axis, x.ndim)], True
    elif math.prod(batch) == 1 or not moving:
        corner = [starts[n].reshape(()) if n in moving else jnp.int32(0) for n in range(x.ndim)]
        found = jnp.broadcast_to(ops.dynamic_slice(x, *corner, sizes=sizes), batch + sizes)
    else:
        positions = _positions(starts, moving, batch, sizes)
        if len(moving) == 1:
            [axis] = moving
            found = ops.lookup(x, positions[0], axis=axis)
            order = [*range(axis), *batch_axes, *range(axis, x.ndim)]
        else:
            found = ops.gather_nd(x.transpose(moving + whole), jnp.stack(positions, -1))
            order = [*batch_axes, *moving, *whole]
    dropped = (*numbers.collapsed_slice_dims, *batched)
    windows, batches = (n for n in range(x.ndim) if n not in dropped), iter(batch_axes)
    rank = len(batch) + len(numbers.offset_dims)
    wanted = [next(windows if n in numbers.offset_dims else batches) for n in range(rank)]
    found = lax.squeeze(found, [n for n, axis in enumerate(order) if axis in dropped])
    order = [axis for axis in order if axis not in dropped]
    found = found.transpose([order.index(axis) for axis in wanted])
    return found if clip else jnp.where(lax.expand_dims(inside, numbers.offset_dims), found, fill)


@rule("gather")
def _import_gather(
    b: Importer, x: Node, indices: Node, *, mode: Any, fill_value: Any, **params: Any
) -> Any:
    clip = mode != Mode.FILL_OR_DROP
    fill = b.constant(0 if clip or fill_value is None else fill_value, x.dtype)
    if 0 in (x.size, b.results[0].size):
        return b(ops.broadcast, fill, shape=b.results[0].shape)
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    numbers = type(numbers)(*(tuple(map(int, axes)) for axes in numbers))
    return expand(b, _gather, x, indices, fill, numbers=numbers, sizes=sizes, clip=clip)


def _pairwise(combine: str | Graph) -> Callable[[Array, Array], Array]:
    if isinstance(combine, Graph):
        return jnp.vectorize(lambda old, new: evaluate(combine, [old, new])[0])
    return _PAIRWISE.get(combine, lambda _, new: new)


def _scatter_one_by_one(x: Array, rows: Array, updates: Array, combine: Graph) -> Array:
    def step(x: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        row, update = item
        old = x[jnp.maximum(row, 0)]
        new = jnp.where(row >= 0, _pairwise(combine)(old, update), old)
        return lax.dynamic_update_index_in_dim(x, new, jnp.maximum(row, 0), 0), None

    return lax.scan(step, x, (rows, updates))[0]


def _scatter(
    x: Array, indices: Array, updates: Array, *, numbers: Any, combine: str | Graph, clip: bool
) -> Array:
    batch, addressed = indices.shape[:-1], numbers.scatter_dims_to_operand_dims
    batched = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    lengths = (updates.shape[n] for n in numbers.update_window_dims)
    unit = (*numbers.inserted_window_dims, *batched)
    sizes = tuple(1 if axis in unit else next(lengths) for axis in range(x.ndim))
    batch_axes = [n for n in range(updates.ndim) if n not in numbers.update_window_dims]
    updates = updates.transpose([*batch_axes, *numbers.update_window_dims]).reshape(batch + sizes)
    starts, inside = _window_starts(indices, addressed, batched, x.shape, sizes)
    inside |= clip
    moving = [n for n in range(x.ndim) if sizes[n] != x.shape[n] or (n in starts and n in unit)]
    if math.prod(batch) == 1:
        corner = [starts[n].reshape(()) if n in starts else jnp.int32(0) for n in range(x.ndim)]
        old = ops.dynamic_slice(x, *corner, sizes=sizes)
        new = _pairwise(combine)(old, updates.reshape(sizes))
        return ops.dynamic_update_slice(x, jnp.where(inside.reshape(()), new, old), *corner)

    # Everything else is a scatter of whole rows into the operand with its moving axes merged.
    moving.sort(key=lambda axis: axis not in batched)
    order = [*moving, *(axis for axis in range(x.ndim) if axis not in moving)]
    x = x.transpose(order)
    updates = updates.transpose([*range(len(batch)), *(len(batch) + axis for axis in order)])
    direct = len(addressed) == 1 and sizes[addressed[0]] == 1 and isinstance(combine, str)
    if (
        direct
        and not clip
        and list(batched.values()) in ([], [0])
        and moving == [*batched, *addressed]
    ):
        outer, table = batch[: len(batched)], x
        rows = _as_int32(indices[..., 0])
    else:
        outer, table = (), x.reshape(math.prod(x.shape[: len(moving)]), *x.shape[len(moving) :])
        rows = jnp.zeros((*batch, *(sizes[axis] for axis in moving)), I32)
        for position, length in zip(_positions(starts, moving, batch, sizes), x.shape):
            rows = rows * jnp.asarray(length, I32) + position
        rows = jnp.where(inside.reshape(batch + (1,) * len(moving)), rows, -1)
    rows = rows.reshape(*outer, math.prod(rows.shape[len(outer) :]))
    updates = updates.reshape(*rows.shape, *x.shape[len(moving) :])
    if isinstance(combine, Graph):
        table = _scatter_one_by_one(table, rows, updates, combine)
    else:
        table = ops.scatter(table, rows, updates, combine=combine)
    return table.reshape(x.shape).transpose(np.argsort(order))


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _import_scatter(
    b: Importer, x: Node, indices: Node, updates: Node, **params: Any
) -> Node | list[Node]:
    if 0 in (x.size, updates.size):
        return x
    combine: Any = b.eqn.primitive.name.partition("-")[2] or "set"
    if combine == "sub":
        combine, updates = "add", b(ops.neg, updates)
    elif combine == "mul":
        combine = "multiply"
    elif combine == "set" and params["update_jaxpr"] is not None:
        function = functools.partial(
            jax.core.eval_jaxpr, params["update_jaxpr"], params["update_consts"]
        )
        scalar = jax.ShapeDtypeStruct((), x.dtype)
        region = b.region_of(jax.make_jaxpr(function)(scalar, scalar))
        combine = "set" if region.outputs == region.inputs[1:] else region
    if x.dtype == BOOL:
        combine = {"add": "max", "multiply": "min"}.get(combine, combine)
    numbers = params["dimension_numbers"]
    numbers = type(numbers)(*(tuple(map(int, axes)) for axes in numbers))
    clip = params["mode"] == Mode.CLIP
    return expand(b, _scatter, x, indices, updates, numbers=numbers, combine=combine, clip=clip)
