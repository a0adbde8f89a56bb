"""JAX functions in TensorFlow and TensorFlow functions in JAX, called as jax2tf's are."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outjax.targets.savedmodel.loader.calling import call_tf
    from outjax.tf.conversion import convert

__all__ = ["call_tf", "convert"]

# Imported on first use: the process that runs a SavedModel starts without JAX.
_HOMES = {"call_tf": "targets.savedmodel.loader.calling", "convert": "tf.conversion"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outjax.tf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"outjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
