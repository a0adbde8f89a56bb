"""Bounding a scan's counters and items, so that the guards on indexing by them fall away."""

from dataclasses import replace

from outjax import ops
from outjax.ir import Builder, Node, Rewrites
from outjax.ir.types import is_integer
from outjax.passes.analysis import Range, dtype_range, value_range
from outjax.passes.matching import splat
from outjax.passes.simplify.control import Loop

RULES = Rewrites()


def _counter_range(loop: Loop, index: int) -> Range | None:
    counter, stepped = loop.body.inputs[index], loop.body.outputs[index]
    if stepped.op is not ops.add or stepped.inputs[0] is not counter:
        return None
    if (step := splat(stepped.inputs[1])) is None or not isinstance(loop.length, int):
        return None
    low, high = value_range(loop.carries[index])
    travel = step * (loop.length - 1)
    return low + min(travel, 0), high + max(travel, 0)


@RULES.on(ops.scan)
def _bound_inputs(b: Builder, node: Node) -> list[Node] | None:
    loop, ranges = Loop.of(node), {}
    for index, operand in enumerate(node.inputs):
        if is_integer(operand.dtype):
            is_carry = index < len(loop.carries)
            bounds = _counter_range(loop, index) if is_carry else value_range(operand)
            lowest, highest = dtype_range(operand.dtype)
            if bounds and lowest < bounds[0] and bounds[1] < highest:
                ranges[index] = bounds
    if not ranges:
        return None

    # On new inputs: the old body may serve other loops too.
    def body(inner: Builder, *inputs: Node) -> list[Node]:
        for index, bounds in ranges.items():
            inputs[index].facts["range"] = bounds
        return inner.inline(loop.body, inputs)

    return replace(loop, body=b.region([x.type for x in loop.body.inputs], body)).run(b)
