"""What the core ops mean on complex numbers, in terms of their parts and of simpler ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Dim, Op
from outjax.ir.types import is_complex
from outjax.ops import elementwise as ops
from outjax.ops import images, indexing, products, reductions, shapes
from outjax.ops.declare import Function
from outjax.ops.definitions.elementary import exp2, log2
from outjax.ops.definitions.numerics import is_negative, with_sign_of
from outjax.ops.definitions.reductions import lifted, reduce_with

COMPLEX_RULES: dict[Op, Function] = {}


def _rule(op: Op) -> Callable[[Function], Function]:
    return lambda function: COMPLEX_RULES.setdefault(op, function)


def _complex(re: Array, im: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(re, im))


def _times_i(z: Array) -> Array:
    return lax.complex(-z.imag, z.real)


def _over_i(z: Array) -> Array:
    return lax.complex(z.imag, -z.real)


@_rule(ops.convert)
def _complex_convert(x: Array, *, dtype: np.dtype) -> Array:
    if not is_complex(dtype):
        return x.real.astype(dtype)
    return _complex(*(part.astype(np.finfo(dtype).dtype) for part in (x.real, x.imag)))


@_rule(shapes.iota)
def _complex_iota(*, length: Dim, dtype: np.dtype) -> Array:
    return lax.iota(np.finfo(dtype).dtype, length).astype(dtype)


def _product(op: Op, z: Array, w: Array, *bias: Array, **attrs: Any) -> Array:
    """Any op that is linear in each of two operands, and may then add a third."""

    def of(x: Array, y: Array, offset: Callable[[Array], Array]) -> Array:
        return op(x, y, *map(offset, bias), **attrs)

    def nothing(b: Array) -> Array:
        return jnp.zeros((), b.real.dtype)

    re = of(z.real, w.real, jnp.real) - of(z.imag, w.imag, nothing)
    return lax.complex(re, of(z.real, w.imag, jnp.imag) + of(z.imag, w.real, nothing))


for _op in (ops.mul, products.einsum, products.matmul, images.conv, images.conv_transpose):
    _rule(_op)(functools.partial(_product, _op))


@_rule(ops.div)
def _complex_div(z: Array, w: Array) -> Array:
    """Smith's method, which never squares the divisor."""
    flat = jnp.abs(w.real) >= jnp.abs(w.imag)
    # Dividing both by i puts the divisor's larger part first.
    z, w = jnp.where(flat, z, _over_i(z)), jnp.where(flat, w, _over_i(w))
    ratio = jnp.where(w.imag == 0, 0, w.imag / w.real)
    size = w.real + w.imag * ratio
    return lax.complex((z.real + z.imag * ratio) / size, (z.imag - z.real * ratio) / size)


@_rule(ops.eq)
def _complex_eq(z: Array, w: Array) -> Array:
    return (z.real == w.real) & (z.imag == w.imag)


@_rule(ops.lt)
def _precedes(z: Array, w: Array) -> Array:
    return jnp.where(z.real == w.real, z.imag < w.imag, z.real < w.real)


@_rule(ops.maximum)
def _complex_maximum(z: Array, w: Array) -> Array:
    return jnp.where(_precedes(w, z), z, w)


@_rule(ops.minimum)
def _complex_minimum(z: Array, w: Array) -> Array:
    return jnp.where(_precedes(z, w), z, w)


@_rule(ops.absolute)
def _complex_absolute(z: Array) -> Array:
    x, y = jnp.abs(z.real), jnp.abs(z.imag)
    larger = jnp.maximum(x, y)
    ratio = jnp.minimum(x, y) / larger
    return jnp.where(ratio == ratio, larger * jnp.sqrt(1 + ratio * ratio), x + y)


@_rule(ops.sign)
def _complex_sign(z: Array) -> Array:
    size = jnp.where(z == 0, 1, jnp.abs(z))
    return lax.complex(z.real / size, z.imag / size)


@_rule(ops.sqrt)
def _complex_sqrt(z: Array) -> Array:
    larger = jnp.sqrt(0.5 * jnp.abs(z.real) + 0.5 * jnp.abs(z))
    smaller = jnp.where(z.imag == 0, 0, 0.5 * jnp.abs(z.imag) / larger)
    re, im = jnp.where(z.real < 0, smaller, larger), jnp.where(z.real < 0, larger, smaller)
    return lax.complex(re, jnp.where(is_negative(z.imag), -im, im))


@_rule(ops.exp)
def _complex_exp(z: Array) -> Array:
    size = jnp.exp(z.real)
    return lax.complex(size * jnp.cos(z.imag), jnp.where(z.imag == 0, 0, size * jnp.sin(z.imag)))


@_rule(ops.expm1)
def _complex_expm1(z: Array) -> Array:
    re = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.square(jnp.sin(0.5 * z.imag))
    return lax.complex(re, jnp.exp(z).imag)


