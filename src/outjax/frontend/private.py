"""Every private name of JAX's that outjax uses.

Each is looked up on first use, so a release that drops one breaks the feature that needs it.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from outjax.errors import OutjaxError

_NAMES = {
    # Mutable references.
    "discharge_state": "state.discharge:discharge_state",
    "lift_consts": "interpreters.partial_eval:convert_constvars_jaxpr",
    "lower_jaxpr": "interpreters.partial_eval:lower_jaxpr2",
    # The JAX code behind a primitive.
    "lowerings": "interpreters.mlir:_lowerings",
    "lowerings_by_platform": "interpreters.mlir:_platform_specific_lowerings",
    "gamma": "random.core:_gamma_impl_local",
    "gamma_gradient": "random.core:_gamma_grad_one_shard",
    "poisson": "random.core:_poisson_impl_local",
    "ragged_dot": "lax.lax:_ragged_dot_general_impl",
    "interpret_pallas": "pallas.hlo_interpreter:pallas_call_hlo_interpret",
    "uninitialized": "pallas.primitives:uninitialized_value",
    # Reading a serialised export whose pytrees' classes are not at hand.
    "exported_table": "export.serialization_generated:Exported",
    "deserialize_exported": "export.serialization:_deserialize_exported",
    # For `outjax.jit`, where the public way takes microseconds.
    "Array": "array:ArrayImpl",
    "KeyArray": "random.prng:PRNGKeyArray",
    "put_on_device": "lib:_jax.batched_device_put",
    "configuration": "config:trace_context",  # gives every setting that can change a trace
    "current_trace": "core:trace_state_strong_ref",  # its `value` is the innermost transformation
    "no_trace": "core:eval_trace",
    "jit_is_disabled": "config:disable_jit",
}


@functools.cache
def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"jax._src.{_NAMES[name]}")
    except (ImportError, AttributeError):
        raise OutjaxError(
            f"This needs jax._src.{_NAMES[name]}, which JAX {jax.__version__} does not have."
            "\n  Upgrade outjax, or use an earlier JAX."
        ) from None


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    return _resolve(name)


def hi_primitive(params: Mapping[str, Any]) -> Any:
    return params["_prim"]


def key_implementation(keys_or_dtype: Any) -> Any:
    return keys_or_dtype._impl


def key_words(leaf: Any) -> Any:
    """The uint32 array inside an array of PRNG keys, or None for any other leaf."""
    return leaf._base_array if type(leaf) is _resolve("KeyArray") else None


def key_maker(dtype: Any, shape: tuple[int, ...]) -> Callable[[np.ndarray], Any]:
    """From words of this shape to keys. It skips the constructor, whose checks take longer."""
    like = jax.device_put(np.zeros(shape, np.uint32))
    aval, sharding, devices = like.aval, like.sharding, [*like.devices()]
    put, KeyArray = _resolve("put_on_device"), _resolve("KeyArray")
    fields = vars(KeyArray(key_implementation(dtype), like))

    def make(words: np.ndarray) -> Any:
        keys = object.__new__(KeyArray)
        vars(keys).update(fields, _base_array=put(aval, sharding, [words], devices, False))
        return keys

    return make


def has_fired(error: Any) -> Any:
    """Of a `checkify.Error`, as a traced boolean."""
    return functools.reduce(operator.or_, (x.any() for x in error._pred.values()), np.False_)


def getter(setting: Any) -> Callable[[], Any]:
    """The quickest way to a setting's value."""
    return type(setting).value.fget.__get__(setting)


def is_tracing() -> bool:
    return _resolve("current_trace").value is not _resolve("no_trace")
