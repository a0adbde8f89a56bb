"""A file's graph as a list of steps, and the interpreter that runs it."""

import functools
import inspect
import itertools
import random
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from jax.core import Tracer

from outjax.errors import OutjaxError, Refusal
from outjax.files.description import LoadError, check_nesting
from outjax.loading.obstacles import Obstacle, note_obstacle
from outjax.loading.quantised import KERNELS, Packed, unpacked
from outjax.loading.values import (
    NeedsValue,
    Value,
    apply_rule,
    blaming,
    is_known,
    is_small,
    numbers,
)

Key: TypeAlias = Any  # names a tensor; `None` is an operand that was left out
Scope: TypeAlias = MutableMapping[Key, Value]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Functions that call each other many times can describe far more work than their file holds.
MAX_STEPS = 2_000_000


@dataclass(frozen=True)
class Rule:
    """An operator: a function of its operands, with its attributes as keywords."""

    function: Callable[..., Any]
    folds: bool = False  # it also computes with NumPy arrays
    static: Sequence[int] = ()  # operands such as shapes: unconverted, and never weights
    raw: Sequence[int] = ()  # other operands that it takes unconverted
    untrained: Sequence[int] = ()  # operands such as statistics and bounds
    measures: bool = False  # it reads only its operand's shape
    affine: bool = False  # on integers it only moves, adds or subtracts elements

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def takes(self, attribute: str) -> bool:
        kinds = [parameter.kind for parameter in self.parameters.values()]
        return attribute in self.parameters or inspect.Parameter.VAR_KEYWORD in kinds


ALL_OPERANDS = range(2**31)


class Rules(dict[str, Rule]):
    def add(self, *names: str, **options: Any) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            self.update(dict.fromkeys(names, Rule(function, **options)))
            return function

        return register


@dataclass(frozen=True)
class Step:
    label: str  # for errors
    rule: Rule
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    attributes: Mapping[str, Any]  # a `Graph` among them reaches the rule as a `Closure`
    details: Any = None  # whatever else the format's rules need to know

    @functools.cached_property
    def graphs(self) -> dict[str, "Graph"]:
        return {name: item for name, item in self.attributes.items() if isinstance(item, Graph)}

    @functools.cached_property
    def reads(self) -> set[Key]:
        return {*self.inputs}.union(*(graph.free for graph in self.graphs.values())) - {None}


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    steps: tuple[Step, ...]
    constants: Mapping[Key, Value] = field(default_factory=dict)
    weight_names: Mapping[Key, str] = field(default_factory=dict)  # constants that may be replaced

    def __post_init__(self) -> None:
        check_nesting(self.depth)
        if self.size > MAX_STEPS:
            raise LoadError(f"its functions expand to more than {MAX_STEPS:,} operators")

    @property
    def children(self) -> list["Graph"]:
        return [graph for step in self.steps for graph in step.graphs.values()]

    @functools.cached_property
    def depth(self) -> int:
        return max((child.depth + 1 for child in self.children), default=0)

    @functools.cached_property
    def size(self) -> int:
        return len(self.steps) + sum(child.size for child in self.children)

    @functools.cached_property
    def all_weight_names(self) -> set[str]:
        return {*self.weight_names.values()}.union(*(g.all_weight_names for g in self.children))

    @functools.cached_property
    def producers(self) -> dict[Key, Step]:
        return {key: step for step in self.steps for key in step.outputs if key is not None}

    @functools.cached_property
    def free(self) -> set[Key]:
        """What it reads before defining it, and so takes from the graphs around it."""
        defined, free = {*self.inputs, *self.constants}, set()
        for step in self.steps:
            free |= step.reads - defined
            defined.update(step.outputs)
        return free | (set(self.outputs) - defined - {None})

    @functools.cached_property
    def static_keys(self) -> set[Key]:
        """The tensors whose values must be known, such as the scales of a resize."""
        keys: set[Key] = set()
        for step in reversed(self.steps):
            keys.update(key for index, key in enumerate(step.inputs) if index in step.rule.static)
            if step.rule.folds and not keys.isdisjoint(step.outputs):
                keys |= step.reads
            for inner in step.graphs.values():
                keys |= inner.static_keys & inner.free
                if step.rule is CALL:
                    passed = zip(step.inputs, inner.inputs)
                    keys.update(key for key, name in passed if name in inner.static_keys)
        return keys - {None}

    @functools.cached_property
    def data_keys(self) -> set[Key]:
        """The tensors that it uses and that may be traced."""
        return set(self.outputs).union(*(step.reads for step in self.steps)) - self.static_keys

    def run(self, weights: Mapping[str, Value], inputs: Sequence[Value]) -> list[Value]:
        return Closure(self, weights)(*inputs)

    def computing(self, outputs: Iterable[Key]) -> "Graph":
        """This graph with only the steps that `outputs` need."""
        needed, steps = set(outputs) - {None}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                steps.append(step)
                needed |= step.reads
        return replace(self, steps=tuple(reversed(steps)))


