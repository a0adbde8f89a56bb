"""The micro profile: the operators and types that TFLite Micro has, which are mostly float32."""

import functools

import jax.numpy as jnp
from jax import Array

from outjax import ops
from outjax.ir import Node
from outjax.ir.types import BOOL, F32, I8, I16, I32, U8, U32
from outjax.passes.legalise import substitutes, widen
from outjax.passes.legalise.bit_arithmetic import add_bit_arithmetic
from outjax.passes.legalise.floats_for_integers import compute_in_floats
from outjax.passes.legalise.support import Support, dtypes
from outjax.passes.legalise.words import hold_in_words
from outjax.targets.tflite.model import Scaling, Tensor
from outjax.targets.tflite.profiles.common import emit_cast, is_on_codes, narrowed
from outjax.targets.tflite.rules.arithmetic import floor_mod
from outjax.targets.tflite.rules.codes import WITH_ONE_SCALE
from outjax.targets.tflite.writer import Writer

PORT_DTYPES = (BOOL, I8, U8, I16, I32, U32, F32)
_SCATTER_BLOCK = 1 << 12  # elements, which the arena must hold

_words, _floats, _flags = dtypes(I32), dtypes(F32), dtypes(BOOL)
_MOVED_ONLY_AS_FLOATS = (ops.transpose, ops.lookup)
_REDUCTIONS = (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min)


def _emit_broadcast(out: Writer, node: Node) -> Tensor:
    return out.builtin("BROADCAST_TO", [node.inputs[0], out.sizes(node.shape)], node.type)


def _select_integers(condition: Array, on_true: Array, on_false: Array) -> Array:
    return on_false + condition.astype(I32) * (on_true - on_false)


def _select_flags(condition: Array, on_true: Array, on_false: Array) -> Array:
    return (condition & on_true) | (~condition & on_false)


def _float_remainder(x: Array, y: Array) -> Array:
    size = floor_mod(jnp.abs(x), jnp.abs(y))
    return jnp.where(x < 0, -size, size)


def _emit_from_bytes(out: Writer, node: Node) -> Tensor:
    """CAST takes no uint8, so an input of those is read as quantised in steps of 1."""
    x = out.tensor(node.inputs[0])
    x.scaling = Scaling.of(1, 0)
    y = out.builtin("DEQUANTIZE", [x], x.type.with_dtype(F32))
    return y if node.dtype == F32 else out.builtin("CAST", [y], node.type)


def _has_a_byte_kernel(node: Node) -> bool:
    return is_on_codes(node) or (node.op is ops.lookup and node.dtype == I8)


@functools.cache
def micro_support() -> Support:
    support = narrowed("TFLite Micro", _SCATTER_BLOCK)
    for op in (ops.gelu, ops.sign, ops.atan2, ops.bitcast, ops.gather_nd):
        del support.emitters[op]
    support.withholds(ops.broadcast)
    support.emits(ops.broadcast)(_emit_broadcast)
    support.substitutes(substitutes.reduce_in_pairs, ops.reduce_prod)
    support.substitutes(_float_remainder, ops.rem, when=_floats)
    support.emits(floor_mod, when=_floats)(lambda out, x: out.elementwise("FLOOR_MOD", *x.inputs))

    support.withholds(ops.absolute, ops.neg, ops.rem, floor_mod, when=_words)
    support.withholds(ops.bit_xor, ops.shift_right_arithmetic, ops.shift_right_logical, when=_words)
    support.substitutes(jnp.mod, floor_mod, when=_words)
    add_bit_arithmetic(support)
    support.substitutes(_select_integers, ops.select, when=_words)
    searches = (ops.argmax, ops.argmin, ops.cumsum, ops.scatter_rows)
    compute_in_floats(support, *_MOVED_ONLY_AS_FLOATS, *_REDUCTIONS, *searches)

    support.substitutes(_select_flags, ops.select, when=_flags)
    without_flags = (*_MOVED_ONLY_AS_FLOATS, *_REDUCTIONS, ops.pad, ops.dynamic_update_slice)
    support.replaces(*without_flags, when=_flags)(widen.in_float32)
    WITH_ONE_SCALE.add(support)
    support.withholds(ops.quantized_linear, ops.quantized_lookup)
    support.emitters[ops.convert].insert(0, (dtypes(U8), _emit_from_bytes))
    hold_in_words(support, (I32, F32), PORT_DTYPES, emit_cast, _has_a_byte_kernel)
    return support
