"""Turning an ONNX model into graphs of rules."""

import functools
import importlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto

from outjax.errors import Refusal, UnsupportedOpError
from outjax.files.description import LoadError, check_nesting, refuse_operators
from outjax.files.signature import Signature
from outjax.loading.function import Entry, LoadedFunction
from outjax.loading.graphs import ALL_OPERANDS, CALL, SAME, Closure, Context, Graph, Key, Rule, Step
from outjax.loading.randomness import KEY, taking_key, with_own_draws
from outjax.loading.values import Value, dtype_of
from outjax.loading.weights import is_replaceable, trained_keys
from outjax.targets.onnx.loader.dequantising import in_real_numbers, stored_name
from outjax.targets.onnx.loader.early_opsets import upgraded
from outjax.targets.onnx.loader.idioms import with_idioms_merged
from outjax.targets.onnx.loader.random import DROPOUT
from outjax.targets.onnx.loader.reading import (
    RANDOM,
    operator_name,
    read_model,
    read_signature,
    read_tensor,
    true_inputs,
)
from outjax.targets.onnx.loader.table import RULES
from outjax.targets.onnx.loader.tabular import PARAMETERS

for _family in (
    *("control", "elementwise", "fused", "images", "indexing", "layers", "quantised", "random"),
    *("recurrent", "reductions", "resize", "sampling", "sequences", "shapes", "signals"),
    *("transformers", "trees"),
):
    importlib.import_module(f"outjax.targets.onnx.loader.{_family}")

_OUR_DOMAIN = "outjax"
_BLOCKED_DOMAIN = "com.microsoft.nchwc"
_RENAMINGS = ("Identity", "ai.onnx.ml.ZipMap")
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_ints": np.int64}


