"""The scale and bias that follow a product, a convolution or a norm, and batch normalisation."""

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites
from outjax.ir.types import is_float
from outjax.passes.matching import carried_shape, real_axes, reshaped, splat
from outjax.passes.weights import is_weights

RULES = Rewrites()
_WITH_KERNEL = (ops.linear, ops.conv, ops.conv_transpose)
_NORMS = (ops.layer_norm, ops.rms_norm, ops.group_norm)


def feature_axes(layer: Node) -> tuple[int, ...]:
    """The axes along which a layer's own scale and bias may vary."""
    if layer.op is ops.batch_norm:
        return tuple(real_axes(layer.inputs[1].shape))
    if "axes" in layer.attrs:
        return layer.attrs["axes"]
    return (layer.rank - 1 if layer.attrs.get("channels_last", True) else 1,)


def layer_and_parameter(b: Builder, node: Node, *kinds: object) -> tuple[Node, Node] | None:
    """For `layer op parameter`: a layer that nothing else reads, and its per-feature operand."""
    for outer, parameter in (node.inputs, node.inputs[::-1]):
        layer = outer.inputs[0] if outer.op is ops.reshape else outer
        if layer.op not in kinds or outer.shape != node.shape or not is_float(node.dtype):
            continue
        shape = carried_shape(parameter.shape, outer.shape, layer.shape)
        if shape is None or b.is_shared(layer) or b.is_shared(outer) or parameter is outer:
            continue
        # With a batch of one, a whole activation looks like a bias. It is not worth making one.
        is_weight = parameter.op is CONSTANT or parameter.depth <= 1
        if is_weight and set(real_axes(shape)) <= set(feature_axes(layer)):
            return layer, reshaped(b, parameter, shape)
    return None


def as_bias(b: Builder, parameter: Node) -> Node:
    return reshaped(b, parameter, (parameter.size,) if parameter.size != 1 else ())


@RULES.on(ops.matmul)
def _constant_weights(b: Builder, node: Node) -> Node | None:
    weights = node.inputs[1]
    if (
        is_weights(weights)
        and weights.op is not ops.broadcast
        and weights.rank == 2
        and is_float(node.dtype)
    ):
        return b(ops.linear, *node.inputs, 0)
    return None


@RULES.on(ops.add)
def add_to_bias(b: Builder, node: Node) -> Node | None:
    found = layer_and_parameter(b, node, *_WITH_KERNEL, ops.matmul)
    if found is None:
        return None
    layer, bias = found
    if layer.op is ops.matmul:
        is_layer = layer.inputs[1].rank == 2 and bias.rank > 0 and layer.size != bias.size
        return (
            reshaped(b, b(ops.linear, *layer.inputs, as_bias(b, bias)), node.shape)
            if is_layer
            else None
        )
    x, kernel, old = layer.inputs
    return reshaped(b, b.remake(layer, x, kernel, b(ops.add, as_bias(b, bias), old)), node.shape)


@RULES.on(ops.add)
def _norm_bias(b: Builder, node: Node) -> Node | None:
    found = layer_and_parameter(b, node, ops.layer_norm, ops.group_norm, ops.batch_norm)
    if found is None or splat(found[0].inputs[-1]) != 0:
        return None
    layer, bias = found
    return reshaped(b, b.remake(layer, *layer.inputs[:-1], bias), node.shape)


@RULES.on(ops.mul)
def _norm_scale(b: Builder, node: Node) -> Node | None:
    found = layer_and_parameter(b, node, *_NORMS, ops.batch_norm)
    if found is None:
        return None
    layer, scale = found
    inputs = list(layer.inputs)
    place = 2 if layer.op is ops.batch_norm else 1
    if any(splat(bias) != 0 for bias in inputs[place + 1 :]):
        return None
    inputs[place] = b(ops.mul, scale, inputs[place])
    return reshaped(b, b.remake(layer, *inputs), node.shape)


@RULES.on(ops.mul)
def _batch_norm(b: Builder, node: Node) -> Node | None:
    centred, scale = node.inputs
    if centred.op is not ops.sub or scale.op is not CONSTANT or not is_float(node.dtype):
        return None
    x, centre = centred.inputs
    per_channel = centre.op is CONSTANT and len(real_axes(centre.shape)) == 1
    if per_channel and scale.shape in ((), centre.shape) and x.shape == node.shape != centre.shape:
        return b(ops.batch_norm, x, centre, scale, 0)
    return None
