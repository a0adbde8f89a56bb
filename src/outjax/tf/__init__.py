"""JAX functions in TensorFlow and TensorFlow functions in JAX, called as jax2tf's are."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outjax.targets.savedmodel.loader.calling import call_tf
    from outjax.tf.conversion import convert

__all__ = ["call_tf", "convert"]

# Imported on first use: the process that runs a SavedModel starts without JAX.
_HOMES = {"call_tf": "targets.savedmodel.loader.calling", "convert": "tf.conversion"}
# The rest of jax2tf's names, and what to write for each.
_INSTEAD = {
    "DisabledSafetyCheck": "Leave it out: plain ops have no such checks.",
    "PolyShape": 'Write the shape as a string, such as "b, ...".',
    "dtype_of_val": "Use tf.as_dtype(jax.dtypes.result_type(value)).",
    "eval_polymorphic_shape": "Use jax.eval_shape with jax.export.symbolic_args_specs.",
    "split_to_logical_devices": "Leave it out: sharding annotations are dropped.",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        remedy = f". {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise AttributeError(f"module 'outjax.tf' has no attribute {name!r}{remedy}")
    return getattr(importlib.import_module(f"outjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
