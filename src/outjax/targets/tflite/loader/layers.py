"""Matrix products, normalisation, Fourier transforms and the fused LSTM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax.errors import Refusal
from outjax.loading import windows
from outjax.loading.graphs import Context, Rule
from outjax.loading.values import Value, is_float, numbers
from outjax.targets.tflite.loader.table import ACTIVATIONS, RULES

_SMALLEST_NORM = 1e-6

RULES["SOFTMAX"] = Rule(lambda x, *, beta=0.0: jax.nn.softmax(x if beta == 1 else beta * x))
RULES["LOG_SOFTMAX"] = Rule(jax.nn.log_softmax)
RULES["RFFT2D"] = Rule(lambda x, lengths: jnp.fft.rfft2(x, numbers(lengths)), static=(1,))


@RULES.add("FULLY_CONNECTED")
def _load_fully_connected(
    x: Array, weights: Array, bias: Value = None, *, keep_num_dims: bool = False
) -> Array:
    y = (x if keep_num_dims else x.reshape(-1, weights.shape[1])) @ weights.T
    return y if bias is None else y + bias


@RULES.add("BATCH_MATMUL")
def _load_batch_matmul(
    x: Array, y: Array, *, adj_x: bool = False, adj_y: bool = False, context: Context
) -> Array:
    # Narrow integers may give a wide result.
    wider = None if is_float(x.dtype) else context.step.details
    return jnp.matmul(x.mT if adj_x else x, y.mT if adj_y else y, preferred_element_type=wider)


@RULES.add("L2_NORMALIZATION")
def _load_l2_normalization(x: Array) -> Array:
    return x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), _SMALLEST_NORM**2))


@RULES.add("LOCAL_RESPONSE_NORMALIZATION")
def _load_local_response_normalization(
    x: Array, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0
) -> Array:
    return windows.local_response_norm(x, -1, radius, radius, bias, alpha, beta)


@RULES.add("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _load_unidirectional_sequence_lstm(
    x: Array,
    *operands: Value,
    activation: str,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
) -> list[Array]:
    """Gates stand in the order input, forget, cell, output. It gives its last state too."""
    from_input, from_state, peepholes, biases = (
        operands[:4],
        operands[4:8],
        operands[8:11],
        operands[11:15],
    )
    projection, projection_bias, *initial = operands[15:19]
    if from_input[0] is None or any(part is not None for part in (*peepholes, *operands[19:])):
        raise Refusal("has coupled gates, peepholes or layer norms, which outjax does not read")
    squash = ACTIVATIONS.get(activation, lambda x: x)
    recurrent = jnp.concatenate(from_state)

    def clipped(x: Array, limit: float) -> Array:
        return jnp.clip(x, -limit, limit) if limit > 0 else x

    def step(state: Any, projected: Array) -> tuple[Any, Array]:
        h, c = state
        i, f, new, o = jnp.split(projected + h @ recurrent.T, 4, -1)
        c = clipped(jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * squash(new), cell_clip)
        h = jax.nn.sigmoid(o) * squash(c)
        if projection is not None:
            h = clipped(
                h @ projection.T + (0 if projection_bias is None else projection_bias), proj_clip
            )
        return [h, c], h

    x = x if time_major else x.swapaxes(0, 1)
    start = [
        part if len(part) == x.shape[1] else jnp.zeros((x.shape[1], part.shape[-1]), x.dtype)
        for part in initial
    ]
    last, outputs = lax.scan(
        step, start, x @ jnp.concatenate(from_input).T + jnp.concatenate(biases)
    )
    return [outputs if time_major else outputs.swapaxes(0, 1), *last]
