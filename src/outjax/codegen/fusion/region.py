"""Turning the nodes of one graph into steps."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Counter, Expr, Layout, View
from outjax.codegen.kernels import Carry, Map, Step
from outjax.codegen.loops.ir import Buffer, Storage
from outjax.codegen.machine import LINE_BYTES, Machine
from outjax.errors import Problem
from outjax.ir import CONSTANT, PART, Data, Graph, Node, Trait, Type
from outjax.ir.sizes import estimated_size, surely_le
from outjax.passes.legalise.support import Support

_DEEPEST_EXPR = 40
_HEAVIEST_EXPR = 300
# Copying one of these is cheaper than finding out who still reads it.
_SMALL = 4
_UPDATES = (ops.dynamic_update_slice, ops.scatter_rows)
_SLICES = (ops.strided_slice, ops.dynamic_slice, ops.lookup)
_FEWEST_CARRIED = 1 << 12


def _shared_between_loops(graph: Graph) -> set[Node]:
    """Nodes that would be computed more than once if they were fused into their readers."""
    readers: dict[Node, set[Node]] = collections.defaultdict(set)
    shared = set(graph.outputs)
    for node in reversed(graph.nodes):
        if len(readers[node]) > 1:
            shared.add(node)
        joins_reader = node not in shared and all(
            x.op.has(Trait.ELEMENTWISE) and x.shape == node.shape for x in readers[node]
        )
        fused = node.op.has(Trait.ELEMENTWISE) and joins_reader
        for operand in node.inputs:
            readers[operand] |= readers[node] if fused else {node}
    return {node for node in shared if graph.uses[node] > 1}


def _reads_before_updates(graph: Graph) -> list[Node]:
    """The nodes, with slices taken before their array is updated, so that it can be in place."""
    if not any(node.op in _UPDATES for node in graph.nodes):
        return graph.nodes
    last_update = dict.fromkeys(graph.inputs, -1)  # the place of the last that each depends on
    for n, node in enumerate(graph.nodes):
        earlier = max((last_update[x] for x in node.inputs), default=-1)
        last_update[node] = n if node.op in _UPDATES else earlier
    order: list[Node] = []
    for n, node in enumerate(graph.nodes):
        others = graph.readers[node.inputs[0]] if node.op in _UPDATES else ()
        order += [x for x in others if x.op in _SLICES and last_update[x] < n]
        order.append(node)
    return Graph(graph.inputs, order).nodes


def _is_last_update(node: Node, graph: Graph) -> bool:
    """Once all else has read the old value, an update can be made in place."""
    return node.op is ops.dynamic_update_slice and not graph.readers[node]


def _is_whole_input(x: Array, target: View) -> bool:
    is_input = isinstance(x, View) and x.is_whole_buffer and x.buffer.storage is Storage.INPUT
    return is_input and target.is_whole_buffer and estimated_size(x.shape) >= _FEWEST_CARRIED


@dataclass
class Context:
    """What all regions of all the functions of one output share."""

    support: Support
    machine: Machine
    weights: dict[Data, Buffer] = field(default_factory=dict)
    derived: dict[tuple, Data] = field(default_factory=dict)  # from other weights
    failures: list[Problem] = field(default_factory=list)  # the first has the code 1


class Region:
    """A rule is `rule(region, node, *arrays)`: it adds steps, and gives the node's arrays."""

    def __init__(
        self, context: Context, writable: Sequence[Buffer] = (), worker: Counter | None = None
    ) -> None:
        self.context, self.worker = context, worker
        self.steps: list[Step] = []
        self.graph = Graph((), ())
        self._writable = set(writable)
        self._live: dict[Node, Any] = {}

    def inner(self, writable: Sequence[Buffer] = (), worker: Counter | None = None) -> "Region":
        return Region(self.context, writable, worker or self.worker)

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        self.graph, unread = graph, graph.uses.copy()
        self._live = {x: array for x, array in zip(graph.inputs, arguments) if unread[x]}
        shared = _shared_between_loops(graph)
        for node in sorted(_reads_before_updates(graph), key=lambda x: _is_last_update(x, graph)):
            operands = [self._live[x] for x in node.inputs]
            for x in set(node.inputs):
                unread[x] -= 1
                if not unread[x]:
                    del self._live[x]
            result = self._emit(node, operands)
            if isinstance(result, Expr) and (
                node in shared or result.depth > _DEEPEST_EXPR or result.weight > _HEAVIEST_EXPR
            ):
                result = self.copy(result)
            self._live[node] = result
        return [self._live[output] for output in graph.outputs]

    def _emit(self, node: Node, operands: list[Any]) -> Any:
        if node.op is PART:
            # A result is taken once, so that it lives no longer than the node that takes it.
            [results], index = operands, node.attrs["index"]
            array, results[index] = results[index], None
            return array
        if node.type is not None and 0 in node.shape:
            return arrays.filled(0, node.dtype, node.shape)
        if node.op is CONSTANT:
            return self.constant(node.attrs["value"])
        rule = self.context.support.emitter(node)
        assert rule, f"{node} was not legalised"
        return rule(self, node, *operands)

    def constant(self, data: Data) -> View:
        array, weights = data.array, self.context.weights
        if array.size == 1:
            return arrays.filled(array.reshape(()), array.dtype, array.shape)
        if data not in weights:
            weights[data] = Buffer(array.dtype, array.size, Storage.WEIGHT, array)
        return View.of(weights[data], array.shape)

    def allocate(self, type: Type) -> View:
        if self.worker is None:
            buffer = Buffer(type.dtype, type.size)
            self._writable.add(buffer)
            return View.of(buffer, type.shape)
        line = LINE_BYTES // type.dtype.itemsize
        share = (type.size + line - 1) // line * line
        buffer = Buffer(type.dtype, share * self.context.machine.workers)
        layout = Layout.dense(type.shape)._replace(terms=((self.worker, share),))
        return View(buffer, type.dtype, layout)

    def store(self, target: View, value: Array) -> None:
        if 0 not in target.shape:
            self.steps.append((Carry if _is_whole_input(value, target) else Map)(target, value))

    def copy(self, array: Array) -> View:
        """The array's present value, whatever happens to the buffers that it reads."""
        target = self.allocate(Type(array.shape, array.dtype))
        self.store(target, array)
        return target

    def materialise(self, array: Array) -> View:
        """The array in a form that is cheap to read many times."""
        return array if isinstance(array, View) else self.copy(array)

    def reshaped(self, array: Array, shape: Sequence[Any]) -> Array:
        if arrays.can_reshape(array, shape):
            return arrays.reshape(array, shape)
        result = self.allocate(Type(tuple(shape), array.dtype))
        dense = result.layout.with_axes(*Layout.dense(array.shape)[:2])
        self.store(View(result.source, result.dtype, dense), array)
        return result

    def broadcast(self, array: Array, shape: Sequence[Any]) -> Array:
        """An expression is stored first, rather than computed again for each repeat."""
        if array.shape == tuple(shape):
            return array
        repeats = math.prod(shape) != math.prod(array.shape)
        return arrays.broadcast(self.materialise(array) if repeats else array, shape)

    def claim(self, array: Array, others: Sequence[Array] = ()) -> tuple[View, list[Array]]:
        """A buffer with the array's value that may be overwritten, and `others` made safe from it.

        That is the array's own buffer, unless copying what still reads it would cost more.
        """
        is_own = (
            isinstance(array, View) and array.is_whole_buffer and array.source in self._writable
        )
        if not is_own or surely_le(math.prod(array.shape), _SMALL):
            return self.copy(array), list(others)
        assert isinstance(array, View)
        live = [x for v in self._live.values() for x in (v if isinstance(v, list) else [v]) if x]
        dependants = dict.fromkeys(x for x in (*others, *live) if arrays.reads(x, array.source))
        if sum(estimated_size(x.shape) for x in dependants) >= estimated_size(array.shape):
            return self.copy(array), list(others)
        saved = {x: self.copy(x) for x in dependants}
        for node, value in self._live.items() if saved else ():
            if isinstance(value, list):
                value[:] = [saved.get(x, x) for x in value]
            else:
                self._live[node] = saved.get(value, value)
        return array, [saved.get(x, x) for x in others]
