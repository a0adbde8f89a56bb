"""Keeping to the dtypes and ranks of the kernels in tflite-runtime 2.14, which is still pinned."""

from outjax import ops
from outjax.ir import Node, Trait
from outjax.ir.types import BOOL, F16, F32, I16, U8, U16, U32, U64
from outjax.passes.legalise.support import Support, dtypes, requires

_LATER_DTYPES = {
    ops.transpose: (U32, F16),
    ops.gather_nd: (BOOL, F16),
    ops.pad: (BOOL, F16),
    ops.dynamic_update_slice: (U8, I16, F16),
    ops.select: (U16, U64, F16),
    **dict.fromkeys((ops.strided_slice, ops.dynamic_slice, ops.concat), (F16,)),
    **dict.fromkeys((ops.reverse, ops.lookup), (F16,)),
}
_BESIDE_XNNPACK = (ops.lt, ops.le, ops.eq, ops.ne, ops.select, ops.power, ops.rem)


def _broadcasts_many_axes(node: Node) -> bool:
    """Outside XNNPACK, that ends the process."""
    is_builtin = node.op in _BESIDE_XNNPACK or node.dtype != F32
    broadcasts = node.op is ops.power or any(x.shape != node.shape for x in node.inputs)
    return node.rank > 4 and is_builtin and broadcasts


def keep_to_old_kernels(support: Support) -> None:
    for op, later in _LATER_DTYPES.items():
        support.withholds(op, when=dtypes(*later))
    elementwise = [op for op in support.emitters if op.has(Trait.ELEMENTWISE)]
    many_axes = requires("many axes", _broadcasts_many_axes)
    support.withholds(*elementwise, ops.broadcast, when=many_axes)
