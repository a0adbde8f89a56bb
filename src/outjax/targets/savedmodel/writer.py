"""Runs a legalised graph as TensorFlow ops. Each rule is `rule(writer, node)`.

A rule lists only the kernels that TensorFlow has both on the CPU and under `jit_compile=True`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, PART, Dim, Graph, Node, Shape, sizes
from outjax.ir.types import BF16, BOOL, F16, F32, F64, SIGNED, UNSIGNED
from outjax.passes.legalise import guards
from outjax.passes.legalise.support import Support, requires
from outjax.targets.savedmodel.compat import Tensor, tf

raw = tf.raw_ops

FLOATS = (F32, F64)
HALVES = (F16, BF16)
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*INTEGERS, *HALVES, *FLOATS)
STORABLE = (BOOL, *NUMBERS)

RULES = Support("TensorFlow")
RULES.guards += [
    guards.INFINITY_IN_POOLS,
    guards.NAN_IN_POOLS,
    guards.NAN_IN_SOFTMAX,
    guards.LONG_SUMS,
]
RULES.limit = requires(
    "a dtype that TensorFlow computes on",
    lambda node: all(type.dtype in STORABLE for x in (*node.inputs, node) for type in x.types),
)

_SIZE_OPS = {
    "add": raw.AddV2,
    "sub": raw.Sub,
    "mul": raw.Mul,
    "floordiv": raw.FloorDiv,
    "mod": raw.FloorMod,
    "max": raw.Maximum,
    "min": raw.Minimum,
}


def size_arithmetic(name: str, left: Any, right: Any) -> Any:
    """`sizes.Arithmetic` on ints and int32 scalar tensors."""
    if isinstance(left, int) and isinstance(right, int):
        return sizes.compute(f"{name}(a, b)", {"a": left, "b": right})
    return _SIZE_OPS[name](x=left, y=right)


def length_of(tensor: Tensor, axis: int) -> Any:
    """An int where TensorFlow knows it, else a scalar tensor."""
    known = tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def static_shape(shape: Shape) -> list[int | None]:
    return [None if sizes.is_symbolic(size) else size for size in shape]


class Writer:
    """The tensors of one region. `writer[node]` is a node's tensor."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables = variables
        self._tensors: dict[Node, Any] = {}
        self._sizes: dict[str, Any] = {}

    def run(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._tensors.update(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            # These wait until they are read, since a convolution or a product may absorb them.
            if node.op is not CONSTANT and node.op is not ops.transpose:
                self._emit(node)
        return [self[output] for output in graph.outputs]

    def region(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        return Writer(self.variables).run(graph, arguments)

    def __getitem__(self, node: Node) -> Tensor:
        if node not in self._tensors:
            self._emit(node)
        return self._tensors[node]

    def _emit(self, node: Node) -> None:
        if node.op is CONSTANT:
            result = tf.constant(node.array)
        elif node.op is PART:
            result = self[node.inputs[0]][node.attrs["index"]]
        else:
            rule = RULES.emitter(node)
            assert rule, f"{node} was not legalised"
            result = rule(self, node)
        if node.type is not None:
            result.set_shape(static_shape(node.shape))
        self._tensors[node] = result

    def operands(self, node: Node) -> list[Tensor]:
        return [self[x] for x in node.inputs]

    def transposed(self, node: Node, order: Sequence[int]) -> Tensor:
        """The node's tensor in another order, by at most one `Transpose`."""
        if node.op is CONSTANT:
            return tf.constant(node.array.transpose(order))
        if node.op is ops.transpose:
            return self.transposed(node.inputs[0], [node.attrs["order"][axis] for axis in order])
        if list(order) == sorted(order):
            return self[node]
        return raw.Transpose(x=self[node], perm=list(order))

    def size(self, size: Dim) -> Any:
        """An int where it is known, else an int32 scalar tensor."""
        if not sizes.is_symbolic(size):
            return int(size)
        if str(size) not in self._sizes:
            self._sizes[str(size)] = sizes.compute(size, self.variables, size_arithmetic)
        return self._sizes[str(size)]

    def vector(self, shape: Iterable[Dim]) -> Tensor:
        lengths = [self.size(size) for size in shape]
        if all(isinstance(length, int) for length in lengths):
            return tf.constant(np.array(lengths, np.int32))
        return tf.stack(lengths)

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        return raw.Reshape(tensor=tensor, shape=self.vector(shape))

    def padded(self, tensor: Tensor, padding: Sequence[tuple[Dim, Dim]], value: Any = 0) -> Tensor:
        if all(amount == 0 for pair in padding for amount in pair):
            return tensor
        amounts = [[self.size(amount) for amount in pair] for pair in padding]
        return tf.pad(tensor, amounts, constant_values=value)


def bind_sizes(shapes: Sequence[Shape], tensors: Sequence[Tensor]) -> dict[str, Any]:
    """The free sizes of these shapes, read off the tensors that have them."""
    return sizes.bind(shapes, lambda index, axis: length_of(tensors[index], axis), size_arithmetic)


def emit_graph(graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    variables = bind_sizes([node.shape for node in graph.inputs], arguments)
    return Writer(variables).run(graph, arguments)
