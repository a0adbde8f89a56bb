"""What a file may hold at each opset, and the lowest opset for what it does hold."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from outjax import ops
from outjax.ir import Graph, Node
from outjax.ir.types import F32, F64, I8, I16, I32, I64, U8, U16, U32, U64
from outjax.passes.legalise import substitutes
from outjax.passes.legalise.bit_arithmetic import add_bit_arithmetic
from outjax.passes.legalise.dense_scatter import dense_scatter
from outjax.passes.legalise.support import Support, dtypes
from outjax.targets.onnx.rules import support_at
from outjax.targets.onnx.rules.table import OPSETS

# The first release of ONNX Runtime that reads each opset.
_FIRST_RUNTIME = {
    14: "1.8",
    15: "1.9",
    16: "1.11",
    17: "1.13",
    18: "1.14",
    19: "1.15",
    20: "1.17",
    21: "1.18",
    22: "1.21",
    23: "1.23",
}
_NEWEST_OF_1_19 = 21
_NEWEST_BY_DEFAULT = 23
# ONNX Runtime runs their definitions as fast, so they are not worth a higher opset.
_NO_FASTER = (ops.hard_swish, ops.mish)

DENSE_SCATTER = dense_scatter(1 << 22)
_SHORT = (I8, I16, U8, U16)
_LATER_KERNELS = {
    (ops.add, ops.sub, ops.mul, ops.div, ops.eq, ops.lt, ops.le): (*_SHORT, U32, U64),
    (ops.maximum, ops.minimum): (I8, U8),
    (ops.neg,): (I16,),
    (ops.select,): (I8, U32),
    (ops.shift_left, ops.shift_right_logical): (U16,),
    (ops.argmin,): (I8, U8),
    (ops.bit_xor,): (U32,),  # not later, but in Threefry it would cost two casts
}


def _cosine(x: Array) -> Array:
    return 1 - 2 * jnp.square(jnp.sin(x / 2))


def _keep_to_kernels_of_1_19(support: Support) -> None:
    for withheld, later in _LATER_KERNELS.items():
        support.withholds(*withheld, when=dtypes(*later))
    support.substitutes(substitutes.position_of_extreme, ops.argmax, ops.argmin, when=dtypes(I64))
    support.substitutes(substitutes.reduce_in_pairs, ops.reduce_prod, when=dtypes(F64))
    support.substitutes(_cosine, ops.cos, when=dtypes(F64))


@functools.cache
def support_for(opset: int | None) -> Support:
    """For an opset that the user chose, or by default."""
    newest = opset or _NEWEST_BY_DEFAULT
    support = Support(f"ONNX at opset {opset}" if opset else "ONNX", support_at(newest))
    if not opset:
        support.withholds(*_NO_FASTER)
    if not opset or opset <= _NEWEST_OF_1_19:
        _keep_to_kernels_of_1_19(support)
    if newest < 18:
        add_bit_arithmetic(support)
        scattered = dtypes(F32, F64, I32, I64)
        support.rewrites(ops.scatter_rows, when=scattered)(DENSE_SCATTER)
    return support


def _first_opset(node: Node, support: Support) -> int:
    if (emit := support.emitter(node)) is None:
        return OPSETS[0]  # a constant or a part
    if support_at(OPSETS[0]).emitter(node) is emit:
        return OPSETS[0]
    able = {opset: rule for opset in OPSETS if (rule := support_at(opset).emitter(node))}
    # A profile's own rule needs what the one that it replaces does.
    return min([opset for opset, rule in able.items() if rule is emit] or able or OPSETS)


def lowest_opset(graphs: Iterable[Graph], support: Support) -> tuple[int, list[str]]:
    """For legal graphs. Also gives the report's note on what raised it."""
    needs = {(_first_opset(x, support), x.op.name) for graph in graphs for x in graph.walk()}
    opset = max((since for since, _ in needs), default=OPSETS[0])
    if opset == OPSETS[0]:
        return opset, []
    names = ", ".join(sorted(name.removeprefix("onnx_") for since, name in needs if since == opset))
    note = f"Opset {opset}, for {names}, needs ONNX Runtime {_FIRST_RUNTIME[opset]} or later."
    return opset, [note + ' For older ones, pass profile="portable".' * (opset > _NEWEST_OF_1_19)]
