"""Running an artifact in XLA, as `jax.export` does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outjax.frontend.boundary import Leaf
from outjax.targets.stablehlo.artifact import Artifact


def _open(path: Path) -> Callable[..., list[np.ndarray]]:
    exported = Artifact.read(path).exported
    flat = replace(exported, in_tree=jax.tree.structure((exported.in_avals, {})))

    def leaves(avals: Sequence[Any]) -> list[Leaf]:
        return [Leaf.of(jax.ShapeDtypeStruct(x.shape, x.dtype), "A value") for x in avals]

    @jax.jit
    def call(*arrays: Any) -> list[Any]:
        results = flat.call(*map(Leaf.unpack, leaves(exported.in_avals), arrays))
        return list(map(Leaf.pack, leaves(exported.out_avals), results))

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(any(x.dtype.itemsize == 8 for x in arrays)):
            return list(map(np.asarray, call(*arrays)))

    return run


def opener(function: str, names: Sequence[str], threads: int) -> Callable[[Path], Any]:
    return _open