@dataclass(frozen=True)
class Closure:
    """A graph with the weights, and the values of the graphs around it."""

    graph: Graph
    weights: Mapping[str, Value]
    outer: Scope = field(default_factory=dict)

    def __call__(self, *inputs: Value) -> list[Value]:
        scope: Scope = {key: unpacked(x) for key, x in self._scope(inputs).items()}
        for step in self.graph.steps:
            scope.update(zip(step.outputs, Context(step, self, scope).apply()))
        return [None if key is None else scope[key] for key in self.graph.outputs]

    def foresee(self, *inputs: Value) -> list[Value]:
        """The outputs that NumPy can tell from the known inputs, and `None` for the others."""
        scope = self._scope(inputs)
        for step in self.graph.steps:
            operands: list[Value] = [scope.get(key) for key in step.reads]
            folds = step.rule.folds and all(is_known(x) and is_small(x.shape) for x in operands)
            if folds or (step.rule.measures and all(x is not None for x in operands)):
                scope.update(zip(step.outputs, Context(step, self, scope).apply()))
        return [x if is_known(x := scope.get(key)) else None for key in self.graph.outputs]

    def keeping(self, positions: Iterable[int]) -> "Closure":
        outputs = [self.graph.outputs[position] for position in positions]
        return replace(self, graph=self.graph.computing(outputs))

    def _scope(self, inputs: Sequence[Value]) -> Scope:
        graph = self.graph
        if len(inputs) != len(graph.inputs):
            raise LoadError(f"a graph takes {len(graph.inputs)} inputs but is given {len(inputs)}")
        scope = {key: self.outer.get(key) for key in graph.free} | dict(graph.constants)
        for key, name in graph.weight_names.items():
            if not (KERNELS.get() and isinstance(scope[key], Packed)):  # which must be known
                scope[key] = self.weights.get(name, scope[key])
        return scope | dict(zip(graph.inputs, inputs))


def _call(*operands: Value, body: Closure) -> list[Value]:
    return body(*operands, *[None] * (len(body.graph.inputs) - len(operands)))


CALL = Rule(_call, raw=ALL_OPERANDS)
SAME = Rule(lambda x: x, raw=ALL_OPERANDS)


@dataclass(frozen=True)
class Context:
    """A step as it runs. A rule that has the keyword `context` is given it."""

    step: Step
    closure: Closure
    scope: Scope

    def apply(self) -> list[Value]:
        try:
            return self._results()
        except (OutjaxError, Refusal) as error:
            note_obstacle(error, self._as_obstacle)
            raise

    def _as_obstacle(self) -> Obstacle:
        """The step, after those that compute its traced operands from sizes alone."""
        graph, scope = self.closure.graph, self.scope
        measured = {key for key, x in scope.items() if is_known(x)}
        earlier = []
        for step in itertools.takewhile(lambda step: step is not self.step, graph.steps):
            if step.rule.folds and step.reads <= measured and not measured >= {*step.outputs}:
                measured.update(step.outputs)
                earlier.append(step)
        part = Graph((), (), tuple(earlier)).computing(self.step.reads)
        part = replace(part, steps=(*part.steps, self.step))
        part = replace(part, inputs=tuple(part.free))
        operands = [scope.get(key) for key in part.inputs]
        return Obstacle(self.step.label, operands, functools.partial(part.run, {}))

    def _results(self) -> list[Value]:
        step, rule = self.step, self.step.rule
        keywords = dict(step.attributes)
        for name, graph in step.graphs.items():
            keywords[name] = Closure(graph, self.closure.weights, self.scope)
        if "context" in rule.parameters:
            keywords["context"] = self
        with blaming(step.label):
            operands = [None if key is None else self.scope[key] for key in step.inputs]
            raw = [i for i in range(len(operands)) if i in rule.static or i in rule.raw]
            function = functools.partial(rule.function, **keywords)
            results = apply_rule(function, operands, folds=rule.folds, raw=raw)
            if any(key is not None for key in step.outputs[len(results) :]):
                raise ValueError(f"it has {len(results)} outputs, not {len(step.outputs)}")
            return results

    def wants(self, position: int) -> bool:
        outputs = self.step.outputs
        return position < len(outputs) and outputs[position] is not None

    def settled(self, combine: Callable[..., Any], *positions: int) -> list[Any]:
        """Combine operands elementwise, with `None` wherever the result depends on traced values.

        It finds, for one, that a slice from i to i + 2 has a fixed length.
        """
        results = []
        for seed in range(3):
            trial, draw = ChainMap[Key, Value]({}, self.scope), random.Random(seed)
            operands = [numbers(self._tried(self.step.inputs[i], trial, draw)) for i in positions]
            results.append([combine(*elements) for elements in zip(*operands, strict=True)])
        return [first if others == [first] * 2 else None for first, *others in zip(*results)]

    def elements(self, position: int) -> list[Any]:
        """An operand's elements, with `None` for those that are traced."""
        value = self.scope[self.step.inputs[position]]
        if isinstance(value, Tracer):
            return self.settled(lambda element: element, position)
        return numbers(value)

    def distances(self, start: int, end: int) -> list[Any]:
        return self.settled(lambda first, last: last - first, start, end)

    def _tried(self, key: Key, trial: Scope, draw: random.Random) -> Value:
        """A traced value, recomputed with random numbers for whatever is not affine."""
        value, step = trial[key], self.closure.graph.producers.get(key)
        if not isinstance(value, Tracer):
            return value
        if not is_small(value.shape) or value.dtype.kind not in "iu":
            raise NeedsValue
        operands = {read: trial[read] for read in step.reads} if step else {}
        narrow = all(x.dtype.kind in "iu" and is_small(x.shape) for x in operands.values())
        if step and step.rule.affine and narrow and not self._has_traced_positions(step):
            for read in operands:
                trial[read] = np.asarray(self._tried(read, trial, draw))
            trial.update(zip(step.outputs, Context(step, self.closure, trial).apply()))
        else:
            drawn = [draw.randrange(1 << 20) for _ in range(value.size)]
            trial[key] = np.reshape(drawn, value.shape)
        return trial[key]

    def _has_traced_positions(self, step: Step) -> bool:
        """A gather or a slice is affine in its data, but not in where it reads."""
        rule = step.rule
        places = rule.static if rule.raw is ALL_OPERANDS else (*rule.static, *rule.raw)
        keys = (key for n, key in enumerate(step.inputs) if n in places)
        return any(isinstance(self.scope.get(key), Tracer) for key in keys)
