"""Indexing and looping along an axis, for fixed and free lengths alike."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Dim
from outjax.ir.types import I32
from outjax.ops.indexing import lookup

State = TypeVar("State")

# A runtime's loop costs about as much as ten small ops a step, and hides constants.
_LONGEST_UNROLLED = 4


def positions(length: Dim) -> Array:
    return lax.iota(I32, length)


def as_index(size: Dim) -> Array:
    return jnp.asarray(size, I32)


def item(x: Array, index: Any, axis: int) -> Array:
    """The slice at one position, which is in range. The axis stays, with length 1."""
    return lookup(x, jnp.reshape(index, 1), axis=axis % x.ndim)


def take_along(x: Array, indices: Array) -> Array:
    """`x[b..., indices[b..., i], ...]`, for int32 indices that are in range."""
    batch = indices.shape[:-1]
    count, length = math.prod(batch), x.shape[len(batch)]
    if count != 1:
        indices = indices + (positions(count) * as_index(length)).reshape(*batch, 1)
    return lookup(lax.collapse(x, 0, len(batch) + 1), indices, axis=0)


def repeat(count: Dim, step: Callable[[Any, State], State], state: State) -> State:
    """`lax.fori_loop` over int32 indices. A short loop is unrolled."""
    if isinstance(count, int) and count <= _LONGEST_UNROLLED:
        for index in range(count):
            state = step(np.int32(index), state)
        return state
    end = as_index(count)
    return lax.while_loop(
        lambda loop: loop[0] < end, lambda loop: (loop[0] + 1, step(*loop)), (np.int32(0), state)
    )[1]
