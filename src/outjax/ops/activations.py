"""Activation functions. On NaN and infinite inputs a target may follow its fast kernel."""

import math

import jax.numpy as jnp
from jax import Array, lax

from outjax.ir import Trait
from outjax.ops.declare import high_level_op, like_first

_activation = high_level_op(like_first, Trait.ELEMENTWISE)


@_activation
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@_activation
def relu6(x: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, 0), 6)


@_activation
def leaky_relu(x: Array, *, slope: float) -> Array:
    return jnp.where(x >= 0, x, slope * x)


@_activation
def elu(x: Array, *, alpha: float) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.minimum(x, 0)))


@_activation
def gelu(x: Array, *, approximate: bool) -> Array:
    if approximate:
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        return 0.5 * x * (1 + jnp.tanh(inner))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@_activation
def silu(x: Array) -> Array:
    return x * lax.logistic(x)


@_activation
def softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@_activation
def mish(x: Array) -> Array:
    return x * jnp.tanh(softplus(x))


@_activation
def hard_sigmoid(x: Array) -> Array:
    return relu6(x + 3) / 6


@_activation
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x)


@high_level_op(like_first, Trait.ALONG_AXES)
def softmax(x: Array, *, axis: int) -> Array:
    shifted = jnp.exp(x - jnp.max(x, axis, keepdims=True, initial=-jnp.inf))
    return shifted / jnp.sum(shifted, axis, keepdims=True)


@high_level_op(like_first, Trait.ALONG_AXES)
def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = x - jnp.max(x, axis, keepdims=True, initial=-jnp.inf)
    return shifted - jnp.log(jnp.sum(jnp.exp(shifted), axis, keepdims=True))
