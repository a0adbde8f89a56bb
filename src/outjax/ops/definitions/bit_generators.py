"""`lax.rng_bit_generator`, with the bits that XLA gives on the CPU.

The state is four uint32: a 64-bit key and a 64-bit counter, low words first.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.ir import Shape, Trait
from outjax.ir.sizes import is_static
from outjax.ir.types import U32, U64
from outjax.ops.declare import primitive
from outjax.ops.definitions.bits import multiply_high
from outjax.ops.definitions.random import counters, joined_words, threefry

_PHILOX_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_PHILOX_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def _plus(words: list[Array], amount: Array) -> list[Array]:
    """Adds to a number of several words."""
    total = []
    for word in words:
        total.append(word + amount)
        amount = (total[-1] < word).astype(U32)
    return total


def _philox(state: list[Array], shape: Shape, dtype: np.dtype) -> tuple[int, Array]:
    """Ten rounds of Philox-4x32. Gives how many counters it used, and the bits."""
    words = math.prod(shape) * (2 if dtype == U64 else 1)
    used = -(-words // 4)
    key, x = state[:2], _plus([*state[2:], *state[:2]], counters(used))
    first, second = _PHILOX_MULTIPLIERS
    for _ in range(10):
        x = [
            multiply_high(x[2], second) ^ x[1] ^ key[0],
            x[2] * second,
            multiply_high(x[0], first) ^ x[3] ^ key[1],
            x[0] * first,
        ]
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS)]
    bits = jnp.stack(x, -1).ravel()[:words]
    return used, (joined_words(bits[1::2], bits[::2]) if dtype == U64 else bits).reshape(shape)


def _threefry(state: list[Array], shape: Shape, dtype: np.dtype) -> tuple[int, Array]:
    def hashed(shape: Shape) -> tuple[Array, Array]:
        return threefry(*state[:2], *_plus(state[2:], counters(math.prod(shape)).reshape(shape)))

    if dtype == U64:
        return math.prod(shape), joined_words(*hashed(shape)[::-1])
    # The two words of a hash are neighbours along the first even axis, or else the longest.
    sizes = shape or (1,)
    axis = next((n for n, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    half = (*sizes[:axis], (sizes[axis] + 1) // 2, *sizes[axis + 1 :])
    bits = lax.collapse(jnp.stack(hashed(half), axis + 1), axis, axis + 2)
    return math.prod(half), lax.slice_in_dim(bits, 0, sizes[axis], axis=axis).reshape(shape)


@primitive("rng_bit_generator", traits=Trait.BIT_LEVEL)
def rng_bit_generator(
    key: Array, *, shape: Shape, dtype: np.dtype, algorithm: lax.RandomAlgorithm
) -> tuple[Array, Array]:
    if not is_static(shape) or dtype.kind != "u":
        raise Refusal("rng_bit_generator is exported only for fixed shapes of unsigned integers.")
    state = list(lax.bitcast_convert_type(key, U32).ravel())
    generate = _threefry if algorithm == lax.RandomAlgorithm.RNG_THREE_FRY else _philox
    used, bits = generate(state, shape, dtype)
    after = jnp.stack([*state[:2], *_plus(state[2:], jnp.asarray(used, U32))])
    after = after if key.dtype == U32 else lax.bitcast_convert_type(after.reshape(2, 2), key.dtype)
    return after, bits.astype(dtype)
