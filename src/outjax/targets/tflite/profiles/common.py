"""What both profiles change: neither consumer has XNNPACK's faults, nor its fast paths."""

import numpy as np

from outjax import ops
from outjax.ir import Node
from outjax.ir.types import F32, I8, I32
from outjax.passes.legalise import substitutes
from outjax.passes.legalise.dense_scatter import dense_scatter
from outjax.passes.legalise.support import Support, dtypes, max_rank, requires
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules import RULES
from outjax.targets.tflite.writer import Writer

_MOST_AXES = 4
_PLAIN = {
    ops.exp: "EXP",
    ops.log: "LOG",
    ops.sqrt: "SQRT",
    ops.rsqrt: "RSQRT",
    ops.sin: "SIN",
    ops.cos: "COS",
    ops.sigmoid: "LOGISTIC",
}


def _emit_plain(out: Writer, node: Node) -> Tensor:
    return out.elementwise(_PLAIN[node.op], *node.inputs)


def emit_cast(out: Writer, node: Node) -> Tensor:
    return out.builtin("CAST", node.inputs, node.type)


def is_on_codes(node: Node) -> bool:
    is_moved = node.op in (ops.reshape, ops.transpose) and node.dtype == I8
    return is_moved or node.op in (ops.quantize, ops.dequantize)


def narrowed(name: str, scatter_block: int) -> Support:
    support = Support(name, RULES)
    few_axes = max_rank(_MOST_AXES)
    support.limit = requires(
        f"at most {_MOST_AXES} axes",
        lambda node: node.op is ops.reshape or node.regions or not few_axes.objection(node),
    )
    for op in _PLAIN:
        support.emitters[op], support.lowerings[op] = [(dtypes(F32), _emit_plain)], []
    del support.emitters[ops.composite]
    support.withholds(ops.iota)
    support.emits(ops.iota, when=dtypes(I32))(
        lambda out, x: out.tensor(np.arange(x.size, dtype=I32))
    )
    substitutes.keep_nan_in_extremes(support)
    support.substitutes(substitutes.power_by_logarithm, ops.power, when=dtypes(F32))
    support.substitutes(substitutes.top_k_without_kernel, ops.ordered_top_k)
    support.lowerings[ops.scatter_rows] = []
    support.replaces(ops.scatter_rows, when=dtypes(F32, I32))(dense_scatter(scatter_block))
    return support
