"""Integer activations for a TFLite model, by LiteRT's specification of 8-bit quantisation."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from outjax.exporting.quantize.numerics import Grid, Range
from outjax.exporting.quantize.planning import Step, integer_steps
from outjax.exporting.quantize.tflite_model import CHANNEL_AXIS, Subgraph, scaled


class _Kernel(NamedTuple):
    version: int  # the first that takes int8
    keeps_grid: bool = False  # it only moves or picks values, so all its tensors share a grid
    output: Grid | None = None  # where the specification fixes it


_PROBABILITY = Grid(1 / 256, -128)
_KERNELS = {
    "ADD": _Kernel(2),
    "AVERAGE_POOL_2D": _Kernel(2, keeps_grid=True),
    "BATCH_MATMUL": _Kernel(2),
    "CONCATENATION": _Kernel(2, keeps_grid=True),
    "CONV_2D": _Kernel(3),
    "DEPTH_TO_SPACE": _Kernel(2, keeps_grid=True),
    "DEPTHWISE_CONV_2D": _Kernel(3),
    "ELU": _Kernel(1),
    "EXPAND_DIMS": _Kernel(1, keeps_grid=True),
    "FULLY_CONNECTED": _Kernel(12),
    "GELU": _Kernel(2),
    "HARD_SWISH": _Kernel(1),
    "LEAKY_RELU": _Kernel(1),
    "LOG_SOFTMAX": _Kernel(2, output=Grid(1 / 16, 127)),
    "LOGISTIC": _Kernel(2, output=_PROBABILITY),
    "MAX_POOL_2D": _Kernel(2, keeps_grid=True),
    "MAXIMUM": _Kernel(2, keeps_grid=True),
    "MEAN": _Kernel(2),
    "MINIMUM": _Kernel(2, keeps_grid=True),
    "MUL": _Kernel(3),
    "PACK": _Kernel(2, keeps_grid=True),
    "PAD": _Kernel(2, keeps_grid=True),
    "PADV2": _Kernel(2, keeps_grid=True),
    "REDUCE_MAX": _Kernel(2, keeps_grid=True),
    "RELU": _Kernel(2),
    "RELU6": _Kernel(2),
    "RESHAPE": _Kernel(1, keeps_grid=True),
    "RESIZE_BILINEAR": _Kernel(2, keeps_grid=True),
    "RESIZE_NEAREST_NEIGHBOR": _Kernel(2, keeps_grid=True),
    "SLICE": _Kernel(2, keeps_grid=True),
    "SOFTMAX": _Kernel(2, output=_PROBABILITY),
    "SPACE_TO_DEPTH": _Kernel(2, keeps_grid=True),
    "SPLIT": _Kernel(2, keeps_grid=True),
    "SPLIT_V": _Kernel(2, keeps_grid=True),
    "SQUEEZE": _Kernel(1, keeps_grid=True),
    "STRIDED_SLICE": _Kernel(2, keeps_grid=True),
    "SUB": _Kernel(2),
    "SUM": _Kernel(2),
    "TANH": _Kernel(2, output=Grid(1 / 128, 0)),
    "TRANSPOSE": _Kernel(2, keeps_grid=True),
    "TRANSPOSE_CONV": _Kernel(2),
}
_HIGHEST_RANK = 5
_LARGEST_BIAS = 2**30  # leaves half of an int32 for the sum that it joins


def compute_in_integers(graph: Subgraph, measured: dict[int, Range]) -> Counter[str]:
    """Rewrite a subgraph, given its float tensors' ranges. Counts the operators left in float."""
    return _Conversion(graph, measured).run()


