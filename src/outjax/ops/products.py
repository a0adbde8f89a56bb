"""Matrix products, and the layers built from them."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Trait, Type
from outjax.ir.types import BOOL, broadcast_shapes
from outjax.ops.activations import softmax
from outjax.ops.declare import core_op, high_level_op


def split_spec(spec: str) -> tuple[str, str, str]:
    left, right, result = spec.replace("->", ",").split(",")
    return left, right, result


def _contracted(x: Type, y: Type, *, spec: str) -> Type:
    left, right, result = split_spec(spec)
    lengths = dict(zip(left + right, x.shape + y.shape, strict=True))
    return x.with_shape(lengths[label] for label in result)


@core_op(_contracted, Trait.SIGN_AGNOSTIC)
def einsum(x: Array, y: Array, *, spec: str) -> Array:
    """Each label is in two or three of the terms, once in each. Lowered before any target."""
    return jnp.einsum(spec, x, y, preferred_element_type=x.dtype)


def _multiplied(x: Type, y: Type) -> Type:
    return x.with_shape((*broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]))


@core_op(_multiplied, Trait.SIGN_AGNOSTIC, fold=np.matmul)
def matmul(x: Array, y: Array) -> Array:
    """Of matrices, or stacks of them. A stack meets a matrix, or a stack of the same rank."""
    return jnp.matmul(x, y, preferred_element_type=x.dtype)


@matmul.define
def _define_matmul(x: Array, y: Array) -> Array:
    return jnp.sum(x[..., None] * y[..., None, :, :], axis=-2, dtype=x.dtype)


@high_level_op(lambda x, weights, bias: x.with_shape((*x.shape[:-1], weights.shape[1])))
def linear(x: Array, weights: Array, bias: Array) -> Array:
    """Floats `[..., in]`, rank 2 or more, times `[in, out]`, plus `[out]` or a scalar."""
    return matmul(x, weights) + bias


# Masking by an addition is faster than a select, and exact when the fill swallows any real score.
SWALLOWING_FILL = -1e20


def score_offsets(
    bias: Array, mask: Array, square: tuple, fill: float, causal: bool
) -> tuple[Array, Array]:
    """What attention adds to its scores, and which of them are not masked."""
    if causal:
        mask = mask & (jnp.arange(square[0])[:, None] >= jnp.arange(square[1]))
    return jnp.where(mask, bias, jnp.asarray(fill, bias.dtype)), mask


@high_level_op(lambda q, k, v, *_, **__: q.with_shape((*q.shape[:3], v.shape[3])), controls=(4,))
def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array,
    mask: Array,
    *,
    scale: float,
    fill: float,
    causal: bool,
) -> Array:
    """Operands are `[batch, heads, length, depth]`; `k` and `v` may have fewer heads.

    `bias` and `mask` broadcast against the scores, and are 0 and True when absent. A score that
    is masked, or above the diagonal when `causal`, becomes `fill`.
    """
    batch, heads, queries, depth = q.shape
    shared, keys = k.shape[1:3]
    # The heads that share a key become more rows of one product, so that keys are not repeated.
    rows = (batch, shared, heads // shared * queries)
    scores = matmul((q * scale).reshape(*rows, depth), k.swapaxes(2, 3))
    scores = scores.reshape(batch, heads, queries, keys)
    offsets, mask = score_offsets(bias, mask, (queries, keys), fill, causal)
    scores = scores if fill <= SWALLOWING_FILL else scores * mask.astype(q.dtype)
    weights = softmax(scores + offsets, axis=3)
    return matmul(weights.reshape(*rows, keys), v).reshape(batch, heads, queries, v.shape[3])


def _recurrent_type(x: Type, w: Type, r: Type, bias: Type, *rest: Type, **_: bool) -> list:
    states = [state for state in rest if state.dtype != BOOL]
    return [*states, x.with_shape((x.shape[0], *states[0].shape))]


def _unless_masked(mask: Sequence[Array], new: Array, old: Array) -> Array:
    return jnp.where(mask[0][:, None], new, old) if mask else new


@high_level_op(_recurrent_type, controls=(6,))
def lstm(
    x: Array, w: Array, r: Array, bias: Array, h: Array, c: Array, *mask: Array, reverse: bool
) -> tuple[Array, Array, Array]:
    """Over `[time, batch, in]`, giving the last `h` and `c` and every `h`.

    Columns of `w [in, 4n]`, `r [n, 4n]` and `bias [4n]` are the input, output, forget, cell gates.
    Where a `mask [time, batch]` is false, the state stays as it is.
    """
    n = h.shape[1]

    def step(state: tuple[Array, Array], item: tuple) -> tuple[tuple[Array, Array], Array]:
        projected, *is_real = item
        gates = projected + linear(state[0], r, jnp.zeros((), r.dtype))
        i, o, f = jnp.split(lax.logistic(gates[:, : 3 * n]), 3, axis=1)
        cell = f * state[1] + i * jnp.tanh(gates[:, 3 * n :])
        hidden = _unless_masked(is_real, o * jnp.tanh(cell), state[0])
        return (hidden, _unless_masked(is_real, cell, state[1])), hidden

    (h, c), history = lax.scan(step, (h, c), (linear(x, w, bias), *mask), reverse=reverse)
    return h, c, history


@high_level_op(_recurrent_type, controls=(5,))
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array,
    h: Array,
    *mask: Array,
    reverse: bool,
    reset_first: bool = False,
) -> tuple[Array, Array]:
    """Over `[time, batch, in]`, giving the last `h` and every `h`. A mask is as in `lstm`.

    Columns of `w [in, 3n]` and `r [n, 3n]` are the update, reset and candidate gates. `bias [6n]`
    holds the bias of `w` and then that of `r`; the reset gate applies after the latter, or with
    `reset_first` to `h`.
    """
    n = h.shape[1]

    def step(hidden: Array, item: tuple) -> tuple[Array, Array]:
        projected, *is_real = item
        direct = 2 * n if reset_first else 3 * n
        recurrent = linear(hidden, r[:, :direct], bias[3 * n : 3 * n + direct])
        gates = lax.logistic(projected[:, : 2 * n] + recurrent[:, : 2 * n])
        update, reset = jnp.split(gates, 2, axis=1)
        if reset_first:
            recalled = linear(reset * hidden, r[:, 2 * n :], bias[5 * n :])
        else:
            recalled = reset * recurrent[:, 2 * n :]
        candidate = jnp.tanh(projected[:, 2 * n :] + recalled)
        hidden = _unless_masked(is_real, candidate + update * (hidden - candidate), hidden)
        return hidden, hidden

    return lax.scan(step, h, (linear(x, w, bias[: 3 * n]), *mask), reverse=reverse)
