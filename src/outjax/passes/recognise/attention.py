"""Attention: a product of values with the softmax of scaled, biased and masked scores."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites
from outjax.ir.sizes import is_symbolic
from outjax.ir.types import is_float
from outjax.ops.products import split_spec
from outjax.passes.contractions import Term, only, without
from outjax.passes.matching import is_unit_reshape, real_axes, regroup, replaced, reshaped, splat
from outjax.passes.recognise.indexing import counting_axis

RULES = Rewrites()
_HIGHEST_FILL = -1e3  # a mask pushes scores far down; any other select is not one
_LOWEST_RIVAL = -1e8  # a fill this low is taken to outweigh every score


@dataclass
class Scores:
    """`where(masks, product * scale + biases, fill)`."""

    product: Node
    scale: float = 1.0
    biases: list[tuple[Node, float]] = field(default_factory=list)
    masks: list[tuple[Node, bool]] = field(default_factory=list)  # and the value that lets through
    fill: float = -math.inf


def _changes_precision(node: Node) -> bool:
    """Half-precision models take the softmax in float32. All of the attention is then done so."""
    return node.op is ops.convert and is_float(node.dtype) and is_float(node.inputs[0].dtype)


def read_scores(node: Node) -> Scores:
    """Peels off what attention allows. The `product` left is an einsum if this is attention."""
    scores = Scores(node)
    while True:
        x = scores.product
        if (scaled := _unscaled(x))[0] is not x:
            inner = scaled[0]
            scores.scale *= scaled[1]
        elif x.op is ops.select and not scores.biases:
            passes = splat(x.inputs[1]) is None
            inner, filler = x.inputs[1:] if passes else x.inputs[:0:-1]
            fill = (splat(filler) or 0) * scores.scale
            if not fill <= _HIGHEST_FILL or (scores.masks and fill != scores.fill):
                return scores
            scores.masks.append((x.inputs[0], passes))
            scores.fill = fill
        elif _changes_precision(x) and x.inputs[0].dtype.itemsize < x.dtype.itemsize:
            inner = x.inputs[0]
        elif x.op in (ops.add, ops.sub):
            swapped = x.op is ops.add and not _leads_to_product(x.inputs[0], x)
            inner, bias = x.inputs[::-1] if swapped else x.inputs
            scores.biases.append((bias, scores.scale if x.op is ops.add else -scores.scale))
        else:
            return scores
        scores.product = inner


def _leads_to_product(x: Node, like: Node) -> bool:
    while x.op in (ops.mul, ops.div, ops.add, ops.sub, ops.convert, ops.transpose):
        x = x.inputs[0]
    return x.op is ops.einsum and x.size == like.size


def _real(b: Builder, x: Node, labels: str) -> Term:
    """Without its axes of length 1, which have no role."""
    axes = real_axes(x.shape)
    return Term(reshaped(b, x, [x.shape[n] for n in axes]), "".join(labels[n] for n in axes))


def _unscaled(x: Node) -> tuple[Node, float]:
    """In 16 bits, a division by a number has not become a multiplication."""
    if x.op in (ops.mul, ops.div) and (factor := splat(x.inputs[1]) or 0) > 0:
        return x.inputs[0], factor if x.op is ops.mul else 1 / factor
    return x, 1.0


def _unrepeated(b: Builder, x: Term, label: str) -> Term:
    """Undoes a `repeat` of heads."""
    axis, node = x.labels.index(label), x.node
    expanded = node.inputs[0] if node.op is ops.reshape else node
    if expanded.op is not ops.broadcast or not expanded.inputs[0].rank:
        return x
    runs = regroup(expanded.shape, node.shape) or []
    old = next((old for old, new in runs if new == [axis]), None)
    [small] = expanded.inputs
    if not old or small.shape[old[-1]] != 1 or is_symbolic(node.shape[axis]):
        return x
    fewer = b(ops.broadcast, small, shape=replaced(expanded.shape, old[-1], 1))
    heads = node.shape[axis] // expanded.shape[old[-1]]
    return Term(reshaped(b, fewer, replaced(node.shape, axis, heads)), x.labels)


def _conjuncts(mask: Node) -> Iterator[Node]:
    if mask.op is ops.bit_and:
        for x in mask.inputs:
            yield from _conjuncts(x)
    else:
        yield mask


def _is_causal(mask: Node, query_axis: int, key_axis: int) -> bool:
    if set(real_axes(mask.shape)) != {query_axis, key_axis}:
        return False
    if mask.op is ops.transpose or is_unit_reshape(mask):
        [inner] = mask.inputs
        source = mask.attrs.get("order") or dict(zip(real_axes(mask.shape), real_axes(inner.shape)))
        return _is_causal(inner, source[query_axis], source[key_axis])
    if mask.op is CONSTANT:
        square = np.moveaxis(mask.array, (query_axis, key_axis), (0, 1)).squeeze()
        return bool((square == np.tril(np.ones_like(square))).all())
    if mask.op is not ops.le:
        return False
    sides = mask.inputs
    if all(x.op is ops.add and splat(x.inputs[1]) == 1 for x in sides):  # counted from one
        sides = tuple(x.inputs[0] for x in sides)
    return [counting_axis(x) for x in sides] == [key_axis, query_axis]


def _over_scores(b: Builder, x: Node, scores: Term, groups: list[str]) -> Node:
    """A mask or bias on the four axes. It is written out only where merged axes force that."""
    if not x.rank:
        return x
    varying = "".join(scores.labels[axis] for axis in real_axes(x.shape))
    full = "".join(group for group in groups if only(group, varying))
    shape = tuple(n if label in full else 1 for label, n in scores.lengths.items())
    return _real(b, b(ops.broadcast, x, shape=shape), scores.labels).permuted(b, *groups)


def _absorb_transpose(b: Builder, scores: Scores) -> None:
    """`vmap` over grouped heads puts one between the scaled product and a bias for each head."""
    if scores.product.op is not ops.transpose:
        return
    product, scale = _unscaled(scores.product.inputs[0])
    if product.op is ops.einsum:
        *terms, labels = split_spec(product.attrs["spec"])
        result = "".join(labels[axis] for axis in scores.product.attrs["order"])
        scores.product = b.remake(product, *product.inputs, spec=f"{','.join(terms)}->{result}")
        scores.scale *= scale


def _before_zeroing(weights: Node) -> tuple[Node, Node | None]:
    """Keras masks the weights too, which changes only the rows that are masked whole."""
    if weights.op is ops.select and splat(weights.inputs[2]) == 0 and weights.inputs[0].rank:
        return weights.inputs[1], weights.inputs[0]
    return weights, None


@RULES.on(ops.einsum)
def _attention(b: Builder, node: Node) -> Node | None:
    *terms, result = split_spec(node.attrs["spec"])
    for side in (0, 1):
        weights = node.inputs[side]
        softmax = weights.inputs[0] if is_unit_reshape(weights) else weights
        softmax = softmax.inputs[0] if _changes_precision(softmax) else softmax
        softmax, kept = _before_zeroing(softmax)
        if softmax.op is not ops.softmax:
            continue
        scores = read_scores(softmax.inputs[0])
        masks_out = scores.masks == [(kept, True)] and scores.fill <= _LOWEST_RIVAL
        if kept and (scores.biases or not masks_out):
            continue
        _absorb_transpose(b, scores)
        if scores.product.op is not ops.einsum or scores.product.shape != softmax.shape:
            continue
        # One alphabet for both products: the second's labels are renamed to the first's.
        inner = split_spec(scores.product.attrs["spec"])[2]
        names = {
            terms[side][outer]: inner[axis]
            for outer, axis in zip(real_axes(weights.shape), real_axes(softmax.shape))
        }
        table = str.maketrans({n: names.get(n, n.upper()) for n in terms[1 - side] + result})
        values = _real(
            b,
            b(ops.convert, node.inputs[1 - side], dtype=softmax.dtype),
            terms[1 - side].translate(table),
        )
        found = _assemble(b, scores, inner[softmax.attrs["axis"]], values, result.translate(table))
        if not found:
            continue
        y = found.permuted(b, *result.translate(table))
        if kept:
            sees_any = b(ops.reduce_max, kept, axes=(softmax.attrs["axis"],))
            y = b(ops.select, _real(b, sees_any, inner).permuted(b, *result.translate(table)), y, 0)
        return b(ops.convert, y, dtype=node.dtype)
    return None


def _assemble(b: Builder, scores: Scores, key: str, v: Term, result: str) -> Term | None:
    *terms, labels = split_spec(scores.product.attrs["spec"])
    operands, scales = zip(*map(_unscaled, scores.product.inputs))
    dtype = v.node.dtype
    q, k = (_real(b, b(ops.convert, x, dtype=dtype), term) for x, term in zip(operands, terms))
    q, k = (k, q) if key in q.labels else (q, k)
    shared = only(only(q.labels, labels), k.labels)
    own, depth = without(q.labels, k.labels), without(q.labels, labels)
    value_depth = without(v.labels, labels)
    if key in q.labels + result or only(k.labels, labels) != only(k.labels, shared + key):
        return None
    if set(only(v.labels, labels)) != {*shared, key} or without(shared + own, result) or not depth:
        return None

    masks = [
        part
        for mask, passes in scores.masks
        for part in _conjuncts(mask if passes else b(ops.bit_not, mask))
    ]
    # Of the queries' own axes, the one that masks follow is their position, and the rest heads.
    varying = {labels[axis] for mask in masks for axis in real_axes(mask.shape)}
    query = max(own, key=lambda n: (n in varying, is_symbolic(q.lengths[n])), default="")
    grouped = without(own, query)
    lone_batch = len(shared) == 1 and (grouped or is_symbolic(q.lengths[shared]))
    batch, head = (shared, "") if lone_batch else (shared[:-1], shared[-1:])
    if head and not grouped:
        fewer_k, fewer_v = _unrepeated(b, k, head), _unrepeated(b, v, head)
        k, v = (fewer_k, fewer_v) if fewer_k.lengths[head] == fewer_v.lengths[head] else (k, v)
    plain = [
        m for m in masks if not (query and _is_causal(m, labels.index(query), labels.index(key)))
    ]

    layout, table = [batch, head + grouped, query, key], Term(scores.product, labels)
    mask = functools.reduce(functools.partial(b, ops.bit_and), plain, b.constant(True))
    biases = [b(ops.mul, b(ops.convert, bias, dtype=dtype), scale) for bias, scale in scores.biases]
    bias = functools.reduce(functools.partial(b, ops.add), biases, b.constant(0, dtype))
    mixed = b(
        ops.attention,
        q.permuted(b, batch, head + grouped, query, depth),
        k.permuted(b, batch, head, key, depth),
        v.permuted(b, batch, head, key, value_depth),
        _over_scores(b, bias, table, layout),
        _over_scores(b, mask, table, layout),
        scale=scores.scale * math.prod(scales),
        # With no bias to rival it, a fill like -1e9 acts as any lower one does.
        fill=min(scores.fill, -1e30)
        if scores.fill <= _LOWEST_RIVAL and not biases
        else scores.fill,
        causal=len(plain) < len(masks),
    )
    order, lengths = batch + head + grouped + query + value_depth, v.lengths | q.lengths
    return Term(reshaped(b, mixed, [lengths[label] for label in order]), order)
