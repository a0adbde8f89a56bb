"""Quantised tensors. They are computed with as the real numbers that they stand for."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.errors import UnsupportedOpError
from outjax.targets.tflite.loader.reading import dtype_of_code, items, schema


class Grid(NamedTuple):
    """The values that a quantised activation can take."""

    scale: float
    zero: int
    dtype: np.dtype

    def encode(self, x: Array) -> Array:
        limits, steps = jnp.iinfo(self.dtype), jax.lax.round(x / np.float32(self.scale))
        return jnp.clip(steps + self.zero, float(limits.min), float(limits.max)).astype(self.dtype)

    def decode(self, x: Array) -> Array:
        return (x.astype(jnp.float32) - self.zero) * np.float32(self.scale)

    def snap(self, x: Array) -> Array:
        """Gradients pass straight through the rounding."""
        limits = jnp.iinfo(self.dtype)
        clipped = jnp.clip(
            x, *(self.scale * (int(n) - self.zero) for n in (limits.min, limits.max))
        )
        return self.decode(self.encode(x)) + (clipped - jax.lax.stop_gradient(clipped))


def scales_of(tensor: Any) -> list[float]:
    is_whole = "int" in dtype_of_code(tensor.type).name
    return items(tensor.quantization.scale) if tensor.quantization and is_whole else []


def grid_of(tensor: Any) -> Grid | None:
    scales = scales_of(tensor)
    if len(scales) > 1:
        raise UnsupportedOpError("it has an activation that is quantised for each channel")
    if not any(scales):
        return None
    [zero] = items(tensor.quantization.zeroPoint) or [0]
    return Grid(scales[0], zero, dtype_of_code(tensor.type))


def dequantised(array: np.ndarray, tensor: Any, stored: Callable[[int], Any]) -> np.ndarray:
    """A constant's real values. `stored` reads another tensor of its subgraph."""
    parameters = tensor.quantization
    if parameters and isinstance(details := parameters.details, schema.BlockwiseQuantizationT):
        if len(items(details.blockShape)) and math.prod(details.blockShape[:-1]) != 1:
            raise UnsupportedOpError("it has weights that are quantised in blocks of several rows")
        blocks = array.reshape(-1, details.blockSize or details.blockShape[-1]).astype(np.float32)
        zeros = stored(details.zeroPoints) if details.zeroPoints > 0 else None
        centred = blocks if zeros is None else blocks - zeros.reshape(-1, 1)
        return (
            (centred * stored(details.scales).reshape(-1, 1))
            .astype(np.float32)
            .reshape(array.shape)
        )
    scales = scales_of(tensor)
    if not any(scales):
        return array
    # Converters leave a depthwise kernel's axis on its bias.
    trailing = max(array.ndim - 1 - parameters.quantizedDimension, 0)
    shape = (-1, *[1] * trailing) if len(scales) > 1 else ()
    zeros = np.array(items(parameters.zeroPoint) or [0], np.float32)
    centred = array.astype(np.float32) - zeros.reshape(shape if zeros.size > 1 else ())
    return np.asarray(centred * np.array(scales, np.float32).reshape(shape))
