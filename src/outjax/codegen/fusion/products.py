"""Rules for matrix products and convolutions, which are sums over products of views."""

import itertools
import math

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Expr, View
from outjax.codegen.fusion import winograd
from outjax.codegen.fusion.reductions import reduced, windows
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import NUMBERS, RULES, padded
from outjax.codegen.kernels import Reduce
from outjax.ir import Node, Shape
from outjax.ir.sizes import is_static
from outjax.ops.images import image_shape
from outjax.passes.legalise.support import dtypes, requires

_numbers = dtypes(*NUMBERS)


def _factor(region: Region, x: Array, order: list[int | None], shape: Shape) -> Array:
    """Weights that are decoded as they are read stay so. Other expressions are stored once."""
    is_reused = math.prod(shape) != math.prod(x.shape)
    is_weights = all(view.is_weight for view in x.views)
    return arrays.permute(
        region.materialise(x) if is_reused and not is_weights else x, order, shape
    )


@RULES.emits(ops.matmul, when=_numbers)
def _emit_matmul(region: Region, node: Node, x: Array, y: Array) -> Array:
    shape, factors = (*node.shape, x.shape[-1]), []
    for operand, own in ((x, (-2, None, -1)), (y, (None, -1, -2))):
        rank = len(operand.shape)
        batch = [*range(rank - 2)] or [None] * (node.rank - 2)
        order = [*batch, *(None if axis is None else rank + axis for axis in own)]
        factors.append(_factor(region, operand, order, shape))
    return reduced(region, Expr(ops.mul, factors, node.dtype), node.rank, ops.add)


def _with_bias(region: Region, y: Array, bias: Array) -> Array:
    order = [None] * (len(y.shape) - len(bias.shape)) + [*range(len(bias.shape))]
    return Expr(ops.add, [y, arrays.permute(region.materialise(bias), order, y.shape)], y.dtype)


def _convolved(region: Region, taps: Array, kernel: Array, groups: int) -> Array:
    """The products `[batch, *positions, group, output, *window, input]`."""
    rank, inputs, outputs = len(kernel.shape), kernel.shape[-1], kernel.shape[0] // groups
    kept, window = taps.shape[: rank - 1], kernel.shape[1:-1]
    shape = (*kept, groups, outputs, *window, inputs)
    taps = arrays.split(taps, rank - 1, groups, inputs)
    taps = arrays.permute(taps, [*range(rank), None, *range(rank + 1, 2 * rank - 1), rank], shape)
    order = [*[None] * len(kept), *range(rank + 1)]
    weights = _factor(region, arrays.split(kernel, 0, groups, outputs), order, shape)
    return Expr(ops.mul, [taps, weights], taps.dtype)


@RULES.emits(ops.conv, when=_numbers)
def _emit_conv(region: Region, node: Node, x: Array, kernel: Array, bias: Array) -> Array:
    if region.context.machine.grows_weights and (side := winograd.tile_side(node, kernel)):
        assert isinstance(kernel, View)
        return _with_bias(region, winograd.convolve(region, node, x, kernel, side), bias)
    taps = windows(region, x, node, kernel.shape[1:-1], 0)
    products = _convolved(region, taps, kernel, node.attrs["groups"])
    y = arrays.reshape(reduced(region, products, node.rank + 1, ops.add), node.shape)
    return _with_bias(region, y, bias)


def _has_phases(node: Node) -> bool:
    x, kernel, _ = node.inputs
    fixed = is_static([*x.shape[1:], *kernel.shape, *itertools.chain(*node.attrs["crop"])])
    return fixed and max(node.attrs["dilation"]) == 1


@RULES.emits(ops.conv_transpose, when=_numbers & requires("fixed sizes", _has_phases))
def _emit_conv_transpose(region: Region, node: Node, x: Array, kernel: Array, bias: Array) -> Array:
    """The positions that are alike modulo the stride see only some taps, and no inserted zero."""
    strides, crop, groups = (node.attrs[name] for name in ("strides", "crop", "groups"))
    space, window, rank = node.shape[1:-1], kernel.shape[1:-1], node.rank
    # Output `o` takes tap `k` from input `(o + low - k) / stride`.
    margins = [
        (max(0, (size - 1 - low) // step), max(0, (n - 1 + low) // step + 1 - length))
        for n, length, size, step, (low, _) in zip(space, x.shape[1:], window, strides, crop)
    ]
    zero = arrays.filled(0, node.dtype, ())
    x = padded(region, x, zero, image_shape((0, 0), (0, 0), margins, True))
    kernel, result = region.materialise(kernel), region.allocate(node.type)
    for phase in itertools.product(*map(range, map(min, strides, space))):
        moved = [divmod(p + low, step) for p, (low, _), step in zip(phase, crop, strides)]
        counts = [-(-(n - p) // step) for n, p, step in zip(space, phase, strides)]
        sizes = [max(0, -(-(n - tap) // step)) for n, (_, tap), step in zip(window, moved, strides)]
        shape = (node.shape[0], *counts, node.shape[-1])
        target = arrays.window(result, (0, *phase), shape, (1, *strides, 1))
        if 0 in sizes:
            region.store(target, arrays.broadcast(zero, shape))
            continue
        firsts = [first + margin for (first, _), (margin, _) in zip(moved, margins)]
        full = (*shape[:-1], x.shape[-1], *sizes)
        taps = arrays.permute(x, (*range(rank), *range(1, rank - 1)), (*x.shape, *x.shape[1:-1]))
        taps = arrays.window(taps, (0, *firsts), full, (1,) * rank + (-1,) * len(sizes))
        own = (kernel.shape[0], *sizes, kernel.shape[-1])
        used = arrays.window(kernel, (0, *(tap for _, tap in moved)), own, (1, *strides, 1))
        target = arrays.split(target, rank - 1, groups, node.shape[-1] // groups)
        products = _convolved(region, taps, used, groups)
        region.steps.append(
            Reduce(target, products, ops.add, arrays.total(node.dtype, target.shape))
        )
    return _with_bias(region, result, bias)
