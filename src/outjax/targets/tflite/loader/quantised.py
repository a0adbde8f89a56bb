"""The quantisation parameters of tensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from outjax.errors import UnsupportedOpError
from outjax.loading.quantised import (
    Packed,
    dequantize,
    dequantize_by_kernel,
    quantize_by_kernel,
    saturate,
    snapped,
    takes_kernel,
    unpacked,
)
from outjax.loading.values import Value
from outjax.loading.weights import is_replaceable
from outjax.targets.tflite.loader.reading import dtype_of_code, items, schema


class Grid(NamedTuple):
    """The values that a quantised activation can take."""

    scale: float
    zero: int
    dtype: np.dtype

    def encode(self, x: Array) -> Array:
        if takes_kernel(self.dtype, np.float32(self.scale)):
            return quantize_by_kernel(x, np.float32(self.scale), np.int32(self.zero), self.dtype)
        return saturate(jax.lax.round(x / np.float32(self.scale)) + self.zero, self.dtype)

    def decode(self, x: Array) -> Array:
        if takes_kernel(self.dtype, np.float32(self.scale)):
            return dequantize_by_kernel(x, np.float32(self.scale), np.int32(self.zero))
        return dequantize(x, np.float32(self.scale), np.float32(self.zero))

    def snap(self, x: Array) -> Array:
        return snapped(x, self.encode(x), np.float32(self.scale), np.float32(self.zero))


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


def packed(array: np.ndarray, tensor: Any, stored: Callable[[int], Any]) -> Value:
    """A constant, with its scales if it has any. `stored` reads another tensor of its subgraph."""
    parameters, scales = tensor.quantization, scales_of(tensor)
    if parameters and isinstance(details := parameters.details, schema.BlockwiseQuantizationT):
        if len(items(details.blockShape)) and math.prod(details.blockShape[:-1]) != 1:
            raise UnsupportedOpError("it has weights that are quantised in blocks of several rows")
        block = int(details.blockSize or details.blockShape[-1])
        shape = (*array.shape[:-1], array.shape[-1] // block)
        zero = stored(details.zeroPoints).reshape(shape) if details.zeroPoints > 0 else None
        layout = stored(details.scales).reshape(shape), zero, array.ndim - 1, block
    elif any(scales):
        # Converters leave a depthwise kernel's axis on its bias.
        axis = min(parameters.quantizedDimension, array.ndim - 1)
        zeros = np.array(items(parameters.zeroPoint) or [0], np.float32)
        if array.ndim and not {len(scales), len(zeros)} <= {1, array.shape[axis]}:
            raise ValueError
        layout = np.array(scales, np.float32), zeros, axis, 0
    else:
        return array
    weight = Packed(array.astype(dtype_of_code(tensor.type), copy=False), *layout)
    return weight if is_replaceable(weight) else np.asarray(unpacked(weight))
