"""Deciding how each weight of a file is stored, once for all the layers that read it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from outjax import ops
from outjax.ir import Data, Node
from outjax.ir.types import F16
from outjax.ops.images import space_of
from outjax.passes.matching import inverse, unbroadcast
from outjax.passes.precision import rounding
from outjax.passes.precision.grids import Grid
from outjax.passes.precision.layers import Reading, is_matrix
from outjax.passes.weights import FEWEST_WEIGHTS, Oriented, Quantized
from outjax.system.progress import progress

_LARGEST_BIAS = 2**30  # leaves half of an int32 for the sum that it joins
_LEAST_FOR_HALVES = 2.0**-12  # of the largest weight; below it, most would be subnormal


class Use(NamedTuple):
    reading: Reading
    grid: Grid | None  # of the layer's input, if it computes in integers
    rows: Callable[[], np.ndarray | None]  # what it was seen to multiply the weights by


def _urgency(use: Use) -> tuple[bool, ...]:
    """The use that comes first by this decides how the weights are rounded."""
    reading = use.reading
    return use.grid is None, not reading.is_product, reading.channel_axis is None


def _in_eight_bits(
    array: np.ndarray, uses: Sequence[Use], largest_pair: int, is_calibrated: bool
) -> Quantized:
    """`array` has its channels first, as the first use has them."""
    layer, integer = uses[0].reading.layer, [use for use in uses if use.grid]
    order = [*range(array.ndim)]  # in which a kernel goes through a channel's weights
    if uses[0].reading.is_product and not layer.attrs.get("channels_last", True):
        order.append(order.pop(1))
    scales = rounding.channel_scales(array)
    if integer:
        peaks = rounding.pair_peaks(array.transpose(order)).reshape(scales.shape)
        scales = np.maximum(scales, peaks / largest_pair)
    for use in integer:
        # A dead channel's tiny weights would give its bias a scale at which it overflows.
        bias = np.abs(unbroadcast(use.reading.layer.inputs[2]).array).reshape(-1)
        if use.grid and bias.size in (1, len(array)):
            least = (bias / (use.grid.scale * _LARGEST_BIAS)).reshape(-1, *scales.shape[1:])
            scales = np.maximum(scales, least, dtype=scales.dtype)
    steps = array / scales
    rows = uses[0].rows() if is_calibrated and uses[0].reading.is_product else None
    if rows is not None and rounding.can_compensate(rows):
        codes = rounding.compensated(steps, rows)
    elif uses[0].reading.is_product and layer.op is not ops.linear:
        window = space_of(range(array.ndim), layer.attrs["channels_last"])
        codes = rounding.keeping_sums(steps, window)
    else:
        codes = rounding.nearest(steps)
    if integer:
        codes = rounding.within_pairs(codes.transpose(order), largest_pair).transpose(
            inverse(order)
        )
    return rounding.symmetric(codes, scales)


def _rounded(uses: Sequence[Use], stored: str, largest_pair: int, is_calibrated: bool) -> Quantized:
    """In the orientation of the first use."""
    reading = uses[0].reading
    axis = (
        rounding.best_axis(reading.array) if reading.channel_axis is None else reading.channel_axis
    )
    order = [axis, *(n for n in range(reading.array.ndim) if n != axis)]
    array = reading.array.transpose(order)
    is_dense = reading.is_table or (reading.is_product and reading.layer.op is ops.linear)
    if stored == "int4" and is_dense and rounding.suits_four_bits(array):
        result = rounding.in_four_bits(array)
    else:
        result = _in_eight_bits(array, uses, largest_pair, is_calibrated)
    return result.transpose(inverse(order))


def store_weights(
    uses: Iterable[Use], stored: str, largest_pair: int, is_calibrated: bool
) -> dict[Reading, Quantized | np.ndarray]:
    """What each reading becomes: integers, or an array of float16."""
    by_weight: dict[Data, list[tuple[Use, Oriented]]] = defaultdict(list)
    for use in sorted(uses, key=_urgency):
        oriented = Oriented.of(use.reading.array)
        by_weight[oriented.base].append((use, oriented))
    result: dict[Reading, Quantized | np.ndarray] = {}
    total = sum(base.array.nbytes for base in by_weight)
    with progress("Rounding weights", total) as advance:
        for base, entries in by_weight.items():
            (first, first_way), array = entries[0], base.array
            advance(array.nbytes)
            if array.size < FEWEST_WEIGHTS and not first.grid:
                continue
            narrow: Quantized | np.ndarray
            if stored == "float16":
                if max(array.max(), -array.min()) < _LEAST_FOR_HALVES:
                    continue
                narrow = array.astype(F16)
            elif first.grid or is_matrix(array):
                own = [use for use, _ in entries]
                narrow = first_way.as_base(_rounded(own, stored, largest_pair, is_calibrated))
            else:
                continue
            result |= {use.reading: way.view(narrow) for use, way in entries}
    return result


def with_bias(layer: Node, weights: Quantized, grid: Grid) -> tuple[Quantized, Quantized]:
    """For an integer kernel, which adds an int32 bias to its sum."""
    scales = (weights.scales.reshape(-1) * weights.scales.dtype.type(grid.scale)).reshape(-1)
    channels = weights.shape[1 if layer.op is ops.linear else 0]
    bias = np.broadcast_to(unbroadcast(layer.inputs[2]).array, (channels,))
    codes = np.rint(bias / scales).clip(-_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32)
    return replace(weights, fused=True), Quantized(codes, scales, np.zeros(1, np.int32), 32, True)
