"""What is particular to each model library. None is imported unless the user has imported it."""

import operator
import sys
from collections.abc import Mapping
from typing import Any

import jax

_MODEL_PACKAGES = {"flax", "keras", "equinox"}


def _is(value: Any, module: str, name: str) -> bool:
    # Not `isinstance`, by which NNX lets tracers and hijax variables pass for variables.
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and kind in type(value).__mro__


def is_model_part(value: Any) -> bool:
    packages = (str(kind.__module__).partition(".")[0] for kind in type(value).__mro__)
    return not _MODEL_PACKAGES.isdisjoint(packages)


def is_nnx_module(value: Any) -> bool:
    return _is(value, "flax.nnx", "Pytree")


def is_nnx_variable(value: Any) -> bool:
    return _is(value, "flax.nnx", "Variable")


def is_weight(value: Any) -> bool:
    return _is(value, "flax.nnx", "Param")


def is_keras_variable(value: Any) -> bool:
    return _is(value, "keras", "Variable")


def is_equinox_state(value: Any) -> bool:
    return _is(value, "equinox.nn", "State")


def holds_state(argument: Any) -> bool:
    """Whether an argument is a model or its state, rather than data."""
    return isinstance(argument, jax.Ref) or is_nnx_module(argument) or is_equinox_state(argument)


def only_counts_draws(variable: Any) -> bool:
    """Such a variable advances even where the draw is thrown away."""
    is_seed = is_keras_variable(variable) and variable.name == "seed_generator_state"
    return is_seed or _is(variable, "flax.nnx", "RngState")


def own_name(value: Any) -> str | None:
    return value.path if is_keras_variable(value) else None


def is_plumbing(owner: Any, attribute: str) -> bool:
    """Whether an attribute is the library's way to a value, and so no part of its name."""
    if _is(owner, "flax.linen", "Module") and attribute == "scope":
        return True
    return attribute.startswith("_") and is_model_part(owner) and not is_nnx_module(owner)


def without_hijax(value: Any) -> Any:
    """An ordinary NNX variable for a hijax one, which a closure cannot change. Also in a tuple."""
    if type(value) is tuple:
        items = tuple(map(without_hijax, value))
        return value if all(map(operator.is_, items, value)) else items
    return value.copy(hijax=False) if _is(value, "flax.nnx.variablelib", "HijaxVariable") else value


def is_trace_mark(value: Any) -> bool:
    """NNX marks an object with the one trace that may change it. A new mark is of this trace."""
    return _is(value, "flax.nnx.tracers", "TraceState")


def as_dict(value: Any) -> dict | None:
    """The entries of Equinox's state, or of a Linen collection."""
    if is_equinox_state(value):
        return value._state
    if _is(value, "flax.core", "FrozenDict"):
        return value.unfreeze()
    return dict(value) if isinstance(value, Mapping) else None
