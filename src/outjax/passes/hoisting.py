"""Drawing a scan's random numbers for all steps at once.

One draw is over a hundred small ops, and an interpreting runtime pays for each op, not for each
number. Draws seldom depend on the state of the loop, so they can be made before it.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
from jax import Array

from outjax import ops
from outjax.frontend import expand
from outjax.ir import CONSTANT, PART, Builder, Graph, Node, Trait, evaluate
from outjax.ir.sizes import is_static
from outjax.ops.definitions import random
from outjax.passes.simplify.control import Loop

_DRAWS = (random.random_bits, random.random_split, random.random_fold_in, random.raw_bits)
_CHEAP = Trait.ELEMENTWISE | Trait.MOVES_DATA | Trait.REDUCTION
_MOST_ELEMENTS = 2**20  # in one value over all steps
_ASSUMED_FREE_LENGTH = 1024


def hoist_draws(b: Builder, node: Node) -> list[Node] | None:
    """A rule to visit each node with."""
    if node.op is not ops.scan or not any(x.op in _DRAWS for x in node.attrs["body"].nodes):
        return None
    loop = Loop.of(node)
    chains = _key_chains(loop)
    body_inputs = loop.body.inputs
    known = [*(body_inputs[n] for n in chains), *body_inputs[len(loop.carries) :]]
    early = _early_values(loop, known)
    if not early:
        return None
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
    # The early values become inputs, which cuts off the nodes that computed them.
    end = len(loop.carries) + len(loop.sequences)
    cut = Graph([*body_inputs[:end], *early, *body_inputs[end:]], loop.body.outputs)
    body = b.region([x.type for x in cut.inputs], lambda inner, *xs: inner.inline(cut, xs))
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
        if alone and cheap and any(x.op is random.random_split for x in chain.nodes):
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
    return node.op in (CONSTANT, PART, *_DRAWS) or node.op.has(_CHEAP)


def _early_values(loop: Loop, known: Sequence[Node]) -> list[Node]:
    """The last values on the way from a draw that can be computed from `known` alone."""
    steps = loop.length if isinstance(loop.length, int) else _ASSUMED_FREE_LENGTH
    movable, drawn = set(known), set()
    for node in loop.body.nodes:
        small = all(is_static(y.shape) and y.size * steps <= _MOST_ELEMENTS for y in node.types)
        if _is_cheap(node) and small and movable.issuperset(node.inputs):
            movable.add(node)
            if node.op in _DRAWS or drawn.intersection(node.inputs):
                drawn.add(node)
    read = (x for node in loop.body.nodes if node not in movable for x in node.inputs)
    return [x for x in dict.fromkeys((*read, *loop.body.outputs)) if x in drawn]