@_rule(ops.log)
def _complex_log(z: Array) -> Array:
    return lax.complex(jnp.log(jnp.abs(z)), jnp.arctan2(z.imag, z.real))


@_rule(ops.log1p)
def _complex_log1p(z: Array) -> Array:
    far = jnp.log(lax.complex(z.real + 1, z.imag))
    near = 0.5 * jnp.log1p(z.real * (z.real + 2) + z.imag * z.imag)
    return lax.complex(jnp.where(jnp.abs(z) < 0.5, near, far.real), far.imag)


@_rule(ops.power)
def _complex_power(z: Array, w: Array) -> Array:
    vanishes = (z == 0) & (w.real > 0) & (w.imag == 0)
    return jnp.where(w == 0, 1, jnp.where(vanishes, 0, jnp.exp(w * jnp.log(z))))


@_rule(ops.cosh)
def _complex_cosh(z: Array) -> Array:
    return lax.complex(jnp.cosh(z.real) * jnp.cos(z.imag), jnp.sinh(z.real) * jnp.sin(z.imag))


@_rule(ops.sinh)
def _complex_sinh(z: Array) -> Array:
    return lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag))


@_rule(ops.tanh)
def _complex_tanh(z: Array) -> Array:
    slope, damped_cos = jnp.tanh(z.real), jnp.cos(z.imag) / jnp.cosh(z.real)
    size = slope * slope + damped_cos * damped_cos
    return lax.complex(slope / size, damped_cos * jnp.sin(z.imag) / jnp.cosh(z.real) / size)


# The inverses follow Kahan's "Branch cuts for complex elementary functions".


def _roots_beside_one(z: Array) -> tuple[Array, Array]:
    """sqrt(1 - z) and sqrt(1 + z), keeping the sign of a zero imaginary part."""
    return jnp.sqrt(lax.complex(1 - z.real, -z.imag)), jnp.sqrt(lax.complex(1 + z.real, z.imag))


@_rule(ops.asin)
def _complex_asin(z: Array) -> Array:
    below, above = _roots_beside_one(z)
    re = jnp.arctan2(z.real, (below * above).real)
    return lax.complex(re, jnp.arcsinh((jnp.conj(below) * above).imag))


@_rule(ops.acos)
def _complex_acos(z: Array) -> Array:
    below, above = _roots_beside_one(z)
    return lax.complex(2 * jnp.arctan2(below.real, above.real), -jnp.arcsin(z).imag)


@_rule(ops.acosh)
def _complex_acosh(z: Array) -> Array:
    angle = jnp.arccos(z)
    return lax.complex(jnp.abs(angle.imag), jnp.where(is_negative(z.imag), -angle.real, angle.real))


@_rule(ops.atanh)
def _complex_atanh(z: Array) -> Array:
    x, y = jnp.abs(z.real), z.imag
    re = 0.25 * jnp.log1p(4 * x / ((1 - x) * (1 - x) + y * y))
    return lax.complex(
        with_sign_of(z.real, re), 0.5 * jnp.arctan2(2 * y, (1 - x) * (1 + x) - y * y)
    )


@_rule(ops.atan2)
def _complex_atan2(y: Array, x: Array) -> Array:
    return _over_i(jnp.log((x + _times_i(y)) / jnp.sqrt(x * x + y * y)))


COMPLEX_RULES |= {
    ops.cos: lambda z: jnp.cosh(_times_i(z)),
    ops.sin: lambda z: _over_i(jnp.sinh(_times_i(z))),
    ops.tan: lambda z: _over_i(jnp.tanh(_times_i(z))),
    ops.atan: lambda z: _over_i(jnp.arctanh(_times_i(z))),
    ops.asinh: lambda z: _over_i(jnp.arcsin(_times_i(z))),
    exp2: lambda z: jnp.exp(z * math.log(2)),
    log2: lambda z: jnp.log(z) * (1 / math.log(2)),
}


def _reduction(combine: Function, initial: float, z: Array, *, axes: tuple[int, ...]) -> Array:
    return jnp.expand_dims(reduce_with(lifted(combine), [z], [initial], axes)[0], axes)


COMPLEX_RULES |= {
    reductions.reduce_prod: functools.partial(_reduction, lax.mul, 1),
    reductions.reduce_max: functools.partial(_reduction, lax.max, -np.inf),
    reductions.reduce_min: functools.partial(_reduction, lax.min, np.inf),
}


@_rule(indexing.scatter_rows)
def _complex_scatter_rows(z: Array, rows: Array, updates: Array, *, combine: str) -> Array:
    """One update at a time, for the combinations that mix the two parts."""
    function = {"multiply": lax.mul, "min": lax.min, "max": lax.max}[combine]

    def update(z: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        row, value = entry[0][None], entry[1][None]
        combined = function(indexing.lookup(z, row, axis=0), value)
        return indexing.scatter_rows(z, row, combined, combine="set"), None

    return lax.scan(update, z, (rows, updates))[0]
