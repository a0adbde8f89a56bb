"""Mean, variance, softmax, log-softmax and logsumexp."""

import math

from outjax import ops
from outjax.ir import Builder, Node, Op, Rewrites
from outjax.ir.sizes import is_symbolic
from outjax.ir.types import is_float
from outjax.ops.shapes import Axes
from outjax.passes.matching import inverse, real_axes, reshaped, splat, transposed
from outjax.passes.recognise.products import factors, is_about, kept_dims, reduces, squared

RULES = Rewrites()


def _free_size(node: Node) -> object:
    node = node.inputs[0] if node.op is ops.convert else node
    return node.attrs["value"] if node.op is ops.free_size else None


@RULES.on(ops.mul, ops.div)
def _mean(b: Builder, node: Node) -> Node | None:
    total, scale = kept_dims(node.inputs[0]), node.inputs[1]
    if total.op is not ops.reduce_sum or not is_float(node.dtype):
        return None
    [x], axes = total.inputs, total.attrs["axes"]
    count = math.prod(x.shape[axis] for axis in axes)
    if is_symbolic(count):
        found = node.op is ops.div and _free_size(scale) == count
    else:
        found = is_about(splat(scale), count if node.op is ops.div else 1 / count, node)
    if not found:
        return None
    deviation = squared(x)
    if deviation is not None and deviation.op is ops.sub:
        values, centre = deviation.inputs
        if reduces(centre, ops.mean, values, axes):
            return reshaped(b, b(ops.variance, values, axes=axes, two_pass=True), node.shape)
    return reshaped(b, b(ops.mean, x, axes=axes), node.shape)


@RULES.on(ops.sub)
def _one_pass_variance(b: Builder, node: Node) -> Node | None:
    """E[x²] − E[x]²."""
    second, centre = kept_dims(node.inputs[0]), squared(node.inputs[1])
    if second.op is not ops.mean or centre is None:
        return None
    x, axes = squared(second.inputs[0]), second.attrs["axes"]
    if x is not None and reduces(centre, ops.mean, x, axes):
        return reshaped(b, b(ops.variance, x, axes=axes, two_pass=False), node.shape)
    return None


def shifted_by_maximum(node: Node, axes: Axes) -> Node | None:
    """The `x` of `x - max(x)`. Without that shift JAX overflows, and a kernel would not."""
    if node.op is ops.sub and reduces(
        _unguarded(node.inputs[1]), ops.reduce_max, node.inputs[0], axes
    ):
        return node.inputs[0]
    return None


def _unguarded(shift: Node) -> Node:
    """The `m` of `where(isfinite(m), m, 0)`."""
    shift = kept_dims(shift)
    if shift.op is ops.select and shift.inputs[0].op is ops.is_finite:
        test, largest, fallback = shift.inputs
        return largest if test.inputs[0] is largest and splat(fallback) == 0 else shift
    return shift


def _along(b: Builder, op: Op, x: Node, axes: Axes) -> Node:
    """An op of one axis, applied to several merged."""
    axes = tuple(axis for axis in axes if axis in real_axes(x.shape))
    if len(axes) == 1:
        return b(op, x, axis=axes[0])
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved, others = transposed(b, x, order), x.rank - len(axes)
    rows = reshaped(b, moved, (*moved.shape[:others], math.prod(moved.shape[others:])))
    return transposed(b, reshaped(b, b(op, rows, axis=others), moved.shape), inverse(order))


def normalised_exponential(node: Node) -> tuple[Node, Axes] | None:
    """The `z` and axes of `exp(z) / sum(exp(z))`."""
    product = factors(node)
    if (product.coefficient, len(product.above), len(product.below)) != (1, 1, 1):
        return None
    [weights], [total] = product.above, product.below
    if weights.op is ops.exp and reduces(total, ops.reduce_sum, weights):
        return weights.inputs[0], kept_dims(total).attrs["axes"]
    return None


@RULES.on(ops.mul, ops.div)
def _softmax(b: Builder, node: Node) -> Node | None:
    if not is_float(node.dtype) or ops.exp not in (x.op for x in node.inputs):
        return None
    if (found := normalised_exponential(node)) and (x := shifted_by_maximum(*found)):
        return _along(b, ops.softmax, x, found[1])
    return None


@RULES.on(ops.exp)
def _softmax_from_log(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    inner = x.inputs[0] if x.op is ops.reshape else x
    if inner.op is not ops.log_softmax:
        return None
    return reshaped(b, b(ops.softmax, *inner.inputs, **inner.attrs), node.shape)


def _log_of_summed_exponentials(node: Node) -> tuple[Node, Axes] | None:
    node = kept_dims(node)
    if node.op is not ops.log or not is_float(node.dtype):
        return None
    [total] = node.inputs
    total = total.inputs[0] if total.op is ops.absolute else total
    if total.op is ops.reduce_sum and total.inputs[0].op is ops.exp:
        return total.inputs[0].inputs[0], total.attrs["axes"]
    return None


@RULES.on(ops.sub)
def _log_softmax(b: Builder, node: Node) -> Node | None:
    left, right = node.inputs
    if reduces(right, ops.logsumexp, left):
        return _along(b, ops.log_softmax, left, kept_dims(right).attrs["axes"])
    found = _log_of_summed_exponentials(right)
    if found and found[0] is left and (x := shifted_by_maximum(*found)):
        return _along(b, ops.log_softmax, x, found[1])
    return None


@RULES.on(ops.add)
def _logsumexp(b: Builder, node: Node) -> Node | None:
    for logarithm, shift in (node.inputs, node.inputs[::-1]):
        found = _log_of_summed_exponentials(logarithm)
        x = shifted_by_maximum(*found) if found else None
        if found and x and kept_dims(found[0].inputs[1]) is kept_dims(shift):
            return reshaped(b, b(ops.logsumexp, x, axes=found[1]), node.shape)
    return None
