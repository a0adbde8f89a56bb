"""Bit operations on int32 as arithmetic, for consumers that have no kernel for any of them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax import ops
from outjax.frontend import expand
from outjax.ir import Builder, Node, Op
from outjax.ir.types import F32, I32, U32, is_integer
from outjax.ops.definitions.random import threefry, threefry_in_floats
from outjax.passes.analysis import lies_within
from outjax.passes.legalise.support import Support, dtypes, requires
from outjax.passes.matching import splat

_LOWEST = np.iinfo(I32).min
_POWERS = (1 << np.arange(32)).astype(I32)
_PLACES = _POWERS[::4]  # of the hexadecimal digits


def _split_sign(x: Array) -> tuple[Array, Array]:
    """The top bit, and the others."""
    return (x < 0).astype(I32), jnp.where(x < 0, x + _LOWEST, x)


def _digits(x: Array) -> Array:
    """Hexadecimal, the lowest first, along a new first axis."""
    sign, rest = _split_sign(x.reshape(1, x.size))
    heads = ops.div(rest, _PLACES[:, None])
    return heads - jnp.concatenate([heads[1:] * 16, sign * -8])


def _by_table(x: Array, y: Array, *, op: Op) -> Array:
    assert op.fold
    table = op.fold(*np.indices((16, 16), I32)).ravel()
    x, y = jnp.broadcast_arrays(x, y)
    terms = ops.lookup(table, _digits(x) * 16 + _digits(y), axis=0) * _PLACES[:, None]
    while len(terms) > 1:  # a kernel that sums integers may do so in floats
        terms = jnp.add(*jnp.split(terms, 2))
    return terms.reshape(x.shape)


def _low_bits(x: Array, *, count: int) -> Array:
    rest = _split_sign(x)[1]
    return rest if count == 31 else rest - ops.div(rest, _POWERS[count]) * _POWERS[count]


def _has_disjoint_bits(node: Node) -> bool:
    """Whether one operand is a number whose bits all lie above those of the other."""
    x, number = node.inputs[0], splat(node.inputs[1])
    is_positive = is_integer(node.dtype) and number is not None and number > 0
    return is_positive and lies_within(x, 0, (number & -number) - 1)


def add_disjoint_or(support: Support) -> None:
    @support.rewrites(ops.bit_or, when=requires("disjoint bits", _has_disjoint_bits))
    def _disjoint_bits_as_sum(b: Builder, node: Node) -> Node:
        return b(ops.add, *node.inputs)


def fraction_as_float(b: Builder, node: Node) -> Node | None:
    """Random floats are 23 bits put under the exponent of 1.0, which is plain arithmetic."""
    [bits] = node.inputs
    if bits.op is not ops.bit_or or splat(bits.inputs[1]) != 0x3F800000:
        return None
    if not lies_within(bits.inputs[0], 0, 2**23 - 1):
        return None
    return b(ops.add, b(ops.mul, b(ops.convert, bits.inputs[0], dtype=F32), 2.0**-23), 1)


def _lower_logic(b: Builder, node: Node) -> Node | list[Node]:
    x, mask = node.inputs[0], splat(node.inputs[1])
    if node.op is ops.bit_and and mask and mask > 0 and mask & (mask + 1) == 0:
        [low] = expand(b, _low_bits, x, count=mask.bit_length())
        return b(ops.broadcast, low, shape=node.shape)
    return expand(b, _by_table, *node.inputs, op=node.op)


def _lower_shift(x: Array, amount: Array) -> Array:
    sign, rest = _split_sign(x)
    divisor, top = (ops.lookup(powers, amount, axis=0) for powers in (_POWERS, _POWERS[::-1]))
    return ops.div(rest, divisor) + sign * top


def add_bit_arithmetic(support: Support) -> None:
    """Other widths reach these rules by way of int32, or through the ops' definitions."""
    support.substitutes(threefry_in_floats, threefry)
    support.rewrites(ops.bitcast, when=dtypes(U32))(fraction_as_float)
    add_disjoint_or(support)
    support.rewrites(ops.bit_and, ops.bit_or, ops.bit_xor, when=dtypes(I32))(_lower_logic)
    support.lowers(ops.shift_right_logical, when=dtypes(I32))(_lower_shift)
