"""Activations, convolutions, pools and resizing. Images have their channels last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from outjax import ops
from outjax.ir import Node
from outjax.ir.sizes import is_static
from outjax.ir.types import F32
from outjax.passes.legalise.support import Condition, dtypes, requires
from outjax.passes.matching import splat
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.writer import FLOATS, RULES, Writer, raw

_floats = dtypes(*FLOATS)
_undilated = requires("no dilation", lambda node: set(node.attrs["dilation"]) == {1})
_ungrouped = requires("one group", lambda node: node.attrs["groups"] == 1)
_fixed_kernel = requires("a kernel of fixed size", lambda node: is_static(node.inputs[1].shape))
_ACTIVATIONS = {ops.relu: raw.Relu, ops.relu6: raw.Relu6, ops.softplus: raw.Softplus}


def _spatial(*counts: int) -> Condition:
    return requires(f"one of {counts} spatial axes", lambda node: node.rank - 2 in counts)


@RULES.emits(*_ACTIVATIONS, when=_floats)
def _emit_activations(out: Writer, node: Node) -> Tensor:
    return _ACTIVATIONS[node.op](features=out[node.inputs[0]])


@RULES.emits(ops.leaky_relu, when=dtypes(F32))
def _emit_leaky_relu(out: Writer, node: Node) -> Tensor:
    return raw.LeakyRelu(features=out[node.inputs[0]], alpha=node.attrs["slope"])


@RULES.emits(ops.elu, when=_floats & requires("alpha 1", lambda node: node.attrs["alpha"] == 1))
def _emit_elu(out: Writer, node: Node) -> Tensor:
    return raw.Elu(features=out[node.inputs[0]])


@RULES.emits(ops.softmax, ops.log_softmax, when=_floats)
def _emit_softmax(out: Writer, node: Node) -> Tensor:
    kernel = tf.nn.softmax if node.op is ops.softmax else tf.nn.log_softmax
    return kernel(out[node.inputs[0]], node.attrs["axis"])


def _is_same_padded(node: Node, window: Sequence[int]) -> bool:
    """Whether the node's padding is what TensorFlow calls SAME, at every size."""
    attrs = node.attrs
    for length, size, stride, step, padding in zip(
        node.inputs[0].shape[1:-1], window, attrs["strides"], attrs["dilation"], attrs["padding"]
    ):
        if stride > 1 and not is_static([length]):
            return False
        covered = 1 if stride == 1 else (length - 1) % stride + 1
        total = max((size - 1) * step + 1 - covered, 0)
        if tuple(padding) != (total // 2, total - total // 2):
            return False
    return True


def _windowed(
    out: Writer, node: Node, window: Sequence[int], fill: float = 0, *, implicit: bool = True
) -> tuple[Tensor, str]:
    """The input with two or three spatial axes, and the padding still to be applied to it."""
    x, padding = out[node.inputs[0]], node.attrs["padding"]
    is_padded = any(amount != 0 for pair in padding for amount in pair)
    mode = "SAME" if implicit and is_padded and _is_same_padded(node, window) else "VALID"
    if mode == "VALID":
        x = out.padded(x, [(0, 0), *padding, (0, 0)], fill)
    return _planar(x, node, 1), mode


def _planar(tensor: Tensor, node: Node, axis: int) -> Tensor:
    """TensorFlow has no kernels for one spatial axis, so a second of length 1 is put before it."""
    return tf.expand_dims(tensor, axis) if node.rank == 3 else tensor


def _per_axis(values: Sequence[int]) -> list[int]:
    return [1, *([1] if len(values) == 1 else []), *values, 1]


def _unplanar(y: Tensor, node: Node) -> Tensor:
    return tf.squeeze(y, 1) if node.rank == 3 else y


def _biased(out: Writer, y: Tensor, bias: Node) -> Tensor:
    if splat(bias) == 0:
        return y
    return raw.BiasAdd(value=y, bias=out[bias]) if bias.rank else raw.AddV2(x=y, y=out[bias])


@RULES.emits(ops.conv, when=_floats & _fixed_kernel & _spatial(3) & _undilated & _ungrouped)
@RULES.emits(ops.conv, when=_floats & _fixed_kernel & _spatial(1, 2))
def _emit_conv(out: Writer, node: Node) -> Tensor:
    _, kernel, bias = node.inputs
    x, padding = _windowed(out, node, kernel.shape[1:-1])
    weights = _planar(out.transposed(kernel, [*range(1, node.rank), 0]), node, 0)
    strides, dilations = (_per_axis(node.attrs[name]) for name in ("strides", "dilation"))
    options: dict[str, Any] = {"input": x, "strides": strides, "padding": padding}
    groups = node.attrs["groups"]
    if node.rank == 5:
        y = raw.Conv3D(filter=weights, **options)
    elif groups > 1 == kernel.shape[-1] == max(dilations) and strides[1] == strides[2]:
        weights = tf.reshape(weights, [*weights.shape[:2], groups, -1])
        y = raw.DepthwiseConv2dNative(filter=weights, **options)
    else:
        y = raw.Conv2D(filter=weights, dilations=dilations, **options)
    return _biased(out, _unplanar(y, node), bias)


@RULES.emits(
    ops.conv_transpose,
    when=_floats
    & _fixed_kernel
    & _spatial(1, 2)
    & _undilated
    & _ungrouped
    & requires("a fixed crop", lambda node: all(map(is_static, node.attrs["crop"]))),
)
def _emit_conv_transpose(out: Writer, node: Node) -> Tensor:
    x, kernel, bias = node.inputs
    crop = [(0, 0), *node.attrs["crop"], (0, 0)]
    whole = [low + length + high for length, (low, high) in zip(node.shape, crop)]
    y = raw.Conv2DBackpropInput(
        input_sizes=out.vector([whole[0], *([1] if node.rank == 3 else []), *whole[1:]]),
        filter=_planar(
            out.transposed(kernel, [*range(1, node.rank - 1), 0, node.rank - 1]), node, 0
        ),
        out_backprop=_planar(out[x], node, 1),
        strides=_per_axis(node.attrs["strides"]),
        padding="VALID",
    )
    y = out.padded(_unplanar(y, node), [(max(-low, 0), max(-high, 0)) for low, high in crop])
    if any(amount > 0 for pair in crop for amount in pair):
        y = raw.Slice(input=y, begin=[max(low, 0) for low, _ in crop], size=out.vector(node.shape))
    return _biased(out, y, bias)


def _pads_as_tensorflow_averages(node: Node) -> bool:
    is_padded = any(amount != 0 for pair in node.attrs["padding"] for amount in pair)
    return (
        node.attrs["count_padding"] or not is_padded or _is_same_padded(node, node.attrs["window"])
    )


_pool = (
    dtypes(F32)
    & _spatial(1, 2, 3)
    & _undilated
    & requires("a window of fixed size", lambda node: is_static(node.attrs["window"]))
)


@RULES.emits(ops.avg_pool, when=_pool & requires("SAME padding", _pads_as_tensorflow_averages))
@RULES.emits(ops.max_pool, when=_pool)
def _emit_pool(out: Writer, node: Node) -> Tensor:
    window, is_max = node.attrs["window"], node.op is ops.max_pool
    implicit = is_max or not node.attrs["count_padding"]
    x, padding = _windowed(out, node, window, -np.inf if is_max else 0, implicit=implicit)
    pool = tf.nn.max_pool if is_max else tf.nn.avg_pool
    return _unplanar(pool(x, _per_axis(window), _per_axis(node.attrs["strides"]), padding), node)


def _resizes_an_image(node: Node) -> bool:
    before, after = node.inputs[0].shape, node.shape
    if node.rank != 4 or (before[0], before[3]) != (after[0], after[3]):
        return False
    # At other ratios a nearest pixel can lie on a tie, which rounding would decide.
    whole_ratios = is_static(before[1:3] + after[1:3]) and not any(
        new % old for old, new in zip(before[1:3], after[1:3])
    )
    return node.attrs["method"] != "nearest" or whole_ratios


@RULES.emits(ops.resize, when=dtypes(F32) & requires("an image", _resizes_an_image))
def _emit_resize(out: Writer, node: Node) -> Tensor:
    kernel = raw.ResizeNearestNeighbor if node.attrs["method"] == "nearest" else raw.ResizeBilinear
    size = out.vector(node.shape[1:3])
    return kernel(images=out[node.inputs[0]], size=size, half_pixel_centers=True)
