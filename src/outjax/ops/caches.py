"""Attention over a cache of fixed size, whose cost need follow only the part that is in use."""

import jax.numpy as jnp
from jax import Array

from outjax.ir import Graph, Type, evaluate
from outjax.ir.evaluator import specialise
from outjax.ops.activations import softmax
from outjax.ops.declare import core_op, high_level_op
from outjax.ops.products import matmul


def _mixed(q: Type, offsets: Type, length: Type, k: Type, v: Type, *_: Type, **__: float) -> Type:
    return q.with_shape((*q.shape[:3], v.shape[3]))


def attend(q: Array, offsets: Array, *parts: Array, scale: float) -> Array:
    """Over keys and values that come in several pairs, which are never joined."""
    (batch, heads, queries, depth), shared = q.shape, parts[0].shape[1]
    rows = (batch, shared, heads // shared * queries)
    q = (q * scale).reshape(*rows, depth)
    scores = jnp.concatenate([matmul(q, k.swapaxes(2, 3)) for k in parts[::2]], 3)
    keys = scores.shape[3]
    if offsets.shape[1:3] != (1, 1):
        scores = scores.reshape(batch, heads, queries, keys)
    weights, start, total = softmax(scores + offsets, axis=3).reshape(*rows, keys), 0, 0
    for v in parts[1::2]:
        total += matmul(weights[..., start : start + v.shape[2]], v)
        start += v.shape[2]
    return jnp.reshape(total, (batch, heads, queries, -1))


@high_level_op(_mixed, controls=(2,))
def cached_attention(
    q: Array, offsets: Array, length: Array, k: Array, v: Array, *new: Array, scale: float
) -> Array:
    """`attention` over the `new` keys and values, if there are any, and then the cache's.

    `offsets` are added to the scores. They hide every key of the cache from the int32 `length` on.
    """
    return attend(q, offsets, *new, k, v, scale=scale)


@core_op(lambda *_, body, **__: [y.type for y in body.outputs], controls=(0,))
def with_size(value: Array, *operands: Array, body: Graph, binds: str, most: int) -> list[Array]:
    """`body`, with the free size that it `binds` at the value. Any up to `most` gives the same."""
    return evaluate(specialise(body, {binds: most}), operands)
