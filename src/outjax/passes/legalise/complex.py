"""Complex values as pairs of real ones."""

from collections.abc import Iterable, Sequence

import numpy as np

from outjax import ops
from outjax.frontend import expand
from outjax.ir import CONSTANT, PART, Builder, Graph, Node, Trait, Type
from outjax.ir.types import is_complex
from outjax.ops.definitions.complex_numbers import COMPLEX_RULES

# A real value alone, or a real and an imaginary part.
Value = tuple[Node, ...]

_LINEAR = (ops.add, ops.sub, ops.neg, ops.reduce_sum, ops.cumsum)
_CONTROL_FLOW = (ops.cond, ops.while_loop, ops.scan)


def split_complex(graph: Graph) -> Graph:
    """The graph without complex dtypes. A complex input or output becomes two real ones."""
    b = Builder()
    inputs = [tuple(b.input(part) for part in _part_types(x.type)) for x in graph.inputs]
    return b.finish(_flat(_inline(b, graph, inputs)))


def _part_types(type: Type) -> list[Type]:
    return [type.with_dtype(np.finfo(type.dtype).dtype)] * 2 if is_complex(type.dtype) else [type]


def _flat(values: Iterable[Value]) -> list[Node]:
    return [part for value in values for part in value]


def _holds_complex(node: Node) -> bool:
    inner = (x for region in node.regions.values() for x in region.nodes)
    own = (*node.types, *(type for x in node.inputs for type in x.types))
    return any(is_complex(type.dtype) for type in own) or any(map(_holds_complex, inner))


def _inline(b: Builder, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    results = {node: [value] for node, value in zip(graph.inputs, arguments, strict=True)}
    outer = b.source
    for node in graph.nodes:
        b.source = node.source or outer
        if node.op is PART:
            results[node] = [results[node.inputs[0]][node.attrs["index"]]]
        else:
            results[node] = _split(b, node, [results[x][0] for x in node.inputs])
    b.source = outer
    return [results[output][0] for output in graph.outputs]


def _split(b: Builder, node: Node, operands: list[Value]) -> list[Value]:
    op, attrs = node.op, dict(node.attrs)
    if not _holds_complex(node):
        return [(x,) for x in b.parts(b.make(op, _flat(operands), attrs, node.result))]
    if op is CONSTANT:
        return [(b.constant(node.array.real), b.constant(node.array.imag))]
    if op in (ops.real, ops.imag):
        return [(operands[0][op is ops.imag],)]
    if op is ops.make_complex:
        return [tuple(_broadcast(b, x, node) for x in _flat(operands))]
    if op.has(Trait.MOVES_DATA) or op in _LINEAR or attrs.get("combine") in ("set", "add"):
        return [tuple(b.make(op, [x[n] for x in operands], attrs) for n in (0, -1))]
    if op in _CONTROL_FLOW:
        attrs |= {name: split_complex(region) for name, region in node.regions.items()}
        if op is ops.scan:
            carries, end = attrs["carries"], attrs["carries"] + attrs["sequences"]
            attrs["carries"] = len(_flat(operands[:carries]))
            attrs["sequences"] = len(_flat(operands[carries:end]))
        return _regrouped(b, b.make(op, _flat(operands), attrs), node)
    definition = COMPLEX_RULES.get(op, op.definition)
    if op is ops.refused or definition is None:
        cause = attrs.get("cause", f"{op.name} has no definition for complex numbers.")
        types = tuple(part for type in node.types for part in _part_types(type))
        attrs = {"cause": cause, "remedy": attrs.get("remedy", ""), "types": types}
        return _regrouped(b, b.make(ops.refused, _flat(operands), attrs), node)
    scratch = Builder()
    inputs = [scratch.input(x.type) for x in node.inputs]
    return _inline(b, scratch.finish(expand(scratch, definition, *inputs, **attrs)), operands)


def _broadcast(b: Builder, part: Node, whole: Node) -> Node:
    return part if part.shape == whole.shape else b(ops.broadcast, part, shape=whole.shape)


def _regrouped(b: Builder, split: Node, original: Node) -> list[Value]:
    parts = iter(b.parts(split))
    return [tuple(next(parts) for _ in _part_types(type)) for type in original.types]
