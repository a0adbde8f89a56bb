"""`output_shape_dtype`: what the caller says that a TensorFlow function returns."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from outjax.errors import UsageError
from outjax.loading.values import canonical
from outjax.targets.savedmodel.compat import tf


class WrongResults(UsageError):
    pass


def _dtype(x: Any) -> np.dtype:
    return canonical(tf.as_dtype(x.dtype).as_numpy_dtype)


def _spelled(x: Any) -> str:
    shape = ["..."] if getattr(x.shape, "rank", 0) is None else x.shape
    return f"{tf.as_dtype(x.dtype).name}[{', '.join('?' if n is None else str(n) for n in shape)}]"


def _paths(nest: Any) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(nest)]


class Declaration:
    def __init__(self, declared: Any) -> None:
        leaves, self.tree = jax.tree.flatten(declared)
        self._paths = _paths(declared)
        try:
            self.types = [jax.ShapeDtypeStruct(tuple(x.shape), _dtype(x)) for x in leaves]
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                "output_shape_dtype takes a jax.ShapeDtypeStruct with every size for each result,"
                f" not {declared!r:.200}."
            ) from None

    def check(self, results: Any) -> None:
        """Of a nest of tensors or arrays. A size that is not yet known passes."""
        if _paths(results) != self._paths:
            raise WrongResults(
                f"The TensorFlow function returns {jax.tree.structure(results)},"
                f" but output_shape_dtype declares {self.tree}."
            )
        for path, result, declared in zip(self._paths, jax.tree.leaves(results), self.types):
            if _dtype(result) != declared.dtype or not has_shape(result, declared.shape):
                raise WrongResults(
                    f"The TensorFlow function's result{path} is {_spelled(result)},"
                    f" but output_shape_dtype declares {_spelled(declared)}."
                )


def has_shape(result: Any, shape: Sequence[Any]) -> bool:
    """Free sizes are compared where both sides have them, as only JAX's arrays can."""
    if isinstance(result, jax.Array):
        return result.shape == tuple(shape)
    known = [n if isinstance(n, int) else None for n in shape]
    return tf.TensorShape(result.shape).is_compatible_with(known)
