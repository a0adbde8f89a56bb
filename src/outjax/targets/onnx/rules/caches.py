"""Attention over the part of a cache that is in use."""

from outjax.ir import Node
from outjax.ir.types import I64
from outjax.ops.caches import cached_attention, with_size
from outjax.passes.legalise.caches import over_the_part_in_use
from outjax.targets.onnx.rules.table import RULES
from outjax.targets.onnx.writer import Writer

RULES.rewrites(cached_attention)(over_the_part_in_use(1))


@RULES.emits(with_size)
def _emit_with_size(out: Writer, node: Node) -> list[str]:
    value, *operands = node.inputs
    size = out("Unsqueeze", out.cast(value, I64), out.ints([0]))
    with out.binding(node.attrs["binds"], size):
        return out.emit(node.attrs["body"], [*map(out.value, operands)])
