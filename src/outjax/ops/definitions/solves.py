"""LU and Cholesky factors, and triangular and tridiagonal systems.

Each is a loop over columns whose step updates the whole matrix under a mask, so that the graph's
size does not depend on the matrix's. Leading axes are a batch.
"""

import jax.numpy as jnp
from jax import Array, core, lax

from outjax.ir import Dim
from outjax.ir.types import I32, is_complex
from outjax.ops.declare import primitive
from outjax.ops.definitions.axes import as_index, item, positions, repeat, take_along
from outjax.ops.definitions.numerics import in_full_precision


def grid(a: Array) -> tuple[Array, Array]:
    """Row and column numbers that broadcast against a matrix."""
    return positions(a.shape[-2])[:, None], positions(a.shape[-1])


def diagonal(a: Array) -> Array:
    count = core.min_dim(*a.shape[-2:])
    steps = positions(count) * as_index(a.shape[-1] + 1)
    return lax.collapse(a, a.ndim - 2).at[..., steps].get(mode="promise_in_bounds")


def adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


def exchanged(order: Array, first: Array, second: Array) -> Array:
    return jnp.where(order == first, second, jnp.where(order == second, first, order))


def _pivot_size(x: Array) -> Array:
    return jnp.abs(x.real) + jnp.abs(x.imag) if is_complex(x.dtype) else jnp.abs(x)


