"""What kernels can compute, and how: every op but control flow."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax import ops
from outjax.ir import Node, Type
from outjax.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, SIGNED, U32, UNSIGNED
from outjax.native import arithmetic, arrays, loops
from outjax.native.arrays import Array, Formula, Index, Layout, Leaf, Reader, item, window
from outjax.native.assembly import Register
from outjax.native.region import Region
from outjax.ops.products import split_spec
from outjax.passes.support import Support, dtypes, requires

_INTEGERS = (*SIGNED, *UNSIGNED)
_NUMBERS = (*_INTEGERS, F32, F64)
STORED = (*_NUMBERS, BOOL, F16, BF16)

support = Support("A native kernel")
support.limit = requires(
    "dtypes that a kernel can store",
    lambda node: all(x.dtype in STORED for x in (*node.inputs, *node.types)),
)


def _stretched(region: Region, array: Array, shape: Sequence[int]) -> Array:
    """A formula is stored first, rather than computed again for each repeat."""
    repeats = math.prod(shape) > math.prod(array.shape)
    return arrays.stretched(region.stored(array) if repeats else array, shape)


def _emit_elementwise(function: Any, region: Region, node: Node, *operands: Array) -> Array:
    function = functools.partial(function, **node.attrs) if node.attrs else function
    return Formula(function, tuple(_stretched(region, x, node.shape) for x in operands), node.dtype)


for _table, _served in (
    (arithmetic.ON_ANYTHING, STORED),
    (arithmetic.ON_ORDERED, (*_NUMBERS, BOOL)),
    (arithmetic.ON_BITS, (*_INTEGERS, BOOL)),
    (arithmetic.ON_INTEGERS, _INTEGERS),
    (arithmetic.ON_NUMBERS, _NUMBERS),
    (arithmetic.ON_FLOATS, (F32, F64)),
):
    for _op, _function in _table.items():
        support.emits(_op, when=dtypes(*_served))(functools.partial(_emit_elementwise, _function))


@support.emits(ops.reshape)
def _(region: Region, node: Node, x: Array) -> Array:
    return arrays.reshaped(x if arrays.can_reshape(x, node.shape) else region.copy(x), node.shape)


@support.emits(ops.transpose)
def _(region: Region, node: Node, x: Array) -> Array:
    return arrays.arranged(x, node.attrs["order"], node.shape)


@support.emits(ops.broadcast)
def _(region: Region, node: Node, x: Array) -> Array:
    return _stretched(region, x, node.shape)


@support.emits(ops.strided_slice)
def _(region: Region, node: Node, x: Array) -> Array:
    return window(x, [*map(int, node.attrs["starts"])], node.shape, node.attrs["strides"])


@support.emits(ops.reverse)
def _(region: Region, node: Node, x: Array) -> Array:
    steps = [-1 if axis in node.attrs["axes"] else 1 for axis in range(node.rank)]
    return window(x, [(n - 1) * (step < 0) for n, step in zip(x.shape, steps)], x.shape, steps)


@support.emits(ops.iota)
def _(region: Region, node: Node) -> Array:
    positions = Leaf(None, I32, Layout.dense(node.shape))
    convert = functools.partial(arithmetic.convert, dtype=node.dtype)
    return positions if node.dtype == I32 else Formula(convert, (positions,), node.dtype)


@support.emits(ops.concat)
def _(region: Region, node: Node, *parts: Array) -> Array:
    result, starts = region.allocate(node.type), [0] * node.rank
    for part in parts:
        loops.store(region.code, window(result, starts, part.shape), part)
        starts[node.attrs["axis"]] += part.shape[node.attrs["axis"]]
    return result


@support.emits(ops.pad)
def _(region: Region, node: Node, x: Array, value: Array) -> Array:
    result = region.copy(_stretched(region, value, node.shape))
    starts = [int(low) for low, _ in node.attrs["padding"]]
    loops.store(region.code, window(result, starts, x.shape), x)
    return result


def _in_bounds(index: Register, last: int) -> Index:
    """Every run-time index passes through here, whatever the graph promises about it."""
    if last == 0:
        return 0
    return index.cast("bitcast", U32).intrinsic("umin", last).cast("zext", I64)


def _corner(region: Region, starts: Sequence[Array], x: Array, shape: Sequence[int]) -> list[Index]:
    slack = map(operator.sub, x.shape, shape)
    return [_in_bounds(region.scalar(start), last) for start, last in zip(starts, slack)]


@support.emits(ops.dynamic_slice)
def _(region: Region, node: Node, x: Array, *starts: Array) -> Array:
    return window(x, _corner(region, starts, x, node.shape), node.shape)


@support.emits(ops.dynamic_update_slice)
def _(region: Region, node: Node, x: Array, update: Array, *starts: Array) -> Array:
    corner = _corner(region, starts, x, update.shape)
    result, [update] = region.claim(x, [update])
    loops.store(region.code, window(result, corner, update.shape), update)
    return result


@support.emits(ops.lookup)
def _(region: Region, node: Node, x: Array, indices: Array) -> Array:
    code, axis = region.code, node.attrs["axis"]
    if x.shape[axis] == 0:
        return region.zeros(node.type)

    def row(at: Sequence[Index]) -> Array:
        return item(x, [_in_bounds(Reader(code)(indices, at), x.shape[axis] - 1)], axis)

    if math.prod(indices.shape) == 1:
        return arrays.reshaped(row(()), node.shape)
    x, indices, result = region.stored(x), region.stored(indices), region.allocate(node.type)
    loops.nest(
        code, indices.shape, lambda at, _: loops.store(code, item(result, at, axis), row(at))
    )
    return result


_COMBINE = {
    "add": operator.add,
    "multiply": operator.mul,
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
}


@support.emits(
    ops.scatter_rows,
    when=requires(
        "a dtype with arithmetic",
        lambda node: node.dtype in _NUMBERS or node.attrs["combine"] == "set",
    ),
)
def _(region: Region, node: Node, x: Array, rows: Array, updates: Array) -> Array:
    code, combine = region.code, _COMBINE.get(node.attrs["combine"])
    updates = arrays.stretched(region.stored(updates), (*rows.shape, *x.shape[1:]))
    result, [rows, updates] = region.claim(x, [region.stored(rows), updates])

    def update_row(at: list[Index], _: Any) -> None:
        target = item(result, [_in_bounds(Reader(code)(rows, at), x.shape[0] - 1)])
        row = item(updates, at)
        loops.store(code, target, Formula(combine, (target, row), x.dtype) if combine else row)

    loops.nest(code, rows.shape, update_row)
    return result


def _bound(dtype: np.dtype, side: str) -> Any:
    if dtype.kind in "iu":
        return getattr(np.iinfo(dtype), side)
    return side == "max" if dtype == BOOL else np.inf if side == "max" else -np.inf


def _accumulate(total: Register, x: Register) -> Register:
    return total.binary("fadd contract" if x.is_float else "add", x)


_SUM = loops.Reducer(_accumulate, 0)
_REDUCERS = {
    ops.reduce_sum: lambda dtype: _SUM,
    ops.reduce_prod: lambda dtype: loops.Reducer(operator.mul, 1),
    ops.reduce_max: lambda dtype: loops.Reducer(arithmetic.maximum, _bound(dtype, "min")),
    ops.reduce_min: lambda dtype: loops.Reducer(arithmetic.minimum, _bound(dtype, "max")),
}


def _reduced(region: Region, x: Array, shape: Sequence[int], reducer: loops.Reducer) -> Array:
    """`shape` is that of `x`, with 1 for each axis to reduce."""
    if 0 in x.shape:
        return arrays.repeated(region.code.constant(reducer.identity, x.dtype), shape)
    if x.shape == tuple(shape):
        return x
    result = region.allocate(Type(tuple(shape), x.dtype))
    loops.reduce(region.code, arrays.stretched(result, x.shape), x, reducer)
    return result


@support.emits(ops.reduce_sum, ops.reduce_prod, when=dtypes(*_NUMBERS))
@support.emits(ops.reduce_max, ops.reduce_min, when=dtypes(*_NUMBERS, BOOL))
def _(region: Region, node: Node, x: Array) -> Array:
    return _reduced(region, x, node.shape, _REDUCERS[node.op](node.dtype))


def _contracted(region: Region, node: Node, operands: Sequence[Array], spec: str) -> Array:
    *terms, kept = split_spec(spec)
    lengths = {label: 1 for term in (kept, *terms) for label in term}
    for term, x in zip(terms, operands):
        lengths.update({label: n for label, n in zip(term, x.shape) if n != 1})
    shape = tuple(lengths.values())

    def factor(term: str, x: Array) -> Array:
        order = [term.index(label) if label in term else None for label in lengths]
        repeats = math.prod(shape) > math.prod(x.shape)
        return arrays.arranged(region.stored(x) if repeats else x, order, shape)

    products = Formula(loops.multiply, tuple(map(factor, terms, operands)), node.dtype)
    totals = _reduced(region, products, [*node.shape, *[1] * (len(shape) - node.rank)], _SUM)
    return arrays.reshaped(totals, node.shape)


@support.emits(ops.einsum, when=dtypes(*_NUMBERS))
def _(region: Region, node: Node, *operands: Array) -> Array:
    return _contracted(region, node, operands, node.attrs["spec"])


@support.emits(ops.matmul, when=dtypes(*_NUMBERS))
def _(region: Region, node: Node, x: Array, y: Array) -> Array:
    batch = "".join(chr(ord("A") + axis) for axis in range(node.rank - 2))
    spec = f"{batch[: len(x.shape) - 2]}ik,{batch[: len(y.shape) - 2]}kj->{batch}ij"
    return _contracted(region, node, (x, y), spec)


@support.emits(ops.cumsum, when=dtypes(*_NUMBERS))
def _(region: Region, node: Node, x: Array) -> Array:
    code, axis = region.code, node.attrs["axis"]
    x, result = region.stored(x), region.allocate(node.type)
    order = [*(other for other in range(node.rank) if other != axis), axis]
    *outer, length = shape = [node.shape[old] for old in order]
    source, target = (arrays.arranged(array, order, shape) for array in (x, result))

    def add(row: list[Index], step: Index, total: Register) -> list[Register]:
        at = [*row, length - 1 - step if node.attrs["reverse"] else step]
        total = total + Reader(code)(source, at)
        target.write(at, 0, total)  # type: ignore[union-attr]
        return [total]

    def sweep(row: list[Index], _: Any) -> None:
        code.count(length, lambda i, state: add(row, i, *state), [code.constant(0, node.dtype)])

    loops.nest(code, outer, sweep)
    return result


def _first_extreme(extreme: Any, x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    found = (x == extreme(x, axes, keepdims=True)) | (x != x)
    positions = jax.lax.broadcasted_iota(I32, x.shape, axes[0])
    return jnp.min(jnp.where(found, positions, x.shape[axes[0]]), axes, keepdims=True)


support.lowers(ops.argmax)(functools.partial(_first_extreme, jnp.max))
support.lowers(ops.argmin)(functools.partial(_first_extreme, jnp.min))


@support.lowers(ops.ordered_top_k)
def _(x: jax.Array, *, k: int) -> tuple[jax.Array, jax.Array]:
    """Counts the elements ahead of each. Quadratic, but free of branches and vectorised."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    positions = jax.lax.broadcasted_iota(I32, rows.shape, 1)
    own, other = rows[:, None, :], rows[:, :, None]
    ahead = (other > own) | ((other == own) & (positions[:, :, None] < positions[:, None, :]))
    first = jax.lax.broadcasted_iota(I32, rows.shape, 0) * rows.shape[1]
    places = (first + jnp.sum(ahead, 1, dtype=I32)).ravel()

    def in_order(values: jax.Array) -> jax.Array:
        ordered = ops.scatter_rows(values.ravel(), places, values.ravel(), combine="set")
        return ordered.reshape(x.shape)[..., :k]

    return in_order(rows), in_order(positions)
