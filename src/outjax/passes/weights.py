"""Weights that are stored in fewer bits than they are computed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Data, Node, Shape
from outjax.ir.types import F32, U8
from outjax.passes.matching import constant_of, inverse, is_constant, real_axes, regroup

FEWEST_WEIGHTS = 1024  # smaller constants save little, and often must be exact


class Oriented(NamedTuple):
    """An array is `base.array.transpose(order)`, and the base lies in memory as it is indexed."""

    base: Data
    order: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "Oriented":
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        return cls(Data(array.transpose(axes)), inverse(axes))

    def view(self, like_base: Any) -> Any:
        return like_base.transpose(self.order)

    def as_base(self, like_array: Any) -> Any:
        return like_array.transpose(inverse(self.order))


@dataclass(frozen=True)
class Quantized:
    """The constant operands of a `dequantize`, as an array that can be moved about.

    The scales and the zero points have the codes' rank.
    """

    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray
    bits: int = 8
    fused: bool = False

    @classmethod
    def of(cls, node: Node) -> "Quantized | None":
        """The weights that a `dequantize`, `quantized_linear` or `quantized_lookup` reads."""
        first = {ops.dequantize: 0, ops.quantized_linear: 1, ops.quantized_lookup: 1}.get(node.op)
        if first is None or not all(map(is_constant, operands := node.inputs[first : first + 3])):
            return None
        codes, *parameters = (np.asarray(constant_of(x)) for x in operands)
        scales, zero_points = (x if x.ndim else x.reshape((1,) * codes.ndim) for x in parameters)
        return cls(codes, scales, zero_points, node.attrs["bits"], node.attrs.get("fused", False))

    def operands(self, b: Builder) -> list[Node]:
        parameters = (x.reshape(()) if x.size == 1 else x for x in (self.scales, self.zero_points))
        return [b.constant(x) for x in (self.codes, *parameters)]

    def node(self, b: Builder) -> Node:
        return b(ops.dequantize, *self.operands(b), bits=self.bits, fused=self.fused)

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def block(self) -> tuple[int, ...]:
        """The shape of the codes that share a scale and a zero point."""
        counts = np.maximum(self.scales.shape, self.zero_points.shape).tolist()
        return tuple(length // count for length, count in zip(self.shape, counts))

    @property
    def is_symmetric(self) -> bool:
        return self.codes.dtype.kind == "i" and not self.zero_points.any()

    def has_channels_along(self, axis: int) -> bool:
        """Whether there is one scale for each index of the axis, or one for all."""
        return all(n == 1 or (at == axis and self.block[at] == 1) for at, n in self._counts())

    def _counts(self) -> list[tuple[int, int]]:
        return [(at, length // n) for at, (length, n) in enumerate(zip(self.shape, self.block))]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        scales, zero_points = (repeated(x, self.shape) for x in (self.scales, self.zero_points))
        values = (self.codes.astype(F32) - zero_points.astype(F32)) * scales.astype(F32)
        return values.astype(dtype or F32, copy=False)

    def _moved(self, move: Any) -> "Quantized":
        names = "codes", "scales", "zero_points"
        return replace(self, **{name: move(getattr(self, name)) for name in names})

    def transpose(self, order: Sequence[int]) -> "Quantized":
        return self._moved(lambda array: array.transpose(order))

    @property
    def T(self) -> "Quantized":
        return self.transpose(range(self.codes.ndim)[::-1])

    def reshape(self, shape: Shape) -> Any:
        """None if the blocks would not stay blocks."""
        shapes = [
            _reshaped_blocks(x.shape, self.shape, shape) for x in (self.scales, self.zero_points)
        ]
        if shapes[0] is None or shapes[1] is None:
            return None
        scales, zero_points = self.scales.reshape(shapes[0]), self.zero_points.reshape(shapes[1])
        return replace(
            self, codes=self.codes.reshape(shape), scales=scales, zero_points=zero_points
        )

    def with_block_axes(self) -> "Quantized":
        """Each axis that is in blocks as two, so that the scales and zero points broadcast."""
        counts = [count for _, count in self._counts()]
        is_split = [count > 1 and size > 1 for count, size in zip(counts, self.block)]

        def split(array: np.ndarray) -> np.ndarray:
            if array is not self.codes:
                array = repeated(array, tuple(counts))
            pairs = ((min(own, n), max(own // n, 1)) for own, n in zip(array.shape, counts))
            axes = (pair if two else (math.prod(pair),) for pair, two in zip(pairs, is_split))
            return array.reshape([length for axis in axes for length in axis])

        return self._moved(split)

    def window(self, starts: Shape, sizes: Shape) -> "Quantized | None":
        """None if it would cut through some of several blocks."""
        for (axis, count), start, size in zip(self._counts(), starts, sizes):
            if count > 1 and (start % self.block[axis] or size % self.block[axis]):
                return None

        def cut(array: np.ndarray) -> np.ndarray:
            edges = zip(starts, sizes, array.shape, self.shape)
            return array[*(slice(a * n // all, -(-(a + b) * n // all)) for a, b, n, all in edges)]

        return self._moved(cut)


def _reshaped_blocks(counts: Shape, old: Shape, new: Shape) -> Shape | None:
    """In each run of axes that a reshape regroups, a block must be consecutive elements."""
    result = [1] * len(new)
    for old_axes, new_axes in regroup(old, new) or ():
        remaining = math.prod(counts[axis] for axis in old_axes)
        if _leading(remaining, [old[n] for n in old_axes]) != [counts[n] for n in old_axes]:
            return None
        if (shares := _leading(remaining, [new[n] for n in new_axes])) is None:
            return None
        for axis, share in zip(new_axes, shares):
            result[axis] = share
    return tuple(result)


def _leading(count: int, lengths: Sequence[int]) -> list[int] | None:
    """How `count` equal runs of consecutive elements divide each axis."""
    shares = []
    for length in lengths:
        if max(count, length) % min(count, length):
            return None
        shares.append(min(count, length))
        count //= shares[-1]
    return shares


def repeated(parameter: np.ndarray, shape: Shape) -> np.ndarray:
    """Scales or zero points, repeated until they broadcast to the shape."""
    for axis, blocks in enumerate(parameter.shape):
        if blocks not in (1, shape[axis]):
            parameter = parameter.repeat(shape[axis] // blocks, axis)
    return parameter


def packed(codes: np.ndarray) -> np.ndarray:
    """Codes of 4 bits, two to a byte and the first in the low half, as ONNX and TFLite have it."""
    halves = np.pad(codes.ravel().view(U8) & 15, (0, codes.size % 2))
    return halves[::2] | (halves[1::2] << 4)


def is_widening(x: Node, dtype: np.dtype) -> bool:
    """Whether `x` is a matrix or a kernel in integers of 8 bits or floats of 16, which it would
    be a waste to store in the dtype."""
    is_narrow = x.dtype.name in ("int4", "uint4", "int8", "uint8", "float16", "bfloat16")
    if x.op is not CONSTANT or not is_narrow or dtype.itemsize <= x.dtype.itemsize:
        return False
    return x.size >= FEWEST_WEIGHTS and len(real_axes(x.shape)) > 1


def is_widened(node: Node) -> bool:
    return node.op is ops.convert and is_widening(node.inputs[0], node.dtype)


def is_weights(node: Node) -> bool:
    """Whether the node is a constant, or one that a runtime widens or decodes."""
    decodes = node.op is ops.dequantize and all(map(is_constant, node.inputs))
    return is_constant(node) or is_widened(node) or decodes
