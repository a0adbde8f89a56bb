"""Arrays of PRNG keys passing through primitives that know nothing of their two words."""

from typing import Any

from outjax import ops
from outjax.frontend.importer import Importer, is_key, rule
from outjax.ir import Node


def _word(b: Importer, keys: Node, index: int) -> Node:
    shape = keys.shape[:-1]
    starts, strides = (*[0] * len(shape), index), (1,) * keys.rank
    column = b(ops.strided_slice, keys, starts=starts, sizes=(*shape, 1), strides=strides)
    return b(ops.reshape, column, shape=shape)


@rule("each word of a key")
def _import_each_word_of_a_key(b: Importer, *operands: Node, **_: Any) -> list[Node]:
    eqn, results = b.eqn, b.results
    gives_keys = is_key(eqn.outvars[0].aval)
    if gives_keys:
        b.results = [result.with_shape(result.shape[:-1]) for result in results]
    words = []
    for index in range(2):
        inputs = [
            _word(b, x, index) if is_key(var.aval) else x for x, var in zip(operands, eqn.invars)
        ]
        word = b.translate(inputs)
        words.append([word] if isinstance(word, Node) else word)
    if not gives_keys:
        return [b(ops.bit_and if eqn.primitive.name == "eq" else ops.bit_or, *words[0], *words[1])]
    return [
        b(ops.concat, *(b(ops.reshape, w, shape=(*w.shape, 1)) for w in pair), axis=pair[0].rank)
        for pair in zip(*words)
    ]
