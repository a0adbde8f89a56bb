"""Anti-aliased resizing, and depth-to-space."""

from outjax import ops
from outjax.ir import Node
from outjax.ir.sizes import surely_le
from outjax.ir.types import F32
from outjax.passes.legalise.support import dtypes, requires
from outjax.targets.onnx.rules.table import RULES, SINCE_OPSET, is_single
from outjax.targets.onnx.writer import Writer


def _picture(node: Node) -> tuple[int, ...] | None:
    """The four axes, of which one may be new, as which the kernel takes the operand."""
    changed = {n - node.rank for n in range(node.rank) if node.shape[n] != node.inputs[0].shape[n]}
    planar = node.rank <= 4 and (changed <= {-2, -1} or changed <= {-3, -2})
    has_pixels = all(surely_le(1, n) for n in (*node.shape, *node.inputs[0].shape))
    return tuple(range(4 - node.rank)) if planar and has_pixels else None


@SINCE_OPSET[18].emits(
    ops.filtered_resize,
    when=dtypes(F32) & requires("two spatial axes", lambda node: _picture(node) is not None),
)
def _emit_filtered_resize(out: Writer, node: Node) -> str:
    [x], added = node.inputs, _picture(node) or ()
    y = out(
        "Resize",
        out("Unsqueeze", x, out.ints(added)) if added else x,
        *("", "", out.ints((*[1] * len(added), *node.shape))),
        mode=node.attrs["method"],
        antialias=1,
        exclude_outside=1,
        cubic_coeff_a=-0.5,
    )
    return out("Squeeze", y, out.ints(added)) if added else y


@RULES.emits(
    ops.depth_to_space,
    when=is_single & requires("channels first", lambda node: not node.attrs["channels_last"]),
)
def _emit_depth_to_space(out: Writer, node: Node) -> str:
    mode = "DCR" if node.attrs["block_first"] else "CRD"
    return out("DepthToSpace", *node.inputs, blocksize=node.attrs["block"], mode=mode)
