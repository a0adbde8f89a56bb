"""Identities of elementwise ops."""

import math

import jax.numpy as jnp
import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites, Trait
from outjax.ir.types import BOOL, F32, F64, I32, is_complex, is_float, is_integer
from outjax.passes.analysis import dtype_range, is_moderate, lies_within, may_be_nan, value_range
from outjax.passes.matching import splat

RULES = Rewrites()
REASSOCIATING = Rewrites()


def broadcast_like(b: Builder, x: Node, node: Node) -> Node:
    """`x` with the shape of the elementwise node that it replaces."""
    return x if x.shape == node.shape else b(ops.broadcast, x, shape=node.shape)


def _filled(b: Builder, value: float, node: Node) -> Node:
    return broadcast_like(b, b.constant(value, node.dtype), node)


def _before_broadcast(x: Node) -> Node:
    spreads = x.op is ops.broadcast or (x.op is ops.reshape and x.inputs[0].rank == 0)
    return x.inputs[0] if spreads else x


@RULES.on(Trait.ELEMENTWISE)
def _broadcast_last(b: Builder, node: Node) -> Node | None:
    inputs = tuple(map(_before_broadcast, node.inputs))
    if inputs == node.inputs or node.op is ops.batch_norm:
        return None
    return broadcast_like(b, b.remake(node, *inputs), node)


@RULES.on(ops.add, ops.sub, ops.bit_or, ops.bit_xor, ops.shift_left)
@RULES.on(ops.shift_right_logical, ops.shift_right_arithmetic)
def _with_zero(b: Builder, node: Node) -> Node | None:
    return node.inputs[0] if splat(node.inputs[1]) == 0 else None


