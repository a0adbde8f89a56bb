"""How much each layer loses by itself, given the inputs of the float program."""

import numpy as np

from outjax import ops
from outjax.ir import Node
from outjax.ir.types import F32, F64, I8
from outjax.passes.precision.grids import Grid
from outjax.passes.weights import Quantized

_LARGEST_FILL = 1e6
_MOST_ROWS = 256
_MOST_CHANNELS = 4096


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """RMS error over the spread, or over the size of a uniform array. Masks' fills are left out."""
    actual, expected = np.asarray(actual, F64), np.asarray(expected, F64)
    counts = np.abs(expected) < _LARGEST_FILL
    counts = counts if counts.any() else np.isfinite(expected)
    with np.errstate(all="ignore"):
        others = np.isclose(actual, expected, 0.5, equal_nan=True) | (actual * expected == np.inf)
        if not (np.isfinite(actual[counts]).all() and others[~counts].all()):
            return np.inf
        if not (error := np.linalg.norm((actual - expected)[counts])):
            return 0.0
        values = expected[counts]
        return float(error / (np.linalg.norm(values - values.mean()) or np.linalg.norm(values)))


def _relative(error: np.ndarray, exact: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        share = np.sqrt(np.square(error, dtype=float).sum() / np.square(exact, dtype=float).sum())
    return float(np.nan_to_num(share, posinf=1))


def in_eight_bits(rows: np.ndarray) -> np.ndarray:
    """As coarsely as any kernel of a `quantized_linear` rounds its input."""
    scales = np.abs(rows).max(-1, keepdims=True, initial=0) / 127 + np.finfo(F32).tiny
    return np.rint(rows / scales) * scales


def layer_loss(
    layer: Node,
    exact: np.ndarray,
    stored: Quantized,
    rows: np.ndarray | None,
    grid: Grid | None,
) -> float:
    """The RMS error of its output over that output's RMS; without `rows`, that of its weights."""
    rounded = np.asarray(stored, F32)
    if rows is None:
        return _relative(rounded - exact, exact)
    rows = rows[:, :: -(-rows.shape[1] // _MOST_ROWS)]
    if layer.op is ops.linear:
        step = -(-exact.shape[1] // _MOST_CHANNELS)
        exact, rounded = exact.T[::step], rounded.T[::step]
    exact, rounded = (x.reshape(len(rows), -1, rows.shape[-1]).mT for x in (exact, rounded))
    with np.errstate(all="ignore"):
        if grid:
            inputs = grid.decode(grid.encode(rows, I8))
        else:
            inputs = in_eight_bits(rows) if layer.op is ops.linear else rows
        expected = rows @ exact
        return _relative(inputs @ rounded - expected, expected)
