"""Reading TensorFlow variables from JAX, at each call rather than when `jit` traces."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import mlir

from outjax.frontend.importer import Importer, rule
from outjax.ir import Node
from outjax.loading.values import canonical, fits, to_jax
from outjax.targets.savedmodel import compat
from outjax.targets.savedmodel.compat import Tensor, tf


def identity(handle: Tensor) -> int:
    """The same for every reference to one variable."""
    return id(handle)


def holds_array(handle: Tensor) -> bool:
    """Whether the handle is a variable's, and JAX can hold its value."""
    spec = compat.variable_spec(handle)
    if spec is None or not (spec.dtype.is_numeric or spec.dtype.is_bool):
        return False
    return fits(current_value(handle), canonical(dtype_of(handle)))


def dtype_of(handle: Tensor) -> np.dtype:
    spec = compat.variable_spec(handle)
    assert spec is not None
    return np.dtype(spec.dtype.as_numpy_dtype)


def current_value(handle: Tensor) -> np.ndarray:
    with compat.eagerly():
        return np.asarray(
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype_of(handle)).numpy()
        )


class Reading:
    """Some variables, with the types that JAX gives them."""

    def __init__(self, handles: Sequence[Tensor]) -> None:
        self.handles = handles
        self.types = [jax.ShapeDtypeStruct(x.shape, canonical(x.dtype)) for x in self._raw()]

    def _raw(self) -> list[np.ndarray]:
        return [current_value(handle) for handle in self.handles]

    def values(self) -> list[np.ndarray]:
        return [x.astype(type.dtype, copy=False) for x, type in zip(self._raw(), self.types)]

    def __call__(self) -> list[Array]:
        return read_variables.bind(reading=self) if self.handles else []


def read(handles: Sequence[Tensor]) -> list[Array]:
    return Reading(handles)()


read_variables = core.Primitive("read_tensorflow_variables")
read_variables.multiple_results = True
read_variables.def_impl(lambda *, reading: list(map(to_jax, reading.values())))
read_variables.def_abstract_eval(
    lambda *, reading: [jax.core.ShapedArray(type.shape, type.dtype) for type in reading.types]
)
mlir.register_lowering(
    read_variables,
    mlir.lower_fun(lambda *, reading: jax.pure_callback(reading.values, reading.types)),
    cacheable=False,
)


@rule(read_variables.name)
def _import_name(b: Importer, *, reading: Reading) -> list[Node]:
    """An export takes the values of the moment."""
    return [b.constant(value) for value in reading.values()]
