"""Narrow weights in an ONNX model, in the forms that ONNX Runtime runs fastest.

It turns a DequantizeLinear that feeds a matrix product into an 8-bit kernel, but runs any other
on every call. So other weights are widened by Cast and Mul, which it folds once, when loading.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from outjax.exporting.quantize.numerics import along, best_axis, channel_scales, is_weight, to_int8

# The axis of output channels in these operators' second input.
CHANNEL_AXIS = {"Conv": 0, "ConvTranspose": 1}


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def narrow_weights(model: ModelProto, quantize: str, folder: Path) -> bool:
    """Store weights in the narrow type, and say if there were any. External data is in `folder`."""
    graphs = list(graphs_in(model.graph))
    taken = {name for graph in graphs for node in graph.node for name in node.output}
    taken |= {value.name for graph in graphs for value in (*graph.input, *graph.initializer)}
    # Inner graphs come first, because replacing a graph's nodes copies the graphs inside them.
    counts = [_Narrowing(graph, taken).run(quantize, folder) for graph in reversed(graphs)]
    return any(counts)


class _Narrowing:
    """The rewriting of one graph's own weights."""

    def __init__(self, graph: GraphProto, taken: set[str]) -> None:
        self.graph, self.taken = graph, taken
        self.prologue: list[NodeProto] = []
        self.nodes = list(graph.node)
        self.own_nodes = set(map(id, self.nodes))
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.results: set[str] = set()
        for scope in graphs_in(graph):
            self.results.update(output.name for output in scope.output)
            for node in scope.node:
                for name in node.input:
                    self.readers[name].append(node)

    def run(self, quantize: str, folder: Path) -> int:
        count = 0
        for tensor in list(self.graph.initializer):
            if tensor.data_type != TensorProto.FLOAT:
                continue
            name, array = tensor.name, numpy_helper.to_array(tensor, str(folder))
            if not is_weight(array, quantize):
                continue
            stored = self.fresh(f"{name}_{quantize}")
            if quantize == "float16":
                narrow = array.astype(np.float16)
                self.add("Cast", [stored], name, to=TensorProto.FLOAT)
            else:
                narrow = self.to_int8(name, stored, array)
            tensor.CopyFrom(numpy_helper.from_array(narrow, stored))
            count += 1
        if count:
            del self.graph.node[:]
            self.graph.node.extend([*self.prologue, *self.nodes])
        return count

    def to_int8(self, name: str, stored: str, array: np.ndarray) -> np.ndarray:
        readers = self.readers[name]
        products = [(n, axis) for n in readers if (axis := self.product_axis(n, name)) is not None]
        axes = [axis for _, axis in products if array.ndim == 2]
        kernel_axes = [CHANNEL_AXIS[n.op_type] for n in readers if _convolves_with(n, name)]
        axis = (axes + kernel_axes)[0] if axes or kernel_axes else best_axis(array)
        scales = channel_scales(array, axis)

        is_shared = len(readers) > 1 or name in self.results
        # The runtime's kernel needs a matrix of its own, which a transposition also makes.
        has_kernel = array.ndim == 2 and len(products) == 1 and (axis == 0 or not is_shared)
        if has_kernel:
            self.feed_product(products[0][0], name, stored, axis, scales)
        if is_shared or not has_kernel:
            steps = self.add("Cast", [stored], self.fresh(f"{name}_steps"), to=TensorProto.FLOAT)
            self.add("Mul", [steps, self.constant(name, along(axis, array.ndim, scales))], name)
        return to_int8(array, axis, scales, range(2, array.ndim) if kernel_axes else ())

    def product_axis(self, node: NodeProto, name: str) -> int | None:
        """The axis of output channels, if `node` makes the matrix a product's right factor."""
        if id(node) not in self.own_nodes:
            return None
        if node.op_type in ("MatMul", "Gemm") and _only_second_input(node, name):
            return 1 - _attribute(node, "transB", 0)
        if node.op_type == "Transpose" and _attribute(node, "perm", [1, 0]) == [1, 0]:
            (result,) = node.output
            if [self.product_axis(reader, result) for reader in self.readers[result]] == [1]:
                return None if result in self.results else 0
        return None

    def feed_product(
        self, node: NodeProto, name: str, stored: str, axis: int, scales: np.ndarray
    ) -> None:
        if axis == 0:
            stored = self.add("Transpose", [stored], self.fresh(f"{stored}_t"), perm=[1, 0])
        if node.op_type == "Transpose":
            matrix = node.output[0]
            self.nodes = [other for other in self.nodes if other is not node]
        else:
            matrix = node.input[1] = self.fresh(f"{name}_matrix")
            for attribute in node.attribute:
                if attribute.name == "transB":
                    attribute.i = 0
        self.add("DequantizeLinear", [stored, self.constant(name, scales)], matrix, axis=1)

    def add(self, operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.prologue.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, weight: str, scales: np.ndarray) -> str:
        name = self.fresh(f"{weight}_scales")
        self.graph.initializer.append(numpy_helper.from_array(scales, name))
        return name

    def fresh(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(1)))
        name = next(name for name in names if name not in self.taken)
        self.taken.add(name)
        return name


def _only_second_input(node: NodeProto, name: str) -> bool:
    return [i for i, value in enumerate(node.input) if value == name] == [1]


def _convolves_with(node: NodeProto, name: str) -> bool:
    return node.op_type in CHANNEL_AXIS and _only_second_input(node, name)


def _attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)
