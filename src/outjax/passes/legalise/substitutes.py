"""Core ops in terms of other core ops, for a consumer that lacks a kernel which runtimes all have.

They are no op's definition, since two of them may each need the other's kernel.
"""

import jax.numpy as jnp
from jax import Array, lax

from outjax import ops
from outjax.frontend import expand
from outjax.ir import Builder, Dim, Node, Op, Shape
from outjax.ir.sizes import is_static
from outjax.ir.types import BOOL, F16, F32, I32, is_float
from outjax.ops.definitions.axes import as_index, positions, take_along
from outjax.ops.definitions.numerics import is_negative
from outjax.ops.definitions.reductions import lifted, reduce_with
from outjax.ops.shapes import Axes
from outjax.passes.analysis import dtype_range, is_tame, needs_nan_guard
from outjax.passes.legalise.support import Support, dtypes, requires
from outjax.passes.matching import splat

_MOST_PICKED = 16


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([vector.size if n == axis else 1 for n in range(rank)])


def reduce_in_pairs(x: Array, *, op: Op, axes: Axes) -> Array:
    lowest, highest = dtype_range(x.dtype)
    combine, start = {
        ops.reduce_sum: (jnp.add, 0),
        ops.reduce_prod: (jnp.multiply, 1),
        ops.reduce_max: (jnp.maximum, lowest),
        ops.reduce_min: (jnp.minimum, highest),
    }[op]
    return lax.expand_dims(reduce_with(lifted(combine), [x], [start], axes)[0], axes)


def position_of_extreme(x: Array, *, op: Op, axes: Axes) -> Array:
    """`argmax` or `argmin`, as the least position that holds the extreme or a NaN."""
    extreme = (ops.reduce_max if op is ops.argmax else ops.reduce_min)(x, axes=axes)
    is_found = (x == extreme) | (x != x) if is_float(x.dtype) else x == extreme
    length = x.shape[axes[0]]
    places = _along(positions(length), axes[0], x.ndim)
    return ops.reduce_min(jnp.where(is_found, places, as_index(length - 1)), axes=axes)


def slice_by_lookup(x: Array, *starts: Array, sizes: Shape) -> Array:
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        if size != x.shape[axis]:
            x = ops.lookup(x, start + positions(size), axis=axis)
    return x


def update_by_select(x: Array, update: Array, *starts: Array) -> Array:
    inside = jnp.ones((), BOOL)
    for axis, (start, size) in enumerate(zip(starts, update.shape)):
        if size != x.shape[axis]:
            offsets = positions(x.shape[axis]) - start
            nearest = jnp.clip(offsets, 0, as_index(size - 1))
            update = update if size == 1 else ops.lookup(update, nearest, axis=axis)
            inside &= _along(offsets == nearest, axis, x.ndim)
    return jnp.where(inside, update, x)


def pad_by_concat(x: Array, value: Array, *, padding: tuple) -> Array:
    for axis, amounts in enumerate(padding):
        before, after = (
            jnp.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value) for n in amounts
        )
        x = jnp.concatenate([before, x, after], axis)
    return x


def top_k_without_kernel(x: Array, *, k: Dim) -> tuple[Array, Array]:
    """A few are picked one after another. More take a sorting network."""
    if not is_static([k]) or k > _MOST_PICKED:
        assert ops.ordered_top_k.definition
        return ops.ordered_top_k.definition(x, k=k)
    here, lowest = positions(x.shape[-1]), jnp.asarray(dtype_range(x.dtype)[0], x.dtype)
    is_free, picked = jnp.ones(x.shape, BOOL), []
    for _ in range(k):
        rest = jnp.where(is_free, x, lowest)
        is_best = is_free & (rest == rest.max(-1, keepdims=True))
        picked.append(ops.argmax(is_best.astype(F32), axes=(x.ndim - 1,)))
        is_free &= here != picked[-1]
    order = jnp.concatenate(picked, -1)
    return take_along(x, order), order


def shows_nan(x: Node) -> bool:
    """Whether a NaN may arrive, other than in a network, whose kernels may drop it."""
    return needs_nan_guard(x) and not is_tame(x)


def keep_nan_in_extremes(support: Support) -> None:
    """Neither ONNX nor TFLite says what a maximum does with NaN, and most consumers drop it."""
    exposed = requires("NaN", lambda node: any(map(shows_nan, node.inputs)))

    @support.replaces(ops.maximum, ops.minimum, when=dtypes(F16, F32) & exposed)
    def _select_extreme(b: Builder, node: Node) -> Node | list[Node]:
        x, y = node.inputs
        if needs_nan_guard(y):
            assert node.op.definition
            return expand(b, node.op.definition, x, y)
        loses = b(ops.lt, x, y) if node.op is ops.maximum else b(ops.lt, y, x)
        return b(ops.select, loses, y, x)


def signed_power(x: Array, y: Array, magnitude: Array) -> Array:
    """`x ** y`, given `|x| ** y`."""
    is_whole, is_even = jnp.floor(y) == y, jnp.floor(y * 0.5) == y * 0.5
    result = jnp.where((y == 0) | (x == 1) | ((x == -1) & is_whole), 1, magnitude)
    result = jnp.where(is_negative(x) & is_whole & ~is_even, -result, result)
    return jnp.where((x < 0) & (x > -jnp.inf) & ~is_whole, jnp.nan, result)


def power_by_logarithm(x: Array, y: Array) -> Array:
    return signed_power(x, y, jnp.exp(y * jnp.log(jnp.abs(x))))


def before_wrapping(lookup: Node) -> Node | None:
    """The indices of a lookup that does nothing to them but count negative ones from the end."""
    x, indices = lookup.inputs
    if indices.op is not ops.select:
        return None
    test, from_the_end, plain = indices.inputs
    if test.op is not ops.lt or from_the_end.op is not ops.add:
        return None
    is_of_plain = test.inputs[0] is plain is from_the_end.inputs[0]
    numbers = splat(test.inputs[1]), splat(from_the_end.inputs[1])
    return plain if is_of_plain and numbers == (0, x.shape[lookup.attrs["axis"]]) else None


def lookup_after_decoding(indices: Array, *weights: Array, bits: int) -> Array:
    table = ops.dequantize(*weights, bits=bits, fused=False)
    return ops.lookup(table, indices.astype(I32), axis=0)
