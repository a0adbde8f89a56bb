"""Rules for loops and branches."""

import functools
from collections.abc import Sequence
from typing import Any

from outjax import ops
from outjax.frontend import compat
from outjax.frontend.importer import Importer, rule
from outjax.ir import Dim, Node


def _choose(
    b: Importer, index: Node, *operands: Node, branches: Sequence, first: int
) -> list[Node]:
    """A switch as a balanced tree of two-way branches."""
    if len(branches) == 1:
        return b.call(branches[0], operands)
    half = len(branches) // 2
    types = [x.type for x in (index, *operands)]
    lower = functools.partial(_choose, branches=branches[:half], first=first)
    upper = functools.partial(_choose, branches=branches[half:], first=first + half)
    is_upper = b(ops.le, first + half, index)
    regions = {"on_true": b.region(types, upper), "on_false": b.region(types, lower)}
    return b.parts(b(ops.cond, is_upper, index, *operands, **regions))


@rule("cond", keys=True)
def _import_cond(
    b: Importer, index: Node, *operands: Node, branches: Sequence, **params: Any
) -> list[Node]:
    if platforms := params.get("branches_platforms"):
        return b.call(branches[_cpu_branch(platforms)], operands)
    return _choose(b, index, *operands, branches=branches, first=0)


def _cpu_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    return next(n for n, names in enumerate(platforms) if names is None or "cpu" in names)


@rule("platform_index")
def _import_platform_index(b: Importer, *, platforms: Sequence) -> Node:
    return b.constant(_cpu_branch(platforms), b.results[0].dtype)


@rule("while", keys=True)
def _import_while(
    b: Importer,
    *operands: Node,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> Node:
    invariants, state = (
        operands[: cond_nconsts + body_nconsts],
        operands[cond_nconsts + body_nconsts :],
    )
    count = len(state)

    def active(inner: Importer, inputs: Sequence[Node]) -> Node:
        return inner.call(cond_jaxpr, [*inputs[count : count + cond_nconsts], *inputs[:count]])[0]

    def condition(inner: Importer, *inputs: Node) -> list[Node]:
        flags = active(inner, inputs)
        any_active = inner(ops.reduce_max, flags, axes=tuple(range(flags.rank)))
        return [inner(ops.reshape, any_active, shape=())]

    def body(inner: Importer, *inputs: Node) -> list[Node]:
        stepped = inner.call(body_jaxpr, [*inputs[count + cond_nconsts :], *inputs[:count]])
        if not cond_jaxpr.out_avals[0].shape:
            return stepped
        # Under vmap the loop runs until all are done, and those that are keep their state.
        flags = active(inner, inputs)
        shapes = [flags.shape + (1,) * (new.rank - flags.rank) for new in stepped]
        return [
            inner(ops.select, inner(ops.reshape, flags, shape=shape), new, old)
            for shape, new, old in zip(shapes, stepped, inputs)
        ]

    types = [x.type for x in (*state, *invariants)]
    regions = {"condition": b.region(types, condition), "body": b.region(types, body)}
    return b(ops.while_loop, *state, *invariants, **regions)


@rule("scan", keys=True)
def _import_scan(
    b: Importer, *operands: Node, jaxpr: Any, length: Dim, reverse: bool, **params: Any
) -> list[Node]:
    fixed, carries = compat.scan_counts(params)
    invariants, state = operands[:fixed], operands[fixed : fixed + carries]

    def in_order(sequences: Sequence[Node]) -> list[Node]:
        return [b(ops.reverse, xs, axes=(0,)) if reverse else xs for xs in sequences]

    sequences = in_order(operands[fixed + carries :])
    moving = carries + len(sequences)
    steps = [xs.type.with_shape(xs.shape[1:]) for xs in sequences]
    body = b.region(
        [*(x.type for x in state), *steps, *(x.type for x in invariants)],
        lambda inner, *inputs: inner.call(jaxpr, [*inputs[moving:], *inputs[:moving]]),
    )
    attrs = {"body": body, "length": length, "carries": carries, "sequences": len(sequences)}
    results = b.parts(b(ops.scan, *state, *sequences, *invariants, **attrs))
    return [*results[:carries], *in_order(results[carries:])]
