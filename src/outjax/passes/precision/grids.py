"""The 256 values that an 8-bit activation can take, chosen from the values that it was seen to."""

from typing import NamedTuple

import numpy as np

from outjax import ops
from outjax.ir import Builder, Node
from outjax.ir.types import F32, U32
from outjax.passes.weights import Quantized

SENTINEL = 1e4  # masks use magnitudes from here up, which would swamp any scale
SMALLEST_SCALE = 1e-15  # a product of two scales must be a normal float32
_DROPPED_BITS = 18  # of a float32, leaving 32 bins to an octave
_CENTRES = ((np.arange(1 << (32 - _DROPPED_BITS), dtype=U32) << _DROPPED_BITS) | 1 << 17).view(F32)
_ROOM = 1.25
_CUTS = np.geomspace(1, 1 / 8, 25)


class Grid(NamedTuple):
    """`scale * (code - zero_point)`, for the codes of int8. Those of uint8 are 128 higher."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, low: float, high: float) -> "Grid":
        scale = float(F32.type(max((high - low) / 255 or 1 / 255, SMALLEST_SCALE)))
        return cls(scale, round(-128 - low / scale))

    def centred(self) -> "Grid":
        """As wide, with a zero point of 0."""
        return Grid(float(F32.type(self.scale * (128 + abs(self.zero_point)) / 128)), 0)

    def zero(self, dtype: np.dtype) -> np.ndarray:
        return np.asarray(self.zero_point + 128 * (dtype.kind == "u"), dtype)

    def encode(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        steps = np.rint(np.nan_to_num(values.astype(F32)) / self.scale) + self.zero(dtype)
        return np.asarray(np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray((codes.astype(F32) - self.zero(codes.dtype)) * F32.type(self.scale))

    def quantize(self, b: Builder, x: Node, dtype: np.dtype) -> Node:
        return b(ops.quantize, x, b.constant(self.scale, F32), b.constant(self.zero(dtype)))

    def dequantize(self, b: Builder, codes: Node) -> Node:
        parameters = b.constant(self.scale, F32), b.constant(self.zero(codes.dtype))
        return b(ops.dequantize, codes, *parameters, bits=8, fused=True)

    def constant(self, values: np.ndarray, dtype: np.dtype) -> Quantized:
        units = (1,) * values.ndim
        scale, zero_point = np.full(units, self.scale, F32), np.full(units, self.zero(dtype))
        return Quantized(self.encode(values, dtype), scale, zero_point, fused=True)


class Histogram:
    """Its bins are the leading bits of a float, so it needs no range beforehand."""

    def __init__(self) -> None:
        self.low = self.high = 0.0  # zero is always in range, since padding needs it exactly
        self.counts = np.zeros(_CENTRES.size, np.int64)

    def add(self, values: np.ndarray) -> "Histogram":
        self.low = float(np.min(values, initial=self.low))
        self.high = float(np.max(values, initial=self.high))
        bins = np.ravel(values).view(U32) >> _DROPPED_BITS
        self.counts += np.bincount(bins, minlength=_CENTRES.size)
        return self

    @property
    def fits_integers(self) -> bool:
        is_seen = bool(self.counts.any())
        return is_seen and self.low > -SENTINEL and self.high < SENTINEL  # false for NaN

    def _values(self) -> tuple[np.ndarray, np.ndarray]:
        """Those other than zero, and how often each came."""
        seen = (self.counts > 0) & (np.abs(_CENTRES) > SMALLEST_SCALE)
        return _CENTRES[seen].astype(float).clip(self.low, self.high), self.counts[seen]

    def whole(self) -> Grid:
        return Grid.covering(self.low, self.high)

    def best(self, bounds: tuple[float, float] = (-np.inf, np.inf)) -> Grid:
        """The grid with the least squared error, which may cut off rare outliers, and some room
        for inputs that are unlike the samples."""
        values, counts = self._values()
        lows, highs = (x.reshape(-1, 1) for x in np.meshgrid(self.low * _CUTS, self.high * _CUTS))
        rounding = np.minimum(np.square((highs - lows) / 255) / 12, np.square(values))
        errors = (np.square(values - values.clip(lows, highs)) + rounding) @ counts
        low, high = (ends[errors.argmin(), 0] * _ROOM for ends in (lows, highs))
        return Grid.covering(max(low, min(bounds[0], 0)), min(high, max(bounds[1], 0)))

    def coarseness(self, grid: Grid) -> float:
        """The grid's rounding error beside a typical value. Outliers make it large."""
        values, counts = self._values()
        if not counts.size:
            return 0.0
        return float(grid.scale / 12**0.5 / np.average(np.abs(values), weights=counts))
