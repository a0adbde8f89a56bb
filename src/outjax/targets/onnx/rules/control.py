"""Loops, branches and users' composites. A subgraph reads invariants from the enclosing graph."""

import re
from collections.abc import Sequence
from typing import Any

from outjax import ops
from outjax.ir import Graph, Node, Type, sizes
from outjax.ir.types import BF16, BOOL, I64
from outjax.passes.legalise.support import requires
from outjax.passes.simplify.control import Loop
from outjax.targets.onnx.rules.table import RULES, SINCE_OPSET
from outjax.targets.onnx.writer import Body, Writer, standalone

_FLAG, _COUNTER = Type((), BOOL), Type((), I64)


def _types(nodes: Sequence[Node]) -> list[Type]:
    return [node.type for node in nodes]


# The subgraphs' values are of the types that their operator allows.
_without_bfloat16 = requires(
    "opset 16 for bfloat16",
    lambda node: all(type.dtype != BF16 for type in (*node.types, *_types(node.inputs))),
)
has_steps = requires("at least one step", lambda node: sizes.surely_le(1, node.attrs["length"]))


@RULES.emits(ops.cond, when=_without_bfloat16)
@SINCE_OPSET[16].emits(ops.cond)
def _emit_cond(out: Writer, node: Node) -> list[str]:
    condition, *operands = map(out.value, node.inputs)

    def branch(graph: Graph) -> Body:
        inner = out.nested()
        return inner.finish([], inner.emit(graph, operands), node.types)

    branches = {
        "then_branch": branch(node.attrs["on_true"]),
        "else_branch": branch(node.attrs["on_false"]),
    }
    return out.several("If", len(node.types), condition, **branches)


@RULES.emits(ops.while_loop, when=_without_bfloat16)
@SINCE_OPSET[16].emits(ops.while_loop)
def _emit_while_loop(out: Writer, node: Node) -> list[str]:
    operands, count = [out.value(x) for x in node.inputs], len(node.types)
    inner = out.nested()
    inputs = [inner.fresh("state", type) for type in (_COUNTER, _FLAG, *node.types)]
    state = inner.emit(node.attrs["body"], inputs[2:] + operands[count:])
    again = inner.emit(node.attrs["condition"], state + operands[count:])
    body = inner.finish(inputs, again + state, [_FLAG, *node.types])
    [enters] = out.emit(node.attrs["condition"], operands)
    return out.several("Loop", count, "", enters, *operands[:count], body=body)


@RULES.emits(ops.scan, when=has_steps & _without_bfloat16)
@SINCE_OPSET[16].emits(ops.scan, when=has_steps)
def _emit_scan(out: Writer, node: Node) -> list[str]:
    loop, inner = Loop.of(node), out.nested()
    moving = [*loop.carries, *loop.sequences]
    inputs = [inner.fresh("step", x.type) for x in loop.body.inputs[: len(moving)]]
    results = inner.emit(loop.body, inputs + [out.value(x) for x in loop.invariants])
    types = _types(loop.body.outputs)
    if loop.sequences:
        body = inner.finish(inputs, results, types)
        return out.several(
            "Scan", len(types), *moving, body=body, num_scan_inputs=len(loop.sequences)
        )
    counter, flag = inner.fresh("counter", _COUNTER), inner.fresh("flag", _FLAG)
    body = inner.finish([counter, flag, *inputs], [flag, *results], [_FLAG, *types])
    return out.several(
        "Loop", len(types), out.size(loop.length), out.constant(True), *moving, body=body
    )


def _sizes_are_measurable(node: Node) -> bool:
    solved = {solution.variable for solution in sizes.solve([x.shape for x in node.inputs])}
    return solved.issuperset(node.attrs["body"].size_variables)


@RULES.emits(ops.composite, when=requires("its free sizes in its operands", _sizes_are_measurable))
def _emit_composite(out: Writer, node: Node) -> list[str]:
    body = standalone(out.shared, node.attrs["body"], [out.fresh("operand") for _ in node.inputs])
    name = re.sub(r"[^\w.]", "_", node.attrs["name"])
    # The definition has its attributes built in. They are for back ends that replace it.
    attrs = {key: _attribute(value) for key, value in node.attrs["attributes"]}
    return out.call(name, body, len(node.types), node.inputs, attrs)


def _attribute(value: Any) -> Any:
    items = value if isinstance(value, tuple) else (value,)
    is_plain = len(set(map(type, items))) == 1 and isinstance(items[0], int | float | str)
    return value if is_plain else str(value)
