"""Telling what a small region computes, which JAX had by name before it was lowered."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax.loading.graphs import Closure
from outjax.loading.values import Value, is_float, to_jax

_TRIALS = 4096


def combiner(region: Closure) -> str | None:
    """The one operation that a region applies to its two arguments, or "second"."""
    graph = region.graph
    if not graph.steps and graph.outputs == graph.inputs[1:]:
        return "second"
    if len(graph.steps) == 1 and graph.steps[0].outputs == graph.outputs:
        step = graph.steps[0]
        is_swapped = step.inputs[::-1] == graph.inputs and step.label != "subtract"
        return step.label if step.inputs == graph.inputs or is_swapped else None
    return None


def _samples(dtype: Any, seed: int) -> np.ndarray:
    """Few values, so that there are many ties."""
    values = (
        [-np.inf, -2, -1, -0.0, 0, 1, 2, np.inf, np.nan] if is_float(dtype) else [-2, -1, 0, 1, 2]
    )
    return np.random.default_rng(seed).choice(values, _TRIALS).astype(dtype)


def behaviour(region: Closure, dtypes: Sequence[Any]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """A region's arguments and results, on every kind of order that its arguments can stand in."""
    arguments = list(map(_samples, dtypes, itertools.count()))
    with jax.ensure_compile_time_eval():
        results = region(*map(jnp.asarray, arguments))
        return arguments, [np.broadcast_to(to_jax(y), _TRIALS) for y in results]


def _ranks(x: np.ndarray) -> np.ndarray:
    """As `lax.sort` orders: NaN last, and the two zeros equal."""
    return np.nan_to_num(x.astype(np.float64), nan=1e30, posinf=1e29, neginf=-1e29)


def sort_keys(comparator: Closure, operands: Sequence[Value]) -> int | None:
    """How many leading operands it sorts by, if it sorts as `lax.sort` does."""
    arguments, [before] = behaviour(comparator, [x.dtype for x in operands for _ in range(2)])
    less, tied = np.zeros(_TRIALS, bool), np.ones(_TRIALS, bool)
    for count, (a, b) in enumerate(zip(arguments[::2], arguments[1::2]), 1):
        less |= tied & (_ranks(a) < _ranks(b))
        tied &= _ranks(a) == _ranks(b)
        if np.array_equal(before, less):
            return count
    return None


def sorts_down(comparator: Closure, operands: Sequence[Value]) -> bool:
    """Whether it puts larger values of the first operand first, as `lax.top_k` does."""
    (a, b, *_), [before] = behaviour(comparator, [x.dtype for x in operands for _ in range(2)])
    plain = ~(np.isnan(a) | np.isnan(b) | ((a == 0) & (b == 0)))
    return np.array_equal(before[plain], (a > b)[plain])


def position_picked(region: Closure, values: Value, indices: Value) -> Callable[..., Any] | None:
    """`lax.argmax` or `lax.argmin`, if the region is its step: NaN wins, and then the first."""
    (a, i, b, j), (_, picked) = behaviour(region, [values.dtype, indices.dtype] * 2)
    for function, wins in ((jax.lax.argmax, a > b), (jax.lax.argmin, a < b)):
        if np.array_equal(picked, np.where(wins | np.isnan(a) | ((a == b) & (i < j)), i, j)):
            return function
    return None
