"""NNX modules that count their random keys without using them, as `nnx.RNN` does."""

import sys
from collections.abc import Callable
from typing import Any

import jax


def only_counts_keys(fn: Callable[..., Any], error: BaseException | None) -> bool:
    """Whether tracing failed because a module, or its method, advanced an RNG stream."""
    nnx = sys.modules.get("flax.nnx")
    is_module = nnx is not None and isinstance(getattr(fn, "__self__", fn), nnx.Module)
    return is_module and "Cannot mutate RngCount" in str(error)


def on_a_copy(fn: Callable[..., Any], error: Exception) -> Callable[..., Any]:
    """`fn` on a fresh copy of its module. Raises `error` if it changes anything but RNG counts."""
    nnx = sys.modules["flax.nnx"]
    module = getattr(fn, "__self__", fn)

    def call(*args: Any) -> Any:
        copy = nnx.merge(*nnx.split(module), copy=True)

        def state() -> list[Any]:
            return jax.tree.leaves(nnx.state(copy, nnx.Not(nnx.RngState)))

        before = state()
        result = (copy if fn is module else getattr(copy, fn.__name__))(*args)
        if any(old is not new for old, new in zip(before, state())):
            raise error
        return result

    return call
