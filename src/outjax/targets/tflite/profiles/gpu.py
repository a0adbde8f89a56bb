"""The gpu profile: operators that LiteRT's GPU accelerator takes, in the forms that it gets right.

It holds every tensor as `[batch, height, width, channels]`, with the channels padded to fours. With
fewer axes the first is still the batch, and several kernels then mistake which axis is which.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Shape, Trait, Type
from outjax.ir.types import BOOL, F16, F32, I8, I32, U8
from outjax.passes.analysis import is_tame, value_range
from outjax.passes.legalise import substitutes
from outjax.passes.legalise.bit_arithmetic import add_bit_arithmetic
from outjax.passes.legalise.floats_for_integers import compute_in_floats
from outjax.passes.legalise.substitutes import shows_nan
from outjax.passes.legalise.support import Support, dtypes, requires
from outjax.passes.legalise.words import hold_in_words
from outjax.passes.matching import is_constant, replaced, reshaped, splat
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.profiles.common import emit_cast, is_on_codes, narrowed
from outjax.targets.tflite.rules.arithmetic import is_integer_table
from outjax.targets.tflite.rules.reductions import position_of, ranked
from outjax.targets.tflite.rules.weights import as_float32, weights_of
from outjax.targets.tflite.writer import Operand, Writer

PORT_DTYPES = (BOOL, I8, U8, I32, F32)  # those that its buffers hold
_SCATTER_BLOCK = 1 << 22
_floats, _stored = dtypes(F32), dtypes(BOOL, I32, F32)


def _gathered(out: Writer, x: Tensor, indices: Operand, axis: int) -> Tensor:
    """The accelerator takes only a vector of indices."""
    rows = out.tensor(indices)
    rows = out.reshape(rows, (rows.type.size,))
    result = x.type.with_shape(replaced(x.shape, axis, rows.type.size))
    return out.builtin("GATHER", [x, rows], result, axis=axis)


def _stretched(out: Writer, operand: Operand, shape: Shape) -> Tensor:
    x = out.tensor(operand)
    x = out.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    if x.data:
        return out.tensor(np.broadcast_to(x.data.array, shape))
    for axis, length in enumerate(shape):
        if x.shape[axis] != length:
            x = _gathered(out, x, np.zeros(length, I32), axis)
    return x


def _emit_lookup(out: Writer, node: Node) -> Tensor:
    x, indices = node.inputs
    return out.reshape(_gathered(out, out.tensor(x), indices, node.attrs["axis"]), node.shape)


def _emit_reverse(out: Writer, node: Node) -> Tensor:
    x = out.tensor(node.inputs[0])
    for axis in node.attrs["axes"]:
        x = _gathered(out, x, np.arange(x.shape[axis], dtype=I32)[::-1], axis)
    return x


def _selected(
    out: Writer, condition: Operand, on_true: Operand, on_false: Operand, type: Type
) -> Tensor:
    """Only a constant number is broadcast by the kernel."""
    cases = [
        out.reshape(x, ()) if x.data and x.type.size == 1 else _stretched(out, x, type.shape)
        for x in map(out.tensor, (on_true, on_false))
    ]
    return out.builtin("SELECT_V2", [condition, *cases], type)


def _emit_select(out: Writer, node: Node) -> Tensor:
    condition, on_true, on_false = node.inputs
    return _selected(out, condition, on_true, on_false, node.type)


def _is_number(out: Writer, x: Operand) -> Tensor:
    """A shader's compiler takes `x == x` for true."""
    x = out.tensor(x)
    return out.builtin("LESS_EQUAL", [x, np.float32(np.inf)], x.type.with_dtype(BOOL))


def _emit_nan_test(out: Writer, node: Node) -> Tensor:
    is_number = _is_number(out, node.inputs[0])
    return is_number if node.op is ops.eq else out.elementwise("LOGICAL_NOT", is_number)


def _emit_argmax(out: Writer, node: Node) -> Tensor:
    [x], [axis] = node.inputs, node.attrs["axes"]
    rows = (
        1,
        np.prod(x.shape[:axis], dtype=int),
        x.shape[axis],
        np.prod(x.shape[axis + 1 :], dtype=int),
    )
    ranks = out.reshape(ranked(out, node, "ARG_MAX", _is_number), map(int, rows))
    return out.reshape(position_of(out, "ARG_MAX", ranks, 2), node.shape)


def _emit_exp_or_log(out: Writer, node: Node) -> Tensor:
    """EXP of NaN is infinite, and LOG takes a magnitude."""
    [x] = node.inputs
    y = out.elementwise(node.op.name.upper(), x)
    if node.op is ops.log and (shows_nan(x) or value_range(x)[0] < 0):
        is_defined = out.builtin("LESS_EQUAL", [np.float32(0), x], x.type.with_dtype(BOOL))
        return _selected(out, is_defined, y, np.float32(np.nan), node.type)
    return _selected(out, _is_number(out, x), y, x, node.type) if shows_nan(x) else y


