"""Activations, losses, convolutions, pools, norms and resizing."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax.errors import Refusal
from outjax.loading.values import Value, numbers
from outjax.loading.windows import average_pool, expect_room, max_pool, same_padding
from outjax.targets.savedmodel.compat import Operation
from outjax.targets.savedmodel.loader.interpreter import attribute, translates

translates("Relu")(lambda x: jax.nn.relu(x))
translates("Relu6")(lambda x: jax.nn.relu6(x).astype(x.dtype))
translates("Elu")(lambda x: jax.nn.elu(x))
translates("Selu")(lambda x: jax.nn.selu(x))
translates("Softplus")(lambda x: jax.nn.softplus(x))
translates("Softsign")(lambda x: jax.nn.soft_sign(x))
translates("Softmax")(lambda x: jax.nn.softmax(x))
translates("LogSoftmax")(lambda x: jax.nn.log_softmax(x))
translates("LeakyRelu")(lambda x, *, alpha: jnp.where(x > 0, x, alpha * x))
translates("ReluGrad")(lambda dy, x: jnp.where(x > 0, dy, 0))


@translates("SoftmaxCrossEntropyWithLogits")
def _load_softmax_cross_entropy_with_logits(logits: Array, labels: Array) -> tuple[Array, Array]:
    return -jnp.sum(labels * jax.nn.log_softmax(logits), -1), jax.nn.softmax(logits) - labels


@translates("SparseSoftmaxCrossEntropyWithLogits")
def _load_sparse_softmax_cross_entropy_with_logits(
    logits: Array, labels: Array
) -> tuple[Array, Array]:
    chosen = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    loss = -jnp.sum(jnp.where(chosen, jax.nn.log_softmax(logits), 0), -1)
    return jnp.where(chosen.any(-1), loss, jnp.nan), jax.nn.softmax(logits) - chosen


def _channel_axis(data_format: str) -> int:
    return 1 if data_format.startswith("NC") else -1


def _per_channel(vector: Array, x: Array, data_format: str) -> Array:
    trailing = x.ndim - 2 if data_format.startswith("NC") else 0
    return vector.reshape(vector.shape + (1,) * trailing)


def _other_axes(x: Array, data_format: str) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis != _channel_axis(data_format) % x.ndim)


@translates("BiasAdd")
def _load_bias_add(x: Array, bias: Array, *, data_format: str) -> Array:
    return x + _per_channel(bias, x, data_format)


@translates("BiasAddGrad")
def _load_bias_add_grad(dy: Array, *, data_format: str) -> Array:
    return jnp.sum(dy, _other_axes(dy, data_format))


@translates("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _load_fused_batch_norm(
    x: Array, *vectors: Array, epsilon: float, is_training: bool, data_format: str
) -> Any:
    scale, offset, mean, variance = (_per_channel(v, x, data_format) for v in vectors)
    if is_training:
        raise Refusal("in training mode")
    y = (x - mean) * (lax.rsqrt(variance + epsilon) * scale) + offset
    return y.astype(x.dtype), *vectors[2:], *vectors[2:], jnp.zeros(())


def _spatial(values: Sequence[Any], data_format: str) -> list[Any]:
    return list(values[2:] if data_format.startswith("NC") else values[1:-1])


def _padding(op: Operation) -> Any:
    """A name that JAX shares, or a pair for each axis."""
    if (padding := attribute(op, "padding")) != "EXPLICIT":
        return padding
    flat = op.get_attr("explicit_paddings")
    return list(zip(flat[::2], flat[1::2]))


@translates("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolve(x: Array, kernel: Array, *, op: Operation) -> Array:
    layout, padding = attribute(op, "data_format"), _padding(op)
    if op.type.startswith("Depthwise"):
        kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    if padding == "VALID":
        dilations = _spatial(op.get_attr("dilations"), layout)
        extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel.shape, dilations)]
        expect_room(_spatial(x.shape, layout), extents)
    return lax.conv_general_dilated(
        x,
        kernel,
        _spatial(op.get_attr("strides"), layout),
        padding if isinstance(padding, str) else _spatial(padding, layout),
        rhs_dilation=_spatial(op.get_attr("dilations"), layout),
        dimension_numbers=(layout, "DHWIO"[-x.ndim :], layout),
        feature_group_count=x.shape[_channel_axis(layout)] // kernel.shape[-2],
    )


@translates(
    "Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput", raw=[0]
)
def _load_conv_backprop_input(shape: Value, kernel: Array, dy: Array, *, op: Operation) -> Array:
    like = jax.ShapeDtypeStruct(numbers(shape), dy.dtype)
    return jax.linear_transpose(lambda x: _convolve(x, kernel, op=op), like)(dy)[0]


@translates(
    "Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter", raw=[1]
)
def _load_conv_backprop_filter(x: Array, shape: Value, dy: Array, *, op: Operation) -> Array:
    like = jax.ShapeDtypeStruct(numbers(shape), dy.dtype)
    return jax.linear_transpose(lambda kernel: _convolve(x, kernel, op=op), like)(dy)[0]


@translates("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _load_pool(x: Array, *, ksize: list[int], strides: list[int], op: Operation) -> Array:
    padding = _padding(op)
    if isinstance(padding, str):
        axes = zip(x.shape, ksize, strides)
        padding = [same_padding(*axis) if padding == "SAME" else (0, 0) for axis in axes]
    expect_room(x.shape, ksize, padding)
    return (max_pool if op.type.startswith("Max") else average_pool)(x, ksize, strides, padding)


@translates("SpaceToBatchND", raw=[1, 2])
def _load_space_to_batch_nd(x: Array, block: Value, amounts: Value) -> Array:
    steps, flat = numbers(block), numbers(amounts)
    count, rest = len(steps), x.shape[len(steps) + 1 :]
    x = jnp.pad(x, [(0, 0), *zip(flat[::2], flat[1::2]), *[(0, 0)] * len(rest)])
    space = [length // step for length, step in zip(x.shape[1:], steps)]
    x = x.reshape(x.shape[0], *(n for pair in zip(space, steps) for n in pair), *rest)
    x = jnp.moveaxis(x, range(2, 2 * count + 1, 2), range(count))
    return x.reshape(-1, *space, *rest)


@translates("BatchToSpaceND", raw=[1, 2])
def _load_batch_to_space_nd(x: Array, block: Value, crops: Value) -> Array:
    steps, flat = numbers(block), numbers(crops)
    count, rest = len(steps), x.shape[len(steps) + 1 :]
    space = [length * step for length, step in zip(x.shape[1:], steps)]
    x = jnp.moveaxis(x.reshape(*steps, -1, *x.shape[1:]), range(count), range(2, 2 * count + 1, 2))
    kept = [slice(low, length - high) for length, low, high in zip(space, flat[::2], flat[1::2])]
    return x.reshape(x.shape[0], *space, *rest)[(slice(None), *kept)]


@translates("DepthToSpace", "SpaceToDepth")
def _load_depth_to_space(x: Array, *, block_size: int, data_format: str, op: Operation) -> Array:
    if data_format != "NHWC":
        raise Refusal(f"in the layout {data_format}")
    n, h, w, _ = x.shape
    k = block_size
    if op.type == "DepthToSpace":
        return x.reshape(n, h, w, k, k, -1).swapaxes(2, 3).reshape(n, h * k, w * k, -1)
    return x.reshape(n, h // k, k, w // k, k, -1).swapaxes(2, 3).reshape(n, h // k, w // k, -1)


@translates("ResizeBilinear", "ResizeNearestNeighbor", raw=[1])
def _load_resize_bilinear(
    x: Array, size: Value, *, half_pixel_centers: bool, op: Operation
) -> Array:
    shape = (x.shape[0], *numbers(size), x.shape[3])
    if not half_pixel_centers:
        raise Refusal("without half_pixel_centers")
    if op.type == "ResizeBilinear":
        return jax.image.resize(x.astype(jnp.float32), shape, "linear", antialias=False)
    for axis in (1, 2):
        # In float32 and in TensorFlow's order, which decide the pixel where two are as near.
        scale = jnp.float32(x.shape[axis]) / jnp.float32(shape[axis])
        nearest = jnp.floor((jnp.arange(shape[axis], dtype=jnp.float32) + 0.5) * scale)
        x = jnp.take(x, nearest.astype(jnp.int32), axis, mode="clip")
    return x
