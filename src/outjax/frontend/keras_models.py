"""A Keras model takes all its inputs as one argument, and has its own names for them."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from outjax.frontend import boundary


def _is_layer(fn: Any) -> bool:
    return isinstance(fn, getattr(sys.modules.get("keras"), "Layer", ()))


def _ends(fn: Any, side: str) -> list[Any]:
    """The symbolic inputs or outputs of a functional or sequential model."""
    return list(getattr(fn, side, None) or ()) if _is_layer(fn) else []


def _lists_the_inputs(fn: Any, args: Sequence[Any]) -> bool:
    return 1 < len(args) == len(_ends(fn, "inputs")) and jax.tree_util.all_leaves(args)


def call(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    if not _lists_the_inputs(fn, args):
        return fn(*args)
    tree = sys.modules["keras"].tree
    return fn(tree.pack_sequence_as(fn.input, args))  # type: ignore[attr-defined]


def parameter_names(fn: Any) -> Iterator[str]:
    return boundary.parameter_names(fn.call if _is_layer(fn) else fn)


def input_names(fn: Any, args: tuple) -> list[str] | None:
    paths = [path for path, _ in jax.tree.leaves_with_path(args)]
    inputs = _ends(fn, "inputs")
    if not inputs or len(paths) != len(inputs):
        return None
    if len(args) == 1 and isinstance(args[0], dict):
        return [boundary.joined(*boundary.path_names(path[1:])) for path in paths]
    return [boundary.joined(tensor.name) for tensor in inputs]


def _chosen_name(layer: Any) -> str | None:
    """Keras makes one up from the class, and numbers it by what else the process has built."""
    stem = re.sub(r"_\d+$", "", layer.name).replace("_", "")
    return None if stem == type(layer).__name__.lower() else boundary.joined(layer.name)


def output_names(fn: Any, derived: list[str]) -> list[str]:
    """Outputs that have no key take the names that the user gave their layers."""
    outputs = _ends(fn, "outputs")
    if len(outputs) != len(derived) or not all(re.fullmatch(r"output(_\d+)?", x) for x in derived):
        return derived
    return [_chosen_name(y._keras_history.operation) or name for y, name in zip(outputs, derived)]
