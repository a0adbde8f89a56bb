"""Choosing among the boxes that a detector proposes."""

import jax.numpy as jnp
from jax import Array

from outjax.errors import Refusal
from outjax.loading.detection import select_boxes
from outjax.loading.values import Value, number
from outjax.targets.tflite.loader.table import RULES


@RULES.add("NON_MAX_SUPPRESSION_V5", static=(2,), untrained=(3, 4, 5))
def _suppress(
    boxes: Array, scores: Array, most: Value, allowed: Array, least: Array, sigma: Value = 0.0
) -> tuple[Array, ...]:
    def rescore(scores: Array, overlaps: Array) -> Array:
        softened = jnp.where(sigma > 0, scores * jnp.exp(-0.5 * overlaps**2 / sigma), scores)
        return jnp.where(overlaps >= allowed, -jnp.inf, softened)

    return select_boxes(boxes, scores, number(most), least.reshape(()), rescore)


@RULES.add("NON_MAX_SUPPRESSION_V4", static=(2,), untrained=(3, 4))
def _load_non_max_suppression_v4(*operands: Value) -> tuple[Array, ...]:
    return _suppress(*operands)[::2]


@RULES.add("TFLite_Detection_PostProcess (custom)", untrained=(2,))
def _load_detection_post_process(
    offsets: Array,
    scores: Array,
    anchors: Array,
    *,
    max_detections: int,
    num_classes: int,
    nms_iou_threshold: float,
    nms_score_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    max_classes_per_detection: int = 1,
    use_regular_nms: bool = False,
    detections_per_class: int = 0,
    **others: object,
) -> list[Array]:
    """The end of an SSD: boxes, classes, scores and their count. Each box keeps its best class."""
    if use_regular_nms or max_classes_per_detection != 1:
        raise Refusal("may give a box several classes, which outjax does not read")
    moves = offsets[0, :, :4] / jnp.array([y_scale, x_scale, h_scale, w_scale])
    centres = anchors[:, :2] + moves[:, :2] * anchors[:, 2:]
    halves = jnp.exp(moves[:, 2:]) * anchors[:, 2:] / 2
    boxes = jnp.concatenate([centres - halves, centres + halves], 1)
    scores = scores[0, :, -num_classes:]  # without the background's
    indices, _, count = select_boxes(
        boxes,
        jnp.where(scores.max(1) >= nms_score_threshold, scores.max(1), -jnp.inf),
        max_detections,
        -jnp.inf,
        lambda scores, overlaps: jnp.where(overlaps > nms_iou_threshold, -jnp.inf, scores),
    )
    real, scores = jnp.arange(max_detections) < count, scores[indices]
    results = boxes[indices] * real[:, None], scores.argmax(1) * real, scores.max(1) * real, count
    return [y[None].astype(jnp.float32) for y in results]
