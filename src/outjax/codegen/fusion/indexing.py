"""Rules for indexing by run-time values. Every index is clamped, whatever the graph promises."""

import math
from collections.abc import Callable, Sequence

from jax import core

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Counter, Expr, Layout, Position, Source, View, item, window
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import NUMBERS, RULES
from outjax.codegen.kernels import Repeat
from outjax.ir import Dim, Node, Shape
from outjax.ir.types import I32, U32
from outjax.passes.legalise.support import requires

_COMBINE = {"add": ops.add, "multiply": ops.mul, "min": ops.minimum, "max": ops.maximum}


def in_bounds(region: Region, index: Array, last: Dim) -> Position:
    if last == 0:
        return 0
    limit = View(Source.POSITION, U32, Layout((), (), core.max_dim(last, 0)))
    unsigned = Expr(ops.convert, [arrays.reshape(index, ())], U32, {"dtype": U32})
    clamped = Expr(ops.minimum, [unsigned, limit], U32)
    return region.copy(Expr(ops.convert, [clamped], I32, {"dtype": I32}))


def for_each(
    region: Region, shape: Shape, step: Callable[[Region, list[Position]], None], at: Sequence = ()
) -> None:
    if len(at) == len(shape):
        step(region, list(at))
    elif shape[len(at)] == 1:
        for_each(region, shape, step, [*at, 0])
    else:
        counter, inner = Counter(), region.inner()
        for_each(inner, shape, step, [*at, counter])
        region.steps.append(Repeat(counter, shape[len(at)], inner.steps))


def _corner(region: Region, starts: Sequence[Array], x: Array, shape: Shape) -> list[Position]:
    return [in_bounds(region, start, n - size) for start, n, size in zip(starts, x.shape, shape)]


@RULES.emits(ops.dynamic_slice)
def _emit_dynamic_slice(region: Region, node: Node, x: Array, *starts: Array) -> Array:
    return window(x, _corner(region, starts, x, node.shape), node.shape)


@RULES.emits(ops.dynamic_update_slice)
def _emit_dynamic_update_slice(
    region: Region, node: Node, x: Array, update: Array, *starts: Array
) -> Array:
    corner = _corner(region, starts, x, update.shape)
    result, [update] = region.claim(x, [update])
    region.store(window(result, corner, update.shape), update)
    return result


@RULES.emits(ops.lookup)
def _emit_lookup(region: Region, node: Node, x: Array, indices: Array) -> Array:
    axis = node.attrs["axis"]
    if x.shape[axis] == 0:
        return arrays.filled(0, node.dtype, node.shape)

    def row(inner: Region, index: Array) -> Array:
        return item(x, [in_bounds(inner, index, x.shape[axis] - 1)], axis)

    if math.prod(indices.shape) == 1:
        return arrays.reshape(row(region, indices), node.shape)
    # Rows of a table of quantised weights are decoded as they are read.
    x = x if all(view.is_weight for view in x.views) else region.materialise(x)
    indices, result = region.materialise(indices), region.allocate(node.type)
    for_each(
        region,
        indices.shape,
        lambda inner, at: inner.store(item(result, at, axis), row(inner, item(indices, at))),
    )
    return result


@RULES.emits(
    ops.scatter_rows,
    when=requires(
        "a dtype with arithmetic",
        lambda node: node.dtype in NUMBERS or node.attrs["combine"] == "set",
    ),
)
def _emit_scatter_rows(region: Region, node: Node, x: Array, rows: Array, updates: Array) -> Array:
    combine = _COMBINE.get(node.attrs["combine"])
    updates = arrays.broadcast(region.materialise(updates), (*rows.shape, *x.shape[1:]))
    result, [rows, updates] = region.claim(x, [region.materialise(rows), updates])

    def update_row(inner: Region, at: list[Position]) -> None:
        target = item(result, [in_bounds(inner, item(rows, at), x.shape[0] - 1)])
        row = item(updates, at)
        inner.store(target, Expr(combine, (target, row), x.dtype) if combine else row)

    for_each(region, rows.shape, update_row)
    return result
