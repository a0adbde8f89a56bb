"""Activation functions, fused into the operator before them where it has a place for one."""

from outjax import ops
from outjax.ir import Node
from outjax.passes.legalise.support import requires
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import RULES, emit_as, floats
from outjax.targets.tflite.writer import Writer

_FUSES_ACTIVATION = {
    *("ADD", "SUB", "MUL", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"),
}


def activated(out: Writer, x: Node, activation: str) -> Tensor | None:
    """The operator that gives `x`, written again with the activation, if it can take one."""
    producer = out.own_producer(x)
    if producer and producer.name == "RESHAPE":  # as round a convolution with one axis
        producer = out.own_producer(x, producer.operands[0])
    if not producer or producer.name not in _FUSES_ACTIVATION:
        return None
    if "fused_activation_function" in producer.options:
        return None
    options = {**producer.options, "fused_activation_function": activation}
    fused = out.builtin(producer.name, producer.inputs, producer.outputs[0].type, **options)
    return out.reshape(fused, x.shape)


@RULES.emits(ops.relu, ops.relu6, when=floats)
def _emit_relu(out: Writer, node: Node) -> Tensor:
    name = node.op.name.upper()
    return activated(out, node.inputs[0], name) or out.elementwise(name, *node.inputs)


emit_as({ops.hard_swish: "HARD_SWISH"}, floats)
emit_as({ops.elu: "ELU"}, floats & requires("alpha 1", lambda node: node.attrs["alpha"] == 1))


@RULES.emits(ops.gelu, when=floats)
def _emit_gelu(out: Writer, node: Node) -> Tensor:
    return out.elementwise("GELU", *node.inputs, approximate=node.attrs["approximate"])


@RULES.emits(ops.leaky_relu, when=floats & requires("a slope", lambda node: node.attrs["slope"]))
def _emit_leaky_relu(out: Writer, node: Node) -> Tensor:
    return out.elementwise("LEAKY_RELU", *node.inputs, alpha=node.attrs["slope"])


@RULES.emits(ops.elu, when=floats)
def _emit_elu(out: Writer, node: Node) -> Tensor:
    [x] = node.inputs
    below = out.elementwise("ELU", out.elementwise("MINIMUM", 0, x))
    scaled = out.elementwise("MUL", below, node.attrs["alpha"])
    return out.elementwise("ADD", out.elementwise("RELU", x), scaled)


@RULES.emits(ops.softplus, when=floats)
def _emit_softplus(out: Writer, node: Node) -> Tensor:
    """max(x, 0) + log1p(exp(-|x|)). LOG is coarse near 1, so log1p(e) is 2 atanh(e / (e + 2))."""
    [x] = node.inputs
    small = out.elementwise("EXP", out.elementwise("MUL", out.elementwise("ABS", x), -1))
    ratio = out.elementwise("DIV", small, out.elementwise("ADD", small, 2))
    square = out.elementwise("SQUARE", ratio)
    series: Tensor | float = 2 / 11
    for power in (9, 7, 5, 3, 1):
        series = out.elementwise("ADD", out.elementwise("MUL", square, series), 2 / power)
    return out.elementwise("ADD", out.elementwise("RELU", x), out.elementwise("MUL", ratio, series))


@RULES.emits(ops.softmax, ops.log_softmax, when=floats)
def _emit_softmax(out: Writer, node: Node) -> Tensor:
    """The kernels work on the last axis."""
    order = list(range(node.rank))
    order[node.attrs["axis"]], order[-1] = order[-1], order[node.attrs["axis"]]
    options = {"beta": 1.0} if node.op is ops.softmax else {}
    swapped = out.transpose(node.inputs[0], order)
    return out.transpose(out.elementwise(node.op.name.upper(), swapped, **options), order)
