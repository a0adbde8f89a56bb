"""A case, and what counts as the same result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# By bytes in a real part. XLA rounds narrow floats at steps where a runtime need not.
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    # Maps results that are not unique, such as eigenvectors, to values that are.
    invariants: Callable[[Arrays], Arrays] = list


def leaves(tree: Any) -> Arrays:
    """As NumPy arrays, with keys as their data."""
    return [
        np.asarray(jax.random.key_data(x) if is_key(x) else x)
        for x in map(jnp.asarray, jax.tree.leaves(tree))
    ]


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def difference(case: Case, actual: Arrays, expected: Arrays) -> str | None:
    """How the results differ, or None when they are the same."""
    got, wanted = ([f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (actual, expected))
    if got != wanted:
        return f"gives {got} instead of {wanted}"
    for index, (x, y) in enumerate(zip(case.invariants(actual), case.invariants(expected))):
        if (wrong := ~_agree(x, y)).any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"result {index} at {at}: {x[at]} instead of {y[at]} ({wrong.sum()} of {x.size})"
    return None


def _agree(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        return np.asarray(x == y)
    tolerance = _TOLERANCES.get(y.real.dtype.itemsize, 0)
    x, y = (a.astype(complex if a.dtype.kind == "c" else float) for a in (x, y))
    # An element near zero may be what is left of terms as large as its neighbours.
    sizes = np.abs(y[np.isfinite(y)])
    typical = max(1, np.median(sizes)) if sizes.size else 1
    return np.asarray(np.isclose(x, y, tolerance, tolerance * typical, equal_nan=True))
