"""Builtins that make, measure and rearrange tensors."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.loading import shapes
from outjax.loading.graphs import Context, Rule
from outjax.loading.values import (
    Value,
    from_sizes,
    namespace,
    number,
    numbers,
)
from outjax.targets.tflite.loader.table import RULES

Ints = Sequence[int]

RULES["SHAPE"] = Rule(
    lambda x, *, context: from_sizes(x.shape, context.step.details), raw=(0,), measures=True
)
RULES["RANK"] = Rule(lambda x: np.int32(x.ndim), raw=(0,))
RULES["ZEROS_LIKE"] = Rule(lambda x: shapes.broadcast_to(np.zeros((), x.dtype), x.shape), raw=(0,))
RULES["RANGE"] = shapes.RANGE
RULES["TILE"] = shapes.TILE
RULES["TRANSPOSE"] = Rule(lambda x, order: x.transpose(numbers(order)), folds=True, static=(1,))
RULES["REVERSE_V2"] = Rule(
    lambda x, axes: namespace(x).flip(x, numbers(axes)), folds=True, static=(1,)
)
RULES["MATRIX_DIAG"] = Rule(lambda x: jnp.where(jnp.eye(x.shape[-1], dtype=bool), x[..., None], 0))


@RULES.add("BROADCAST_TO", folds=True, static=(1,))
def _load_broadcast_to(x: Value, shape: Value) -> Value:
    return shapes.broadcast_to(x, numbers(shape))


@RULES.add("FILL", folds=True, static=(0,))
def _load_fill(shape: Value, value: Value) -> Value:
    return shapes.broadcast_to(value.reshape(()), numbers(shape))


@RULES.add("BROADCAST_ARGS", folds=True, static=(0, 1))
def _load_broadcast_args(left: Value, right: Value) -> Value:
    return from_sizes(jnp.broadcast_shapes(numbers(left), numbers(right)), np.int32)


@RULES.add("RESHAPE", folds=True, static=(1,), affine=True)
def _load_reshape(x: Value, shape: Value = None, *, new_shape: Ints = ()) -> Value:
    return shapes.reshape(x, new_shape if shape is None or shape.ndim != 1 else numbers(shape))


@RULES.add("SQUEEZE", folds=True, affine=True)
def _load_squeeze(x: Value, *, squeeze_dims: Ints = ()) -> Value:
    return x.squeeze(tuple(squeeze_dims) or None)


@RULES.add("EXPAND_DIMS", folds=True, static=(1,), affine=True)
def _load_expand_dims(x: Value, axis: Value) -> Value:
    return namespace(x).expand_dims(x, number(axis))


@RULES.add("CONCATENATION", folds=True, affine=True)
def _load_concatenation(*operands: Value, axis: int = 0) -> Value:
    return namespace(*operands).concatenate(operands, axis)


@RULES.add("PACK", folds=True, affine=True)
def _load_pack(*operands: Value, axis: int = 0) -> Value:
    return namespace(*operands).stack(operands, axis)


@RULES.add("UNPACK", folds=True, affine=True)
def _load_unpack(x: Value, *, axis: int = 0) -> list[Value]:
    return [shapes.take(x, np.array(index), axis) for index in range(x.shape[axis])]


@RULES.add("SPLIT", folds=True, static=(0,))
def _load_split(axis: Value, x: Value, *, num_splits: int) -> list[Value]:
    return shapes.split(x, [x.shape[number(axis)] // num_splits] * num_splits, number(axis))


@RULES.add("SPLIT_V", folds=True, static=(1, 2))
def _load_split_v(x: Value, sizes: Value, axis: Value, *, num_splits: int = 0) -> list[Value]:
    rest = x.shape[number(axis)] - sum(size for size in numbers(sizes) if size != -1)
    return shapes.split(x, [rest if size == -1 else size for size in numbers(sizes)], number(axis))


@RULES.add("SLICE", folds=True, static=(1, 2), affine=True)
def _load_slice(x: Value, starts: Value, _sizes: Value, *, context: Context) -> Value:
    for axis, (start, size) in enumerate(
        zip(context.elements(1), context.elements(2), strict=True)
    ):
        if start is None or size is None:
            x = shapes.moving_slice(x, axis, starts[axis], None if size == -1 else size)
        else:
            x = shapes.slice_axis(x, axis, start, None if size == -1 else start + size)
    return x


@RULES.add("STRIDED_SLICE", folds=True, static=(1, 2, 3), affine=True)
def _load_strided_slice(
    x: Value,
    starts: Value,
    _ends: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
    context: Context,
) -> Value:
    entries = list(zip(context.elements(1), context.elements(2), numbers(strides), strict=True))
    axis = 0
    for index, (start, end, step) in enumerate(entries):
        bit = 1 << index
        from_start, to_end = begin_mask & bit, end_mask & bit
        if ellipsis_mask & bit:
            later = range(index + 1, len(entries))
            axis = x.ndim - sum(not new_axis_mask >> position & 1 for position in later)
            continue
        if new_axis_mask & bit:
            x = namespace(x).expand_dims(x, axis)
        elif shrink_axis_mask & bit:
            at = starts[index] if start is None else from_sizes([start]).reshape(())
            x = shapes.take(x, np.array(0) if from_start else at, axis)
            continue
        elif (start is None and not from_start) or (end is None and not to_end):
            length = end if offset else context.distances(1, 2)[index]
            x = shapes.moving_slice(
                x, axis, starts[index], None if from_start or to_end else length, step
            )
        else:
            start = None if from_start else start
            end = None if to_end else (start or 0) + end if offset else end
            x = shapes.slice_axis(x, axis, start, end, step)
        axis += 1
    return x


@RULES.add("PAD", "PADV2", static=(1,), untrained=(2,))
def _load_pad(x: Array, widths: Value, value: Value = None) -> Array:
    return shapes.pad(x, _pairs(widths), value)


def _pairs(widths: Value) -> list[tuple[Any, Any]]:
    amounts = numbers(widths)
    return list(zip(amounts[::2], amounts[1::2]))


@RULES.add("MIRROR_PAD", static=(1,))
def _load_mirror_pad(x: Array, widths: Value, *, mode: int = 0) -> Array:
    return shapes.pad_with_own(x, _pairs(widths), "symmetric" if mode else "reflect")


@RULES.add("STABLEHLO_PAD")
def _load_stablehlo_pad(
    x: Array,
    value: Array,
    *,
    edge_padding_low: Ints,
    edge_padding_high: Ints,
    interior_padding: Ints,
) -> Array:
    return lax.pad(
        x, value.reshape(()), list(zip(edge_padding_low, edge_padding_high, interior_padding))
    )


@RULES.add("DILATE", static=(1,))
def _load_dilate(x: Array, dilations: Value, value: Array) -> Array:
    return lax.pad(x, value.reshape(()), [(0, 0, dilation - 1) for dilation in numbers(dilations)])


@RULES.add("REVERSE_SEQUENCE")
def _load_reverse_sequence(
    x: Array, lengths: Array, *, seq_dim: int = 0, batch_dim: int = 0
) -> Array:
    return shapes.reverse_sequences(x, lengths, seq_dim, batch_dim)


@RULES.add("DEPTH_TO_SPACE")
def _load_depth_to_space(x: Array, *, block_size: int) -> Array:
    n, h, w, c = x.shape
    blocks = x.reshape(n, h, w, block_size, block_size, c // block_size**2).swapaxes(2, 3)
    return blocks.reshape(n, h * block_size, w * block_size, c // block_size**2)


@RULES.add("SPACE_TO_DEPTH")
def _load_space_to_depth(x: Array, *, block_size: int) -> Array:
    n, h, w, c = x.shape
    blocks = x.reshape(n, h // block_size, block_size, w // block_size, block_size, c)
    return blocks.swapaxes(2, 3).reshape(n, h // block_size, w // block_size, c * block_size**2)


@RULES.add("SPACE_TO_BATCH_ND", static=(1, 2))
def _load_space_to_batch_nd(x: Array, block: Value, widths: Value) -> Array:
    blocks = numbers(block)
    x = shapes.pad(x, [(0, 0), *_pairs(widths), (0, 0)], None)
    batch, *space, channels = x.shape
    counts = [size // length for size, length in zip(space, blocks, strict=True)]
    x = x.reshape(batch, *(n for pair in zip(counts, blocks) for n in pair), channels)
    x = jnp.moveaxis(x, range(2, x.ndim - 1, 2), range(len(blocks)))
    return x.reshape(-1, *counts, channels)


@RULES.add("BATCH_TO_SPACE_ND", static=(1, 2))
def _load_batch_to_space_nd(x: Array, block: Value, crops: Value) -> Array:
    blocks, (_, *counts, channels) = numbers(block), x.shape
    x = x.reshape(*blocks, -1, *counts, channels)
    x = jnp.moveaxis(x, range(len(blocks)), range(2, x.ndim - 1, 2))
    x = x.reshape(-1, *(count * length for count, length in zip(counts, blocks)), channels)
    return shapes.pad(x, [(0, 0), *((-low, -high) for low, high in _pairs(crops)), (0, 0)], None)
