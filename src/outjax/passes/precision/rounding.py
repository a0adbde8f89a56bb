"""Rounding a layer's weights to integers. Each function takes the output channels first."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from outjax.ir.types import BF16, F16, F32, I8
from outjax.passes.precision.grids import SMALLEST_SCALE
from outjax.passes.weights import Quantized

BLOCK = 32  # weights of 4 bits that share a scale
_FEWEST_IN_CHANNEL = 8  # below this, the scales cost much of what the integers save
_WIDEST_COMPENSATED = 8192
_DAMPING = 0.05
_BATCH = 64
_CACHED = 1 << 16  # elements that NumPy works on at a time
_TRIED_STEPS = np.arange(6.5, 9.6, 0.5, dtype=F32)


def channel_scales(array: np.ndarray, largest: int = 127) -> np.ndarray:
    """For each channel, the scale that takes its largest magnitude to the largest code."""
    others = tuple(range(1, array.ndim))
    peaks = np.maximum(array.max(others, keepdims=True), -array.min(others, keepdims=True))
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)
    return np.maximum(peaks / largest, SMALLEST_SCALE).astype(F32)


def best_axis(array: np.ndarray) -> int:
    """The channel axis that rounds least, for weights whose reader does not ask for one."""
    axes = [n for n, size in enumerate(array.shape) if size * _FEWEST_IN_CHANNEL <= array.size]
    return min(
        axes,
        key=lambda axis: np.square(channel_scales(np.moveaxis(array, axis, 0)), dtype=float).mean(),
    )


def nearest(steps: np.ndarray) -> np.ndarray:
    return np.rint(steps, out=steps).astype(I8)


def keeping_sums(steps: np.ndarray, window: Sequence[int]) -> np.ndarray:
    """Round the closest calls the other way, until each window's errors sum to at most a half.

    Neighbouring pixels are alike, so a window's summed error is most of what reaches the output.
    """
    if all(steps.shape[axis] == 1 for axis in window):
        window = range(1, steps.ndim)
    last = range(-len(window), 0)
    moved = np.moveaxis(steps, window, last)
    rows = moved.reshape(*moved.shape[: -len(window)], -1)
    rounded = np.rint(rows)
    errors = rounded - rows
    excess = np.rint(errors.sum(-1, keepdims=True))
    direction = np.sign(excess)
    closeness = np.argsort(np.argsort(-direction * errors, kind="stable"))
    rounded = np.clip(rounded - direction * (closeness < np.abs(excess)), -127, 127)
    return np.moveaxis(rounded.reshape(moved.shape), last, window).astype(I8)


def _pairs(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    return np.pad(rows, ((0, 0), (0, rows.shape[1] % 2))).reshape(len(rows), -1, 2)


def pair_peaks(array: np.ndarray) -> np.ndarray:
    """For each channel, the largest sum of its first and second weights, third and fourth, ..."""
    return np.abs(_pairs(array).sum(2)).max(1)


def within_pairs(codes: np.ndarray, largest: int) -> np.ndarray:
    """With no such sum beyond `largest`, where rounding has taken one there."""
    pairs = _pairs(codes).astype(np.int16)
    sums = pairs.sum(2)
    excess = sums - sums.clip(-largest, largest)
    pairs -= np.stack([excess // 2, excess - excess // 2], 2)
    return pairs.reshape(len(codes), -1)[:, : codes[0].size].reshape(codes.shape).astype(I8)


def can_compensate(inputs: np.ndarray) -> bool:
    return 0 < inputs.shape[-1] <= _WIDEST_COMPENSATED and bool(np.isfinite(inputs).all())


def compensated(steps: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Each weight makes up for the errors of those rounded before it, as in GPTQ.

    `inputs` are `[groups, rows, width]`: what the layer multiplied its weights by. With `L` the
    Cholesky factor of their Gram matrix, the error in the outputs is that of `errors @ L`.
    """
    groups, _, width = inputs.shape
    inputs = inputs / (np.abs(inputs).max(initial=0) or 1)
    gram = inputs.mT @ inputs
    diagonal = np.einsum("gii->gi", gram)
    diagonal += _DAMPING * diagonal.mean(-1, keepdims=True) + 1e-12
    factor = np.stack([scipy.linalg.cholesky(x, lower=True, check_finite=False) for x in gram])
    factor /= np.einsum("gii->gi", factor).copy()[:, None]
    weights = np.ascontiguousarray(steps.reshape(groups, -1, width).mT)
    errors, codes = np.zeros_like(weights), np.empty(weights.shape, I8)
    for end in range(width, 0, -_BATCH):
        start = max(end - _BATCH, 0)
        wanted = weights[:, start:end] + factor[:, end:, start:end].mT @ errors[:, end:]
        for k in reversed(range(start, end)):
            owed = (factor[:, None, k + 1 : end, k] @ errors[:, k + 1 : end])[:, 0]
            codes[:, k] = np.rint(wanted[:, k - start] + owed).clip(-127, 127)
            errors[:, k] = weights[:, k] - codes[:, k]
    return codes.mT.reshape(steps.shape)


def symmetric(codes: np.ndarray, scales: np.ndarray, bits: int = 8) -> Quantized:
    return Quantized(codes, scales, np.zeros((1,) * codes.ndim, I8), bits)


def suits_four_bits(matrix: np.ndarray) -> bool:
    """Whole blocks, whose scales float16 can hold."""
    return matrix.shape[1] % BLOCK == 0 and channel_scales(matrix, 8).max() > 2.0**-14


def _best_blocks(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of several scales for each column, the one with the least squared error."""
    peaks = np.maximum(blocks.max(0) * F32.type(8 / 7.5), -blocks.min(0))
    best, least = peaks, np.full(peaks.shape, np.inf, F32)
    for steps in _TRIED_STEPS:
        # XNNPACK reads a float16 scale as bfloat16, so each is both.
        scales = np.maximum(peaks / steps, 2.0**-24).astype(BF16).astype(F16).astype(F32)
        errors = np.rint(blocks / scales).clip(-8, 7) * scales - blocks
        total = np.einsum("ij,ij->j", errors, errors)
        best, least = np.where(total < least, scales, best), np.minimum(total, least)
    return np.rint(blocks / best).clip(-8, 7), best


def in_four_bits(matrix: np.ndarray) -> Quantized:
    codes = np.empty(matrix.shape, I8)
    scales = np.empty((len(matrix), matrix.shape[1] // BLOCK), F32)
    count = max(1, _CACHED // matrix.shape[1])
    for start in range(0, len(matrix), count):
        rows = slice(start, start + count)
        rounded, best = _best_blocks(np.ascontiguousarray(matrix[rows].reshape(-1, BLOCK).T))
        codes[rows], scales[rows] = (
            rounded.T.reshape(codes[rows].shape),
            best.reshape(-1, scales.shape[1]),
        )
    return symmetric(codes, scales, 4)
