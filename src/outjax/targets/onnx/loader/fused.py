"""What ONNX Runtime's optimiser fuses into one operator, apart from attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from outjax.loading.graphs import Context
from outjax.loading.values import Value
from outjax.targets.onnx.loader.images import convolve
from outjax.targets.onnx.loader.layers import group_norm, layer_norm, rms_norm
from outjax.targets.onnx.loader.reductions import gemm
from outjax.targets.onnx.loader.table import RULES, add_microsoft


def total(*terms: Value) -> Array:
    """Of those that are given."""
    return functools.reduce(jnp.add, (x for x in terms if x is not None))


def _gelu(approximate: bool, x: Array, bias: Value = None) -> Array:
    return jax.nn.gelu(total(x, bias), approximate)


add_microsoft("Gelu", "BiasGelu")(functools.partial(_gelu, False))
add_microsoft("FastGelu")(functools.partial(_gelu, True))
add_microsoft("GemmFastGelu")(lambda x, w, bias=None: _gelu(True, x @ w, bias))
add_microsoft("QuickGelu")(lambda x, *, alpha=1.702: RULES["Swish"].function(x, alpha=alpha))
add_microsoft("BiasAdd")(total)
add_microsoft("Inverse")(jnp.linalg.inv)


@add_microsoft("BiasSplitGelu")
def _load_bias_split_gelu(x: Array, bias: Array) -> Array:
    values, gates = jnp.split(x + bias, 2, -1)
    return values * jax.nn.gelu(gates, False)


@add_microsoft("CDist")
def _load_cdist(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    squares = jnp.sum(jnp.square(a[:, None] - b), -1)
    return {"sqeuclidean": lambda x: x, "euclidean": jnp.sqrt}[metric](squares)


def _activated(y: Array, name: str, parameters: Sequence[float | None]) -> Array:
    """The parameters are the activation's attributes or bounds, in order."""
    if not name:
        return y
    rule = RULES[name]
    given = zip(list(rule.parameters)[1:], parameters)
    return rule.function(y, **{key: value for key, value in given if value is not None})


@add_microsoft("FusedConv")
def _load_fused_conv(
    x: Array,
    kernel: Array,
    bias: Value = None,
    skip: Value = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Array:
    y = total(convolve(x, kernel, bias, **window), skip)
    return _activated(y, activation, activation_params)


@add_microsoft("FusedGemm")
def _load_fused_gemm(
    *operands: Value,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Array:
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(gemm(*operands, **options), activation, (activation_alpha, second))


@add_microsoft("FusedMatMul", "TransposeMatMul")
def _load_fused_mat_mul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, rows_lead: int, transposed: int) -> Array:
        x = jnp.moveaxis(x, 0, -2) if rows_lead else x
        return x.mT if transposed and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


def _channels_last(function: Callable[..., Array], x: Array, *others: Value, **rest: Any) -> Array:
    return jnp.moveaxis(function(jnp.moveaxis(x, -1, 1), *others, **rest), 1, -1)


@add_microsoft("NhwcConv")
def _load_nhwc_conv(x: Array, kernel: Array, bias: Value = None, **window: Any) -> Array:
    return _channels_last(convolve, x, jnp.moveaxis(kernel, -1, 1), bias, **window)


@add_microsoft("NhwcMaxPool")
def _load_nhwc_max_pool(x: Array, *, context: Context, **window: Any) -> Array:
    return _channels_last(RULES["MaxPool"].function, x, context=context, **window)


@add_microsoft("GroupNorm")
def _load_group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Array:
    norm = functools.partial(group_norm, num_groups=groups, epsilon=epsilon)
    y = _channels_last(norm, x, scale, bias) if channels_last else norm(x, scale, bias)
    return (jax.nn.silu(y) if activation else y).astype(x.dtype)


@add_microsoft("SkipLayerNormalization")
def _load_skip_layer_normalization(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Value = None,
    bias: Value = None,
    *,
    epsilon: float = 1e-12,
) -> list[Array]:
    summed = total(x, bias, skip)
    return [*layer_norm(summed, scale, shift, epsilon=epsilon), summed]


@add_microsoft("SkipSimplifiedLayerNormalization")
def _load_skip_simplified_layer_normalization(
    x: Array, skip: Array, scale: Array, bias: Value = None, *, epsilon: float = 1e-12
) -> list[Value]:
    summed = total(x, bias, skip)
    return [rms_norm(summed, scale, epsilon=epsilon), None, None, summed]