def _emit_extreme(out: Writer, node: Node) -> Tensor:
    [x], axes, name = node.inputs, out.sizes(node.attrs["axes"]), node.op.name.upper()
    y = out.tensor(x)
    if x.rank - 1 in node.attrs["axes"] and x.shape[-1] % 4 and not is_tame(x):
        # The kernel masks the channels' padding by a product, which an infinity spoils.
        rows = out.reshape(y, (1, x.size // x.shape[-1], x.shape[-1], 1))
        kept = rows.type.with_shape(replaced(rows.shape, 2, 1))
        y = out.reshape(
            out.builtin(name, [rows, out.size(2)], kept, keep_dims=True), (*x.shape[:-1], 1)
        )
    if y.shape != node.shape:
        others = out.sizes(axis for axis in node.attrs["axes"] if y.shape[axis] != 1)
        y = out.builtin(name, [y, others], node.type, keep_dims=True)
    if not shows_nan(x):
        return y
    flags = out.builtin("CAST", [_is_number(out, x)], x.type)
    least = out.builtin("REDUCE_MIN", [flags, axes], node.type, keep_dims=True)
    are_numbers = out.builtin("LESS", [np.float32(0), least], node.type.with_dtype(BOOL))
    return _selected(out, are_numbers, y, np.float32(np.nan), node.type)


def _is_rounded(x: Node) -> bool:
    """Whether it is an integer that the kernels would take as a float, and so lose digits of."""
    is_number = x.op is CONSTANT and x.size == 1 and x.dtype == I32
    return is_number and int(np.float32(splat(x))) != splat(x)


def _in_its_place(out: Writer, x: Operand, y: Operand, shape: Shape) -> Operand:
    """A first operand that the kernels would swap with the second is made a computed one."""
    if not is_integer_table(out.tensor(x)):
        return x
    row = (1, math.prod(shape))
    table, other = (out.reshape(_stretched(out, z, shape), row) for z in (x, y))
    return out.reshape(out.elementwise("ADD", out.elementwise("MUL", other, 0), table), shape)


def _emit_operands_in_full(support: Support, *chosen: Any) -> None:
    """Comes before the rules so far, and gives their one builtin operands that it gets right."""

    def operand(out: Writer, x: Node, other: Node, shape: Shape) -> Operand:
        if _is_rounded(x):
            high, zeros = splat(x) >> 16 << 16, out.elementwise("MUL", other, 0)
            return out.elementwise("ADD", out.elementwise("ADD", zeros, high), splat(x) - high)
        if other.op is CONSTANT and other.size > 1 and x.shape[:1] != shape[:1] and x.rank:
            return _stretched(out, x, (shape[0], *x.shape[1:]))  # else the batch would be lost
        return x if x.op is CONSTANT or x.rank else out.reshape(x, (1,) * len(shape))

    for op, name in chosen:

        def emit(out: Writer, node: Node, name: str = name) -> Tensor:
            x, y = node.inputs
            operands = [operand(out, x, y, node.shape), operand(out, y, x, node.shape)]
            if not node.op.has(Trait.COMMUTATIVE):
                operands[0] = _in_its_place(out, operands[0], operands[1], node.shape)
            return out.builtin(name, operands, node.type)

        is_binary = requires("two operands", lambda node: node.inputs[0] is not node.inputs[1])
        support.emitters[op].insert(0, (dtypes(F32, I32) & is_binary, emit))


def _mistakes_axes(node: Node) -> bool:
    if not 0 < node.rank < 4 or node.shape[0] == 1:
        return False
    if node.op.has(Trait.ELEMENTWISE):
        return any(x.op is CONSTANT and x.size > 1 for x in node.inputs)
    return node.op is not ops.softmax or node.rank == 1


def _with_a_batch_of_one(b: Builder, node: Node) -> Node:
    inputs = [reshaped(b, x, (1, *x.shape)) if x.rank else x for x in node.inputs]
    attrs: dict[str, Any] = {}
    if "axis" in node.attrs:
        attrs["axis"] = node.attrs["axis"] + 1
    if node.op is ops.pad:
        attrs["padding"] = ((0, 0), *node.attrs["padding"])
    if node.op is ops.dynamic_update_slice:
        inputs.insert(2, b.constant(0, I32))
    return reshaped(b, b.remake(node, *inputs, **attrs), node.shape)


def _backward_sums(x: Array, *, axis: int, reverse: bool) -> Array:
    return jnp.flip(ops.cumsum(jnp.flip(x, axis), axis=axis, reverse=False), axis)


def _multiplies_channels(node: Node) -> bool:
    """A depthwise convolution that does so crashes, unless its kernel is a constant."""
    kernel, groups = node.inputs[1], node.attrs["groups"]
    is_depthwise = node.attrs["channels_last"] and groups > 1 and kernel.shape[-1] == 1
    return is_depthwise and kernel.shape[0] > groups and weights_of(kernel) is None


def _on_repeated_channels(x: Array, kernel: Array, bias: Array, **attrs: Any) -> Array:
    sources = np.arange(len(kernel), dtype=I32) // (len(kernel) // attrs["groups"])
    repeated = ops.lookup(x, sources, axis=x.ndim - 1)
    return ops.conv(repeated, kernel, bias, **attrs | {"groups": len(kernel)})


_BINARY = {
    ops.add: "ADD",
    ops.sub: "SUB",
    ops.mul: "MUL",
    ops.div: "DIV",
    ops.maximum: "MAXIMUM",
    ops.minimum: "MINIMUM",
    ops.lt: "LESS",
    ops.le: "LESS_EQUAL",
    ops.eq: "EQUAL",
    ops.ne: "NOT_EQUAL",
}


def _replace_emitters(support: Support) -> None:
    def emits(rule: Any, *chosen: Any, when: Any = _stored) -> None:
        for op in chosen:
            support.emitters[op].insert(0, (when, rule))

    _emit_operands_in_full(support, *_BINARY.items())
    of_itself = requires("one operand", lambda node: node.inputs[0] is node.inputs[1])
    emits(_emit_nan_test, ops.eq, ops.ne, when=_floats & of_itself)
    emits(lambda out, x: out.elementwise("LOGICAL_NOT", *x.inputs), ops.bit_not, when=dtypes(BOOL))
    emits(_emit_select, ops.select)
    emits(lambda out, x: _stretched(out, x.inputs[0], x.shape), ops.broadcast)
    widened = dtypes(F16) & requires("weights", _is_narrow_weight)
    emits(lambda out, x: as_float32(out, x.inputs[0].array), ops.convert, when=widened)
    emits(_emit_lookup, ops.lookup)
    emits(_emit_reverse, ops.reverse)
    emits(_emit_argmax, ops.argmax, ops.argmin, when=dtypes(I32, F32))
    emits(_emit_exp_or_log, ops.exp, ops.log, when=_floats)
    emits(_emit_extreme, ops.reduce_max, ops.reduce_min, when=_floats)


def _is_narrow_weight(node: Node) -> bool:
    """The accelerator decodes those when it loads the file."""
    is_widened = node.op is ops.convert and node.data_dtype == F16 and node.dtype == F32
    is_product = node.op is ops.quantized_linear and node.dtype == F32
    return is_on_codes(node) or is_product or (is_widened and node.inputs[0].op is CONSTANT)


@functools.cache
def gpu_support() -> Support:
    support = narrowed("TFLite for a GPU", _SCATTER_BLOCK)
    _replace_emitters(support)
    for op in (ops.log_softmax, ops.gather_nd, ops.atan2, ops.bitcast):
        del support.emitters[op]
    add_bit_arithmetic(support)
    of_table = dtypes(I32) & requires(
        "a constant", lambda n: n.inputs[0].op in (CONSTANT, ops.iota)
    )
    support.withholds(ops.rem, ops.shift_right_arithmetic, when=of_table)
    compute_in_floats(support, ops.cumsum, ops.scatter_rows)
    by_constant = _floats & requires(
        "a constant first", lambda n: is_constant(n.inputs[0]) and not is_constant(n.inputs[1])
    )
    support.substitutes(lambda x, y: ops.matmul(y.mT, x.mT).mT, ops.matmul, when=by_constant)
    multiplies = requires("a channel multiplier", _multiplies_channels)
    support.substitutes(_on_repeated_channels, ops.conv, when=multiplies)
    backward = requires("reverse", lambda node: node.attrs["reverse"])
    support.substitutes(_backward_sums, ops.cumsum, when=backward)
    support.substitutes(substitutes.slice_by_lookup, ops.dynamic_slice)
    fixed = requires(
        "constants",
        lambda n: any(map(is_constant, n.inputs[:2])) or all(map(is_constant, n.inputs[2:])),
    )
    odd_fill = requires("another fill", lambda n: n.dtype != F32 or splat(n.inputs[1]) != 0)
    mistaken = requires("a batch", _mistakes_axes)
    by_axes = (ops.cumsum, ops.pad, ops.softmax, ops.dynamic_update_slice, ops.select)
    support.replaces(*_BINARY, *by_axes, when=mistaken)(_with_a_batch_of_one)
    support.substitutes(substitutes.update_by_select, ops.dynamic_update_slice, when=fixed)
    support.substitutes(substitutes.pad_by_concat, ops.pad, when=odd_fill)
    support.substitutes(substitutes.lookup_after_decoding, ops.quantized_lookup)
    hold_in_words(support, (I32, F32), PORT_DTYPES, emit_cast, _is_narrow_weight)
    return support
