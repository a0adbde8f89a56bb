"""Recurrent layers that skip masked steps, wherever in a sequence those lie."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.ir.types import BOOL, F32, I32
from outjax.ops.definitions.axes import as_index, positions
from outjax.passes.legalise.support import dtypes, requires
from outjax.targets.onnx.rules.table import RULES

_SHUT = 1e9  # outweighs anything else that reaches a gate

_is_masked = requires("a mask", lambda node: node.inputs[-1].dtype == BOOL)


@RULES.lowers(ops.lstm, ops.gru, when=dtypes(F32) & _is_masked)
def _lower_masked_layer(
    x: Array, w: Array, r: Array, bias: Array, h: Array, *rest: Array, reverse: bool, **form: bool
) -> list[Array]:
    """Each sequence's real steps move to its front, and their results back again."""
    *cell, mask = rest
    x, mask = (lax.rev(a, (0,)) if reverse else a for a in (x, mask))
    steps, batch, _ = x.shape
    counts = ops.cumsum(mask.astype(I32), axis=0, reverse=False)
    # A step's row among the initial state and the results. A masked one repeats the one before.
    rows = counts * as_index(batch) + positions(batch)
    x, packed = lax.collapse(x, 0, 2), jnp.zeros(((steps + 1) * batch, x.shape[2]), x.dtype)
    if cell:
        # A further input, 1 in the steps left over, shuts the input gate and opens the forget gate.
        x, packed = (
            jnp.pad(a, ((0, 0), (0, 1)), constant_values=n) for n, a in enumerate((x, packed))
        )
        gates = np.repeat(np.array([[-_SHUT, 0, _SHUT, 0]], F32), h.shape[1], axis=1)
        w = jnp.concatenate([w, gates])
    packed = ops.scatter_rows(packed, (rows * mask).ravel(), x, combine="set")
    packed = packed.reshape(steps + 1, batch, x.shape[1])[1:]
    _, *cell, history = (ops.lstm if cell else ops.gru)(
        packed, w, r, bias, h, *cell, reverse=False, **form
    )
    results = lax.collapse(jnp.concatenate([h[None], history]), 0, 2)
    last = jnp.sum(mask, 0, dtype=I32) * as_index(batch) + positions(batch)
    history = ops.lookup(results, lax.rev(rows, (0,)) if reverse else rows, axis=0)
    return [ops.lookup(results, last, axis=0), *cell, history]
