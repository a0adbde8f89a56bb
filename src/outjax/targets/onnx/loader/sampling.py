"""Reading images at computed positions, and choosing among boxes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.errors import Refusal
from outjax.loading import shapes, windows
from outjax.loading.counts import padded, selected
from outjax.loading.detection import select_boxes
from outjax.loading.graphs import Context
from outjax.loading.values import Value, number, saturated
from outjax.targets.onnx.loader.table import RULES


def _reflected(position: Array, low: float, high: float) -> Array:
    span = max(high - low, 1e-9)
    return high - jnp.abs((position - low) % (2 * span) - span)


def _taps(position: Array, mode: str) -> list[tuple[Array, Any]]:
    if mode == "nearest":
        return [(jnp.rint(position), 1)]
    is_cubic = mode.endswith("cubic")
    kernel = functools.partial(windows.cubic, a=-0.75) if is_cubic else windows.triangle
    taps = [jnp.floor(position) + offset for offset in (range(-1, 3) if is_cubic else range(2))]
    return [(tap, kernel(tap - position)) for tap in taps]


def _sample(image: Array, taps: Sequence[Sequence[tuple[Array, Any]]]) -> Array:
    """Weigh every combination of the axes' taps. Outside the image it reads zero."""
    total: Any = 0
    for corner in itertools.product(*taps):
        at = [tap.astype(jnp.int32) for tap, _ in corner]
        inside = [(index >= 0) & (index < size) for index, size in zip(at, image.shape[1:])]
        values = jnp.where(functools.reduce(jnp.logical_and, inside), image[:, *at], 0)
        total = total + values * math.prod(weight for _, weight in corner)
    return total


@RULES.add("GridSample")
def _load_grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    def axis_taps(unit: Array, size: int) -> list[tuple[Array, Any]]:
        low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
        taps = _taps(low + (unit + 1) / 2 * (high - low), mode)
        if padding_mode == "reflection":
            taps = [(jnp.rint(_reflected(tap, low, high)), weight) for tap, weight in taps]
        if padding_mode != "zeros":
            taps = [(jnp.clip(tap, 0, size - 1), weight) for tap, weight in taps]
        return taps

    def sample(image: Array, points: Array) -> Array:
        sizes = enumerate(image.shape[1:])
        return _sample(image, [axis_taps(points[..., -1 - axis], size) for axis, size in sizes])

    return jax.vmap(sample)(x, grid).astype(x.dtype)


@RULES.add("RoiAlign")
def _load_roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    context: Context,
) -> Array:
    if mode != "avg":
        raise Refusal("is read only with mode avg, since runtimes disagree on the others")
    default = "half_pixel" if context.step.details >= 16 else "output_half_pixel"
    centred = (coordinate_transformation_mode or default) == "half_pixel"

    def weights(start: Array, end: Array, cells: int, size: int) -> Array:
        """How much of each pixel along one axis goes into each cell."""
        cell = (end - start if centred else jnp.maximum(end - start, 1)) / cells
        # A box no larger than twice the image needs no more samples than this.
        count = sampling_ratio or jnp.clip(jnp.ceil(cell), 1, 2 * size)
        samples = jnp.arange(sampling_ratio or 2 * size)
        at = start + (jnp.arange(cells)[:, None] + (samples + 0.5) / count) * cell
        used = (samples < count) & (at >= -1) & (at <= size)
        shares = windows.triangle(jnp.clip(at, 0, size - 1)[..., None] - jnp.arange(size))
        return jnp.sum(shares * used[..., None], 1) / count

    def pool(box: Array, image: Array) -> Array:
        left, top, right, bottom = box * spatial_scale - 0.5 * centred
        rows = weights(top, bottom, output_height, x.shape[2])
        return rows @ x[image] @ weights(left, right, output_width, x.shape[3]).T

    return jax.lax.map(lambda pair: pool(*pair), (boxes, images)).astype(x.dtype)


@RULES.add("NonMaxSuppression", static=(2,), untrained=(3, 4))
def _load_non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Value = None,
    allowed: Value = None,
    least: Value = None,
    *,
    center_point_box: int = 0,
) -> Array:
    boxes, scores = padded(boxes, 0), padded(scores, -np.inf)
    if center_point_box:
        centres, sides = jnp.split(boxes, 2, -1)
        boxes = jnp.concatenate([centres - sides / 2, centres + sides / 2], -1)
    limit = 0 if most is None else jax.core.max_dim(number(saturated(most)), 0)
    limit = jax.core.min_dim(limit, scores.shape[2])
    if 0 in (limit, *scores.shape):
        return jnp.zeros((0, 3), jnp.int32)
    threshold = 0 if allowed is None else allowed.reshape(())
    select = functools.partial(
        select_boxes,
        most=limit,
        least=-np.inf if least is None else least.reshape(()),
        rescore=lambda scores, overlaps: jnp.where(overlaps > threshold, -jnp.inf, scores),
    )
    indices, _, count = jax.vmap(jax.vmap(select, (None, 0)))(boxes, scores)
    image, label, rank = shapes.grid(indices.shape)
    rows = jnp.stack([image, label, indices], -1).reshape(-1, 3)
    return selected(rows, (rank < count[..., None]).reshape(-1))
