"""The table of what kernels compute, and its rules for elementwise ops and moving data."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from outjax import ops
from outjax.codegen import arithmetic, arrays, loops
from outjax.codegen.arrays import Array, Formula, Index, Layout, Leaf, Reader, item, window
from outjax.codegen.assembly import Register
from outjax.codegen.region import Region
from outjax.ir import Node
from outjax.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, SIGNED, U32, UNSIGNED
from outjax.passes.legalise.support import Support, always, dtypes, requires

_INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*_INTEGERS, F32, F64)
STORED = (*NUMBERS, BOOL, F16, BF16)
_MOST_PACKED = 8

support: Support = Support("A native kernel")
support.limit = requires(
    "dtypes that a kernel can store",
    lambda node: all(type.dtype in STORED for x in (node, *node.inputs) for type in x.types),
)


def _stretched(region: Region, array: Array, shape: Sequence[int]) -> Array:
    """A formula is stored first, rather than computed again for each repeat."""
    repeats = math.prod(shape) > math.prod(array.shape)
    return arrays.stretched(region.stored(array) if repeats else array, shape)


def _emit_elementwise(function: Any, region: Region, node: Node, *operands: Array) -> Array:
    function = functools.partial(function, **node.attrs) if node.attrs else function
    return Formula(function, tuple(_stretched(region, x, node.shape) for x in operands), node.dtype)


# On longer arrays of float32, the op's definition runs in vectors and is faster.
_suits_library = requires(
    "a short array",
    lambda node: node.dtype == F64 or node.size <= 256 or node.op.definition is None,
)

for _table, _when in (
    (arithmetic.ON_ANYTHING, always),
    (arithmetic.ON_ORDERED, dtypes(*NUMBERS, BOOL)),
    (arithmetic.ON_BITS, dtypes(*_INTEGERS, BOOL)),
    (arithmetic.ON_INTEGERS, dtypes(*_INTEGERS)),
    (arithmetic.ON_NUMBERS, dtypes(*NUMBERS)),
    (arithmetic.ON_FLOATS, dtypes(F32, F64)),
    (arithmetic.IN_LIBRARY, dtypes(F32, F64) & _suits_library),
):
    for _op, _function in _table.items():
        support.emits(_op, when=_when)(functools.partial(_emit_elementwise, _function))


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
    if node.size == len(parts) <= _MOST_PACKED and all(x.size == 1 for x in node.inputs):
        # A vector load stalls on memory that was just written one scalar at a time.
        result.write((), node.attrs["axis"], region.code.vector([*map(region.scalar, parts)]))
        return result
    for part in parts:
        loops.store(region.code, window(result, starts, part.shape), part)
        starts[node.attrs["axis"]] += part.shape[node.attrs["axis"]]
    return result


def padded(region: Region, x: Array, value: Array, padding: Sequence[Any]) -> Array:
    shape = [low + length + high for length, (low, high) in zip(x.shape, padding)]
    result = region.copy(_stretched(region, value, shape))
    loops.store(region.code, window(result, [int(low) for low, _ in padding], x.shape), x)
    return result


@support.emits(ops.pad)
def _(region: Region, node: Node, x: Array, value: Array) -> Array:
    return padded(region, x, value, node.attrs["padding"])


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
        lambda node: node.dtype in NUMBERS or node.attrs["combine"] == "set",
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
