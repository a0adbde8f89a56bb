"""Constant folding, capped so that it never inflates a file."""

import numpy as np

from outjax import ops
from outjax.frontend import expand
from outjax.ir import CONSTANT, Builder, Node, Op, Rewrites, Trait
from outjax.ir.sizes import is_static, is_symbolic
from outjax.passes.matching import constant_of, is_constant, unbroadcast
from outjax.passes.weights import is_widened

RULES = Rewrites()
_FREE_BYTES = 1 << 18
_FOLDABLE: list[Op | Trait] = [
    *(Trait.ELEMENTWISE, Trait.MOVES_DATA, Trait.REDUCTION, Trait.ALONG_AXES),
    *(ops.iota, ops.matmul),
]
# Folding these makes a view of the weights, not a copy.
_VIEWS = (ops.reshape, ops.transpose, ops.strided_slice, ops.reverse)


def _is_uniform(array: np.ndarray) -> bool:
    bits = array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array
    first = bits.flat[0]
    return bool((bits.flat[:: max(1, bits.size // 16)] == first).all() and (bits == first).all())


@RULES.on(CONSTANT)
def _uniform_constant(b: Builder, node: Node) -> Node | None:
    if node.rank and node.size and _is_uniform(node.array):
        return b(ops.broadcast, b.constant(node.array.flat[0], node.dtype), shape=node.shape)
    return None


@RULES.on(*_FOLDABLE, Trait.HIGH_LEVEL, ops.einsum, ops.scatter, ops.scatter_rows)
def _empty_result(b: Builder, node: Node) -> Node | None:
    if node.type is None or 0 not in node.shape:
        return None
    if is_static(node.shape):
        return b.constant(np.zeros(node.shape, node.dtype))
    return b(ops.broadcast, b.constant(0, node.dtype), shape=node.shape)


@RULES.on(ops.free_size)
def _known_size(b: Builder, node: Node) -> Node | None:
    return None if is_symbolic(node.attrs["value"]) else b.constant(node.attrs["value"], node.dtype)


@RULES.on(*_FOLDABLE)
def _fold(b: Builder, node: Node) -> Node | list[Node] | None:
    op = node.op
    if op is ops.broadcast or not all(map(is_constant, node.inputs)) or is_widened(node):
        return None
    if op is ops.to_integer and op.definition:
        return expand(b, op.definition, *node.inputs, **node.attrs)
    # Other rules move a broadcast outwards, which keeps the constant small.
    is_broadcast = any(x.op is ops.broadcast for x in node.inputs)
    if op.fold is None or (is_broadcast and (op.has(Trait.ELEMENTWISE) or op in _VIEWS)):
        return None
    arrays = [constant_of(x) for x in node.inputs]
    if any(array is None for array in arrays) or not is_static(node.shape):
        return None
    if any(map(is_symbolic, node.attrs.get("starts", ()))):
        return None
    stored = sum(x.array.nbytes for x in set(map(unbroadcast, node.inputs)))
    if node.size * node.dtype.itemsize > max(_FREE_BYTES, stored):
        return None
    if op.has(Trait.REDUCTION) and node.inputs[0].size == 0:
        return None
    with np.errstate(all="ignore"):
        return b.constant(op.fold(*arrays, **node.attrs), node.dtype)
