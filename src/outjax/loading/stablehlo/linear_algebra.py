"""Factorisations and solves. JAX writes them as calls to the library of each platform."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import linalg

from outjax.errors import Refusal
from outjax.loading.stablehlo.table import RULES


def _lapack(*routines: str) -> Callable[[Callable[..., Any]], Any]:
    """Its options are letters."""
    return RULES.add(*(f"lapack_{type}{name}_ffi" for name in routines for type in "sdcz"))


def _gpu(*routines: str) -> Callable[[Callable[..., Any]], Any]:
    return RULES.add(*(f"{maker}solver_{name}_ffi" for name in routines for maker in ("cu", "hip")))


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


@_gpu("potrf")
def _potrf(x: Array, *, lower: bool) -> list[Array]:
    untouched = jnp.triu(x, 1) if lower else jnp.tril(x, -1)
    return [_cholesky(x, lower=lower) + untouched, _no_failure(x)]


@_lapack("potrf")
def _load_potrf(x: Array, *, uplo: int) -> list[Array]:
    return _potrf(x, lower=chr(uplo) == "L")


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


@_lapack("gtsv")
def _load_gtsv(below: Array, diagonal: Array, above: Array, b: Array) -> list[Array]:
    solution = linalg.tridiagonal_solve(below, diagonal, above, b)
    return [below, diagonal, above, solution, _no_failure(b)]


@RULES.add("cusparse_gtsv2_ffi")
def _load_gtsv2(below: Array, diagonal: Array, above: Array, b: Array) -> Array:
    return linalg.tridiagonal_solve(below, diagonal, above, b)


@RULES.add("LuDecomposition")
def _load_lu(x: Array) -> list[Array]:
    return [*linalg.lu(x)]


@_lapack("getrf")
@_gpu("getrf")
def _load_getrf(x: Array) -> list[Array]:
    factors, pivots, _ = linalg.lu(x)
    return [factors, pivots + 1, _no_failure(x)]


@RULES.add("cu_lu_pivots_to_permutation", "hip_lu_pivots_to_permutation")
def _load_pivots_to_permutation(pivots: Array, *, context: Any) -> Array:
    return linalg.lu_pivots_to_permutation(pivots, context.step.details[0].shape[-1])


@_lapack("geqrf")
@_gpu("geqrf")
@RULES.add("Qr")
def _load_geqrf(x: Array) -> list[Array]:
    reflectors, factors = jnp.linalg.qr(x, "raw")
    return [reflectors.mT, factors]


_lapack("orgqr", "ungqr")(linalg.householder_product)
_gpu("orgqr")(linalg.householder_product)
RULES.add("ProductOfElementaryHouseholderReflectors")(linalg.householder_product)


@_gpu("syevd")
def _syevd(x: Array, *, lower: bool) -> list[Array]:
    return [*linalg.eigh(x, lower=lower, symmetrize_input=False), _no_failure(x)]


@_lapack("syevd", "heevd")
def _load_syevd(x: Array, *, uplo: int) -> list[Array]:
    return _syevd(x, lower=chr(uplo) == "L")


@RULES.add("Eigh")
def _load_eigh(x: Array, *, backend_config: str) -> list[Array]:
    lower, is_sorted, *_ = backend_config.split(",")
    if is_sorted != "1":  # its callers count on where a TPU leaves the values of their padding
        raise Refusal('gives its values in the order of a TPU; export with platforms=["cpu"]')
    return _syevd(x, lower=lower == "1")[:2]


@_lapack("gesdd")
def _load_gesdd(x: Array, *, mode: int) -> list[Array]:
    if chr(mode) not in "ASN":
        raise Refusal("overwrites its operand with vectors")
    u, s, vt = linalg.svd(x, full_matrices=chr(mode) == "A")
    return [x, s, u, vt, _no_failure(x)]


@_gpu("gesvd", "gesdd")
def _load_gesvd(x: Array, *, full_matrices: bool, transposed: bool) -> list[Array]:
    u, s, vt = linalg.svd(x, full_matrices=full_matrices)
    return [x, s, *((vt, u) if transposed else (u, vt)), _no_failure(x)]


@_gpu("gesvdj")
def _load_gesvdj(x: Array, *, full_matrices: bool) -> list[Array]:
    u, s, vt = linalg.svd(x, full_matrices=full_matrices)
    return [x, s, u, vt.mT.conj(), _no_failure(x)]
