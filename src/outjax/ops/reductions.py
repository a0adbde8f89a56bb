"""Reductions, which always keep their axes with length 1, and ops that scan or order an axis."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Dim, Op, Trait, Type
from outjax.ir.types import F32, I32
from outjax.ops.declare import core_op, high_level_op, like_first, reduced
from outjax.ops.shapes import Axes


def _reduction(
    name: str, compute: Callable[..., Any], fold: Callable[..., Any], traits: Trait = Trait.NONE
) -> Op:
    return Op(
        name,
        lambda x, *, axes: compute(x, axes, keepdims=True).astype(x.dtype),
        reduced,
        traits | Trait.REDUCTION,
        fold=lambda x, *, axes: fold(x, axes, keepdims=True),
    )


reduce_sum = _reduction("reduce_sum", jnp.sum, np.sum, Trait.SIGN_AGNOSTIC)
reduce_prod = _reduction("reduce_prod", jnp.prod, np.prod, Trait.SIGN_AGNOSTIC)
# On booleans these two are `any` and `all`. On floats they pass NaN on.
reduce_max = _reduction("reduce_max", jnp.max, np.max)
reduce_min = _reduction("reduce_min", jnp.min, np.min)


def _position(x: Type, *, axes: Axes) -> Type:
    return reduced(x, axes=axes).with_dtype(I32)


@core_op(_position, Trait.REDUCTION, fold=lambda x, axes: np.argmax(x, *axes, keepdims=True))
def argmax(x: Array, *, axes: Axes) -> Array:
    """Over one axis: the first NaN, else the first of the largest."""
    return jnp.expand_dims(lax.argmax(x, axes[0], I32), axes)


@core_op(_position, Trait.REDUCTION, fold=lambda x, axes: np.argmin(x, *axes, keepdims=True))
def argmin(x: Array, *, axes: Axes) -> Array:
    return jnp.expand_dims(lax.argmin(x, axes[0], I32), axes)


@core_op(like_first, Trait.ALONG_AXES | Trait.SIGN_AGNOSTIC)
def cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    return lax.cumsum(x, axis, reverse)


def _largest(x: Type, *, k: Dim) -> list[Type]:
    values = x.with_shape((*x.shape[:-1], k))
    return [values, values.with_dtype(I32)]


@core_op(_largest)
def ordered_top_k(x: Array, *, k: Dim) -> tuple[Array, Array]:
    """The largest of the last axis and their positions, earlier ties first. `x` holds no NaN."""
    values, positions = lax.top_k(x, k)
    return values, positions


def element_count(x: Array, axes: Axes) -> Array:
    return jnp.asarray(np.prod([x.shape[axis] for axis in axes], dtype=object)).astype(x.dtype)


@high_level_op(reduced, Trait.REDUCTION)
def mean(x: Array, *, axes: Axes) -> Array:
    wide = x.astype(F32) if x.dtype.itemsize < 4 else x  # the sum may not fit 16 bits
    return (jnp.sum(wide, axes, keepdims=True) / element_count(wide, axes)).astype(x.dtype)


@high_level_op(reduced, Trait.REDUCTION)
def variance(x: Array, *, axes: Axes, two_pass: bool) -> Array:
    """The one-pass form, Flax's, loses all precision far from zero, so the form is kept."""
    centre = mean(x, axes=axes)
    if two_pass:
        return mean(jnp.square(x - centre), axes=axes)
    return jnp.maximum(mean(jnp.square(x), axes=axes) - jnp.square(centre), 0)


@high_level_op(reduced, Trait.REDUCTION)
def logsumexp(x: Array, *, axes: Axes) -> Array:
    largest = jnp.max(x, axes, keepdims=True, initial=-jnp.inf)
    shift = jnp.where(jnp.isfinite(largest), largest, 0)
    return jnp.log(jnp.sum(jnp.exp(x - shift), axes, keepdims=True)) + shift
