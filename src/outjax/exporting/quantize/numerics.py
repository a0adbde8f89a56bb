"""Which arrays are weights, and how floats become 8-bit integers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Sample = Sequence[np.ndarray]  # a value for each input port
Samples = Mapping[str, Sequence[Sample]]  # by function

FEWEST_VALUES = 1024  # smaller constants save little, and often must be exact
SENTINEL = 1e4  # masks use magnitudes from here up, which would swamp any scale
_FEWEST_IN_CHANNEL = 8  # below this, the scales cost much of what the integers save
_SMALLEST_SCALE = 1e-15  # a product of two scales must be a normal float32


class Outcome(NamedTuple):
    """What became of a file."""

    operators: Counter[str]
    has_narrow_weights: bool
    left_in_float: Counter[str] | None  # None when no activation became an integer


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Range":
        """The least range that holds the values and zero, which padding needs exactly."""
        return cls(float(np.min(values, initial=0)), float(np.max(values, initial=0)))

    @property
    def fits_integers(self) -> bool:
        return self.low > -SENTINEL and self.high < SENTINEL  # false for NaN


class Grid(NamedTuple):
    """The values `scale * (q - zero_point)` that an int8 `q` stands for."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, span: Range) -> "Grid":
        scale = max((span.high - span.low) / 255 or 1 / 255, _SMALLEST_SCALE)
        return cls(scale, round(-128 - span.low / scale))

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(values / self.scale) + self.zero_point, -128, 127).astype(np.int8)


def is_weight(array: np.ndarray, quantize: str) -> bool:
    """Vectors are biases and gains, which one int8 scale would serve badly."""
    is_vector = array.size == max(array.shape, default=1)
    return (
        array.size >= FEWEST_VALUES
        and not (is_vector and quantize == "int8")
        and Range.of(array).fits_integers
    )


def channel_scales(array: np.ndarray, axis: int) -> np.ndarray:
    """For each index of `axis`, the scale that takes its largest magnitude to 127."""
    others = tuple(i for i in range(array.ndim) if i != axis)
    peaks = np.maximum(array.max(others), -array.min(others))
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)
    return np.maximum(peaks / 127, _SMALLEST_SCALE).astype(np.float32)


def best_axis(array: np.ndarray) -> int:
    """The channel axis that rounds least, for a weight whose reader does not ask for one."""
    axes = [i for i, size in enumerate(array.shape) if size * _FEWEST_IN_CHANNEL <= array.size]
    return min(axes, key=lambda axis: np.mean(np.square(channel_scales(array, axis), dtype=float)))


def along(axis: int, rank: int, scales: np.ndarray) -> np.ndarray:
    return scales.reshape(-1, *[1] * (rank - 1 - axis))


def to_int8(
    array: np.ndarray, axis: int, scales: np.ndarray, window: Sequence[int] = ()
) -> np.ndarray:
    """`window` lists a convolution kernel's spatial axes, over which the errors will cancel."""
    steps = array / along(axis, array.ndim, scales)
    if not window:
        return np.rint(steps, out=steps).astype(np.int8)
    if all(array.shape[i] == 1 for i in window):
        window = [i for i in range(array.ndim) if i != axis]
    last = range(-len(window), 0)
    moved = np.moveaxis(steps, window, last)
    rounded = _round_keeping_sums(moved.reshape(*moved.shape[: -len(window)], -1))
    return np.moveaxis(rounded.reshape(moved.shape), last, window).astype(np.int8)


def _round_keeping_sums(rows: np.ndarray) -> np.ndarray:
    """Round the closest calls the other way, until each row's errors sum to at most a half.

    Neighbouring pixels are alike, so a window's summed error is most of what reaches the output.
    """
    rounded = np.rint(rows)
    errors = rounded - rows
    excess = np.rint(errors.sum(-1, keepdims=True))
    direction = np.sign(excess)
    closeness = np.argsort(np.argsort(-direction * errors, kind="stable"))
    return np.clip(rounded - direction * (closeness < np.abs(excess)), -127, 127)