@RULES.on(ops.mul, ops.div, ops.power)
def _with_one(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if node.op is ops.power and splat(y) == 2:
        return b(ops.mul, x, x)
    if node.op is ops.mul and is_integer(node.dtype) and splat(y) == 0:
        return _filled(b, 0, node)
    return x if splat(y) == 1 and not is_complex(node.dtype) else None


@RULES.on(ops.bit_and, ops.bit_or)
def _logic(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if node.dtype == BOOL and (value := splat(y)) is not None:
        return x if value == (node.op is ops.bit_and) else _filled(b, value, node)
    return x if x is y else None


@RULES.on(ops.neg, ops.bit_not)
def _twice(b: Builder, node: Node) -> Node | None:
    return node.inputs[0].inputs[0] if node.inputs[0].op is node.op else None


@RULES.on(ops.maximum, ops.minimum)
def _idle_bound(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if x is y:
        return x
    if is_complex(node.dtype) or (is_float(node.dtype) and y.op is not CONSTANT):
        return None
    for kept, other in ((x, y), (y, x)):
        (low, high), (other_low, other_high) = value_range(kept), value_range(other)
        wins = low >= other_high if node.op is ops.maximum else high <= other_low
        if wins and not may_be_nan(other):
            return broadcast_like(b, kept, node)
    return None


@RULES.on(ops.eq, ops.ne, ops.lt, ops.le)
def _decided_comparison(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if is_complex(x.dtype) or may_be_nan(x) or may_be_nan(y):
        return None
    (x_low, x_high), (y_low, y_high) = value_range(x), value_range(y)
    if x is y or x_low == x_high == y_low == y_high:
        return _filled(b, node.op in (ops.eq, ops.le), node)
    if x_high < y_low or (node.op is ops.le and x_high == y_low):
        return _filled(b, node.op is not ops.eq, node)
    if x_low > y_high or (node.op is ops.lt and x_low == y_high):
        return _filled(b, node.op is ops.ne, node)
    return None


@REASSOCIATING.on(ops.eq, ops.ne, ops.lt, ops.le)
def _comparison_of_converted_flag(b: Builder, node: Node) -> Node | None:
    flags = [x for x in node.inputs if x.op is ops.convert and x.inputs[0].dtype == BOOL]
    if len(flags) != 1 or all(splat(x) is None for x in node.inputs):
        return None
    outcomes = [
        b.remake(node, *(b.constant(value, x.dtype) if x is flags[0] else x for x in node.inputs))
        for value in (1, 0)
    ]
    return b(ops.select, flags[0].inputs[0], *outcomes)


@RULES.on(ops.select)
def _select(b: Builder, node: Node) -> Node | None:
    condition, on_true, on_false = node.inputs
    if on_true is on_false or splat(condition) is not None:
        return broadcast_like(b, on_true if splat(condition) else on_false, node)
    if condition.op is ops.bit_not:
        return b(ops.select, condition.inputs[0], on_false, on_true)
    if node.dtype == BOOL and splat(on_false) is False:
        return b(ops.bit_and, condition, on_true)
    if node.dtype == BOOL and splat(on_true) is True:
        return b(ops.bit_or, condition, on_false)
    return None


def _holds_exactly(wide: np.dtype, narrow: np.dtype) -> bool:
    if narrow == BOOL or wide == narrow:
        return True
    if is_integer(wide) and is_integer(narrow):
        (low, high), (narrow_low, narrow_high) = dtype_range(wide), dtype_range(narrow)
        return low <= narrow_low and narrow_high <= high
    return wide in (F32, F64) and is_float(narrow) and narrow.itemsize < wide.itemsize


@RULES.on(ops.convert, ops.bitcast)
def _round_trip(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if x.dtype == node.dtype:
        return x
    if x.op is not node.op or x.inputs[0].dtype != node.dtype:
        return None
    same_bits = is_integer(x.dtype) and is_integer(node.dtype)
    same_bits = same_bits and jnp.iinfo(x.dtype).bits >= jnp.iinfo(node.dtype).bits
    lossless = node.op is ops.bitcast or same_bits or _holds_exactly(x.dtype, node.dtype)
    return x.inputs[0] if lossless else None


@RULES.on(ops.convert)
def _through_tiny_float(b: Builder, node: Node) -> Node | None:
    """No runtime computes on floats of 8 bits or fewer, so they are held in float32."""
    [x] = node.inputs
    if x.op is not ops.convert or not is_float(x.dtype) or x.dtype.itemsize > 1:
        return None
    rounded = b(ops.round_to, b(ops.convert, x.inputs[0], dtype=F32), dtype=x.dtype)
    return b.remake(node, rounded)


@RULES.on(ops.convert)
def _through_tiny_integer(b: Builder, node: Node) -> Node | None:
    """Integers of fewer than 8 bits are held in int32, and wrapped."""
    [x] = node.inputs
    if x.op is not ops.convert or not is_integer(x.dtype) or jnp.iinfo(x.dtype).bits >= 8:
        return None
    (low, high), wide = dtype_range(x.dtype), b(ops.convert, x.inputs[0], dtype=I32)
    if not lies_within(wide, low, high):
        wide = b(ops.add, b(ops.bit_and, b(ops.sub, wide, low), high - low), low)
    return b.remake(node, wide)


@REASSOCIATING.on(ops.convert)
def _conversion_chain(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if x.op is ops.convert and x.inputs[0].dtype == BOOL:
        return b.remake(node, x.inputs[0])
    return None


@RULES.on(ops.real, ops.imag)
def _part_of_complex(b: Builder, node: Node) -> Node | None:
    [z] = node.inputs
    return (
        broadcast_like(b, z.inputs[node.op is ops.imag], node) if z.op is ops.make_complex else None
    )


@REASSOCIATING.on(ops.div)
def _divide_by_constant(b: Builder, node: Node) -> Node | None:
    """XLA makes the same rewrite, so it gives JAX's own bits. The frontend does it for arrays."""
    x, y = node.inputs
    if node.dtype in (F32, F64) and y.op is CONSTANT and not y.rank and is_moderate(y.array):
        return b(ops.mul, x, 1 / y.array)
    return None


@REASSOCIATING.on(ops.mul, ops.add)
def _combine_integers(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if is_integer(node.dtype) and x.op is node.op and None not in (splat(y), splat(x.inputs[1])):
        return b(node.op, x.inputs[0], b(node.op, x.inputs[1], y))
    return None


@RULES.on(Trait.REDUCTION)
def _trivial_reduction(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if node.op not in (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min, ops.mean):
        return None
    axes = tuple(axis for axis in node.attrs["axes"] if x.shape[axis] != 1)
    if not axes:
        return x
    if 0 in x.shape:
        lowest, highest = dtype_range(x.dtype)
        neutral = {ops.reduce_max: lowest, ops.reduce_min: highest, ops.mean: math.nan}
        return _filled(b, neutral.get(node.op, int(node.op is ops.reduce_prod)), node)
    return None
