"""Random operators. Each takes a key's words first, which stand in for its seed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from outjax.errors import Refusal
from outjax.loading.graphs import Context, Rule
from outjax.loading.randomness import as_key, categorical
from outjax.loading.values import Value, canonical, number
from outjax.targets.onnx.loader.reading import dtype_of_code
from outjax.targets.onnx.loader.table import RULES


def _normal(key: Array, shape: Any, *, mean: float = 0.0, scale: float = 1.0) -> Array:
    return jax.random.normal(key, shape, jnp.float32) * scale + mean


def _uniform(key: Array, shape: Any, *, low: float = 0.0, high: float = 1.0) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, low, high)


def _draw(
    distribution: Callable[..., Array],
    words: Array,
    like: Value = None,
    *,
    dtype: int = 0,
    seed: float = 0,
    shape: Sequence[int] = (),
    **parameters: float,
) -> Array:
    drawn = distribution(as_key(words), tuple(shape) if like is None else like.shape, **parameters)
    default = drawn.dtype if like is None else like.dtype
    return drawn.astype(canonical(dtype_of_code(dtype) if dtype else default))


for _names, _function in [
    (("RandomNormal", "RandomNormalLike"), functools.partial(_draw, _normal)),
    (("RandomUniform", "RandomUniformLike"), functools.partial(_draw, _uniform)),
]:
    RULES.add(*_names, raw=(1,), untrained=(1,))(_function)


@RULES.add("Bernoulli")
def _load_bernoulli(words: Array, chances: Array, *, dtype: int = 0, seed: float = 0) -> Array:
    hits = jax.random.bernoulli(as_key(words), chances)
    return hits.astype(canonical(dtype_of_code(dtype)) if dtype else chances.dtype)


@RULES.add("Multinomial")
def _load_multinomial(
    words: Array, logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float = 0
) -> Array:
    return categorical(words, logits, sample_size).astype(canonical(dtype_of_code(dtype)))


def _drop_out(
    words: Value,
    x: Array,
    ratio: Value = None,
    training: Value = None,
    *,
    seed: int = 0,
    context: Context,
) -> list[Array]:
    chance = 0.5 if ratio is None else number(ratio)
    if training is None or not number(training) or not chance:
        return [x, jnp.ones(x.shape, bool)] if context.wants(1) else [x]
    if words is None:
        raise Refusal("is put in training mode by an input, so the file has no key to draw from")
    kept = jax.random.bernoulli(as_key(words), 1 - chance, x.shape)
    return [jnp.where(kept, x / (1 - chance), 0), kept]


RULES["Dropout"] = Rule(functools.partial(_drop_out, None), static=(1, 2))
DROPOUT = Rule(_drop_out, static=(2, 3))  # in a file that has a key
