"""`convert`: a JAX function as a TensorFlow function."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import Problem, UsageError
from outjax.frontend import compat
from outjax.frontend.importer import is_key
from outjax.frontend.mistakes import explained
from outjax.frontend.shapes import specs_by_leaf
from outjax.frontend.sources import source_of
from outjax.ir import Type
from outjax.ir.types import is_complex
from outjax.loading.values import canonical
from outjax.targets.savedmodel import nests
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.lowering import Lowered, check_sizes
from outjax.targets.savedmodel.variables import read_variables
from outjax.targets.savedmodel.writer import static_shape

_NO_TANGENT = "float0"


def convert(
    fun_jax: Callable[..., Any],
    *,
    polymorphic_shapes: Any = None,
    polymorphic_constraints: Sequence[str] = (),
    with_gradient: bool = True,
    enable_xla: bool | None = None,
    native_serialization: bool | None = None,
    native_serialization_platforms: Sequence[str] | None = None,
    native_serialization_disabled_checks: Sequence[Any] = (),
) -> Callable[..., Any]:
    """Make a JAX function callable on tensors, variables and nests of them, as plain ops.

    Args:
        polymorphic_shapes: Free sizes, such as `["b, ..."]`: one entry for each positional
            argument, or one string for all.
        polymorphic_constraints: Relations between them, such as `"b >= 2"`.
        with_gradient: Give TensorFlow JAX's gradient. Otherwise asking for one is an error.

    The other keywords are jax2tf's. They concern a serialised XLA module, and there is none here,
    so they matter only where `native_serialization_platforms` would choose a branch.
    """
    if not callable(fun_jax):
        raise UsageError(f"convert needs a callable, not {type(fun_jax).__name__}.")
    constraints = (
        (polymorphic_constraints,)
        if isinstance(polymorphic_constraints, str)
        else tuple(polymorphic_constraints)
    )
    conversions: dict[Any, _Conversion] = {}

    def converted(*args: Any, **kwargs: Any) -> Any:
        given = nests.plain((args, kwargs))
        arguments = jax.tree.map(_as_tensor, given)
        kinds = tuple(map(_kind, jax.tree.leaves(given)))
        tensors, tree = jax.tree.flatten(arguments)
        types = [
            *_types(arguments[0], polymorphic_shapes, constraints),
            *_types((arguments[1],), None, ()),
        ]
        key = tree, kinds, tuple(map(str, types)), jax.enable_x64.value
        if (conversion := conversions.get(key)) is None:
            with jax.core.eval_context():
                platforms = native_serialization_platforms or ()
                conversion = _Conversion(fun_jax, tree, types, kinds, platforms)
            if not conversion.reads_variables:
                conversions[key] = conversion
        tensors = list(map(_with_static_shape, tensors, types))
        check_sizes([type.shape for type in types], constraints, tensors)
        return conversion(tensors, with_gradient)

    converted.__name__ = converted.__qualname__ = getattr(fun_jax, "__name__", "converted")
    converted.__doc__ = fun_jax.__doc__
    # AutoGraph would rewrite the user's JAX code too.
    return tf.autograph.experimental.do_not_convert(converted)


def _kind(leaf: Any) -> Any:
    """What a tensor cannot say of an argument: a key's implementation, or that it is a `float0`."""
    if isinstance(leaf, jax.Array) and is_key(leaf):
        return jax.random.key_impl(leaf)
    return _NO_TANGENT if isinstance(leaf, np.ndarray) and leaf.dtype == jax.dtypes.float0 else None


def _as_given(x: jax.Array, type: Type, kind: Any) -> Any:
    if kind == _NO_TANGENT:
        return np.zeros(x.shape, jax.dtypes.float0)
    if kind is not None:
        return jax.random.wrap_key_data(x, impl=kind)
    return jax.lax.complex(x[..., 0], x[..., 1]) if is_complex(type.dtype) else x


def _as_tensor(leaf: Any) -> Tensor:
    """With the dtype that JAX would give it."""
    if isinstance(leaf, jax.core.Tracer):
        raise UsageError(
            "A converted function takes TensorFlow values, not those that JAX is tracing."
            "\n  Call the JAX function itself, or wrap this one in outjax.tf.call_tf."
        )
    if isinstance(leaf, jax.Array):
        leaf = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    elif _kind(leaf) == _NO_TANGENT:
        leaf = np.zeros(leaf.shape, bool)
    elif isinstance(leaf, int | float | complex):
        dtype = canonical(np.int64) if type(leaf) is int else None
        try:
            leaf = np.asarray(leaf, dtype)
        except OverflowError:
            raise UsageError(f"The argument {leaf} does not fit in {dtype}.") from None
    try:
        tensor = tf.convert_to_tensor(leaf)
        if tensor.dtype.is_numeric or tensor.dtype.is_bool:
            return tf.cast(tensor, canonical(tensor.dtype.as_numpy_dtype))
    except (TypeError, ValueError):
        pass
    kind = f"{leaf.dtype.name} tensor" if isinstance(leaf, tf.Tensor) else type(leaf).__name__
    raise UsageError(f"A converted function takes dense tensors of numbers, not this {kind}.")


