"""ONNX's rules, narrowed so that ops stay on WebGPU and are right there.

Some nodes fall to the CPU, and the check runs there, so every rule is right on the CPU too.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.ir import Node, Op, Trait
from outjax.ir.types import BF16, BOOL, F16, F32, I16, I32, U8, U16, U32
from outjax.ops.definitions.numerics import fitted, is_negative
from outjax.ops.shapes import Axes
from outjax.passes.analysis import may_be_nan
from outjax.passes.legalise.support import (
    Condition,
    Support,
    always,
    dtypes,
    requires,
    static_shapes,
)
from outjax.targets.onnx.rules import support_at
from outjax.targets.onnx.writer import Writer
from outjax.targets.web.placement import OPSET

RULES = Support("onnxruntime-web", support_at(OPSET))

_is_f32 = dtypes(F32)
_LONGEST_GATHERED_SLICE = 4096  # its indices are stored
_LARGEST_REDUCED_ANGLE = 2.0**13
# π in parts so short that their products with a count of half turns are exact in float32.
_PI_PARTS = (201 / 2**6, 126 / 2**17, 3409 / 2**29)
_PI_REST = math.pi - sum(_PI_PARTS)


def _withhold(when: Condition, *withheld: Op) -> None:
    """ONNX's operator no longer serves these nodes, which take a lowering or their definition."""
    elsewhere = requires("a WebGPU kernel", when.objection)
    for op in withheld:
        RULES.emitters[op] = [(elsewhere & old, emit) for old, emit in RULES.emitters[op]]


def _by_definition(when: Condition, *withheld: Op) -> None:
    """Like `_withhold`, for ops that would else be widened to a dtype that only the CPU has."""
    _withhold(when, *withheld)
    for op in withheld:
        assert op.definition
        RULES.lowers(op, when=when)(op.definition)


def _kernel(op: Op, operator: str) -> Op:
    """WebGPU's own kernel, for the lowering that takes the op's place and corrects its faults."""
    _withhold(_is_f32, op)
    kernel = dataclasses.replace(op, name=f"{op.name}_kernel", definition=None)
    RULES.emits(kernel)(lambda out, node: out(operator, *node.inputs))
    return kernel


def _has_native_dtype(node: Node) -> bool:
    """Shaders compute in 32 bits, so narrower data is widened round each op."""
    if node.op in (ops.convert, ops.broadcast) or node.regions:
        return True
    if node.data_dtype in (BOOL, U8) and node.op in (ops.reshape, ops.lookup):
        return True
    if node.data_dtype == BOOL:
        return node.op.has(Trait.ELEMENTWISE) and node.op is not ops.eq
    return node.data_dtype not in (U8, I16, U16, F16, BF16)


RULES.limit = requires("32-bit data", _has_native_dtype)

# Inlined, so that each node has a name and a place of its own.
_withhold(always, ops.composite)

# No kernel.
_withhold(_is_f32, ops.round_even, ops.log_softmax, ops.sign)
_by_definition(dtypes(I32, U32), ops.absolute, ops.neg, ops.sign, ops.rem, ops.bit_not)
_by_definition(dtypes(BOOL), ops.bit_or, ops.bit_xor)
_withhold(requires("groups in 3-D", lambda n: n.rank == 5 and n.attrs["groups"] > 1), ops.conv)

# Kernels that overflow, lose precision, or give a number outside their domain.
_withhold(_is_f32, ops.tan, ops.asin, ops.acos, ops.atan, ops.logsumexp)
_withhold(_is_f32, ops.sinh, ops.cosh, ops.asinh, ops.acosh, ops.atanh)
_withhold(requires("two passes", lambda n: n.attrs["two_pass"]), ops.layer_norm, ops.group_norm)


def _interpolates_leading_axes(node: Node) -> bool:
    is_planar = node.rank == 4 and node.shape[:2] == node.inputs[0].shape[:2]
    return node.attrs["method"] != "nearest" and not is_planar


_withhold(requires("leading axes", _interpolates_leading_axes), ops.resize)
_withhold(always, ops.filtered_resize)  # its shader does not anti-alias
_withhold(_is_f32, ops.minimum)


@RULES.emits(ops.minimum, when=_is_f32)
def _emit_minimum(out: Writer, node: Node) -> str:
    """Never Clip, which loses NaN."""
    return out("Min", *node.inputs)


_is_short = requires("short axes", lambda node: max(node.shape) <= _LONGEST_GATHERED_SLICE)
_is_integer_slice = dtypes(I32, U32) & static_shapes & _is_short
_withhold(_is_integer_slice, ops.strided_slice)


