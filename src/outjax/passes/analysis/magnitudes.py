"""Whether values are of a size at which kernels and regrouped arithmetic stay accurate."""

import numpy as np

from outjax import ops
from outjax.ir import PART, Node, Trait
from outjax.ir.types import is_float
from outjax.ops.caches import cached_attention
from outjax.passes.analysis.ranges import DEEPEST, value_range

LAYERS = (
    *(ops.einsum, ops.matmul, ops.linear, ops.conv, ops.conv_transpose, ops.attention),
    *(ops.layer_norm, ops.rms_norm, ops.group_norm, ops.lstm, ops.gru, ops.quantized_linear),
    cached_attention,
)
_MODERATE = 1e15
# What an offset of this size loses in float32 is still far below the check's tolerance.
_LARGEST_HARMLESS_OFFSET = 64
_GROW_SLOWLY = (
    *(ops.add, ops.sub, ops.mul, ops.neg, ops.absolute, ops.maximum, ops.minimum, ops.convert),
    *(ops.sqrt, ops.take, ops.max_pool, ops.avg_pool, ops.resize, ops.segment_sum),
    ops.filtered_resize,
    *(ops.dequantize, ops.quantized_lookup),
)


def is_moderate(values: np.ndarray) -> bool:
    """Far enough from overflow and underflow for factors to be combined."""
    return bool(((np.abs(values) > 1 / _MODERATE) & (np.abs(values) < _MODERATE)).all())


def has_digits_to_spare(offset: np.ndarray, scale: np.ndarray) -> bool:
    """Whether `(x + offset) * scale` may become `x * scale + offset * scale`."""
    with np.errstate(all="ignore"):
        return bool((np.abs(offset * scale) <= _LARGEST_HARMLESS_OFFSET).all())


def follows_layer(node: Node, depth: int = 0) -> bool:
    """Whether a sum of products went into the value, so that its last bits are anyone's guess."""
    if "layered" not in node.facts:
        if depth > DEEPEST:
            return False
        inherited = (follows_layer(x, depth + 1) for x in node.data_inputs)
        node.facts["layered"] = node.op in LAYERS or any(inherited)
    return node.facts["layered"]


def is_tame(node: Node, depth: int = 0) -> bool:
    """Whether the value is bounded, or is a network's activation.

    That a layer's outputs are finite and far from overflow is assumed, not proved: it is the
    exception that docs/numerics.md makes for networks. An input or a mask's fill is not tame.
    """
    if "tame" not in node.facts:
        if depth > DEEPEST:
            return False
        node.facts["tame"] = _is_tame(node, depth + 1)
    return node.facts["tame"]


def _is_part_of_variance(node: Node) -> bool:
    """The mean of squares or the square of a mean, as in a norm whose definition is written out."""
    return len({*node.inputs}) == 1 and {node.op, node.inputs[0].op} == {ops.mean, ops.mul}


def _is_tame(node: Node, depth: int) -> bool:
    op = node.inputs[0].op if node.op is PART else node.op
    if op in LAYERS or _is_part_of_variance(node) or not is_float(node.dtype):
        return True
    if max(map(abs, value_range(node))) < _MODERATE:
        return True
    is_activation = op.has(Trait.HIGH_LEVEL) and op.has(Trait.ELEMENTWISE)
    follows = is_activation or op in _GROW_SLOWLY or op.has(Trait.MOVES_DATA | Trait.REDUCTION)
    return follows and node.op is not PART and all(is_tame(x, depth) for x in node.data_inputs)
