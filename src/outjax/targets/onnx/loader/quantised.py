"""Quantisation, and products of quantised tensors."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.loading.graphs import Rule
from outjax.loading.values import Value, canonical, is_float
from outjax.targets.onnx.loader.elementwise import convert
from outjax.targets.onnx.loader.images import convolve
from outjax.targets.onnx.loader.layers import per_channel
from outjax.targets.onnx.loader.reading import dtype_of_code
from outjax.targets.onnx.loader.table import RULES


def _broadcast(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point, for a whole tensor, an axis or blocks, to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = range(x.ndim)[axis]
    if block_size:
        return lax.slice_in_dim(jnp.repeat(parameter, block_size, axis), 0, x.shape[axis], 1, axis)
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis))


def _centred(x: Array, zero: Value, axis: int, block_size: int = 0) -> Array:
    wide = jnp.float32 if is_float(x.dtype) else jnp.int32
    return x.astype(wide) - (
        0 if zero is None else _broadcast(zero.astype(wide), x, axis, block_size)
    )


def _rounded(scaled: Array, zero: Value, dtype: Any) -> Array:
    limits = jnp.iinfo(dtype)
    whole = jnp.rint(scaled).astype(jnp.float32) + zero
    return jnp.clip(whole, int(limits.min), int(limits.max)).astype(dtype)


@RULES.add("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _load_dequantize_linear(
    x: Array,
    scale: Array,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = canonical(dtype_of_code(output_dtype)) if output_dtype else scale.dtype
    factor = _broadcast(scale.astype(jnp.float32), x, axis, block_size)
    return (_centred(x, zero, axis, block_size).astype(jnp.float32) * factor).astype(dtype)


@RULES.add("QuantizeLinear", "com.microsoft.QuantizeLinear")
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
    working = canonical(dtype_of_code(precision)) if precision else scale.dtype
    working = working if working.itemsize > 1 and is_float(working) else jnp.float32
    scaled = x.astype(working) / _broadcast(scale.astype(working), x, axis, block_size)
    offset = 0 if zero is None else _broadcast(zero.astype(jnp.float32), x, axis, block_size)
    if is_float(dtype):
        return convert(scaled if zero is None else scaled + offset, dtype, saturate)
    return _rounded(scaled, offset, dtype)


@RULES.add("DynamicQuantizeLinear")
def _load_dynamic_quantize_linear(x: Array) -> list[Array]:
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = jnp.where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, 0, jnp.uint8)
    return [_rounded(x / scale, zero, jnp.uint8), scale, zero]


def _by_row(parameter: Value) -> Value:
    return parameter[:, None] if parameter.ndim == 1 and parameter.size > 1 else parameter


@RULES.add("MatMulInteger")
def _matmul(a: Array, b: Array, a_zero: Value = None, b_zero: Value = None) -> Array:
    left = a.astype(jnp.int32) - (0 if a_zero is None else _by_row(a_zero))
    return left @ (b.astype(jnp.int32) - (0 if b_zero is None else b_zero))


@RULES.add("QLinearMatMul")
def _load_qlinear_mat_mul(*operands: Array) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    factor = _by_row(a_scale).astype(jnp.float32) * b_scale / scale
    return _rounded(_matmul(a, b, a_zero, b_zero) * factor, zero, zero.dtype)


def _convolve(
    x: Array, kernel: Array, x_zero: Value = None, zero: Value = None, **window: Any
) -> Array:
    return convolve(_centred(x, x_zero, 1), _centred(kernel, zero, 0), **window)


def _convolve_and_quantise(*operands: Array, **window: Any) -> Array:
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, scale, zero, *bias = operands
    total = _convolve(x, kernel, x_zero, kernel_zero, **window)
    if bias and bias[0] is not None:
        total += per_channel(bias[0], total)
    return _rounded(
        total * (x_scale * _broadcast(kernel_scale, total, 1) / scale), zero, zero.dtype
    )


RULES["ConvInteger"] = Rule(_convolve)
RULES["QLinearConv"] = Rule(_convolve_and_quantise)


@RULES.add("com.microsoft.MatMulNBits")
def _load_com_microsoft_mat_mul_nbits(
    a: Array,
    packed: Array,
    scales: Array,
    zeros: Value = None,
    groups: Value = None,
    bias: Value = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Array:
    def unpacked(data: Array) -> Array:
        shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)
        return ((data.reshape(N, -1, 1) >> shifts) & (2**bits - 1)).reshape(N, -1).astype(a.dtype)

    block = np.arange(K) // block_size if groups is None else groups[:K]
    if zeros is not None:
        zeros = (zeros.reshape(N, -1) if is_float(zeros.dtype) else unpacked(zeros))[:, block]
    centred = unpacked(packed)[:, :K] - (2 ** (bits - 1) if zeros is None else zeros)
    y = a @ (centred * scales.reshape(N, -1)[:, block]).T
    return y if bias is None else y + bias
