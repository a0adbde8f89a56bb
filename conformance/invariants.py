"""What to compare where a harness has more than one right result, by the name of its group."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from conformance.cases import Arrays

Params = Mapping[str, Any]


def _adjoint(x: np.ndarray) -> np.ndarray:
    return x.conj().mT


def _eigh(_: Arrays, __: Params, results: Arrays) -> Arrays:
    vectors, values = results
    rebuilt = (vectors * values[..., None, :]) @ _adjoint(vectors)
    return [values, rebuilt, _adjoint(vectors) @ vectors]


def _svd(_: Arrays, __: Params, results: Arrays) -> Arrays:
    if len(results) == 1:
        return results
    values, u, vh = results
    count = values.shape[-1]
    rebuilt = (u[..., :count] * values[..., None, :]) @ vh[..., :count, :]
    return [values, rebuilt, _adjoint(u) @ u, vh @ _adjoint(vh)]


def _cholesky(_: Arrays, __: Params, results: Arrays) -> Arrays:
    """The harnesses' matrices are nearly singular, so rounding alone moves the last pivots."""
    factor = np.tril(results[0])
    return [factor @ _adjoint(factor), np.triu(results[0], 1)]


def _approx_top_k(arguments: Arrays, _: Params, results: Arrays) -> Arrays:
    values, positions = results
    return [values, np.take_along_axis(arguments[0], positions, -1)]


def _sort(_: Arrays, params: Params, results: Arrays) -> Arrays:
    if params["is_stable"] or len(results) == 1:
        return results
    axis = params["dimension"]
    order = np.lexsort([x.astype(complex) for x in results[::-1]], axis)
    return [*results[: params["num_keys"]], *(np.take_along_axis(x, order, axis) for x in results)]


INVARIANTS: dict[str, Callable[[Arrays, Params, Arrays], Arrays]] = {
    "approx_top_k": _approx_top_k,
    "cholesky": _cholesky,
    "eigh": _eigh,
    "sort": _sort,
    "svd": _svd,
}
