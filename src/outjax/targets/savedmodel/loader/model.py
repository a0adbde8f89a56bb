"""Reading a SavedModel's signatures as JAX functions."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outjax.errors import UnsupportedOpError, UsageError
from outjax.files.description import (
    ANY_SHAPE,
    ANY_SIZE,
    Description,
    LoadError,
    foreign_signature,
)
from outjax.files.signature import Port, Signature, read_metadata
from outjax.loading.function import Entry, Interpreter, LoadedFunction
from outjax.loading.values import Value, canonical, is_float, to_jax
from outjax.targets.savedmodel import compat, folder, variables
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.loader import Translation, Untranslatable
from outjax.targets.savedmodel.loader.calling import call_tf

_TENSORFLOW_ERRORS = (
    *(tf.errors.OpError, AttributeError, LookupError),
    *(OSError, RuntimeError, TypeError, ValueError),
)
_CALL_TF = "Load it with tf.saved_model.load, and pass its function to outjax.tf.call_tf."


def load_savedmodel(path: Path) -> LoadedFunction:
    meta_graph = folder.serving_graph(folder.read_proto(path))
    signatures = _signatures(path, meta_graph)
    # One that takes or gives strings, such as serialised examples, cannot be a JAX function.
    signatures = {
        name: signature
        for name, signature in signatures.items()
        if all(port.dtype != "string" for port in (*signature.inputs, *signature.outputs))
    }
    if not signatures:
        raise LoadError(f"it has no signature of numbers alone.\n  {_CALL_TF}")
    try:
        model = _Model(folder.restore(path))
        is_ours = (path / folder.METADATA).is_file()
        entries = {}
        for name, stored in signatures.items():
            signature = stored.with_state_as_ports()
            run = model.interpreter(
                name if signature is stored else folder.pure_name(name), signature
            )
            entries[name] = Entry(signature, run, exported_by_outjax=is_ours)
    except _TENSORFLOW_ERRORS as error:
        raise LoadError(f"TensorFlow cannot read it: {str(error).strip()[:400]}") from None
    return LoadedFunction(path, entries, model.weights, () if is_ours else model.untrained)


def describe_savedmodel(path: Path) -> Description:
    meta_graph = folder.serving_graph(folder.read_proto(path))
    sizes: dict[str, int] = {}
    for node in meta_graph.graph_def.node:
        if node.op in ("VarHandleOp", "VariableV2"):
            count = math.prod(max(axis.size, 0) for axis in node.attr["shape"].shape.dim)
            sizes[node.name] = count * tf.as_dtype(node.attr["dtype"].type).size
    operators, is_ours = folder.count_operators(meta_graph), (path / folder.METADATA).is_file()
    return Description("savedmodel", _signatures(path, meta_graph), operators, sizes, is_ours)


def _signatures(path: Path, meta_graph: Any) -> dict[str, Signature]:
    if (path / folder.METADATA).is_file():
        return read_metadata((path / folder.METADATA).read_bytes())
    return {
        name: foreign_signature(_ports(definition.inputs), _ports(definition.outputs))
        for name, definition in sorted(meta_graph.signature_def.items())
        if not name.startswith("__")
    }


def _ports(tensors: Mapping[str, Any]) -> list[Port]:
    """In the order of their names, with `output_2` before `output_10`."""

    def port(name: str) -> Port:
        shape = tensors[name].tensor_shape
        sizes = tuple(ANY_SIZE if axis.size < 0 else axis.size for axis in shape.dim)
        return Port(
            name, ANY_SHAPE if shape.unknown_rank else sizes, tf.as_dtype(tensors[name].dtype).name
        )

    return [
        port(name) for name in sorted(tensors, key=lambda n: (n.rstrip("0123456789"), len(n), n))
    ]


class _Model:
    """A restored model, and the float variables of those of its signatures that translate."""

    def __init__(self, restored: Any) -> None:
        self._restored = restored
        self._names: dict[int, str] = {}
        self.weights: dict[str, np.ndarray] = {}
        self.untrained: set[str] = set()

    def interpreter(self, name: str, signature: Signature) -> Interpreter:
        def flat(*tensors: Tensor) -> list[Tensor]:
            named = {port.name: x for port, x in zip(signature.inputs, tensors)}
            results = self._restored.signatures[name](**named)
            return [results[port.name] for port in signature.outputs]

        specs = [_spec(port) for port in signature.inputs]
        translation = Translation(compat.trace(flat, specs))
        function = translation.function()
        if (translation.unknown_ops or translation.has_modules) and not _translates(
            translation, specs
        ):
            on_host = call_tf(lambda *xs: flat(*(tf.cast(x, s.dtype) for x, s in zip(xs, specs))))
            return lambda _, inputs: on_host(*inputs)
        for variable in self._restored.signatures[name].variables:
            self._add_weight(variable)

        def run(weights: Mapping[str, Value], inputs: Sequence[Value]) -> list[Value]:
            names = [self._names.get(variables.identity(x)) for x in translation.handles]
            held = [
                variables.current_value(handle) if name is None else weights[name]
                for name, handle in zip(names, translation.handles)
            ]
            try:
                return function(list(map(to_jax, held)), list(map(to_jax, inputs)))
            except Untranslatable as why:
                raise UnsupportedOpError(
                    f"{why} has no translation to JAX.\n  {_CALL_TF}"
                ) from None

        return run

    def _add_weight(self, variable: Any) -> None:
        identity = variables.identity(variable.handle)
        if identity not in self._names and is_float(variable.dtype.as_numpy_dtype):
            name = variable.name.removesuffix(":0")
            self._names[identity] = f"{name}_{len(self.weights)}" if name in self.weights else name
            self.weights[self._names[identity]] = variables.current_value(variable.handle)
            self.untrained.update([] if variable.trainable else [self._names[identity]])


def _spec(port: Port) -> Any:
    shape = [size if isinstance(size, int) else None for size in port.shape]
    return tf.TensorSpec(None if port.shape == ANY_SHAPE else shape, port.dtype)


def _translates(translation: Translation, specs: Sequence[Any]) -> bool:
    """Ops that have no rule do no harm where they only compute sizes, which a trial shows."""
    inputs = [
        jax.ShapeDtypeStruct([size or 1 for size in spec.shape or ()], canonical(spec.dtype.name))
        for spec in specs
    ]
    try:
        translation.check()
        jax.eval_shape(translation.function(), variables.Reading(translation.handles).types, inputs)
    except Untranslatable:
        return False
    except UsageError:  # a module takes other sizes than the trial's
        pass
    return True