class _Conversion:
    def __init__(self, graph: Subgraph, measured: dict[int, Range]) -> None:
        self.graph, self.name_of = graph, graph.model.name_of
        self.ranges = dict(measured)
        self.readers: dict[int, list[schema.OperatorT]] = defaultdict(list)
        for op in graph.operators:
            for index in self.floats(op.inputs):
                self.readers[index].append(op)
                if (constant := graph.float_constant(index)) is not None:
                    self.ranges[index] = Range.of(constant)
        self.operators: list[schema.OperatorT] = []
        self.twins: dict[int, dict[Grid, int]] = defaultdict(dict)  # a float tensor's int8 forms
        self.only_int8: set[int] = set()  # float tensors that no operator has written yet

    def floats(self, indices: list[int] | None) -> list[int]:
        return [index for index in indices or () if self.graph.is_float(index)]

    def variables(self, op: schema.OperatorT) -> list[int]:
        return [i for i in self.floats(op.inputs) if self.graph.float_constant(i) is None]

    def run(self) -> Counter[str]:
        self.ignore_pool_padding()
        chosen = integer_steps(list(map(self.step, self.graph.operators)), self.graph.outputs)
        left: Counter[str] = Counter()
        for index, op in enumerate(self.graph.operators):
            if index in chosen:
                self.convert(op)
            else:
                self.dequantise(self.floats(op.inputs))
                if self.floats(op.outputs):
                    left[self.name_of(op)] += 1
            self.operators.append(op)
        self.dequantise(self.graph.outputs)
        self.graph.operators[:] = self.operators
        return left

    def ignore_pool_padding(self) -> None:
        """A maximum is padded with minus infinity, for which the lowest integer serves as well."""
        graph = self.graph
        for op in graph.operators:
            if self.name_of(op) != "PADV2":
                continue
            (x, _, fill), (padded,) = op.inputs, op.outputs
            value, span = graph.float_constant(fill), self.ranges.get(x)
            if value is None or span is None or value >= span.low or padded in graph.outputs:
                continue
            if all(self.name_of(reader) == "MAX_POOL_2D" for reader in self.readers[padded]):
                op.inputs[2] = graph.twin(fill, "float32", buffer=graph.tensors[fill].buffer)
                self.ranges[padded] = self.ranges[op.inputs[2]] = span

    def step(self, op: schema.OperatorT) -> Step:
        name = self.name_of(op)
        is_product = name in CHANNEL_AXIS or name == "BATCH_MATMUL"
        return Step(name, self.variables(op), op.outputs, is_product, self.has_kernel(op))

    def has_kernel(self, op: schema.OperatorT) -> bool:
        name, tensors = self.name_of(op), self.floats([*op.inputs, *op.outputs])
        if name not in _KERNELS or not self.floats(op.outputs) or not self.variables(op):
            return False
        if name in CHANNEL_AXIS and self.variables(op) != [_activation(name, op)]:
            return False
        return all(
            self.graph.rank(i) <= _HIGHEST_RANK
            and i in self.ranges
            and self.ranges[i].fits_integers
            for i in tensors
        )

    def convert(self, op: schema.OperatorT) -> None:
        name = self.name_of(op)
        kernel, inputs = _KERNELS[name], self.floats(op.inputs)
        shared = None
        if kernel.keeps_grid and len(inputs) == 1:
            shared = self.grid_of(inputs[0])
        elif kernel.keeps_grid:
            spans = [self.ranges[index] for index in inputs]
            shared = Grid.covering(Range.of(np.array(spans)))
        if name in CHANNEL_AXIS:
            self.convert_weighted(name, op)
        else:
            op.inputs = [self.as_int8(i, shared) if i in inputs else i for i in op.inputs]
        for position, index in enumerate(op.outputs):
            op.outputs[position] = self.new_twin(
                index, kernel.output or shared or self.grid_of(index)
            )
            self.only_int8.add(index)
        self.graph.model.require_version(op, kernel.version)

    def convert_weighted(self, name: str, op: schema.OperatorT) -> None:
        graph, x = self.graph, _activation(name, op)
        bias_position = op.inputs.index(x) + (1 if name == "TRANSPOSE_CONV" else 2)
        has_bias = len(op.inputs) > bias_position
        bias = graph.float_constant(op.inputs[bias_position]) if has_bias else None
        input_scale = self.grid_of(x).scale
        # A dead channel's tiny weights would give its bias a scale at which it overflows.
        least_scales = 0 if bias is None else np.abs(bias) / (input_scale * _LARGEST_BIAS)
        weights = graph.float_constant(op.inputs[1])
        assert weights is not None
        op.inputs[op.inputs.index(x)] = self.as_int8(x)
        op.inputs[1] = graph.int8_weight(op.inputs[1], weights, name, least_scales)
        if bias is not None:
            scales = graph.tensors[op.inputs[1]].quantization.scale * np.float32(input_scale)
            buffer = graph.model.add_buffer(np.rint(bias / scales).astype(np.int32))
            twin = graph.twin(op.inputs[bias_position], "int32", scaled(scales), buffer)
            op.inputs[bias_position] = twin

    def grid_of(self, index: int) -> Grid:
        return next(iter(self.twins[index]), None) or Grid.covering(self.ranges[index])

    def new_twin(self, index: int, grid: Grid, buffer: int = 0) -> int:
        parameters = scaled([grid.scale], grid.zero_point)
        twin = self.twins[index][grid] = self.graph.twin(index, "int8", parameters, buffer)
        return twin

    def as_int8(self, index: int, grid: Grid | None = None) -> int:
        grid, twins = grid or self.grid_of(index), self.twins[index]
        if grid in twins:
            return twins[grid]
        if (constant := self.graph.float_constant(index)) is not None:
            return self.new_twin(index, grid, self.graph.model.add_buffer(grid.encode(constant)))
        source = twins[self.grid_of(index)] if index in self.only_int8 else index
        twin = self.new_twin(index, grid)
        self.operators.append(self.graph.conversion("QUANTIZE", 2, source, twin))
        return twin

    def dequantise(self, indices: list[int]) -> None:
        for index in indices:
            if index in self.only_int8:
                self.only_int8.remove(index)
                source = self.as_int8(index)
                self.operators.append(self.graph.conversion("DEQUANTIZE", 2, source, index))


def _activation(name: str, op: schema.OperatorT) -> int:
    return op.inputs[2 if name == "TRANSPOSE_CONV" else 0]
