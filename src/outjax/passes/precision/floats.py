"""Computing a graph's floats in another dtype, with casts only where two dtypes meet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from outjax import ops
from outjax.frontend import expand
from outjax.ir import CONSTANT, PART, Builder, Data, Graph, Node, Rewrites, Trait
from outjax.passes.analysis import follows_layer
from outjax.passes.simplify import CANONICAL, sweep
from outjax.passes.weights import Oriented, is_widening

CONTROL = (ops.cond, ops.while_loop, ops.scan, ops.composite)
_NEED_DIGITS = (ops.sin, ops.cos, ops.tan, ops.floor, ops.ceil, ops.rem, ops.to_integer)


def converter() -> Callable[[np.ndarray, np.dtype], np.ndarray]:
    """`astype`, which gives views of one array for views of one array."""
    made: dict[tuple[Data, np.dtype], np.ndarray] = {}

    def convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if array.dtype == dtype:
            return array
        oriented = Oriented.of(array)
        if (key := (oriented.base, dtype)) not in made:
            with np.errstate(all="ignore"):
                made[key] = oriented.base.array.astype(dtype)
        return oriented.view(made[key])

    return convert


@dataclass(frozen=True)
class Recasting:
    """`dtypes` says what becomes of each dtype, but for the nodes that `keeps` holds of."""

    dtypes: Mapping[np.dtype, np.dtype]
    convert: Callable[[np.ndarray, np.dtype], np.ndarray]
    keeps: Callable[[Node], bool] = lambda node: False

    def graph(self, graph: Graph, *, with_ports: bool) -> Graph:
        inputs, outputs = (
            [self.dtypes.get(x.dtype, x.dtype) if with_ports else x.dtype for x in ports]
            for ports in (graph.inputs, graph.outputs)
        )
        return self._region(graph, inputs, outputs)

    def _region(
        self, graph: Graph, inputs: Sequence[np.dtype], outputs: Sequence[np.dtype]
    ) -> Graph:
        b = Builder(CANONICAL)
        values = {x: b.input(x.type.with_dtype(dtype)) for x, dtype in zip(graph.inputs, inputs)}

        def read(x: Node, dtype: np.dtype | None) -> Node:
            """A cast between dtypes that change is left out, and a constant converted at once."""
            while self._is_idle_cast(x):
                x = x.inputs[0]
            if dtype and x.dtype not in self.dtypes and is_widening(x, dtype):
                return b(ops.convert, b.constant(x.array), dtype=dtype)
            if x.op is CONSTANT:
                return b.constant(self.convert(x.array, dtype or x.dtype))
            if x.op is ops.broadcast:
                return b.remake(x, read(x.inputs[0], dtype))
            return b(ops.convert, values[x], dtype=dtype) if dtype else values[x]

        for node in graph.nodes:
            b.source = node.source
            if node.op is PART:
                values[node] = b.make(PART, [values[node.inputs[0]]], node.attrs)
            elif node.op in CONTROL:
                values[node] = self._control(b, node, read)
            elif node.op not in (CONSTANT, ops.broadcast) and not self._is_idle_cast(node):
                values[node] = self._op(b, node, read)
        return b.finish(read(y, dtype) for y, dtype in zip(graph.outputs, outputs, strict=True))

    def _is_idle_cast(self, node: Node) -> bool:
        if node.op is not ops.convert or node.dtype.kind == "c" or node.data_dtype.kind == "c":
            return False
        changing = {*self.dtypes, *self.dtypes.values()}
        return node.dtype in changing and node.data_dtype in changing

    def _op(self, b: Builder, node: Node, read: Callable[..., Node]) -> Node:
        is_fixed = node.op.has(Trait.BIT_LEVEL) or node.regions or "types" in node.attrs
        if is_fixed or self.keeps(node):
            inputs = [read(x, x.dtype) for x in node.inputs]
            return b.make(node.op, inputs, node.attrs, node.result)
        inputs = [read(x, self.dtypes.get(x.dtype, x.dtype)) for x in node.inputs]
        attrs = dict(node.attrs)
        if attrs.get("dtype") in self.dtypes and node.op is not ops.round_to:
            attrs["dtype"] = self.dtypes[attrs["dtype"]]
        is_same = attrs == node.attrs and [x.type for x in inputs] == [x.type for x in node.inputs]
        return b.make(node.op, inputs, attrs, node.result if is_same else None)

    def _shared(self, *nodes: Node) -> np.dtype:
        """The dtype of values that are copies of each other across a region's edge."""
        dtype = nodes[0].dtype
        return dtype if any(map(self.keeps, nodes)) else self.dtypes.get(dtype, dtype)

    def _control(self, b: Builder, node: Node, read: Callable[..., Node]) -> Node:
        regions, flags = node.regions, int(node.op is ops.cond)
        bodies = [region for name, region in regions.items() if name != "condition"]
        results = list(zip(*(body.outputs for body in bodies)))
        copies = list(zip(node.inputs[flags:], *(region.inputs for region in regions.values())))
        carried = len(results) if node.op is ops.while_loop else node.attrs.get("carries", 0)
        for n in range(carried):
            copies[n] = results[n] = (*copies[n], *results[n])
        inputs, outputs = ([self._shared(*each) for each in side] for side in (copies, results))
        rebuilt = {
            name: self._region(region, inputs, outputs if region in bodies else [np.dtype(bool)])
            for name, region in regions.items()
        }
        dtypes = [np.dtype(bool)] * flags + inputs
        return b.make(node.op, [*map(read, node.inputs, dtypes)], {**node.attrs, **rebuilt})


def regions_of(graph: Graph) -> list[Graph]:
    """The graph, and the bodies of its loops and branches."""
    bodies = (body for node in graph.walk() if node.op in CONTROL for body in node.regions.values())
    return [graph, *dict.fromkeys(bodies)]


def needing_digits(graph: Graph) -> set[Node]:
    """What angles and indices are worked out from, such as positions and their frequencies."""
    roots = [x for x in graph.walk() if x.op in _NEED_DIGITS and not follows_layer(x)]
    return set(Graph((), roots).nodes)


def expanded(graph: Graph, is_chosen: Callable[[Node], bool]) -> Graph:
    """With the chosen high-level ops replaced by their definitions."""

    def rule(b: Builder, node: Node) -> list[Node] | None:
        if node.op.definition is None or not is_chosen(node):
            return None
        return expand(b, node.op.definition, *node.inputs, **node.attrs)

    return sweep(graph, Rewrites([(Trait.HIGH_LEVEL, rule)]))
