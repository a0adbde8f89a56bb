"""Rules for quantised weights, which stay packed: kernels read them as they are stored.

A dense layer's weights lie in panels of 16 columns, and each block of 32 weights of a column is
eight words, or four at 4 bits. Byte `t` of word `j` is weight `8 * t + j` of the block; at 4 bits
the high half of that byte is weight `8 * t + j + 4`. A layer's input is rounded to such words too,
with a scale for each block.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Expr
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import RULES
from outjax.codegen.kernels import BYTE_BLOCK, BYTE_PANEL, BYTE_WORDS, ByteProduct
from outjax.frontend import expand
from outjax.ir import Builder, Data, Node, Type
from outjax.ir.types import BF16, F32, I8, I32, U8, U32
from outjax.ops.declare import core_op
from outjax.passes.legalise.support import dtypes, requires
from outjax.passes.weights import Quantized, packed, repeated

_SHIFTS = np.arange(0, 32, 8, dtype=I32)


def _by_rows(node: Node) -> Quantized | None:
    """`[out, in]`, if a kernel takes such weights."""
    if (weights := Quantized.of(node)) is None or not weights.is_symmetric:
        return None
    weights = weights.T if node.op is ops.quantized_linear else weights
    is_in_blocks = weights.block[0] == 1 and weights.block[1] % BYTE_BLOCK == 0
    return weights if is_in_blocks or weights.has_channels_along(0) else None


def _in_panels(array: np.ndarray) -> np.ndarray:
    """From `[columns, ...]` to `[panels, ..., columns of a panel]`, flat."""
    array = np.pad(array, [(0, -len(array) % BYTE_PANEL), *[(0, 0)] * (array.ndim - 1)])
    return np.moveaxis(array.reshape(-1, BYTE_PANEL, *array.shape[1:]), 1, -1).reshape(-1)


def _stored(b: Builder, weights: Quantized) -> list[Node]:
    """The words, the scales of the blocks, and those of the columns. One kind of scale is 1."""
    codes = np.pad(weights.codes, [(0, 0), (0, -weights.shape[1] % BYTE_BLOCK)])
    codes = codes.reshape(len(codes), -1, 4, BYTE_WORDS)
    if weights.bits == 4:
        low, high = np.split((codes + I8.type(8)).view(U8), 2, axis=3)
        codes = low | (high << 4)
    words = np.ascontiguousarray(codes.swapaxes(2, 3)).view(U32)[..., 0]
    of_blocks, of_columns = np.ones((), F32), weights.scales.reshape(-1)
    if not weights.has_channels_along(0):
        of_blocks, of_columns = _in_panels(repeated(weights.scales, words.shape[:2])), of_blocks
        of_blocks = halves if ((halves := of_blocks.astype(BF16)) == of_blocks).all() else of_blocks
    return [*map(b.constant, (_in_panels(words), of_blocks, of_columns))]


def _product_type(words: Type, *_: Type, columns: int, **__: int) -> Type:
    return Type((words.shape[0], columns), F32)


@core_op(_product_type)
def byte_product(*operands: jax.Array, columns: int, bits: int) -> jax.Array:
    """Of rows, as words with their scales and sums, and weights, as words with their scales."""
    words, scales, _, weights, weight_scales = operands
    left = _decoded(words, 8) * scales[..., None]
    right = _columns(jnp.arange(columns), weights, weight_scales, words.shape[1], bits)
    return jnp.einsum("rbk,cbk->rc", left, right)


def _decoded(words: jax.Array, bits: int) -> jax.Array:
    """From `[..., words of a block]` to `[..., weights of a block]`."""
    shifted = lax.bitcast_convert_type(words, I32)[..., None, :] >> _SHIFTS[:, None]
    if bits == 4:
        codes = jnp.concatenate([shifted & 15, (shifted >> 4) & 15], -1) - 8
    else:
        codes = (shifted << 24) >> 24
    return lax.collapse(codes, codes.ndim - 2).astype(F32)


def _columns(
    indices: jax.Array, words: jax.Array, scales: jax.Array, blocks: int, bits: int
) -> jax.Array:
    """`[indices, blocks, weights of a block]`."""

    def picked(table: jax.Array, count: int) -> jax.Array:
        first = lax.div(indices, BYTE_PANEL) * (BYTE_PANEL * count) + (indices & BYTE_PANEL - 1)
        return ops.lookup(table, first[:, None] + BYTE_PANEL * lax.iota(I32, count), axis=0)

    each = BYTE_WORDS * bits // 8
    codes = _decoded(picked(words, blocks * each).reshape(-1, blocks, each), bits)
    return codes * picked(scales, blocks).astype(F32)[..., None] if scales.ndim else codes


def _lookup(indices: jax.Array, *stored: jax.Array, width: int, bits: int) -> jax.Array:
    words, of_blocks, of_rows = stored
    flat = indices.reshape(-1)
    rows = _columns(flat, words, of_blocks, -(-width // BYTE_BLOCK), bits)
    scales = ops.lookup(of_rows, flat, axis=0)[:, None] if of_rows.size > 1 else of_rows
    return (lax.collapse(rows, 1)[:, :width] * scales).reshape(*indices.shape, width)


_has_kernel = requires("scales that a kernel takes", _by_rows)


@RULES.rewrites(ops.quantized_lookup, when=_has_kernel)
def _rewrite_quantized_lookup(b: Builder, node: Node) -> list[Node]:
    """From the words that a product reads, so that a tied table is stored once."""
    weights = _by_rows(node)
    assert weights
    how = {"width": weights.shape[1], "bits": weights.bits}
    return expand(b, _lookup, node.inputs[0], *_stored(b, weights), **how)


def _linear(
    x: jax.Array, bias: jax.Array, *stored: jax.Array, columns: int, bits: int
) -> jax.Array:
    rows, blocks = math.prod(x.shape[:-1]), -(-x.shape[-1] // BYTE_BLOCK)
    padded = jnp.pad(x.reshape(rows, x.shape[-1]), [(0, 0), (0, -x.shape[-1] % BYTE_BLOCK)])
    values = padded.reshape(rows, blocks, BYTE_BLOCK)
    peaks = ops.reduce_max(jnp.abs(values), axes=(2,))
    codes = ops.convert(ops.round_even(values * (127 / jnp.maximum(peaks, 1e-30))), dtype=I32)
    parts = jnp.split(lax.bitcast_convert_type(codes, U32) & 255, 4, axis=2)
    words = parts[0] | (parts[1] << 8) | (parts[2] << 16) | (parts[3] << 24)
    # A kernel's weights are unsigned, by an offset whose products are taken off again.
    sums = ops.reduce_sum(codes, axes=(2,))[..., 0] * -(1 << bits - 1)
    y = byte_product(words, peaks[..., 0] / 127, sums, *stored[:2], columns=columns, bits=bits)
    return (y * stored[2] + bias).reshape(*x.shape[:-1], columns)


@RULES.rewrites(ops.quantized_linear, when=dtypes(F32) & _has_kernel)
def _rewrite_quantized_linear(b: Builder, node: Node) -> list[Node]:
    weights = _by_rows(node)
    assert weights
    how = {"columns": weights.shape[0], "bits": weights.bits}
    return expand(b, _linear, node.inputs[0], node.inputs[4], *_stored(b, weights), **how)


@RULES.emits(byte_product)
def _emit_byte_product(region: Region, node: Node, *operands: Array) -> Array:
    *left, weights, scales = operands
    (_, blocks, _), panels = left[0].shape, -(-node.shape[1] // BYTE_PANEL)
    weights = arrays.reshape(weights, (panels, blocks, node.attrs["bits"], BYTE_PANEL))
    shape = panels, blocks, BYTE_PANEL
    scales = arrays.reshape(scales, shape) if scales.shape else arrays.broadcast(scales, shape)
    if scales.dtype != F32:
        scales = Expr(ops.convert, [scales], F32, {"dtype": F32})
    result, words, *others = region.allocate(node.type), *map(region.materialise, left)
    # The first operand gives the kernel its shape, and so its amount of work.
    spread = arrays.permute(words, (0, None, 1, 2), (*node.shape, *words.shape[1:]))
    value = Expr(byte_product, [spread, *others, weights, scales], F32)
    region.steps.append(ByteProduct(result, value, ops.add, arrays.total(F32, node.shape)))
    return result


def _floats(x: Array) -> Array:
    return Expr(ops.convert, [x], F32, {"dtype": F32})


def _halves(region: Region, codes: np.ndarray) -> Array:
    """Codes of 4 bits, stored two to a byte, with a last axis for the two."""
    shape = (*codes.shape[:-1], codes.shape[-1] // 2, 2)
    pairs = arrays.broadcast(region.constant(Data(packed(codes).reshape(*shape[:-1], 1))), shape)
    places = np.array([28, 24], I32).reshape(*[1] * codes.ndim, 2)
    wide = Expr(ops.convert, [pairs], I32, {"dtype": I32})
    raised = Expr(
        ops.shift_left, [wide, arrays.broadcast(region.constant(Data(places)), shape)], I32
    )
    return Expr(ops.shift_right_arithmetic, [raised, arrays.filled(28, I32, shape)], I32)


@RULES.emits(ops.dequantize, when=requires("constant weights", Quantized.of))
def _emit_weights(region: Region, node: Node, *_: Array) -> Array:
    """Channels are decoded as a kernel reads them, and blocks once in each call."""
    weights = Quantized.of(node)
    assert weights
    weights = weights.with_block_axes()
    is_packed = weights.bits == 4 and weights.shape[-1] % 2 == 0

    def operand(values: np.ndarray) -> Array:
        spread = arrays.broadcast(region.constant(Data(values)), weights.shape)
        return (
            arrays.split(spread, values.ndim - 1, weights.shape[-1] // 2, 2)
            if is_packed
            else spread
        )

    y = _floats(_halves(region, weights.codes) if is_packed else operand(weights.codes))
    if weights.zero_points.any():
        y = Expr(ops.sub, [y, _floats(operand(weights.zero_points))], F32)
    y = Expr(ops.mul, [y, operand(weights.scales)], F32)
    return arrays.reshape(y if arrays.can_reshape(y, node.shape) else region.copy(y), node.shape)
