"""Computing only the rows that a later slice keeps, such as a class token or the last position."""

from collections.abc import Sequence
from typing import NamedTuple

from outjax import ops
from outjax.ir import Builder, Dim, Graph, Node, Trait
from outjax.ir.sizes import is_static
from outjax.passes.matching import regroup, replaced, sliced
from outjax.passes.simplify import CANONICAL


class Window(NamedTuple):
    axis: int
    start: Dim
    size: int


def _window_of(node: Node) -> Window | None:
    """What a slice keeps, if it cuts one axis to a half or less."""
    if node.op is not ops.strided_slice or max(node.attrs["strides"]) > 1:
        return None
    [x] = node.inputs
    axes = [axis for axis in range(x.rank) if node.shape[axis] != x.shape[axis]]
    if len(axes) != 1 or not is_static([size := node.shape[axes[0]]]):
        return None
    if is_static([x.shape[axes[0]]]) and 2 * size > x.shape[axes[0]]:
        return None
    return Window(axes[0], node.attrs["starts"][axes[0]], size)


def _operand_axes(node: Node, axis: int) -> Sequence[int | None] | None:
    """The axis of each operand that follows the result's `axis`, if the op treats rows alone."""
    op, mixed = node.op, node.attrs.get("axes", (node.attrs.get("axis"),))
    if op.has(Trait.ELEMENTWISE) or (
        op.has(Trait.ALONG_AXES | Trait.REDUCTION) and axis not in mixed
    ):
        return [axis if x.rank and x.shape[axis] != 1 else None for x in node.inputs]
    if op is ops.transpose:
        return [node.attrs["order"][axis]]
    if op is ops.reshape:
        runs = regroup(node.inputs[0].shape, node.shape) or []
        return next(([old[0]] for old, new in runs if new == [axis] and len(old) == 1), None)
    if op is ops.linear and axis < node.rank - 1:
        return [axis, None, None]
    if op is ops.attention and axis == 2 and not node.attrs["causal"]:
        return [
            2,
            None,
            None,
            *(2 if x.rank and x.shape[2] != 1 else None for x in node.inputs[3:]),
        ]
    return None


def _plan(graph: Graph) -> dict[Node, Window]:
    """The nodes whose readers all want the same window, and that can compute just that."""
    wanted: dict[Node, set[Window | None]] = {node: {None} for node in graph.outputs}
    narrowed: dict[Node, Window] = {}
    for node in reversed(graph.nodes):
        [window, *others] = wanted[node]
        requests: list[Window | None] = [None] * len(node.inputs)
        if window and not others and (axes := _operand_axes(node, window.axis)):
            narrowed[node] = window
            requests = [None if axis is None else window._replace(axis=axis) for axis in axes]
        elif window := _window_of(node):
            requests = [window]
        for x, request in zip(node.inputs, requests):
            wanted.setdefault(x, set()).add(request)
    return narrowed


def compute_only_what_is_read(graph: Graph) -> Graph:
    narrowed = _plan(graph)
    if all(node.op.has(Trait.MOVES_DATA) for node in narrowed):
        return graph
    b = Builder(CANONICAL)
    values = {x: b.input(x.type) for x in graph.inputs}
    for node in graph.nodes:
        b.source, inputs = node.source, [values[x] for x in node.inputs]
        if window := narrowed.get(node):
            for n, axis in enumerate(_operand_axes(node, window.axis) or ()):
                if axis is not None and node.inputs[n] not in narrowed:
                    inputs[n] = sliced(b, inputs[n], axis, window.start, window.size)
            shape = replaced(node.shape, window.axis, window.size)
            values[node] = b.remake(
                node, *inputs, **({"shape": shape} if node.op is ops.reshape else {})
            )
        elif inputs and node.inputs[0] in narrowed:
            values[node] = inputs[0]  # the slice that asked for the window
        else:
            values[node] = b.make(node.op, inputs, node.attrs, node.result)
    return b.finish(values[output] for output in graph.outputs)
