"""Eigenvalues of Hermitian matrices and singular values, by Jacobi rotations.

A round turns up to n/2 disjoint pairs of rows at once, and n rounds meet every pair. A vector is
determined only up to its sign or phase, which need not be the one that LAPACK arrives at.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, core, lax

from outjax.errors import Refusal
from outjax.ir import Dim
from outjax.ops.declare import primitive
from outjax.ops.definitions.axes import as_index, positions, take_along
from outjax.ops.definitions.reflections import hermitian, squared_size
from outjax.ops.definitions.solves import adjoint, diagonal, grid
from outjax.ops.indexing import lookup

_MOST_SWEEPS = 40  # convergence is quadratic, and takes about ten

Matrices = tuple[Array, Array]


def _rotation(
    squares: Array, overlap: Array, active: Array, partner: Array
) -> Callable[[Array], Array]:
    """Turns each row with its partner so that a Hermitian matrix loses its `overlap`."""
    gap, size = lookup(squares, partner, axis=squares.ndim - 1) - squares, 2 * jnp.abs(overlap)
    forwards = jnp.where(gap == 0, positions(partner.shape[0]) < partner, gap > 0)
    reach = jnp.abs(gap) + jnp.sqrt(gap * gap + size * size)
    tangent = jnp.where(active & (reach > 0), overlap * (jnp.where(forwards, 2, -2) / reach), 0)
    cosine = (1 / jnp.sqrt(1 + squared_size(tangent)))[..., None]
    sine = tangent[..., None] * cosine
    return lambda x: cosine * x - sine * lookup(x, partner, axis=x.ndim - 2)


def _until_still(
    turn: Callable[[Matrices, Array], tuple[Matrices, Array]], a: Array
) -> tuple[Array, Array]:
    """Applies `turn((a, rotations so far), partner)` until a whole sweep turns nothing."""
    count = a.shape[-2]
    here, size = positions(count), as_index(count)

    def play(state: tuple[Array, Array, Matrices]) -> tuple[Array, Array, Matrices]:
        number, end, matrices = state
        matrices, active = turn(matrices, lax.rem(number + size - here, size))
        extended = jnp.minimum(number + 1 + size, _MOST_SWEEPS * size)
        return number + 1, jnp.where(jnp.any(active), extended, end), matrices

    identity = jnp.broadcast_to(here[:, None] == here, (*a.shape[:-1], count)).astype(a.dtype)
    start = (as_index(0), size, (a, identity))
    a, rotations = lax.while_loop(lambda state: state[0] < state[1], play, start)[2]
    # Thousands of rounded rotations leave the rows slightly off unit length.
    lengths = jnp.sqrt(jnp.sum(squared_size(rotations), -1, keepdims=True))
    return a / lengths, rotations / lengths


def _normalised(a: Array) -> tuple[Array, Array]:
    """The matrix with elements of at most 1, and its scale, which is NaN unless it is finite."""
    largest = jnp.max(jnp.abs(a), (-2, -1), keepdims=True)
    scale = jnp.where(largest == 0, 1, jnp.where(jnp.isfinite(largest), largest, jnp.nan))
    return a / scale, scale


def _ascending(values: Array) -> Array:
    return jnp.argsort(values, axis=-1, dtype=np.int32)


def _refuse_subsets(subset: tuple[Dim, Dim] | None, a: Array) -> None:
    if subset not in (None, (0, core.min_dim(*a.shape[-2:]))):
        raise Refusal("subset_by_index works only on TPUs.", "Slice the whole result instead.")


@primitive("eigh")
def eigh(a: Array, *, lower: bool, subset_by_index: Any) -> tuple[Array, Array]:
    _refuse_subsets(subset_by_index, a)
    if a.size == 0:
        return a, jnp.zeros(a.shape[:-1], a.real.dtype)
    a, scale = _normalised(hermitian(a, lower=lower))
    here, size = grid(a)[1], as_index(a.shape[-1])

    def turn(matrices: Matrices, partner: Array) -> tuple[Matrices, Array]:
        a, rotations = matrices
        values, last = diagonal(a).real, a.ndim - 2
        overlap = lookup(lax.collapse(a, last), here * size + partner, axis=last)
        # Partners must agree to the last bit, or their rotation is not orthogonal.
        overlap = 0.5 * (overlap + jnp.conj(lookup(overlap, partner, axis=last)))
        negligible = jnp.finfo(a.dtype).eps * jnp.max(jnp.abs(values), -1, keepdims=True)
        active = (jnp.abs(overlap) > negligible) & (partner != here)
        rotate = _rotation(values, overlap, active, partner)
        return (rotate(adjoint(rotate(a))), rotate(rotations)), active

    vectors = _until_still(turn, a)[1]
    values = jnp.sum(((vectors @ a) * jnp.conj(vectors)).real, -1)
    order = _ascending(values)
    vectors = jnp.where(scale == scale, adjoint(take_along(vectors, order)), scale)
    return vectors, take_along(values, order) * scale[..., 0]


def _orthogonal_rows(a: Array) -> tuple[Array, Array, Array]:
    """The norms, longest first, of orthogonal rows `rotations @ a`; those rows; the rotations."""
    a, scale = _normalised(a)
    here, info = positions(a.shape[-2]), jnp.finfo(a.dtype)
    tolerance = float(info.eps) * (math.sqrt(a.shape[-1]) if isinstance(a.shape[-1], int) else 8)

    def turn(matrices: Matrices, partner: Array) -> tuple[Matrices, Array]:
        a, rotations = matrices
        last = a.ndim - 2
        squares = jnp.sum(squared_size(a), -1)
        overlap = jnp.sum(a * jnp.conj(lookup(a, partner, axis=last)), -1)
        overlap = 0.5 * (overlap + jnp.conj(lookup(overlap, partner, axis=last)))
        norms = jnp.sqrt(squares)
        negligible = tolerance * (norms * lookup(norms, partner, axis=last)) + info.tiny**0.5
        active = (jnp.abs(overlap) > negligible) & (partner != here)
        rotate = _rotation(squares, overlap, active, partner)
        return (rotate(a), rotate(rotations)), active

    a, rotations = _until_still(turn, a)
    norms = jnp.sqrt(jnp.sum(squared_size(a), -1))
    order = _ascending(-norms)
    rotations = jnp.where(scale == scale, take_along(rotations, order), scale)
    return take_along(norms, order) * scale[..., 0], take_along(a, order), rotations


def _decomposed(a: Array, full_matrices: bool) -> tuple[Array, Array, Array]:
    """`s`, `u` and `vᴴ`. Any shape will do, but a wide matrix takes the fewest rotations."""
    count = core.min_dim(*a.shape[-2:])
    values, rows, rotations = _orthogonal_rows(a)
    # QR brings the rows to unit length, and completes them to a basis where some are zero.
    basis, triangle = lax.linalg.qr(adjoint(rows), full_matrices=full_matrices)
    flipped = diagonal(triangle).real < 0
    flipped = jnp.pad(flipped, [(0, 0)] * (a.ndim - 2) + [(0, basis.shape[-1] - count)])
    basis = jnp.where(flipped[..., None, :], -basis, basis)
    rotations = rotations if full_matrices else lax.slice_in_dim(rotations, 0, count, axis=-2)
    return lax.slice_in_dim(values, 0, count, axis=-1), adjoint(rotations), adjoint(basis)


@primitive("svd")
def svd(a: Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any) -> tuple:
    _refuse_subsets(subset_by_index, a)
    *batch, height, width = a.shape
    if a.size == 0:
        count = core.min_dim(height, width)
        shapes = (
            (height, height if full_matrices else count),
            (width if full_matrices else count, width),
        )
        u, vh = (jnp.broadcast_to(jnp.eye(m, n, dtype=a.dtype), (*batch, m, n)) for m, n in shapes)
        values = jnp.zeros((*batch, count), a.real.dtype)
    elif _is_tall(height, width):
        values, v, uh = _decomposed(adjoint(a), full_matrices)
        u, vh = adjoint(uh), adjoint(v)
    else:
        values, u, vh = _decomposed(a, full_matrices)
    return (values, u, vh) if compute_uv else (values,)


def _is_tall(height: Dim, width: Dim) -> bool:
    """A free size is taken to be the longer one."""
    return isinstance(width, int) and (not isinstance(height, int) or height > width)
