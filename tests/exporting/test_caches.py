"""Decoding steps, written in the usual ways, whose cost follows the tokens so far."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.files.signature import MAIN
from outjax.targets.registry import choose_format
from tests.support import assert_same, normal

LAYERS, ROOM, HEADS, SHARED, DEPTH = 2, 200, 8, 4, 32


def by_hand(q, k, v, visible):
    k, v = (jnp.repeat(x, HEADS // SHARED, axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(DEPTH)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible, scores, -1e9)), v)


def by_jax(q, k, v, visible):
    return jax.nn.dot_product_attention(q, k, v, mask=visible)


def layer(x, position, write, attend=by_jax):
    k, v = write(jnp.sin(x[:, :, :SHARED]), x[:, :, SHARED:])
    visible = jnp.arange(ROOM) <= position + jnp.arange(x.shape[1])[:, None]
    return x + attend(x, k, v, visible), k, v


def stacked_again(x, position, keys, values, put=None, attend=by_jax):
    put = put or (lambda old, new: lax.dynamic_update_slice_in_dim(old, new, position, 1))
    caches = []
    for old in zip(keys, values):
        x, *new = layer(x, position, lambda *new, old=old: map(put, old, new), attend)
        caches.append(new)
    return x, *map(jnp.stack, zip(*caches))


def indexed_by_layer(x, position, keys, values):
    return stacked_again(
        x, position, keys, values, lambda old, new: old.at[:, position].set(new[:, 0]), by_hand
    )


def one_hot(x, position, keys, values):
    here = (jnp.arange(ROOM) == position)[:, None, None]
    return stacked_again(x, position, keys, values, lambda old, new: jnp.where(here, new, old))


def indexed_in_the_stack(x, position, *caches):
    caches = list(caches)
    for n in range(LAYERS):

        def write(*new, n=n):
            caches[:] = (old.at[n, :, position].set(part[:, 0]) for old, part in zip(caches, new))
            return [cache[n] for cache in caches]

        x = layer(x, position, write)[0]
    return x, *caches


def scanned_layers(x, position, *caches):
    def step(x, old):
        def write(*new):
            return [lax.dynamic_update_slice_in_dim(*pair, position, 1) for pair in zip(old, new)]

        x, *new = layer(x, position, write)
        return x, new

    x, caches = lax.scan(step, x, caches)
    return x, *caches


def several_steps(x, position, *caches):
    def step(at, state):
        return stacked_again(state[0] / 2, at, *state[1:])

    return lax.fori_loop(position, position + 3, step, (x, *caches))


def sliding_window(x, position, keys, values):
    """At position 0 it sees nothing, which JAX takes as seeing everything."""

    def attend(q, k, v, visible):
        return by_jax(q, k, v, visible & (jnp.abs(jnp.arange(ROOM) - position + 5) < 5))

    return stacked_again(x, position, keys, values, attend=attend)


STYLES = [
    stacked_again,
    indexed_by_layer,
    one_hot,
    indexed_in_the_stack,
    scanned_layers,
    several_steps,
    sliding_window,
]
SUFFIXES = ["onnx", "tflite", "c"]


@functools.cache
def caches_of(batch):
    return normal(2, LAYERS, batch, ROOM, SHARED, DEPTH)


def arguments(position, batch=1, tokens=1):
    return normal(batch, tokens, HEADS, DEPTH), np.array(position, np.int32), *caches_of(batch)


def opened(function, path, *args, **options):
    extra = {"machine": "scalar"} if path.suffix == ".c" else {}
    outjax.export(function, args, path, check=False, **options, **extra)
    return choose_format(path, None).opener.get()(MAIN, [], 1)(path)


# The styles differ before a target is reached, so each takes one.
@pytest.mark.parametrize(("style", "suffix"), list(zip(STYLES, itertools.cycle(SUFFIXES))))
def test_a_step_is_right_and_reads_no_further_than_its_position(style, suffix, tmp_path):
    run, jitted = opened(style, tmp_path / f"step.{suffix}", *arguments(5)), jax.jit(style)
    for position in 0, 1, 64, ROOM - 1, ROOM + 3, -2:
        assert_same(run(*arguments(position)), jitted(*arguments(position)))

    x, position, *caches = arguments(20)
    spoilt = np.where(np.arange(ROOM)[:, None, None] < 64, caches, np.nan).astype(np.float32)
    assert_same(run(x, position, *spoilt)[0], jitted(x, position, *caches)[0])


def test_free_batches_and_several_tokens(tmp_path):
    shapes = "b, n, ...", None, "_, b, ...", "_, b, ..."
    options = {"shapes": shapes, "constraints": [f"n <= {ROOM}"]}
    run = opened(stacked_again, tmp_path / "step.onnx", *arguments(5, 2, 3), **options)
    for args in arguments(70, 3, 9), arguments(ROOM - 2, 1, 4):
        assert_same(run(*args), jax.jit(stacked_again)(*args))
