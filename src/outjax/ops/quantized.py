"""Integers that stand for floats: `(codes - zero_points) * scales`.

Scales and zero points are scalars, or have the codes' rank. Each of their axes divides the codes'
axis into equal blocks, so one op serves a whole tensor, its channels, or blocks of a channel.
Codes of 4 `bits` are held in int8, and a target packs them. None of these ops is ever folded.
"""

import jax.numpy as jnp
from jax import Array

from outjax.ir import Shape, Type
from outjax.ir.types import F32, I32
from outjax.ops.declare import defined_op, high_level_op
from outjax.ops.elementwise import to_integer
from outjax.ops.indexing import lookup
from outjax.ops.products import linear


def _for_each_code(parameter: Array, shape: Shape) -> Array:
    for axis, blocks in enumerate(parameter.shape):
        if blocks not in (1, shape[axis]):
            parameter = jnp.repeat(parameter, shape[axis] // blocks, axis)
    return parameter


@defined_op(lambda x, scale, zero_point: x.with_dtype(zero_point.dtype))
def quantize(x: Array, scale: Array, zero_point: Array) -> Array:
    """To the nearest integer of the zero point's dtype, ties to even. Both are scalars."""
    return to_integer(jnp.round(x / scale) + zero_point.astype(x.dtype), dtype=zero_point.dtype)


@defined_op(lambda codes, scales, *_, **__: codes.with_dtype(scales.dtype))
def dequantize(codes: Array, scales: Array, zero_points: Array, *, bits: int, fused: bool) -> Array:
    """With `fused`, the readers are meant to compute on the codes, in an integer kernel."""
    centred = codes.astype(F32) - _for_each_code(zero_points.astype(F32), codes.shape)
    return (centred * _for_each_code(scales.astype(F32), codes.shape)).astype(scales.dtype)


@high_level_op(lambda x, codes, *_, **__: x.with_shape((*x.shape[:-1], codes.shape[1])))
def quantized_linear(
    x: Array, codes: Array, scales: Array, zero_points: Array, bias: Array, *, bits: int
) -> Array:
    """A `linear` whose kernel may round each row of `x`, or each block of a row, to 8 bits."""
    return linear(x, dequantize(codes, scales, zero_points, bits=bits, fused=False), bias)


def _rows(indices: Type, codes: Type, scales: Type, *_: Type, **__: int) -> Type:
    return scales.with_shape((*indices.shape, codes.shape[1]))


@defined_op(_rows, controls=(0,))
def quantized_lookup(
    indices: Array, codes: Array, scales: Array, zero_points: Array, *, bits: int
) -> Array:
    """Rows of a matrix, which are decoded after they are picked. No block spans two rows."""

    def rows(table: Array) -> Array:
        if table.shape[:1] == codes.shape[:1]:
            return lookup(table, indices.astype(I32), axis=0)
        return table.reshape((1,) * indices.ndim + table.shape[1:]) if table.ndim else table

    return dequantize(*map(rows, (codes, scales, zero_points)), bits=8, fused=False)
