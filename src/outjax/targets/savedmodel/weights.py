"""Turning the arrays that a function closes over into variables, one for each distinct array."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from outjax.frontend import compat
from outjax.frontend.importer import is_key
from outjax.ir import Data, Type
from outjax.loading.values import is_float
from outjax.targets.savedmodel import variables
from outjax.targets.savedmodel.compat import tf

# Smaller tables of integers stay constants, whose values the passes can use.
_LARGEST_CONSTANT = 1 << 16


class Weights:
    """The variables of one SavedModel, shared by its functions."""

    def __init__(self) -> None:
        self.variables: list[Any] = []
        self._by_key: dict[Any, Any] = {}
        self._sources: list[Any] = []  # kept, so that no address is used twice
        self._flipped: set[Any] = set()  # keys whose variable holds their transpose
        self._by_value: dict[Data, Any] = {}

    def lift(self, jaxpr: Any) -> tuple[Any, list[Any]]:
        """A jaxpr that takes its weights as further arguments, and their variables."""
        used: dict[Any, Any] = {}
        earlier = dict(self._by_value)

        def note(key: Any, array: np.ndarray) -> np.ndarray:
            if key not in self._by_key:
                self._sources.append(array)
                self._by_key[key] = self._variable(key, array, earlier)
            used[key] = self._by_key[key]
            return array

        inputs = [Type.of(aval).abstract() for aval in jaxpr.in_avals]
        jax.eval_shape(lambda *arrays: _evaluate(jaxpr, arrays, note), *inputs)

        def lifted(*arrays: Any) -> list[Any]:
            given = dict(zip(used, arrays[len(inputs) :]))
            given |= {key: given[key].T for key in given.keys() & self._flipped}
            return _evaluate(jaxpr, arrays[: len(inputs)], lambda key, _: given[key])

        types = [jax.ShapeDtypeStruct(v.shape, v.dtype.as_numpy_dtype) for v in used.values()]
        return jax.make_jaxpr(lifted)(*inputs, *types), list(used.values())

    def _variable(self, key: Any, array: np.ndarray, earlier: dict[Data, Any]) -> Any:
        """JAX copies a float64 array at each use, so such copies are found by their values."""
        may_be_copy = array.flags.writeable and bool((array != array.flat[0]).any())
        if may_be_copy and Data(array) in earlier:
            return earlier.pop(Data(array))
        is_matrix = may_be_copy and array.ndim == 2 and not np.array_equal(array, array.T)
        if is_matrix and Data(array.T) in self._by_value:
            self._flipped.add(key)
            return self._by_value[Data(array.T)]
        name = f"weight_{len(self.variables)}"
        self.variables.append(tf.Variable(array, trainable=_is_trainable(array), name=name))
        if may_be_copy:
            self._by_value[Data(array)] = self.variables[-1]
        return self.variables[-1]


def _is_trainable(array: np.ndarray) -> bool:
    return bool(is_float(array.dtype) and np.isfinite(array).all())


# Gives what to use for a weight, from its identity and its value.
Substitute = Callable[[Any, np.ndarray], Any]


def _weight(const: Any, substitute: Substitute) -> Any:
    if is_key(const) or isinstance(const, jax.Ref):
        return const
    array = np.asarray(const)
    if array.size == 0 or not (is_float(array.dtype) or array.size > _LARGEST_CONSTANT):
        return const
    # Stored in the order of its memory, so that a table and its transpose are one variable.
    order = np.argsort([-stride for stride in array.strides], kind="stable")
    stored = array.transpose(order)
    if not stored.flags.c_contiguous or array.flags.c_contiguous:
        stored, order = array, np.arange(array.ndim)
    key = stored.ctypes.data, stored.shape, stored.strides, stored.dtype
    return jnp.transpose(substitute(key, stored), np.argsort(order).tolist())


def _has_weights(jaxpr: Any) -> bool:
    inner, consts = compat.open_jaxpr(jaxpr)
    return bool(consts) or any(
        eqn.primitive is variables.read_variables or _calls_weights(eqn) for eqn in inner.eqns
    )


def _calls_weights(eqn: Any) -> bool:
    """Of all calls only `jit` keeps the arrays that its function closes over to itself."""
    return eqn.primitive.name == "jit" and _has_weights(eqn.params["jaxpr"])


def _evaluate(jaxpr: Any, arguments: Sequence[Any], substitute: Substitute) -> list[Any]:
    inner, consts = compat.open_jaxpr(jaxpr)
    # JAX cannot differentiate with respect to what a custom rule closes over.
    pinned = {
        var
        for eqn in inner.eqns
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        for var in eqn.invars[: eqn.params["num_consts"]]
        if not compat.is_literal(var)
    }
    values = dict(zip(inner.invars, arguments, strict=True))
    for var, const in zip(inner.constvars, consts):
        values[var] = const if var in pinned else _weight(const, substitute)

    def read(atom: Any) -> Any:
        return atom.val if compat.is_literal(atom) else values[atom]

    for eqn in inner.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive is variables.read_variables:
            reading = eqn.params["reading"]
            results = list(
                map(substitute, map(variables.identity, reading.handles), reading.values())
            )
        elif _calls_weights(eqn):
            results = _evaluate(eqn.params["jaxpr"], operands, substitute)
        else:
            with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
                results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results))
    return list(map(read, inner.outvars))
