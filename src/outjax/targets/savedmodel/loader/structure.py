"""Ops that make, move and index elements.

An index out of range is clamped by a gather and dropped by a scatter, as under XLA.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.loading import shapes
from outjax.loading.shapes import pad_with_own
from outjax.loading.values import (
    NeedsValue,
    Undecided,
    Value,
    canonical,
    from_sizes,
    has_symbols,
    is_known,
    namespace,
    number,
    numbers,
    to_jax,
)
from outjax.targets.savedmodel.compat import Operation, tf
from outjax.targets.savedmodel.loader.interpreter import Frame, interprets, translates


@interprets("Const")
def _load_const(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    return [np.asarray(tf.make_ndarray(op.get_attr("value")))]


@interprets(
    *("Identity", "IdentityN", "Snapshot", "PlaceholderWithDefault", "ReadVariableOp"),
    *("PreventGradient", "EnsureShape"),
)
def _load_identity(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    if op.type == "EnsureShape":
        shape = [size if isinstance(size, int) else None for size in inputs[0].shape]
        tf.TensorShape(op.get_attr("shape")).assert_is_compatible_with(shape)
    return inputs


@interprets("Shape", "ShapeN", "VariableShape", "Size", "Rank")
def _load_shape(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    dtype = op.outputs[0].dtype.as_numpy_dtype
    if op.type in ("Size", "Rank"):
        count = inputs[0].size if op.type == "Size" else inputs[0].ndim
        return [from_sizes([count], dtype).reshape(())]
    return [from_sizes(x.shape, dtype) for x in inputs]


translates("StopGradient")(lambda x: lax.stop_gradient(x))
translates("ZerosLike")(lambda x: jnp.zeros_like(x))
translates("OnesLike")(lambda x: jnp.ones_like(x))
translates("SelectV2")(lambda condition, x, y: jnp.where(condition, x, y))
translates("Fill", raw=[0])(lambda shape, value: jnp.broadcast_to(value, numbers(shape)))
translates("BroadcastTo", raw=[1])(lambda x, shape: jnp.broadcast_to(x, numbers(shape)))
translates("Reshape", folds=True, raw=[1])(lambda x, shape: shapes.reshape(x, numbers(shape)))
translates("Transpose", raw=[1])(lambda x, order: x.transpose(numbers(order)))
translates("ConjugateTranspose", raw=[1])(lambda x, order: x.transpose(numbers(order)).conj())
translates("ReverseV2", raw=[1])(lambda x, axes: jnp.flip(x, numbers(axes)))
translates("Tile", raw=[1])(lambda x, repeats: jnp.tile(x, numbers(repeats)))


@translates("Select")
def _load_select(condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


@translates("Range", raw=[0, 1, 2])
def _load_range(start: Value, limit: Value, step: Value, *, Tidx: np.dtype) -> Array:
    return jnp.arange(number(start), number(limit), number(step), canonical(Tidx))


@translates("ExpandDims", folds=True, raw=[1])
def _load_expand_dims(x: Value, axis: Value) -> Value:
    return namespace(x).expand_dims(x, number(axis))


@translates("Squeeze", folds=True)
def _load_squeeze(x: Value, *, squeeze_dims: list[int]) -> Value:
    return x.squeeze(tuple(squeeze_dims) or None)


@translates("Pack", folds=True)
def _load_pack(*xs: Value, axis: int) -> Value:
    return namespace(*xs).stack(xs, axis)


@translates("Unpack", folds=True)
def _load_unpack(x: Value, *, axis: int, num: int) -> list[Value]:
    return [x[(slice(None),) * (axis % x.ndim) + (index, ...)] for index in range(num)]


@translates("ConcatV2", folds=True, raw=[-1])
def _load_concat_v2(*operands: Value) -> Value:
    return namespace(*operands[:-1]).concatenate(operands[:-1], number(operands[-1]))


@translates("Split", raw=[0])
def _load_split(axis: Value, x: Array, *, num_split: int) -> list[Array]:
    return jnp.split(x, num_split, number(axis))


@translates("SplitV", folds=True, raw=[1, 2])
def _load_split_v(x: Value, lengths: Value, axis: Value) -> list[Value]:
    sizes = numbers(lengths)
    rest = x.shape[number(axis)] - sum(size for size in sizes if size != -1)
    return shapes.split(x, [rest if size == -1 else size for size in sizes], number(axis))


@translates("Pad", "PadV2", raw=[1])
def _load_pad(x: Array, amounts: Value, value: Value = None) -> Array:
    return shapes.pad(x, [(low, high) for low, high in map(numbers, amounts)], value)


@translates("MirrorPad", raw=[1])
def _load_mirror_pad(x: Array, amounts: Value, *, mode: str) -> Array:
    return pad_with_own(x, list(zip(numbers(amounts)[::2], numbers(amounts)[1::2])), mode.lower())


@translates("Slice", folds=True, raw=[1, 2])
def _load_slice(x: Value, begin: Value, size: Value) -> Value:
    if not is_known(begin):
        if any(length == -1 for length in numbers(size)):
            raise NeedsValue
        return lax.dynamic_slice(
            to_jax(x), list(begin), numbers(size), allow_negative_indices=False
        )
    starts = numbers(begin)
    limits = [n if k == -1 else start + k for start, k, n in zip(starts, numbers(size), x.shape)]
    return x[tuple(map(slice, starts, limits))] if is_known(x) else lax.slice(x, starts, limits)


def _subscript(op: Operation, begin: Value, end: Value, strides: Value) -> tuple[Any, ...]:
    """The Python subscript that a strided slice was made from."""

    def entry(vector: Value, operand: int, index: int) -> Any:
        if is_known(vector):
            return numbers(vector)[index]
        # One traced index makes the whole vector traced, though the graph knows the others.
        partial = tf.get_static_value(op.inputs[operand], partial=True)
        return vector[index] if partial is None or partial[index] is None else int(partial[index])

    subscript: list[Any] = []
    for index in range(begin.shape[0]):
        marked = {
            name: op.get_attr(f"{name}_mask") >> index & 1
            for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        }
        if marked["ellipsis"] or marked["new_axis"]:
            subscript.append(... if marked["ellipsis"] else None)
        elif marked["shrink_axis"]:
            subscript.append(entry(begin, 1, index))
        else:
            start = None if marked["begin"] else entry(begin, 1, index)
            stop = None if marked["end"] else entry(end, 2, index)
            bounds = (start, stop, entry(strides, 3, index))
            if any(isinstance(bound, Array) for bound in bounds):
                raise NeedsValue
            subscript.append(slice(*bounds))
    return tuple(subscript)


@translates("StridedSlice", folds=True, raw=[1, 2, 3])
def _load_strided_slice(
    x: Value, begin: Value, end: Value, strides: Value, *, op: Operation
) -> Value:
    if is_known(x) and (has_symbols(begin, end) or not all(map(is_known, (begin, end, strides)))):
        raise Undecided
    return x[_subscript(op, begin, end, strides)]


@translates("StridedSliceGrad", raw=[0, 1, 2, 3])
def _load_strided_slice_grad(
    shape: Value, begin: Value, end: Value, strides: Value, dy: Array, *, op: Operation
) -> Array:
    return jnp.zeros(numbers(shape), dy.dtype).at[_subscript(op, begin, end, strides)].set(dy)


@translates("TensorStridedSliceUpdate", raw=[1, 2, 3])
def _load_tensor_strided_slice_update(
    x: Array, begin: Value, end: Value, strides: Value, value: Array, *, op: Operation
) -> Array:
    return x.at[_subscript(op, begin, end, strides)].set(value)


def _gather(x: Array, indices: Array, axis: int, batch_dims: int) -> Array:
    take = shapes.over_batch(
        lambda x, i: jnp.take(x, i, axis - batch_dims, mode="clip"), batch_dims
    )
    return take(x, indices)


@translates("GatherV2", folds=True, raw=[2])
def _load_gather_v2(x: Value, indices: Value, axis: Value, *, batch_dims: int) -> Value:
    if is_known(x):
        if batch_dims or has_symbols(indices):
            raise Undecided
        return np.take(x, indices, number(axis), mode="clip")
    return _gather(x, indices, number(axis) % x.ndim, batch_dims + indices.ndim * (batch_dims < 0))


@translates("ResourceGather")
def _load_resource_gather(x: Array, indices: Array, *, batch_dims: int) -> Array:
    return _gather(x, indices, batch_dims, batch_dims)


def _addressed(x: Array, indices: Array) -> Any:
    if indices.shape[-1] == 0:
        raise Refusal("with empty indices")
    return x.at[shapes.coordinates(indices)]


@translates("GatherNd", "ResourceGatherNd")
def _load_gather_nd(x: Array, indices: Array) -> Array:
    return _addressed(x, indices).get(mode="clip", wrap_negative_indices=False)


def _scatter(x: Array, indices: Array, updates: Array, combine: str) -> Array:
    return getattr(_addressed(x, indices), combine)(
        updates, mode="drop", wrap_negative_indices=False
    )


@translates(*(f"TensorScatter{name}" for name in ("Update", "Add", "Sub", "Min", "Max")))
def _load_tensor_scatter(x: Array, indices: Array, updates: Array, *, op: Operation) -> Array:
    name = op.type.removeprefix("TensorScatter").lower()
    return _scatter(x, indices, updates, {"update": "set", "sub": "subtract"}.get(name, name))


@translates("ScatterNd", raw=[2])
def _load_scatter_nd(indices: Array, updates: Array, shape: Value) -> Array:
    zeros = jnp.zeros(numbers(shape), updates.dtype)
    return _scatter(zeros, indices, updates, "max" if updates.dtype == bool else "add")


@translates(*(f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Min", "Max")), raw=[2])
def _load_unsorted_segment(data: Array, ids: Array, count: Value, *, op: Operation) -> Array:
    name = op.type.removeprefix("UnsortedSegment").lower()
    if name in ("sum", "prod"):
        combine, empty = ("add", 0) if name == "sum" else ("multiply", 1)
    else:
        limits = tf.as_dtype(data.dtype)
        combine, empty = name, limits.max if name == "min" else limits.min
    start = jnp.full((number(count), *data.shape[ids.ndim :]), empty, data.dtype)
    return _scatter(start, ids[..., None], data, combine)


@translates("OneHot", raw=[1])
def _load_one_hot(ids: Array, depth: Value, on: Array, off: Array, *, axis: int) -> Array:
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    return jnp.where(jax.nn.one_hot(ids, number(depth), dtype=bool, axis=axis), on, off)


@translates("MatrixBandPart")
def _load_matrix_band_part(x: Array, below: Array, above: Array) -> Array:
    offset = jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None]
    inside = ((below < 0) | (-offset <= below)) & ((above < 0) | (offset <= above))
    return jnp.where(inside, x, jnp.zeros((), x.dtype))


@translates("BroadcastArgs", raw=[0, 1])
def _load_broadcast_args(left: Value, right: Value) -> Value:
    return from_sizes(jnp.broadcast_shapes(tuple(numbers(left)), tuple(numbers(right))))
