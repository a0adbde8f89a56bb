"""Rules for primitives that rearrange arrays, or leave them as they are."""

import math
from typing import Any

from jax import Array, core

from outjax import ops
from outjax.frontend.importer import Importer, expand, jax_rule, rule
from outjax.ir import Dim, Node, Shape
from outjax.ir.sizes import is_symbolic, surely_le
from outjax.ir.types import I32
from outjax.ops.definitions.axes import as_index, positions
from outjax.ops.shapes import Axes


@rule(
    *("copy", "copy_p", "stop_gradient", "name", "optimization_barrier", "stage", "tie"),
    *("device_put", "sharding_constraint", "reshard", "mesh_cast", "layout_constraint", "relayout"),
    *("pvary", "with_memory_space_constraint", "random_wrap", "random_unwrap", "random_clone"),
    *("preduced", "vary_unreduced_cast", "vary_unreduced_cast_p", "reduced_vary_cast"),
    keys=True,
)
def _import_copy(b: Importer, *operands: Node, **_: Any) -> list[Node]:
    return list(operands[len(operands) - len(b.results) :])


@rule("empty", "empty2", "zeros_like", "create_token", "after_all", "dce_sink", keys=True)
def _import_empty(b: Importer, *_: Node, **__: Any) -> list[Node]:
    return [b.filled(0, result) for result in b.results]


@rule("reshape", "squeeze")
def _import_reshape(b: Importer, x: Node, *, dimensions: Axes | None, **_: Any) -> Node:
    if dimensions is not None and b.eqn.primitive.name == "reshape":
        x = b(ops.transpose, x, order=dimensions)
    return b(ops.reshape, x, shape=b.results[0].shape)


@rule("transpose")
def _import_transpose(b: Importer, x: Node, *, permutation: Axes) -> Node:
    return b(ops.transpose, x, order=permutation)


def _broadcast_in_dim(b: Importer, x: Node, axes: Axes) -> Node:
    shape = b.results[0].shape
    if x.rank:
        lengths = dict(zip(axes, x.shape))
        x = b(ops.transpose, x, order=tuple(sorted(range(x.rank), key=axes.__getitem__)))
        x = b(ops.reshape, x, shape=tuple(lengths.get(axis, 1) for axis in range(len(shape))))
    return b(ops.broadcast, x, shape=shape)


@rule("broadcast_in_dim")
def _import_broadcast_in_dim(b: Importer, x: Node, *, broadcast_dimensions: Axes, **_: Any) -> Node:
    return _broadcast_in_dim(b, x, broadcast_dimensions)


@rule("iota")
def _import_iota(b: Importer, *, dimension: int, **_: Any) -> Node:
    [result] = b.results
    counting = b(ops.iota, length=result.shape[dimension], dtype=I32)
    return _broadcast_in_dim(b, b(ops.convert, counting, dtype=result.dtype), (dimension,))


def _every_nth(x: Array, *, axis: int, start: Dim, count: Dim, stride: Dim) -> Array:
    return ops.lookup(x, as_index(start) + positions(count) * as_index(stride), axis=axis)


@rule("slice")
def _import_slice(
    b: Importer, x: Node, *, start_indices: Shape, strides: Axes | None, **_: Any
) -> Node:
    sizes, strides = b.results[0].shape, strides or (1,) * x.rank
    starts, steps = list(start_indices), list(strides)
    for axis, stride in enumerate(strides):
        if is_symbolic(stride):
            attrs = {"start": starts[axis], "count": sizes[axis], "stride": stride}
            [x] = expand(b, _every_nth, x, axis=axis, **attrs)
            starts[axis], steps[axis] = 0, 1
    return b(ops.strided_slice, x, starts=tuple(starts), sizes=sizes, strides=tuple(steps))


@rule("split", "unstack")
def _import_split(b: Importer, x: Node, *, axis: int, sizes: Shape | None = None) -> list[Node]:
    pieces = []
    start: Dim = 0
    for size in (1,) * len(b.results) if sizes is None else sizes:
        starts = tuple(start if n == axis else 0 for n in range(x.rank))
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        pieces.append(b(ops.strided_slice, x, starts=starts, sizes=shape, strides=(1,) * x.rank))
        start += size
    return [b(ops.reshape, piece, shape=type.shape) for piece, type in zip(pieces, b.results)]


@rule("concatenate")
def _import_concatenate(b: Importer, *pieces: Node, dimension: int) -> Node:
    return b(ops.concat, *pieces, axis=dimension)


@rule("stack")
def _import_stack(b: Importer, *pieces: Node, axis: int) -> Node:
    shape = (*pieces[0].shape[:axis], 1, *pieces[0].shape[axis:])
    return b(ops.concat, *(b(ops.reshape, piece, shape=shape) for piece in pieces), axis=axis)


@rule("tile")
def _import_tile(b: Importer, x: Node, *, reps: Shape) -> Node:
    for axis, count in enumerate(reps):
        before, (length, *after) = x.shape[:axis], x.shape[axis:]
        x = b(ops.reshape, x, shape=(*before, 1, length, *after))
        x = b(ops.broadcast, x, shape=(*before, count, length, *after))
        x = b(ops.reshape, x, shape=(*before, count * length, *after))
    return x


@rule("rev")
def _import_rev(b: Importer, x: Node, *, dimensions: Axes) -> Node:
    return b(ops.reverse, x, axes=tuple(sorted(dimensions)))


def _interleave(x: Array, value: Array, axis: int, gap: Dim) -> Array:
    """In ops, since JAX cannot tell that a product of free sizes is not negative."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    columns = ops.reshape(x, shape=(math.prod(before) * length, 1, math.prod(after)))
    dilated = ops.pad(columns, value, padding=((0, 0), (0, gap), (0, 0)))
    dilated = ops.reshape(dilated, shape=(*before, length * (gap + 1), *after))
    sizes = (*before, core.max_dim(0, length * (gap + 1) - gap), *after)
    return ops.strided_slice(dilated, starts=(0,) * x.ndim, sizes=sizes, strides=(1,) * x.ndim)


@jax_rule("pad")
def _import_pad(
    x: Array, value: Array, *, padding_config: tuple[tuple[Dim, Dim, int], ...]
) -> Array:
    for axis, (_, _, gap) in enumerate(padding_config):
        x = _interleave(x, value, axis, gap) if gap != 0 else x
    edges = [(low, high) for low, high, _ in padding_config]
    added = tuple((core.max_dim(low, 0), core.max_dim(high, 0)) for low, high in edges)
    starts = tuple(0 if surely_le(0, low) else core.max_dim(-low, 0) for low, _ in edges)
    sizes = tuple(low + length + high for length, (low, high) in zip(x.shape, edges))
    padded = ops.pad(x, value, padding=added)
    return ops.strided_slice(padded, starts=starts, sizes=sizes, strides=(1,) * x.ndim)
