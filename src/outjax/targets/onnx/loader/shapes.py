"""Operators that make, measure and rearrange tensors."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.loading import shapes
from outjax.loading.graphs import Context, Rule
from outjax.loading.values import (
    Value,
    canonical,
    from_sizes,
    namespace,
    numbers,
    to_jax,
)
from outjax.targets.onnx.loader.reading import dtype_of_code
from outjax.targets.onnx.loader.table import RULES

RULES["Shape"] = Rule(
    lambda x, *, start=0, end=None: from_sizes(x.shape[start:end]), raw=(0,), measures=True
)
RULES["Size"] = Rule(
    lambda x: from_sizes([math.prod(x.shape)]).reshape(()), raw=(0,), measures=True
)
RULES["Transpose"] = Rule(lambda x, *, perm=None: x.transpose(perm), folds=True)
RULES["Tile"], RULES["Range"] = shapes.TILE, shapes.RANGE


@RULES.add("Reshape", folds=True, static=(1,), affine=True)
def _load_reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = enumerate(numbers(shape))
    return shapes.reshape(x, [x.shape[i] if n == 0 and not allowzero else n for i, n in sizes])


@RULES.add("Flatten", folds=True)
def _load_flatten(x: Value, *, axis: int = 1) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@RULES.add("Squeeze", folds=True, static=(1,), affine=True)
def _load_squeeze(x: Value, axes: Value = None) -> Value:
    return x.squeeze(None if axes is None else tuple(numbers(axes)) or None)


@RULES.add("Unsqueeze", folds=True, static=(1,), affine=True)
def _load_unsqueeze(x: Value, axes: Value) -> Value:
    return namespace(x).expand_dims(x, tuple(numbers(axes)))


@RULES.add("Concat", folds=True, affine=True)
def _load_concat(*operands: Value, axis: int) -> Value:
    return namespace(*operands).concatenate(operands, axis)


@RULES.add("Split", folds=True, static=(1,))
def _load_split(
    x: Value, split: Value = None, *, axis: int = 0, num_outputs: int = 0, context: Context
) -> list[Value]:
    if split is not None:
        return shapes.split(x, numbers(split), axis)
    count, size = len(context.step.outputs), x.shape[axis]
    each = (size + count - 1) // count
    return shapes.split(x, [each] * (count - 1) + [size - each * (count - 1)], axis)


@RULES.add("Expand", folds=True, static=(1,))
def _load_expand(x: Value, shape: Value) -> Value:
    return shapes.broadcast_to(x, jnp.broadcast_shapes(x.shape, tuple(numbers(shape))))


@RULES.add("ConstantOfShape", folds=True, static=(0,))
def _load_constant_of_shape(shape: Value, *, value: Value = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return shapes.broadcast_to(fill, numbers(shape))


@RULES.add("EyeLike", raw=(0,))
def _load_eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Array:
    return jnp.eye(x.shape[0], x.shape[1], k, canonical(dtype_of_code(dtype) if dtype else x.dtype))


@RULES.add("Trilu", raw=(1,))
def _load_trilu(x: Array, k: Value = None, *, upper: int = 1) -> Array:
    offset = 0 if k is None else to_jax(k).reshape(())
    rows, columns = jnp.arange(x.shape[-2])[:, None], jnp.arange(x.shape[-1])
    kept = columns - rows >= offset if upper else columns - rows <= offset
    return jnp.where(kept, x, jnp.zeros((), x.dtype))


@RULES.add("Slice", folds=True, static=(1, 2, 3, 4), affine=True)
def _load_slice(
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value = None,
    steps: Value = None,
    *,
    context: Context,
) -> Value:
    operands = context.step.inputs
    firsts, lasts = (context.elements(1), context.elements(2)) if operands[1:] else (starts, ends)
    axes = range(len(firsts)) if axes is None else numbers(axes)
    steps = [1] * len(firsts) if steps is None else numbers(steps)
    for index, (axis, start, end, step) in enumerate(zip(axes, firsts, lasts, steps, strict=True)):
        if start is None or end is None:
            x = shapes.moving_slice(x, axis, starts[index], context.distances(1, 2)[index], step)
            continue
        if step < 0 and isinstance(start, int) and start < 0:
            start = jax.core.max_dim(start + x.shape[axis], 0)  # Python would give nothing
        x = shapes.slice_axis(x, axis, start, end, step)
    return x


@RULES.add("Pad", static=(1, 3), untrained=(2,))
def _load_pad(
    x: Array, pads: Value, value: Value = None, axes: Value = None, *, mode: str = "constant"
) -> Array:
    amounts, widths = numbers(pads), [(0, 0)] * x.ndim
    chosen = range(x.ndim) if axes is None else numbers(axes)
    for axis, low, high in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        widths[axis] = (low, high)
    if mode == "constant":
        return shapes.pad(
            x, widths, None if value is None or not np.size(value) else jnp.asarray(value)
        )
    least, most = jax.core.min_dim, jax.core.max_dim
    cropped = shapes.pad(x, [(least(low, 0), least(high, 0)) for low, high in widths], None)
    return shapes.pad_with_own(
        cropped, [(most(low, 0), most(high, 0)) for low, high in widths], mode
    )


@RULES.add("DepthToSpace")
def _load_depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, c, h, w = x.shape
    depth = c // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(n, blocksize, blocksize, depth, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, depth, blocksize, blocksize, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, depth, h * blocksize, w * blocksize)


@RULES.add("SpaceToDepth")
def _load_space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, c, h, w = x.shape
    blocks = x.reshape(n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(n, c * blocksize**2, h // blocksize, w // blocksize)


@RULES.add("ReverseSequence")
def _load_reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    return shapes.reverse_sequences(x, lengths, time_axis, batch_axis)
