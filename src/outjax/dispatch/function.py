"""`outjax.jit`, and the slow half of a call: tracing a new signature."""

import functools
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from outjax.dispatch import arguments, calling
from outjax.dispatch.arguments import ArgumentTypeError, Statics
from outjax.dispatch.routes import Explanation, Route, plan_route
from outjax.errors import UsageError, require
from outjax.frontend import private


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    native: bool = False,
) -> Any:
    """Compile a JAX function, as `jax.jit` does, for calls that take about a microsecond.

    The result takes NumPy arrays, Python scalars and JAX arrays, and returns NumPy arrays. Its
    `explain(*args, **kwargs)` tells whether such a call runs a native kernel or `jax.jit`, and why.
    """
    if fn is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames, native=native
        )
    if not callable(fn):
        raise ArgumentTypeError(f"outjax.jit takes a function, not a {type(fn).__name__}.")
    require("llvmlite", "jit")
    function = _Function(fn, Statics.of(fn, static_argnums, static_argnames), native)
    wrapper = functools.update_wrapper(function.dispatcher(), fn, updated=())
    vars(wrapper).update(explain=function.explain, __reduce_ex__=function.reduce)
    return wrapper


@functools.cache
def _warn_of_slow_dispatch() -> None:
    warnings.warn(
        "The C extension of outjax.jit was not built, so each call costs tens of microseconds more."
        " Install a C compiler and Python's headers, then reinstall outjax.",
        RuntimeWarning,
        stacklevel=4,
    )


class _Function:
    """A function's routes, one for each signature that JAX tells apart."""

    def __init__(self, fn: Callable[..., Any], statics: Statics, native: bool) -> None:
        # JAX hashes the function, which a module that holds arrays does not allow.
        @functools.wraps(fn, updated=())
        def hashable(*args: Any, **kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        try:
            self._jitted = jax.jit(
                hashable, static_argnums=statics.positions, static_argnames=tuple(statics.names)
            )
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None
        self._fn, self._statics, self._native = fn, statics, native
        self._routes: dict[tuple, Route] = {}
        self._lock = threading.RLock()

    def dispatcher(self) -> Callable[..., Any]:
        if calling.extension is not None:
            return calling.extension.Dispatcher(
                self._dispatch_entry,
                self._call_jax,
                arguments.describe,
                jax.tree_util.default_registry.flatten,
                private.configuration,
                private.current_trace,
                private.no_trace,
                private.Array,
                *self._statics,
            )
        _warn_of_slow_dispatch()

        def call(*args: Any, **kwargs: Any) -> Any:
            route, leaves = self._route(args, kwargs)
            if route is None:
                return self._call_jax(*args, **kwargs)
            return route.call(*[leaves[index] for index in route.used])

        return call

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The path of a call with these arguments. Compiles it if need be, but does not run it."""
        route, _ = self._route(args, kwargs)
        if route is None:
            return Explanation("jax.jit", "JAX is tracing the call, or jit is disabled.")
        return route.explanation

    def reduce(self, _protocol: int) -> Any:
        """Pickles by name where the decorator took the function's name, else as a recipe."""
        try:
            named = pkgutil.resolve_name(f"{self._fn.__module__}:{self._fn.__qualname__}")
        except (AttributeError, ImportError, ValueError):
            named = None
        if getattr(named, "explain", None) == self.explain:
            return self._fn.__qualname__
        positions, names = self._statics
        return functools.partial(
            jit, static_argnums=positions, static_argnames=names, native=self._native
        ), (self._fn,)

    def _call_jax(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._jitted(*args, **kwargs)
        return result if private.is_tracing() else jax.tree.map(calling.writable, result)

    def _dispatch_entry(self, /, *args: Any, **kwargs: Any) -> tuple[bytes, Any] | None:
        """Where the leaves that the route uses come in the dispatcher's order, and what to call."""
        route, _ = self._route(args, kwargs)
        if route is None:
            return None
        order = arguments.dispatch_order(self._statics.split(args, kwargs)[1])
        return np.argsort(order)[route.used].astype(np.intp).tobytes(), route.call

    def _route(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Route | None, list[Any]]:
        """The route, which is None for a call that is JAX's business, and the leaves."""
        static, dynamic = self._statics.split(args, kwargs)
        leaves, tree = jax.tree.flatten(dynamic)
        if private.jit_is_disabled.value or private.is_tracing():
            return None, leaves
        types = arguments.leaf_types(dynamic, leaves)
        key = (_static_key(static), tree, tuple(types), private.configuration())
        if key not in self._routes:
            with self._lock:
                if key not in self._routes:
                    self._routes[key] = self._trace(static, tree, types)
        return self._routes[key], leaves

    def _trace(self, static: dict, tree: Any, types: list[arguments.LeafType]) -> Route:
        abstract = {x: jax.ShapeDtypeStruct(*x[:2], weak_type=x.weak_type) for x in set(types)}
        args, kwargs = tree.unflatten([abstract[x] for x in types])
        for place, value in static.items():
            (args if isinstance(place, int) else kwargs)[place] = value
        traced = self._jitted.trace(*args, **kwargs)
        if len(traced.jaxpr.in_avals) != len(types):
            raise UsageError("The function closes over a tracer that outlived its transformation.")
        return plan_route(traced.jaxpr, traced.out_tree, native=self._native)


def _static_key(static: dict[int | str, Any]) -> frozenset:
    for place, value in static.items():
        try:
            hash(value)
        except TypeError:
            raise ArgumentTypeError(
                f"Static argument {place} is a {type(value).__name__}, which cannot be hashed."
                "\n  Pass a hashable value, such as a tuple, or do not mark it static."
            ) from None
    return frozenset((place, type(value), value) for place, value in static.items())
