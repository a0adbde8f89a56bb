"""If, Loop and Scan."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import Refusal
from outjax.ir.sizes import Dim, is_symbolic
from outjax.loading import loops
from outjax.loading.graphs import ALL_OPERANDS, Closure, Context, Rule, Step
from outjax.loading.randomness import KEY, salted
from outjax.loading.values import Items, Value, is_known, number, saturated, to_jax
from outjax.targets.onnx.loader.table import RULES


@RULES.add("If", raw=ALL_OPERANDS)
def _load_if(condition: Value, *, then_branch: Closure, else_branch: Closure) -> loops.State:
    return loops.branch(condition, [else_branch, then_branch])


@RULES.add("Loop", raw=ALL_OPERANDS)
def _load_loop(most: Value = None, go: Value = None, *carried: Value, body: Closure) -> list[Value]:
    if KEY in body.graph.free:
        body = replace(body, graph=salted(body.graph, body.graph.inputs[0]))
    graph = body.graph
    state = [np.array(0), np.array(True) if go is None else go.reshape(()), *carried]
    most = None if most is None else saturated(most).reshape(())

    def step(trip: Value, go: Value, *carried: Value) -> loops.State:
        again, *results = body(trip, go, *carried)
        return [trip + 1, again.reshape(()), *results]

    def goes_on(state: loops.State) -> Value:
        if most is None:
            return state[1]
        if all(map(is_known, (most, *state[:2]))) and most.dtype != object:
            return state[1] & (state[0] < most)
        return to_jax(state[1]) & (to_jax(state[0]) < to_jax(most))

    # The condition stays true if the body says so whatever the trip and the state.
    again = body.foresee(None, np.array(True), *[None] * len(carried))[0]
    steady = again is not None and bool(number(again))
    same = [before == after for before, after in zip(graph.inputs[2:], graph.outputs[1:])]
    loop = loops.Loop(step, state, [False, steady, *same])
    if any(isinstance(x, Items) for x in carried):
        return loop.unroll(lambda _, state: goes_on(state))[2:]
    bound = jax.core.max_dim(number(most), 0) if is_known(most) else None
    if steady and bound is not None and is_known(state[1]):
        return loop.repeat(bound if state[1] else 0)[2:]
    if not steady and (trips := _count_trips(body, state, bound)) is not None:
        return loop.repeat(trips)[2:]
    if len(graph.outputs) > 1 + len(carried):
        return loop.unroll(lambda _, state: goes_on(state))[2:]
    return loop.repeat_while(goes_on, bound)[2:]


def _count_trips(body: Closure, state: loops.State, bound: Dim) -> int | None:
    if is_symbolic(bound):
        return None
    # The body takes the trip's number, but does not give the next one.
    graph, following = body.graph, object()
    add_one = Step(
        "Loop", Rule(lambda trip: trip + 1, folds=True), graph.inputs[:1], (following,), {}
    )
    counting = replace(graph, outputs=(following, *graph.outputs), steps=(*graph.steps, add_one))

    def goes_on(state: loops.State) -> Value:
        return state[1] if bound is None or state[0] < bound else np.array(False)

    return loops.count_trips(goes_on, replace(body, graph=counting), state)


def _oriented(x: jax.Array, backwards: int) -> jax.Array:
    return jnp.flip(x, 0) if backwards else x


@RULES.add("Scan", raw=ALL_OPERANDS)
def _load_scan(
    *operands: Value,
    body: Closure,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    context: Context,
) -> list[Value]:
    if context.step.details < 9:
        raise Refusal("has a batch axis before opset 9, which outjax does not read")
    if KEY in body.graph.free:
        raise Refusal("draws random numbers at each step, which outjax reads only in a Loop")
    count, zeros = len(operands) - num_scan_inputs, [0] * (len(operands) + len(body.graph.outputs))
    sequences = [
        _oriented(jnp.moveaxis(to_jax(x), axis, 0), backwards)
        for x, axis, backwards in zip(
            operands[count:], scan_input_axes or zeros, scan_input_directions or zeros
        )
    ]
    same = loops.unchanged(body.graph)[:count]
    results = loops.Loop(body, operands[:count], same).repeat(sequences[0].shape[0], sequences)
    stacks = zip(results[count:], scan_output_axes or zeros, scan_output_directions or zeros)
    return [*results[:count], *(jnp.moveaxis(_oriented(y, b), 0, axis) for y, axis, b in stacks)]
