"""A Keras model takes all its inputs as one argument, and has its own names for them."""

import inspect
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


def _has_no_place_for(layer: Any, second: Any) -> bool:
    parameters = inspect.signature(layer.call).parameters.values()
    places = [x for x in parameters if x.kind <= x.VAR_POSITIONAL]
    if len(places) == 1:
        return places[0].kind != places[0].VAR_POSITIONAL
    return bool(places and places[1].name == "training" and getattr(second, "shape", ()))


def _lists_the_inputs(fn: Any, args: Sequence[Any]) -> bool:
    if not _is_layer(fn) or len(args) < 2 or not jax.tree_util.all_leaves(args):
        return False
    inputs = _ends(fn, "inputs")
    return len(args) == len(inputs) if inputs else _has_no_place_for(fn, args[1])


def call(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """A model runs as `predict` has it, since layers that augment data train by default."""
    keras: Any = sys.modules.get("keras")
    if _lists_the_inputs(fn, args):
        nest = fn.input if _ends(fn, "inputs") else list(args)  # type: ignore[attr-defined]
        args = [keras.tree.pack_sequence_as(nest, args)]
    is_model = _is_layer(fn) and isinstance(fn, keras.Model)
    return fn(*args, training=False) if is_model and len(args) == 1 else fn(*args)


def parameter_names(fn: Any) -> Iterator[str]:
    return boundary.parameter_names(fn.call if _is_layer(fn) else fn)


def input_names(fn: Any, args: tuple) -> list[str] | None:
    paths = [path for path, _ in jax.tree.leaves_with_path(args)]
    inputs = _ends(fn, "inputs")
    if not inputs and _lists_the_inputs(fn, args):
        return boundary.input_names([next(parameter_names(fn))], (args,))
    if not inputs or len(paths) != len(inputs):
        return None
    if len(args) == 1 and isinstance(args[0], dict):
        return [boundary.joined(*boundary.path_names(path[1:])) for path in paths]
    # The names that Keras makes up are numbered by what else the process has built.
    return [
        "inputs" + f"_{n}" * (len(inputs) > 1)
        if re.fullmatch(r"keras_tensor(_\d+)?", tensor.name)
        else boundary.joined(tensor.name)
        for n, tensor in enumerate(inputs)
    ]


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
