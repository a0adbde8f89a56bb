"""Branches and loops."""

from collections.abc import Sequence
from typing import Any

from outjax import ops
from outjax.ir import Node, Type
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.writer import RULES, Writer, raw, static_shape


def _invariants(types: Sequence[Type]) -> list[Any]:
    return [tf.TensorShape(static_shape(type.shape)) for type in types]


@RULES.emits(ops.cond)
def _emit_cond(out: Writer, node: Node) -> list[Tensor]:
    condition, *operands = out.operands(node)
    results = tf.cond(
        condition,
        lambda: out.region(node.attrs["on_true"], operands),
        lambda: out.region(node.attrs["on_false"], operands),
    )
    return tf.nest.flatten(results)


@RULES.emits(ops.while_loop)
def _emit_while_loop(out: Writer, node: Node) -> list[Tensor]:
    operands, count = out.operands(node), len(node.types)
    fixed = operands[count:]
    return tf.while_loop(
        lambda *state: out.region(node.attrs["condition"], [*state, *fixed])[0],
        lambda *state: out.region(node.attrs["body"], [*state, *fixed]),
        operands[:count],
        _invariants(node.types),
    )


@RULES.emits(ops.scan)
def _emit_scan(out: Writer, node: Node) -> list[Tensor]:
    """Stacks grow in tensor lists, which unlike tensors are not copied at each step."""
    operands, carries = out.operands(node), node.attrs["carries"]
    first_fixed = carries + node.attrs["sequences"]
    length, stacked = out.size(node.attrs["length"]), node.types[carries:]

    def step(index: Tensor, state: list[Tensor], stacks: list[Any]) -> list[Any]:
        sequences = operands[carries:first_fixed]
        items = [raw.GatherV2(params=xs, indices=index, axis=0) for xs in sequences]
        results = out.region(node.attrs["body"], [*state, *items, *operands[first_fixed:]])
        stacks = [stack.write(index, y) for stack, y in zip(stacks, results[carries:])]
        return [index + 1, results[:carries], stacks]

    empty = [
        tf.TensorArray(tf.as_dtype(type.dtype), length, element_shape=static_shape(type.shape[1:]))
        for type in stacked
    ]
    _, state, stacks = tf.while_loop(
        lambda index, *_: index < length,
        step,
        [tf.constant(0), operands[:carries], empty],
        [
            tf.TensorShape([]),
            _invariants(node.types[:carries]),
            [tf.TensorShape(None)] * len(empty),
        ],
    )
    return [*state, *(stack.stack() for stack in stacks)]