class _Place(NamedTuple):
    """Where a node stands."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto]  # the attributes given to the function around it
    depth: int


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def _attributes(node: onnx.NodeProto, place: _Place) -> dict[str, AttributeProto]:
    given = {
        item.name: place.arguments.get(item.ref_attr_name) if item.ref_attr_name else item
        for item in node.attribute
    }
    return {name: item for name, item in given.items() if item is not None}


class _Compiler:
    def __init__(self, model: onnx.ModelProto, path: Path, is_ours: bool, draws: bool) -> None:
        self._path, self._is_ours, self._draws = path, is_ours, draws
        # PyTorch makes each parameter an initialiser, so its `Constant` nodes are something else.
        self._constants_train = not (model.producer_name == "pytorch" and model.graph.initializer)
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.unsupported: list[str] = []
        self.weights: dict[str, Value] = {}
        self.untrained: set[str] = set()
        self._called: dict[Any, Graph] = {}

    def graph(self, proto: onnx.GraphProto, place: _Place) -> Graph:
        if proto.sparse_initializer:
            self.unsupported.append("sparse initialisers")
        stored = {tensor.name: read_tensor(tensor, self._path) for tensor in proto.initializer}
        inputs = [info.name for info in true_inputs(proto)]
        graph = self._body(inputs, [info.name for info in proto.output], proto.node, stored, place)
        trained = graph.constants.keys() if self._is_ours else trained_keys(graph)
        names: dict[Key, str] = {}
        for key, tensor in graph.constants.items():
            name = stored_name(key)
            may_train = name in stored or (self._constants_train and not self._is_ours)
            if may_train and key in graph.data_keys and is_replaceable(tensor):
                while name in self.weights:
                    name = f"{name}_{len(self.weights)}"
                names[key], self.weights[name] = name, tensor
                self.untrained.update([] if key in trained else [name])
        return replace(graph, weight_names=names)

    def function(self, proto: onnx.FunctionProto, given: Mapping[str, Any], place: _Place) -> Graph:
        arguments = {item.name: item for item in proto.attribute_proto} | dict(given)
        inside = _Place({**place.opsets, **_opsets(proto.opset_import)}, arguments, place.depth + 1)
        return _closed(self._body(proto.input, proto.output, proto.node, {}, inside))

    def _body(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        nodes: Iterable[onnx.NodeProto],
        stored: Mapping[str, np.ndarray],
        place: _Place,
    ) -> Graph:
        check_nesting(place.depth)
        constants: dict[Key, np.ndarray] = dict(stored.items())
        aliases: dict[str, str] = {}
        steps = []
        for node in nodes:
            name, attributes = operator_name(node), _attributes(node, place)
            operands = tuple(aliases.get(key, key) or None for key in node.input)
            if name in _RENAMINGS and len(node.input) == len(node.output) == 1:
                aliases[node.output[0]] = aliases.get(node.input[0], node.input[0])
            elif name == "Constant" and len(attributes) == len(node.output) == 1:
                [(kind, attribute)] = attributes.items()
                value = self._value(attribute, place)
                constants[node.output[0]] = np.asarray(value, _CONSTANT_TYPES.get(kind))
            else:
                for parameter in PARAMETERS.get(name, ()):
                    if (values := attributes.pop(parameter, None)) is not None:
                        operands += (f"{node.name or node.op_type}.{parameter}",)
                        if operands[-1] in constants:
                            operands = (*operands[:-1], f"{operands[-1]}_{len(constants)}")
                        constants[operands[-1]] = np.array(values.floats, np.float32)
                rule, keywords = self._rule(node, attributes, place)
                label = f"{name} {node.name!r}" if node.name else name
                results = tuple(key or None for key in node.output)
                if name in RANDOM or (name == "Dropout" and self._draws):
                    rule, operands = DROPOUT if name == "Dropout" else rule, (KEY, *operands)
                steps.append(Step(label, rule, operands, results, keywords, place.opsets.get("")))
        # A nested graph may read an alias by its own name.
        steps = _with_aliases(steps, aliases)
        results = tuple(aliases.get(key, key) or None for key in outputs)
        graph = Graph(tuple(inputs), results, tuple(steps), constants)
        graph = with_idioms_merged(in_real_numbers(graph)).computing(results)
        return with_own_draws(graph)

    def _value(self, attribute: AttributeProto, place: _Place) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, place._replace(depth=place.depth + 1))
            case AttributeProto.TENSOR:
                return read_tensor(attribute.t, self._path)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.SPARSE_TENSOR:
                raise UnsupportedOpError("it holds sparse tensors")
        try:
            return onnx.helper.get_attribute_value(attribute)
        except ValueError:
            raise LoadError(f"the attribute {attribute.name!r} is damaged") from None

    def _rule(
        self, node: onnx.NodeProto, attributes: Mapping[str, AttributeProto], place: _Place
    ) -> tuple[Rule, dict[str, Any]]:
        name = operator_name(node)
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            call = (id(function), *((k, v.SerializeToString()) for k, v in attributes.items()))
            if call not in self._called:
                self._called[call] = self.function(function, attributes, place)
            return CALL, {"body": self._called[call]}
        rule = RULES.get(name)
        if rule is None and (schema := _defined_by_onnx(node, place)):
            expand = functools.partial(self._expanded, schema, node, attributes, place)
            return Rule(expand, raw=ALL_OPERANDS), {}
        keywords = {key: self._value(item, place) for key, item in attributes.items()}
        if node.domain == _BLOCKED_DOMAIN:
            raise UnsupportedOpError(
                "ONNX Runtime laid its weights out for one processor, which it does not name.\n"
                "  Use the original, or save it at the level ORT_ENABLE_EXTENDED."
            )
        if rule is None:
            self.unsupported.append(name)
        else:
            rule, keywords = upgraded(name, rule, keywords, place.opsets.get("", 1))
            unknown = [key for key in keywords if not rule.takes(key)]
            self.unsupported += [f"{name} with the attribute {key}" for key in unknown]
        return rule or CALL, keywords

    def _expanded(
        self,
        schema: Any,
        node: onnx.NodeProto,
        attributes: Mapping[str, AttributeProto],
        place: _Place,
        *operands: Value,
        context: Context,
    ) -> list[Value]:
        """Run the definition that the ONNX standard gives for an operator."""
        function = onnx.FunctionProto.FromString(
            _definition(schema, node, attributes, place, operands)
        )
        defaults = {
            k: v.default_value for k, v in schema.attributes.items() if v.default_value.name
        }
        wanted = [name if used else "" for name, used in zip(function.output, node.output)]
        function.output[:] = wanted
        self.unsupported.clear()
        graph = self.function(function, defaults | dict(attributes), place._replace(depth=0))
        refuse_operators(self.unsupported)
        return CALL.function(*operands, body=Closure(graph, context.closure.weights))


def _with_aliases(steps: Sequence[Step], aliases: Mapping[str, str]) -> list[Step]:
    result = []
    for step in steps:
        for key in sorted(step.reads & aliases.keys(), key=str):
            result.append(Step("Identity", SAME, (aliases[str(key)],), (key,), {}))
        result.append(step)
    return result


def _defined_by_onnx(node: onnx.NodeProto, place: _Place) -> Any:
    """The schema of an operator that the standard defines in terms of others."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    try:
        schema: Any = onnx.defs.get_schema(node.op_type, place.opsets.get(domain, 1), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    has_definition = schema.has_function or schema.has_context_dependent_function
    return schema if has_definition else None


def _definition(
    schema: Any,
    node: onnx.NodeProto,
    attributes: Mapping[str, AttributeProto],
    place: _Place,
    operands: Sequence[Value],
) -> bytes:
    def chosen(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= place.opsets[schema.domain]), default=min(versions))

    def type_of(x: Value) -> onnx.TypeProto:
        if x is None:
            return onnx.TypeProto()
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(x)))
        shape = [size if isinstance(size, int) else None for size in x.shape]
        return onnx.helper.make_tensor_type_proto(code, shape)

    if not schema.has_context_dependent_function:
        return schema.get_function_with_opset_version(chosen(schema.function_opset_versions))
    bound = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        bound.attribute.append(attribute)
        bound.attribute[-1].name = name
    definition = schema.get_context_dependent_function_with_opset_version(
        chosen(schema.context_dependent_function_opset_versions),
        bound.SerializeToString(),
        [type_of(x).SerializeToString() for x in operands],
    )
    if not definition:
        raise Refusal("has no definition for these attributes and types")
    return definition


