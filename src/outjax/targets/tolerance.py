"""What counts as JAX's answer: how far each float of a result may be from it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from outjax.ir import CONSTANT, Builder, Graph, Node, Op, Rewrites, Trait, Type, evaluate, rewrite
from outjax.ir.types import F32, F64, is_complex, is_float
from outjax.ops.declare import like_first

# Larger values are usually fills for masks, and say nothing of the others' rounding.
_LARGEST_TYPICAL = 1e6
_LARGEST_PLAIN = 16
_JITTER_ULPS = 32


def default_tolerance(dtype: np.dtype) -> float:
    if dtype in (F32, F64):
        return 1e-4 if dtype == F32 else 1e-9
    return 16 * float(jnp.finfo(dtype).eps)


def tolerance_of(graph: Graph) -> float:
    """A result is only as precise as the narrowest float on the way to it."""
    dtypes = {type.dtype for node in (*graph.inputs, *graph.walk()) for type in node.types}
    return max(map(default_tolerance, filter(is_float, dtypes)), default=0.0)


def as_real(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return np.stack([array.real, array.imag], -1) if is_complex(array.dtype) else array


def largest_scale(values: np.ndarray) -> float:
    """A sum's rounding follows its terms and not its result, and they may be as large as this."""
    magnitudes = np.abs(values.astype(F64))
    return max(float(magnitudes.max(initial=0, where=magnitudes < _LARGEST_TYPICAL)), 0.01)


def plain_scale(values: np.ndarray) -> float:
    """The size of terms that needs no evidence: one large element does not excuse the rest."""
    magnitudes = np.abs(values[np.isfinite(values)].astype(F64))
    median = float(np.median(magnitudes)) if magnitudes.size else 0
    return min(largest_scale(values), max(1, min(median, _LARGEST_PLAIN)))


def compare(
    actual: Any, expected: Any, rtol: float | None = None, atol: Any = None
) -> tuple[float, str | None]:
    """The largest difference between two arrays, and how they disagree, if they do.

    Integers must be equal. By default `rtol` suits the dtype, and `atol`, which may be an array,
    is `rtol` times the largest scale.
    """
    actual, expected = as_real(actual), as_real(expected)
    if Type.of(actual) != Type.of(expected):
        return np.inf, f"it is {Type.of(actual)} instead of {Type.of(expected)}"
    with np.errstate(all="ignore"):
        if is_float(expected.dtype):
            rtol = default_tolerance(expected.dtype) if rtol is None else rtol
            got, wanted = (x if x.dtype == F64 else x.astype(F32) for x in (actual, expected))
            atol = rtol * largest_scale(wanted) if atol is None else atol
            wrong = ~np.isclose(got, wanted, rtol, atol, equal_nan=True)
        else:
            got, wanted, wrong = actual.astype(F64), expected.astype(F64), actual != expected
        errors = np.abs(got - wanted)
    largest = float(errors.max(initial=0, where=np.isfinite(errors)))
    if not wrong.any():
        return largest, None
    worst = np.unravel_index(np.argmax(np.where(wrong, errors + 1, 0)), wrong.shape)
    return largest, (
        f"{wrong.sum()} of {wrong.size} values differ; at {list(map(int, worst))} the file"
        f" gives {actual[worst]} and JAX {expected[worst]}"
    )


def with_last_bits_changed(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    random = np.random.default_rng(0)

    def nudged(x: np.ndarray) -> np.ndarray:
        steps = float(jnp.finfo(x.dtype).eps) * random.choice([-1, 1], x.shape)
        return (x * (1 + steps)).astype(x.dtype)

    return [nudged(x) if is_float(x.dtype) else x for x in inputs]


def jittered(graph: Graph) -> Callable[..., list[Any]]:
    """`f(seed, *inputs)`: the graph with every float disturbed as rounding might disturb it.

    This is stochastic arithmetic: an element moves far only if large terms cancelled in it.
    A seed and its negative disturb in opposite directions.
    """

    def call(seed: Any, *inputs: Any) -> list[Any]:
        def disturb(x: Any, *, salt: int) -> Any:
            mixed = lax.iota(np.uint32, math.prod(x.shape)) + np.uint32(salt)
            mixed = mixed * np.uint32(0x9E3779B1) + jnp.abs(seed).astype(np.uint32)
            mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
            step = (mixed ^ (mixed << 13)).astype(np.int32).reshape(x.shape) * 2.0**-31
            info = jnp.finfo(x.dtype)
            ulps = _JITTER_ULPS if info.bits >= 32 else 2
            return x * (1 + step * jnp.sign(seed) * ulps * float(info.eps)).astype(x.dtype)

        op, salts = Op("jitter", disturb, like_first), iter(range(0, 2**32, 7919))

        def visit(b: Builder, node: Node) -> Node | None:
            if node.op.has(Trait.MOVES_DATA) or not any(x.type for x in node.inputs):
                return None
            operands = [b(op, x, salt=next(salts)) if _is_rounded(x) else x for x in node.inputs]
            return b.make(node.op, operands, node.attrs, node.result)

        return evaluate(rewrite(graph, Rewrites(), visit), inputs)

    return call


def _is_rounded(x: Node) -> bool:
    is_inexact = is_float(x.dtype) or is_complex(x.dtype)
    return is_inexact and x.op is not CONSTANT and x.dtype.itemsize > 1
