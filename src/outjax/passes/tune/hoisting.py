"""Moving work out of a loop: what never changes, and what can be done for all steps at once.

An interpreting runtime pays for each op, not for each number, and one random draw alone is over a
hundred small ops. Draws and input projections seldom depend on the state of the loop.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import jax
from jax import Array

from outjax import ops
from outjax.frontend import expand
from outjax.ir import CONSTANT, INPUT, PART, Builder, Graph, Node, Rewrites, Trait, evaluate
from outjax.ir.sizes import estimated_size
from outjax.ir.types import U32
from outjax.ops.definitions import random
from outjax.passes.simplify.control import Loop
from outjax.passes.weights import is_weights

STEPS = Rewrites()
_DRAWS = (random.random_bits, random.random_split, random.random_fold_in, random.raw_bits)
_CHEAP = Trait.ELEMENTWISE | Trait.MOVES_DATA | Trait.REDUCTION
_MOST_ELEMENTS = 2**22  # in one value over all steps
_ASSUMED_FREE_LENGTH = 1024


def _hoist_from_scan(b: Builder, node: Node, largest: float) -> list[Node]:
    return _without_invariant_work(b, Loop.of(node), largest).run(b)


@STEPS.on(ops.scan)
def _hoist_and_batch(b: Builder, node: Node) -> list[Node]:
    return _with_steps_batched(b, _without_invariant_work(b, Loop.of(node)))


def _hoist_from_while(b: Builder, node: Node, largest: float) -> Node | None:
    count, condition = len(node.types), node.attrs["condition"]
    before = Loop(node.inputs[:count], (), node.inputs[count:], node.attrs["body"], None)
    if (loop := _without_invariant_work(b, before, largest)) is before:
        return None
    types, taken = [x.type for x in loop.body.inputs], len(condition.inputs)
    wider = b.region(types, lambda inner, *xs: inner.inline(condition, xs[:taken]))
    return b(ops.while_loop, *loop.carries, *loop.invariants, condition=wider, body=loop.body)


def _invariants(largest: float) -> Rewrites:
    """Values of up to this many elements leave their loops."""
    rules = {ops.scan: _hoist_from_scan, ops.while_loop: _hoist_from_while}
    return Rewrites((op, functools.partial(rule, largest=largest)) for op, rule in rules.items())


INVARIANTS = _invariants(math.inf)
# Once legal, a large value such as decoded weights is better computed where it is read.
SMALL_INVARIANTS = _invariants(2**12)


def _last_of(loop: Loop, movable: set[Node]) -> list[Node]:
    """The computed values among `movable` that the rest of the body reads."""
    read = (x for node in loop.body.nodes if node not in movable for x in node.inputs)
    last = dict.fromkeys((*read, *loop.body.outputs))
    return [x for x in last if x in movable and x.op is not INPUT and not is_weights(x)]


def _cut_off(b: Builder, body: Graph, values: Sequence[Node], place: int) -> Graph:
    """These values become inputs at `place`, which cuts off the nodes that computed them."""
    cut = Graph([*body.inputs[:place], *values, *body.inputs[place:]], body.outputs)
    return b.region([x.type for x in cut.inputs], lambda inner, *xs: inner.inline(cut, xs))


def _may_leave(node: Node) -> bool:
    """What may fail or never end stays, since the loop may have no trips."""
    inside = (x for region in node.regions.values() for x in region.walk())
    return not any(x.op in (ops.error, ops.while_loop) for x in (node, *inside))


def _without_invariant_work(b: Builder, loop: Loop, largest: float = math.inf) -> Loop:
    fixed = loop.body.inputs[len(loop.carries) + len(loop.sequences) :]
    movable = set(fixed)
    for node in loop.body.nodes:
        fits = all(estimated_size(type.shape) <= largest for type in node.types)
        if fits and movable.issuperset(node.inputs) and _may_leave(node):
            movable.add(node)
    for node in reversed(loop.body.nodes):
        # A broadcast stays beside its reader, which may absorb it.
        is_read = node in loop.body.outputs or not movable.issuperset(loop.body.readers[node])
        if node.op is ops.broadcast and is_read:
            movable.discard(node)
    if not (early := _last_of(loop, movable)):
        return loop
    body = _cut_off(b, loop.body, early, len(loop.body.inputs))
    values = b.inline(Graph(fixed, early), loop.invariants)
    return replace(loop, invariants=[*loop.invariants, *values], body=body)


def _with_steps_batched(b: Builder, loop: Loop) -> list[Node]:
    chains = _key_chains(loop)
    body_inputs = loop.body.inputs
    known = [*(body_inputs[n] for n in chains), *body_inputs[len(loop.carries) :]]
    early = _early_values(loop, known)
    if not early:
        return loop.run(b)
    last_keys, key_histories = _run_alone(b, loop, chains)
    stacks = expand(
        b,
        _for_every_step,
        *key_histories,
        *loop.sequences,
        *loop.invariants,
        step=Graph(known, early),
        length=loop.length,
        mapped=len(chains) + len(loop.sequences),
    )
    body = _cut_off(b, loop.body, early, len(loop.carries) + len(loop.sequences))
    results = replace(loop, sequences=[*loop.sequences, *stacks], body=body).run(b)
    for n, key in zip(chains, last_keys):
        results[n] = key
    return results


def _for_every_step(*operands: Array, step: Graph, length: int, mapped: int) -> list[Array]:
    def one_step(*items: Array) -> list[Array]:
        return evaluate(step, [*items, *operands[mapped:]], staged=True)

    return jax.vmap(one_step, axis_size=length)(*operands[:mapped])


def _key_chains(loop: Loop) -> list[int]:
    """The carries that are keys split from themselves, as in `key, sub = split(key)`."""
    carries = loop.body.inputs[: len(loop.carries)]
    chains = []
    for n, carry in enumerate(carries):
        chain = Graph(loop.body.inputs, [loop.body.outputs[n]])
        alone = not any(chain.uses[other] for other in carries if other is not carry)
        cheap = all(map(_is_cheap, chain.nodes))
        is_key = carry.dtype == U32 and any(x.op is random.random_split for x in chain.nodes)
        if alone and cheap and is_key:
            chains.append(n)
    return chains


def _run_alone(b: Builder, loop: Loop, chains: Sequence[int]) -> tuple[list[Node], list[Node]]:
    """The last value of these carries, and the values that they enter each step with."""
    if not chains:
        return [], []
    keys = [loop.body.inputs[n] for n in chains]
    step = Graph(
        [*keys, *loop.body.inputs[len(loop.carries) :]],
        [*(loop.body.outputs[n] for n in chains), *keys],
    )
    body = b.region([x.type for x in step.inputs], lambda inner, *xs: inner.inline(step, xs))
    results = replace(loop, carries=[loop.carries[n] for n in chains], body=body).run(b)
    return results[: len(chains)], results[len(chains) :]


def _is_cheap(node: Node) -> bool:
    return node.op in (CONSTANT, PART, ops.linear, ops.matmul, *_DRAWS) or node.op.has(_CHEAP)


def _early_values(loop: Loop, known: Sequence[Node]) -> list[Node]:
    """The last values that can be computed from `known` alone, where that is real work."""
    steps = loop.length if isinstance(loop.length, int) else _ASSUMED_FREE_LENGTH
    movable = set(known)
    worthwhile: set[Node] = set()
    for node in loop.body.nodes:
        small = all(estimated_size(y.shape) * steps <= _MOST_ELEMENTS for y in node.types)
        is_stored = node.op is CONSTANT or (node.op is not ops.broadcast and is_weights(node))
        if is_stored or (_is_cheap(node) and small and movable.issuperset(node.inputs)):
            movable.add(node)
            moves_only = is_stored or node.op.has(Trait.MOVES_DATA)
            if not moves_only or worthwhile.intersection(node.inputs):
                worthwhile.add(node)
    return [x for x in _last_of(loop, movable) if x in worthwhile]
