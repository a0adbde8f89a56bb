"""Factorisations by Householder reflections, with LAPACK's signs and packing."""

import jax.numpy as jnp
from jax import Array, core, lax

from outjax.ir.types import I32
from outjax.ops.declare import primitive
from outjax.ops.definitions.axes import as_index, item, positions, repeat, take_along
from outjax.ops.definitions.solves import adjoint, diagonal, exchanged, grid


def squared_size(x: Array) -> Array:
    return (x * jnp.conj(x)).real


def column_norms(a: Array) -> Array:
    """Scaled first, so that the squares neither overflow nor vanish."""
    scale = jnp.maximum(jnp.max(jnp.abs(a), -2, keepdims=True), jnp.finfo(a.dtype).tiny)
    return scale * jnp.sqrt(jnp.sum(squared_size(a / scale), -2, keepdims=True))


def _reflector(column: Array, k: Array) -> tuple[Array, Array, Array]:
    """The `v` and `tau` whose I - tau v vᴴ clears a column below row `k`, and its packed form."""
    rows = grid(column)[0]
    head, tail = item(column, k, -2), jnp.where(rows > k, column, 0)
    idle = jnp.all(tail == 0, -2, keepdims=True) & (head.imag == 0)
    norm = column_norms(jnp.where(rows >= k, column, 0))
    new_head = jnp.where(idle, head.real, jnp.where(head.real < 0, norm, -norm))
    tau = jnp.where(idle, 0, (new_head - head) / new_head)
    v = jnp.where(rows == k, 1, tail / jnp.where(idle, 1, head - new_head))
    return v, tau, jnp.where(rows > k, v, jnp.where(rows == k, new_head, column))


def _clear_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
    a, taus = state
    columns = grid(a)[1]
    v, tau, packed = _reflector(item(a, k, -1), k)
    reflected = a - (jnp.conj(tau) * v) * (adjoint(v) @ a)
    a = jnp.where(columns > k, reflected, jnp.where(columns == k, packed, a))
    return a, jnp.where(positions(taus.shape[-1]) == k, tau[..., 0], taus)


def _no_taus(a: Array, fewer: int = 0) -> Array:
    count = core.max_dim(0, core.min_dim(*a.shape[-2:]) - fewer)
    return jnp.zeros((*a.shape[:-2], count), a.dtype)


@primitive("geqrf")
def householder_qr(a: Array) -> tuple[Array, Array]:
    taus = _no_taus(a)
    return repeat(taus.shape[-1] if a.size != 0 else 0, _clear_column, (a, taus))


@primitive("geqp3")
def pivoted_qr(a: Array, _fixed: Array) -> tuple[Array, Array, Array]:
    """Takes the longest remaining column first. JAX fixes none, and counts columns from 1."""
    rows, columns = grid(a)

    def step(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, permutation, taus = state
        norms = jnp.where(columns >= k, column_norms(jnp.where(rows >= k, a, 0)), -1)
        order = exchanged(columns, k, lax.argmax(norms, a.ndim - 1, I32))
        a, taus = _clear_column(k, (take_along(a.mT, order).mT, taus))
        return a, take_along(permutation, order), taus

    taus = _no_taus(a)
    start = (a, jnp.broadcast_to(columns + 1, _fixed.shape), taus)
    return repeat(taus.shape[-1] if a.size != 0 else 0, step, start)


@primitive("householder_product")
def householder_product(a: Array, taus: Array) -> Array:
    rows, columns = grid(a)
    count = taus.shape[-1]
    vs = jnp.where(rows > columns, a, rows == columns)

    def reflect(step: Array, q: Array) -> Array:
        k = as_index(count - 1) - step
        v = item(vs, k, -1)
        return q - (item(taus, k, -1)[..., None] * v) * (adjoint(v) @ q)

    identity = jnp.broadcast_to(rows == columns, a.shape).astype(a.dtype)
    return repeat(count if a.size != 0 else 0, reflect, identity)


@primitive("hessenberg")
def hessenberg(a: Array) -> tuple[Array, Array]:
    columns = grid(a)[1]

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, taus = state
        v, tau, packed = _reflector(item(a, k, -1), k + 1)
        reflected = a - (a @ v) * (tau * adjoint(v))
        reflected = reflected - (jnp.conj(tau) * v) * (adjoint(v) @ reflected)
        a = jnp.where(columns > k, reflected, jnp.where(columns == k, packed, a))
        return a, jnp.where(positions(taus.shape[-1]) == k, tau[..., 0], taus)

    taus = _no_taus(a, fewer=1)
    return repeat(taus.shape[-1] if a.size != 0 else 0, step, (a, taus))


def hermitian(a: Array, *, lower: bool) -> Array:
    """The Hermitian matrix of which one triangle is given."""
    rows, columns = grid(a)
    whole = jnp.where(rows > columns if lower else rows < columns, a, adjoint(a))
    return jnp.where(rows == columns, a.real, whole)


@primitive("tridiagonal")
def tridiagonal(a: Array, *, lower: bool) -> tuple[Array, Array, Array, Array]:
    if not lower:
        # From the upper triangle, LAPACK does the same starting at the last column.
        packed, *vectors = tridiagonal(a[..., ::-1, ::-1], lower=True)
        middle, beside, taus = (x[..., ::-1] for x in vectors)
        return packed[..., ::-1, ::-1], middle, beside, taus
    rows, columns = grid(a)
    packed, taus = hessenberg(hermitian(a, lower=True))
    middle, beside = diagonal(packed).real, diagonal(packed[..., 1:, :]).real
    return jnp.where(rows >= columns, packed, a), middle, beside, taus
