"""The callable that finds the entry for a call's signature, in C where that was built."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from outjax.dispatch import arguments, calling
from outjax.dispatch.arguments import Statics
from outjax.frontend import private

Entry = tuple[Sequence[int], Callable[..., Any]]  # the leaves to pass on, and what takes them


def dispatcher(
    find: Callable[..., Entry | None], call_jax: Callable[..., Any], statics: Statics
) -> Callable[..., Any]:
    """Asks `find` once for each signature. A call that has no entry goes to `call_jax`."""

    def find_positions(*args: Any, **kwargs: Any) -> tuple[bytes, Any] | None:
        if (entry := find(*args, **kwargs)) is None:
            return None
        order = arguments.dispatch_order(statics.split(args, kwargs)[1])
        return np.argsort(order)[[*entry[0]]].astype(np.intp).tobytes(), entry[1]

    def call(*args: Any, **kwargs: Any) -> Any:
        if (entry := find(*args, **kwargs)) is None:
            return call_jax(*args, **kwargs)
        leaves = jax.tree.leaves(statics.split(args, kwargs)[1])
        return entry[1](*[leaves[index] for index in entry[0]])

    if calling.extension is None:
        _warn_of_slow_dispatch()
        return call
    return calling.extension.Dispatcher(
        find_positions,
        call_jax,
        arguments.describe,
        jax.tree_util.default_registry.flatten,
        private.configuration,
        private.getter(private.current_trace),
        private.no_trace,
        private.Array,
        private.KeyArray,
        *statics,
    )


@functools.cache
def _warn_of_slow_dispatch() -> None:
    warnings.warn(
        "The C extension of outjax.jit was not built, so each call costs tens of microseconds more."
        " Install a C compiler and Python's headers, then reinstall outjax.",
        RuntimeWarning,
        stacklevel=4,
    )
