"""The table of what kernels compute, and its rules for elementwise ops and moving data."""

import functools
from collections.abc import Sequence
from typing import Any

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Expr, Layout, Source, View, window
from outjax.codegen.fusion.region import Region
from outjax.codegen.machine import Machine
from outjax.codegen.maths import arithmetic
from outjax.ir import Node, Type
from outjax.ir.sizes import surely_le
from outjax.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, SIGNED, U32, U64, UNSIGNED
from outjax.passes.legalise import guards
from outjax.passes.legalise.support import Support, always, dtypes, requires
from outjax.passes.matching import replaced

_WORDS = (I32, I64, U32, U64)
NUMBERS = (*_WORDS, F32, F64)
STORED = (*SIGNED, *UNSIGNED, F16, BF16, F32, F64, BOOL)
# On longer arrays of float32, an op's definition runs in vectors and is faster than the library.
_LONGEST_IN_LIBRARY = 32

RULES: Support = Support("Generated code")
RULES.limit = requires(
    "dtypes that a kernel can store",
    lambda node: all(type.dtype in STORED for x in (node, *node.inputs) for type in x.types),
)
RULES.guards += [guards.LONG_RUNNING_SUMS]


def _emit_elementwise(region: Region, node: Node, *operands: Array) -> Array:
    broadcast = [region.broadcast(x, node.shape) for x in operands]
    if node.op in (ops.add, ops.sub) and node.dtype in (F32, F64):
        for side, (x, operand) in enumerate(zip(node.inputs, broadcast)):
            is_product = isinstance(operand, Expr) and operand.op is x.op is ops.mul
            if is_product and region.graph.uses[x] == 1 and x is not node.inputs[1 - side]:
                return _fused(node, side, operand, broadcast[1 - side])
    return Expr(node.op, broadcast, node.dtype, node.attrs)


def _fused(node: Node, side: int, product: Any, other: Array) -> Expr:
    """A product that only this sum reads is not rounded, as in XLA."""
    terms = [*product.operands, other]
    if node.op is ops.sub:
        negated = 1 if side else 2
        terms[negated] = Expr(ops.neg, [terms[negated]], node.dtype)
    return Expr(arithmetic.multiply_add, terms, node.dtype)


for _ops, _when in (
    ((ops.select, ops.convert, ops.bitcast), always),
    (arithmetic.ON_ORDERED, dtypes(*SIGNED, *UNSIGNED, F32, F64, BOOL)),
    (arithmetic.ON_BITS, dtypes(*_WORDS, BOOL)),
    (arithmetic.ON_INTEGERS, dtypes(*_WORDS)),
    (arithmetic.ON_NUMBERS, dtypes(*NUMBERS)),
    ((*arithmetic.ON_FLOATS, *arithmetic.TRANSCENDENTAL), dtypes(F32, F64)),
    ((ops.erf,), dtypes(F32)),
):
    RULES.emits(*_ops, when=_when)(_emit_elementwise)


@functools.cache
def _support(has_libm: bool, for_size: bool) -> Support:
    support = Support(RULES.name, RULES)
    if has_libm:
        is_short = requires(
            "a short array",
            lambda node: for_size or node.dtype == F64 or surely_le(node.size, _LONGEST_IN_LIBRARY),
        )
        support.emits(*arithmetic.IN_LIBRARY, when=dtypes(F32, F64) & is_short)(_emit_elementwise)
    return support


def support_for(machine: Machine) -> Support:
    return _support(machine.has_libm, machine.for_size)


@RULES.emits(ops.reshape)
def _emit_reshape(region: Region, node: Node, x: Array) -> Array:
    return region.reshaped(x, node.shape)


@RULES.emits(ops.transpose)
def _emit_transpose(region: Region, node: Node, x: Array) -> Array:
    return arrays.permute(x, node.attrs["order"])


@RULES.emits(ops.broadcast)
def _emit_broadcast(region: Region, node: Node, x: Array) -> Array:
    return region.broadcast(x, node.shape)


@RULES.emits(ops.strided_slice)
def _emit_strided_slice(region: Region, node: Node, x: Array) -> Array:
    return window(x, node.attrs["starts"], node.shape, node.attrs["strides"])


def reversed_along(x: Array, axes: Sequence[int]) -> Any:
    steps = [-1 if axis in axes else 1 for axis in range(len(x.shape))]
    return window(x, [n - 1 if step < 0 else 0 for n, step in zip(x.shape, steps)], x.shape, steps)


@RULES.emits(ops.reverse)
def _emit_reverse(region: Region, node: Node, x: Array) -> Array:
    return reversed_along(x, node.attrs["axes"])


@RULES.emits(ops.iota)
def _emit_iota(region: Region, node: Node) -> Array:
    positions = View(Source.POSITION, I32, Layout.dense(node.shape))
    return (
        positions if node.dtype == I32 else Expr(ops.convert, [positions], node.dtype, node.attrs)
    )


@RULES.emits(ops.free_size)
def _emit_free_size(region: Region, node: Node) -> Array:
    return View(Source.POSITION, node.dtype, Layout((), (), node.attrs["value"]))


@RULES.emits(ops.concat)
def _emit_concat(region: Region, node: Node, *parts: Array) -> Array:
    result, starts = region.allocate(node.type), [0] * node.rank
    for part in parts:
        region.store(window(result, starts, part.shape), part)
        starts[node.attrs["axis"]] += part.shape[node.attrs["axis"]]
    return result


def padded(region: Region, x: Array, value: Array, padding: Sequence[Any]) -> View:
    """The interior is written last, so that whatever computes it can store there directly."""
    shape = tuple(low + length + high for length, (low, high) in zip(x.shape, padding))
    result = inside = region.allocate(Type(shape, x.dtype))
    value = region.materialise(value)
    for axis, (low, high) in enumerate(padding):
        edges = [(0, low), (low + x.shape[axis], high), (low, x.shape[axis])]
        *borders, inside = (
            window(inside, [0] * axis + [start], replaced(inside.shape, axis, length))
            for start, length in edges
        )
        for border in borders:
            region.store(border, arrays.broadcast(value, border.shape))
    region.store(inside, x)
    return result


@RULES.emits(ops.pad)
def _emit_pad(region: Region, node: Node, x: Array, value: Array) -> Array:
    return padded(region, x, value, node.attrs["padding"])
