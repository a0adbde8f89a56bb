"""Checks that a graph is well formed."""

from outjax.ir.graph import INPUT, PACK, PART, Graph


def verify(graph: Graph) -> None:
    """Raise `TypeError` at the first node that is malformed."""
    if any(node.op is not INPUT for node in graph.inputs):
        raise TypeError("a graph's inputs must be input nodes")
    if any(node.type is None for node in graph.outputs):
        raise TypeError("a graph's outputs must be single values")
    for node in graph.nodes:
        if node.op in (INPUT, PACK):
            raise TypeError(f"{node} does not belong to this region")
        for region in node.regions.values():
            verify(region)
        if node.op is PART:
            expected = node.inputs[0].types[node.attrs["index"]]
        elif any(x.type is None for x in node.inputs):
            raise TypeError(f"{node} reads a node with several results")
        else:
            expected = node.op.result_type([x.type for x in node.inputs], node.attrs)
        if expected != node.result:
            raise TypeError(f"{node} should have the type {expected}")
