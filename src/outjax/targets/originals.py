"""Running anyone's file in its own runtime. Imports no JAX, so that a helper process can."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outjax.errors import RunError
from outjax.targets.registry import READABLE


def run_original(
    path: Path,
    format: str,
    function: str,
    cases: Sequence[Mapping[str, np.ndarray]],
    outputs: Sequence[str],
) -> list[list[np.ndarray] | RunError]:
    """For each case, the results or why there are none."""
    opener = READABLE[format].opener
    assert opener, f"{format} has no runtime here"
    call = opener.get()(function, list(cases[0]), 1)(path)

    def results(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray] | RunError:
        try:
            given = call(*inputs.values())
        except Exception as error:
            return RunError(str(error).strip()[:300])
        return list(map(_array, map(given.get, outputs) if isinstance(given, Mapping) else given))

    return list(map(results, cases))


def _array(result: Any) -> np.ndarray:
    """ONNX Runtime gives a classifier's scores as a dict for each sample."""
    if isinstance(result, list):
        return np.array([list(scores.values()) for scores in result], np.float32)
    return np.asarray(result)
