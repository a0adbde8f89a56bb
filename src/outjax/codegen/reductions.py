"""Rules for the ops that combine elements: reductions, products, running sums and ordering."""

import functools
import math
import operator
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax import ops
from outjax.codegen import arithmetic, arrays, loops
from outjax.codegen.arrays import Array, Formula, Index, Reader
from outjax.codegen.assembly import Register
from outjax.codegen.region import Region
from outjax.codegen.rules import NUMBERS, padded, support
from outjax.ir import Node, Type
from outjax.ir.types import BOOL, I32
from outjax.ops.images import channels_of, image_shape, space_of
from outjax.ops.products import split_spec
from outjax.passes.legalise.support import dtypes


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


@support.emits(ops.reduce_sum, ops.reduce_prod, when=dtypes(*NUMBERS))
@support.emits(ops.reduce_max, ops.reduce_min, when=dtypes(*NUMBERS, BOOL))
def _(region: Region, node: Node, x: Array) -> Array:
    return _reduced(region, x, node.shape, _REDUCERS[node.op](node.dtype))


def _contracted(region: Region, operands: Sequence[Array], spec: str) -> Array:
    *terms, kept = split_spec(spec)
    lengths = {label: 1 for term in (kept, *terms) for label in term}
    for term, x in zip(terms, operands):
        lengths.update({label: n for label, n in zip(term, x.shape) if n != 1})
    shape = tuple(lengths.values())

    def factor(term: str, x: Array) -> Array:
        order = [term.index(label) if label in term else None for label in lengths]
        repeats = math.prod(shape) > math.prod(x.shape)
        return arrays.arranged(region.stored(x) if repeats else x, order, shape)

    products = Formula(loops.multiply, tuple(map(factor, terms, operands)), operands[0].dtype)
    result = shape[: len(kept)]
    totals = _reduced(region, products, [*result, *[1] * (len(shape) - len(kept))], _SUM)
    return arrays.reshaped(totals, result)


@support.emits(ops.einsum, when=dtypes(*NUMBERS))
def _(region: Region, node: Node, *operands: Array) -> Array:
    return _contracted(region, operands, node.attrs["spec"])


@support.emits(ops.matmul, when=dtypes(*NUMBERS))
def _(region: Region, node: Node, x: Array, y: Array) -> Array:
    batch = ascii_uppercase[: node.rank - 2]
    spec = f"{batch[: len(x.shape) - 2]}ik,{batch[: len(y.shape) - 2]}kj->{batch}ij"
    return _contracted(region, (x, y), spec)


@support.emits(ops.conv, when=dtypes(*NUMBERS))
def _(region: Region, node: Node, x: Array, kernel: Array, bias: Array) -> Array:
    """A contraction with a view of the input in which each window has axes of its own."""
    attrs, last = node.attrs, node.attrs["channels_last"]
    axes, groups = range(node.rank), attrs["groups"]
    channel, space = channels_of(axes, last), space_of(axes, last)
    taps, outputs = space_of(kernel.shape, last), kernel.shape[0]
    if any(map(any, attrs["padding"])):
        padding = image_shape((0, 0), (0, 0), attrs["padding"], last)
        x = padded(region, x, region.zeros(Type((), node.dtype)), padding)
    inputs = kernel.shape[channel]
    shape = (x.shape[0], *space_of(node.shape, last), *taps, groups, inputs)
    windows = arrays.arranged(region.stored(x), (0, *space, *space, channel, channel), shape)
    windows = arrays.window(
        windows, (), shape, (1, *attrs["strides"], *attrs["dilation"], inputs, 1)
    )
    # With the outputs adjacent, one vector serves several of them.
    weights = region.copy(arrays.arranged(kernel, (*space, channel, 0), (*taps, inputs, outputs)))
    grouped = arrays.reshaped(weights, (*taps, inputs, groups, outputs // groups))
    places, offsets = ascii_uppercase[: len(space)], ascii_uppercase[-len(space) :]
    result = f"n{places}go" if last else f"ngo{places}"
    y = _contracted(region, (windows, grouped), f"n{places}{offsets}gi,{offsets}igo->{result}")
    order = [0 if axis == channel and bias.shape else None for axis in axes]
    terms = arrays.reshaped(y, node.shape), arrays.arranged(region.stored(bias), order, node.shape)
    return Formula(operator.add, terms, node.dtype)


@support.emits(ops.cumsum, when=dtypes(*NUMBERS))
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
