"""Running a SavedModel in TensorFlow. Imports no JAX."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outjax.targets.savedmodel.compat import tf
from outjax.targets.savedmodel.folder import restore


def _open(path: Path, function: str, names: Sequence[str]) -> Callable[..., Any]:
    model = restore(path)
    return lambda *xs: model.signatures[function](**dict(zip(names, map(tf.constant, xs))))


def opener(function: str, names: Sequence[str], threads: int) -> Callable[[Path], Any]:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    return lambda path: _open(path, function, names)


def run(
    path: Path, function: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], calls: int
) -> list[np.ndarray]:
    call = _open(path, function, list(inputs))
    results = [call(*inputs.values()) for _ in range(calls)][-1]
    return [np.asarray(results[output]) for output in outputs]
