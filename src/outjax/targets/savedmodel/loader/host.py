"""Calling TensorFlow itself from JAX, for graphs that have no translation."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from outjax.errors import UnsupportedOpError, UsageError
from outjax.ir.sizes import is_static
from outjax.loading.values import canonical, to_jax
from outjax.targets.savedmodel.compat import Tensor, eagerly, tf
from outjax.targets.savedmodel.embedding import embedded
from outjax.targets.savedmodel.loader.declarations import WrongResults, has_shape
from outjax.targets.savedmodel.loader.gradients import prevented

_UNKNOWN_SHAPE = (
    "call_tf cannot tell the shapes of the function's results, which JAX needs under jit and vmap."
    "\n  If they do not depend on the values, pass them as output_shape_dtype=."
)


def is_staged(arrays: Sequence[Any]) -> bool:
    """Whether a call is being traced, even one that has only known arguments."""
    return any(isinstance(x, jax.core.Tracer) for x in (*arrays, lax.neg(np.float32(0))))


def _is_inexact(x: Any) -> bool:
    return jax.numpy.issubdtype(x.dtype, np.inexact)


@dataclass(frozen=True)
class HostCall:
    function: Callable[..., Sequence[Tensor]]  # of flat tensors
    reason: str  # why TensorFlow runs it; an export that refuses it says this
    results: Sequence[Any] | None  # their shapes and dtypes, if known
    has_effects: bool = False
    ordered: bool = False
    check_gradient: Callable[[], None] = lambda: None
    is_graph: bool = False  # `function` also takes the tensors of a graph that is being traced

    def _compute(self, *arrays: Any) -> list[np.ndarray]:
        with eagerly():
            tensors = self.function(*(tf.convert_to_tensor(np.asarray(x)) for x in arrays))
            return [np.asarray(x) for x in tensors]

    def _probe(self, arrays: Sequence[Any]) -> list[Any]:
        """The results' types, where TensorFlow's own inference leaves sizes open."""
        shapes = []
        for make in (np.zeros, np.ones, np.arange) if not self.has_effects else ():
            with contextlib.suppress(tf.errors.OpError):
                results = self._compute(
                    *(make(x.size).astype(x.dtype).reshape(x.shape) for x in arrays)
                )
                shapes.append([x.shape for x in results])
        if not shapes or any(other != shapes[0] for other in shapes):
            raise UsageError(_UNKNOWN_SHAPE)
        return [jax.ShapeDtypeStruct(x.shape, canonical(x.dtype)) for x in results]

    def _values(self, *arrays: Array) -> list[Array]:
        if not is_staged(arrays):
            return [to_jax(x.astype(canonical(x.dtype))) for x in self._compute(*arrays)]
        if self.results is None and not all(is_static(x.shape) for x in arrays):
            raise UnsupportedOpError(f"Free sizes cannot pass through {self.reason}.")
        types = self._probe(arrays) if self.results is None else self.results

        def callback(*arrays: Any) -> list[np.ndarray]:
            results = list(zip(self._compute(*arrays), types))
            for x, type in results:
                if not has_shape(x, type.shape):
                    raise WrongResults(
                        f"The TensorFlow function gave the shape {x.shape}, but under jit it must"
                        f" always give {type.shape}, as inferred or as output_shape_dtype declares."
                    )
            return [x.astype(type.dtype) for x, type in results]

        callback.__name__ = self.reason
        if self.has_effects:
            return io_callback(callback, list(types), *arrays, ordered=self.ordered)
        if self.is_graph:
            vars(callback)["import_rule"] = functools.partial(embedded, self._values, self.function)
        return jax.pure_callback(callback, list(types), *arrays, vmap_method="sequential")

    def _gradients(self, count: int, *tensors: Tensor) -> list[Tensor]:
        inputs, cotangents = tensors[:count], tensors[count:]
        watched = [x for x in inputs if x.dtype.is_floating or x.dtype.is_complex]
        try:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(watched)
                results = [
                    y for y in self.function(*inputs) if y.dtype.is_floating or y.dtype.is_complex
                ]
            # TensorFlow's complex gradients are the conjugates of JAX's.
            seeds = [tf.math.conj(tf.cast(x, y.dtype)) for x, y in zip(cotangents, results)]
            gradients = tape.gradient(results, watched, seeds, unconnected_gradients="zero")
        except LookupError as error:
            raise prevented(str(error)[:500]) from None
        return [tf.math.conj(tf.convert_to_tensor(x)) for x in gradients]

    def __call__(self, *arrays: Array) -> list[Array]:
        function = jax.custom_vjp(lambda *arrays: self._values(*arrays))

        def backward(arrays: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Any, ...]:
            self.check_gradient()
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays if _is_inexact(x)]
            pull_back = functools.partial(self._gradients, len(arrays))
            call = HostCall(pull_back, self.reason, types, is_graph=self.is_graph)
            gradients = iter(call(*arrays, *filter(_is_inexact, cotangents)))
            return tuple(next(gradients) if _is_inexact(x) else None for x in arrays)

        function.defvjp(lambda *arrays: (function(*arrays), arrays), backward)
        return function(*arrays)
