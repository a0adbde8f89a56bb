"""Telling what was trained from statistics and fixed tables. No format records which is which."""

from collections.abc import Collection

import numpy as np

from outjax.loading.graphs import Graph, Key
from outjax.loading.quantised import Packed
from outjax.loading.values import Value, is_float

_SMALLEST_TABLE = 256  # fewer values may look regular by chance, or be typed in by hand
_SHORTEST_WAVE = 16
_MOST_LINES = 64  # enough of a large table to judge it by
_MASK_FILL = 1e4


def is_replaceable(tensor: Value) -> bool:
    """Whether `weights=` may name a stored tensor, unlike an index, an epsilon or a mask."""
    if np.prod(tensor.shape) <= 1 and tensor.shape != (1,):
        return False
    return isinstance(tensor, Packed) or (is_float(tensor.dtype) and np.isfinite(tensor).all())


def trained_keys(graph: Graph) -> set[Key]:
    """The stored tensors of a graph that its steps use as a layer uses its parameters."""
    reaching = _reaching_activations(graph)
    biases = {key for step in graph.steps if _is_layer(graph, step.inputs) for key in step.inputs}
    return {
        key
        for key, tensor in graph.constants.items()
        if key in reaching and is_replaceable(tensor) and not _is_fixed(tensor, key in biases)
    }


def _reaching_activations(graph: Graph) -> set[Key]:
    """What flows into the activations by some way that is not a statistic's or a bound's."""
    constant = set(graph.constants)
    for step in graph.steps:
        if step.rule.measures or (step.reads <= constant and not step.graphs):
            constant.update(step.outputs)
    reaching = set(graph.outputs)
    for step in reversed(graph.steps):
        rule = step.rule
        if rule.measures or (step.reads <= constant and reaching.isdisjoint(step.outputs)):
            continue
        operands = enumerate(step.inputs)
        reaching.update(x for n, x in operands if n not in rule.untrained and n not in rule.static)
        for inner in step.graphs.values():
            reaching |= _reaching_activations(inner) & inner.free
    return reaching


def _is_layer(graph: Graph, operands: Collection[Key]) -> bool:
    """Whether a step reads a larger stored tensor, or what a step that does so gives."""
    earlier = (graph.producers[key].inputs for key in operands if key in graph.producers)
    keys = {*operands}.union(*earlier) & graph.constants.keys()
    stored = (graph.constants[key] for key in keys)
    return any(is_float(x.dtype) and np.prod(x.shape) > 1 for x in stored)


def _is_fixed(tensor: Value, in_layer: bool) -> bool:
    if isinstance(tensor, Packed) and not is_float(tensor.values.dtype):
        return False
    values = np.asarray(tensor.values if isinstance(tensor, Packed) else tensor, np.float32)
    if values.size == 1:
        # Someone typed it, as the 6 of a hard swish, unless it is a bias that was not yet trained.
        typed = np.float32(f"{values.item():.3g}") == values.item()
        return bool(typed) and not (in_layer and abs(values.item()) <= 1)
    if values.size < _SMALLEST_TABLE or values.min() == values.max():
        return False
    is_mask = values.min() <= -_MASK_FILL
    is_grid = not np.any(values % 0.5)
    is_filter_bank = values.min() == 0 and np.count_nonzero(values) < values.size / 8
    is_wave = any(_is_wave(values, axis) for axis in range(values.ndim))
    return bool(is_mask or is_grid or is_filter_bank or is_wave)


def _is_wave(values: np.ndarray, axis: int) -> bool:
    """Whether neighbours predict each value, as in a sinusoid, a window or a Fourier basis."""
    if values.shape[axis] < _SHORTEST_WAVE:
        return False
    lines = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    lines = lines[:: max(len(lines) // _MOST_LINES, 1)].astype(np.float64)
    middle = lines[:, 2:-2, None]
    near, far = lines[:, 1:-3] + lines[:, 3:-1], lines[:, :-4] + lines[:, 4:]
    neighbours = np.stack([near, far, np.ones_like(near)], -1)
    error = middle - neighbours @ (np.linalg.pinv(neighbours) @ middle)
    spread = middle.std(1).mean()
    is_ramp = np.abs(np.diff(lines, 2)).max() <= 1e-4 * spread  # as made-up weights often are
    return bool(error.std(1).mean() < 0.01 * spread and not is_ramp)
