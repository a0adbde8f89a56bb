"""Scans as nested loops.

WHILE copies its whole state at each step, so one loop that fills a stack takes quadratic time.
Here an inner loop fills a short block, and only an outer loop holds the stack of blocks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax import ops
from outjax.ir import Dim, Graph, Type, evaluate
from outjax.ir.sizes import is_static, is_symbolic
from outjax.passes.analysis import may_be_empty
from outjax.targets.tflite.rules.table import RULES

Arrays = list[Array]
Step = Callable[[Array, Arrays, Arrays], tuple[Arrays, Arrays]]

_FEWEST_STEPS = 16
_FEWEST_BYTES = 16 * 1024  # a smaller stack is copied faster than a loop starts
_FREE_BLOCK = 32


def _block_length(length: Dim, rows: Sequence[Type]) -> int | None:
    if not rows:
        return None
    if is_symbolic(length):
        return _FREE_BLOCK
    is_small = all(is_static(row.shape) for row in rows) and (
        length * sum(row.size * row.dtype.itemsize for row in rows) < _FEWEST_BYTES
    )
    if is_small or length < _FEWEST_STEPS:
        return None
    root = math.isqrt(length)
    return next((n for n in range(root, root // 2, -1) if length % n == 0), root)


def _loop(
    step: Step, state: Arrays, sequences: Arrays, rows: Sequence[Type], length: Dim, steps: Any
) -> tuple[Arrays, Arrays]:
    def advance(loop: tuple[Array, Arrays, Arrays]) -> tuple[Array, Arrays, Arrays]:
        index, state, stacks = loop
        state, results = step(index, state, [ops.lookup(xs, index, axis=0) for xs in sequences])
        zero = jnp.int32(0)
        corners = [(zero, index, *[zero] * row.rank) for row in rows]
        updates = zip(stacks, results, corners)
        stacks = [ops.dynamic_update_slice(s, y[None, None], *at) for s, y, at in updates]
        return index + 1, state, stacks

    # Stacks have a leading axis, because a GPU's update goes wrong along the first.
    empty = [jnp.zeros((1, length, *row.shape), row.dtype) for row in rows]
    end = jnp.asarray(steps, jnp.int32)
    start = jnp.int32(0), state, empty
    _, state, stacks = lax.while_loop(lambda loop: loop[0] < end, advance, start)
    return state, [stack.reshape(stack.shape[1:]) for stack in stacks]


def _in_blocks(
    step: Step, state: Arrays, sequences: Arrays, rows: Sequence[Type], length: Dim, steps: Any
) -> tuple[Arrays, Arrays]:
    """Takes `steps` steps, and gives stacks of `length` rows."""
    block = _block_length(length, rows)
    if block is None:
        return _loop(step, state, sequences, rows, length, steps)
    # LiteRT prepares the body of a loop of no steps too, and its update must fit the stack.
    count = (length + block - (not may_be_empty(length))) // block
    is_exact = not isinstance(steps, jax.Array) and count * block == steps

    def cut(sequence: Array) -> Array:
        padding = [(0, count * block - length, 0), *[(0, 0, 0)] * (sequence.ndim - 1)]
        whole = lax.pad(sequence, jnp.zeros((), sequence.dtype), padding)
        return whole.reshape(count, block, *sequence.shape[1:])

    def run_block(index: Array, state: Arrays, items: Arrays) -> tuple[Arrays, Arrays]:
        left = (
            block if is_exact else jnp.minimum(jnp.asarray(steps, jnp.int32) - index * block, block)
        )
        return _in_blocks(step, state, items, rows, block, left)

    blocks = [row.with_shape((block, *row.shape)) for row in rows]
    outer_steps = (steps + block - 1) // block
    state, stacks = _loop(run_block, state, [*map(cut, sequences)], blocks, count, outer_steps)
    return state, [lax.slice_in_dim(lax.collapse(stack, 0, 2), 0, length) for stack in stacks]


@RULES.lowers(ops.scan)
def _lower_scan(*operands: Array, body: Graph, length: Dim, carries: int, sequences: int) -> Arrays:
    def step(_: Array, state: Arrays, items: Arrays) -> tuple[Arrays, Arrays]:
        results = evaluate(body, [*state, *items, *operands[carries + sequences :]], staged=True)
        return results[:carries], results[carries:]

    rows = [y.type for y in body.outputs[carries:]]
    items = list(operands[carries : carries + sequences])
    state, stacks = _in_blocks(step, list(operands[:carries]), items, rows, length, length)
    return [*state, *stacks]