@RULES.emits(ops.strided_slice, when=_is_integer_slice)
def _emit_strided_slice(out: Writer, node: Node) -> str:
    """Slice has a kernel for floats only, and Gather for integers too."""
    [x], attrs = node.inputs, node.attrs
    result = out.value(x)
    for axis, (start, size, stride) in enumerate(
        zip(attrs["starts"], node.shape, attrs["strides"])
    ):
        if size != x.shape[axis]:
            indices = out.constant(start + stride * np.arange(size), I32)
            result = out("Gather", result, indices, axis=axis)
    return result


_exp, _log, _power = _kernel(ops.exp, "Exp"), _kernel(ops.log, "Log"), _kernel(ops.power, "Pow")
_sin, _cos = _kernel(ops.sin, "Sin"), _kernel(ops.cos, "Cos")


@RULES.lowers(ops.exp, when=_is_f32)
def _lower_exp(x: Array) -> Array:
    return jnp.where(x == x, _exp(x), x)


@RULES.lowers(ops.log, when=_is_f32)
def _lower_log(x: Array) -> Array:
    return jnp.where(x > 0, _log(x), jnp.where(x == 0, -np.inf, np.nan))


def _is_whole(x: Array) -> Array:
    return jnp.floor(x) == x


@RULES.lowers(ops.power, when=_is_f32)
def _lower_power(x: Array, y: Array) -> Array:
    size = jnp.abs(x)
    is_ordinary = (size > 0) & jnp.isfinite(x) & jnp.isfinite(y)
    result = jnp.where(is_ordinary, _power(size, y), jnp.exp(y * jnp.log(size)))
    result = jnp.where((y == 0) | (x == 1) | ((x == -1) & _is_whole(y)), 1, result)
    result = jnp.where(is_negative(x) & _is_whole(y) & ~_is_whole(y * 0.5), -result, result)
    return jnp.where((x < 0) & (x > -np.inf) & ~_is_whole(y), np.nan, result)


@fitted(0, 2.5)
def _sin_over_x(square: np.ndarray) -> np.ndarray:
    return np.sin(np.sqrt(square)) / np.sqrt(square)


def _sine(x: Array, lead: float, kernel: Op) -> Array:
    """sin(x + π lead). WebGPU allows its own an error of 5e-4, so that serves only huge angles."""
    whole = jnp.floor(x * (1 / math.pi) + (lead + 0.5))
    angle, half_turns = x, whole - lead
    for part in (*_PI_PARTS, _PI_REST):
        angle = angle - half_turns * part
    sign = 1 - 4 * (whole * 0.5 - jnp.floor(whole * 0.5))
    near = sign * angle * _sin_over_x(angle * angle)
    return jnp.where(jnp.abs(x) < _LARGEST_REDUCED_ANGLE, near, kernel(x))


RULES.lowers(ops.sin, when=_is_f32)(lambda x: _sine(x, 0, _sin))
RULES.lowers(ops.cos, when=_is_f32)(lambda x: _sine(x, 0.5, _cos))

_may_hold_nan = _is_f32 & requires("NaN", lambda node: may_be_nan(node.inputs[0]))
_withhold(_may_hold_nan, ops.argmax, ops.argmin)


def _first_nan_or(extreme: Op, x: Array, axes: Axes) -> Array:
    """ONNX's rule uses IsNaN, which would copy the whole operand to the CPU."""
    nans = (x != x).astype(I32)
    position = extreme(jnp.where(x == x, x, 0), axes=axes)
    return jnp.where(ops.reduce_max(nans, axes=axes) > 0, ops.argmax(nans, axes=axes), position)


RULES.lowers(ops.argmax, when=_may_hold_nan)(lambda x, axes: _first_nan_or(ops.argmax, x, axes))
RULES.lowers(ops.argmin, when=_may_hold_nan)(lambda x, axes: _first_nan_or(ops.argmin, x, axes))

_sets_rows = requires("set", lambda node: node.attrs["combine"] == "set")
_withhold(_sets_rows, ops.scatter_rows)


@RULES.lowers(ops.scatter_rows, when=_sets_rows)
def _lower_scatter_rows(x: Array, rows: Array, updates: Array, *, combine: str) -> Array:
    """Threads that set one row race, so each row finds its last update and reads that."""
    order = lax.iota(I32, rows.shape[0])
    last = ops.scatter_rows(jnp.full(x.shape[0], -1, I32), rows, order, combine="max")
    is_set = (last >= 0).reshape(x.shape[:1] + (1,) * (x.ndim - 1))
    return jnp.where(is_set, ops.lookup(updates, jnp.maximum(last, 0), axis=0), x)
