"""Attributes and operators that later opsets dropped."""

import functools
from dataclasses import replace
from typing import Any

import jax
import onnx
from jax import Array

from outjax.loading import shapes
from outjax.loading.graphs import Rule
from outjax.loading.values import Value, to_jax
from outjax.targets.onnx.loader.table import RULES

# Hints to runtimes, and choices that the operands or the outputs settle too.
_IDLE = ("consumed_inputs", "is_test", "output_sequence", "broadcast")


def _aligned(rule: Rule, axis: int, x: Value, y: Value) -> Value:
    """Before NumPy's broadcasting, the second operand began at a stated axis of the first."""
    trailing = x.ndim - range(x.ndim)[axis] - y.ndim if y.size > 1 else 0
    return rule.function(x, y.reshape(y.shape + (1,) * trailing))


def upgraded(
    name: str, rule: Rule, attributes: dict[str, Any], opset: int
) -> tuple[Rule, dict[str, Any]]:
    """An operator of opset 6 or earlier, in terms of today's rule."""
    if opset > 6:
        return rule, attributes
    kept = {key: value for key, value in attributes.items() if key not in _IDLE}
    if name == "PRelu" or ("axis" in kept and not rule.takes("axis")):
        axis = kept.pop("axis", 1)
        if attributes.get("broadcast", name == "PRelu"):
            rule = replace(rule, function=functools.partial(_aligned, rule, axis))
    if name == "Concat":
        kept.setdefault("axis", 1)
    if name == "Pad" and "paddings" in kept:
        kept["pads"] = kept.pop("paddings")
    if name == "Cast" and isinstance(kept.get("to"), str):
        kept["to"] = dict(onnx.TensorProto.DataType.items()).get(kept["to"], 0)
    return rule, kept


RULES["Affine"] = Rule(lambda x, *, alpha=1.0, beta=0.0: alpha * x + beta)
RULES["ScaledTanh"] = Rule(lambda x, *, alpha=1.0, beta=1.0: alpha * jax.numpy.tanh(beta * x))
RULES["ParametricSoftplus"] = Rule(
    lambda x, *, alpha=1.0, beta=1.0: alpha * jax.nn.softplus(beta * x)
)


@RULES.add("ImageScaler")
def _load_image_scaler(x: Array, *, scale: float = 1.0, bias: Any = (0.0,)) -> Array:
    return scale * x + jax.numpy.asarray(bias, x.dtype)[:, None, None]


@RULES.add("Crop")
def _load_crop(x: Array, *, border: list[int], scale: Any = None) -> Array:
    left, top, right, bottom = border
    ends = (top + scale[0], left + scale[1]) if scale else (x.shape[2] - bottom, x.shape[3] - right)
    return to_jax(shapes.slice_axis(shapes.slice_axis(x, 2, top, ends[0]), 3, left, ends[1]))
