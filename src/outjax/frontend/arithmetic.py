"""Rules for arithmetic, reductions and products, with the guards that partial ops need."""

import string
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.frontend.importer import Importer, expand, rule
from outjax.ir import CONSTANT, Node, Op, Trait
from outjax.ir.types import BOOL, F32, F64, I32, I64, is_complex, is_float, is_integer
from outjax.ops.declare import PRIMITIVE_OPS
from outjax.ops.definitions.float_formats import unpack_fields

_MOST_FOLDED = 32


def cast(b: Importer, x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return b(ops.ne, x, 0)
    if is_complex(x.dtype) and not is_complex(dtype):
        return cast(b, b(ops.real, x), dtype)
    saturates = is_float(x.dtype) and is_integer(dtype)
    return b(ops.to_integer if saturates else ops.convert, x, dtype=dtype)


@rule("convert_element_type")
def _import_convert_element_type(b: Importer, x: Node, **_: Any) -> Node:
    return cast(b, x, b.results[0].dtype)


@rule("bitcast_convert_type")
def _import_bitcast_convert_type(b: Importer, x: Node, **params: Any) -> Node:
    [result] = b.results
    if jax.dtypes.itemsize_bits(result.dtype) < 8 <= jax.dtypes.itemsize_bits(x.dtype):
        return expand(b, unpack_fields, x, dtype=result.dtype)[0]  # now, while weights fold
    if x.shape != result.shape:
        op = PRIMITIVE_OPS["bitcast_convert_type"]
        return b.make(op, [x], {"new_dtype": result.dtype}, result)
    if is_float(x.dtype) and is_float(result.dtype) and x.dtype != result.dtype:
        x = b(ops.bitcast, x, dtype=np.dtype(f"i{x.dtype.itemsize}"))
    same_kind = is_float(x.dtype) == is_float(result.dtype)
    return b(ops.convert if same_kind else ops.bitcast, x, dtype=result.dtype)


@rule("add", "add_any", "mul", "max", "min")
def _import_ring_op(b: Importer, x: Node, y: Node, **_: Any) -> Node:
    name, dtype = b.eqn.primitive.name.removesuffix("_any"), b.results[0].dtype
    logical = ops.bit_or if name in ("add", "max") else ops.bit_and
    op = logical if dtype == BOOL else PRIMITIVE_OPS[name]
    return b.aligned(op, cast(b, x, dtype), cast(b, y, dtype))


@rule("eq", "ne")
def _import_equality(b: Importer, x: Node, y: Node) -> Node:
    return b.aligned(PRIMITIVE_OPS[b.eqn.primitive.name], x, y)


@rule("gt", "ge")
def _import_greater(b: Importer, x: Node, y: Node) -> Node:
    return b.aligned(ops.lt if b.eqn.primitive.name == "gt" else ops.le, y, x)


def _guarded_division(x: Array, y: Array, *, op: Op) -> Array:
    """By 0 it gives all ones, or leaves the dividend. The lowest integer over -1 wraps."""
    by_zero = y == 0
    trivial = by_zero | (y == -1) if jnp.issubdtype(x.dtype, jnp.signedinteger) else by_zero
    x, y = jnp.broadcast_arrays(x, y)
    result = op(x, jnp.where(trivial, 1, y))
    if op is ops.rem:
        return jnp.where(by_zero, x, result)
    return jnp.where(by_zero, ~jnp.zeros((), x.dtype), jnp.where(trivial, -result, result))


def _is_folded_array(node: Node) -> bool:
    """Whether XLA makes an array of constants of it, and so multiplies by its reciprocal.

    It folds arithmetic on constants, but not an iota: `41 / jnp.arange(41, 50.0)` is divided.
    """
    pending, seen = [node], {node}
    while pending and len(seen) < _MOST_FOLDED:
        x = pending.pop()
        if x.op is not CONSTANT and not x.op.has(Trait.ELEMENTWISE | Trait.MOVES_DATA):
            return False
        pending += set(x.inputs) - seen
        seen.update(x.inputs)
    return not pending and any(x.op is CONSTANT and x.size > 1 for x in seen)


@rule("div", "rem")
def _import_division(b: Importer, x: Node, y: Node) -> Node | list[Node]:
    op = PRIMITIVE_OPS[b.eqn.primitive.name]
    if op is ops.div and x.dtype in (F32, F64) and not b.is_definition and _is_folded_array(y):
        return b.aligned(ops.mul, x, b(ops.div, 1, y))
    if not is_integer(x.dtype) or (y.op is CONSTANT and (y.array > 0).all()):
        return b.aligned(op, x, y)
    return expand(b, _guarded_division, x, y, op=op)


def _guarded_shift(x: Array, amount: Array, *, op: Op) -> Array:
    bits = jnp.iinfo(x.dtype).bits
    inside = (amount >= 0) & (amount < bits)
    result = op(*jnp.broadcast_arrays(x, jnp.where(inside, amount, bits - 1)))
    return result if op is ops.shift_right_arithmetic else jnp.where(inside, result, 0)


@rule("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _import_shift(b: Importer, x: Node, amount: Node) -> Node | list[Node]:
    op, bits = PRIMITIVE_OPS[b.eqn.primitive.name], jnp.iinfo(x.dtype).bits
    if amount.op is CONSTANT and ((amount.array >= 0) & (amount.array < bits)).all():
        return b.aligned(op, x, amount)
    return expand(b, _guarded_shift, x, amount, op=op)


@rule("square")
def _import_square(b: Importer, x: Node) -> Node:
    return b(ops.mul, x, x)


@rule("integer_pow")
def _import_integer_pow(b: Importer, x: Node, *, y: int) -> Node:
    if y == 0:
        return b.filled(1, x.type)
    result = x
    for bit in bin(abs(y))[3:]:
        result = b(ops.mul, result, result)
        result = b(ops.mul, result, x) if bit == "1" else result
    return result if y > 0 else b(ops.div, 1, result)


@rule("pow")
def _import_pow(b: Importer, x: Node, y: Node) -> Node:
    return b.aligned(ops.power, x, cast(b, y, x.dtype))


def _round_away(x: Array) -> Array:
    whole = jnp.floor(jnp.abs(x))
    magnitude = jnp.where(jnp.abs(x) - whole >= 0.5, whole + 1, whole)
    return jnp.where(x < 0, -magnitude, magnitude)


@rule("round")
def _import_round(
    b: Importer, x: Node, *, rounding_method: lax.RoundingMethod
) -> Node | list[Node]:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return b(ops.round_even, x)
    return expand(b, _round_away, x)


@rule("clamp")
def _import_clamp(b: Importer, low: Node, x: Node, high: Node) -> Node:
    larger, smaller = (ops.bit_or, ops.bit_and) if x.dtype == BOOL else (ops.maximum, ops.minimum)
    return b(smaller, b(larger, x, low), high)


@rule("select_n")
def _import_select_n(b: Importer, which: Node, *cases: Node) -> Node:
    if which.dtype == BOOL and len(cases) == 2:
        return b(ops.select, which, cases[1], cases[0])
    result = cases[-1]
    for index in reversed(range(len(cases) - 1)):
        result = b(ops.select, b(ops.le, which, index), cases[index], result)
    return result


@rule("dim_as_value")
def _import_dim_as_value(b: Importer, *, dim: Any) -> Node:
    dtype = b.results[0].dtype
    return cast(b, b(ops.free_size, value=dim, dtype=I64 if dtype == I64 else I32), dtype)


_REDUCTIONS = {
    "reduce_sum": ops.reduce_sum,
    "reduce_prod": ops.reduce_prod,
    "reduce_max": ops.reduce_max,
    "reduce_min": ops.reduce_min,
    "reduce_or": ops.reduce_max,
    "reduce_and": ops.reduce_min,
    "argmax": ops.argmax,
    "argmin": ops.argmin,
}


@rule(*_REDUCTIONS)
def _import_reductions(b: Importer, x: Node, *, axes: tuple[int, ...], **_: Any) -> Node:
    name, [result] = b.eqn.primitive.name, b.results
    if name in ("reduce_or", "reduce_and") and x.dtype != BOOL:
        return b.make(PRIMITIVE_OPS[name], [x], {"axes": axes}, result)
    reduced = b(_REDUCTIONS[name], x, axes=tuple(sorted(axes)))
    return cast(b, b(ops.reshape, reduced, shape=result.shape), result.dtype)


@rule("cumsum")
def _import_cumsum(b: Importer, x: Node, *, axis: int, reverse: bool) -> Node:
    return b(ops.cumsum, x, axis=axis, reverse=reverse)


def accumulation_dtype(x: Node, y: Node, result: np.dtype) -> np.dtype:
    """What a product is computed in before it takes the result's dtype."""
    if result == BOOL:
        return F32
    dtypes = {x.dtype, y.dtype, result}
    if len(dtypes) > 1 and all(map(is_float, dtypes)):
        return max([F32, *dtypes], key=lambda dtype: dtype.itemsize)
    return result


@rule("dot_general")
def _import_dot_general(b: Importer, x: Node, y: Node, *, dimension_numbers: Any, **_: Any) -> Node:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    left = string.ascii_letters[: x.rank]
    right = list(string.ascii_letters[x.rank : x.rank + y.rank])
    for x_axis, y_axis in zip((*x_summed, *x_batch), (*y_summed, *y_batch)):
        right[y_axis] = left[x_axis]
    labels = [left[axis] for axis in x_batch]
    labels += [label for label in (*left, *right) if (label in left) != (label in right)]
    dtype = accumulation_dtype(x, y, b.results[0].dtype)
    spec = f"{left},{''.join(right)}->{''.join(labels)}"
    product = b(ops.einsum, cast(b, x, dtype), cast(b, y, dtype), spec=spec)
    return cast(b, product, b.results[0].dtype)
