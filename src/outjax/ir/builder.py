"""Building graphs, with value numbering and rewrite rules applied as each node is made."""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from outjax.errors import Source
from outjax.ir.graph import CONSTANT, INPUT, PACK, PART, Data, Graph, Node, Op, Trait
from outjax.ir.types import Type

# Returns what replaces the node, built with the builder, or None to leave it.
Rule: TypeAlias = Callable[["Builder", Node], Node | Sequence[Node] | None]


class Rewrites:
    """Rules indexed by the op at their root, tried in the order they were added."""

    def __init__(self, entries: Iterable[tuple[Op | Trait, Rule]] = ()) -> None:
        self._entries = list(entries)
        self._by_op: dict[Op, list[Rule]] = {}

    def on(self, *roots: Op | Trait) -> Callable[[Rule], Rule]:
        """Decorator: try a rule on these ops, and on every op with one of these traits."""

        def add(rule: Rule) -> Rule:
            self._entries += [(root, rule) for root in roots]
            self._by_op.clear()
            return rule

        return add

    def __add__(self, other: "Rewrites") -> "Rewrites":
        return Rewrites(self._entries + other._entries)

    def __getitem__(self, op: Op) -> list[Rule]:
        if op not in self._by_op:
            matching = [
                rule
                for root, rule in self._entries
                if root is op or (isinstance(root, Trait) and op.has(root))
            ]
            self._by_op[op] = list(dict.fromkeys(matching))
        return self._by_op[op]

    def first_match(self, builder: "Builder", node: Node) -> Node | Sequence[Node] | None:
        """All the rules as one."""
        for rule in self[node.op]:
            replacement = rule(builder, node)
            if replacement is not None and replacement is not node:
                return replacement
        return None


def _identity(op: Op, inputs: tuple[Node, ...], attrs: Mapping[str, Any]) -> tuple:
    if op.has(Trait.COMMUTATIVE) and id(inputs[0]) > id(inputs[1]):
        inputs = inputs[::-1]
    return (op, inputs, frozenset(attrs.items())) if attrs else (op, inputs)


