"""Resize and its forerunner Upsample."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.errors import Refusal
from outjax.ir.sizes import Dim, is_symbolic
from outjax.loading import windows
from outjax.loading.graphs import Context
from outjax.loading.values import Value, is_float, namespace, numbers
from outjax.targets.onnx.loader.table import RULES

_ROUNDINGS = {
    "round_prefer_floor": lambda xp, position: xp.ceil(position - 0.5),
    "round_prefer_ceil": lambda xp, position: xp.floor(position + 0.5),
    "floor": lambda xp, position: xp.floor(position),
    "ceil": lambda xp, position: xp.ceil(position),
}
# The modes in which enlarging by a whole factor repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}


def _scaled(size: Dim, scale: float) -> Dim:
    if not is_symbolic(size):
        return math.floor(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(1 << 12)
    return size * ratio.numerator // ratio.denominator


def _is_ratio(scale: float | None, size: Dim, length: Dim) -> bool:
    if scale is None:
        return True
    numerator, denominator = scale.as_integer_ratio()
    return size * numerator == length * denominator


def _quotient(x: Value, y: Value) -> Value:
    """XLA multiplies by a reciprocal, which would move a tie between two elements."""
    xp = namespace(x)
    tie = xp.round(2 * x / y) / 2
    return xp.where(tie * y == x, tie, x / y)


def _sources(mode: str, size: Dim, length: Dim, scale: Any, crop: Sequence[float]) -> Value:
    """Where in the input each element of the output lies."""
    before, after, index = windows.as_floats(size, length)
    # The standard keeps the fraction of a length that comes from a scale.
    exact = after if scale is None else scale * before
    xp = namespace(index)
    spans = xp.maximum(after - 1, 1)

    def unscaled(position: Value) -> Value:
        return _quotient(position * before, exact)

    match mode:
        case "half_pixel":
            return unscaled(index + 0.5) - 0.5
        case "half_pixel_symmetric":
            return before / 2 * (1 - after / exact) + unscaled(index + 0.5) - 0.5
        case "pytorch_half_pixel":
            return xp.where(after > 1, unscaled(index + 0.5) - 0.5, 0)
        case "tf_half_pixel_for_nn":
            return unscaled(index + 0.5)
        case "asymmetric":
            return unscaled(index)
        case "align_corners":
            return _quotient(index * (before - 1), spans)
        case "tf_crop_and_resize":
            start, end = crop
            along = xp.where(after > 1, index / spans, 0.5)
            return (start + along * (end - start)) * (before - 1)
    raise ValueError(f"unknown coordinate transformation {mode!r}")


def _lengths(
    before: Sequence[Dim], scales: Value, sizes: Value, policy: str
) -> tuple[list[Dim], list[Any]]:
    """The new length of each axis, and its scale where that is not just the ratio."""
    if sizes is None or not np.size(sizes):
        factors = numbers(scales)
        return [_scaled(*pair) for pair in zip(before, factors, strict=True)], factors
    if policy == "stretch":
        return numbers(sizes), [None] * len(before)
    choose = min if policy == "not_larger" else max
    scale = choose(new / old for new, old in zip(numbers(sizes), before))
    return [math.floor(scale * size + 0.5) for size in before], [scale] * len(before)


@RULES.add("Resize", static=(1, 2, 3))
def _resize(
    x: Array,
    roi: Value = None,
    scales: Value = None,
    sizes: Value = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    context: Context,
) -> Array:
    transformation, dtype = coordinate_transformation_mode, x.dtype
    if context.step.details < 11:
        scales, transformation, nearest_mode = (
            roi if scales is None else scales,
            "asymmetric",
            "floor",
        )
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    before = [x.shape[axis] for axis in axes]
    lengths, factors = _lengths(before, scales, sizes, keep_aspect_ratio_policy)
    if context.step.details < 11 and min(factors) < 1 < max(factors) and mode == "nearest":
        raise Refusal("both shrinks and enlarges, on which runtimes disagree before opset 11")
    if context.step.details < 11 and min(factors) < 1:
        nearest_mode = "ceil"
    is_exact = all(map(_is_ratio, factors, before, lengths))
    like_jax = (mode, transformation) == ("linear", "half_pixel") and antialias <= exclude_outside
    if like_jax and is_exact and is_float(dtype):
        shape = [dict(zip(axes, lengths)).get(axis, size) for axis, size in enumerate(x.shape)]
        return jax.image.resize(x, shape, "linear", antialias=bool(antialias))
    repeats = mode == "nearest" and (transformation, nearest_mode) in _REPEATING and is_exact
    crops = numbers(roi) if transformation == "tf_crop_and_resize" else []
    outside: Any = False
    for position, (axis, size, length, scale) in enumerate(zip(axes, before, lengths, factors)):
        crop = crops[position :: len(axes)]
        if length == size and scale in (None, 1) and crop in ([], [0, 1]):
            continue
        if repeats and (factor := windows.whole_factor(size, length)):
            x = jnp.repeat(x, factor, axis)
            continue
        sources = _sources(transformation, size, length, scale, crop)
        if mode == "nearest":
            x = windows.take_nearest(x, axis, _ROUNDINGS[nearest_mode](namespace(sources), sources))
        else:
            shrink = min(scale or length / size, 1) if antialias else 1
            x = _filtered(x, axis, sources, mode, shrink, cubic_coeff_a, bool(exclude_outside))
        if crop:
            beyond = (sources < 0) | (sources > size - 1)
            outside = outside | beyond.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return (jnp.where(outside, extrapolation_value, x) if crops else x).astype(dtype)


def _filtered(
    x: Array, axis: int, sources: Value, mode: str, shrink: float, a: float, exclude_outside: bool
) -> Array:
    kernels: dict[str, tuple[Any, int]] = {
        "linear": (windows.triangle, 1),
        "cubic": (functools.partial(windows.cubic, a=a), 2),
    }
    kernel, reach = kernels[mode]
    return windows.interpolate(
        x, axis, sources, lambda d: kernel(d * shrink), math.ceil(reach / shrink), exclude_outside
    )


@RULES.add("Upsample", static=(1,))
def _load_upsample(
    x: Array,
    scales: Value = None,
    *,
    mode: str = "nearest",
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    context: Context,
) -> Array:
    scales = [1.0, 1.0, height_scale, width_scale] if scales is None else scales
    return _resize(x, scales, mode=mode.replace("bilinear", "linear"), context=context)
