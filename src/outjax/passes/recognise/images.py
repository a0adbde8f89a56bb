"""Average pools."""

import math

from outjax import ops
from outjax.ir import Builder, Node, Rewrites
from outjax.ir.sizes import is_static
from outjax.ops.images import space_of
from outjax.passes.matching import carried_shape, reshaped, splat
from outjax.passes.recognise.products import is_about

RULES = Rewrites()


def _pool_under(node: Node) -> Node | None:
    node = node.inputs[0] if node.op is ops.reshape else node
    return node if node.op is ops.sum_pool else None


@RULES.on(ops.mul, ops.div)
def _average_pool(b: Builder, node: Node) -> Node | None:
    total, divisor = node.inputs
    pool = _pool_under(total)
    if pool is None or total.shape != node.shape or not is_static(pool.attrs["window"]):
        return None
    size, last = math.prod(pool.attrs["window"]), pool.attrs["channels_last"]
    count_padding = is_about(splat(divisor), size if node.op is ops.div else 1 / size, node)
    if not count_padding:
        counts = _pool_under(divisor) if node.op is ops.div else None
        if counts is None or counts.attrs != pool.attrs or splat(counts.inputs[0]) != 1:
            return None
        spaces = {space_of(x.inputs[0].shape, last) for x in (pool, counts)}
        if len(spaces) > 1 or carried_shape(divisor.shape, total.shape, pool.shape) != counts.shape:
            return None
    average = b(ops.avg_pool, *pool.inputs, **pool.attrs, count_padding=count_padding)
    return reshaped(b, average, node.shape)
