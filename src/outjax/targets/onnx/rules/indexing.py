"""Gathers, scatters and dynamic slices."""

import math
from collections.abc import Sequence

import numpy as np

from outjax import ops
from outjax.ir import Node, Shape
from outjax.ir.sizes import is_static
from outjax.ir.types import BOOL, F32, F64, I64
from outjax.passes.analysis import needs_nan_guard
from outjax.passes.legalise.substitutes import before_wrapping
from outjax.passes.legalise.support import combines, dtypes
from outjax.passes.matching import splat
from outjax.targets.onnx.rules.table import INTEGERS, RULES, SINCE_OPSET, is_storable
from outjax.targets.onnx.writer import Writer

_REDUCTIONS = {"add": "add", "multiply": "mul", "min": "min", "max": "max"}
_MOST_SCATTERED_ROWS = 1024
_SERIAL_ELEMENTS = 1 << 17
_MOST_BATCHES = 64
_END = np.iinfo(I64).max


@RULES.emits(ops.lookup, when=is_storable)
def _emit_lookup(out: Writer, node: Node) -> str:
    """Gather counts negative indices from the end by itself, though not in every consumer."""
    x, indices = node.inputs
    plain = out.shared.for_cpu and before_wrapping(node)
    return out("Gather", x, plain or indices, axis=node.attrs["axis"])


@RULES.emits(ops.gather_nd, when=is_storable)
def _emit_gather_nd(out: Writer, node: Node) -> str:
    x, indices = node.inputs
    return out("GatherND", x, out.cast(indices, I64))


def _serial_batches(x: Node, updates: Node) -> list[int] | None:
    """How many rows to give each ScatterND. Each call copies `x`, so there must be few.

    ScatterND is over ten times as fast as ScatterElements, but on more than about 200,000 elements
    ONNX Runtime gives it threads, which race where rows repeat.
    """
    if not is_static(updates.shape + x.shape):
        return None
    count, most = updates.shape[0], _SERIAL_ELEMENTS // math.prod(x.shape[1:])
    sizes = [min(most, count - start) for start in range(0, count, most)] if most else []
    cheap = len(sizes) <= _MOST_BATCHES and (len(sizes) - 1) * x.size <= 8 * updates.size
    return sizes if cheap else None


def _split(out: Writer, x: Node | str, sizes: list[int]) -> Sequence[Node | str]:
    return out.several("Split", len(sizes), x, out.ints(sizes)) if len(sizes) > 1 else [x]


_is_scattered = dtypes(*INTEGERS, F32, F64)


@RULES.emits(ops.scatter_rows, when=dtypes(BOOL, *INTEGERS, F32, F64) & combines("set"))
@SINCE_OPSET[16].emits(ops.scatter_rows, when=_is_scattered & combines("add", "multiply"))
@SINCE_OPSET[18].emits(ops.scatter_rows, when=_is_scattered & combines("min", "max"))
def _emit_scatter_rows(out: Writer, node: Node) -> str:
    (x, rows, updates), combine = node.inputs, node.attrs["combine"]

    def scatter(into: Node | str, values: Node | str, combine: str) -> str:
        reduction = {} if combine == "set" else {"reduction": _REDUCTIONS[combine]}
        if x.rank > 1 and combine != "set" and (sizes := _serial_batches(x, updates)):
            places = out.cast(out("Unsqueeze", rows, out.ints([1])), I64)
            for batch in zip(*(_split(out, array, sizes) for array in (places, values))):
                into = out("ScatterND", into, *batch, **reduction)
            return str(into)
        places = out.value(rows)
        if x.rank > 1:
            column = out("Unsqueeze", rows, out.ints(range(1, x.rank)))
            places = out("Expand", column, out.ints(updates.shape))
        return out("ScatterElements", into, places, values, **reduction)

    result = scatter(x, updates, combine)
    if combine not in ("min", "max") or not any(map(needs_nan_guard, (x, updates))):
        return result
    # The kernel's comparisons lose NaN, and its sums do not.
    zero = out.constant(0, node.dtype)
    nans = [out("Where", out("IsNaN", array), array, zero) for array in (x, updates)]
    return out("Add", result, scatter(nans[0], nans[1], "add"))


def _vector(out: Writer, scalars: list[Node]) -> str:
    """Int32 scalars as one int64 vector."""
    if all(splat(x) is not None for x in scalars):
        return out.ints(map(splat, scalars))
    pieces = [
        out("Unsqueeze", out.cast(x, I64), out.ints([0]))
        if splat(x) is None
        else out.ints([splat(x)])
        for x in scalars
    ]
    return out("Concat", *pieces, axis=0) if len(pieces) > 1 else pieces[0]


def _partial_axes(whole: Node, part: Node) -> list[int]:
    return [axis for axis in range(whole.rank) if part.shape[axis] != whole.shape[axis]]


@RULES.emits(ops.dynamic_slice, when=is_storable)
def _emit_dynamic_slice(out: Writer, node: Node) -> str:
    x, *starts = node.inputs
    axes = _partial_axes(x, node)
    first = _vector(out, [starts[axis] for axis in axes])
    limits = out("Add", first, out.ints(node.shape[axis] for axis in axes))
    return out("Slice", x, first, limits, out.ints(axes))


def _updated_rows(node: Node) -> Shape:
    x, update = node.inputs[:2]
    return update.shape[: _partial_axes(x, update)[-1] + 1]


def is_scattered_update(node: Node) -> bool:
    rows = _updated_rows(node)
    return is_static(rows) and math.prod(rows) <= _MOST_SCATTERED_ROWS


@RULES.emits(ops.dynamic_update_slice, when=is_storable)
def _emit_dynamic_update_slice(out: Writer, node: Node) -> str:
    x, update, *starts = node.inputs
    if is_scattered_update(node):
        rows = _updated_rows(node)
        offsets = np.moveaxis(np.indices(rows, I64), 0, -1)
        corner = _vector(out, starts[: len(rows)])
        return out("ScatterND", x, out("Add", out.constant(offsets), corner), update)

    def spliced(whole: Node | str, axes: list[int]) -> str:
        if not axes:
            return out.value(update)
        axis, *others = axes
        start, along = _vector(out, [starts[axis]]), out.ints([axis])
        limit = out("Add", start, out.ints([update.shape[axis]]))
        before = out("Slice", whole, out.ints([0]), start, along)
        after = out("Slice", whole, limit, out.ints([_END]), along)
        middle = spliced(out("Slice", whole, start, limit, along), others)
        return out("Concat", before, middle, after, axis=axis)

    return spliced(x, _partial_axes(x, update))
