"""Quantisation, and products of integers. `dequantising` rewrites most of their uses."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.loading.graphs import Rule
from outjax.loading.quantised import (
    dequantize,
    dequantize_by_kernel,
    per_element,
    quantize_by_kernel,
    saturate,
    takes_kernel,
)
from outjax.loading.values import Value, canonical, is_float, to_jax
from outjax.targets.onnx.loader.elementwise import convert
from outjax.targets.onnx.loader.images import convolve
from outjax.targets.onnx.loader.reading import dtype_of_code
from outjax.targets.onnx.loader.table import RULES


def real_type(scale: Value, output_dtype: int) -> np.dtype:
    return canonical(dtype_of_code(output_dtype)) if output_dtype else scale.dtype


@RULES.add("DequantizeLinear", "com.microsoft.DequantizeLinear", raw=(1,), untrained=(1, 2))
def _load_dequantize_linear(
    x: Array,
    scale: Array,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = real_type(scale, output_dtype)
    if takes_kernel(x.dtype, scale):
        return dequantize_by_kernel(x, scale, zero).astype(dtype)
    return dequantize(x, to_jax(scale), zero, axis, block_size).astype(dtype)


def _rounded(scaled: Array, zero: Value, dtype: Any) -> Array:
    return saturate(jnp.rint(scaled).astype(jnp.float32) + zero, dtype)


@RULES.add("QuantizeLinear", "com.microsoft.QuantizeLinear", raw=(1,), untrained=(1, 2))
def _load_quantize_linear(
    x: Array,
    scale: Array,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = dtype_of_code(output_dtype) if output_dtype else np.dtype(np.uint8)
    dtype = dtype if zero is None else zero.dtype
    if takes_kernel(dtype, scale):
        return quantize_by_kernel(x, scale, zero, dtype)
    scale = to_jax(scale)
    working = canonical(dtype_of_code(precision)) if precision else scale.dtype
    working = working if working.itemsize > 1 and is_float(working) else jnp.float32
    scaled = x.astype(working) / per_element(scale.astype(working), x, axis, block_size)
    offset = 0 if zero is None else per_element(zero.astype(jnp.float32), x, axis, block_size)
    if is_float(dtype):
        return convert(scaled if zero is None else scaled + offset, dtype, saturate)
    return _rounded(scaled, offset, dtype)


@RULES.add("DynamicQuantizeLinear")
def _load_dynamic_quantize_linear(x: Array) -> list[Array]:
    x = lax.stop_gradient(x)
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = jnp.where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, 0, jnp.uint8)
    return [_rounded(x / scale, zero, jnp.uint8), scale, zero]


def _centred(x: Array, zero: Value, axis: int) -> Array:
    return x.astype(jnp.int32) - (0 if zero is None else per_element(zero, x, axis))


@RULES.add("MatMulInteger")
def _load_mat_mul_integer(a: Array, b: Array, a_zero: Value = None, b_zero: Value = None) -> Array:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


def _convolve(
    x: Array, kernel: Array, x_zero: Value = None, zero: Value = None, **window: Any
) -> Array:
    return convolve(_centred(x, x_zero, 1), _centred(kernel, zero, 0), **window)


RULES["ConvInteger"] = Rule(_convolve)
