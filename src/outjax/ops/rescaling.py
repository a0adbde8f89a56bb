"""Ops that change a picture's size. Layouts are those of `images`."""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.ir import Shape, Trait, Type
from outjax.ir.sizes import is_static
from outjax.ops.declare import high_level_op
from outjax.ops.images import channels_of, image_shape, space_of
from outjax.ops.indexing import lookup

# A matrix product does about this many sums in the time of one gathered tap.
_COST_OF_A_TAP = 24
_RADII = {"linear": 1, "cubic": 2}


@high_level_op(lambda x, *, shape, method: x.with_shape(shape))
def resize(x: Array, *, shape: Shape, method: str) -> Array:
    """Nearest or linear, between pixel centres, with no anti-aliasing."""
    factors = [new // old if old != 0 else 1 for new, old in zip(shape, x.shape)]
    if (
        method != "nearest"
        or not is_static(factors)
        or shape != (*map(operator.mul, factors, x.shape),)
    ):
        return jax.image.resize(x, shape, method, antialias=False)
    for axis, factor in enumerate(factors):
        x = x if factor == 1 else jnp.repeat(x, factor, axis)
    return x


def _taps(before: int, after: int, method: str) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that each output is a weighted sum of, and the weights."""
    step = np.float32(before / after)
    width = max(step, np.float32(1))
    centres = (np.arange(after, dtype=np.float32)[:, None] + 0.5) * step - 0.5
    reach = _RADII[method] * width
    places = np.floor(centres - reach) + 1 + np.arange(math.ceil(2 * reach))
    t = np.abs(places - centres) / width
    if method == "linear":
        weights = np.maximum(1 - t, 0)
    else:  # Keys's kernel
        weights = np.where(t < 1, (1.5 * t - 2.5) * t**2 + 1, -0.5 * (t - 1) * (t - 2) ** 2) * (
            t < 2
        )
    weights = weights * ((places >= 0) & (places < before))
    return places.clip(0, before - 1).astype(np.int32), weights / weights.sum(1, keepdims=True)


def _filtered(x: Array, axis: int, length: int, method: str) -> Array:
    before = x.shape[axis]
    if is_static((before, length)) and length:
        places, weights = _taps(before, length, method)
        if places.shape[1] * _COST_OF_A_TAP < before:
            weights = weights.astype(x.dtype).T.reshape(-1, length, *[1] * (x.ndim - axis - 1))
            terms = (lookup(x, where, axis=axis) * w for where, w in zip(places.T, weights))
            return functools.reduce(jnp.add, terms)
    return jax.image.resize(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]), method)


@functools.partial(dataclasses.replace, name="resize")
@high_level_op(lambda x, *, shape, **_: x.with_shape(shape))
def filtered_resize(x: Array, *, shape: Shape, method: str) -> Array:
    """Linear or cubic, by a filter that widens as an axis shrinks: JAX's anti-aliasing."""
    for axis, length in enumerate(shape):
        x = x if length == x.shape[axis] else _filtered(x, axis, length, method)
    return x


def _unfolded(x: Type, *, block: int, channels_last: bool, **_: object) -> Type:
    space = [length * block for length in space_of(x.shape, channels_last)]
    channels = channels_of(x.shape, channels_last) // block**2
    return x.with_shape(image_shape(x.shape[0], channels, space, channels_last))


@high_level_op(_unfolded, Trait.MOVES_DATA)
def depth_to_space(x: Array, *, block: int, block_first: bool, channels_last: bool) -> Array:
    """Channels count `[row, column, channel]` if `block_first`, else `[channel, row, column]`."""
    result = _unfolded(Type.of(x), block=block, channels_last=channels_last).shape
    height, width = space_of(x.shape, channels_last)
    lengths = {"n": x.shape[0], "h": height, "w": width, "i": block, "j": block}
    lengths["c"] = channels_of(result, channels_last)
    old = "".join(image_shape("n", "ijc" if block_first else "cij", "hw", channels_last))
    new = "".join(image_shape("n", "c", "hiwj", channels_last))
    x = x.reshape([lengths[label] for label in old])
    return x.transpose([old.index(label) for label in new]).reshape(result)
