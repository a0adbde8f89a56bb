"""Rules for reductions, pools, running sums and ordering."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, View
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import NUMBERS, RULES, padded, reversed_along
from outjax.codegen.kernels import Reduce, RunningSum
from outjax.codegen.maths.arithmetic import exp_of_negative
from outjax.ir import Dim, Node, Op, Shape, Type
from outjax.ir.sizes import is_static, surely_le
from outjax.ir.types import BOOL, F32, F64, I32, is_float
from outjax.ops.images import image_shape
from outjax.passes.analysis import dtype_range
from outjax.passes.legalise.support import dtypes

_COMBINE = {
    ops.reduce_sum: ops.add,
    ops.reduce_prod: ops.mul,
    ops.sum_pool: ops.add,
    ops.reduce_max: ops.maximum,
    ops.reduce_min: ops.minimum,
    ops.max_pool: ops.maximum,
}
_LONGEST_RANKED = 192  # beyond it, a radix sort beats counting who is ahead
_MOST_SELECTED = 24  # up to this many, one search for each beats a sort
_LEAST_GROUP = 16
_DIGIT_BITS = 8


def reduced(region: Region, x: Array, kept: int, combine: Op) -> View:
    """Over all axes after the first `kept`."""
    result = region.allocate(Type(x.shape[:kept], x.dtype))
    region.steps.append(Reduce(result, x, combine, arrays.total(x.dtype, result.shape)))
    return result


@RULES.emits(ops.reduce_sum, ops.reduce_prod, when=dtypes(*NUMBERS))
@RULES.emits(ops.reduce_max, ops.reduce_min, when=dtypes(*NUMBERS, BOOL))
def _emit_reduction(region: Region, node: Node, x: Array) -> Array:
    axes = node.attrs["axes"]
    kept = [axis for axis in range(node.rank) if axis not in axes]
    result = reduced(region, arrays.permute(x, [*kept, *axes]), len(kept), _COMBINE[node.op])
    return arrays.reshape(result, node.shape)


def windows(region: Region, x: Array, node: Node, window: Shape, fill: float) -> Array:
    """`[batch, *positions, channels, *window]`, as a view of the padded input."""
    attrs, space = node.attrs, range(1, node.rank - 1)
    if any(amount != 0 for edges in attrs["padding"] for amount in edges):
        padding = image_shape((0, 0), (0, 0), attrs["padding"], True)
        x = padded(region, x, arrays.filled(fill, x.dtype, ()), padding)
    shape = (*node.shape[:-1], x.shape[-1], *window)
    spread = arrays.permute(region.materialise(x), (*range(node.rank), *space), shape)
    return arrays.window(spread, (), shape, (1, *attrs["strides"], 1, *attrs["dilation"]))


@RULES.emits(ops.max_pool, ops.sum_pool, when=dtypes(F32, F64))
def _emit_pool(region: Region, node: Node, x: Array) -> Array:
    fill = -math.inf if node.op is ops.max_pool else 0
    taps = windows(region, x, node, node.attrs["window"], fill)
    return reduced(region, taps, node.rank, _COMBINE[node.op])


@RULES.emits(ops.cumsum, when=dtypes(*NUMBERS))
def _emit_cumsum(region: Region, node: Node, x: Array) -> Array:
    axis, result = node.attrs["axis"], region.allocate(node.type)
    order = [*(other for other in range(node.rank) if other != axis), axis]
    backwards: Sequence[int] = [axis] if node.attrs["reverse"] else []
    sides = (arrays.permute(reversed_along(side, backwards), order) for side in (result, x))
    region.steps.append(RunningSum(*sides))
    return result


@RULES.lowers(ops.softmax, when=dtypes(F32, F64))
def softmax(x: jax.Array, *, axis: int) -> jax.Array:
    weights = exp_of_negative(x - ops.reduce_max(x, axes=(axis,)))
    return weights * (1 / ops.reduce_sum(weights, axes=(axis,)))


def _first_extreme(extreme: Op, x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    found = (x == extreme(x, axes=axes)) | (x != x)
    positions = lax.broadcasted_iota(I32, x.shape, axes[0])
    return ops.reduce_min(
        jnp.where(found, positions, jnp.asarray(x.shape[axes[0]], I32)), axes=axes
    )


RULES.lowers(ops.argmax)(functools.partial(_first_extreme, ops.reduce_max))
RULES.lowers(ops.argmin)(functools.partial(_first_extreme, ops.reduce_min))


def _by_counting(rows: jax.Array, k: Dim) -> jax.Array:
    """Counts the elements ahead of each. Quadratic, but free of branches and vectorised."""
    positions = lax.broadcasted_iota(I32, rows.shape, 1)
    own, other = rows[:, None, :], rows[:, :, None]
    ahead = (other > own) | ((other == own) & (positions[:, :, None] < positions[:, None, :]))
    first = lax.broadcasted_iota(I32, rows.shape, 0) * jnp.asarray(rows.shape[1], I32)
    places, positions = (first + jnp.sum(ahead, 1, dtype=I32)).ravel(), positions.ravel()
    return ops.scatter_rows(positions, places, positions, combine="set").reshape(rows.shape)[:, :k]


def _by_selection(row: jax.Array, k: int) -> jax.Array:
    positions, end = lax.iota(I32, row.shape[0]), jnp.asarray(row.shape[0], I32)
    lowest, highest = dtype_range(row.dtype)

    def step(previous: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple, jax.Array]:
        value, position = previous
        remains = (row < value) | ((row == value) & (positions > position))
        best = ops.reduce_max(jnp.where(remains, row, row.dtype.type(lowest)), axes=(0,))[0]
        after = jnp.where(best == value, position, -1)
        found = jnp.where((row == best) & (positions > after), positions, end)
        return (best, (first := ops.reduce_min(found, axes=(0,))[0])), first

    return lax.scan(step, (jnp.asarray(row.dtype.type(highest)), jnp.int32(-1)), length=k)[1]


def _descending_bits(row: jax.Array) -> jax.Array:
    """Unsigned integers whose ascending order is the row's descending one."""
    unsigned = jnp.dtype(f"u{row.dtype.itemsize}")
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    if not is_float(row.dtype):
        return ~row if row.dtype == unsigned else ~(row.astype(unsigned) ^ sign)
    bits = lax.bitcast_convert_type(jnp.where(row == 0, 0, row), unsigned)
    return jnp.where(bits >= sign, bits, ~bits ^ sign)


