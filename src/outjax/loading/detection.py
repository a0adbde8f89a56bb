"""Greedy non-maximum suppression, with results of a fixed size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax.ir.sizes import Dim


def select_boxes(
    boxes: Array, scores: Array, most: Dim, least: Any, rescore: Callable[[Array, Array], Array]
) -> tuple[Array, Array, Array]:
    """Indices and scores, padded with zeros to `most`, and how many are real.

    A box is two opposite corners. While the best score is above `least` its box is taken, and
    `rescore(scores, overlaps)` lowers the others, by their intersection over union with it.
    """
    first, second = jnp.split(lax.stop_gradient(boxes), 2, -1)
    lows, highs = jnp.minimum(first, second), jnp.maximum(first, second)
    areas = jnp.prod(highs - lows, -1)

    def take_best(state: tuple[Array, ...]) -> tuple[Array, ...]:
        left, indices, kept, count = state
        best = jax.lax.argmax(left, 0, jnp.int32)
        sides = jnp.minimum(highs[best], highs) - jnp.maximum(lows[best], lows)
        shared = jnp.prod(jnp.maximum(sides, 0), -1)
        overlaps = jnp.where(shared > 0, shared / (areas[best] + areas - shared), 0)
        lowered = jnp.where(left > -jnp.inf, rescore(left, overlaps), left).at[best].set(-jnp.inf)
        return lowered, indices.at[count].set(best), kept.at[count].set(left[best]), count + 1

    scores = jnp.where(jnp.isnan(scores), -jnp.inf, lax.stop_gradient(scores))
    state: Any = scores, jnp.zeros(most, jnp.int32), jnp.zeros(most, scores.dtype), jnp.int32(0)
    if 0 in (most, scores.shape[0]):
        return state[1:]
    return lax.while_loop(lambda s: (s[3] < most) & (s[0].max() > least), take_best, state)[1:]
