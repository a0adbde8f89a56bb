"""Giving every convolution and pool one layout. The transposes this adds then cancel."""

from outjax import ops
from outjax.ir import Builder, Node, Rewrites
from outjax.passes.matching import inverse, transposed


def layout_rules(channels_last: bool) -> Rewrites:
    rules = Rewrites()

    @rules.on(
        ops.conv, ops.conv_transpose, ops.max_pool, ops.avg_pool, ops.sum_pool, ops.group_norm
    )
    @rules.on(ops.depth_to_space)
    def _relayout(b: Builder, node: Node) -> Node | None:
        if node.attrs["channels_last"] == channels_last:
            return None
        order = (0, *range(2, node.rank), 1)
        order = order if channels_last else inverse(order)
        inputs = [transposed(b, x, order) if x.rank == node.rank else x for x in node.inputs]
        return transposed(b, b.remake(node, *inputs, channels_last=channels_last), inverse(order))

    return rules
