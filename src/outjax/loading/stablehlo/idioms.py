"""Runs of operations that JAX lowers one function to, put back together.

Recognition and differentiation both want the function, and free sizes need its exact meaning.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from outjax.errors import OutjaxError
from outjax.loading.graphs import Graph, Key, Rule, Step
from outjax.loading.stablehlo.elementwise import divide_down
from outjax.loading.stablehlo.table import ELEMENTWISE, RULES
from outjax.loading.values import Value, is_float

# A pattern is a name for an operand, a number, or an operation with patterns for its operands.
_QUOTIENT, _REST = ("divide", "x", "y"), ("remainder", "x", "y")
_SIGNS_DIFFER = ("NE", ("sign", "x"), ("sign", "y"))
_DECAY = ("exponential", ("negate", ("abs", "x")))  # in the logistic function on a GPU
_PATTERNS: list[tuple[Any, Rule]] = [
    (("divide", 1, ("add", 1, ("exponential", ("negate", "x")))), RULES["logistic"]),
    (("divide", ("select", ("GE", "x", 0), 1, _DECAY), ("add", 1, _DECAY)), RULES["logistic"]),
    (
        ("select", ("and", _SIGNS_DIFFER, ("NE", _REST, 0)), ("subtract", _QUOTIENT, 1), _QUOTIENT),
        Rule(functools.partial(divide_down, "floor_divide"), folds=True),
    ),
    (
        (
            "select",
            ("and", ("NE", ("LT", _REST, 0), ("LT", "y", 0)), ("NE", _REST, 0)),
            ("add", _REST, "y"),
            _REST,
        ),
        Rule(functools.partial(divide_down, "mod"), folds=True),
    ),
]
# These become approximations that differ between releases, so they are known by their values.
_SPECIAL: Sequence[Callable[..., Any]] = (lax.erfc, lax.erf, lax.erf_inv, lax.lgamma, lax.digamma)
_FEWEST_STEPS, _MOST_STEPS = 16, 400
_POINTS = np.concatenate(
    [np.linspace(-12.01, 12, 1500), np.linspace(-0.9999, 0.9999, 500), np.geomspace(1e-9, 1e9, 99)]
)
_POINTS = np.concatenate([_POINTS, -_POINTS[-99:] - 0.3, [0, np.inf, np.nan]])


@dataclass(frozen=True)
class Idioms:
    """Keys are unique in a module, and a region may read what is outside it."""

    constants: Mapping[Key, Value]
    producers: Mapping[Key, Step]

    def merged(self, graph: Graph) -> Graph:
        steps, order = [], {key: n for n, step in enumerate(graph.steps) for key in step.outputs}
        needed = set(graph.outputs)
        for step in reversed(graph.steps):
            if step.outputs and needed.isdisjoint(step.outputs):
                continue
            if step.label in ELEMENTWISE:
                step = self._by_pattern(step, order) or self._by_values(step, order) or step
            needed |= step.reads
            steps.append(step)
        return replace(graph, steps=tuple(reversed(steps)))

    def _uniform(self, key: Key) -> Value:
        """The one value of a constant's elements."""
        step = self.producers.get(key)
        if step and step.label.endswith("broadcast_in_dim"):
            return self._uniform(step.inputs[0])
        constant = self.constants.get(key)
        return constant if constant is not None and constant.ndim == 0 else None

    def _by_pattern(self, step: Step, order: Mapping[Key, int]) -> Step | None:
        def matches(pattern: Any, key: Key, names: dict[str, Key]) -> bool:
            if isinstance(pattern, str):
                return names.setdefault(pattern, key) == key
            if isinstance(pattern, int):
                return bool(self._uniform(key) == pattern)
            source = self.producers[key] if key in order else None
            return (
                source is not None
                and source.attributes.get("comparison_direction", source.label) == pattern[0]
                and all(matches(*pair, names) for pair in zip(pattern[1:], source.inputs))
            )

        for pattern, rule in _PATTERNS:
            names: dict[str, Key] = {}
            is_real = step.details[0].dtype.kind != "c"
            if is_real and matches(pattern, step.outputs[0], names):
                inputs = tuple(names[name] for name in sorted(names))
                return replace(step, label="function", rule=rule, inputs=inputs, attributes={})
        return None

    def _by_values(self, last: Step, order: Mapping[Key, int]) -> Step | None:
        dtype = last.details[0].dtype
        if not is_float(dtype) or (found := self._of_one_operand(last, order)) is None:
            return None
        operand, steps = found
        source = self.producers.get(operand)
        if source and source.details[source.outputs.index(operand)].dtype != dtype:
            return None
        graph = Graph((operand,), last.outputs, tuple(steps))
        graph = replace(graph, constants={key: self._uniform(key) for key in graph.free})
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            points = jnp.asarray(_POINTS).astype(dtype)
            try:
                got = np.asarray(graph.run({}, [points])[0], np.float64)
            except OutjaxError:
                return None
            precision = 64 * float(jnp.finfo(dtype).eps) if dtype.itemsize > 2 else 0.02
            for function in _SPECIAL:
                wanted = np.asarray(function(points), np.float64)
                if np.isclose(got, wanted, precision, precision / 8, equal_nan=True).all():
                    return replace(
                        last,
                        label="function",
                        rule=Rule(function),
                        inputs=(operand,),
                        attributes={},
                    )
        return None

    def _of_one_operand(
        self, last: Step, order: Mapping[Key, int]
    ) -> tuple[Key, list[Step]] | None:
        """The nearest tensor of which a long run of elementwise steps is a function."""
        steps, frontier = [last], {key for key in last.inputs if self._uniform(key) is None}
        while len(frontier) > 1 and len(steps) < _MOST_STEPS:
            latest = max(frontier, key=lambda key: order.get(key, -1))
            if latest not in order or self.producers[latest].label not in ELEMENTWISE:
                return None
            steps.append(self.producers[latest])
            frontier.remove(latest)
            frontier.update(key for key in steps[-1].inputs if self._uniform(key) is None)
        if len(frontier) != 1 or len(steps) < _FEWEST_STEPS:
            return None
        return frontier.pop(), steps[::-1]
