"""Evaluates a graph in JAX, one rule for each op. A variable's handle stands for its value."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from outjax.errors import OutjaxError, Refusal
from outjax.loading.graphs import ALL_OPERANDS, Rule, Rules
from outjax.loading.obstacles import Obstacle, note_obstacle
from outjax.loading.values import Value, apply_rule, has_symbols, is_known, is_small
from outjax.targets.savedmodel import compat
from outjax.targets.savedmodel.compat import FuncGraph, Operation, Tensor, tf
from outjax.targets.savedmodel.lowering import NO_GRADIENT

RULES = Rules()
# `rule(*arrays, **attributes)`. A keyword named `op` takes the op itself.
translates = RULES.add
# `rule(frame, op, inputs)`, for ops that need more than arrays and attributes.
interprets = functools.partial(RULES.add, raw=ALL_OPERANDS)
# Their result may be large however small their operands are.
_INFLATING = ("Fill", "BroadcastTo", "Tile")


class Untranslatable(Exception):
    """The graph must be left to TensorFlow. The message names the ops that are the reason."""


def _apply(rule: Rule, frame: "Frame", op: Operation, inputs: list[Value]) -> list[Value]:
    if rule.raw is ALL_OPERANDS:
        return list(rule.function(frame, op, inputs))
    names = [p.name for p in rule.parameters.values() if p.kind is p.KEYWORD_ONLY]
    attrs = {name: op if name == "op" else attribute(op, name) for name in names}
    raw = [index % len(inputs) for index in rule.raw]
    return apply_rule(functools.partial(rule.function, **attrs), inputs, folds=rule.folds, raw=raw)


def attribute(op: Operation, name: str) -> Any:
    value = op.get_attr(name)
    if isinstance(value, tf.DType):
        return np.dtype(value.as_numpy_dtype)
    return value.decode() if isinstance(value, bytes) else value


def walk(graph: FuncGraph) -> Iterator[Operation]:
    """Every op, those of called functions included."""
    pending, seen = [graph], {graph}
    while pending:
        for op in pending.pop().get_operations():
            yield op
            fresh = [called for called in compat.called_graphs(op) if called not in seen]
            seen.update(fresh)
            pending += fresh


@dataclass(frozen=True)
class Frame:
    """One call of a graph. Ops run when their results are first asked for."""

    graph: FuncGraph
    values: dict[str, Value]
    variables: Mapping[int, Value]  # by `variables.identity` of the handle
    # While differentiating, gives an op's results the gradient that TensorFlow would give them.
    attach_gradient: Callable[["Frame", Operation, list[Value], list[Value]], list[Value]] | None
    caller: "Frame | None" = None

    def enter(self, graph: FuncGraph, arguments: Sequence[Value]) -> "Frame":
        values = dict(zip((x.name for x in graph.inputs), arguments, strict=True))
        return replace(self, graph=graph, values=values, caller=self)

    def call(self, graph: FuncGraph, arguments: Sequence[Value]) -> list[Value]:
        _raise_certain_failures(graph)
        frame = self.enter(graph, arguments)
        return [frame.value(output) for output in graph.outputs]

    def value(self, tensor: Tensor) -> Value:
        pending = [tensor]
        while pending:
            op = pending[-1].op
            if pending[-1].name in self.values:
                pending.pop()
            elif missing := [x for x in op.inputs if x.name not in self.values]:
                pending += missing
            else:
                self._run(op, [self.values[x.name] for x in op.inputs])
        return self.values[tensor.name]

    def _run(self, op: Operation, inputs: list[Value]) -> None:
        names = [x.name for x in op.outputs]
        results = self._compute(op, inputs)
        self.values.update(zip(names, results))
        if self.attach_gradient:
            self.values.update(zip(names, self.attach_gradient(self, op, inputs, results)))

    def _compute(self, op: Operation, inputs: list[Value]) -> list[Value]:
        try:
            if _is_constant(op, inputs):
                return [np.asarray(x) for x in compat.run_eagerly(op, inputs)]
            if op.type not in RULES:
                raise Untranslatable(op.type)
            return _apply(RULES[op.type], self, op, inputs)
        except OutjaxError:
            raise
        except (
            Refusal,
            LookupError,
            NotImplementedError,
            TypeError,
            ValueError,
            jax.errors.InconclusiveDimensionOperation,
            tf.errors.OpError,
        ) as error:
            note_obstacle(
                error, lambda: Obstacle(op.type, inputs, functools.partial(self._try, op))
            )
            reason = str(error).strip().partition("\n")[0][:200]
            raise Untranslatable(f"{op.type} ({reason})") from error

    def _try(self, op: Operation, inputs: Sequence[Value]) -> None:
        try:
            self._compute(op, list(inputs))
        except Untranslatable as why:
            raise Refusal(str(why)) from None


def _is_constant(op: Operation, inputs: list[Value]) -> bool:
    """Whether TensorFlow can compute the op now, which keeps all arithmetic on shapes known."""
    return (
        bool(inputs)
        and all(is_known(x) and is_small(x.shape) for x in inputs)
        and not has_symbols(*inputs)
        and all(x.dtype.is_numpy_compatible for x in (*op.inputs, *op.outputs))
        and not (op.type in _INFLATING and op.outputs[0].dtype.is_floating)
        and not compat.is_stateful(op)
        and not compat.called_graphs(op)
    )


def _raise_certain_failures(graph: FuncGraph) -> None:
    """Assertions are dropped, as under XLA, except one that stands for a missing gradient."""
    for op in graph.get_operations():
        if op.type == "Assert" and op.inputs[0].op.type == "Const" and len(op.inputs) == 2:
            holds, text = (np.asarray(tf.get_static_value(x)).tolist() for x in op.inputs)
            if not holds and isinstance(text, bytes) and text.startswith(NO_GRADIENT.encode()):
                raise OutjaxError(text.decode())
