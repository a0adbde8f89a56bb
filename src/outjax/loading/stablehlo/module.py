"""Turning a module into one graph of rules, with every call replaced by the function's body."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from outjax.errors import Refusal
from outjax.files.description import LoadError, refuse_operators
from outjax.loading.graphs import ALL_OPERANDS, MAX_STEPS, Graph, Key, Rule, Step
from outjax.loading.stablehlo.idioms import Idioms
from outjax.loading.stablehlo.reading import Block, Module, Operation
from outjax.loading.stablehlo.table import RULES
from outjax.loading.values import Value, canonical, cast, to_jax
from outjax.loading.weights import is_replaceable

for _family in ("control", "elementwise", "linear_algebra", "reductions", "shapes"):
    importlib.import_module(f"outjax.loading.stablehlo.{_family}")

_DEEPEST_CALL = 100  # every function of `jax.numpy` is one


@dataclass(frozen=True)
class MainFunction:
    graph: Graph
    is_wide: bool

    @property
    def weights(self) -> dict[str, Value]:
        return {name: self.graph.constants[key] for key, name in self.graph.weight_names.items()}

    def run(
        self, weights: Mapping[str, Value], inputs: Sequence[Value], dtypes: Sequence[Any] = ()
    ) -> list[jax.Array]:
        """With 64-bit types inside if the module has them, and JAX's current ones outside."""
        with (
            jax.enable_x64(True) if self.is_wide else contextlib.nullcontext(),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            constants = self.weights
            weights = {name: x.astype(constants[name].dtype) for name, x in weights.items()}
            inputs = [
                x.astype(dtype) if self.is_wide and isinstance(dtype, np.dtype) else x
                for x, dtype in itertools.zip_longest(inputs, dtypes)
            ]
            outputs = list(map(to_jax, self.graph.run(weights, inputs)))
        return [y.astype(canonical(y.dtype)) for y in outputs]


def main_function(
    module: Module, platforms: Sequence[str], *, checks_shapes: bool = True
) -> MainFunction:
    """A module for several platforms takes the index of one first, and is given the CPU's."""
    compiler = _Compiler(module, checks_shapes)
    graph = compiler.graph(module.functions["main"], {}, 0)
    if len(platforms) > 1:
        names = [name.lower() for name in platforms]
        index = np.array(names.index("cpu") if "cpu" in names else 0, np.int32)
        compiler.constants[graph.inputs[0]], graph = index, replace(graph, inputs=graph.inputs[1:])
    else:
        refuse_operators(compiler.unsupported)
    constants = {key: x for key, x in compiler.constants.items() if key in graph.free}
    used = dict.fromkeys(
        key for step in graph.steps for key in sorted(step.reads & constants.keys())
    )
    stored = [key for key in used if is_replaceable(constants[key])]
    names_by_key: dict[Key, str] = {key: f"weight_{n}" for n, key in enumerate(stored)}
    return MainFunction(
        replace(graph, constants=constants, weight_names=names_by_key), module.is_wide
    )


def _refuse(*_: Value) -> None:
    raise Refusal("is an operation that outjax lacks")


@functools.cache
def _giving_int32(name: str) -> Rule:
    """Arithmetic on sizes is done in 64 bits, whatever the module says."""
    rule = RULES[name]

    @functools.wraps(rule.function)
    def function(*operands: Value, **attributes: Any) -> Value:
        result = rule.function(*operands, **attributes)
        return cast(result, np.int32) if hasattr(result, "astype") else result

    return replace(rule, function=function)


class _Compiler:
    def __init__(self, module: Module, checks_shapes: bool) -> None:
        self._functions, self._checks_shapes = module.functions, checks_shapes
        self._keys, self._visits = itertools.count(), itertools.count()
        self._stored: dict[int, Key] = {}  # a function that is called twice has its weights once
        self._producers: dict[Key, Step] = {}
        self.constants: dict[Key, Value] = {}
        self.unsupported: list[str] = []

    def graph(self, block: Block, outer: dict[int, Key], depth: int) -> Graph:
        inputs, steps = tuple(next(self._keys) for _ in block.arguments), list[Step]()
        outputs = self._inline(block, inputs, outer, steps, depth)
        return Idioms(self.constants, self._producers).merged(Graph(inputs, outputs, tuple(steps)))

    def _inline(
        self,
        block: Block,
        inputs: Sequence[Key],
        keys: dict[int, Key],
        steps: list[Step],
        depth: int,
    ) -> tuple[Key, ...]:
        if depth > _DEEPEST_CALL:
            raise LoadError(
                f"its functions call themselves, or nest more than {_DEEPEST_CALL} deep"
            )
        keys.update(zip(block.arguments, inputs, strict=True))
        for operation in block.operations:
            if next(self._visits) > MAX_STEPS:
                raise LoadError(f"its functions expand to more than {MAX_STEPS:,} operators")
            keys.update(zip(operation.results, self._add(operation, keys, steps, depth)))
        return tuple(keys[value] for value in block.results)

    def _add(
        self, operation: Operation, keys: dict[int, Key], steps: list[Step], depth: int
    ) -> Sequence[Key]:
        name, attributes = operation.name, dict(operation.attributes)
        inputs = tuple(keys[value] for value in operation.operands)
        if name == "composite" and attributes["name"] in RULES and "." in attributes["name"]:
            name, attributes = attributes["name"], attributes.get("composite_attributes", {})
        if name in ("func.call", "composite"):
            callee = self._functions[attributes.get("callee") or attributes["decomposition"]]
            return self._inline(callee, inputs, {}, steps, depth + 1)
        if name == "shape_assertion" and not self._checks_shapes:
            return ()
        if name == "constant":
            if (key := self._stored.get(operation.results[0])) is None:
                key = self._stored[operation.results[0]] = next(self._keys)
                self.constants[key] = attributes["value"]
            if operation.types[0] and attributes["value"].shape == operation.types[0].shape:
                return (key,)
            name, inputs, attributes = "broadcast_in_dim", (key,), {"broadcast_dimensions": ()}
        if "indices_of_shape_operands" in attributes:  # they give the results' free sizes
            inputs = inputs[: -len(operation.results)]
        for holder in ("mhlo.backend_config", "backend_config", "mhlo.attributes"):
            attributes |= held if isinstance(held := attributes.get(holder), dict) else {}
        called = (self._functions[callee] for callee in attributes.get("called_computations", ()))
        regions = {
            f"region{n}": self.graph(block, keys if operation.regions else {}, depth + 1)
            for n, block in enumerate(operation.regions or called)
        }
        rule = self._rule(name, operation)
        wanted = {k: v for k, v in (attributes | regions).items() if k in rule.parameters}
        outputs = tuple(next(self._keys) for _ in operation.results)
        step = Step(
            name, rule, inputs, outputs, regions if name == "case" else wanted, operation.types
        )
        steps.append(step)
        self._producers.update(dict.fromkeys(outputs, step))
        return outputs

    def _rule(self, name: str, operation: Operation) -> Rule:
        if name not in RULES:
            self.unsupported.append(name)
            return Rule(_refuse, raw=ALL_OPERANDS)
        is_int32 = [x and x.dtype for x in operation.types] == [np.dtype(np.int32)]
        return _giving_int32(name) if is_int32 and RULES[name].folds else RULES[name]
