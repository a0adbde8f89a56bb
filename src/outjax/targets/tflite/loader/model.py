"""Turning a TFLite model into graphs of rules."""

import importlib
import re
import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from outjax.files.description import LoadError, check_nesting, entry_points, refuse_operators
from outjax.loading.function import Entry, LoadedFunction
from outjax.loading.graphs import SAME, Graph, Key, Rule, Step
from outjax.loading.quantised import Packed
from outjax.loading.randomness import KEY, taking_key, with_own_draws
from outjax.loading.values import Value
from outjax.loading.weights import is_replaceable, trained_keys
from outjax.targets.tflite.loader import variables
from outjax.targets.tflite.loader.quantised import grid_of, packed, scales_of
from outjax.targets.tflite.loader.reading import (
    RANDOM,
    File,
    dtype_of_code,
    enum_names,
    items,
    parsing,
    schema,
    text,
)
from outjax.targets.tflite.loader.table import ACTIVATIONS, RULES

for _family in (
    *("control", "detection", "elementwise", "images"),
    *("indexing", "layers", "random", "shapes"),
):
    importlib.import_module(f"outjax.targets.tflite.loader.{_family}")

_FUSED = enum_names(schema.ActivationFunctionType)
_CONVOLUTION_OPTIONS = struct.Struct("<3i")  # MediaPipe stores those as C lays them out
# Options that repeat what the tensors say, or only steer a kernel.
_IDLE_OPTIONS = {
    *("asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type", "depth_multiplier"),
    *("in_data_type", "out_data_type", "out_type", "output_type", "idx_out_type"),
    *("values_count", "num", "indices_are_sorted", "unique_indices", "validate_indices"),
    *("name", "version", "composite_attributes", "composite_attributes_format"),
}


def _options(operator: Any) -> dict[str, Any]:
    """Those that differ from the schema's defaults, which are the rules' defaults too."""
    table = operator.builtinOptions or operator.builtinOptions2
    if table is None:
        return {}
    options, defaults = {}, vars(type(table)())
    for field, value in vars(table).items():
        name = re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", field)
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if name not in _IDLE_OPTIONS and (value != defaults[field] or name.endswith("_index")):
            options[name] = value
    return options


def _custom_options(name: str, data: bytes) -> dict[str, Any]:
    if name.startswith("Convolution2D"):
        padding, stride_w, stride_h = _CONVOLUTION_OPTIONS.unpack_from(data)
        return {"padding": padding - 1, "stride_w": stride_w, "stride_h": stride_h}
    fields = flexbuffers.GetRoot(data).AsMap
    named = zip(fields.Keys, fields.Values)
    return {key.AsKey: field.Value for key, field in named if field.IsNumeric or field.IsBool}


def _afterwards(steps: list[Step], key: Key, function: Callable[..., Any]) -> None:
    """Apply `function` to what the steps so far call `key`."""
    index = next(i for i in reversed(range(len(steps))) if key in steps[i].outputs)
    step, before = steps[index], (key, len(steps))
    steps[index] = replace(step, outputs=tuple(before if y == key else y for y in step.outputs))
    steps.append(Step(step.label, Rule(function), (before,), (key,), {}))


