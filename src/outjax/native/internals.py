"""Private parts of JAX that calls need, each because the public way takes microseconds."""

from typing import Any

import jax
from jax._src import array, config

JAX_ARRAY = array.ArrayImpl
# Every setting that can change a trace, as a tuple. It runs no Python.
configuration = config.trace_context


def key_words(leaf: Any) -> Any:
    """The uint32 array inside an array of PRNG keys, or None for any other leaf."""
    return getattr(leaf, "_base_array", None) if isinstance(leaf, jax.Array) else None


def key_kind(keys: Any) -> Any:
    return keys._impl
