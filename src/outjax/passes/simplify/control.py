"""Tidying control flow: constants move into regions, and what nothing reads is dropped."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from outjax import ops
from outjax.ir import INPUT, PART, Builder, Dim, Graph, Node, Rewrites, rewrite
from outjax.passes.matching import splat
from outjax.passes.weights import is_weights

RULES = Rewrites()


def _narrowed(
    b: Builder,
    region: Graph,
    kept: Sequence[int],
    known: Mapping[int, Node],
    outputs: Iterable[int],
) -> Graph:
    """The region with only the `kept` inputs and some outputs. Other inputs are `known` or dead."""
    pruned = Graph(region.inputs, [region.outputs[n] for n in outputs])

    def body(inner: Builder, *inputs: Node) -> list[Node]:
        values = dict(zip(kept, inputs))
        values |= {n: inner.inline(Graph((), [x]), [])[0] for n, x in known.items()}
        return inner.inline(pruned, [values.get(n, x) for n, x in enumerate(region.inputs)])

    return b.region([region.inputs[n].type for n in kept], body)


def _read_inputs(region: Graph, outputs: Iterable[int]) -> set[int]:
    uses = Graph(region.inputs, [region.outputs[n] for n in outputs]).uses
    return {n for n, x in enumerate(region.inputs) if uses[x]}


@dataclass(frozen=True)
class Loop:
    """A scan's operands and results by their role."""

    carries: Sequence[Node]
    sequences: Sequence[Node]
    invariants: Sequence[Node]
    body: Graph
    length: Dim

    @classmethod
    def of(cls, scan: Node) -> "Loop":
        first, second = scan.attrs["carries"], scan.attrs["carries"] + scan.attrs["sequences"]
        operands, body, length = scan.inputs, scan.attrs["body"], scan.attrs["length"]
        return cls(operands[:first], operands[first:second], operands[second:], body, length)

    def run(self, b: Builder) -> list[Node]:
        counts = {"carries": len(self.carries), "sequences": len(self.sequences)}
        operands = (*self.carries, *self.sequences, *self.invariants)
        return b.parts(b(ops.scan, *operands, body=self.body, length=self.length, **counts))


@RULES.on(ops.cond)
def _known_branch(b: Builder, node: Node) -> list[Node] | None:
    if (taken := splat(node.inputs[0])) is None:
        return None
    return b.inline(node.attrs["on_true" if taken else "on_false"], node.inputs[1:])


@RULES.on(ops.while_loop)
def _single_trip(b: Builder, node: Node) -> list[Node] | None:
    """Such as the loop over a Pallas kernel's grid of one."""
    condition, body, count = node.attrs["condition"], node.attrs["body"], len(node.types)
    read = sorted(_read_inputs(condition, [0]) & set(range(count)))
    counting = Graph(body.inputs, [body.outputs[n] for n in read])
    if len(counting.nodes) > 4 or splat(b.inline(condition, node.inputs)[0]) is not True:
        return None
    stepped = dict(zip(read, b.inline(counting, node.inputs)))
    [again] = b.inline(condition, [stepped.get(n, x) for n, x in enumerate(node.inputs)])
    return b.inline(body, node.inputs) if splat(again) is False else None


@RULES.on(ops.scan)
def _no_steps(b: Builder, node: Node) -> list[Node] | None:
    loop = Loop.of(node)
    if loop.length != 0:
        return None
    stacks = node.types[len(loop.carries) :]
    return [
        *loop.carries,
        *(b(ops.broadcast, b.constant(0, y.dtype), shape=y.shape) for y in stacks),
    ]


@RULES.on(ops.cond, ops.while_loop, ops.scan)
def _forward_operands(b: Builder, node: Node) -> list[Node] | None:
    """A result that is only an operand handed back, as a scan over NNX layers gives its weights."""
    if node.op is ops.cond:
        regions, operands = node.regions.values(), node.inputs[1:]
    else:
        regions, operands = [node.attrs["body"]], node.inputs  # type: ignore[assignment]
    first = node.attrs.get("carries", len(node.types))
    sequences = range(first, first + node.attrs.get("sequences", 0))
    forwarded = {}
    for n in range(len(node.types)):
        outputs = [region.outputs[n] for region in regions]
        sources = {y.attrs["index"] if y.op is INPUT else None for y in outputs}
        if len(sources) > 1 or (source := sources.pop()) is None:
            continue
        if node.op is ops.cond or (source == n if n < first else source in sequences):
            forwarded[n] = operands[source]
    if not forwarded:
        return None
    others = [n for n in range(len(node.types)) if n not in forwarded]
    results = keep_results(b, node, others) or b.parts(node)
    return [forwarded.get(n, y) for n, y in enumerate(results)]


@RULES.on(ops.cond, ops.while_loop, ops.scan)
def _tidy_operands(b: Builder, node: Node) -> list[Node] | None:
    return keep_results(b, node, range(len(node.types)))


def keep_results(b: Builder, node: Node, wanted: Iterable[int]) -> list[Node] | None:
    """Rebuild a node with regions for the `wanted` results; the others come back as zeros."""
    offset = 1 if node.op is ops.cond else 0
    operands, regions = node.inputs[offset:], node.regions
    state = {ops.while_loop: len(node.types), ops.scan: node.attrs.get("carries")}.get(node.op) or 0
    first_invariant = state + node.attrs.get("sequences", 0)
    live = set(wanted)
    while True:
        read = set().union(
            *(_read_inputs(r, [0] if name == "condition" else live) for name, r in regions.items())
        )
        if {n for n in read if n < state} <= live:
            break
        live |= {n for n in read if n < state}
    known = {n: operands[n] for n in read if n >= first_invariant and is_weights(operands[n])}
    kept = [n for n in range(len(operands)) if (n in live if n < state else n in read - set(known))]
    if len(kept) == len(operands) and len(live) == len(node.types):
        return None
    outputs = sorted(live)
    attrs = dict(node.attrs) | {
        name: _narrowed(b, region, kept, known, [0] if name == "condition" else outputs)
        for name, region in regions.items()
    }
    if node.op is ops.scan:
        attrs["carries"] = sum(n < state for n in kept)
        attrs["sequences"] = sum(state <= n < first_invariant for n in kept)
    inputs = [*node.inputs[:offset], *(operands[n] for n in kept)]
    results = dict(zip(outputs, b.parts(b.make(node.op, inputs, attrs))))
    return [
        results.get(n) or b(ops.broadcast, b.constant(0, type.dtype), shape=type.shape)
        for n, type in enumerate(node.types)
    ]


def drop_unread_results(graph: Graph, rewrites: Rewrites) -> Graph:
    """Stop computing the results of loops and branches that nothing reads."""
    read: dict[Node, set[int]] = defaultdict(set)
    for node in graph.walk():
        if node.op is PART and node.inputs[0].op in (ops.cond, ops.while_loop, ops.scan):
            read[node.inputs[0]].add(node.attrs["index"])
    if all(len(indices) == len(node.types) for node, indices in read.items()):
        return graph

    def visit(b: Builder, node: Node) -> list[Node] | None:
        return keep_results(b, node, read[node]) if node in read else None

    # A loop whose operands or body changed is a new node, and waits for the next sweep.
    pruned = rewrite(graph, rewrites, visit, settled=True)
    return graph if pruned is graph else drop_unread_results(pruned, rewrites)
