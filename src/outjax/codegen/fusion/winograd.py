"""Winograd's convolution, which computes a tile of a 3 by 3 filter's outputs with fewer products.

Tiles of the input and the filters are transformed, multiplied as matrices for each place in a
tile, and transformed back. Rounding, NaN and infinity spread over a tile, so it is kept for the
activations inside a network.
"""

import functools
import math

import numpy as np

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Expr, Layout, View, item, permute, split, window
from outjax.codegen.fusion.indexing import for_each
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import padded
from outjax.codegen.kernels import Reduce, Transform
from outjax.codegen.machine import LINE_BYTES
from outjax.ir import Data, Dim, Node, Type
from outjax.ir.sizes import is_static, is_symbolic
from outjax.ir.types import F32
from outjax.passes.analysis import follows_layer, is_tame

# By the side of an output tile. Of the short binary fractions, these lose the fewest digits.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_BLOCK_BYTES = 1 << 19  # of transformed inputs and outputs, which should stay in the cache
_LEAST_TILES = 48  # in a block, over which the reading of the weights is spread
_LINE = LINE_BYTES // F32.itemsize
_BLOCKS_FIRST = (0, 2, 1, 3, 4, 5, 6, 7)
# In the time of one product: transforming an element, and fetching a weight from memory.
_TRANSFORM_TIME, _WEIGHT_TIME = 14, 9


@functools.cache
def _matrices(side: int) -> tuple[np.ndarray, ...]:
    """For inputs, filters and outputs: interpolation at the points and at infinity."""
    points = np.array(_POINTS[side], float)
    others = [np.delete(points, n) for n in range(len(points))]
    inputs = [np.r_[np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]]
    scales = [[np.prod(point - roots)] for point, roots in zip(points, others)]
    filters = np.vstack([np.vander(points, 3, True) / scales, [0, 0, 1]])
    outputs = np.vstack([np.vander(points, side, True), np.eye(side)[-1]]).T
    return np.array(inputs), filters, outputs


def tile_side(node: Node, kernel: Array) -> int | None:
    """None where the direct convolution is as fast, or the only faithful one."""
    attrs, x = node.attrs, node.inputs[0]
    is_plain = max(*attrs["strides"], *attrs["dilation"], attrs["groups"]) == 1
    is_fixed = isinstance(kernel, View) and kernel.is_weight and kernel.is_whole_buffer
    if not (is_plain and is_fixed and kernel.shape[1:-1] == (3, 3) and node.dtype == F32):
        return None
    if not (is_static(node.shape[1:]) and follows_layer(x) and is_tame(x)):
        return None
    (batch, *space, outputs), inputs = node.shape, x.shape[-1]
    images = 1 if is_symbolic(batch) else batch

    def time(side: int) -> float:
        tiles = images * math.prod(-(-n // side) for n in space)
        products = max(tiles, _WEIGHT_TIME) + _WEIGHT_TIME / 2
        moved = tiles * _TRANSFORM_TIME * (max(inputs, _LINE) + max(outputs, _LINE))
        return (side + 2) ** 2 * (products * inputs * outputs + moved)

    best = min(_POINTS, key=time)
    return best if time(best) < 0.8 * 9 * images * math.prod(space) * inputs * outputs else None


def _filters(region: Region, kernel: View, side: int) -> View:
    """`[row, column, input, output]`, shared by all who use these weights."""
    derived, key = region.context.derived, (kernel.buffer, kernel.shape, side)
    if key not in derived:
        matrix = _matrices(side)[1]
        taps = np.reshape(np.asarray(kernel.buffer.data), kernel.shape).transpose(1, 2, 3, 0)
        result = np.kron(matrix, matrix) @ taps.reshape(9, -1)
        derived[key] = Data(result.astype(F32).reshape(side + 2, side + 2, *taps.shape[2:]))
    return region.constant(derived[key])


def _planes(region: Region, tiles: tuple[int, ...], channels: int, size: int) -> View:
    """`[*tiles, channels, size, size]`. The planes are a line apart, or they would share a set."""
    plane = Layout.dense((*tiles, channels))
    stride = math.prod(plane.shape) + _LINE
    memory = region.allocate(Type((size * size * stride,), F32))
    layout = memory.layout.with_axes(
        (*plane.shape, size, size), (*plane.strides, size * stride, stride)
    )
    return View(memory.source, F32, layout)


def _block(region: Region, patches: Array, filters: View, target: View) -> None:
    *tiles, inputs, size, _ = patches.shape
    outputs, (forth, _, back) = target.shape[3], _matrices(size - 2)
    before, after = (_planes(region, tuple(tiles), n, size) for n in (inputs, outputs))
    shape = (size, size, *tiles, outputs, inputs)
    left = permute(before, (4, 5, 0, 1, 2, None, 3), shape)
    right = permute(filters, (0, 1, None, None, None, 3, 2), shape)
    products = permute(after, (4, 5, 0, 1, 2, 3))
    region.steps += [
        Transform(before, patches, forth, arrays.total(F32, before.shape)),
        Reduce(products, Expr(ops.mul, (left, right), F32), ops.add, arrays.total(F32, shape[:-1])),
        Transform(target, after, back, arrays.total(F32, target.shape)),
    ]


def _largest_divisor(count: Dim, most: float) -> int:
    fitting = (n for n in range(1, int(most) + 1) if not is_symbolic(count) and count % n == 0)
    return max(fitting, default=1)


def convolve(region: Region, node: Node, x: Array, kernel: View, side: int) -> Array:
    batch, *space, outputs = node.shape
    down, across = counts = [-(-n // side) for n in space]
    edges = [
        (low, high + count * side - n)
        for (low, high), count, n in zip(node.attrs["padding"], counts, space)
    ]
    x = padded(region, x, arrays.filled(0, F32, ()), [(0, 0), *edges, (0, 0)])
    shape = (batch, down, across, x.shape[-1], side + 2, side + 2)
    patches = window(permute(x, (0, 1, 2, 3, 1, 2), shape), (), shape, (1, side, side, 1, 1, 1))
    result = region.allocate(Type((batch, down * side, across * side, outputs), F32))
    target = permute(split(split(result, 2, across, side), 1, down, side), (0, 1, 3, 5, 2, 4))

    tile_bytes = (side + 2) ** 2 * (x.shape[-1] + outputs) * F32.itemsize
    most = max(_BLOCK_BYTES // tile_bytes, _LEAST_TILES) * 1.25
    rows = _largest_divisor(down, most / across)
    images = _largest_divisor(batch, most / (down * across))
    filters = _filters(region, kernel, side)
    patches, target = (
        permute(split(split(y, 1, down // rows, rows), 0, batch // images, images), _BLOCKS_FIRST)
        for y in (patches, target)
    )
    for_each(
        region,
        patches.shape[:2],
        lambda inner, at: _block(inner, item(patches, at), filters, item(target, at)),
    )
    return window(result, (), node.shape)