class Builder:
    """Makes the nodes of one region. `builder(op, *operands, **attrs)` adds one."""

    def __init__(self, rewrites: Rewrites | None = None, source: Source | None = None) -> None:
        self.rewrites = rewrites or Rewrites()
        self.source = source
        self.inputs: list[Node] = []
        self._made: dict[tuple, Node] = {}
        self._uses: dict[Node, int] = defaultdict(int)

    def input(self, type: Type) -> Node:
        self.inputs.append(Node(INPUT, (), {"index": len(self.inputs)}, type))
        return self.inputs[-1]

    def finish(self, outputs: Iterable[Node]) -> Graph:
        return Graph(self.inputs, tuple(outputs))

    def constant(self, value: Any, dtype: Any = None) -> Node:
        array = np.asarray(value)
        if dtype is not None and array.dtype != dtype:
            with np.errstate(all="ignore"):
                array = array.astype(dtype)
        return self.make(CONSTANT, (), {"value": Data(array)})

    def __call__(self, op: Op, /, *operands: Any, **attrs: Any) -> Node:
        """Operands that are not nodes become constants of the data operands' dtype."""
        if not all(isinstance(x, Node) for x in operands):
            data = (x for i, x in enumerate(operands) if i not in op.controls)
            dtype = next(x.dtype for x in data if isinstance(x, Node))
            operands = tuple(
                x if isinstance(x, Node) else self.constant(x, dtype) for x in operands
            )
        return self.make(op, operands, attrs)

    def make(
        self,
        op: Op,
        inputs: Sequence[Node],
        attrs: Mapping[str, Any],
        result: Type | list[Type] | None = None,
    ) -> Node:
        """The node for this op, or what the rules turn it into. `result` spares inference."""
        inputs = tuple(inputs)
        if op.has(Trait.COMMUTATIVE) and inputs[0].op is CONSTANT:
            inputs = inputs[::-1]  # rules look for constants on the right
        if op is PART:
            if inputs[0].op is PACK:
                return inputs[0].inputs[attrs["index"]]
            result = inputs[0].types[attrs["index"]]
        identity = _identity(op, inputs, attrs)
        if known := self._made.get(identity):
            return known
        if result is None:
            result = op.result_type([x.type for x in inputs], attrs)
        return self._settle(identity, Node(op, inputs, attrs, result, self.source))

    def _settle(self, identity: tuple, node: Node) -> Node:
        # Entered first, so that a rule that rebuilds its own root gets the root back.
        self._made[identity] = node
        if (replacement := self.rewrites.first_match(self, node)) is not None:
            self._made[identity] = self.replacing(node, replacement)
        return self._made[identity]

    def replacing(self, node: Node, replacement: Node | Sequence[Node]) -> Node:
        """`replacement` as one node with exactly the results of `node`."""
        if not isinstance(replacement, Node):
            single = node.type is not None
            replacement = replacement[0] if single else self.make(PACK, replacement, {})
        assert replacement.types == node.types, f"{node} was rewritten to {replacement}"
        return replacement

    def remake(self, node: Node, *inputs: Node, **attrs: Any) -> Node:
        """The same op on other operands, or with some attributes changed."""
        return self.make(node.op, inputs or node.inputs, {**node.attrs, **attrs})

    def parts(self, node: Node) -> list[Node]:
        """The results of a node, however many it has."""
        if node.type is not None:
            return [node]
        return [self.make(PART, (node,), {"index": index}) for index in range(len(node.types))]

    def inline(self, graph: Graph, arguments: Sequence[Node]) -> list[Node]:
        """Copy a graph's nodes here. Those without a source line take the current one."""
        values = dict(zip(graph.inputs, arguments, strict=True))
        outer = self.source
        for node in graph.nodes:
            self.source = node.source or outer
            operands = [values[x] for x in node.inputs]
            values[node] = self.make(node.op, operands, node.attrs, node.result)
        self.source = outer
        return [values[output] for output in graph.outputs]

    def region(self, types: Iterable[Type], body: Callable[..., Iterable[Node]]) -> Graph:
        """A region under the same rules; `body(builder, *inputs)` gives its outputs."""
        inner = Builder(self.rewrites, self.source)
        return inner.finish(body(inner, *[inner.input(type) for type in types]))

    def exists(self, op: Op, *inputs: Node, **attrs: Any) -> bool:
        return _identity(op, inputs, attrs) in self._made

    def is_shared(self, node: Node) -> bool:
        """Whether the node had several readers in the graph being rewritten.

        A guide to profit only: no rule's correctness may rest on it.
        """
        return self._uses.get(node, 1) > 1

    def _note_uses(self, node: Node, count: int) -> None:
        self._uses[node] += count
        # Moving a reshape or transpose exposes its operand to the same readers.
        while count > 1 and node.op.name in ("reshape", "transpose"):
            node = node.inputs[0]
            self._uses[node] = max(self._uses[node], count)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Passes make many objects and few cycles, and collecting among them is not linear in time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _visited(builder: Builder, node: Node, op: Op, visit: Rule) -> Node:
    """The rules may have moved a transpose or reshape past the op, so look beneath those."""
    if node.op is op:
        replacement = visit(builder, node)
        return node if replacement is None else builder.replacing(node, replacement)
    if node.op.name not in ("reshape", "transpose", "broadcast"):
        return node
    inner = _visited(builder, node.inputs[0], op, visit)
    return node if inner is node.inputs[0] else builder.remake(node, inner)


def rewrite(
    graph: Graph,
    rewrites: Rewrites,
    visit: Rule | Mapping[Node, Rule] | None = None,
    *,
    settled: bool = False,
) -> Graph:
    """Rebuild a graph and its regions under `rewrites`, in one sweep.

    `visit` is tried once on each rebuilt node, and not on what it returns; a mapping gives the rule
    for each old node that has one. `settled` says that the graph is already rewritten, so the rules
    need see only nodes that `visit` disturbs.
    """
    builder = Builder(rewrites)
    builder.inputs = list(graph.inputs)
    values = {node: node for node in graph.inputs}
    uses = graph.uses
    for node in graph.inputs:
        builder._note_uses(node, uses[node])
    for old in graph.nodes:
        builder.source = old.source
        inputs = tuple([values[x] for x in old.inputs])
        attrs = old.attrs
        if attrs and (regions := old.regions):
            rebuilt = {
                name: rewrite(region, rewrites, visit, settled=settled)
                for name, region in regions.items()
            }
            attrs = attrs if rebuilt == regions else {**attrs, **rebuilt}
        if inputs != old.inputs or attrs is not old.attrs:
            new = builder.make(old.op, inputs, attrs, old.result)
        elif (identity := _identity(old.op, inputs, attrs)) in builder._made:
            new = builder._made[identity]
        elif settled:
            new = builder._made[identity] = old
        else:
            new = builder._settle(identity, old)
        if rule := visit if callable(visit) else visit and visit.get(old):
            new = _visited(builder, new, old.op, rule)
        values[old] = new
        builder._note_uses(new, uses[old])
    outputs = tuple(values[output] for output in graph.outputs)
    return graph if outputs == graph.outputs else builder.finish(outputs)
