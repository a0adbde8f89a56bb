"""JAX's Threefry generator, bit for bit. A key is a last axis of two uint32."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.ir import Dim, Shape, Trait, Type
from outjax.ir.types import F32, I32, U32, U64, broadcast_shapes
from outjax.ops.declare import primitive
from outjax.ops.definitions.bits import shifted_down
from outjax.ops.elementwise import convert
from outjax.ops.indexing import lookup

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)
_UPPER = np.array([0, 1], F32).reshape(2, 1, 1)
_ZERO = np.uint32(0)


@primitive("threefry2x32", traits=Trait.BIT_LEVEL | Trait.BROADCASTS)
def threefry(key0: Array, key1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    """Twenty rounds of Threefry-2x32 (Salmon and others, 2011). The operands broadcast."""
    keys = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            # A rotation, from the kernels that every runtime has and runs fastest.
            x1 = (x1 * np.uint32(2**turn) + shifted_down(x1, 32 - turn)) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + np.uint32(group))
    return x0, x1


def threefry_in_floats(*words: Array) -> tuple[Array, ...]:
    """With no loop. A word is `[2, 1, n]` halves to be added, and `[2, 16, n]` bits to be mixed."""
    shape = jnp.broadcast_shapes(*(x.shape for x in words))
    places = 2 ** np.arange(16, dtype=F32)[None, :, None]

    def halves(x: Array) -> Array:
        high = shifted_down(x, 16)
        parts = [jnp.broadcast_to(part.astype(I32), shape) for part in (x - high * 2**16, high)]
        return jnp.stack(parts).reshape(2, 1, math.prod(shape)).astype(F32)

    def bits(x: Array) -> Array:
        """Halves are sums that have not wrapped, so the carry is made only here."""
        heads = jnp.floor((x + jnp.floor(x[:1] / 2**16) * _UPPER) / places)
        return heads - 2 * jnp.floor(heads / 2)

    def packed(x: Array) -> Array:
        return jnp.sum(x * places, 1, keepdims=True)

    key0, key1, x0, x1 = map(halves, words)
    parity = bits(halves(jnp.asarray(_KEY_PARITY)))
    keys = (key0, key1, packed(jnp.abs(jnp.abs(bits(key0) - bits(key1)) - parity)))
    x0, x1 = x0 + key0, bits(x1 + key1)
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + packed(x1)
            rotated = lookup(
                lax.collapse(x1, 0, 2), np.roll(np.arange(32, dtype=I32), turn), axis=0
            )
            x1 = jnp.abs(rotated.reshape(x1.shape) - bits(x0))
        x0 = x0 + keys[group % 3]
        x1 = bits(packed(x1) + keys[(group + 1) % 3] + group * (1 - _UPPER))
    # Besides the order, the lookup ends tract's search for masks, which these rounds would prolong.
    results = (
        convert(lookup(packed(x), np.array([1, 0], I32), axis=0), dtype=I32) for x in (bits(x0), x1)
    )
    return tuple((y[0] * 2**16 + y[1]).astype(U32).reshape(shape) for y in results)


def _hashed_types(*operands: Type) -> list[Type]:
    rank = max(x.rank for x in operands)
    return [Type(broadcast_shapes(*((1,) * (rank - x.rank) + x.shape for x in operands)), U32)] * 2


threefry.infer = _hashed_types


def counters(count: Dim) -> Array:
    if isinstance(count, int) and count >= 2**31:
        raise Refusal(f"{count} random numbers are too many to draw at once.")
    return lax.iota(U32, count)


def _word_pairs(keys: Array, shape: Shape) -> tuple[Array, Array]:
    """With `jax_threefry_partitionable`: each element hashes its own position."""
    first, second = threefry(keys[..., :1], keys[..., 1:], _ZERO, counters(math.prod(shape)))
    return first.reshape(keys.shape[:-1] + shape), second.reshape(keys.shape[:-1] + shape)


def _word_stream(keys: Array, count: Dim) -> Array:
    """Without it: the first half of the positions is hashed together with the second."""
    half = (count + 1) // 2
    early = counters(half)
    late = early + jnp.asarray(half, U32)
    late = jnp.where(late == jnp.asarray(count, U32), _ZERO, late)
    words = jnp.concatenate(threefry(keys[..., :1], keys[..., 1:], early, late), -1)
    return lax.slice_in_dim(words, 0, count, axis=-1)


def joined_words(high: Array, low: Array) -> Array:
    return high.astype(U64) * np.uint64(2**32) + low.astype(U64)


@primitive("random_seed", traits=Trait.BIT_LEVEL)
def random_seed(seeds: Array) -> Array:
    high = shifted_down(seeds, 32) if seeds.dtype.itemsize == 8 else jnp.zeros_like(seeds)
    return jnp.stack([high.astype(U32), seeds.astype(U32)], -1)


@primitive("random_fold_in", traits=Trait.BIT_LEVEL)
def random_fold_in(keys: Array, data: Array) -> Array:
    return jnp.stack(threefry(keys[..., 0], keys[..., 1], _ZERO, data.astype(U32)), -1)


@primitive("random_split", traits=Trait.BIT_LEVEL)
def random_split(keys: Array, *, shape: Shape, threefry_partitionable: bool = True) -> Array:
    if threefry_partitionable:
        return jnp.stack(_word_pairs(keys, shape), -1)
    return _word_stream(keys, 2 * math.prod(shape)).reshape(*keys.shape[:-1], *shape, 2)


@primitive("raw_bits", traits=Trait.BIT_LEVEL)
def raw_bits(keys: Array, *, shape: Shape, threefry_partitionable: bool = True) -> tuple[Any, ...]:
    if threefry_partitionable:
        return _word_pairs(keys, shape)
    halves = random_split(keys, shape=(2,), threefry_partitionable=False)
    streams = (_word_stream(halves[..., n, :], math.prod(shape)) for n in range(2))
    return tuple(stream.reshape(keys.shape[:-1] + shape) for stream in streams)


@primitive("random_bits", traits=Trait.BIT_LEVEL)
def random_bits(
    keys: Array,
    *,
    bit_width: int,
    shape: Shape,
    num_streams: int | None = None,
    threefry_partitionable: bool = True,
) -> Array | tuple[Array, ...]:
    """Releases of JAX that have `num_streams` expect a tuple, even of one stream."""
    dtype = np.dtype(f"uint{bit_width}")
    # No operand is 64 bits wide, so the definition would be traced without x64.
    with jax.enable_x64(dtype == U64):
        if num_streams is not None and num_streams > 1:
            return _several_streams(keys, dtype, shape, num_streams, threefry_partitionable)
        if threefry_partitionable:
            first, second = _word_pairs(keys, shape)
            bits = joined_words(first, second) if dtype == U64 else (first ^ second).astype(dtype)
        else:
            bits = _bits_of_stream(keys, dtype, math.prod(shape)).reshape(keys.shape[:-1] + shape)
    return bits if num_streams is None else (bits,)


def _bits_of_stream(keys: Array, dtype: np.dtype, count: Dim) -> Array:
    words = _word_stream(keys, (count * dtype.itemsize + 3) // 4)
    if dtype == U64:
        return joined_words(*jnp.split(words, 2, -1))
    pieces = lax.collapse(lax.bitcast_convert_type(words, dtype), keys.ndim - 1)
    return lax.slice_in_dim(pieces, 0, count, axis=-1)


def _several_streams(
    keys: Array, dtype: np.dtype, shape: Shape, count: int, partitionable: bool
) -> tuple[Array, ...]:
    """A key gives two words for each element, so more take a split."""
    sources = [keys]
    if (needed := count if dtype == U64 else count // 2) > 1:
        split = random_split(keys, shape=(needed,), threefry_partitionable=partitionable)
        sources = list(jnp.unstack(split, axis=-2))
    pairs = [raw_bits(key, shape=shape, threefry_partitionable=partitionable) for key in sources]
    if dtype == U64:
        return tuple(joined_words(*pair) for pair in pairs)
    return tuple(word.astype(dtype) for pair in pairs for word in pair)


@primitive("iota_2x32_shape")
def wide_positions(*, shape: Shape) -> tuple[Array, Array]:
    """The high and low words of each element's position."""
    return jnp.zeros(shape, U32), counters(math.prod(shape)).reshape(shape)
