"""The SavedModel format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outjax.files.signature import MAIN, Signature, write_metadata
from outjax.system.isolation import isolated
from outjax.targets.protocol import Function, Target, Written
from outjax.targets.savedmodel import folder, runner
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.lowering import Lowered, check_sizes
from outjax.targets.savedmodel.reproducible import make_reproducible
from outjax.targets.savedmodel.weights import Weights
from outjax.targets.savedmodel.writer import static_shape


class SavedModelTarget(Target):
    """Weights are variables, and `with_gradient` stores JAX's gradient for them and the inputs."""

    is_folder = True
    holds_several_functions = True
    holds_state = True

    def __init__(self, with_gradient: bool = True) -> None:
        self.with_gradient = with_gradient

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        weights = Weights()
        entries = {f.name: _Entry(f, weights, self.with_gradient) for f in functions}
        # With the attributes of TensorFlow Hub's reusable models.
        model = tf.__internal__.tracking.AutoTrackable()
        model.variables = weights.variables
        model.trainable_variables = [v for v in weights.variables if v.trainable]
        calls = {name: entry.call for name, entry in entries.items()}
        signatures = {}
        if functions[0].state_is_internal:
            signatures = {
                folder.pure_name(f.name): _serving(calls[f.name], f.signature) for f in functions
            }
            state = [
                tf.Variable(variable.initial_value(), trainable=False, name=variable.port.name)
                for variable in functions[0].signature.state
            ]
            model.variables = [*weights.variables, *state]
            calls = {name: _assigning(call, state) for name, call in calls.items()}
        signatures |= {f.name: _serving(calls[f.name], f.stored_signature) for f in functions}
        if MAIN in calls:
            model.__call__ = calls[MAIN]
        try:
            tf.saved_model.save(model, str(path), signatures)
        except tf.errors.OpError as error:
            raise OSError(error.message) from None
        make_reproducible(path)
        (path / folder.METADATA).parent.mkdir()
        (path / folder.METADATA).write_text(
            write_metadata({f.name: f.stored_signature for f in functions})
        )
        notes = [
            f"{name} has no gradient, so it cannot be fine-tuned. {entry.lowered.gradient_failure}"
            for name, entry in entries.items()
            if entry.lowered.gradient_failure
        ]
        operators = folder.count_operators(folder.serving_graph(folder.read_proto(path)))
        return Written(operators, notes, [entry.lowered.optimised for entry in entries.values()])

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        signature = function.signature
        named = {port.name: x for port, x in zip(signature.inputs, inputs, strict=True)}
        outputs = [port.name for port in signature.outputs]
        return isolated(runner.run, path, function.name, named, outputs, function.calls)

    def owns(self, existing: Path) -> bool:
        ours = {"saved_model.pb", "variables", "assets", "assets.extra"}
        names = {entry.name for entry in existing.iterdir()}
        return (existing / folder.METADATA).is_file() and names <= ours


class _Entry:
    """One function, as a `tf.function` of its ports."""

    def __init__(self, function: Function, weights: Weights, with_gradient: bool) -> None:
        signature, types = function.signature, [node.type for node in function.imported.inputs]
        traced = function.jaxpr or jax.make_jaxpr(function.call)(*(t.abstract() for t in types))
        jaxpr, variables = weights.lift(traced)
        self.lowered = Lowered(jaxpr)

        def call(*tensors: Tensor) -> Any:
            check_sizes([type.shape for type in types], signature.constraints, tensors)
            values = [*tensors, *map(tf.convert_to_tensor, variables)]
            return _as_result(self.lowered(values, with_gradient=with_gradient))

        specs = [
            tf.TensorSpec(static_shape(type.shape), type.dtype, port.name)
            for type, port in zip(types, signature.inputs, strict=True)
        ]
        self.call = tf.function(call, input_signature=specs, autograph=False)


def _as_result(outputs: Sequence[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _serving(call: Any, signature: Signature) -> Any:
    def serve(*tensors: Tensor) -> dict[str, Tensor]:
        outputs = tf.nest.flatten(call(*tensors))
        return {port.name: y for port, y in zip(signature.outputs, outputs, strict=True)}

    return tf.function(serve, autograph=False).get_concrete_function(*call.input_signature)


def _assigning(pure: Any, state: Sequence[Any]) -> Any:
    """The function with variables in place of its last ports."""

    def call(*tensors: Tensor) -> Any:
        outputs = tf.nest.flatten(pure(*tensors, *map(tf.convert_to_tensor, state)))
        for variable, value in zip(state, outputs[-len(state) :]):
            variable.assign(value)
        return _as_result(outputs[: -len(state)])

    return tf.function(call, input_signature=pure.input_signature[: -len(state)], autograph=False)
