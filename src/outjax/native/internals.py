"""Private parts of JAX that calls need, each because the public way takes microseconds."""

from typing import Any

from jax._src import array, config, core
from jax._src.random import prng

JAX_ARRAY = array.ArrayImpl
_KEY_ARRAY = prng.PRNGKeyArray
# Every setting that can change a trace, as a tuple. It runs no Python.
configuration = config.trace_context
# Its `value` is the innermost transformation at work.
current_trace, NO_TRACE = core.trace_state_strong_ref, core.eval_trace


def is_tracing() -> bool:
    return current_trace.value is not NO_TRACE


def jit_is_disabled() -> bool:
    return bool(config.disable_jit.value)


def key_words(leaf: Any) -> Any:
    """The uint32 array inside an array of PRNG keys, or None for any other leaf."""
    return leaf._base_array if type(leaf) is _KEY_ARRAY else None


def key_kind(keys: Any) -> Any:
    return keys._impl


def keys_from_words(words: Any, dtype: Any) -> Any:
    return _KEY_ARRAY(key_kind(dtype), words)
