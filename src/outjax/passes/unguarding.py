"""Dropping the guards that `assume_valid=True` makes idle from an imported graph.

The promise covers the indices that the caller gives. JAX's own functions, such as `nonzero`,
compute indices that are out of range on purpose, so those stay guarded.
"""

from collections.abc import Sequence

from outjax import ops
from outjax.ir import CONSTANT, Builder, Graph, Node, Rewrites, Trait, rewrite
from outjax.ir.sizes import is_static
from outjax.ir.types import is_integer
from outjax.ops.definitions.ordering import sort, top_k
from outjax.passes.matching import splat

_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.neg, ops.maximum, ops.minimum, ops.convert)
_FIXED = (CONSTANT, ops.iota, ops.free_size)


def _passes_indices_on(node: Node) -> bool:
    if node.op is ops.select:  # only the one that counts negative indices from the end
        test = node.inputs[0]
        return test.op is ops.lt and splat(test.inputs[1]) == 0
    return node.op in (*_ARITHMETIC, *_FIXED, ops.take) or node.op.has(Trait.MOVES_DATA)


def _index_and_length(node: Node) -> tuple[Node, tuple] | None:
    if node.op is ops.clamp_into:
        return node.inputs[0], (node.attrs["last"],)
    if node.op is ops.take:
        return node.inputs[1], (node.inputs[0].shape[node.attrs["axis"]],)
    if node.op is ops.scatter and node.inputs[1].rank == 1:
        return node.inputs[1], node.shape[:1]
    return None


def _find_idle_guards(graph: Graph, are_given: Sequence[bool], idle: dict[Node, bool]) -> None:
    """A region may have several callers, and a guard in it is idle only if it is so for all."""
    given = {x for x, is_given in zip(graph.inputs, are_given) if is_given and is_integer(x.dtype)}
    plain = set(given)  # made of nothing but those and constants
    for node in graph.nodes:
        if node.type and _passes_indices_on(node) and plain.issuperset(node.data_inputs):
            plain.add(node)
            given.update([node] * (not given.isdisjoint(node.data_inputs)))
        if guarded := _index_and_length(node):
            # The check runs at other sizes, where the examples' indices promise nothing.
            idle[node] = idle.get(node, True) and guarded[0] in given and is_static(guarded[1])
        carried = len(node.inputs) if node.op is ops.while_loop else node.attrs.get("carries", 0)
        passed = [n >= carried and x in given for n, x in enumerate(node.inputs)]
        for region in node.regions.values():
            _find_idle_guards(region, passed[len(passed) - len(region.inputs) :], idle)


def _unguarded(b: Builder, node: Node) -> Node:
    if node.op is ops.take:
        (x, indices, _), axis = node.inputs, node.attrs["axis"]
        if node.attrs["wrap"]:
            from_the_end = b(ops.add, indices, x.shape[axis])
            indices = b(ops.select, b(ops.lt, indices, 0), from_the_end, indices)
        return b(ops.lookup, x, indices, axis=axis)
    if node.op is ops.scatter:
        return b(ops.scatter_rows, *node.inputs, **node.attrs)
    return node.inputs[0] if node.op is ops.clamp_into else b.remake(node, has_nan=False)


def without_guards(imported: Graph) -> Graph:
    idle = {node: True for node in imported.walk() if node.op in (sort, top_k)}
    _find_idle_guards(imported, [True] * len(imported.inputs), idle)
    return rewrite(imported, Rewrites(), {node: _unguarded for node in idle if idle[node]})
