"""Factorisations and solves. JAX writes them as calls to LAPACK, whose options are letters."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import linalg

from outjax.errors import Refusal
from outjax.loading.stablehlo.table import RULES


def _lapack(*routines: str) -> Callable[[Callable[..., Any]], Any]:
    return RULES.add(*(f"lapack_{type}{name}_ffi" for name in routines for type in "sdcz"))


def _no_failure(x: Array) -> Array:
    """JAX's own functions give NaN where a routine fails, which is all that this code is for."""
    return jnp.zeros(x.shape[:-2], np.int32)


@RULES.add("cholesky")
def _cholesky(x: Array, *, lower: bool = False) -> Array:
    factor = linalg.cholesky(x if lower else x.mT, symmetrize_input=False)
    return factor if lower else factor.mT


@RULES.add("triangular_solve")
def _solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Array:
    return linalg.triangular_solve(
        a,
        b,
        left_side=left_side,
        lower=lower,
        unit_diagonal=unit_diagonal,
        transpose_a=transpose_a != "NO_TRANSPOSE",
        conjugate_a=transpose_a == "ADJOINT",
    )


@_lapack("potrf")
def _load_potrf(x: Array, *, uplo: int) -> list[Array]:
    untouched = jnp.triu(x, 1) if chr(uplo) == "L" else jnp.tril(x, -1)
    return [_cholesky(x, lower=chr(uplo) == "L") + untouched, _no_failure(x)]


@_lapack("trsm")
def _load_trsm(
    a: Array, b: Array, alpha: Any = None, *, diag: int, side: int, trans_x: int, uplo: int
) -> Array:
    return _solve(
        a,
        b if alpha is None else alpha * b,
        left_side=chr(side) == "L",
        lower=chr(uplo) == "L",
        unit_diagonal=chr(diag) == "U",
        transpose_a={"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[chr(trans_x)],
    )


@_lapack("getrf")
@RULES.add("cusolver_getrf_ffi")
def _load_getrf(x: Array) -> list[Array]:
    factors, pivots, _ = linalg.lu(x)
    return [factors, pivots + 1, _no_failure(x)]


@RULES.add("cu_lu_pivots_to_permutation")
def _load_pivots_to_permutation(pivots: Array, *, context: Any) -> Array:
    return linalg.lu_pivots_to_permutation(pivots, context.step.details[0].shape[-1])


@_lapack("geqrf")
@RULES.add("cusolver_geqrf_ffi")
def _load_geqrf(x: Array) -> list[Array]:
    reflectors, factors = jnp.linalg.qr(x, "raw")
    return [reflectors.mT, factors]


_lapack("orgqr", "ungqr")(linalg.householder_product)
RULES.add("cusolver_orgqr_ffi")(linalg.householder_product)


@_lapack("syevd", "heevd")
def _load_syevd(x: Array, *, uplo: int) -> list[Array]:
    return [*linalg.eigh(x, lower=chr(uplo) == "L", symmetrize_input=False), _no_failure(x)]


@_lapack("gesdd")
def _load_gesdd(x: Array, *, mode: int) -> list[Array]:
    if chr(mode) not in "ASN":
        raise Refusal("overwrites its operand with vectors")
    u, s, vt = linalg.svd(x, full_matrices=chr(mode) == "A")
    return [x, s, u, vt, _no_failure(x)]
