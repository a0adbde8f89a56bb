"""Layer, RMS and group normalisation. `layers` adds the scale and bias that follow them."""

import itertools
import math

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites, Shape
from outjax.ir.sizes import is_static
from outjax.ir.types import is_float
from outjax.passes.matching import carried_shape, real_axes, regroup, reshaped, splat, without_units
from outjax.passes.recognise.products import Product, factors, kept_dims, reduces, squared

RULES = Rewrites()


def _under_root(factor: Node, is_above: bool) -> tuple[Node, float] | None:
    """The `s` and `epsilon` of a factor that divides by `sqrt(s + epsilon)`."""
    factor = kept_dims(factor)
    exponent = {ops.rsqrt: -0.5, ops.sqrt: 0.5}.get(factor.op)
    exponent = splat(factor.inputs[1]) if factor.op is ops.power else exponent
    if exponent != (-0.5 if is_above else 0.5):
        return None
    total = factor.inputs[0]
    if total.op is ops.add and (epsilon := splat(total.inputs[1])) is not None:
        return (total.inputs[0], epsilon) if epsilon > 0 else None
    return total, 0.0


@RULES.on(ops.mul, ops.div)
def _normalisation(b: Builder, node: Node) -> Node | None:
    if not is_float(node.dtype):
        return None
    product = factors(node)
    for is_above, side in ((True, product.above), (False, product.below)):
        for factor in side:
            root = _under_root(factor, is_above)
            found = root and _normalised(b, product.above, *root)
            if found and found[0].shape == node.shape:
                values, normalised = found
                rest = factors(node, whole=[values])
                if values in rest.above and factor in (rest.above if is_above else rest.below):
                    rest.above.remove(values)
                    (rest.above if is_above else rest.below).remove(factor)
                    return _times(b, normalised, rest)
    return None


def _times(b: Builder, x: Node, product: Product) -> Node:
    for op, side in ((ops.mul, product.above), (ops.div, product.below)):
        for factor in side:
            x = b(op, x, reshaped(b, factor, product.shapes.get(factor, factor.shape)))
    return b(ops.mul, x, product.coefficient)


@RULES.on(ops.add)
def _multiplied_out(b: Builder, node: Node) -> Node | None:
    """`x * s + (shift - mean * s)`, as a batch norm is often written, with statistics of `x`."""
    for scaled, offset in (node.inputs, node.inputs[::-1]):
        if (
            scaled.op is not ops.mul
            or offset.op is not ops.sub
            or offset.inputs[1].op is not ops.mul
        ):
            continue
        shift, moved = offset.inputs
        for (x, scale), (centre, same) in itertools.product(
            (scaled.inputs, scaled.inputs[::-1]), (moved.inputs, moved.inputs[::-1])
        ):
            if scale is same and reduces(centre, ops.mean, x):
                centred = b(ops.mul, b(ops.sub, x, centre), scale)
                if centred.op is ops.mul and (norm := _normalisation(b, centred)):
                    return b(ops.add, norm, shift)
    return None


def _normalised(
    b: Builder, above: list[Node], spread: Node, epsilon: float
) -> tuple[Node, Node] | None:
    """The factor that is divided by the root of `spread`, and the op that does so."""
    spread = kept_dims(spread)
    if spread.op is ops.mean and (x := squared(spread.inputs[0])):
        return x, b(ops.rms_norm, x, 1, axes=spread.attrs["axes"], epsilon=epsilon)
    variance = _before_repeat(spread)
    if variance.op is not ops.variance:
        return None
    [source], attrs = variance.inputs, {**variance.attrs, "epsilon": epsilon}
    for deviation in (x for x in above if x.op is ops.sub):
        x, centre = deviation.inputs
        if not reduces(_before_repeat(centre), ops.mean, source, attrs["axes"]):
            continue
        if x is source and spread is variance and kept_dims(centre).op is ops.mean:
            is_instance_norm = x.rank > 3 and attrs["axes"] == tuple(range(1, x.rank - 1))
            grouped = _as_group_norm(b, x, x.shape, **attrs) if is_instance_norm else None
            return deviation, grouped or b(ops.layer_norm, x, 1, 0, **attrs)
        # Flax takes statistics of the array split into groups, and repeats them for each channel.
        repeats = all(_repeats_over_last_axis(s, source, x) for s in (centre, spread))
        if repeats and source.op is ops.reshape and source is reshaped(b, x, source.shape):
            grouped = _as_group_norm(b, x, source.shape, **attrs)
            return (deviation, grouped) if grouped else None
    return None


