"""Convolutions, pools and resizing, with channels first."""

import math
from typing import Any

from outjax import ops
from outjax.ir import Builder, Node
from outjax.ir.sizes import is_static
from outjax.ops.shapes import Padding
from outjax.passes.legalise.support import max_rank, requires
from outjax.passes.matching import splat
from outjax.targets.onnx.rules.table import RULES, is_single
from outjax.targets.onnx.writer import Writer


def _flat(padding: Padding) -> list[int]:
    return [edges[side] for side in (0, 1) for edges in padding]


def _bias(out: Writer, node: Node) -> list[str]:
    bias = node.inputs[2]
    return [] if splat(bias) == 0 else [out.filled(bias, node.shape[1:2])]


def _padding_fits(node: Node) -> bool:
    """Fixed, and for a pool less than the window."""
    amounts = _flat(node.attrs["padding"])
    window = node.attrs.get("window", ())
    return is_static([*amounts, *window]) and all(n < w for n, w in zip(amounts, window * 2))


_is_image = (
    is_single & max_rank(5) & requires("channels first", lambda n: not n.attrs["channels_last"])
)
_has_own_padding = requires("fixed, small padding", _padding_fits)
_is_undilated = requires("no dilation", lambda node: max(node.attrs["dilation"]) == 1)


@RULES.emits(ops.conv, when=_is_image & _has_own_padding)
def _emit_conv(out: Writer, node: Node) -> str:
    (x, kernel, _), attrs = node.inputs, node.attrs
    window = {"kernel_shape": kernel.shape[2:]} if is_static(kernel.shape) else {}
    return out(
        "Conv",
        x,
        kernel,
        *_bias(out, node),
        strides=attrs["strides"],
        pads=_flat(attrs["padding"]),
        dilations=attrs["dilation"],
        group=attrs["groups"],
        **window,
    )


@RULES.rewrites(ops.conv, ops.max_pool, when=_is_image)
def _pad_beforehand(b: Builder, node: Node) -> Node | None:
    (x, *rest), padding = node.inputs, node.attrs["padding"]
    if not any(amount != 0 for amount in _flat(padding)):
        return None
    fill = 0 if node.op is ops.conv else -math.inf
    padded = b(ops.pad, x, fill, padding=((0, 0), (0, 0), *padding))
    return b.remake(node, padded, *rest, padding=((0, 0),) * len(padding))


def _crop_fits(node: Node) -> bool:
    crop, strides = node.attrs["crop"], node.attrs["strides"]
    fixed = is_static([*_flat(crop), *node.inputs[1].shape])
    return fixed and all(low >= 0 and high > -s for (low, high), s in zip(crop, strides))


_crop_is_simple = requires("a fixed crop", _crop_fits)
_is_ungrouped = requires("one group", lambda node: node.attrs["groups"] == 1)


@RULES.emits(ops.conv_transpose, when=_is_image & _crop_is_simple & _is_ungrouped)
def _emit_conv_transpose(out: Writer, node: Node) -> str:
    (x, kernel, _), attrs = node.inputs, node.attrs
    order = (1, 0, *range(2, node.rank))
    return out(
        "ConvTranspose",
        x,
        out.transposed(kernel, order),
        *_bias(out, node),
        strides=attrs["strides"],
        dilations=attrs["dilation"],
        pads=[max(amount, 0) for amount in _flat(attrs["crop"])],
        output_padding=[max(-high, 0) for _, high in attrs["crop"]],
    )


def _window(node: Node) -> dict[str, Any]:
    attrs = node.attrs
    pads = _flat(attrs["padding"])
    return {"kernel_shape": attrs["window"], "strides": attrs["strides"], "pads": pads}


@RULES.emits(ops.max_pool, when=_is_image & _has_own_padding)
def _emit_max_pool(out: Writer, node: Node) -> str:
    return out("MaxPool", *node.inputs, dilations=node.attrs["dilation"], **_window(node))


@RULES.emits(ops.avg_pool, when=_is_image & _has_own_padding & _is_undilated)
def _emit_avg_pool(out: Writer, node: Node) -> str:
    counted = int(node.attrs["count_padding"])
    return out("AveragePool", *node.inputs, count_include_pad=counted, **_window(node))


def _resizes_a_picture(node: Node) -> bool:
    changed = {n for n in range(node.rank) if node.shape[n] != node.inputs[0].shape[n]}
    planar = node.rank == 4 and (changed <= {2, 3} or changed <= {1, 2})
    return planar or node.rank == 2 or node.attrs["method"] == "nearest"


@RULES.emits(ops.resize, when=is_single & requires("two spatial axes", _resizes_a_picture))
def _emit_resize(out: Writer, node: Node) -> str:
    style = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
    if node.attrs["method"] == "nearest":  # always by whole factors
        style = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return out("Resize", *node.inputs, "", "", out.ints(node.shape), **style)
