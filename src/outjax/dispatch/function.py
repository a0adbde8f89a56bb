"""`outjax.jit`, and the slow half of a call: tracing a new signature."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax

from outjax.dispatch import calling
from outjax.dispatch.arguments import ArgumentTypeError, Signature, Statics
from outjax.dispatch.dispatcher import Entry, dispatcher
from outjax.dispatch.pickling import make_picklable
from outjax.dispatch.pointer import kernel_of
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
    With `native=True`, a call that no kernel can run raises instead.
    """
    if fn is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames, native=native
        )
    if not callable(fn):
        raise ArgumentTypeError(f"outjax.jit takes a function, not a {type(fn).__name__}.")
    require("llvmlite", "jit")
    statics = Statics.of(fn, static_argnums, static_argnames)
    function = _Function(fn, statics, native)
    wrapper = dispatcher(function.entry, function.call_jax, statics)
    functools.update_wrapper(wrapper, fn, updated=())
    options: dict[str, Any] = {
        "static_argnums": statics.positions,
        "static_argnames": statics.names,
    }
    vars(wrapper).update(explain=function.explain, kernel=function.kernel)
    make_picklable(wrapper, functools.partial(jit, fn, native=native, **options))
    return wrapper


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
        self._statics, self._native = statics, native
        self._routes: dict[tuple[Signature, Any, bool], Route] = {}
        self._lock = threading.RLock()

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The path of a call with these arguments. Compiles it if need be, but does not run it."""
        if (route := self._route(args, kwargs, self._native)) is None:
            return Explanation("jax.jit", "JAX is tracing the call, or jit is disabled.")
        return route.explanation

    def entry(self, /, *args: Any, **kwargs: Any) -> Entry | None:
        route = self._route(args, kwargs, self._native)
        return (route.used, route.call) if route else None

    def call_jax(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._jitted(*args, **kwargs)
        return result if private.is_tracing() else jax.tree.map(calling.writable, result)

    def kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        """The native code for these arguments: `kernel(*args, out=arrays)` fills the arrays.

        `kernel.ctypes` is the C function, at `kernel.address`. It needs `kernel.scratch_bytes`.
        """
        route = self._route(args, kwargs, self._native)
        if route and route.explanation.path != "native":
            route = self._route(args, kwargs, native=True)
        return kernel_of(route, self._statics, Signature.of(self._statics, args, kwargs))

    def _route(self, args: tuple, kwargs: dict[str, Any], native: bool) -> Route | None:
        """None for a call that is JAX's business."""
        if private.jit_is_disabled.value or private.is_tracing():
            return None
        key = (Signature.of(self._statics, args, kwargs), private.configuration(), native)
        if key not in self._routes:
            with self._lock:
                if key not in self._routes:
                    self._routes[key] = self._trace(key[0], native)
        return self._routes[key]

    def _trace(self, signature: Signature, native: bool) -> Route:
        static, tree, types = signature
        abstract = {x: jax.ShapeDtypeStruct(*x[:2], weak_type=x.weak_type) for x in set(types)}
        args, kwargs = tree.unflatten([abstract[x] for x in types])
        for place, _, value in static:
            (args if isinstance(place, int) else kwargs)[place] = value
        traced = self._jitted.trace(*args, **kwargs)
        if len(traced.jaxpr.in_avals) != len(types):
            raise UsageError("The function closes over a tracer that outlived its transformation.")
        return plan_route(traced.jaxpr, traced.out_tree, native=native)
