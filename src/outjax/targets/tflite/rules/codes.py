"""Quantised weights as tensors: with their scales where the format has a place for those."""

import numpy as np

from outjax.ir import Data, Type
from outjax.ir.types import F16, F32, I4, I8, I32
from outjax.passes.legalise.support import Support
from outjax.passes.weights import Quantized
from outjax.targets.tflite.model import Scaling, Tensor
from outjax.targets.tflite.writer import Writer

WITH_ONE_SCALE: set[Support] = set()  # the consumers whose DEQUANTIZE reads no more
_SMALLEST_BLOCK = 32  # of XNNPACK's kernel


def by_channel(weights: Quantized, axis: int) -> Tensor | None:
    """With a scale for each index of the axis, or one for all."""
    is_plain = weights.is_symmetric or weights.scales.size == weights.zero_points.size == 1
    if not (is_plain and weights.has_channels_along(axis) and (weights.scales > 0).all()):
        return None
    scaling = Scaling.of(weights.scales, weights.zero_points.flat[0], axis)
    is_packed = weights.bits == 4 and weights.is_symmetric and weights.shape[-1] % 2 == 0
    return Tensor(
        Type(weights.shape, I4 if is_packed else I8), Data(weights.codes), scaling=scaling
    )


def in_blocks(weights: Quantized) -> Tensor | None:
    """A matrix of 4 bits whose rows are in blocks."""
    rows, size = weights.block
    with np.errstate(over="ignore"):
        scales = weights.scales.astype(F16)
    is_exact = (scales == weights.scales).all() and (scales > 0).all() and weights.is_symmetric
    if weights.bits != 4 or rows != 1 or size % _SMALLEST_BLOCK or not is_exact:
        return None
    scaling = Scaling(Data(scales), 0, block=size)
    return Tensor(Type(weights.shape, I4), Data(weights.codes), scaling=scaling)


def decoded(out: Writer, weights: Quantized) -> Tensor:
    """In float32. LiteRT decodes channels once, and anything else at each call."""
    if weights.codes.dtype == I32:
        return out.tensor(np.asarray(weights))
    result = Type(weights.shape, F32)
    codes = by_channel(weights, int(np.argmax(weights.scales.shape or 0)))
    if codes and (weights.fused or out.support not in WITH_ONE_SCALE):
        return out.builtin("DEQUANTIZE", [codes], result)
    split = weights.with_block_axes()
    codes = Tensor(Type(split.shape, I4 if split.bits == 4 else I8), Data(split.codes))
    codes.scaling = Scaling.of(1, 0)
    y = out.builtin("DEQUANTIZE", [codes], result.with_shape(split.shape))
    if split.zero_points.any():
        zero_points = split.zero_points
        shifts = Tensor(Type.of(zero_points), Data(zero_points), scaling=codes.scaling)
        y = out.elementwise(
            "SUB", y, out.builtin("DEQUANTIZE", [shifts], shifts.type.with_dtype(F32))
        )
    return out.reshape(out.elementwise("MUL", y, split.scales), weights.shape)
