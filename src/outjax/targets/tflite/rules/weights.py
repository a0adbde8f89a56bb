"""Weights in the form that XNNPACK packs once, when the file is loaded."""

from typing import Any

import numpy as np

from outjax import ops
from outjax.ir import Data, Node, Type
from outjax.ir.types import BF16, F16, F32
from outjax.passes.legalise.support import requires
from outjax.passes.matching import constant_of
from outjax.passes.weights import Quantized
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.codes import decoded
from outjax.targets.tflite.writer import Writer


def weights_of(node: Node) -> Any:
    """The array behind a constant, also one that is broadcast, in half precision or `Quantized`."""
    if node.op is ops.dequantize:
        return Quantized.of(node)
    is_widened = node.op is ops.convert and node.data_dtype in (F16, BF16) and node.dtype == F32
    return constant_of(node.inputs[0] if is_widened else node)


constant_weights = requires("constant weights", lambda n: weights_of(n.inputs[1]) is not None)


def as_float32(out: Writer, weights: np.ndarray | Quantized) -> Tensor:
    if isinstance(weights, Quantized):
        return decoded(out, weights)
    result = Type(weights.shape, F32)
    if weights.dtype == F16:
        return out.builtin("DEQUANTIZE", [weights], result)
    # LiteRT cannot unpack bfloat16, so it is widened as the file is written.
    return Tensor(result, Data(weights))


def constant_bias(bias: Node, channels: int) -> np.ndarray:
    """What the kernel can add. `add_remaining_bias` adds the rest."""
    values = weights_of(bias)
    return np.broadcast_to(np.asarray(0 if values is None else values, F32), (channels,))


def add_remaining_bias(out: Writer, y: Tensor, bias: Node) -> Tensor:
    if weights_of(bias) is not None:
        return y
    return out.elementwise("ADD", y, out.reshape(bias, (1,) * (len(y.shape) - 1) + (bias.size,)))
