"""Control flow and composites. A subgraph captures nothing, so free sizes go in as operands."""

from collections.abc import Sequence

from flatbuffers import flexbuffers

from outjax import ops
from outjax.ir import Node
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import RULES
from outjax.targets.tflite.writer import Writer


def _free_sizes(out: Writer, node: Node) -> dict[str, Tensor]:
    names = {name for region in node.regions.values() for name in region.size_variables}
    return {name: out.variables[name] for name in sorted(names)}


@RULES.emits(ops.cond)
def _emit_cond(out: Writer, node: Node) -> Sequence[Tensor]:
    free = _free_sizes(out, node)
    return out.multiple(
        "IF",
        [*node.inputs, *free.values()],
        node.types,
        then_subgraph_index=out.region("then", node.attrs["on_true"], free),
        else_subgraph_index=out.region("else", node.attrs["on_false"], free),
    )


@RULES.emits(ops.while_loop)
def _emit_while_loop(out: Writer, node: Node) -> Sequence[Tensor]:
    free = _free_sizes(out, node)
    operands = [*map(out.tensor, node.inputs), *free.values()]
    results = out.multiple(
        "WHILE",
        operands,
        [operand.type for operand in operands],
        cond_subgraph_index=out.region("condition", node.attrs["condition"], free),
        body_subgraph_index=out.region("body", node.attrs["body"], free, loops=True),
    )
    return results[: len(node.types)]


@RULES.emits(ops.composite)
def _emit_composite(out: Writer, node: Node) -> Sequence[Tensor]:
    free, attrs = _free_sizes(out, node), node.attrs
    return out.multiple(
        "STABLEHLO_COMPOSITE",
        [*node.inputs, *free.values()],
        node.types,
        name=attrs["name"],
        version=attrs["version"],
        composite_attributes=bytes(flexbuffers.Dumps(dict(attrs["attributes"]))),
        decomposition_subgraph_index=out.region(attrs["name"], attrs["body"], free),
    )
