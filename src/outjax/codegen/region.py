"""Writing the nodes of one graph: which arrays are fused, which stored, and which overwritten."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from outjax.codegen import loops
from outjax.codegen.arrays import Array, Formula, Layout, Leaf, Reader, reads, repeated
from outjax.codegen.assembly import Register
from outjax.codegen.memory import Buffer, Memory
from outjax.ir import CONSTANT, PART, Graph, Node, Trait, Type
from outjax.passes.legalise.support import Support

_DEEPEST_FORMULA = 100


def _shared_between_loops(graph: Graph) -> set[Node]:
    """Nodes that would be computed more than once if they were fused into their readers."""
    readers: dict[Node, set[Node]] = defaultdict(set)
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


class Region:
    """An emitter is called as `emit(region, node, *arrays)` and returns the node's arrays."""

    def __init__(self, support: Support, memory: Memory, writable: Sequence[Any] = ()) -> None:
        self.support, self.memory, self.code = support, memory, memory.code
        self._writable: set[Buffer] = set(writable)
        self._live: dict[Node, Any] = {}
        self._unread: Counter[Node] = Counter()

    def inner(self, writable: Sequence[Any] = ()) -> "Region":
        return Region(self.support, self.memory, writable)

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        self._unread = graph.uses.copy()
        self._live = {x: array for x, array in zip(graph.inputs, arguments) if self._unread[x]}
        shared = _shared_between_loops(graph)
        for node in graph.nodes:
            operands = [self._live[x] for x in node.inputs]
            for x in set(node.inputs):
                self._unread[x] -= 1
                if not self._unread[x]:
                    del self._live[x]
            result = self._emit(node, operands)
            if isinstance(result, Formula) and (
                node in shared or result.depth > _DEEPEST_FORMULA or node.size == 1
            ):
                result = self.stored(result)
            self._live[node] = result
        return [self._live[output] for output in graph.outputs]

    def _emit(self, node: Node, operands: list[Any]) -> Any:
        if node.op is PART:
            return self._take_part(node, operands[0])
        if node.type is not None and node.size == 0:
            return self.zeros(node.type)
        if node.op is not CONSTANT:
            return self.support.emitter(node)(self, node, *operands)  # type: ignore[misc]
        if node.size == 1:
            return repeated(self.code.constant(node.array.reshape(()), node.dtype), node.shape)
        return Leaf(self.memory.constant(node.array), node.dtype, Layout.dense(node.shape))

    def _take_part(self, node: Node, results: list[Any]) -> Array:
        """A result is taken once, so that it lives no longer than the node that takes it."""
        array, results[node.attrs["index"]] = results[node.attrs["index"]], None
        return array

    def zeros(self, type: Type) -> Leaf:
        return repeated(self.code.constant(0, type.dtype), type.shape)

    def allocate(self, type: Type) -> Leaf:
        buffer = self.memory.allocate(type.size * type.dtype.itemsize)
        self._writable.add(buffer)
        return Leaf(buffer, type.dtype, Layout.dense(type.shape))

    def copy(self, array: Array) -> Leaf:
        target = self.allocate(Type.of(array))
        loops.store(self.code, target, array)
        return target

    def scalar(self, array: Array) -> Register:
        """The first element."""
        return Reader(self.code)(array)

    def detached(self, array: Array) -> Leaf:
        """The array's present value, whatever happens to the buffers that it reads."""
        if math.prod(array.shape) == 1:
            return repeated(self.scalar(array), array.shape)
        return self.copy(array)

    def stored(self, array: Array) -> Leaf:
        """The array in a form that is cheap to read many times."""
        return array if isinstance(array, Leaf) else self.detached(array)

    def claim(self, array: Array, others: Sequence[Array] = ()) -> tuple[Leaf, list[Array]]:
        """A buffer with the array's value that may be overwritten, and `others` made safe from it.

        That is the array's own buffer, unless copying what still reads it would cost more.
        """
        if not (
            isinstance(array, Leaf) and array.is_whole_buffer and array.source in self._writable
        ):
            return self.copy(array), list(others)
        live = [x for v in self._live.values() for x in (v if isinstance(v, list) else [v]) if x]
        dependants = dict.fromkeys(x for x in (*others, *live) if reads(x, array.source))
        if sum(math.prod(x.shape) for x in dependants) >= math.prod(array.shape):
            return self.copy(array), list(others)
        saved = {x: self.detached(x) for x in dependants}
        for node, value in self._live.items():
            if isinstance(value, list):
                value[:] = [saved.get(x, x) for x in value]
            else:
                self._live[node] = saved.get(value, value)
        return array, [saved.get(x, x) for x in others]