def _before_repeat(node: Node) -> Node:
    while node.op in (ops.reshape, ops.broadcast):
        node = node.inputs[0]
    return node


def _repeats_over_last_axis(repeated: Node, grouped: Node, x: Node) -> bool:
    """Whether `repeated` is a statistic of `[..., groups, size]`, spread over `[..., channels]`."""
    statistic = _before_repeat(repeated)
    if repeated.op is not ops.reshape or repeated.inputs[0].op is not ops.broadcast:
        return False
    expanded = repeated.inputs[0]
    [small] = expanded.inputs
    return (
        grouped.shape[:-2] == x.shape[:-1]
        and repeated.shape == (*statistic.shape[:-2], x.shape[-1])
        and statistic in (small, *(small.inputs if small.op is ops.reshape else ()))
        and without_units(small.shape) == without_units(statistic.shape)
        and expanded.shape == (*small.shape[:-1], grouped.shape[-1])
        and small.shape[-1] == 1
    )


def _as_group_norm(
    b: Builder, x: Node, split: Shape, *, axes: tuple[int, ...], **attrs: object
) -> Node | None:
    """A layer norm over `axes` of `x` reshaped to `split`, if that splits channels into groups."""
    kept = [axis for axis in real_axes(split) if axis not in axes]
    runs = regroup(x.shape, split)
    if not kept or runs is None or not is_static([split[kept[-1]]]):
        return None
    *batch, group_axis = kept
    old, new = next(run for run in runs if group_axis in run[1])
    channel_axis, groups = old[0], split[group_axis]
    if (
        new[0] != group_axis
        or not is_static([x.shape[channel_axis]])
        or x.shape[channel_axis] % groups
    ):
        return None
    count = math.prod(split[axis] for axis in batch)
    start = next((n for n in range(channel_axis, -1, -1) if math.prod(x.shape[:n]) == count), None)
    last = start != channel_axis
    in_front = batch == real_axes(split)[: len(batch)]
    if start is None or not in_front or (last and channel_axis != x.rank - 1):
        return None
    image = reshaped(b, x, (count, *x.shape[start:]))
    result = b(ops.group_norm, image, 1, 0, groups=groups, channels_last=last, **attrs)
    return reshaped(b, result, x.shape)


@RULES.on(ops.reshape)
def _group_norm_by_reshaping(b: Builder, node: Node) -> Node | None:
    [norm] = node.inputs
    if norm.op in (ops.mul, ops.add) and norm.inputs[1].op is CONSTANT:
        # Keras scales and shifts before it joins the groups again.
        inner, parameter = norm.inputs
        shape = carried_shape(parameter.shape, norm.shape, node.shape)
        joined = reshaped(b, inner, node.shape) if shape and inner.shape == norm.shape else inner
        found = joined.op is ops.reshape and _group_norm_by_reshaping(b, joined)
        return b(norm.op, found, reshaped(b, parameter, shape)) if found and shape else None
    if norm.op is not ops.layer_norm or [splat(x) for x in norm.inputs[1:]] != [1, 0]:
        return None
    split = norm.inputs[0]
    if split.op is not ops.reshape or without_units(split.inputs[0].shape) != without_units(
        node.shape
    ):
        return None
    of_each_head = norm.attrs["axes"] == (split.rank - 1,) and split.shape[:-2] == node.shape[:-1]
    if node.rank < 3 or of_each_head:
        return None
    return _as_group_norm(b, reshaped(b, split, node.shape), split.shape, **norm.attrs)