@primitive("lu")
@in_full_precision
def lu(a: Array) -> tuple[Array, Array, Array]:
    """With partial pivoting: the packed factors, LAPACK's row swaps, and their permutation."""
    *batch, height, width = a.shape
    count = core.min_dim(height, width)
    rows, columns = grid(a)

    def eliminate(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, swaps, permutation = state
        size = jnp.where(rows >= k, _pivot_size(item(a, k, -1)), -1)
        best = lax.argmax(size, a.ndim - 2, I32)
        order = exchanged(rows[:, 0], k, best)
        a = take_along(a, order)
        row, column = item(a, k, -2), item(a, k, -1)
        pivot = item(row, k, -1)
        factors = column / jnp.where(pivot == 0, 1, pivot)
        reduced = jnp.where(columns == k, factors, a - factors * row)
        return (
            jnp.where((rows > k) & (columns >= k), reduced, a),
            jnp.where(positions(count) == k, best, swaps),
            take_along(permutation, order),
        )

    swaps, permutation = (jnp.broadcast_to(positions(n), (*batch, n)) for n in (count, height))
    # The last row has nothing below it to eliminate.
    steps = core.max_dim(0, core.min_dim(height - 1, width)) if a.size != 0 else 0
    return repeat(steps, eliminate, (a, swaps, permutation))


@primitive("lu_pivots_to_permutation")
def swaps_to_permutation(swaps: Array, *, permutation_size: Dim) -> Array:
    rows = positions(permutation_size)

    def swap(k: Array, permutation: Array) -> Array:
        other = jnp.clip(item(swaps, k, -1), 0, as_index(permutation_size - 1))
        return take_along(permutation, exchanged(rows, k, other))

    unmoved = jnp.broadcast_to(rows, (*swaps.shape[:-1], permutation_size))
    return repeat(swaps.shape[-1] if swaps.size != 0 else 0, swap, unmoved)


@primitive("cholesky")
@in_full_precision
def cholesky(a: Array) -> Array:
    """Replaces the lower triangle. A matrix that is not positive definite gives NaN throughout."""
    if a.size == 0:
        return a
    rows, columns = grid(a)

    # Columns stay unscaled until the end, when each is divided by the root of its pivot.
    def eliminate(k: Array, a: Array) -> Array:
        column = item(a, k, -1)
        return jnp.where(columns > k, a - column / item(column, k, -2).real * adjoint(column), a)

    reduced = repeat(a.shape[-1] - 1, eliminate, a)
    pivots = diagonal(reduced).real[..., None, :]
    roots = jnp.sqrt(pivots)
    factor = jnp.where(rows > columns, reduced / roots, jnp.where(rows == columns, roots, a))
    return jnp.where(jnp.all(pivots > 0, -1, keepdims=True), factor, not_a_number(a))


def not_a_number(like: Array) -> Array:
    return jnp.asarray(complex(jnp.nan, jnp.nan) if is_complex(like.dtype) else jnp.nan, like.dtype)


@primitive("triangular_solve")
@in_full_precision
def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    if b.size == 0:
        return b
    a = jnp.conj(a) if conjugate_a else a
    # x a = b is aᵀ xᵀ = bᵀ.
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    rows, last = grid(a)[0], a.shape[-1] - 1
    # Dividing each column by its diagonal element first keeps division out of the loop.
    scale = jnp.ones((1,), a.dtype) if unit_diagonal else diagonal(a)
    a = a / scale[..., None, :]

    def substitute(step: Array, b: Array) -> Array:
        k = step if lower else as_index(last) - step
        return jnp.where(rows > k if lower else rows < k, b - item(a, k, -1) * item(b, k, -2), b)

    x = repeat(last, substitute, b) / scale[..., None]
    return x if left_side else x.mT


@primitive("tridiagonal_solve")
@in_full_precision
def tridiagonal_solve(
    below: Array, middle: Array, above: Array, b: Array, *, perturb_singular: bool = False
) -> Array:
    """Elimination with row exchanges, which adds a second diagonal above the middle.

    The matrix has a loop to itself, which a time-stepping loop round it need not repeat.
    """
    if b.size == 0:
        return b
    above = jnp.where(positions(b.shape[-2]) < as_index(b.shape[-2] - 1), above, 0)
    rows = [jnp.moveaxis(x, -1, 0)[..., None] for x in (below, middle, above)]
    b, zero = jnp.moveaxis(b, -2, 0), jnp.zeros_like(rows[0][0])

    def eliminate(current: list[Array], following: list[Array]) -> tuple[list[Array], tuple]:
        swap = _pivot_size(following[0]) > _pivot_size(current[0])
        pairs = [*zip(following, [*current, zero])]
        pivot = [jnp.where(swap, x, y) for x, y in pairs]
        other = [jnp.where(swap, y, x) for x, y in pairs]
        factor = other[0] / jnp.where(pivot[0] == 0, 1, pivot[0])
        return [x - factor * y for x, y in zip(other[1:], pivot[1:])], (swap, factor, pivot)

    def forward(current: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return row[0] * current + row[1], current

    def backward(later: tuple[Array, Array], row: list[Array]) -> tuple[tuple, Array]:
        x = row[0] - row[2] * later[1] - row[1] * later[0]
        return (x, later[0]), x

    last, (swaps, factors, upper) = lax.scan(
        eliminate, [x[0] for x in rows[1:]], [x[1:] for x in rows]
    )
    pivots, *upper = (jnp.concatenate([x, y[None]]) for x, y in zip(upper, [*last, zero]))
    if perturb_singular:
        largest = jnp.max(jnp.abs(jnp.concatenate(rows, -1)), (0, -1), keepdims=True)
        least = jnp.finfo(b.dtype).eps * largest
        pivots = jnp.where(jnp.abs(pivots) < least, least, pivots)
    steps = jnp.where(swaps, 1, -factors), jnp.where(swaps, -factors * b[1:], b[1:])
    end, reduced = lax.scan(forward, b[0], steps)
    y = jnp.concatenate([jnp.where(swaps, b[1:], reduced), end[None]])
    scaled = [x / pivots for x in (y, *upper)]
    x = lax.scan(backward, (jnp.zeros_like(end),) * 2, scaled, reverse=True)[1]
    return jnp.moveaxis(jnp.where(jnp.any(pivots == 0, 0), not_a_number(b), x), 0, -2)
