"""Branches and loops. A loop that counts along some arrays is the scan that it was lowered from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from outjax.ir.sizes import Dim, is_symbolic
from outjax.loading import loops
from outjax.loading.graphs import ALL_OPERANDS, Closure, Key, Rule, Step
from outjax.loading.stablehlo.table import RULES
from outjax.loading.values import Value, from_sizes, is_known, namespace, number, numbers, to_jax

_WITH_LEADING_AXIS = Rule(lambda x: x[None])
_AS_ROW = Rule(lambda x: x.reshape(x.shape[1:]) if x.shape[0] == 1 else x)


@RULES.add("if", raw=ALL_OPERANDS)
def _load_if(condition: Value, *, region0: Closure, region1: Closure) -> loops.State:
    return loops.branch(condition, [region1, region0])


@RULES.add("case", raw=ALL_OPERANDS)
def _load_case(index: Value, **regions: Closure) -> loops.State:
    last = len(regions) - 1
    index = namespace(index).where((index < 0) | (index > last), last, index)
    return loops.branch(index, list(regions.values()))


@RULES.add("while", raw=ALL_OPERANDS)
def _load_while(*state: Value, region0: Closure, region1: Closure) -> list[Value]:
    cond, body = region0, region1
    loop = loops.Loop(body, state, loops.unchanged(body.graph))
    if counted := _Counted.of(cond, body, state):
        return counted.as_scan() or loop.repeat(counted.trips)
    if (trips := loops.count_trips(lambda state: cond.foresee(*state)[0], body, state)) is not None:
        return loop.repeat(trips)
    return loop.repeat_while(lambda state: cond(*state)[0])


def _foresee(closure: Closure, keys: Sequence[Key], state: loops.State) -> list[Value]:
    graph = replace(closure.graph, outputs=tuple(keys)).computing(keys)
    return replace(closure, graph=graph).foresee(*state)


@dataclass(frozen=True)
class _Counted:
    """A loop whose counter goes up by one, from one known value to another."""

    body: Closure
    state: loops.State
    fixed: loops.State  # the state, with `None` for what changes
    counter: int
    trips: Dim

    @classmethod
    def of(cls, cond: Closure, body: Closure, state: loops.State) -> "_Counted | None":
        test = cond.graph.producers.get(cond.graph.outputs[0])
        if not test or test.attributes.get("comparison_direction") != "LT":
            return None
        if test.inputs[0] not in cond.graph.inputs:
            return None
        counter = cond.graph.inputs.index(test.inputs[0])
        step = body.graph.producers.get(body.graph.outputs[counter])
        if not step or (step.label, step.inputs[0]) != ("add", body.graph.inputs[counter]):
            return None
        fixed = [x if same else None for x, same in zip(state, loops.unchanged(body.graph))]
        known = (*_foresee(cond, test.inputs[1:], fixed), *_foresee(body, step.inputs[1:], fixed))
        if not all(map(is_known, (*known, state[counter]))) or number(known[1]) != 1:
            return None
        distance = number(known[0]) - number(state[counter])
        if isinstance(distance, float):
            return None
        return cls(body, state, fixed, counter, jax.core.max_dim(distance, 0))

    def as_scan(self) -> list[Value] | None:
        """With the rows that it reads and writes in turn as the scan's inputs and outputs."""
        graph, directions = self.body.graph, self._directions()
        if not directions:
            return None
        backwards = directions[0][1]
        rows = [step for step, own in directions if own == backwards]
        reads = [step for step in rows if step.label != "dynamic_update_slice"]
        writes = {graph.outputs.index(step.outputs[0]): step for step in rows if step not in reads}
        items = {step.outputs: ("row", *step.outputs) for step in reads}
        steps = (
            replace(step, rule=_WITH_LEADING_AXIS, inputs=(items[step.outputs],), attributes={})
            if step.outputs in items
            else step
            for step in graph.steps
        )
        kept = (graph.inputs[n] if n in writes else key for n, key in enumerate(graph.outputs))
        ends = [
            Step(step.label, _AS_ROW, step.inputs[1:2], (("row", *step.outputs),), {})
            for step in writes.values()
        ]
        outputs = (*kept, *(step.outputs[0] for step in ends))
        inputs = (*graph.inputs, *items.values())
        scanned = replace(graph, inputs=inputs, outputs=outputs, steps=(*steps, *ends)).computing(
            outputs
        )
        unchanged = loops.unchanged(scanned)[: len(self.state)]
        loop = loops.Loop(replace(self.body, graph=scanned), self.state, unchanged)
        sequences = [to_jax(self._array(step)) for step in reads]
        results = loop.repeat(self.trips, sequences, backwards)
        for n, stack in zip(writes, results[len(self.state) :]):
            if stack.shape != self.state[n].shape:
                return None
            results[n] = stack
        return results[: len(self.state)]

    def _array(self, step: Step) -> Value:
        graph, key = self.body.graph, step.inputs[0]
        return self.state[graph.inputs.index(key)] if key in graph.inputs else self.body.outer[key]

    def _directions(self) -> list[tuple[Step, bool]]:
        """The steps that move along an array's rows, and whether each goes backwards."""
        if self.trips == 0:
            return []
        start = number(self.state[self.counter])
        scope = next((x.scope for x in (self.trips, start) if is_symbolic(x)), None)
        [free] = jax.export.symbolic_shape("outjax_trip", scope=scope)
        trip = jax.core.min_dim(free - 1, self.trips - 1)
        state = list(self.fixed)
        state[self.counter] = from_sizes([start + trip], np.int32).reshape(())
        found = []
        for step in filter(self._takes_rows, self.body.graph.steps):
            first, shape = 1 + (step.label == "dynamic_update_slice"), self._array(step).shape
            operands = _foresee(self.body, step.inputs[first:], state)
            if shape[:1] != (self.trips,) or not all(map(is_known, operands)):
                continue
            starts = [size for x in operands for size in numbers(x)]
            sizes = list(step.attributes.get("slice_sizes", (1, *shape[1:])))
            if step.label == "real_dynamic_slice":
                starts, limits, strides = map(numbers, operands)
                sizes = [b - a for a, b in zip(starts, limits)] if {*strides} == {1} else []
            is_row = sizes == [1, *shape[1:]] and all(size == 0 for size in starts[1:])
            if is_row and starts[0] in (trip, self.trips - 1 - trip):
                found.append((step, starts[0] != trip))
        return found

    def _takes_rows(self, step: Step) -> bool:
        """Whether it reads an array that stays, or updates one that nothing else reads."""
        graph = self.body.graph
        if not step.label.endswith(("dynamic_slice", "dynamic_update_slice")):
            return False
        if (key := step.inputs[0]) not in graph.inputs:
            return key in graph.free and step.label != "dynamic_update_slice"
        position = graph.inputs.index(key)
        if step.label != "dynamic_update_slice":
            return graph.outputs[position] == key
        uses = [x for other in graph.steps for x in other.reads] + list(graph.outputs)
        is_private = uses.count(key) == uses.count(step.outputs[0]) == 1
        return is_private and graph.outputs[position] == step.outputs[0]
