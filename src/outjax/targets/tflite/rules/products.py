"""Matrix products. XNNPACK packs constant weights once, and others at each call."""

import math

from outjax import ops
from outjax.ir import Builder, Node
from outjax.ir.sizes import surely_le
from outjax.ir.types import F32, I32, SIGNED, UNSIGNED
from outjax.passes.analysis import value_range
from outjax.passes.legalise.support import dtypes, max_rank, requires
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import RULES, floats
from outjax.targets.tflite.rules.weights import (
    add_remaining_bias,
    as_float32,
    constant_bias,
    constant_weights,
    weights_of,
)
from outjax.targets.tflite.writer import Operand, Writer


def _fully_connected(out: Writer, node: Node, bias: Operand) -> Tensor:
    x, weights = node.inputs[0], weights_of(node.inputs[1])
    assert weights is not None
    operands: list[Operand] = [x, as_float32(out, weights.T), bias]
    return out.builtin("FULLY_CONNECTED", operands, node.type, keep_num_dims=node.rank > 2)


@RULES.emits(ops.linear, when=floats & constant_weights)
def _emit_linear(out: Writer, node: Node) -> Tensor:
    bias = node.inputs[2]
    added = constant_bias(bias, node.shape[-1])
    y = _fully_connected(out, node, added if added.any() else None)
    return add_remaining_bias(out, y, bias)


_by_a_matrix = requires("a matrix", lambda node: node.inputs[1].rank == 2)


@RULES.emits(ops.matmul, when=floats & constant_weights & _by_a_matrix)
def _emit_matmul_by_weights(out: Writer, node: Node) -> Tensor:
    return _fully_connected(out, node, None)


@RULES.emits(ops.matmul, when=dtypes(F32) & max_rank(5))
def _emit_batch_matmul(out: Writer, node: Node) -> Tensor:
    x, y = map(out.tensor, node.inputs)
    # The kernel packs the right operand either way round, so a transpose before it may do less.
    flipped = False
    if y.producer and y.producer.name == "TRANSPOSE" and (order := y.producer.operands[1].data):
        flipped = bool(order.array[-2] > order.array[-1])
    if flipped:
        rank = len(y.shape)
        y = out.transpose(y, (*range(rank - 2), rank - 1, rank - 2))
    return out.builtin("BATCH_MATMUL", [x, y], node.type, adj_y=flipped)


def _is_exact(node: Node) -> bool:
    """Whether every partial sum of an integer product is a float32."""
    largest = math.prod(max(map(abs, value_range(x))) for x in node.inputs)
    return surely_le(largest * node.inputs[0].shape[-1], 2**24)


@RULES.rewrites(ops.matmul, when=dtypes(*SIGNED, *UNSIGNED) & requires("small sums", _is_exact))
def _in_floats(builder: Builder, node: Node) -> Node:
    product = builder(ops.matmul, *(builder(ops.convert, x, dtype=F32) for x in node.inputs))
    return builder(ops.convert, builder(ops.convert, product, dtype=I32), dtype=node.dtype)
