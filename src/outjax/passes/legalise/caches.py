"""Lowerings of `cached_attention` that read only the part of the cache that is in use."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax import ops
from outjax.frontend import expand
from outjax.ir import Builder, Graph, Node, Rule, evaluate
from outjax.ir.sizes import is_symbolic, variables_in
from outjax.ir.types import I32, is_float
from outjax.ops.caches import attend, with_size
from outjax.passes.matching import regroup, replaced, sliced

KEYS = 2  # the axis, in `attention`'s operands


class KeyView(NamedTuple):
    """`base` seen through moves and casts that keep its `axis` whole, as the axis of the keys."""

    base: Node
    axis: int
    steps: tuple[tuple[Node, int], ...] = ()  # each with that axis in its result

    @classmethod
    def of(cls, x: Node) -> "KeyView":
        view = cls(x, KEYS)
        while (axis := _axis_before(view.base, view.axis)) is not None:
            view = cls(view.base.inputs[0], axis, ((view.base, view.axis), *view.steps))
        return view

    def applied(self, b: Builder, x: Node) -> Node:
        """The same steps on an array with another number of keys."""
        count = x.shape[self.axis]
        for step, axis in self.steps:
            name = {ops.reshape: "shape", ops.strided_slice: "sizes"}.get(step.op)
            x = b.remake(step, x, **({name: replaced(step.shape, axis, count)} if name else {}))
        return x


def _axis_before(node: Node, axis: int) -> int | None:
    if node.op is ops.transpose:
        return node.attrs["order"][axis]
    if node.op is ops.reshape:
        runs = regroup(node.inputs[0].shape, node.shape) or []
        return next((old[0] for old, new in runs if new == [axis] and len(old) == 1), None)
    if node.op is ops.strided_slice:
        is_whole = node.shape[axis] == node.inputs[0].shape[axis]
        return axis if is_whole and max(node.attrs["strides"]) == 1 else None
    return axis if node.op is ops.convert and is_float(node.data_dtype) else None


def over_the_part_in_use(step: int) -> Rule:
    """For a runtime whose sizes may change as it runs. Keys come in multiples of `step`."""

    def rule(b: Builder, node: Node) -> list[Node]:
        q, offsets, length, k, v, *new = node.inputs
        room, views = k.shape[KEYS], [KeyView.of(x) for x in (k, v)]
        operands = [q, offsets, *(view.base for view in views), *new]
        free = [n for x in operands for n in x.shape if is_symbolic(n)]
        name = "in_use" + "_" * max(map(len, variables_in(tuple(free))), default=0)
        [size] = jax.export.symbolic_shape(name, **({"scope": free[0].scope} if free else {}))

        def body(inner: Builder, q: Node, offsets: Node, *arrays: Node) -> list[Node]:
            old = [
                view.applied(inner, sliced(inner, x, view.axis, 0, size))
                for view, x in zip(views, arrays)
            ]
            offsets = sliced(inner, offsets, 3, 0, offsets.shape[3] - room + size)
            return expand(inner, attend, q, offsets, *arrays[2:], *old, **node.attrs)

        if step > 1:
            steps = b(ops.div, b(ops.add, length, step - 1), step)
            length = b(ops.minimum, b(ops.mul, steps, step), room)
        region = b.region([x.type for x in operands], body)
        return b.parts(b(with_size, length, *operands, body=region, binds=name, most=room))

    return rule


def _attend_in_blocks(
    q: Array,
    offsets: Array,
    length: Array,
    *arrays: Array,
    scale: float,
    views: tuple[Graph, Graph],
    axes: tuple[int, int],
) -> Array:
    """The softmax is kept as a running maximum, and sums that are relative to it."""
    caches, new = arrays[:2], arrays[2:]
    (batch, heads, queries, depth), (_, shared, size, width) = q.shape, views[1].outputs[0].shape
    room, rows = caches[0].shape[axes[0]], (batch, shared, heads // shared * queries)
    q, first, zero = (q * scale).reshape(*rows, depth), offsets.shape[3] - room, jnp.int32(0)

    def add(state: tuple, k: Array, v: Array, offsets: Array) -> tuple:
        scores = ops.matmul(q, k.swapaxes(2, 3)).reshape(batch, heads, queries, -1) + offsets
        scores = scores.reshape(*rows, -1)
        largest = jnp.maximum(state[0], ops.reduce_max(scores, axes=(3,)))
        kept, weights = jnp.exp(state[0] - largest), jnp.exp(scores - largest)
        total = state[1] * kept + ops.reduce_sum(weights, axes=(3,))
        return largest, total, state[2] * kept + ops.matmul(weights, v)

    def part(x: Array, axis: int, start: Array) -> Array:
        corner = replaced([zero] * x.ndim, axis, start)
        return ops.dynamic_slice(x, *corner, sizes=replaced(x.shape, axis, size))

    def step(loop: tuple[Array, tuple]) -> tuple[Array, tuple]:
        done, state = loop
        start = jnp.minimum(done, room - size)  # the last block may overlap the one before
        k, v = (
            evaluate(view, [part(x, axis, start)], staged=True)[0]
            for view, x, axis in zip(views, caches, axes)
        )
        own = part(offsets, 3, start + jnp.asarray(first, I32))
        own = jnp.where(start + lax.iota(I32, size) < done, -jnp.inf, own) if room % size else own
        return done + size, add(state, k, v, own)

    lowest = jnp.full((*rows, 1), jnp.finfo(q.dtype).min)
    state = lowest, jnp.zeros_like(lowest), jnp.zeros((*rows, width), q.dtype)
    state = add(state, *new, offsets[..., :first]) if new else state  # type: ignore[call-arg]
    _, (_, total, mixed) = lax.while_loop(lambda loop: loop[0] < length, step, (zero, state))
    return (mixed / total).reshape(batch, heads, queries, width)


def in_blocks_of(size: int) -> Rule:
    """For generated code: a loop over as many blocks of keys as are in use."""

    def rule(b: Builder, node: Node) -> list[Node]:
        q, offsets, length, k, v, *new = node.inputs
        views = [KeyView.of(x) for x in (k, v)]

        def of_a_block(view: KeyView) -> Graph:
            block = view.base.type.with_shape(replaced(view.base.shape, view.axis, size))
            return b.region([block], lambda inner, x: [view.applied(inner, x)])

        how = {"views": tuple(map(of_a_block, views)), "axes": tuple(x.axis for x in views)}
        operands = q, offsets, length, *(view.base for view in views), *new
        return expand(b, _attend_in_blocks, *operands, **how, **node.attrs)

    return rule
