"""ONNX Runtime's Sigmoid is good to 1e-7 absolutely, which a logarithm or division magnifies."""

from outjax import ops
from outjax.frontend import expand
from outjax.ir import Builder, Graph, Node, Trait, rewrite
from outjax.passes.simplify import CANONICAL

# Which operand's relative error shows in the result, however small that operand is.
_MAGNIFIED = {ops.log: 0, ops.log1p: 0, ops.sqrt: 0, ops.rsqrt: 0, ops.power: 0, ops.div: 1}
_KEEP_SMALL = (
    *(ops.add, ops.sub, ops.mul, ops.div, ops.neg, ops.absolute, ops.maximum, ops.minimum),
    *(ops.select, ops.convert, ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.mean),
)


def _magnified_sigmoids(graph: Graph) -> set[Node]:
    magnified: set[Node] = set()
    for node in reversed(list(graph.walk())):
        if node in magnified and (node.op in _KEEP_SMALL or node.op.has(Trait.MOVES_DATA)):
            magnified.update(node.inputs)
        elif node.op in _MAGNIFIED:
            magnified.add(node.inputs[_MAGNIFIED[node.op]])
    return {node for node in magnified if node.op is ops.sigmoid}


def with_precise_sigmoids(graph: Graph) -> Graph:
    """Write out the sigmoids whose small values matter, as in a hand-written cross-entropy."""
    lines = {node.source for node in _magnified_sigmoids(graph)}

    # By the user's line, since a node is a new one once its operand has changed.
    def visit(b: Builder, node: Node) -> list[Node] | None:
        if node.op is ops.sigmoid and node.source in lines and node.op.definition:
            return expand(b, node.op.definition, *node.inputs)
        return None

    return rewrite(graph, CANONICAL, visit, settled=True) if lines else graph
