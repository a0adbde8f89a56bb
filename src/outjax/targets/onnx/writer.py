"""Collecting ONNX nodes for a graph. Rules speak to a `Writer`; `model` makes the protobuf."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from outjax.ir import CONSTANT, PART, Data, Dim, Graph, Node, Type, sizes
from outjax.ir.types import I64
from outjax.passes.legalise.support import Support
from outjax.passes.matching import constant_of
from outjax.passes.weights import is_widening

_SIZE_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "max": "Max",
    "min": "Min",
    "mod": "Mod",
}
_LARGEST_FILLED = 1 << 16


def element_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


@dataclass
class Call:
    """One ONNX node. An attribute may be a `Body`."""

    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attrs: dict[str, Any]
    name: str
    function: "Body | None" = None  # the definition, when the operator is the user's own


@dataclass
class Body:
    """A graph, subgraph or function. It may name constants, and the values of enclosing graphs."""

    inputs: Sequence[str]
    calls: list[Call]
    outputs: Sequence[str]


@dataclass
class Shared:
    """What all graphs of one file have in common."""

    support: Support
    opset: int
    for_cpu: bool = False  # allows the spellings that only ONNX Runtime's CPU kernels gain by
    constants: dict[Data, str] = field(default_factory=dict)
    types: dict[str, Type] = field(default_factory=dict)
    numbers: Any = field(default_factory=itertools.count)


class Writer:
    """`writer(operator, *inputs, **attrs)` adds a node. An input is a name or an IR node."""

    def __init__(self, shared: Shared, parent: "Writer | None" = None) -> None:
        self.shared, self.opset = shared, shared.opset
        self.calls: list[Call] = []
        self.graph = Graph((), ())
        self.outermost: Graph = parent.outermost if parent else self.graph
        self._label: str = parent._label if parent else "main"
        # Sizes are computed in the outermost graph: once, and never inside a loop.
        self._root: Writer = parent._root if parent else self
        self._variables: dict[str, Any] = {}
        self._values: dict[Node, Any] = {}
        self._made: dict[tuple, list[str]] = {}

    def fresh(self, kind: str, type: Type | None = None) -> str:
        name = f"{self._label}/{kind}_{next(self.shared.numbers)}"
        if type:
            self.shared.types[name] = type
        return name

    def several(self, operator: str, count: int, *inputs: Node | str, **attrs: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.value(x) for x in inputs]
        has_body = any(isinstance(value, Body) for value in attrs.values())
        key = (operator, count, *names, object() if has_body else repr(attrs))
        if key not in self._made:
            name = self.fresh(operator)
            self._made[key] = [f"{name}:{n}" for n in range(count)]
            self.calls.append(Call(operator, names, self._made[key], attrs, name))
        return self._made[key]

    def call(
        self, operator: str, function: Body, count: int, inputs: Sequence[Node], attrs: dict
    ) -> list[str]:
        name = self.fresh(operator)
        outputs = [f"{name}:{n}" for n in range(count)]
        self.calls.append(
            Call(operator, [*map(self.value, inputs)], outputs, attrs, name, function)
        )
        return outputs

    def __call__(self, operator: str, *inputs: Node | str, **attrs: Any) -> str:
        return self.several(operator, 1, *inputs, **attrs)[0]

    def value(self, node: Node) -> str:
        return self.constant(node.array) if node.op is CONSTANT else self._values[node]

    def constant(self, value: Any, dtype: Any = None) -> str:
        constants = self.shared.constants
        return constants.setdefault(Data(np.asarray(value, dtype)), f"constant/{len(constants)}")

    def filled(self, node: Node, shape: Sequence[Dim]) -> str:
        """A node, less leading unit axes, broadcast to a shape; a constant if it is a small one."""
        own = node.shape[max(0, node.rank - len(shape)) :]
        array = constant_of(node)
        if array is not None and sizes.is_static(shape) and np.prod(shape) <= _LARGEST_FILLED:
            return self.constant(np.broadcast_to(array.reshape(own), shape))
        name = self.value(node) if own == node.shape else self("Reshape", node, self.ints(own))
        return name if own == tuple(shape) else self("Expand", name, self.ints(shape))

    def transposed(self, node: Node, order: Sequence[int]) -> str:
        if node.op is CONSTANT:
            return self.constant(node.array.transpose(order))
        return self("Transpose", node, perm=order)

    def cast(self, x: Node | str, dtype: np.dtype) -> str:
        if isinstance(x, Node) and x.op is CONSTANT and not is_widening(x, dtype):
            return self.constant(x.array.astype(dtype))
        return self("Cast", x, to=element_type(dtype))

    def ints(self, values: Iterable[Dim]) -> str:
        """An int64 vector of fixed and free sizes."""
        root, pieces = self._root, []
        for is_free, run in itertools.groupby(values, sizes.is_symbolic):
            if is_free:
                pieces += [sizes.compute(size, root._variables, root._arithmetic) for size in run]
            else:
                pieces.append(self.constant(list(run), I64))
        if len(pieces) > 1:
            return root("Concat", *pieces, axis=0)
        return pieces[0] if pieces else self.constant([], I64)

    def size(self, value: Dim) -> str:
        """An int64 scalar."""
        if not sizes.is_symbolic(value):
            return self.constant(value, I64)
        return self._root("Squeeze", self.ints([value]), self.ints([0]))

    def _arithmetic(self, name: str, left: Any, right: Any) -> str:
        left, right = (self.constant([x], I64) if isinstance(x, int) else x for x in (left, right))
        if name == "floordiv":  # Div truncates, and Mod takes the divisor's sign
            return self("Div", self("Sub", left, self("Mod", left, right)), right)
        return self(_SIZE_OPERATORS[name], left, right)

    def measure_sizes(self, names: Sequence[str], types: Sequence[Type]) -> None:
        def measure(index: int, axis: int) -> str:
            if self.opset < 15:
                return self("Gather", self("Shape", names[index]), self.ints([axis]), axis=0)
            return self("Shape", names[index], start=axis, end=axis + 1)

        self._variables = sizes.bind([type.shape for type in types], measure, self._arithmetic)

    @contextlib.contextmanager
    def binding(self, variable: str, size: str) -> Iterator[None]:
        """Meanwhile the free size has this value, and sizes are computed in this graph."""
        outer = self._root, self._variables
        self._root, self._variables = self, {**self._root._variables, variable: size}
        yield
        self._root, self._variables = outer

    def emit(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        """Write a graph's nodes here, and give the names of its outputs."""
        outer = self.graph, self._values, self._label
        self.graph, self._values = graph, dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if node.op is CONSTANT:
                continue
            if node.source:
                self._label = node.source.label
            if node.op is PART:
                result = self._values[node.inputs[0]][node.attrs["index"]]
            else:
                emit = self.shared.support.emitter(node)
                assert emit, f"{node} was not legalised"
                result = emit(self, node)
            self._values[node] = result
            if node.type:
                self.shared.types.setdefault(result, node.type)
        outputs = [self.value(output) for output in graph.outputs]
        self.graph, self._values, self._label = outer
        return outputs

    def nested(self) -> "Writer":
        return Writer(self.shared, self)

    def finish(self, inputs: Sequence[str], outputs: Sequence[str], types: Sequence[Type]) -> Body:
        """Each output is made by a node of this graph, and is not any other output."""
        free = {name for call in self.calls for name in call.outputs}
        distinct = []
        for output, type in zip(outputs, types, strict=True):
            if output not in free:
                copy = self.fresh("Identity")
                self.calls.append(Call("Identity", [output], [f"{copy}:0"], {}, copy))
                output = f"{copy}:0"
            free.discard(output)
            self.shared.types[output] = type
            distinct.append(output)
        return Body(inputs, self.calls, distinct)


def standalone(shared: Shared, graph: Graph, names: Sequence[str]) -> Body:
    """A graph that sees no enclosing one, and so measures its own free sizes."""
    writer = Writer(shared)
    writer.outermost = graph
    types = [x.type for x in graph.inputs]
    shared.types.update(zip(names, types))
    writer.measure_sizes(names, types)
    return writer.finish(names, writer.emit(graph, names), [y.type for y in graph.outputs])
