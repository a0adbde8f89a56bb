"""From a legal graph to a subgraph of builtins."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from outjax import ops
from outjax.errors import Source
from outjax.ir import CONSTANT, INPUT, PART, Data, Dim, Graph, Node, Shape, Type, sizes
from outjax.ir.types import I32, broadcast_shapes
from outjax.passes.legalise.support import Support
from outjax.targets.tflite.model import Operator, Scaling, Subgraph, Tensor

# An array becomes a constant, and None an operand that is left out.
Operand: TypeAlias = Node | Tensor | np.ndarray | np.generic | None

SIZE = Type((1,), I32)
_MOVE = ("RESHAPE", "TRANSPOSE", "SLICE")  # their result keeps a quantised operand's scaling
_SIZE_ARITHMETIC = {
    "add": "ADD",
    "sub": "SUB",
    "mul": "MUL",
    "floordiv": "FLOOR_DIV",
    "mod": "FLOOR_MOD",
    "max": "MAXIMUM",
    "min": "MINIMUM",
}


def _scale_inputs(graph: Graph, tensors: Sequence[Tensor]) -> None:
    """An integer input stands for floats if it is dequantised, at once or after being moved."""
    for node in (x for x in graph.nodes if x.op is ops.dequantize and x.attrs["fused"]):
        x, scale, zero_point = node.inputs
        while x.op in (ops.reshape, ops.transpose):
            x = x.inputs[0]
        if x.op is INPUT:
            tensors[graph.inputs.index(x)].scaling = Scaling.of(scale.array, zero_point.array)


class Writer:
    """Collects the operators of one subgraph. A rule is `rule(writer, node)`, giving tensors.

    Equal operators are written once, and those that no output needs are dropped, so a rule may
    replace what an earlier rule wrote.
    """

    def __init__(self, graph: Graph, support: Support, default_sizes: dict[str, int]) -> None:
        self.graph, self.support, self.default_sizes = graph, support, default_sizes
        self.inputs = [Tensor(node.type) for node in graph.inputs]
        _scale_inputs(graph, self.inputs)
        self.variables: dict[str, Tensor] = {}
        self.source: Source | None = None
        self._results = {node: [tensor] for node, tensor in zip(graph.inputs, self.inputs)}
        self._constants: dict[Data, Tensor] = {}
        self._operators: dict[Any, Operator] = {}
        self._origins: dict[Operator, Node | None] = {}
        self._node: Node | None = None

    def tensor(self, operand: Operand) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, Node) and operand.op is not CONSTANT:
            return self._results[operand][0]
        data = operand.attrs["value"] if isinstance(operand, Node) else Data(np.asarray(operand))
        if data not in self._constants:
            self._constants[data] = Tensor(Type.of(data.array), data)
        return self._constants[data]

    def multiple(
        self, name: str, /, operands: Iterable[Operand], results: Sequence[Type], **options: Any
    ) -> Sequence[Tensor]:
        """Write a builtin that has any number of results. The option `scaling` is theirs."""
        inputs = tuple(None if x is None else self.tensor(x) for x in operands)
        key = (name, inputs, tuple(results), *options.items())
        if key not in self._operators:
            scaling = options.pop("scaling", None)
            operator = self._add(key, name, inputs, results, options)
            for y in operator.outputs if scaling else ():
                y.scaling = scaling
            self._origins[operator] = self._node
        return self._operators[key].outputs

    def _add(
        self, key: Any, name: str, inputs: Sequence[Any], results: Sequence[Type], options: dict
    ) -> Operator:
        operator = self._operators[key] = Operator(name, inputs, (), options, self.source)
        scaling = inputs[0].scaling if name in _MOVE and inputs[0] else None
        operator.outputs = [Tensor(type, producer=operator, scaling=scaling) for type in results]
        return operator

    def builtin(
        self, name: str, /, operands: Iterable[Operand], result: Type, **options: Any
    ) -> Tensor:
        return self.multiple(name, operands, [result], **options)[0]

    def elementwise(self, name: str, *operands: Any, **options: Any) -> Tensor:
        """A builtin whose result has its operands' dtype. Python numbers take that dtype too."""
        dtype = next(x.dtype for x in operands if hasattr(x, "dtype"))
        inputs = [self.tensor(x if hasattr(x, "dtype") else dtype.type(x)) for x in operands]
        shape = broadcast_shapes(*(x.shape for x in inputs))
        return self.builtin(name, inputs, Type(shape, dtype), **options)

    def own_producer(self, node: Node, step: Tensor | None = None) -> Operator | None:
        """The operator that gives a node, or a step towards it, if the node has just one reader."""
        producer = (step or self.tensor(node)).producer
        if producer and self._origins[producer] is node and self.graph.uses[node] == 1:
            return producer
        return None

    def size(self, size: Dim) -> Tensor:
        """A size as an `int32[1]`."""
        return self._as_size(sizes.compute(size, self.variables, self._size_arithmetic))

    def sizes(self, shape: Iterable[Dim]) -> Tensor:
        """Sizes as an int32 vector, constant where none is free."""
        shape = tuple(shape)
        if sizes.is_static(shape):
            return self.tensor(np.array(shape, I32))
        if len(shape) == 1:
            return self.size(shape[0])
        parts = [self.size(size) for size in shape]
        return self.builtin("CONCATENATION", parts, Type((len(shape),), I32), axis=0)

    def _as_size(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else self.tensor(np.array([value], I32))

    def _size_arithmetic(self, name: str, left: Any, right: Any) -> Tensor:
        return self.builtin(_SIZE_ARITHMETIC[name], map(self._as_size, (left, right)), SIZE)

    def _measure(self, index: int, axis: int) -> Tensor:
        x = self.inputs[index]
        shape = self.builtin("SHAPE", [x], Type((len(x.shape),), I32), out_type=I32)
        return self.builtin("STRIDED_SLICE", [shape, *map(self.size, (axis, axis + 1, 1))], SIZE)

    def _new_shape(self, shape: Shape) -> Tensor:
        """RESHAPE infers one size, and XNNPACK takes it only when its shape is constant."""
        free = [axis for axis, size in enumerate(shape) if sizes.is_symbolic(size)]
        if len(free) == 1 and 0 not in shape:
            return self.sizes(-1 if axis in free else size for axis, size in enumerate(shape))
        return self.sizes(shape)

    def _reshaping(self, x: Tensor, shape: Shape) -> tuple[list[Tensor], dict[str, Any]]:
        """A scalar's shape is an option, since the GPU accelerator fails on an empty operand."""
        return ([x, self._new_shape(shape)], {}) if shape else ([x], {"new_shape": ()})

    def reshape(self, operand: Operand, shape: Iterable[Dim]) -> Tensor:
        x, shape = self.tensor(operand), tuple(shape)
        if x.shape != shape and x.producer and x.producer.name == "RESHAPE":
            x = x.producer.operands[0]
        if x.shape == shape:
            return x
        if x.data:
            return self.tensor(x.data.array.reshape(shape))
        operands, options = self._reshaping(x, shape)
        return self.builtin("RESHAPE", operands, x.type.with_shape(shape), **options)

    def transpose(self, operand: Operand, order: Sequence[int]) -> Tensor:
        x = self.tensor(operand)
        if x.producer and x.producer.name == "TRANSPOSE":
            x, earlier = x.producer.operands
            assert earlier.data
            order = earlier.data.array[list(order)].tolist()
        shape = [x.shape[axis] for axis in order]
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if x.data:
            return self.tensor(x.data.array.transpose(order))
        return self.builtin("TRANSPOSE", [x, self.sizes(order)], x.type.with_shape(shape))

    def filled(self, shape: Shape, value: Operand) -> Tensor:
        scalar = self.reshape(value, ())
        return self.builtin("FILL", [self.sizes(shape), scalar], scalar.type.with_shape(shape))

    def region(
        self, name: str, graph: Graph, variables: Iterable[str], loops: bool = False
    ) -> Subgraph:
        """A region, with the free sizes as further inputs.

        With `loops`, it also returns those inputs for which it has no output.
        """
        inner = Writer(graph, self.support, self.default_sizes)
        inner.variables = {variable: Tensor(SIZE) for variable in variables}
        inner.inputs += inner.variables.values()
        outputs = inner._computed_at_each_call(inner._write_nodes())
        if not loops:
            return inner._finish(name, inner._distinct(outputs))
        outputs += inner.inputs[len(outputs) :]
        return inner._finish(name, inner._distinct(outputs, unchanged=inner.inputs))

    def inline(self, graph: Graph, operands: Sequence[Operand]) -> list[Tensor]:
        """A region's nodes, written here."""
        outer, tensors = (self.graph, self._results), [[self.tensor(x)] for x in operands]
        self.graph, self._results = graph, dict(zip(graph.inputs, tensors, strict=True))
        outputs = self._write_nodes()
        self.graph, self._results = outer
        return outputs

    def _write_nodes(self) -> list[Tensor]:
        for node in self.graph.nodes:
            self._node, self.source = node, node.source
            if node.op is PART:
                self._results[node] = [self._results[node.inputs[0]][node.attrs["index"]]]
            elif node.op is not CONSTANT:
                emit = self.support.emitter(node)
                assert emit, f"{node} is not legal"
                result = emit(self, node)
                self._results[node] = [result] if isinstance(result, Tensor) else list(result)
        self._node = self.source = None
        return [self.tensor(node) for node in self.graph.outputs]

    def _readable(self, y: Tensor) -> Tensor:
        """LiteRT's Python refuses an empty result unless it lies in the arena, as a copy does."""
        if sizes.is_static(y.shape) or all(sizes.surely_le(1, size) for size in y.shape):
            return y
        return self._sliced_whole(y)

    def _sliced_whole(self, y: Tensor) -> Tensor:
        whole = map(self.sizes, ((0,) * len(y.shape), (-1,) * len(y.shape)))
        return self.builtin("SLICE", [y, *whole], y.type)

    def _computed_at_each_call(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """A region's results must not be folded, as many kernels but SLICE do to constants.

        IF and WHILE point them at the caller's memory, which a folding kernel later frees.
        """
        foldable: set[Tensor] = set()
        for operator in self._operators.values():
            if operator.name == "SHAPE" or all(x.data or x in foldable for x in operator.operands):
                foldable.update(operator.outputs)
        return [
            self.reshape(self._sliced_whole(self.reshape(y, (y.type.size,))), y.shape)
            if y.data or y in foldable
            else y
            for y in outputs
        ]

    def _distinct(
        self, outputs: Sequence[Tensor], unchanged: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Each output needs a tensor of its own, which an operator writes."""
        result: dict[Tensor, None] = {}
        for index, y in enumerate(outputs):
            stays = index < len(unchanged) and unchanged[index] is y
            if not stays and (y in result or y.producer is None):
                operands, options = self._reshaping(y, y.shape)
                [y] = self._add(("copy", index), "RESHAPE", operands, [y.type], options).outputs
            result[y] = None
        return list(result)

    def _finish(self, name: str, outputs: Sequence[Tensor]) -> Subgraph:
        needed = {y.producer for y in outputs}
        operators = []
        for operator in reversed(self._operators.values()):
            if operator in needed:
                operators.append(operator)
                needed.update(x.producer for x in operator.operands)
        return Subgraph(name, self.inputs, outputs, operators[::-1], self.default_sizes)


def write_entry(
    name: str, graph: Graph, support: Support, default_sizes: Mapping[str, int]
) -> Subgraph:
    """An entry point, which reads its free sizes off its inputs."""
    out = Writer(graph, support, dict(default_sizes))
    shapes = [node.shape for node in graph.inputs]
    out.variables = sizes.bind(shapes, out._measure, out._size_arithmetic)
    return out._finish(name, out._distinct([*map(out._readable, out._write_nodes())]))
