"""Operations that make, measure, rearrange and index tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal, UsageError
from outjax.ir.sizes import Dim
from outjax.loading import shapes
from outjax.loading.graphs import ALL_OPERANDS, Closure, Context, Rule
from outjax.loading.stablehlo.regions import combiner
from outjax.loading.stablehlo.table import RULES
from outjax.loading.values import (
    NeedsValue,
    Value,
    from_sizes,
    is_known,
    is_small,
    namespace,
    number,
    numbers,
    to_jax,
)

Ints: TypeAlias = Sequence[int]

RULES["get_dimension_size"] = Rule(
    lambda x, *, dimension: from_sizes([x.shape[dimension]], np.int32).reshape(()),
    raw=(0,),
    measures=True,
)
RULES["transpose"] = Rule(lambda x, *, permutation: x.transpose(permutation), folds=True)
RULES["reverse"] = Rule(lambda x, *, dimensions: lax.rev(x, dimensions))
RULES["concatenate"] = Rule(
    lambda *xs, dimension: namespace(*xs).concatenate(xs, dimension), folds=True, affine=True
)


def _shape(stated: Value, context: Context) -> Sequence[Dim]:
    return context.step.details[0].shape if stated is None else numbers(stated)


@RULES.add("reshape", "dynamic_reshape", folds=True, static=(1,), affine=True)
def _load_reshape(x: Value, shape: Value = None, *, context: Context) -> Value:
    return shapes.reshape(x, _shape(shape, context))


@RULES.add("broadcast_in_dim", "dynamic_broadcast_in_dim", folds=True, static=(1,), affine=True)
def _load_broadcast_in_dim(
    x: Value, stated: Value = None, *, broadcast_dimensions: Ints, context: Context
) -> Value:
    shape, axes = _shape(stated, context), sorted(broadcast_dimensions)
    if list(broadcast_dimensions) != axes:
        x = x.transpose(np.argsort(broadcast_dimensions))
    if is_known(x) and is_small(shape):
        return np.broadcast_to(np.expand_dims(x, [*set(range(len(shape))) - {*axes}]), shape)
    return lax.broadcast_in_dim(to_jax(x), shape, axes)


@RULES.add("iota", "dynamic_iota", static=(0,))
def _load_iota(shape: Value = None, *, iota_dimension: int, context: Context) -> Array:
    dtype = context.step.details[0].dtype
    return lax.broadcasted_iota(dtype, _shape(shape, context), iota_dimension)


@RULES.add("AllocateBuffer")
def _load_empty(*, context: Context) -> Array:
    return jnp.zeros(_shape(None, context), context.step.details[0].dtype)


@RULES.add("slice", folds=True, affine=True)
def _load_slice(x: Value, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Value:
    if is_known(x):
        return x[tuple(map(slice, start_indices, limit_indices, strides))]
    return lax.slice(x, start_indices, limit_indices, strides)


@RULES.add("dynamic_slice")
def _load_dynamic_slice(x: Array, *starts: Array, slice_sizes: Ints) -> Array:
    return lax.dynamic_slice(x, starts, slice_sizes, allow_negative_indices=False)


@RULES.add("real_dynamic_slice", static=(1, 2, 3))
def _load_real_dynamic_slice(
    x: Array, starts: Value, limits: Value, steps: Value, *, context: Context
) -> Array:
    if is_known(starts) and is_known(limits):
        return lax.slice(x, numbers(starts), numbers(limits), numbers(steps))
    start, limit = context.step.inputs[1:3]
    total = context.closure.graph.producers.get(limit)
    if not total or total.label != "add" or total.inputs[0] != start or {*numbers(steps)} != {1}:
        raise NeedsValue
    sizes = numbers(context.scope[total.inputs[1]])
    return lax.dynamic_slice(x, list(to_jax(starts)), sizes, allow_negative_indices=False)


@RULES.add("dynamic_update_slice")
def _load_dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


@RULES.add("pad", "dynamic_pad", static=(2, 3, 4))
def _load_pad(
    x: Array,
    fill: Array,
    edge_padding_low: Value,
    edge_padding_high: Value,
    interior_padding: Value,
) -> Array:
    widths = map(numbers, (edge_padding_low, edge_padding_high, interior_padding))
    return lax.pad(x, fill, list(zip(*widths)))


def _vectors_last(indices: Array, numbering: Mapping[str, Any], batches: str) -> tuple[Array, Ints]:
    """With the batch axes of the indices, once their vectors lie along the last axis."""
    axis = numbering["index_vector_dim"]
    moved = indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
    return moved, tuple(n - (n > axis) for n in numbering[batches])


@RULES.add("gather", "dynamic_gather", static=(2,))
def _load_gather(
    x: Array, indices: Array, slice_sizes: Value, *, dimension_numbers: Mapping[str, Any]
) -> Array:
    indices, batches = _vectors_last(indices, dimension_numbers, "start_indices_batching_dims")
    fields = ("offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims")
    axes: Any = (*(tuple(dimension_numbers[name]) for name in fields), batches)
    return lax.gather(
        x, indices, lax.GatherDimensionNumbers(*axes), numbers(slice_sizes), mode="clip"
    )


@RULES.add("scatter")
def _load_scatter(
    *operands: Array,
    region0: Closure,
    scatter_dimension_numbers: Mapping[str, Any],
    unique_indices: bool = False,
) -> Array:
    name = combiner(region0) if len(operands) == 3 else None
    kinds = {"second": "", "add": "_add", "subtract": "_sub", "multiply": "_mul", "or": "_max"}
    kinds |= {"maximum": "_max", "minimum": "_min", "and": "_min"}
    if name not in kinds or (name in ("and", "or") and operands[0].dtype != bool):
        raise Refusal(
            "combines elements by something other than a sum, product, maximum or minimum"
        )
    (x, indices, updates), numbering = operands, scatter_dimension_numbers
    indices, batches = _vectors_last(indices, numbering, "scatter_indices_batching_dims")
    fields = ("update_window_dims", "inserted_window_dims", "scattered_dims_to_operand_dims")
    axes: Any = (*(tuple(numbering[name]) for name in (*fields, "input_batching_dims")), batches)
    return getattr(lax, f"scatter{kinds[name]}")(
        x,
        indices,
        updates,
        lax.ScatterDimensionNumbers(*axes),
        unique_indices=unique_indices,
        mode="drop",
    )


@RULES.add("shape_assertion", raw=ALL_OPERANDS)
def _load_shape_assertion(holds: Value, *values: Value, error_message: str = "") -> list[Array]:
    if is_known(holds) and number(holds):
        return []
    message = error_message.partition(" Using the following")[0].partition(" Please see")[0]
    message = message.removeprefix(
        "Input shapes do not match the polymorphic shapes specification."
    )
    for n, value in enumerate(values):
        message = message.replace(f"{{{n}}}", str(number(value) if is_known(value) else "?"))
    if is_known(holds):
        raise UsageError(
            f"The inputs' shapes are not among those that it was exported for.{message[:300]}"
        )
    raise jax.errors.InconclusiveDimensionOperation(
        f"it cannot be shown that this holds.{message[:300]}"
    )
