"""Turning written bodies into a `ModelProto`, and storing it."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from outjax.files.storage import byte_chunks
from outjax.ir import Data
from outjax.ir.sizes import is_symbolic
from outjax.ir.types import I4
from outjax.passes.matching import inverse
from outjax.passes.weights import Oriented, packed
from outjax.system.progress import progress
from outjax.targets.onnx.runner import FUNCTION_DOMAIN
from outjax.targets.onnx.writer import Body, Call, Shared, element_type

LARGEST_EMBEDDED_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph
_SMALL_BYTES = 1024  # such constants stay in the graph, and inside the function that uses them
_IR_OF_FUNCTIONS = 8
_PAGE = 1 << 16  # external weights are aligned so that they can be mapped on any system


def _subgraphs(call: Call) -> list[Body]:
    return [value for value in call.attrs.values() if isinstance(value, Body)]


def _prune(body: Body) -> dict[str, None]:
    """Drop the calls that no output needs, and give the names read from outside, in order."""
    needed, live = dict.fromkeys(body.outputs), []
    for call in reversed(body.calls):
        if any(name in needed for name in call.outputs):
            live.append(call)
            needed.update(dict.fromkeys(call.inputs))
            for inner in (*_subgraphs(call), *filter(None, [call.function])):
                needed.update(_prune(inner))
    body.calls = live[::-1]
    own = {"", *body.inputs, *(name for call in live for name in call.outputs)}
    return dict.fromkeys(name for name in reversed(needed) if name not in own)


def _calls(body: Body) -> Iterator[Call]:
    for call in body.calls:
        yield call
        for inner in _subgraphs(call):
            yield from _calls(inner)


class Assembler:
    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.arrays = {name: data.array for data, name in shared.constants.items()}
        self.functions: dict[bytes, onnx.FunctionProto] = {}
        self.weights: dict[str, np.ndarray] = {}
        self._stored: dict[Data, str] = {}
        self.operators: Counter[str] = Counter()
        self.opsets = [helper.make_opsetid("", shared.opset)]

    def model(
        self, name: str, main: Body, ports: Sequence[str], uncalled: Mapping[str, tuple[Body, list]]
    ) -> onnx.ModelProto:
        """`ports` name a body's inputs and outputs. Weights are left in `self.weights`."""
        for body in (main, *(body for body, _ in uncalled.values())):
            body.calls[:0] = self._tie(_prune(body), is_main=body is main)
        for function, (body, function_ports) in uncalled.items():
            self._function(body, function, function_ports)
        self.operators.update(call.operator for call in _calls(main))
        graph = self._graph(main, name, dict(zip([*main.inputs, *main.outputs], ports)))
        own = [helper.make_opsetid(FUNCTION_DOMAIN, 1)] if self.functions else []
        for function in self.functions.values():
            function.opset_import.extend(self.opsets + own)
        ir_version = helper.find_min_ir_version_for(self.opsets)
        return helper.make_model(
            graph,
            opset_imports=self.opsets + own,
            ir_version=max(ir_version, _IR_OF_FUNCTIONS) if self.functions else ir_version,
            functions=list(self.functions.values()),
            producer_name="outjax",
        )

    def _tie(self, used: Iterable[str], is_main: bool) -> list[Call]:
        """Store a weight once, and make its transposed uses from it when the file loads."""
        transposes = []
        for name in used:
            array = self.arrays[name]
            base, order = Oriented.of(array)
            first = self._stored.setdefault(base, name)
            if first != name and array.nbytes > _SMALL_BYTES:
                places = inverse(Oriented.of(self.arrays[first]).order)
                attrs = {"perm": [places[axis] for axis in order]}
                transposes.append(Call("Transpose", [first], [name], attrs, f"{name}/tied"))
            elif is_main or array.nbytes > _SMALL_BYTES:
                self.weights[name] = array
        return transposes

    def _function(
        self, body: Body, name: str, ports: Sequence[str] = (), attributes: Sequence[str] = ()
    ) -> tuple[str, list[str]]:
        """Define a function, and give its name and the outer values that it takes after its own.

        Without `ports` its values get neutral names, so that equal definitions are stored once.
        """
        outer = list(_prune(body))
        small = [x for x in outer if x in self.arrays and self.arrays[x].nbytes <= _SMALL_BYTES]
        extra = [x for x in outer if x not in small]
        literals = [
            Call("Constant", [], [x], {"value": numpy_helper.from_array(self.arrays[x])}, x)
            for x in small
        ]
        body = dataclasses.replace(body, calls=literals + body.calls)
        names = dict(zip([*body.inputs, *body.outputs], ports))
        if not ports:
            inner = [x for call in _calls(body) for sub in _subgraphs(call) for x in sub.inputs]
            made = [x for call in _calls(body) for x in (call.name, *call.outputs)]
            names = {x: f"v{n}" for n, x in enumerate([*body.inputs, *extra, *inner, *made])}
        inputs, outputs = (
            [names.get(x, x) for x in xs] for xs in ([*body.inputs, *extra], body.outputs)
        )
        nodes = [self._node(call, names) for call in body.calls]
        proto = helper.make_function(FUNCTION_DOMAIN, name, inputs, outputs, nodes, [], attributes)
        known = self.functions.setdefault(proto.SerializeToString(), proto)
        taken = {other.name for other in self.functions.values() if other is not proto}
        while known is proto and proto.name in taken:
            proto.name = f"{name}_{len(taken)}" if proto.name == name else f"{proto.name}_"
        return known.name, extra

    def _node(self, call: Call, names: Mapping[str, str]) -> onnx.NodeProto:
        operator, inputs, domain = call.operator, list(call.inputs), None
        if call.function:
            operator, extra = self._function(call.function, operator, attributes=[*call.attrs])
            inputs, domain = inputs + extra, FUNCTION_DOMAIN
        attrs = {
            key: self._graph(value, key, names) if isinstance(value, Body) else value
            for key, value in call.attrs.items()
        }
        inputs, outputs = ([names.get(x, x) for x in xs] for xs in (inputs, call.outputs))
        name = names.get(call.name, call.name)
        node = helper.make_node(operator, inputs, outputs, name, domain=domain)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attrs.items())
        return node

    def _graph(self, body: Body, name: str, names: Mapping[str, str]) -> onnx.GraphProto:
        def described(values: Sequence[str]) -> list[Any]:
            types = [(names.get(x, x), self.shared.types[x]) for x in values]
            return [
                helper.make_tensor_value_info(
                    x, element_type(dtype), [str(n) if is_symbolic(n) else int(n) for n in shape]
                )
                for x, (shape, dtype) in types
            ]

        outputs = set(body.outputs)
        inner = [x for call in body.calls for x in call.outputs if x in self.shared.types]
        return helper.make_graph(
            [self._node(call, names) for call in body.calls],
            name,
            described(body.inputs),
            described(body.outputs),
            value_info=described([x for x in inner if x not in outputs]),
        )


def store(model: onnx.ModelProto, weights: Mapping[str, np.ndarray], path: Path) -> list[str]:
    """Write the model with its weights, which go beside it if need be. Gives notes."""
    total = sum(array.nbytes // (1 + (array.dtype == I4)) for array in weights.values())
    beside = path.with_name(f"{path.name}.data")
    external = total > LARGEST_EMBEDDED_BYTES
    with progress(f"Writing {path.name}", total) as advance:
        for name, array in weights.items():
            if not external or array.nbytes <= _SMALL_BYTES:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
                advance(array.nbytes)
                continue
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_type=element_type(array.dtype)
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            array = packed(array) if array.dtype == I4 else array
            with beside.open("ab") as file:
                file.write(bytes(-file.tell() % _PAGE))
                place = {"location": beside.name, "offset": file.tell(), "length": array.nbytes}
                for chunk in byte_chunks(array):
                    advance(file.write(chunk))
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
        path.write_bytes(model.SerializeToString(deterministic=True))
    return [f"The weights are in {beside.name}; keep the two files together."] if external else []
