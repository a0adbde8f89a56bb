"""Moving transposes, and reshapes of unit axes, towards the outputs, where they meet and cancel."""

import string

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites, Trait
from outjax.ir.sizes import surely_le
from outjax.ops.products import split_spec
from outjax.passes.matching import (
    carried_shape,
    inverse,
    is_constant,
    is_unit_reshape,
    real_axes,
    reorders,
    reshaped,
    transposed,
    without_units,
)
from outjax.passes.simplify.movement import broadcast_after_reshape

RULES = Rewrites([(ops.reshape, broadcast_after_reshape)])
_PER_AXIS = ("starts", "sizes", "strides", "padding", "shape")


def _is_smaller(x: Node, node: Node) -> bool:
    return len(real_axes(x.shape)) < len(real_axes(node.shape))


def _untransposes_freely(b: Builder, x: Node, back: tuple[int, ...]) -> bool:
    if is_constant(x) or x.op is ops.transpose or not x.rank or not reorders(x.shape, back):
        return True
    return b.exists(ops.transpose, x, order=back)


def _through(b: Builder, node: Node, order: tuple[int, ...]) -> Node:
    """`node`, computed before the transpose `order` instead of after it."""
    back, attrs = inverse(order), dict(node.attrs)
    if "axis" in attrs:
        attrs["axis"] = order[attrs["axis"]]
    if "axes" in attrs:
        attrs["axes"] = tuple(sorted(order[axis] for axis in attrs["axes"]))
    for name in attrs.keys() & _PER_AXIS:
        attrs[name] = tuple(attrs[name][axis] for axis in back)
    moved = b.make(node.op, [transposed(b, x, back) for x in node.inputs], attrs)
    return transposed(b, moved, order)


@RULES.on(Trait.ELEMENTWISE, ops.concat)
def _transpose_through_several(b: Builder, node: Node) -> Node | None:
    for lead in node.inputs:
        if lead.op is not ops.transpose:
            continue
        order = lead.attrs["order"]
        others = [x for x in node.inputs if x is not lead and x.rank]
        if _is_smaller(lead, node) and node.op is not ops.concat:
            sinks = all(is_constant(x) or x.attrs.get("order") == order for x in others)
        else:
            back = inverse(order)
            sinks = all(_is_smaller(x, lead) or _untransposes_freely(b, x, back) for x in others)
            # Reusing a transpose pays for a skip round a convolution. In `x + x.T` it adds one.
            sinks = sinks and not any(_adds_a_transpose(b, lead, x) for x in others)
        if sinks:
            return _through(b, node, order)
    return None


def _adds_a_transpose(b: Builder, lead: Node, other: Node) -> bool:
    is_cheap = other.op is ops.transpose or is_constant(other) or _is_smaller(other, lead)
    return not is_cheap and not _follows_layout_op(lead.inputs[0])


def _follows_layout_op(node: Node) -> bool:
    while node.op.has(Trait.ELEMENTWISE):
        node = max(node.inputs, key=lambda x: (len(real_axes(x.shape)), x.op is not ops.transpose))
    return "channels_last" in node.attrs


