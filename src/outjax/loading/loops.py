"""Branches and loops, as the JAX control flow that keeps the most transformations working."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.files.description import LoadError
from outjax.ir.sizes import Dim, is_symbolic
from outjax.ir.types import nan_or_highest
from outjax.loading.graphs import Closure, Graph
from outjax.loading.obstacles import is_certain
from outjax.loading.values import NeedsValue, Value, is_known, number, to_jax

State: TypeAlias = Sequence[Value]

_MOST_COUNTED = 1 << 17
_MOST_UNROLLED = 1 << 12


def branch(index: Value, branches: Sequence[Callable[[], State]]) -> State:
    """Run the branch that a boolean or an integer picks."""
    if not isinstance(index, jax.core.Tracer):
        return branches[int(number(index))]()
    traced = [lambda run=run: list(map(to_jax, run())) for run in branches]
    try:
        return _choose(index, traced)
    except LoadError as error:
        return _choose(index, _with_failures_as_nan(traced, error))
    except TypeError:  # the branches' results differ in shape
        return branches[int(number(index))]()


def _choose(index: Array, branches: Sequence[Callable[[], State]]) -> State:
    if index.dtype == bool:
        return lax.cond(index.reshape(()), branches[1], branches[0])
    return lax.switch(index.reshape(()), branches)


def _with_failures_as_nan(
    branches: Sequence[Callable[[], State]], failure: LoadError
) -> list[Callable[[], State]]:
    """A branch may not suit these shapes, as one for another sample rate. JAX cannot raise."""
    types: dict[int, State] = {}
    for n, run in reversed(list(enumerate(branches))):
        try:
            types[n] = jax.eval_shape(run)
        except LoadError as error:
            if not is_certain(error, bool(types)):
                raise
    if not types:
        raise failure

    def give_nan() -> State:
        results = next(iter(types.values()))
        return [jnp.full(y.shape, nan_or_highest(y.dtype), y.dtype) for y in results]

    return [run if n in types else give_nan for n, run in enumerate(branches)]


def unchanged(body: Graph) -> list[bool]:
    return [before == after for before, after in zip(body.inputs, body.outputs)]


def count_trips(goes_on: Callable[[State], Value], body: Closure, state: State) -> int | None:
    """How often a loop runs, if its known counters settle that.

    `body` maps the state to the next state, and `goes_on` gives `None` when it cannot tell.
    """
    fixed = {n: state[n] for n, same in enumerate(unchanged(body.graph)) if same}
    state = [fixed.get(n, x if is_known(x) and x.size == 1 else None) for n, x in enumerate(state)]
    for trips in range(_MOST_COUNTED):
        verdict = goes_on(state)
        if verdict is None or not number(verdict):
            return None if verdict is None else trips
        state = [fixed.get(n, x) for n, x in enumerate(body.foresee(*state)[: len(state)])]
        if trips < 2:
            body = body.keeping(index for index, x in enumerate(state) if x is not None)
    return None


@dataclass(frozen=True)
class Loop:
    """`step` gives the next state and then the values to stack."""

    step: Callable[..., State]
    state: State
    unchanged: Sequence[bool]  # such parts of the state are not carried, and so stay known

    def _carried(self, state: State) -> list[Array]:
        return [to_jax(x) for x, fixed in zip(state, self.unchanged) if not fixed]

    def _whole(self, carried: Sequence[Array]) -> list[Value]:
        moving = iter(carried)
        return [x if fixed else next(moving) for x, fixed in zip(self.state, self.unchanged)]

    def _advance(self, carried: list[Array], items: State = ()) -> tuple[list[Array], list[Array]]:
        results = self.step(*self._whole(carried), *items)
        following = self._carried(results)
        if [x.shape for x in following] != [x.shape for x in carried]:
            raise NeedsValue
        following = [new.astype(old.dtype) for new, old in zip(following, carried)]
        return following, list(map(to_jax, results[len(self.state) :]))

    def repeat(
        self, trips: Dim, sequences: Sequence[Array] = (), reverse: bool = False
    ) -> list[Value]:
        """A scan, unless the shapes change from one trip to the next."""
        start = self._carried(self.state)
        try:
            # Only an array can give a scan a symbolic length.
            items = sequences, jnp.arange(trips) if is_symbolic(trips) and not sequences else None
            length = None if is_symbolic(trips) else trips
            carried, stacks = lax.scan(
                lambda x, item: self._advance(x, item[0]), start, items, length, reverse
            )
        except NeedsValue:
            if reverse or not isinstance(trips, int) or not 0 < trips <= _MOST_UNROLLED:
                raise
            return self.unroll(lambda trip, _: np.bool_(trip < trips), sequences)
        return [*self._whole(carried), *stacks]

    def repeat_while(self, goes_on: Callable[[State], Value], most: Dim = None) -> list[Value]:
        """For a loop that stacks nothing. With a bound on its trips it can be differentiated."""

        def test(carried: list[Array]) -> Array:
            return to_jax(goes_on(self._whole(carried))).reshape(())

        def advance(carried: list[Array]) -> list[Array]:
            return self._advance(carried)[0]

        def advance_or_rest(carried: list[Array], _: None) -> tuple[list[Array], None]:
            return lax.cond(test(carried), advance, lambda rest: rest, carried), None

        start = self._carried(self.state)
        try:
            if isinstance(most, int) and 0 <= most <= _MOST_UNROLLED:
                return self._whole(lax.scan(advance_or_rest, start, None, most)[0])
            return self._whole(lax.while_loop(test, advance, start))
        except NeedsValue:
            return self.unroll(lambda _, state: goes_on(state))

    def unroll(
        self, goes_on: Callable[[int, State], Value], sequences: Sequence[Array] = ()
    ) -> list[Value]:
        state, rows = self.state, list[State]()
        while number(goes_on(len(rows), state)):
            results = self.step(*state, *(sequence[len(rows)] for sequence in sequences))
            state = results[: len(state)]
            rows.append(results[len(state) :])
        if not rows:
            _, stacked = jax.eval_shape(self._advance, self._carried(state))
            return [*state, *(jnp.zeros((0, *y.shape), y.dtype) for y in stacked)]
        return [*state, *(jnp.stack(list(map(to_jax, column))) for column in zip(*rows))]
