"""Float ops whose XNNPACK kernels are wrong for some inputs, and what corrects them.

A workaround stays inside XNNPACK where it can, and is left out where analysis proves it idle.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.ir import Node, Op, Trait
from outjax.ir.sizes import is_symbolic
from outjax.ir.types import BOOL
from outjax.ops.declare import core_op, like_first
from outjax.passes.analysis import is_tame, needs_nan_guard, value_range
from outjax.passes.legalise.support import requires
from outjax.targets.tflite.delegation import MOST_AXES
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.activations import activated
from outjax.targets.tflite.rules.table import RULES, floats, is_number
from outjax.targets.tflite.writer import Operand, Writer

_LARGEST = float(np.finfo(np.float32).max)
_EXP_LIMIT = 88.0  # EXP overflows early
_LOG_LIMIT = 0.7 * _LARGEST  # beyond it, LOG stays level or overflows
_SQRT_LIMIT = 2.0**124
_ANGLE_LIMIT = 1e6  # SIN and COS lose digits, and then all sense
_FEW_ANGLES = 1024
_SIGMOID_LIMIT = 128.0  # far beyond it, LOGISTIC gives NaN on AVX-512


def nan_or_zero(out: Writer, x: Operand) -> Tensor:
    """Clamps pass NaN on, in XNNPACK and out of it."""
    return out.elementwise("RELU", out.elementwise("MINIMUM", 0, x))


@RULES.emits(ops.maximum, ops.minimum, when=floats)
def _emit_maximum(out: Writer, node: Node) -> Tensor:
    """The kernels return one operand when either is NaN. With a number first, they are clamps."""
    x, y = sorted(node.inputs, key=is_number)
    name = node.op.name.upper()
    if is_number(y) and not needs_nan_guard(y):
        if node.op is ops.maximum and y.array.item() == 0 and x.shape == node.shape:
            return activated(out, x, "RELU") or out.elementwise("RELU", x)
        return out.reshape(out.elementwise(name, y.array.reshape(()), x), node.shape)
    result = out.elementwise(name, x, y)
    for operand in filter(needs_nan_guard, (x, y)):
        result = out.elementwise("SUB", result, nan_or_zero(out, operand))
    return result


@RULES.emits(ops.exp, when=floats)
def _emit_exp(out: Writer, node: Node) -> Tensor:
    [x] = node.inputs
    if value_range(x)[1] <= _EXP_LIMIT:
        result = out.elementwise("EXP", x)
    else:
        result = out.elementwise("SQUARE", out.elementwise("EXP", out.elementwise("MUL", x, 0.5)))
    # EXP gives 0 for NaN.
    return out.elementwise("ADD", result, nan_or_zero(out, x)) if needs_nan_guard(x) else result


@RULES.emits(ops.log, when=floats)
def _emit_log(out: Writer, node: Node) -> Tensor:
    """LOG is wrong beyond its limit, and for infinity and NaN. What lies beyond is added."""
    [x] = node.inputs
    if value_range(x)[1] <= _LOG_LIMIT and not needs_nan_guard(x):
        return out.elementwise("LOG", x)
    result = out.elementwise("LOG", out.elementwise("MINIMUM", _LOG_LIMIT, x))
    # Beside a result of 88 a straight line serves. Its slope is subnormal, so it takes two steps.
    beyond = out.elementwise("SUB", x, _LOG_LIMIT)
    beyond = out.elementwise("MUL", beyond, 2.0**-64, fused_activation_function="RELU")
    slope = 2.0**64 * math.log(_LARGEST / _LOG_LIMIT) / (_LARGEST - _LOG_LIMIT)
    return out.elementwise("ADD", result, out.elementwise("MUL", beyond, slope))


@RULES.emits(ops.sigmoid, when=floats)
def _emit_sigmoid(out: Writer, node: Node) -> Tensor:
    [x] = node.inputs
    if is_tame(x):
        return out.elementwise("LOGISTIC", x)
    below = out.elementwise("MINIMUM", _SIGMOID_LIMIT, x)
    return out.elementwise("LOGISTIC", out.elementwise("MAXIMUM", -_SIGMOID_LIMIT, below))


@RULES.emits(ops.power, when=floats)
def _emit_power(out: Writer, node: Node) -> Tensor:
    """POW stops at the largest float, and doubling that overflows."""
    y = out.elementwise("POW", *node.inputs)
    is_finite = out.builtin(
        "LESS", [out.elementwise("ABS", y), np.float32(_LARGEST)], node.type.with_dtype(BOOL)
    )
    return out.builtin("SELECT_V2", [is_finite, y, out.elementwise("MUL", y, 2)], node.type)


def _square_root(out: Writer, x: Node) -> Tensor:
    if value_range(x)[1] <= _SQRT_LIMIT:
        return out.elementwise("SQRT", x)
    within = out.elementwise("MINIMUM", _SQRT_LIMIT, x)
    beyond = out.elementwise("MAXIMUM", 1, out.elementwise("MUL", x, 1 / _SQRT_LIMIT))
    return out.elementwise("MUL", *(out.elementwise("SQRT", part) for part in (within, beyond)))


@RULES.emits(ops.sqrt, when=floats)
def _emit_sqrt(out: Writer, node: Node) -> Tensor:
    return _square_root(out, node.inputs[0])


@RULES.emits(ops.rsqrt, when=floats)
def _emit_rsqrt(out: Writer, node: Node) -> Tensor:
    """RSQRT gives NaN for zero, and is wrong near the largest float."""
    [x] = node.inputs
    if value_range(x)[0] >= np.finfo(np.float32).tiny and is_tame(x):
        return out.elementwise("RSQRT", x)
    return out.elementwise("DIV", 1, _square_root(out, x))


@core_op(like_first, Trait.ELEMENTWISE)
def wave(x: Array, *, function: Op, exact: bool) -> Array:
    """`sin` or `cos`, by the built-in kernel if `exact` and else by XNNPACK's."""
    return function.compute(x)


def _wave(out: Writer, x: Node, function: Op, exact: bool) -> Tensor:
    # Nothing but its rank keeps an operator from XNNPACK.
    shape = (1,) * (MOST_AXES + 1 - x.rank) * exact + x.shape
    return out.reshape(out.elementwise(function.name.upper(), out.reshape(x, shape)), x.shape)


@RULES.emits(wave, when=floats)
def _emit_wave(out: Writer, node: Node) -> Tensor:
    return _wave(out, node.inputs[0], **node.attrs)


def _is_small_angle(x: Node) -> bool:
    return max(map(abs, value_range(x))) <= _ANGLE_LIMIT


def _needs_no_choice(node: Node) -> bool:
    return _is_small_angle(*node.inputs) or (
        not is_symbolic(node.size) and node.size <= _FEW_ANGLES
    )


@RULES.emits(ops.sin, ops.cos, when=floats & requires("few or small angles", _needs_no_choice))
def _emit_sin(out: Writer, node: Node) -> Tensor:
    [x] = node.inputs
    return _wave(out, x, node.op, exact=not _is_small_angle(x))


def _choose_kernel(function: Op) -> None:
    @RULES.lowers(function, when=floats)
    def _lower_wave(x: Array) -> Array:
        return lax.cond(
            ops.reduce_max(jnp.abs(x), axes=tuple(range(x.ndim))).reshape(()) <= _ANGLE_LIMIT,
            lambda: wave(x, function=function, exact=False),
            lambda: wave(x, function=function, exact=True),
        )


_choose_kernel(ops.sin)
_choose_kernel(ops.cos)
