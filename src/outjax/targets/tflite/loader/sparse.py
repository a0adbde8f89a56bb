"""Sparse tensors, of which each level of axes is dense or holds compressed rows. Imports no JAX."""

import math
from typing import Any

import numpy as np

_MOST_SPARSE = 1000  # elements for each that is stored, so that a small file cannot fill the memory
_ANY_SPARSITY = 1 << 20  # elements
_DENSE = 0


def densified(values: np.ndarray, shape: list[int], sparsity: Any) -> np.ndarray:
    """Raises `ValueError` or `IndexError` unless the parameters fit the values and the shape."""
    limit = max(_MOST_SPARSE * values.size, _ANY_SPARSITY)
    if math.prod(shape) > limit:
        raise ValueError
    coordinates = np.zeros((0, 1), np.int64)  # a row for each level so far
    for level in sparsity.dimMetadata:
        parents = coordinates.shape[1]
        if level.format == _DENSE:
            if parents * level.denseSize > limit:
                raise ValueError
            counts, own = level.denseSize, np.tile(np.arange(level.denseSize), parents)
        else:
            counts, own = np.diff(np.int64(level.arraySegments.values)), level.arrayIndices.values
            if counts.sum() != len(own := np.zeros(0, np.int64) if own is None else own):
                raise ValueError
        coordinates = np.vstack([np.repeat(coordinates, counts, 1), own])
    levels = np.argsort(sparsity.traversalOrder)
    position = list(coordinates[levels[: len(shape)]])
    # The levels after the tensor's own axes count within blocks.
    for axis, level in zip(
        () if sparsity.blockMap is None else sparsity.blockMap, levels[len(shape) :]
    ):
        position[axis] = position[axis] * sparsity.dimMetadata[level].denseSize + coordinates[level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(position)] = values[: coordinates.shape[1]]
    return dense
