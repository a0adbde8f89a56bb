"""Weights that a library has already quantised: `(integers - zero points) * scales`."""

from dataclasses import replace

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites
from outjax.ir.sizes import is_static
from outjax.ir.types import BF16, F16, F32, I8, is_integer
from outjax.passes.weights import Quantized, is_widened, repeated

RULES = Rewrites()
_FLOATS = (F16, BF16, F32)
_DEEPEST = 8  # steps that spread scales over their blocks
_SMALLEST_BLOCK = 4


def _value(node: Node, depth: int = _DEEPEST) -> np.ndarray | None:
    """What a short expression of constants comes to, which was too large to fold."""
    if node.op is CONSTANT:
        return node.array
    if node.op is ops.dequantize and (weights := Quantized.of(node)):
        return np.asarray(weights)
    is_broadcast = node.op is ops.broadcast
    if not depth or not (node.op.fold or is_broadcast) or not is_static(node.shape):
        return None
    operands = []
    for x in node.inputs:
        if (value := _value(x, depth - 1)) is None:
            return None
        operands.append(value)
    if node.op.fold is None:
        return np.broadcast_to(operands[0], node.shape)
    with np.errstate(all="ignore"):
        return np.asarray(node.op.fold(*operands, **node.attrs)).astype(node.dtype)


def _in_blocks(values: np.ndarray, rank: int) -> np.ndarray:
    """With one value for each block of equal neighbours."""
    values = values.reshape(values.shape or (1,) * rank)
    for axis, length in enumerate(values.shape):
        lines = np.moveaxis(values, axis, 0)
        changes = (lines[1:] != lines[:-1]).any(tuple(range(1, rank)))
        block = np.gcd.reduce([length, *(np.flatnonzero(changes) + 1)])
        values = np.moveaxis(lines[::block], 0, axis)
    return np.ascontiguousarray(values)


def _as_stored(codes: np.ndarray) -> Quantized:
    """Signed, and in 4 bits where they fit."""
    low, high = int(codes.min()), int(codes.max())
    shift = 8 if low >= 0 and 8 <= high < 16 else 128 * (codes.dtype != I8)
    signed = (codes.astype(np.int16) - shift).astype(I8) if shift else codes
    one = np.ones((1,) * codes.ndim, F32)
    bits = 4 if low - shift >= -8 and high - shift < 8 else 8
    return Quantized(signed, one, (one * -shift).astype(I8), bits)


def _weights(node: Node) -> Quantized | None:
    if is_widened(node) and is_integer(node.data_dtype):
        return _as_stored(node.inputs[0].array)
    if node.op is ops.convert and (node.dtype in _FLOATS or node.dtype.itemsize >= 4):
        return _weights(node.inputs[0])
    if node.op is ops.sub and is_integer(node.dtype) and node.dtype.itemsize > 1:
        return _shifted(node)
    return Quantized.of(node) if node.op is ops.dequantize else None


def _shifted(node: Node) -> Quantized | None:
    weights = _weights(node.inputs[0])
    if not weights or (weights.scales != 1).any() or weights.shape != node.shape:
        return None
    if (values := _value(node.inputs[1])) is None:
        return None
    shift = _in_blocks(values, node.rank).astype(F32) * (1 if node.op is ops.sub else -1)
    total = repeated(weights.zero_points, node.shape) + repeated(shift, node.shape)
    total = _in_blocks(total, node.rank)
    fits = (np.clip(np.rint(total), -128, 127) == total).all()
    return replace(weights, zero_points=total.astype(I8)) if fits else None


def _scaled(node: Node) -> Quantized | None:
    for x, factor in (node.inputs, node.inputs[::-1])[: 1 + (node.op is ops.mul)]:
        weights = _weights(x) if x.shape == node.shape else None
        if weights and (values := _value(factor)) is not None:
            old = repeated(weights.scales, node.shape)
            new = repeated(_in_blocks(values, node.rank).astype(F32), node.shape)
            with np.errstate(all="ignore"):
                scales = _in_blocks(old * new if node.op is ops.mul else old / new, node.rank)
            return replace(weights, scales=scales) if np.isfinite(scales).all() else None
    return None


@RULES.on(ops.convert, ops.add, ops.sub, ops.mul, ops.div)
def _dequantize(b: Builder, node: Node) -> Node | None:
    if node.dtype not in _FLOATS:
        return None
    if node.op is ops.convert:
        weights = _weights(node) if is_integer(node.data_dtype) else None
    else:
        weights = _shifted(node) if node.op in (ops.add, ops.sub) else _scaled(node)
    if not weights or np.prod(weights.block) < _SMALLEST_BLOCK:
        return None
    return b(ops.convert, weights.node(b), dtype=node.dtype)
