"""NNX modules that `jax.jit` cannot close over, though a call leaves their arrays as they were.

`nnx.RNN` counts random keys that it does not use, and `nnx.scan` writes its layers back.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_REACHED_FROM_OUTSIDE = ("Cannot mutate RngCount", "Cannot extract graph node")


def needs_a_copy(fn: Callable[..., Any], error: BaseException | None) -> bool:
    """Whether tracing failed because `fn` is a module, or its method, made outside the trace."""
    nnx = sys.modules.get("flax.nnx")
    is_module = nnx is not None and isinstance(getattr(fn, "__self__", fn), nnx.Module)
    return is_module and any(phrase in str(error) for phrase in _REACHED_FROM_OUTSIDE)


def _call_a_copy(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, list[tuple]]:
    """The result, and the old and new value of each array that the call replaced."""
    nnx = sys.modules["flax.nnx"]
    module = getattr(fn, "__self__", fn)
    copy = nnx.merge(*nnx.split(module), copy=True)

    def state() -> list[Any]:
        return jax.tree.leaves(nnx.state(copy, nnx.Not(nnx.RngState)))

    before = state()
    result = (copy if fn is module else getattr(copy, fn.__name__))(*args)
    return result, [(old, new) for old, new in zip(before, state()) if old is not new]


def on_a_copy(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _call_a_copy(fn, args)[0]


def changes_state(fn: Callable[..., Any], examples: Sequence[Any]) -> bool:
    """Whether a call changes anything but RNG counts."""

    def still_equal(*args: Any) -> list[jax.Array]:
        _, replaced = _call_a_copy(fn, args)
        return [jnp.array_equal(old, new, equal_nan=True) for old, new in replaced]

    return not all(jax.jit(still_equal)(*examples))