class _Compiler:
    def __init__(self, file: File) -> None:
        self._file = file
        self._graphs: dict[int, Graph] = {}
        self._weight_names: dict[Any, str] = {}
        self.weights: dict[str, Value] = {}
        self.trained: set[str] = set()
        self.unsupported: list[str] = []
        # LiteRT lacks most unsigned kernels, so a file with such tensors needs all of int64.
        types = {t.type for graph in file.model.subgraphs for t in items(graph.tensors)}
        self._has_unsigned = not types.isdisjoint(
            {schema.TensorType.UINT32, schema.TensorType.UINT64}
        )

    def entry(self, index: int) -> Graph:
        """A subgraph whose quantised ports hold integers, as they do in the runtime."""
        graph, tensors = self._graph(index, 0), self._file.model.subgraphs[index].tensors
        inputs, outputs, steps = list(graph.inputs), list(graph.outputs), list(graph.steps)
        for position, key in enumerate(inputs):
            if grid := grid_of(tensors[key]):
                inputs[position] = ("input", key)
                steps.insert(
                    0, Step("an input", Rule(grid.decode), (inputs[position],), (key,), {})
                )
        for position, key in enumerate(outputs):
            if grid := grid_of(tensors[key]):
                outputs[position] = ("output", key)
                steps.append(Step("an output", Rule(grid.encode), (key,), (outputs[position],), {}))
        graph = replace(graph, inputs=tuple(inputs), outputs=tuple(outputs), steps=tuple(steps))
        return taking_key(graph) if self._file.draws else graph

    def _graph(self, index: int, depth: int) -> Graph:
        check_nesting(depth)
        if index not in self._graphs:
            self._graphs[index] = self._compile(self._file.model.subgraphs[index], depth)
        return self._graphs[index]

    def _compile(self, subgraph: Any, depth: int) -> Graph:
        steps: list[Step] = []
        for operator in items(subgraph.operators):
            self._add(steps, operator, subgraph.tensors, depth)
        inputs, outputs = tuple(items(subgraph.inputs)), tuple(items(subgraph.outputs))
        graph = with_own_draws(Graph(inputs, outputs, tuple(steps)))
        constants: dict[Key, Value] = {}
        names: dict[Key, str] = {}
        seen: Counter[Any] = Counter()
        widened = {op.inputs[0] for op in steps if op.label == "DEQUANTIZE"}
        widened |= {op.inputs[0] for op in steps if op.rule is SAME and op.outputs[0] in widened}
        for key in sorted(graph.free - {KEY}):
            tensor = subgraph.tensors[key]
            array = constants[key] = self._constant(tensor, subgraph.tensors)
            if key in widened and not isinstance(array, Packed):
                keeps = key in graph.data_keys and is_replaceable(array)
                array = constants[key] = Packed(array) if keeps else array.astype(np.float32)
            is_stored = self._file.buffer(tensor.buffer).size
            if is_stored and key in graph.data_keys and is_replaceable(array):
                # Signatures share a weight through its buffer. Within one, converters also
                # share a buffer between weights that merely start out equal.
                kind = (tensor.buffer, array.shape, tensor.type, tuple(scales_of(tensor)))
                seen[kind] += 1
                names[key] = self._weight((kind, seen[kind]), text(tensor.name), array)
        graph = replace(graph, constants=constants, weight_names=names).computing(outputs)
        self.trained.update(names[key] for key in trained_keys(graph) & names.keys())
        return graph

    def _weight(self, identity: Any, name: str, array: Value) -> str:
        if identity not in self._weight_names:
            while not name or name in self.weights:
                name = f"{name}_{len(self.weights)}"
            self._weight_names[identity], self.weights[name] = name, array
        return self._weight_names[identity]

    def _constant(self, tensor: Any, tensors: Any) -> Value:
        array, shape = self._file.stored(tensor), items(tensor.shape)
        if array is not None:
            return packed(array, tensor, lambda index: self._file.stored(tensors[index]))
        if not tensor.isVariable and 0 not in shape:
            raise LoadError(f"the tensor {text(tensor.name)!r} has neither data nor an operator")
        # A recurrent layer's state starts at zero on every call.
        dtype = np.float32 if grid_of(tensor) else dtype_of_code(tensor.type)
        return np.broadcast_to(np.zeros((), dtype), shape)

    def _add(self, steps: list[Step], operator: Any, tensors: Any, depth: int) -> None:
        name = self._file.operator_name(operator)
        options: dict[str, Any] = {}
        rule = RULES[name]
        if name.endswith("(custom)"):
            options = _custom_options(name, bytes(items(operator.customOptions)))
        for option, value in _options(operator).items():
            if option.endswith("_subgraph_index"):
                options[option.removesuffix("_subgraph_index")] = self._graph(value, depth + 1)
            else:
                options[option] = value
        activation = _FUSED[options.pop("fused_activation_function", 0)]
        if "wide" in rule.parameters:
            options["wide"] = self._has_unsigned
        if "activation" in rule.parameters:
            options["activation"], activation = activation, "NONE"
        if activation not in ("NONE", *ACTIVATIONS):
            self.unsupported.append(f"{name} fused with {activation}")
        self.unsupported += [f"{name} with the option {k}" for k in options if not rule.takes(k)]
        inputs = tuple(None if key < 0 else key for key in items(operator.inputs))
        inputs = (KEY, *inputs) if name in RANDOM else inputs
        outputs = tuple(items(operator.outputs))
        if "output_shape" in rule.parameters:
            options["output_shape"] = items(tensors[outputs[0]].shape)
        steps.append(
            Step(name, rule, inputs, outputs, options, dtype_of_code(tensors[outputs[0]].type))
        )
        if activation in ACTIVATIONS:
            _afterwards(steps, outputs[0], ACTIVATIONS[activation])
        for key in () if rule is SAME else outputs:
            if grid := grid_of(tensors[key]):
                _afterwards(steps, key, grid.snap)


def load_tflite(path: Path) -> LoadedFunction:
    with parsing():
        file = File(path)
        names = (file.operator_name(op) for g in file.model.subgraphs for op in items(g.operators))
        refuse_operators(
            name for name in names if name not in RULES and name not in variables.OPERATORS
        )
        compiler, functions = _Compiler(file), file.functions()
        functions = variables.thread_variables(file, functions, compiler.entry)
        graphs = {name: compiler.entry(entry.subgraph) for name, entry in functions.items()}
        refuse_operators(compiler.unsupported)
        entries = {}
        for name in entry_points({name: entry.signature for name, entry in functions.items()}):
            _, signature, is_ours = functions[name]
            if file.draws and signature.state:
                refuse_operators(["random numbers beside variables"])
            gradient = graphs[signature.gradient].run if signature.gradient else None
            entries[name] = Entry(signature, graphs[name].run, gradient, is_ours)
            if other := variables.thread_recurrent_state(file, functions[name]):
                with_state = Entry(other.signature, compiler.entry(other.subgraph).run)
                entries[name] = replace(entries[name], with_state=with_state)
        used = set().union(*(graphs[name].all_weight_names for name in entries))
    weights = {name: compiler.weights[name] for name in used}
    is_ours = all(entry.exported_by_outjax for entry in entries.values())
    return LoadedFunction(path, entries, weights, () if is_ours else used - compiler.trained)
