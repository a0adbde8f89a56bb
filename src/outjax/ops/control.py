"""Control flow, and ops that hold a region."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from outjax.errors import Refusal
from outjax.ir import Dim, Graph, Trait, Type, evaluate
from outjax.ir.types import nan_or_highest
from outjax.ops.declare import core_op, defined_op
from outjax.ops.indexing import dynamic_update_slice, lookup


def _results(region: Graph, operands: Sequence[Type]) -> list[Type]:
    if [node.type for node in region.inputs] != list(operands):
        raise TypeError("a region's inputs do not match its operands")
    return [node.type for node in region.outputs]


@core_op(lambda _, *operands, on_true, on_false: _results(on_true, operands), controls=(0,))
def cond(condition: Array, *operands: Array, on_true: Graph, on_false: Graph) -> list[Array]:
    return lax.cond(
        condition, lambda: evaluate(on_true, operands), lambda: evaluate(on_false, operands)
    )


@core_op(lambda *operands, condition, body: _results(body, operands))
def while_loop(*operands: Array, condition: Graph, body: Graph) -> list[Array]:
    """Operands are the state and then invariants. Both regions take all; `body` gives the state."""
    count = len(body.outputs)
    return lax.while_loop(
        lambda state: evaluate(condition, [*state, *operands[count:]])[0],
        lambda state: evaluate(body, [*state, *operands[count:]]),
        list(operands[:count]),
    )


def _scanned(*operands: Type, body: Graph, length: Dim, carries: int, sequences: int) -> list[Type]:
    steps = [x.with_shape(x.shape[1:]) for x in operands[carries : carries + sequences]]
    results = _results(body, [*operands[:carries], *steps, *operands[carries + sequences :]])
    return [*results[:carries], *(y.with_shape((length, *y.shape)) for y in results[carries:])]


@core_op(_scanned)
def scan(*operands: Array, body: Graph, length: Dim, carries: int, sequences: int) -> list[Array]:
    """Always forwards. Operands are carries, sequences, invariants; results carries, stacks."""

    def step(state: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        results = evaluate(body, [*state, *items, *operands[carries + sequences :]])
        return results[:carries], results[carries:]

    items = list(operands[carries : carries + sequences])
    state, stacks = lax.scan(step, list(operands[:carries]), items, None if items else length)
    return [*state, *stacks]


@scan.define
def _define_scan(
    *operands: Array, body: Graph, length: Dim, carries: int, sequences: int
) -> list[Array]:
    def step(
        loop: tuple[Array, list[Array], list[Array]],
    ) -> tuple[Array, list[Array], list[Array]]:
        index, state, stacks = loop
        items = [lookup(xs, index, axis=0) for xs in operands[carries : carries + sequences]]
        results = evaluate(body, [*state, *items, *operands[carries + sequences :]], staged=True)
        stacks = [
            dynamic_update_slice(stack, y[None], index, *[jnp.int32(0)] * y.ndim)
            for stack, y in zip(stacks, results[carries:])
        ]
        return index + 1, results[:carries], stacks

    stacks = [jnp.zeros((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
    steps = jnp.asarray(length, jnp.int32)
    start = (jnp.int32(0), list(operands[:carries]), stacks)
    _, state, stacks = lax.while_loop(lambda loop: loop[0] < steps, step, start)
    return [*state, *stacks]


@core_op(lambda *operands, body, **_: _results(body, operands), Trait.HIGH_LEVEL)
def composite(
    *operands: Array, name: str, attributes: tuple[tuple[str, Any], ...], version: int, body: Graph
) -> list[Array]:
    """An op that the user named, with its definition."""
    return evaluate(body, operands)


@composite.define
def _define_composite(*operands: Array, body: Graph, **_: Any) -> list[Array]:
    return evaluate(body, operands, staged=True)


@defined_op(lambda *_, types, **__: list(types), controls=(0,))
def error(index: Array, *, messages: tuple[str, ...], types: tuple[Type, ...]) -> list[Array]:
    """Raises `messages[index]`. Where nothing can be raised, its values are NaN."""
    return [jnp.full(shape, nan_or_highest(dtype), dtype) for shape, dtype in types]


@core_op(lambda *_, types, **__: list(types))
def refused(*operands: Array, cause: str, remedy: str, types: tuple[Type, ...]) -> Any:
    """Stands for what no target can compute, so that all such ops are reported together."""
    raise Refusal(cause, remedy)


refused.define(refused.compute)
