"""Narrow weights are rearranged before they are widened, and transposes pass through rounding."""

from outjax import ops
from outjax.ir import Builder, Node, Rewrites
from outjax.ir.sizes import is_static
from outjax.ir.types import I8
from outjax.passes.weights import Quantized, is_widened

RULES, SINKING = Rewrites(), Rewrites()


@RULES.on(ops.reshape, ops.transpose, ops.strided_slice)
def _move_before_widening(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if not is_static((*node.shape, *node.attrs.get("starts", ()))) or 0 in node.shape:
        return None
    if is_widened(x):
        return b.remake(x, b.remake(node, x.inputs[0]))
    if x.op is not ops.dequantize or (weights := Quantized.of(x)) is None:
        return None
    if node.op is ops.transpose:
        return weights.transpose(node.attrs["order"]).node(b)
    if node.op is ops.reshape:
        moved = weights.reshape(node.shape)
    else:
        is_dense = max(node.attrs["strides"]) == 1
        moved = weights.window(node.attrs["starts"], node.shape) if is_dense else None
    return moved.node(b) if moved else None


@RULES.on(ops.convert)
def _from_four_bits(b: Builder, node: Node) -> Node | None:
    """No target holds such a dtype. Codes that fit 4 bits are packed again as they are written."""
    if is_widened(node) and node.data_dtype.name in ("int4", "uint4"):
        return b.remake(node, b.constant(node.inputs[0].array, I8))
    return None


@RULES.on(ops.lookup)
def _decode_rows_after_picking(b: Builder, node: Node) -> Node | None:
    table, indices = node.inputs
    if table.op is not ops.dequantize or table.rank != 2 or node.attrs["axis"]:
        return None
    if (weights := Quantized.of(table)) is None or weights.block[0] not in (1, table.shape[0]):
        return None
    return b(ops.quantized_lookup, indices, *table.inputs, bits=weights.bits)


@RULES.on(ops.quantize)
def _same_grid(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    return x.inputs[0] if x.op is ops.dequantize and x.inputs[1:] == node.inputs[1:] else None


@SINKING.on(ops.quantize, ops.dequantize)
def _transpose_through_rounding(b: Builder, node: Node) -> Node | None:
    x, *parameters = node.inputs
    if x.op is not ops.transpose or any(parameter.rank for parameter in parameters):
        return None
    return b.remake(x, b.remake(node, x.inputs[0], *parameters))
