"""Cheaper forms of small expressions."""

import math
from collections.abc import Sequence

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites
from outjax.ir.sizes import is_static
from outjax.ir.types import F32, F64, is_complex, is_float
from outjax.ops.images import image_shape, space_of
from outjax.passes.analysis import is_moderate
from outjax.passes.matching import is_plain_gather, real_axes, reshaped, sliced, splat

RULES = Rewrites()
# XLA merges the factors of the user's program. One in a definition is there for its exact bits.
AS_XLA_DOES = Rewrites()
_SHORTEST_BLOCK = 4


@RULES.on(ops.mul)
def _combine_powers_of_two(b: Builder, node: Node) -> Node | Sequence[Node] | None:
    x = node.inputs[0]
    factors = [splat(y.inputs[1]) for y in (node, x) if y.op is ops.mul and is_float(y.dtype)]
    is_exact = any(factor and abs(math.frexp(factor)[0]) == 0.5 for factor in factors)
    # A pool's guard doubles the lowest float to -inf, which a smaller factor must not undo.
    outer, inner = (abs(factor or 0) for factor in [*factors, 0, 0][:2])
    return _combine_factors(b, node) if is_exact and not outer < 1 < inner else None


@AS_XLA_DOES.on(ops.mul)
def _combine_factors(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if x.op is not ops.mul or node.dtype not in (F32, F64):
        return None
    inner = x.inputs[1]
    if y.op is not CONSTANT or inner.op is not CONSTANT:
        return None
    no_larger = not y.rank or inner.shape in ((), y.shape)
    if no_larger and is_moderate(y.array) and is_moderate(inner.array):
        return b(ops.mul, x.inputs[0], b(ops.mul, inner, y))
    return None


@RULES.on(ops.mul)
def _squared_magnitude(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if x is not y or x.op is not ops.absolute or not is_complex(x.inputs[0].dtype):
        return None
    parts = (b(part, *x.inputs) for part in (ops.real, ops.imag))
    return b(ops.add, *(b(ops.mul, part, part) for part in parts))


@RULES.on(ops.select)
def _fill_rows_with_nan(b: Builder, node: Node) -> Node | None:
    """Adding NaN to whole rows is much faster than selecting it."""
    keep, x, fill = node.inputs
    smaller = len(real_axes(keep.shape)) < len(real_axes(node.shape))
    if is_float(node.dtype) and smaller and math.isnan(splat(fill) or 0):
        return b(ops.add, x, b(ops.select, keep, -0.0, fill))
    return None


@RULES.on(ops.conv)
def _absorb_padding(b: Builder, node: Node) -> Node | None:
    (padded, *rest), last = node.inputs, node.attrs["channels_last"]
    if padded.op is not ops.pad or splat(padded.inputs[1]) != 0:
        return None
    outer = space_of(padded.attrs["padding"], last)
    fixed = all(map(is_static, outer))
    if not fixed or padded.attrs["padding"] != image_shape((0, 0), (0, 0), outer, last):
        return None
    padding = tuple((a + c, z + y) for (a, z), (c, y) in zip(outer, node.attrs["padding"]))
    return b.remake(node, padded.inputs[0], *rest, padding=padding)


@RULES.on(ops.lookup)
def _gather_blocks(b: Builder, node: Node) -> Node | None:
    """Fixed indices that run in steps of one, as a signal's frames do, move whole blocks."""
    (x, indices), axis = node.inputs, node.attrs["axis"]
    if indices.op is not CONSTANT or not indices.rank or not is_static([x.shape[axis]]):
        return None
    flat = indices.array.ravel()
    firsts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
    block = math.gcd(flat.size, *firsts.tolist(), *flat[firsts].tolist())
    if block < _SHORTEST_BLOCK:
        return None
    count = x.shape[axis] // block
    shape = (*x.shape[:axis], count, block, *x.shape[axis + 1 :])
    blocks = reshaped(b, sliced(b, x, axis, 0, count * block), shape)
    return reshaped(b, b.remake(node, blocks, b.constant(flat[::block] // block)), node.shape)


def _gathers_more_rows(x: Node) -> bool:
    """Whether `x` holds rows of a table, and at least twice as many as the table has."""
    if not is_plain_gather(x):
        return False
    table = x.inputs[0]
    more = is_static(x.shape + table.shape) and x.size >= 2 * table.size
    return more and x.attrs["axis"] < table.rank - 1 and table.op is not CONSTANT


@RULES.on(ops.linear)
def _multiply_before_gathering(b: Builder, node: Node) -> Node | None:
    """A graph network's edge layer, computed once for each node instead of each edge."""
    x, weights, bias = node.inputs
    joined = x.op is ops.concat and x.attrs["axis"] == x.rank - 1
    pieces = x.inputs if joined else (x,)
    if weights.op is not CONSTANT or not any(map(_gathers_more_rows, pieces)):
        return None
    total, start = None, 0
    for piece in pieces:
        block, start = sliced(b, weights, 0, start, piece.shape[-1]), start + piece.shape[-1]
        own_bias = bias if total is None else 0
        if _gathers_more_rows(piece):
            term = b.remake(
                piece, b(ops.linear, piece.inputs[0], block, own_bias), *piece.inputs[1:]
            )
        else:
            term = b(ops.linear, piece, block, own_bias)
        total = term if total is None else b(ops.add, total, term)
    return total
