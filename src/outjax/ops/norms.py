"""Normalisation layers. `scale` and `bias` broadcast against `x`; absent ones are 1 and 0."""

import jax.numpy as jnp
from jax import Array, lax

from outjax.ir import Trait
from outjax.ops.declare import high_level_op, like_first
from outjax.ops.reductions import mean, variance
from outjax.ops.shapes import Axes


@high_level_op(like_first, Trait.ALONG_AXES)
def layer_norm(
    x: Array, scale: Array, bias: Array, *, axes: Axes, epsilon: float, two_pass: bool
) -> Array:
    spread = variance(x, axes=axes, two_pass=two_pass)
    return (x - mean(x, axes=axes)) * lax.rsqrt(spread + epsilon) * scale + bias


@high_level_op(like_first, Trait.ALONG_AXES)
def rms_norm(x: Array, scale: Array, *, axes: Axes, epsilon: float) -> Array:
    return x * lax.rsqrt(mean(jnp.square(x), axes=axes) + epsilon) * scale


@high_level_op(like_first)
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int,
    epsilon: float,
    two_pass: bool,
    channels_last: bool,
) -> Array:
    """Axis 0 is the batch. `scale` and `bias` vary along the channels only."""
    channel_axis = x.ndim - 1 if channels_last else 1
    space = tuple(axis for axis in range(1, x.ndim) if axis != channel_axis)
    per_group = x.shape[channel_axis] // groups

    def group_mean(values: Array) -> Array:
        # Space first, so that the large array keeps its shape and its contiguous channels.
        per_channel = mean(values, axes=space) if space else values
        grouped = mean(per_channel.reshape(x.shape[0], groups, per_group), axes=(2,))
        return jnp.repeat(grouped, per_group, axis=2).reshape(per_channel.shape)

    centre = group_mean(x)
    if two_pass:
        spread = group_mean(jnp.square(x - centre))
    else:
        spread = jnp.maximum(group_mean(jnp.square(x)) - jnp.square(centre), 0)
    return (x - centre) * (lax.rsqrt(spread + epsilon) * scale) + bias


@high_level_op(like_first, Trait.ELEMENTWISE)
def batch_norm(x: Array, centre: Array, scale: Array, bias: Array) -> Array:
    """With fixed statistics; `scale` includes the variance."""
    return (x - centre) * scale + bias
