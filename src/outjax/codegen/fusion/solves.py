"""Factorisations and triangular systems that are too large for registers.

The general definitions rewrite a whole matrix at each step. These work in stages on the part that
is left, and where they can they store only the row that a step completes.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.codegen.fusion.table import RULES
from outjax.ir import Node
from outjax.ir.sizes import is_static
from outjax.ir.types import F32, F64, I32
from outjax.ops.definitions import solves
from outjax.ops.definitions.axes import item, positions
from outjax.passes.legalise.support import dtypes, requires

_SMALLEST = 12
_STAGE, _MOST_STAGES = 16, 6
_MOST_IN_REGISTERS = 32  # unknowns, whose steps are written out
_FEWEST_COLUMNS = 4  # of a right-hand side, for vectors to run along its rows


def _is_large(node: Node) -> bool:
    matrices = [x.shape[-2:] for x in node.inputs]
    return all(map(is_static, matrices)) and min(matrices[0]) >= _SMALLEST and 0 not in matrices[-1]


_large = dtypes(F32, F64) & requires("a large matrix", _is_large)


def _on_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: a function of matrices takes batches of them."""

    @functools.wraps(function)
    def batched(*arrays: Array, **attrs: Any) -> Any:
        if not (batch := arrays[0].shape[:-2]):
            return function(*arrays, **attrs)
        flat = [x.reshape(math.prod(batch), *x.shape[-2:]) for x in arrays]
        results = lax.map(lambda xs: function(*xs, **attrs), flat)
        return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), results)

    return batched


def _stages(count: int) -> Iterator[tuple[int, int]]:
    """Each starts on a vector's boundary."""
    size = _STAGE * max(2, -(-count // (_STAGE * _MOST_STAGES)))
    return ((start, min(start + size, count)) for start in range(0, count, size))


def _steps(
    start: int, end: int, step: Callable[[Any, Any], Any], state: Any, unroll: bool = False
) -> Any:
    if unroll:
        return functools.reduce(lambda x, k: step(jnp.int32(k), x), range(start, end), state)
    return lax.fori_loop(np.int32(start), np.int32(end), step, state)


def _with_row(x: Array, row: Array, k: Array, column: int = 0) -> Array:
    return ops.dynamic_update_slice(x, row, k, jnp.int32(column))


@RULES.lowers(solves.cholesky, when=_large)
@_on_each
def _lower_cholesky(a: Array) -> Array:
    """Row by row of the transposed factor, whose rows that are still to come hold zeros."""
    rows, columns = solves.grid(a)
    given, upper = jnp.where(rows <= columns, a.T, 0), jnp.zeros_like(a)

    def complete(start: int, end: int, k: Array, upper: Array) -> Array:
        earlier = item(upper[:end], k, 1).T @ upper[:end, start:]
        row = item(given, k, 0)[:, start:] - earlier
        root, here = jnp.sqrt(item(row, k - start, 1)), columns[start:]
        row = jnp.where(here > k, row / root, jnp.where(here == k, root, 0))
        return _with_row(upper, row, k, start)

    for stage in _stages(len(a)):
        upper = _steps(*stage, functools.partial(complete, *stage), upper)
    is_definite = jnp.all(solves.diagonal(upper) > 0)
    return jnp.where(is_definite, jnp.where(rows >= columns, upper.T, a), jnp.nan)


@RULES.lowers(solves.triangular_solve, when=_large)
@_on_each
def _lower_triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, **attrs: bool
) -> Array:
    if transpose_a == left_side:
        a, lower = a.T, not lower
    b, (rows, columns), count = b if left_side else b.T, solves.grid(a), len(a)
    scale = jnp.ones(count, a.dtype) if attrs["unit_diagonal"] else solves.diagonal(a)

    def place(step: Array) -> Array:
        return step if lower else count - 1 - step

    if b.shape[1] < _FEWEST_COLUMNS:
        # Each element, once it is known, is taken out of the later ones.
        factors = a.T / scale[:, None]

        def substitute(step: Array, x: Array) -> Array:
            k = place(step)
            reduced = x - item(x, k, 1) * item(factors, k, 0)
            return jnp.where(columns > k if lower else columns < k, reduced, x)

        x = (_steps(0, count - 1, substitute, b.T, unroll=b.size <= _MOST_IN_REGISTERS) / scale).T
        return x if left_side else x.T
    strict, x = jnp.where(rows > columns if lower else rows < columns, a, 0), jnp.zeros_like(b)

    def complete(end: int, step: Array, x: Array) -> Array:
        k, known = place(step), slice(end) if lower else slice(count - end, None)
        row = item(b, k, 0) - item(strict, k, 0)[:, known] @ x[known]
        return _with_row(x, row / item(scale, k, 0), k)

    for start, end in _stages(count):
        x = _steps(start, end, functools.partial(complete, end), x)
    return x if left_side else x.T


def _eliminate(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    a, swaps, order = state
    rows, columns = solves.grid(a)
    column = item(a, k, 1)
    best = lax.argmax(jnp.where(rows >= k, jnp.abs(column), -1)[:, 0], 0, I32)
    row, pivot = item(a, best, 0), item(column, best, 0)
    column = jnp.where(rows == best, item(column, k, 0), column)
    factors = column / jnp.where(pivot == 0, 1, pivot)
    a, order = (
        _with_row(_with_row(x, item(x, k, 0), best), item(x, best, 0), k) for x in (a, order)
    )
    reduced = jnp.where(columns == k, factors, a - factors * row)
    a = jnp.where((rows > k) & (columns >= k), reduced, a)
    return a, ops.dynamic_update_slice(swaps, best[None], k), order


@RULES.lowers(solves.lu, when=_large)
@_on_each
def _lower_lu(a: Array) -> tuple[Array, Array, Array]:
    def factored(a: Array, ends: list[int]) -> tuple[Array, Array, Array]:
        end = ends[0]
        start = a, jnp.zeros(end, I32), positions(len(a))[:, None]
        a, swaps, order = _steps(0, end, _eliminate, start)
        if len(ends) == 1:
            return a, swaps, order
        rest, later, moves = factored(a[end:, end:], [n - end for n in ends[1:]])
        left, moved = (ops.lookup(x[end:], moves[:, 0], axis=0) for x in (a[:, :end], order))
        a = jnp.concatenate([a[:end], jnp.concatenate([left, rest], 1)])
        return a, jnp.concatenate([swaps, later + end]), jnp.concatenate([order[:end], moved])

    packed, swaps, order = factored(a, [end for _, end in _stages(min(a.shape))])
    return packed, swaps, order[:, 0]
