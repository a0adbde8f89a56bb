"""How each op is written in ONNX. Only kernels that ONNX Runtime has, and gets right, are used."""

import functools

from outjax.ops.definitions.numerics import is_negative, sign_bit
from outjax.passes.legalise.support import Support
from outjax.targets.onnx.rules import (
    attention,
    caches,
    control,
    elementwise,
    images,
    indexing,
    layers,
    masks,
    quantized,
    reductions,
    rescaling,
    shapes,
)
from outjax.targets.onnx.rules.table import BITCAST_OPSET, RULES, SINCE_OPSET

_RULE_MODULES = (
    *(attention, control, elementwise, images, indexing, layers, masks, reductions, rescaling),
    *(caches, shapes),
)
ARITHMETIC = quantized.ARITHMETIC


@functools.cache
def support_at(opset: int) -> Support:
    support = Support(f"ONNX at opset {opset}", RULES)
    for since, newer in SINCE_OPSET.items():
        if since <= opset:
            for op, emitters in newer.emitters.items():
                support.emitters[op][:0] = emitters
            for op, lowerings in newer.lowerings.items():
                support.lowerings[op][:0] = lowerings
    if opset < BITCAST_OPSET:
        support.lowers(sign_bit)(is_negative)  # a NaN's sign cannot be read at any price
    return support
