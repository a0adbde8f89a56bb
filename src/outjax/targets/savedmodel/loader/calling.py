"""`call_tf`: a TensorFlow function as a JAX function."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.errors import OutjaxError, Problem, TraceError, UsageError
from outjax.files.signature import MAIN
from outjax.frontend.importer import is_key
from outjax.frontend.sources import source_of_error
from outjax.loading.values import canonical
from outjax.targets.savedmodel import compat, nests
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.loader import Translation, Untranslatable
from outjax.targets.savedmodel.loader.declarations import Declaration, WrongResults
from outjax.targets.savedmodel.loader.gradients import require_saved_gradients
from outjax.targets.savedmodel.loader.host import HostCall
from outjax.targets.savedmodel.variables import Reading
from outjax.targets.savedmodel.writer import static_shape

_UNSPECIFIED: Any = object()


def call_tf(
    callable_tf: Callable[..., Any],
    has_side_effects: bool = True,
    ordered: bool = False,
    output_shape_dtype: Any = _UNSPECIFIED,
    call_tf_graph: bool = False,
) -> Callable[..., Any]:
    """Make a TensorFlow function, Keras model or restored function callable from JAX.

    Its graph is translated to JAX, so it works under `jit`, `grad` and `vmap` and can be exported
    again. Custom gradients are respected, and variables are read at each call. If an op has no
    translation TensorFlow itself is called, and only then do its effects matter.

    Args:
        has_side_effects: Keep a call that has stateful ops even if its results are unused.
        ordered: Keep such calls in order.
        output_shape_dtype: The results' shapes and dtypes. They are always checked, and are needed
            under `jit` where TensorFlow cannot infer them.
        call_tf_graph: Accepted for jax2tf's sake. `convert` always gives plain ops.
    """
    if not callable(callable_tf):
        if MAIN not in getattr(callable_tf, "signatures", ()):
            raise UsageError(f"call_tf needs a callable, not {type(callable_tf).__name__}.")
        callable_tf = functools.partial(_serve, callable_tf)
    declared = None if output_shape_dtype is _UNSPECIFIED else Declaration(output_shape_dtype)
    traces: dict[Any, _Trace] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten(nests.plain((args, kwargs)))
        # Flags such as `training=False` choose a graph, as they do in `tf.function`.
        flags = tuple(leaf if isinstance(leaf, bool | str) else None for leaf in leaves)
        arrays = [_as_array(leaf) for leaf, flag in zip(leaves, flags) if flag is None]
        key = tree, flags, tuple((x.shape, x.dtype) for x in arrays), jax.enable_x64.value
        if key not in traces:

            def flat(*tensors: Tensor) -> Any:
                rest = iter(tensors)
                args, kwargs = jax.tree.unflatten(
                    tree, [next(rest) if x is None else x for x in flags]
                )
                return compat.with_autograph(callable_tf)(*args, **kwargs)

            traces[key] = _Trace(flat, arrays, has_side_effects, ordered, declared)
        return traces[key](arrays)

    call.__name__ = call.__qualname__ = getattr(callable_tf, "__name__", type(callable_tf).__name__)
    return call


def _serve(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model.signatures[MAIN](*args, **kwargs)


def _as_array(leaf: Any) -> Array:
    if isinstance(leaf, Array):
        return jax.random.key_data(leaf) if is_key(leaf) else leaf
    try:
        return jnp.asarray(np.asarray(leaf))
    except (TypeError, NotImplementedError):
        raise UsageError(f"call_tf takes arrays, not this {type(leaf).__name__}.") from None


def _as_result(leaf: Any) -> Tensor:
    kind = f"a {type(leaf).__name__}"
    with contextlib.suppress(TypeError, ValueError):
        tensor = tf.convert_to_tensor(leaf)
        if tensor.dtype.is_numeric or tensor.dtype.is_bool:
            return tensor
        kind = f"{tensor.dtype.name}s"
    raise WrongResults(f"The TensorFlow function returns {kind}, which JAX cannot hold.")


class _Trace:
    """The function on arguments of one type."""

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Sequence[Array],
        has_side_effects: bool,
        ordered: bool,
        declared: Declaration | None,
    ) -> None:
        self._function, self._ordered, self._has_side_effects = function, ordered, has_side_effects
        self._declared, self._untraceable = declared, None
        self._tree: Any = declared.tree if declared else None
        self._types = declared.types if declared else None
        specs = [tf.TensorSpec(static_shape(x.shape), x.dtype) for x in arrays]
        try:
            self._concrete = compat.trace(self._flat, specs)
        except OutjaxError:
            raise
        except Exception as error:
            # It may still run eagerly, as one that calls `.numpy()` does.
            self._untraceable = error
            reason = "TensorFlow, for a function that tf.function cannot trace"
            self._run = HostCall(self._flat, reason, self._types, has_side_effects, ordered)
        else:
            self._run = self._translate(arrays)

    def _flat(self, *tensors: Tensor) -> list[Tensor]:
        results = self._function(*tensors)
        # What an assignment or `tf.print` returns in a graph is no value.
        results = jax.tree.map(
            lambda x: None if isinstance(x, tf.Operation) else x, nests.plain(results)
        )
        results = jax.tree.map(_as_result, results)
        if self._declared:
            self._declared.check(results)
        leaves, self._tree = jax.tree.flatten(results)
        return leaves

    def _translate(self, arrays: Sequence[Array]) -> Any:
        self._translation = Translation(self._concrete)
        try:
            self._translation.check()
            read = Reading(self._translation.handles)
            translated = jax.jit(
                self._translation.function(lambda why, _, inputs: self._on_host(why)(*inputs))
            )
            jax.eval_shape(translated, read.types, list(arrays))
        except Untranslatable as why:
            return self._on_host(why)
        return lambda *arrays: translated(read(), list(arrays))

    def _on_host(self, why: Untranslatable) -> HostCall:
        others = [name for name in self._translation.unknown_ops if name not in str(why)]
        outputs, results = self._concrete.outputs, self._types
        if results is None and all(x.shape.is_fully_defined() for x in outputs):
            results = [
                jax.ShapeDtypeStruct(x.shape, canonical(x.dtype.as_numpy_dtype)) for x in outputs
            ]
        return HostCall(
            lambda *tensors: self._concrete(*tensors) or [],
            f"TensorFlow, for {', '.join([str(why), *others[:5]])}",
            results,
            has_effects=self._has_side_effects and bool(self._translation.effects),
            ordered=self._ordered,
            check_gradient=functools.partial(require_saved_gradients, self._concrete.graph),
            is_graph=True,
        )

    def __call__(self, arrays: Sequence[Array]) -> Any:
        if self._untraceable is None:
            results = self._run(*arrays)
        else:
            results = self._run_untraced(self._untraceable, arrays)
        nest = self._tree.unflatten(results)
        if self._declared:
            self._declared.check(nest)
        return nest

    def _run_untraced(self, error: Exception, arrays: Sequence[Array]) -> list[Array]:
        try:
            return self._run(*arrays)
        except WrongResults:
            raise
        except Exception:
            cause = str(error).strip().rpartition("\n\n    ")[2].strip()[:700]
            problem = Problem(
                f"TensorFlow could not trace the function: {cause}", source_of_error(error)
            )
            raise TraceError(str(problem)) from error
