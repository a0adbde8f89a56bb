"""Matrix products, norms, attention and recurrent layers."""

import numpy as np

from outjax import ops
from outjax.ir import Node
from outjax.ir.sizes import is_static
from outjax.ir.types import F32, I32, I64, U32, U64
from outjax.passes.analysis import has_digits_to_spare, is_tame
from outjax.passes.legalise.support import dtypes, requires
from outjax.passes.matching import is_constant, real_axes, splat, unbroadcast
from outjax.targets.onnx.rules.shapes import reshape
from outjax.targets.onnx.rules.table import FLOATS, RULES, SINCE_OPSET, is_float, is_single
from outjax.targets.onnx.writer import Writer


@RULES.emits(ops.matmul, when=dtypes(I32, U32, I64, U64, *FLOATS))
def _emit_matmul(out: Writer, node: Node) -> str:
    return out("MatMul", *node.inputs)


@RULES.emits(ops.linear, when=is_float)
def _emit_linear(out: Writer, node: Node) -> str:
    x, weights, bias = node.inputs
    if splat(bias) == 0:
        return out("MatMul", x, weights)
    bias_vector = out.filled(bias, node.shape[-1:])
    if x.rank == 2:
        return out("Gemm", x, weights, bias_vector)
    return out("Add", out("MatMul", x, weights), bias_vector)


def _is_channel_norm(node: Node) -> bool:
    fixed = all(map(is_constant, node.inputs[1:]))
    return fixed and all(real_axes(x.shape) in ([], [1]) for x in node.inputs[1:])


def _may_be_multiplied_out(node: Node) -> bool:
    """The kernel computes `x * a + b`, which is not exact even where `x` is the centre."""
    x, centre, scale, bias = node.inputs
    in_network = is_tame(x) or splat(bias) != 0
    return in_network and has_digits_to_spare(unbroadcast(centre).array, unbroadcast(scale).array)


@RULES.emits(
    ops.batch_norm,
    when=is_single
    & requires("channels first", _is_channel_norm)
    & requires("digits to spare", _may_be_multiplied_out),
)
def _emit_batch_norm(out: Writer, node: Node) -> str:
    x, *parameters = node.inputs
    centre, scale, bias = (
        np.broadcast_to(unbroadcast(p).array.ravel(), x.shape[1]) for p in parameters
    )
    vectors = map(out.constant, (scale, bias, centre, np.ones_like(scale)))
    return out("BatchNormalization", x, *vectors, epsilon=0.0)


@RULES.emits(ops.softmax, ops.log_softmax, when=is_float)
def _emit_softmax(out: Writer, node: Node) -> str:
    operator = "Softmax" if node.op is ops.softmax else "LogSoftmax"
    return out(operator, *node.inputs, axis=node.attrs["axis"])


def _normalises_trailing_axes(node: Node) -> bool:
    first = node.attrs["axes"][0]
    trailing = all(n in node.attrs["axes"] or node.shape[n] == 1 for n in range(first, node.rank))
    return trailing and all(size == 1 for x in node.inputs[1:] for size in x.shape[:first])


def _parameters(out: Writer, node: Node) -> list[str]:
    """The scale and any bias, with the normalised axes' shape."""
    first, (_, scale, *bias) = node.attrs["axes"][0], node.inputs
    present = [scale, *(x for x in bias if splat(x) != 0)]
    return [out.filled(x, node.shape[first:]) for x in present]


_on_trailing_axes = is_single & requires("the last axes", _normalises_trailing_axes)


def _would_be_fused(out: Writer, norm: Node) -> bool:
    """Whether ONNX Runtime would join an Add to it, as the far slower SkipLayerNormalization."""
    x = norm.inputs[0]
    if norm.op is not ops.layer_norm or x.op is not ops.add or out.graph.uses[x] > 1:
        return False
    return all(term.rank == 3 and term.shape[1:] == x.shape[1:] for term in x.inputs)


@SINCE_OPSET[17].emits(ops.layer_norm, when=_on_trailing_axes)
@SINCE_OPSET[23].emits(ops.rms_norm, when=_on_trailing_axes)
def _emit_norm(out: Writer, node: Node) -> str:
    x = node.inputs[0]
    as_sum = out.shared.for_cpu and _would_be_fused(out, node)  # a Sum is not fused
    return out(
        "LayerNormalization" if node.op is ops.layer_norm else "RMSNormalization",
        out("Sum", *x.inputs) if as_sum else x,
        *_parameters(out, node),
        axis=node.attrs["axes"][0] - node.rank,
        epsilon=node.attrs["epsilon"],
    )


@RULES.emits(
    ops.group_norm,
    when=is_single & requires("channels first", lambda n: not n.attrs["channels_last"]),
)
def _emit_group_norm(out: Writer, node: Node) -> str:
    """Not GroupNormalization, which ONNX Runtime expands into the imprecise one-pass form."""
    (x, scale, bias), groups = node.inputs, node.attrs["groups"]
    grouped = (x.shape[0], groups, x.size // x.shape[0] // groups)
    ones, zeros = (out.constant(np.full(groups, value, x.dtype)) for value in (1, 0))
    flat = reshape(out, x, x.shape, grouped)
    y = out("InstanceNormalization", flat, ones, zeros, epsilon=node.attrs["epsilon"])
    y = reshape(out, y, grouped, x.shape)
    y = y if splat(scale) == 1 else out("Mul", y, scale)
    return y if splat(bias) == 0 else out("Add", y, bias)


@RULES.emits(
    ops.lstm,
    ops.gru,
    when=dtypes(F32)
    & requires("fixed widths", lambda n: is_static(n.inputs[1].shape))
    & requires("no mask", lambda n: n.inputs[-1].dtype == F32),
)
def _emit_recurrent(out: Writer, node: Node) -> list[str]:
    x, w, r, bias, *states = node.inputs
    first, second = out.ints([0]), out.ints([1])
    biases = out.filled(bias, bias.shape)
    attrs = {"linear_before_reset": int(not node.attrs.get("reset_first"))}
    if node.op is ops.lstm:
        biases, attrs = out("Pad", biases, out.ints([0, bias.size])), {}
    history, *last = out.several(
        node.op.name.upper(),
        1 + len(states),
        x,
        *(out("Unsqueeze", out.transposed(weights, (1, 0)), first) for weights in (w, r)),
        out("Unsqueeze", biases, first),
        "",
        *("" if splat(state) == 0 else out("Unsqueeze", state, first) for state in states),
        hidden_size=r.shape[0],
        direction="reverse" if node.attrs["reverse"] else "forward",
        **attrs,
    )
    return [*(out("Squeeze", state, first) for state in last), out("Squeeze", history, second)]