def _closed(graph: Graph) -> Graph:
    if undefined := graph.free - {KEY}:
        raise LoadError(f"it uses the tensor {min(map(str, undefined))!r} before defining it")
    return graph


def _gradient(compiler: _Compiler, main: Graph, signature: Signature, place: _Place) -> Graph:
    """The stored VJP. The inputs after its ports are named like the initialisers that feed them."""
    function = compiler.functions.get((_OUR_DOMAIN, signature.gradient, ""))
    if function is None:
        raise LoadError(f"it lacks the function {signature.gradient!r} that its metadata names")
    graph = compiler.function(function, {}, place)
    ports = tuple(key for key in graph.inputs if key not in main.constants)
    constants = {**main.constants, **graph.constants}
    return replace(graph, inputs=ports, constants=constants, weight_names=main.weight_names)


def load_onnx(path: Path) -> LoadedFunction:
    model = read_model(path)
    name, signature, is_ours = read_signature(model)
    draws = len(signature.inputs) > len(true_inputs(model.graph))
    compiler = _Compiler(model, path, is_ours, draws)
    place = _Place(_opsets(model.opset_import), {}, 0)
    main = compiler.graph(model.graph, place)
    gradient = _gradient(compiler, main, signature, place) if signature.gradient else None
    refuse_operators(compiler.unsupported)
    main = _closed(taking_key(main) if draws else main)
    entry = Entry(signature, main.run, gradient.run if gradient else None, is_ours)
    return LoadedFunction(path, {name: entry}, compiler.weights, untrained=compiler.untrained)