def _by_radix(row: jax.Array, k: Dim) -> jax.Array:
    def place(ends: jax.Array, digit: jax.Array) -> tuple[jax.Array, jax.Array]:
        free = ops.dynamic_slice(ends, digit, sizes=(1,))
        return ops.dynamic_update_slice(ends, free + 1, digit), free[0]

    def sort_by(state: tuple[jax.Array, ...], shift: jax.Array) -> tuple[tuple, None]:
        digits = (ops.shift_right_logical(state[0], shift) & (2**_DIGIT_BITS - 1)).astype(I32)
        counts = jnp.zeros(2**_DIGIT_BITS, I32)
        counts = ops.scatter_rows(counts, digits, jnp.ones_like(digits), combine="add")
        places = lax.scan(place, jnp.cumsum(counts) - counts, digits)[1]
        return tuple(
            ops.scatter_rows(jnp.zeros_like(x), places, x, combine="set") for x in state
        ), None

    keys = _descending_bits(row)
    shifts = jnp.arange(0, 8 * keys.dtype.itemsize, _DIGIT_BITS, dtype=keys.dtype)
    return lax.scan(sort_by, (keys, lax.iota(I32, row.shape[0])), shifts)[0][1][:k]


def _by_groups(rows: jax.Array, k: int) -> jax.Array:
    """The largest elements lie in the groups that have the largest maxima."""
    (count, length), size = rows.shape, 1 << math.isqrt(rows.shape[1] // k).bit_length() - 1
    groups, lowest = -(-length // size), rows.dtype.type(dtype_range(rows.dtype)[0])
    rows = jnp.pad(rows, [(0, 0), (0, -length % size)], constant_values=lowest)
    best = ops.ordered_top_k(rows.reshape(count, groups, size).max(2), k=k)[1]
    best = -ops.ordered_top_k(-best, k=k)[0]  # in their order, which decides ties
    first = lax.broadcasted_iota(I32, best.shape, 0) * groups
    members = ops.lookup(rows.reshape(count * groups, size), first + best, axis=0)
    found = ops.ordered_top_k(members.reshape(count, k * size), k=k)[1]
    first = lax.broadcasted_iota(I32, best.shape, 0) * k
    return ops.lookup(best.ravel(), first + found // size, axis=0) * size + found % size


@RULES.lowers(ops.ordered_top_k, when=dtypes(*NUMBERS))
def _lower_top_k(x: jax.Array, *, k: Dim) -> tuple[jax.Array, jax.Array]:
    length = x.shape[-1]
    rows = x.reshape(math.prod(x.shape[:-1]), length)
    if is_static([k, length]) and k > 1 and length >= _LEAST_GROUP**2 * k:
        order = _by_groups(rows, k)
    elif surely_le(k, _MOST_SELECTED) and isinstance(k, int) and not surely_le(length, 8 * k):
        order = lax.map(functools.partial(_by_selection, k=k), rows)
    elif surely_le(length, _LONGEST_RANKED):
        order = _by_counting(rows, k)
    else:
        order = lax.map(functools.partial(_by_radix, k=k), rows)
    first = lax.broadcasted_iota(I32, order.shape, 0) * jnp.asarray(length, I32)
    values = ops.lookup(rows.ravel(), first + order, axis=0)
    return values.reshape(*x.shape[:-1], k), order.reshape(*x.shape[:-1], k)
