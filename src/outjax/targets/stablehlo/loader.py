"""An artifact as a JAX function."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp

from outjax.files.description import LoadError
from outjax.files.signature import MAIN, Port
from outjax.loading.function import Entry, Interpreter, LoadedFunction
from outjax.loading.stablehlo.module import MainFunction, main_function
from outjax.loading.values import Value, is_float, to_jax
from outjax.loading.weights import trained_keys
from outjax.targets.stablehlo.artifact import Artifact, from_port, to_port


def _call(
    artifact: Artifact, main: MainFunction, weights: Mapping[str, Value], inputs: Sequence[Value]
) -> list[Value]:
    """A module lacks the arguments that it does not read."""
    exported = artifact.exported
    kept = [inputs[index] for index in exported.module_kept_var_idx]
    return main.run(
        weights, kept, [exported.in_avals[n].dtype for n in exported.module_kept_var_idx]
    )


def _gradient(artifact: Artifact, inputs: Sequence[Port], outputs: Sequence[Port]) -> Interpreter:
    """The stored VJP, which also takes and gives the cotangents of integers."""
    main = main_function(artifact.module(), artifact.exported.platforms)

    def run(_: Mapping[str, Value], arrays: Sequence[Value]) -> list[Value]:
        given = iter(arrays[len(inputs) :])
        cotangents = [next(given) if is_float(jnp.dtype(port.dtype)) else None for port in outputs]
        pulled = _call(artifact, main, {}, [*arrays[: len(inputs)], *cotangents])
        return [x for x, port in zip(pulled, inputs) if is_float(jnp.dtype(port.dtype))]

    return run


def load_artifact(path: Path) -> LoadedFunction:
    artifact = Artifact.read(path)
    module = artifact.module()
    try:
        signature, main = (
            artifact.signature(module),
            main_function(module, artifact.exported.platforms),
        )
    except (LookupError, TypeError, ValueError):
        raise LoadError("its signature does not fit its module") from None

    def run(weights: Mapping[str, Value], inputs: Sequence[Value]) -> list[Value]:
        arrays = [from_port(to_jax(x), port) for x, port in zip(inputs, signature.inputs)]
        return list(map(to_port, _call(artifact, main, weights, arrays), signature.outputs))

    ports, gradient = signature.inputs + signature.outputs, None
    if artifact.gradient and not any(port.kind == "complex" for port in ports):
        gradient = _gradient(artifact.gradient, signature.inputs, signature.outputs)
    trained = {main.graph.weight_names.get(key) for key in trained_keys(main.graph)}
    entries = {MAIN: Entry(signature, run, gradient, exported_by_outjax=True)}
    return LoadedFunction(path, entries, main.weights, main.weights.keys() - trained)
