"""Holding narrow and unsigned values in 32 bits, for consumers that compute on nothing else.

The legaliser puts conversions round each op on such a type. These rules turn each pair of
conversions into the arithmetic that wraps or rounds, so that the type is left only at the ports.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax import ops
from outjax.frontend import expand
from outjax.ir import CONSTANT, Builder, Graph, Node, Trait, Type
from outjax.ir.types import BF16, BOOL, F16, F32, I8, I16, I32, U8, U16, U32, is_float
from outjax.ops.declare import core_op
from outjax.passes.analysis import dtype_range, lies_within
from outjax.passes.legalise.support import Condition, Support, always, dtypes, requires

_WORDS = {**dict.fromkeys((I8, I16, U8, U16, U32), I32), F16: F32, BF16: F32}


@core_op(lambda x, *, dtype: x.with_dtype(dtype))
def narrowed(x: Array, *, dtype: np.dtype) -> Array:
    """A `convert` of the words that hold a dtype's values. With no traits, it stays last."""
    return x.astype(dtype)


def _dtypes_round(node: Node) -> list[np.dtype]:
    return [type.dtype for x in (*node.inputs, node) for type in x.types]


def _wrapped(x: Array, *, dtype: np.dtype) -> Array:
    low, high = dtype_range(dtype)
    return ((x - low) & (high - low)) + low


def _unsigned_as_float(x: Array) -> Array:
    high = ops.shift_right_logical(x, I32.type(16))
    return high.astype(F32) * 2**16 + (x - high * 2**16).astype(F32)


def _float_as_unsigned(x: Array) -> Array:
    return ops.convert(jnp.where(x < 2.0**31, x, x - 2.0**32), dtype=I32)


def _converted(b: Builder, x: Node, dtype: np.dtype) -> Node:
    return x if x.dtype == dtype else b(ops.convert, x, dtype=dtype)


def _as_word(b: Builder, x: Node, dtype: np.dtype) -> Node:
    """What converting `x` to the dtype gives, in the 32-bit type that holds it."""
    if is_float(dtype):
        return b(ops.round_to, _converted(b, x, F32), dtype=dtype)
    if dtype == U32:
        return expand(b, _float_as_unsigned, x)[0] if is_float(x.dtype) else _converted(b, x, I32)
    word = _converted(b, x, I32)
    return (
        word
        if lies_within(word, *dtype_range(dtype))
        else expand(b, _wrapped, word, dtype=dtype)[0]
    )


def _moved_as_words(b: Builder, node: Node) -> Node:
    words = [
        x if n in node.op.controls else _converted(b, x, I32) for n, x in enumerate(node.inputs)
    ]
    return b(narrowed, b.remake(node, *words), dtype=node.dtype)


def _retyped(b: Builder, region: Graph, held: Collection[np.dtype]) -> Graph:
    def word(type: Type) -> Type:
        return type.with_dtype(_WORDS[type.dtype]) if type.dtype in held else type

    def body(inner: Builder, *inputs: Node) -> list[Node]:
        operands = [_converted(inner, x, old.dtype) for x, old in zip(inputs, region.inputs)]
        return [_converted(inner, y, word(y.type).dtype) for y in inner.inline(region, operands)]

    return b.region([word(x.type) for x in region.inputs], body)


def hold_in_words(
    support: Support,
    computed: Collection[np.dtype],
    at_ports: Collection[np.dtype],
    emit_cast: Callable[..., Any],
    exempt: Callable[[Node], bool],
) -> None:
    """The consumer computes on `computed`, and converts to and from `at_ports` as well.

    `exempt` says which nodes keep other dtypes, as those on quantised values do.
    """
    held = [dtype for dtype in _WORDS if dtype not in computed]

    def is_held(x: Node) -> bool:
        return x.dtype in held and x.op in (ops.convert, narrowed)

    def is_plain_cast(node: Node) -> bool:
        """To a held integer it is not, since a consumer may saturate where JAX wraps."""
        [x] = node.inputs
        is_from_word = x.dtype == _WORDS.get(node.dtype) and node.dtype in (U32, F16, BF16)
        return not is_held(x) and (node.dtype not in held or is_from_word)

    def objection(node: Node) -> str | None:
        if exempt(node):
            return None
        if node.op is ops.convert and not is_plain_cast(node):
            return "it cannot convert these values"
        allowed = [BOOL, *computed, *(at_ports if node.op in (ops.convert, narrowed) else ())]
        return next(
            (f"it has no {x} kernel" for x in _dtypes_round(node) if x not in allowed), None
        )

    def convert(b: Builder, node: Node) -> Node | None:
        [x] = node.inputs
        if is_held(x):
            word = x.inputs[0] if x.op is narrowed else _as_word(b, x.inputs[0], x.dtype)
            is_unsigned = x.dtype == U32 and is_float(node.dtype)
            word = expand(b, _unsigned_as_float, word)[0] if is_unsigned else word
            return _converted(b, word, node.dtype)
        if x.op is CONSTANT or is_plain_cast(node):
            return None
        if is_float(node.dtype):
            return b.remake(node, _converted(b, x, F32))
        cast = ops.convert if node.dtype == U32 else narrowed
        return b(cast, _as_word(b, x, node.dtype), dtype=node.dtype)

    def control(b: Builder, node: Node) -> list[Node]:
        regions = {name: _retyped(b, region, held) for name, region in node.regions.items()}
        words = [_converted(b, x, _WORDS[x.dtype]) if x.dtype in held else x for x in node.inputs]
        results = b.parts(b.remake(node, *words, **regions))
        return [_converted(b, y, type.dtype) for y, type in zip(results, node.types)]

    support.limit &= Condition(objection)
    support.emits(narrowed)(emit_cast)
    # Else an op would be widened for the sake of a rule that leads nowhere.
    short = requires("32 bits", lambda node: node.type is None or node.data_dtype.itemsize < 8)
    for op, rules in support.lowerings.items():
        support.lowerings[op] = [(short & condition, rule) for condition, rule in rules]
    support.lowerings[ops.convert] = [(always, convert)]
    integers = dtypes(*(dtype for dtype in held if not is_float(dtype)))
    for op in (op for op in support.emitters if op.has(Trait.MOVES_DATA)):
        support.lowerings[op].insert(0, (integers, _moved_as_words))
    passes_held = requires("narrow values", lambda node: set(_dtypes_round(node)) & set(held))
    for op in (ops.cond, ops.while_loop, ops.scan):
        support.lowerings[op].insert(0, (passes_held, control))