def _types(nest: tuple, shapes: Any, constraints: Sequence[str]) -> list[Type]:
    tensors = jax.tree.leaves(nest)
    if any(x.shape.rank is None for x in tensors):
        raise UsageError("A converted function needs to know the rank of each argument.")
    if isinstance(shapes, str):
        shapes = [shapes] * len(nest)
    try:
        scope = jax.export.SymbolicScope(constraints)
        resolved = [
            jax.export.symbolic_shape(spec, scope=scope, like=tuple(x.shape))
            for spec, x in zip(specs_by_leaf(shapes, nest), tensors)
        ]
    except (IndexError, TypeError, ValueError) as error:
        given = ", ".join(str(x.shape) for x in tensors[:12])
        raise UsageError(
            f"polymorphic_shapes={shapes!r:.200} does not fit the arguments' shapes {given}."
            f"\n  {str(error).strip()[:400]}"
            '\n  Each size that is None in TensorFlow needs a name, as in ["b, ..."].'
        ) from None
    return [
        Type(tuple(shape), np.dtype(x.dtype.as_numpy_dtype)) for shape, x in zip(resolved, tensors)
    ]


def _with_static_shape(tensor: Tensor, type: Type) -> Tensor:
    shape = tf.TensorShape(static_shape(type.shape))
    return tensor if tensor.shape.is_subtype_of(shape) else tf.ensure_shape(tensor, shape)


def _refuse_platform_branches(jaxpr: Any) -> None:
    """JAX's own uses of `platform_dependent` agree across platforms, but a user's need not."""
    library = os.path.dirname(jax.__file__) + os.sep
    for eqn in compat.equations(jaxpr):
        if eqn.primitive.name != "platform_index":
            continue
        calls = itertools.pairwise(code for code, _ in compat.frames(eqn))
        caller = next(
            (outer for code, outer in calls if code.co_name == "platform_dependent"), None
        )
        if caller and not caller.co_filename.startswith(library):
            cause = "native_serialization_platforms would choose a branch of platform_dependent."
            remedy = "Plain ops always take the CPU's: call the branch that you want."
            raise UsageError(str(Problem(cause, source_of(eqn), remedy)))


class _Conversion:
    """The function on arguments of one type. Inside, a complex array has a last axis of two."""

    def __init__(
        self,
        function: Callable[..., Any],
        tree: Any,
        types: Sequence[Type],
        kinds: Sequence[Any],
        platforms: Sequence[str],
    ) -> None:
        self._tree: Any = None

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = tree.unflatten(map(_as_given, arrays, types, kinds))
            results, self._tree = jax.tree.flatten(function(*args, **kwargs))
            self._is_complex = [not is_key(y) and jnp.iscomplexobj(y) for y in results]
            return [
                jnp.stack([y.real, y.imag], -1) if paired else y
                for y, paired in zip(results, self._is_complex)
            ]

        real_types = [
            Type((*type.shape, 2), np.finfo(type.dtype).dtype) if is_complex(type.dtype) else type
            for type in types
        ]
        with explained():
            jaxpr = jax.make_jaxpr(flat)(*(type.abstract() for type in real_types))
        if set(platforms) - {"cpu"}:
            _refuse_platform_branches(jaxpr)
        self.reads_variables = any(
            eqn.primitive is read_variables for eqn in compat.equations(jaxpr)
        )
        self._lowered = Lowered(jaxpr, embeds=True)

    def __call__(self, tensors: Sequence[Tensor], with_gradient: bool) -> Any:
        inputs = [
            tf.stack([tf.math.real(x), tf.math.imag(x)], -1) if x.dtype.is_complex else x
            for x in tensors
        ]
        outputs = self._lowered(inputs, with_gradient=with_gradient)
        return self._tree.unflatten(
            tf.complex(*tf.unstack(y, 2, -1)) if paired else y
            for y, paired in zip(outputs, self._is_complex)
        )
