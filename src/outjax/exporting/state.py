"""Deciding which of a model's variables are state, and checking a file that has some."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import Problem, TraceError
from outjax.exporting.tracing import Tracer, graph_of
from outjax.frontend.boundary import Leaf, joined
from outjax.frontend.state import Model, Variable
from outjax.ir import Graph, Node
from outjax.passes.pipeline import simplify
from outjax.targets.protocol import Function
from outjax.targets.reference import compiled

_MOST_NAMED = 8


def find_state(model: Model, tracers: Sequence[Tracer], is_allowed: bool) -> list[Variable]:
    """The variables whose new value, as a graph, is not their old one. Sorted by name."""
    candidates = _assigned(model, tracers)
    if model.misfits and any(tracer.remembers(model) for tracer in tracers):
        name, reason = next(iter(model.misfits.items()))
        raise TraceError(
            f"One call leaves {name} for the next, and it {reason}.\n"
            "  Give it its first value before the export, with the shape and dtype that it keeps."
        )
    if not candidates:
        return []
    graphs = [simplify(tracer.trace(model, candidates).graph) for tracer in tracers]
    changed = _changed(candidates, graphs, is_allowed)
    state = sorted(changed, key=lambda variable: joined(variable.name))
    if state and not is_allowed:
        names = ", ".join(variable.name for variable in state[:_MOST_NAMED])
        more = f" and {len(state) - _MOST_NAMED} more" if len(state) > _MOST_NAMED else ""
        cause = f"The model changes its own variables: {names}{more}."
        remedy = (
            'To keep them from call to call, pass state="ports" or state="internal".'
            " If it is only in training mode, call model.eval() in NNX, or drop training=True."
        )
        raise TraceError(str(Problem(cause, changed[state[0]].source, remedy)))
    return state


def _assigned(model: Model, tracers: Sequence[Tracer]) -> list[Variable]:
    """Traces until every variable that is assigned is an input, of the type that it is given."""
    candidates: list[Variable] = []
    dropped: set[Variable] = set()
    while True:
        settled = True
        for tracer in tracers:
            for variable, new in zip(candidates, tracer.trace(model, candidates).next_state):
                old = variable.leaf_type()
                if old.weak and not new.weak and old.shape == new.shape:
                    # A Python number takes the dtype of the arrays that it meets.
                    variable.initial, settled = jnp.asarray(variable.initial, new.dtype), False
                elif old.type != new.type:
                    model.misfits[variable.name] = _retyped(variable, old, new)
                    dropped.add(variable)
        found = [variable for variable in model.variables.values() if variable not in dropped]
        if settled and found == candidates:
            return candidates
        candidates = found


def _retyped(variable: Variable, old: Leaf, new: Leaf) -> str:
    reason = f"changes from {old.type} to {new.type}"
    if variable.is_declared:
        raise TraceError(
            f"The model's variable {variable.name} {reason}, and a file's state keeps its type.\n"
            '  To export it with state="ports", give it its full shape and final dtype beforehand.'
        )
    return reason


def _changed(
    candidates: Sequence[Variable], graphs: Sequence[Graph], keeps_tallies: bool
) -> dict[Variable, Node]:
    """With a new value of each. One that is not declared counts only if something reads it.

    A tally, such as a running mean, is read only for its own next value.
    """
    count = len(candidates)
    changed = {
        variable: new
        for graph in graphs
        for variable, old, new in zip(candidates, graph.inputs[-count:], graph.outputs[-count:])
        if new is not old
    }
    live = {variable for variable in changed if variable.is_declared}
    for graph in graphs if keeps_tallies else ():
        for variable, old, new in zip(candidates, graph.inputs[-count:], graph.outputs[-count:]):
            is_open = variable.is_users_array and variable not in live and new is not old
            if is_open and Graph(graph.inputs, [new]).uses[old]:
                live.add(variable)
    while True:
        before = len(live)
        for graph in graphs:
            nexts = [y for v, y in zip(candidates, graph.outputs[-count:]) if v in live]
            uses = Graph(graph.inputs, [*graph.outputs[:-count], *nexts]).uses
            live |= {v for v, x in zip(candidates, graph.inputs[-count:]) if uses[x]} & {*changed}
        if len(live) == before:
            return {variable: new for variable, new in changed.items() if variable in live}


def with_state(function: Function, samples: Iterable[list[np.ndarray]]) -> list[list[np.ndarray]]:
    """Each sample, and the state that those before it leave."""
    state = [variable.initial_value() for variable in function.signature.state]
    steps: dict[tuple, Callable[..., list[np.ndarray]]] = {}
    calls: list[list[np.ndarray]] = []
    for sample in samples:
        if state and calls:
            if (shapes := tuple(x.shape for x in calls[-1])) not in steps:
                steps[shapes] = compiled(function.call, calls[-1])
            state = steps[shapes](*calls[-1])[-len(state) :]
        calls.append([*sample, *state])
    return calls


def to_check(function: Function) -> list[Function]:
    """An initial state is mostly zeros, which hide much, so a second call is checked too."""
    count = len(function.signature.state)
    if not count:
        return [function]
    arguments = list(function.examples[:-count])
    if not function.state_is_internal:
        _, second = with_state(function, [arguments] * 2)
        return [function, replace(function, examples=tuple(second))]

    def twice(*arrays: Any) -> list[Any]:
        def step(state: list[Any], _: None) -> tuple[list[Any], list[Any]]:
            results = function.call(*arrays, *state)
            return results[-count:], results[:-count]

        results = jax.lax.scan(step, list(function.examples[-count:]), length=2)[1]
        return [y[-1] for y in results]

    graph = graph_of(twice, [x.type for x in function.imported.inputs[:-count]])
    return [Function(function.name, graph, function.stored_signature, twice, tuple(arguments))]
