"""Computing an op on fewer axes, for kernels with a limit on rank."""

import itertools
import math
from collections.abc import Iterator, Sequence

from outjax import ops
from outjax.ir import Builder, Node, Shape, Trait
from outjax.passes.legalise.widen import Strategy
from outjax.passes.matching import real_axes, replaced, reshaped, transposed

_SEPARABLE = (
    *(ops.broadcast, ops.strided_slice, ops.pad, ops.reverse, ops.dynamic_slice),
    *(ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min, ops.mean),
    *(ops.argmax, ops.argmin, ops.cumsum, ops.softmax, ops.log_softmax),
)


def rank_strategies(node: Node) -> Iterator[Strategy]:
    if node.type is None or max(x.rank for x in (node, *node.inputs)) <= 3:
        return
    if node.op.has(Trait.ELEMENTWISE):
        yield from (_merge_alike, _flatten_operands)
    elif node.op is ops.transpose:
        yield from (_merge_runs, _move_one_at_a_time)
    elif node.op is ops.matmul:
        yield _merge_batches
    elif node.op is ops.dynamic_update_slice:
        yield _merge_whole_axes
    elif node.op in _SEPARABLE:
        yield _axis_by_axis
    elif node.op in (ops.concat, ops.lookup):
        yield _round_one_axis


def _merged(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def _round(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _merge_alike(b: Builder, node: Node) -> list[Node]:
    """Neighbouring axes along which the same operands broadcast are one axis."""
    arrays = [x for x in node.inputs if x.rank]
    alike = itertools.groupby(real_axes(node.shape), lambda n: [x.shape[n] == 1 for x in arrays])
    runs = [list(run) for _, run in alike]
    inputs = [reshaped(b, x, _merged(x.shape, runs)) if x.rank else x for x in node.inputs]
    return [reshaped(b, b.remake(node, *inputs), node.shape)]


def _flatten_operands(b: Builder, node: Node) -> list[Node]:
    inputs = [
        reshaped(b, b(ops.broadcast, x, shape=node.shape), [node.size]) if x.rank else x
        for x in node.inputs
    ]
    return [reshaped(b, b.remake(node, *inputs), node.shape)]


def _merge_runs(b: Builder, node: Node) -> list[Node]:
    [x] = node.inputs
    place = {axis: n for n, axis in enumerate(real_axes(x.shape))}
    order = [axis for axis in node.attrs["order"] if axis in place]
    runs = [
        [axis for _, axis in run]
        for _, run in itertools.groupby(enumerate(order), lambda item: place[item[1]] - item[0])
    ]
    merged = reshaped(b, x, _merged(x.shape, sorted(runs)))
    return [reshaped(b, transposed(b, merged, [*map(sorted(runs).index, runs)]), node.shape)]


def _move_one_at_a_time(b: Builder, node: Node) -> list[Node]:
    [x] = node.inputs
    lengths, current = x.shape, list(range(x.rank))
    for axis in node.attrs["order"]:
        shape = _round(tuple(lengths[n] for n in current), current.index(axis))
        x = transposed(b, reshaped(b, x, shape), (0, 2, 1))
        current.append(current.pop(current.index(axis)))
    return [reshaped(b, x, node.shape)]


def _merge_batches(b: Builder, node: Node) -> list[Node]:
    batch = node.shape[:-2]
    inputs = [
        reshaped(
            b, b(ops.broadcast, x, shape=batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:])
        )
        if x.rank > 2
        else x
        for x in node.inputs
    ]
    return [reshaped(b, b.remake(node, *inputs), node.shape)]


def _merge_whole_axes(b: Builder, node: Node) -> list[Node]:
    """An axis that the update spans merges into the one before it."""
    x, update, *starts = node.inputs
    firsts = [axis for axis in range(x.rank) if axis == 0 or update.shape[axis] != x.shape[axis]]
    runs = [range(first, end) for first, end in itertools.pairwise([*firsts, x.rank])]
    inner = _merged(x.shape, [run[1:] for run in runs])
    corner = [
        b(ops.mul, starts[first], b(ops.free_size, value=count, dtype=starts[first].dtype))
        for first, count in zip(firsts, inner)
    ]
    arrays = [reshaped(b, array, _merged(array.shape, runs)) for array in (x, update)]
    return [reshaped(b, b.remake(node, *arrays, *corner), node.shape)]


def _axis_by_axis(b: Builder, node: Node) -> list[Node]:
    x, *rest = node.inputs
    if not x.rank:
        return [reshaped(b, b(ops.broadcast, x, shape=(node.size,)), node.shape)]
    named = node.attrs.get("axes") or [node.attrs.get("axis")]
    for axis in range(node.rank):
        if axis not in named and x.shape[axis] == node.shape[axis]:
            continue
        shape = replaced(x.shape, axis, node.shape[axis])
        idle = {"starts": 0, "strides": 1, "padding": (0, 0)}
        attrs: dict = {k: (idle[k], node.attrs[k][axis], idle[k]) for k in idle.keys() & node.attrs}
        whole = {
            "axes": (1,),
            "axis": 1,
            "shape": _round(shape, axis),
            "sizes": _round(shape, axis),
        }
        attrs |= {name: whole[name] for name in whole.keys() & node.attrs}
        others = rest
        if node.op is ops.dynamic_slice:
            zero = b.constant(0, rest[axis].dtype)
            others = [zero, rest[axis], zero]
        x = reshaped(
            b, b.remake(node, reshaped(b, x, _round(x.shape, axis)), *others, **attrs), shape
        )
    return [x]


def _round_one_axis(b: Builder, node: Node) -> list[Node]:
    inputs = [
        reshaped(b, x, [x.size] if n in node.op.controls else _round(x.shape, node.attrs["axis"]))
        for n, x in enumerate(node.inputs)
    ]
    return [reshaped(b, b.remake(node, *inputs, axis=1), node.shape)]
