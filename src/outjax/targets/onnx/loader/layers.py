"""Softmax and normalisation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax.loading import windows
from outjax.loading.arithmetic import widened
from outjax.loading.graphs import Context, Rule
from outjax.loading.values import Value
from outjax.targets.onnx.loader.table import RULES


def _along_axis(
    function: Callable[[Array, int], Array], x: Array, *, axis: int | None = None, context: Context
) -> Array:
    if context.step.details >= 13:
        return function(x, -1 if axis is None else axis)
    # Earlier opsets merge all axes from `axis` on.
    axis = 1 if axis is None else axis
    return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)


def _hardmax(x: Array, axis: int) -> Array:
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)


RULES["Softmax"] = Rule(functools.partial(_along_axis, jax.nn.softmax))
RULES["LogSoftmax"] = Rule(functools.partial(_along_axis, jax.nn.log_softmax))
RULES["Hardmax"] = Rule(functools.partial(_along_axis, _hardmax))


def per_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(vector.shape[0], *[1] * (x.ndim - 2))


def _standardised(x: Array, axes: Any, epsilon: float) -> tuple[Array, Array, Array]:
    wide = widened(x)
    mean = jnp.mean(wide, axes, keepdims=True)
    factor = lax.rsqrt(jnp.mean(jnp.square(wide - mean), axes, keepdims=True) + epsilon)
    return ((wide - mean) * factor).astype(x.dtype), mean, factor


def _from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(x.ndim)[axis:])


@RULES.add("LayerNormalization")
def layer_norm(
    x: Array,
    scale: Array,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Array]:
    y, mean, factor = _standardised(x, _from(axis, x), epsilon)
    return [y * scale if bias is None else y * scale + bias, mean, factor]


@RULES.add("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    wide = widened(x)
    factor = lax.rsqrt(jnp.mean(jnp.square(wide), _from(axis, x), keepdims=True) + epsilon)
    return (wide * factor).astype(x.dtype) * scale


@RULES.add("InstanceNormalization")
def _load_instance_normalization(
    x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5
) -> Array:
    return _standardised(x, _from(2, x), epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


@RULES.add("GroupNormalization")
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    channels = x.shape[1]
    grouped = x.reshape(x.shape[0], num_groups, channels // num_groups, *x.shape[2:])
    y = _standardised(grouped, _from(2, grouped), epsilon)[0].reshape(x.shape)
    if scale.shape[0] != channels:  # opset 18 has one for each group
        scale, bias = (jnp.repeat(vector, channels // num_groups) for vector in (scale, bias))
    return y * per_channel(scale, x) + per_channel(bias, x)


@RULES.add("BatchNormalization", untrained=(3, 4))
def _load_batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Array]:
    running = []
    if training_mode:
        axes = (0, *_from(2, x))
        batch = jnp.mean(x, axes), jnp.var(x, axes)
        running = [
            old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), batch)
        ]
        mean, variance = batch
    if not spatial:  # before opset 9, each position may have its own
        return [(x - mean) * lax.rsqrt(variance + epsilon) * scale + bias]
    factor = per_channel(lax.rsqrt(variance + epsilon) * scale, x)
    return [((x - per_channel(mean, x)) * factor + per_channel(bias, x)).astype(x.dtype), *running]


@RULES.add("LpNormalization")
def _load_lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = jnp.linalg.norm(widened(x), p, axis, keepdims=True)
    return (x / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


@RULES.add("LRN")
def _load_lrn(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    return windows.local_response_norm(x, 1, (size - 1) // 2, size // 2, bias, alpha / size, beta)
