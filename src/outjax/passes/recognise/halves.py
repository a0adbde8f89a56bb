"""Seeing through the casts round a 16-bit sum, which JAX takes in float32."""

from outjax import ops
from outjax.ir import Builder, Node, Rewrites
from outjax.ir.types import BF16, F16, F32
from outjax.passes.legalise.widen import in_float32

BEFORE, RULES, AFTER = Rewrites(), Rewrites(), Rewrites()
_SUMS = (ops.reduce_sum, ops.mean, ops.variance)


def _before_narrowing(node: Node) -> Node | None:
    is_narrowing = node.op is ops.convert and node.dtype in (F16, BF16) and node.data_dtype == F32
    return node.inputs[0] if is_narrowing else None


@BEFORE.on(ops.mul, ops.div)
def _normalise_in_float32(b: Builder, node: Node) -> Node | None:
    """`x * rsqrt(...).astype(x.dtype)`, where the statistic is of `x` in float32."""
    for x, factor in (node.inputs, node.inputs[::-1])[: 1 + (node.op is ops.mul)]:
        root = _before_narrowing(factor)
        if root and root.op in (ops.rsqrt, ops.sqrt) and b.exists(ops.convert, x, dtype=F32):
            return b.remake(factor, b(node.op, b(ops.convert, x, dtype=F32), root))
    return None


@RULES.on(ops.convert)
def _sum_of_halves(b: Builder, node: Node) -> Node | None:
    """Only for the matchers: `AFTER` widens again the sums that none of them took."""
    if (total := _before_narrowing(node)) is None or total.op not in _SUMS:
        return None
    [wide] = total.inputs
    is_widened = wide.op is ops.convert and wide.data_dtype == node.dtype
    return b.remake(total, wide.inputs[0]) if is_widened else None


@AFTER.on(*_SUMS)
def _sum_in_float32(b: Builder, node: Node) -> list[Node] | None:
    return in_float32(b, node) if node.dtype in (F16, BF16) else None
