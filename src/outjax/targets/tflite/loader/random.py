"""Random builtins. Each takes a key's words first, which stand in for its seeds."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from outjax.loading.graphs import Rule
from outjax.loading.randomness import as_key, categorical
from outjax.loading.values import Value, number, numbers
from outjax.targets.tflite.loader.table import RULES


def _draw(distribution: Any, words: Array, shape: Value, **seeds: int) -> Array:
    return distribution(as_key(words), tuple(numbers(shape)), jnp.float32)


RULES["RANDOM_STANDARD_NORMAL"] = Rule(functools.partial(_draw, jax.random.normal), static=(1,))
RULES["RANDOM_UNIFORM"] = Rule(functools.partial(_draw, jax.random.uniform), static=(1,))


@RULES.add("MULTINOMIAL", static=(2,))
def _load_multinomial(words: Array, logits: Array, count: Value, **seeds: int) -> Array:
    return categorical(words, logits, number(count))
