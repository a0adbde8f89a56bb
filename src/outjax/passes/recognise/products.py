"""Reading a product as its factors, however the user bracketed it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import jax.numpy as jnp

from outjax import ops
from outjax.ir import Node, Shape
from outjax.passes.matching import is_unit_reshape, splat

_MOST_FACTORS = 8


@dataclass
class Product:
    coefficient: float = 1.0
    above: list[Node] = field(default_factory=list)
    below: list[Node] = field(default_factory=list)
    # Of a factor found beneath a reshape, the shape in which it meets the others.
    shapes: dict[Node, Shape] = field(default_factory=dict)


def _is_scaled_vector(node: Node) -> bool:
    """With a batch of one a statistic is a scalar, and a weight's reshape sinks past it."""
    inner = node.inputs[0] if is_unit_reshape(node) and node.size != 1 else node
    is_product = inner is not node and inner.op in (ops.mul, ops.div)
    return is_product and any(x.size == 1 and splat(x) is None for x in inner.inputs)


def factors(node: Node, whole: Collection[Node] = ()) -> Product:
    """Nodes in `whole` are not taken apart."""
    product = Product()
    pending, budget = [(node, True)], _MOST_FACTORS
    while pending:
        x, is_above = pending.pop()
        if value := splat(x):
            product.coefficient *= value if is_above else 1 / value
        elif x.op in (ops.mul, ops.div) and x not in whole and (budget := budget - 1) > 0:
            pending += [(x.inputs[1], is_above == (x.op is ops.mul)), (x.inputs[0], is_above)]
        elif x not in whole and _is_scaled_vector(x):
            [inner] = x.inputs
            vector = max(inner.inputs, key=lambda y: y.size != 1)
            product.shapes |= {y: x.shape if y is vector else () for y in inner.inputs}
            pending += [
                (inner.inputs[1], is_above == (inner.op is ops.mul)),
                (inner.inputs[0], is_above),
            ]
            whole = {*whole, *inner.inputs}
        else:
            (product.above if is_above else product.below).append(x)
    return product


def is_about(value: object, wanted: float, like: Node) -> bool:
    """Equal but for rounding in the node's dtype."""
    tolerance = 2 * float(jnp.finfo(like.dtype).eps)
    return isinstance(value, int | float) and math.isclose(value, wanted, rel_tol=tolerance)


def kept_dims(node: Node) -> Node:
    """A reduction over all axes reaches elementwise ops as a scalar; this is the reduction."""
    return node.inputs[0] if node.op is ops.reshape and node.size == 1 else node


def squared(node: Node) -> Node | None:
    """The `x` of `x * x`, or of `abs(x) * abs(x)`."""
    if node.op is not ops.mul or node.inputs[0] is not node.inputs[1]:
        return None
    x = node.inputs[0]
    return x.inputs[0] if x.op is ops.absolute and x.inputs[0].dtype == x.dtype else x


def reduces(node: Node, op: object, x: Node, axes: tuple[int, ...] | None = None) -> bool:
    node = kept_dims(node)
    return node.op is op and node.inputs[0] is x and axes in (None, node.attrs["axes"])
