"""Computing on int32 through float32, where integer kernels are missing or inexact."""

import math
from typing import Any

from outjax import ops
from outjax.ir import Builder, Node, Op, Trait
from outjax.ir.sizes import surely_le
from outjax.ir.types import F32, I32
from outjax.passes.analysis import value_range
from outjax.passes.legalise import substitutes, widen
from outjax.passes.legalise.support import Support, dtypes, requires

_LARGEST_EXACT = 2**24
_HALF = 2**16


def is_exact_in_floats(node: Node) -> bool:
    """Whether float32 holds every operand of an op on integers, and every partial result."""
    sizes = [max(map(abs, value_range(x))) for x in node.data_inputs]
    shape, largest = node.inputs[0].shape, max(sizes)
    if node.op is ops.matmul:
        largest = math.prod(sizes) * shape[-1]
    elif node.op in (ops.reduce_sum, ops.cumsum):
        axes = node.attrs.get("axes") or (node.attrs["axis"],)
        largest *= math.prod(shape[axis] for axis in axes)
    elif node.op is ops.scatter_rows and node.attrs["combine"] == "add":
        largest = sizes[0] + sizes[1] * node.inputs[1].size
    elif node.op is ops.reduce_prod or node.attrs.get("combine") == "multiply":
        return largest <= 1
    return largest == 0 or surely_le(largest, _LARGEST_EXACT)


def _in_halves(b: Builder, node: Node) -> Node:
    """Moves the upper and the lower 16 bits apart."""
    highs, lows = list(node.inputs), list(node.inputs)
    for n, x in enumerate(node.inputs):
        if n not in node.op.controls:
            high = b(ops.div, x, _HALF)
            low = b(ops.sub, x, b(ops.mul, high, _HALF))
            highs[n], lows[n] = (b(ops.convert, half, dtype=F32) for half in (high, low))
    high, low = (b(ops.convert, b.remake(node, *half), dtype=I32) for half in (highs, lows))
    return b(ops.add, b(ops.mul, high, _HALF), low)


def _exactly(op: Op) -> Any:
    if op in (ops.argmax, ops.argmin):
        return substitutes.position_of_extreme
    return substitutes.reduce_in_pairs if op.has(Trait.REDUCTION) else op.definition


def compute_in_floats(support: Support, *chosen: Op) -> None:
    """Where float32 is not exact, data moves in halves and the rest is built from simpler ops."""
    is_small = dtypes(I32) & requires("small values", is_exact_in_floats)
    for op in chosen:
        if op.has(Trait.MOVES_DATA):
            support.replaces(op, when=dtypes(I32))(_in_halves)
        elif exact := _exactly(op):
            support.substitutes(exact, op, when=dtypes(I32))
        support.replaces(op, when=is_small)(widen.in_float32)
