"""Reductions, running totals and matrix products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from outjax.loading import arithmetic
from outjax.loading.graphs import Rule
from outjax.loading.values import Value, number, numbers
from outjax.targets.onnx.loader.table import RULES


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    def rule(
        x: Value, axes: Value = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = () if axes is None else tuple(numbers(axes))
        over = chosen if chosen or noop_with_empty_axes else None
        result = function(arithmetic.widened(x), over, keepdims=bool(keepdims))
        return result.astype(x.dtype) if hasattr(result, "astype") else result

    return rule


for _name in ("sum", "prod", "max", "min"):
    _function = functools.partial(arithmetic.reduce, _name)
    RULES[f"Reduce{_name.title()}"] = Rule(_reduction(_function), folds=True, static=(1,))

_COMPOSED: dict[str, Callable[..., Array]] = {
    "Mean": jnp.mean,
    "L1": lambda x, axes, **kept: jnp.sum(jnp.abs(x), axes, **kept),
    "L2": lambda x, axes, **kept: jnp.sqrt(jnp.sum(x * x, axes, **kept)),
    "LogSum": lambda x, axes, **kept: jnp.log(jnp.sum(x, axes, **kept)),
    "LogSumExp": jax.nn.logsumexp,
    "SumSquare": lambda x, axes, **kept: jnp.sum(x * x, axes, **kept),
}
RULES.update({f"Reduce{k}": Rule(_reduction(f), static=(1,)) for k, f in _COMPOSED.items()})


def _position(
    function: Any, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Array:
    if select_last_index:
        return x.shape[axis] - 1 - function(jnp.flip(x, axis), axis, keepdims=bool(keepdims))
    return function(x, axis, keepdims=bool(keepdims))


def _running(name: str, x: Array, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return arithmetic.cumulative(name, x, number(axis), bool(exclusive), bool(reverse))


RULES["ArgMax"] = Rule(functools.partial(_position, jnp.argmax))
RULES["ArgMin"] = Rule(functools.partial(_position, jnp.argmin))
RULES["CumSum"] = Rule(functools.partial(_running, "cumsum"), static=(1,))
RULES["CumProd"] = Rule(functools.partial(_running, "cumprod"), static=(1,))
RULES["MatMul"] = Rule(jnp.matmul)
RULES["Det"] = Rule(jnp.linalg.det)
RULES["Einsum"] = Rule(lambda *operands, equation: jnp.einsum(equation.replace(" ", ""), *operands))


@RULES.add("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    result = (a.mT if transA else a) @ (b.mT if transB else b)
    if alpha != 1:
        result = alpha * result
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else beta * c)
    return result.astype(a.dtype)
