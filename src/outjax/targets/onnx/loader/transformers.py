"""ONNX Runtime's operators for transformers. Inside, the axes are batch, head, time, feature."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax.errors import Refusal
from outjax.ir.sizes import Dim
from outjax.loading import shapes
from outjax.loading.graphs import Context
from outjax.loading.values import Value, number, to_jax
from outjax.targets.onnx.loader.fused import total
from outjax.targets.onnx.loader.layers import layer_norm
from outjax.targets.onnx.loader.table import add_microsoft


def _heads(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _joined(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def _attend(
    q: Array, k: Array, v: Array, scale: float, bias: Value, visible: Value, cap: float = 0.0
) -> Array:
    if (sharing := q.shape[1] // k.shape[1]) > 1:
        k, v = (jnp.repeat(x, sharing, 1) for x in (k, v))
    scores = q @ k.mT * (scale or 1 / math.sqrt(q.shape[-1]))
    scores = total(cap * jnp.tanh(scores / cap) if cap else scores, bias)
    if visible is not None:
        scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
    return _joined(jax.nn.softmax(scores) @ v)


def _causal(queries: Dim, keys: Dim) -> Array:
    return jnp.arange(keys) <= jnp.arange(queries)[:, None] + (keys - queries)


def _padding_bias(mask: Value, k: Array, fill: float) -> Value:
    """From lengths, from ends and then starts, or from a flag for each key."""
    if mask is None:
        return None
    batch, positions = k.shape[0], jnp.arange(k.shape[2])
    if mask.ndim == 1 and mask.shape[0] == 2 * batch:
        mask = (positions < mask[:batch, None]) & (positions >= mask[batch:, None])
    elif mask.ndim == 1:
        mask = positions < mask.reshape(batch, 1)
    if mask.ndim > 3:
        raise Refusal("has a mask of four axes, which ONNX Runtime does not run on the CPU")
    bias = jnp.where(mask > 0, 0, fill).astype(k.dtype)
    return bias[:, None, None] if mask.ndim == 2 else bias[:, None]


def _attend_with_past(
    q: Array,
    k: Array,
    v: Array,
    past: Sequence[Value],
    mask: Value,
    bias: Value,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Array]:
    if past[0] is not None:
        k, v = (jnp.concatenate(pair, 2) for pair in zip(past, (k, v)))
    if (padding := _padding_bias(mask, k, mask_filter_value)) is not None:
        bias = total(padding, bias)
    visible = _causal(q.shape[2], k.shape[2]) if unidirectional else None
    return [_attend(q, k, v, scale, bias, visible), k, v]


@add_microsoft("Attention", untrained=(3,))
def _load_attention(
    x: Array,
    weights: Array,
    bias: Value = None,
    mask: Value = None,
    past: Value = None,
    score_bias: Value = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0,
    context: Context,
    **options: float,
) -> list[Array]:
    if do_rotary or past_present_share_buffer:
        raise Refusal("rotates or shares its cache, which ONNX Runtime does not on the CPU")
    parts = shapes.split(
        total(x @ weights, bias), qkv_hidden_sizes or [weights.shape[1] // 3] * 3, 2
    )
    q, k, v = (_heads(part, num_heads) for part in parts)
    earlier = [None, None] if past is None else [past[0], past[1]]
    y, *present = _attend_with_past(q, k, v, earlier, mask, score_bias, **options)  # type: ignore[arg-type]
    return [y, jnp.stack(present)] if context.wants(1) else [y]


@add_microsoft("MultiHeadAttention")
def _load_multi_head_attention(
    q: Array,
    k: Value = None,
    v: Value = None,
    bias: Value = None,
    mask: Value = None,
    score_bias: Value = None,
    past_k: Value = None,
    past_v: Value = None,
    *,
    num_heads: int,
    **options: float,
) -> list[Array]:
    def unstacked(x: Array) -> list[Array]:
        return [part.reshape(*x.shape[:2], -1) for part in jnp.unstack(x, axis=3)]

    if q.ndim == 5:
        q, k, v = unstacked(q)
    elif k.ndim == 5:
        k, v = unstacked(k)
    biases = [None] * 3 if bias is None else jnp.split(bias, [q.shape[2], 2 * q.shape[2]])
    # Keys that come as heads were cached, with their bias.
    q, k, v = (
        x if x.ndim == 4 else _heads(total(x, b), num_heads) for x, b in zip((q, k, v), biases)
    )
    return _attend_with_past(q, k, v, (past_k, past_v), mask, score_bias, **options)  # type: ignore[arg-type]


def _rotated(x: Array, positions: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """The first features turn in pairs, by the angles of each position."""
    cos, sin = (shapes.take(table, positions, 0)[:, None] for table in (cos, sin))
    width = 2 * cos.shape[-1]
    if interleaved:
        a, b = x[..., 0:width:2], x[..., 1:width:2]
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(*a.shape[:3], width)
    else:
        a, b = jnp.split(x[..., :width], 2, -1)
        turned = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
    return turned if width == x.shape[-1] else jnp.concatenate([turned, x[..., width:]], -1)


@add_microsoft("RotaryEmbedding", untrained=(2, 3))
def _load_rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    if scale != 1:
        raise Refusal("has a scale, which ONNX Runtime's kernels disagree on")
    half = rotary_embedding_dim // 2 or cos.shape[1]
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * half))
    if positions.ndim < 2:  # only the first
        positions = positions.reshape(1, 1) + jnp.arange(heads.shape[2])
    turned = _rotated(heads, positions, cos[:, :half], sin[:, :half], interleaved)
    return turned if x.ndim == 4 else _joined(turned)


def _appended(cache: Value, new: Array, starts: Array, length: Dim) -> Array:
    """Each sequence's new entries go after its own earlier ones."""
    cache = new[:, :, :0] if cache is None else cache
    room = shapes.pad(cache, [(0, 0), (0, 0), (0, length - cache.shape[2]), (0, 0)], None)
    return jax.vmap(lambda old, x, at: lax.dynamic_update_slice_in_dim(old, x, at, 1))(
        room, new, starts
    )


