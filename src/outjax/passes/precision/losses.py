"""How much each layer loses by itself, given the inputs of the float program."""

import numpy as np

from outjax import ops
from outjax.ir import Node
from outjax.ir.types import F32, I8
from outjax.passes.precision.grids import Grid
from outjax.passes.weights import Quantized

_MOST_ROWS = 256
_MOST_CHANNELS = 4096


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