@RULES.on(Trait.REDUCTION, Trait.ALONG_AXES, ops.strided_slice, ops.pad)
@RULES.on(ops.resize, ops.filtered_resize)
def _transpose_through_one(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if x.op is not ops.transpose or node.type is None:
        return None
    order = x.attrs["order"]
    # Runtimes have norm kernels for the last axes only.
    is_norm = node.op in (ops.layer_norm, ops.rms_norm)
    if is_norm and node.attrs["axes"] == (node.rank - 1,) != order[-1:]:
        return None
    return _through(b, node, order)


@RULES.on(ops.reshape)
def _transpose_through_reshape(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if x.op is not ops.transpose or not is_unit_reshape(node):
        return None
    order, [source] = x.attrs["order"], x.inputs
    place = dict(zip(real_axes(node.shape), (order[axis] for axis in real_axes(x.shape))))
    # Axes of length 1 stay where they are, and the others fill the places left.
    slots = real_axes(node.shape)
    filled = dict(zip(slots, sorted(place, key=place.__getitem__)))
    back = [filled.get(axis, axis) for axis in range(node.rank)]
    if node.rank == source.rank:
        return transposed(b, source, _completed(place, source.rank))
    return transposed(b, reshaped(b, source, [node.shape[axis] for axis in back]), inverse(back))


def _completed(place: dict[int, int], rank: int) -> list[int]:
    spare = iter(axis for axis in range(rank) if axis not in place.values())
    return [place[axis] if axis in place else next(spare) for axis in range(rank)]


@RULES.on(Trait.ELEMENTWISE)
def _reshape_through_elementwise(b: Builder, node: Node) -> Node | None:
    lead = next((x for x in node.inputs if x.shape == node.shape and is_unit_reshape(x)), None)
    if lead is None:
        return None
    if not all(
        x.op in (ops.reshape, CONSTANT) or _is_smaller(x, node) for x in node.inputs if x.rank
    ):
        return None
    shapes = [carried_shape(x.shape, node.shape, lead.inputs[0].shape) for x in node.inputs]
    inputs = [reshaped(b, x, shape) for x, shape in zip(node.inputs, shapes) if shape is not None]
    return reshaped(b, b.remake(node, *inputs), node.shape) if None not in shapes else None


@RULES.on(Trait.REDUCTION, ops.softmax, ops.log_softmax)
def _reshape_through_axes(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if not is_unit_reshape(x):
        return None
    source_axis = dict(zip(real_axes(x.shape), real_axes(x.inputs[0].shape)))
    axes = node.attrs.get("axes") or (node.attrs["axis"],)
    moved = tuple(source_axis[axis] for axis in axes if axis in source_axis)
    if not moved:
        return None
    attrs = {"axes": moved} if "axes" in node.attrs else {"axis": moved[0]}
    return reshaped(b, b.remake(node, x.inputs[0], **attrs), node.shape)


@RULES.on(ops.resize, ops.filtered_resize)
def _resize_at_once(b: Builder, node: Node) -> Node | None:
    """JAX resizes one axis at a time, and runtimes all at once."""
    [x] = node.inputs
    first = x.inputs[0] if is_unit_reshape(x) else x
    resizes = first.op in (ops.resize, ops.filtered_resize)
    if not resizes or first.attrs["method"] != node.attrs["method"]:
        return None
    op = ops.resize if first.op is node.op is ops.resize else ops.filtered_resize
    # Where an axis grows, the filter is plain interpolation.
    if not all(
        y.op is op or all(map(surely_le, y.inputs[0].shape, y.shape)) for y in (first, node)
    ):
        return None
    if real_axes(x.shape) != real_axes(node.shape):
        return None
    lengths = dict(zip(real_axes(first.shape), without_units(node.shape)))
    shape = tuple(lengths.get(axis, 1) for axis in range(first.rank))
    if all(between in ends for between, *ends in zip(first.shape, first.inputs[0].shape, shape)):
        return reshaped(
            b, b(op, *first.inputs, shape=shape, method=first.attrs["method"]), node.shape
        )
    return None


def make_einsum(b: Builder, x: Node, y: Node, left: str, right: str, result: str) -> Node:
    """With labels renamed in order of appearance, so that equal products are identical."""
    names = dict(zip(dict.fromkeys(left + right), string.ascii_letters))
    return b(ops.einsum, x, y, spec=f"{left},{right}->{result}".translate(str.maketrans(names)))


@RULES.on(ops.einsum)
def _absorb_transposes(b: Builder, node: Node) -> Node:
    *terms, result = split_spec(node.attrs["spec"])
    operands = list(node.inputs)
    for side, x in enumerate(node.inputs):
        if x.op is ops.transpose:
            operands[side] = x.inputs[0]
            terms[side] = "".join(terms[side][axis] for axis in inverse(x.attrs["order"]))
    return make_einsum(b, operands[0], operands[1], terms[0], terms[1], result)