@add_microsoft("GroupQueryAttention", static=(6,), untrained=(7, 8))
def _load_group_query_attention(
    q: Array,
    k: Value,
    v: Value,
    past_k: Value,
    past_v: Value,
    last: Array,
    longest: Value,
    cos: Value = None,
    sin: Value = None,
    positions: Value = None,
    bias: Value = None,
    *absent: Value,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    context: Context,
) -> list[Array]:
    if smooth_softmax == 1 or qk_output or any(x is not None for x in absent):
        raise Refusal("has sinks, norms or a quantised cache, which outjax does not read")
    if k is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = shapes.split(_heads(q, sum(counts)), counts, 1)
    else:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    count, held = q.shape[2], 0 if past_k is None else past_k.shape[2]
    last = last.reshape(-1)
    starts = jnp.maximum(last + 1 - count, 0)  # a first prompt is padded at its end
    places = starts[:, None] + jnp.arange(count)
    if do_rotary:
        at = places if positions is None else positions
        q, k = (_rotated(x, at, cos, sin, rotary_interleaved) for x in (q, k))
    gives_cache = context.wants(1) or context.wants(2)
    is_open = isinstance(longest, jax.core.Tracer) and not gives_cache
    length = held + count if is_open else jax.core.max_dim(number(longest), held)
    k, v = _appended(past_k, k, starts, length), _appended(past_v, v, starts, length)
    behind = places[:, None, :, None] - jnp.arange(length)
    visible = (behind >= 0) & (jnp.arange(length) <= last[:, None, None, None])
    if local_window_size >= 0:
        visible &= behind < local_window_size
    if bias is not None:
        bias = shapes.pad(bias, [(0, 0)] * 3 + [(0, length - bias.shape[3])], None)
    return [_attend(q, k, v, scale, bias, visible, softcap), k, v]


@add_microsoft("EmbedLayerNormalization")
def _load_embed_layer_normalization(
    ids: Array,
    segments: Value,
    words: Array,
    places: Array,
    kinds: Value,
    scale: Array,
    shift: Array,
    mask: Value = None,
    positions: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Array]:
    summed = total(
        shapes.take(words, ids, 0),
        shapes.slice_axis(places, 0, 0, ids.shape[1])
        if positions is None
        else shapes.take(places, positions, 0),
        None if segments is None else shapes.take(kinds, segments, 0),
    )
    lengths = (
        jnp.zeros(ids.shape[0], jnp.int32) if mask is None else jnp.sum(mask == 1, 1, jnp.int32)
    )
    return [layer_norm(summed, scale, shift, epsilon=epsilon)[0], lengths, to_jax(summed)]
