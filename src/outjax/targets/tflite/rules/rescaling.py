"""Depth-to-space, whose builtin takes the block from the front of the channels."""

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Trait
from outjax.ir.types import F32, I32
from outjax.passes.legalise.support import dtypes, requires
from outjax.passes.matching import reshaped, transposed
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import RULES
from outjax.targets.tflite.writer import Writer

_is_picture = dtypes(F32) & requires("channels last", lambda node: node.attrs["channels_last"])


@RULES.emits(
    ops.depth_to_space,
    when=_is_picture & requires("the block first", lambda node: node.attrs["block_first"]),
)
def _emit_depth_to_space(out: Writer, node: Node) -> Tensor:
    return out.builtin("DEPTH_TO_SPACE", node.inputs, node.type, block_size=node.attrs["block"])


def _by_its_weights(b: Builder, x: Node, order: np.ndarray) -> Node | None:
    """The channels in another order, if they come from a convolution that nothing else reads."""
    if b.is_shared(x):
        return None
    if x.op.has(Trait.ELEMENTWISE) and len(x.inputs) == 1:
        inner = _by_its_weights(b, x.inputs[0], order)
        return inner and b.remake(x, inner)
    if x.op is not ops.conv or x.attrs["groups"] > 1:
        return None
    image, *weights = x.inputs
    if any(w.op is not CONSTANT or (w.rank and b.is_shared(w)) for w in weights):
        return None
    return b.remake(x, image, *(b.constant(w.array[order]) if w.rank else w for w in weights))


@RULES.rewrites(ops.depth_to_space, when=_is_picture)
def _move_the_block_first(b: Builder, node: Node) -> Node:
    [x], area, channels = node.inputs, node.attrs["block"] ** 2, node.shape[3]
    order = np.arange(channels * area, dtype=I32).reshape(channels, area).T.ravel()
    if (shuffled := _by_its_weights(b, x, order)) is None:
        pixels = reshaped(b, x, (x.size // order.size, channels, area))
        shuffled = reshaped(b, transposed(b, pixels, (0, 2, 1)), x.shape)
    return b.remake(node, shuffled, block_first=True)
