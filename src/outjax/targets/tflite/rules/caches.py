"""Attention over the part of a cache that is in use."""

from outjax.ir import Node
from outjax.ops.caches import cached_attention, with_size
from outjax.passes.legalise.caches import over_the_part_in_use
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import RULES
from outjax.targets.tflite.writer import Writer

# LiteRT plans its memory anew whenever a size changes, so that must be seldom.
RULES.rewrites(cached_attention)(over_the_part_in_use(64))


@RULES.emits(with_size)
def _emit_with_size(out: Writer, node: Node) -> list[Tensor]:
    (value, *operands), name = node.inputs, node.attrs["binds"]
    out.variables[name], out.default_sizes[name] = out.reshape(value, (1,)), node.attrs["most"]
    return out.inline(node.attrs["body"], operands)
