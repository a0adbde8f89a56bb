"""Reductions, windows, sorts and products."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.loading import windows
from outjax.loading.arithmetic import bounds
from outjax.loading.graphs import ALL_OPERANDS, Closure, Context, Rule
from outjax.loading.stablehlo import regions
from outjax.loading.stablehlo.table import RULES
from outjax.loading.values import Value, is_known, number, numbers, to_jax

Ints: TypeAlias = Sequence[int]

_MONOIDS: dict[str | None, Callable[..., Array]] = {
    "add": lax.add,
    "multiply": lax.mul,
    "maximum": lax.max,
    "minimum": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
_RUNNING = {
    "add": lax.cumsum,
    "multiply": lax.cumprod,
    "maximum": lax.cummax,
    "minimum": lax.cummin,
}


def _halves(operands: Sequence[Value]) -> tuple[list[Array], list[Value]]:
    """The arrays, and their initial values. Where those are known, JAX sees a plain sum."""
    count = len(operands) // 2
    return list(map(to_jax, operands[:count])), [
        x[()] if is_known(x) else x for x in operands[count:]
    ]


def _as_function(region: Closure) -> Callable[..., list[Array]]:
    return lambda left, right: list(map(to_jax, region(*left, *right)))


def _counts_along(context: Context, position: int, axis: int) -> bool:
    source = context.closure.graph.producers.get(context.step.inputs[position])
    return bool(source and source.attributes.get("iota_dimension") == axis)


@RULES.add("reduce", raw=ALL_OPERANDS)
def _load_reduce(*operands: Value, dimensions: Ints, region0: Closure, context: Context) -> Any:
    arrays, initial = _halves(operands)
    if len(arrays) == 1 and (monoid := _MONOIDS.get(regions.combiner(region0))):
        return lax.reduce(arrays[0], initial[0], monoid, sorted(dimensions))
    if len(arrays) == 2 and len(dimensions) == 1 and _counts_along(context, 1, dimensions[0]):
        pick = regions.position_picked(region0, *arrays)
        neutral = [bounds(arrays[0].dtype)[pick is lax.argmin], 0]
        if pick and all(map(is_known, initial)) and initial == neutral:
            extreme = (jnp.min if pick is lax.argmin else jnp.max)(arrays[0], dimensions)
            return [extreme, pick(arrays[0], dimensions[0], arrays[1].dtype)]
    return lax.reduce(arrays, initial, _as_function(region0), dimensions)


def _pairs(padding: Value, rank: int) -> list[tuple[Any, Any]]:
    """A uniform attribute has one element."""
    flat = numbers(0 if padding is None else padding)
    flat = flat * 2 * rank if len(flat) == 1 else flat
    return list(zip(flat[::2], flat[1::2]))


@RULES.add("reduce_window", raw=ALL_OPERANDS)
def _reduce_window(
    *operands: Value,
    region0: Closure,
    window_dimensions: Ints,
    window_strides: Ints = (),
    base_dilations: Ints = (),
    window_dilations: Ints = (),
    padding: Value = None,
) -> Any:
    arrays, initial = _halves(operands)
    x, name = arrays[0], regions.combiner(region0)
    pairs, moves = _pairs(padding, x.ndim), (window_strides, base_dilations, window_dilations)
    strides, *dilations = (tuple(steps or [1] * x.ndim) for steps in moves)
    window = (tuple(window_dimensions), strides, pairs, *dilations)
    if len(arrays) > 1 or name not in _MONOIDS:
        return lax.reduce_window(arrays, initial, _as_function(region0), *window)  # type: ignore[arg-type]
    neutral = dict(zip(_RUNNING, (0, 1, *bounds(x.dtype)))).get(str(name))
    if is_known(initial[0]) and initial[0] == neutral and {n for xs in moves for n in xs} <= {1}:
        long = [n for n, size in enumerate(window_dimensions) if size != 1 or pairs[n] != (0, 0)]
        for axis in (
            long if len(long) == 1 and window_dimensions[long[0]] == x.shape[long[0]] else ()
        ):
            if pairs[axis] in ((x.shape[axis] - 1, 0), (0, x.shape[axis] - 1)):
                return _RUNNING[str(name)](x, axis, reverse=pairs[axis][0] == 0)
    return lax.reduce_window(x, initial[0], _MONOIDS[name], *window)  # type: ignore[arg-type]


@RULES.add("dynamic_reduce_window", raw=ALL_OPERANDS)
def _load_dynamic_reduce_window(*operands: Value, region0: Closure) -> Any:
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    window: Any = dict(zip(names, map(numbers, operands[-5:])))
    return _reduce_window(*operands[:-5], region0=region0, padding=operands[-1], **window)


@RULES.add("select_and_scatter", raw=(2,))
def _load_select_and_scatter(
    x: Array,
    source: Array,
    initial: Value,
    *,
    region0: Closure,
    region1: Closure,
    window_dimensions: Ints,
    window_strides: Ints = (),
    padding: Value = None,
) -> Array:
    """The gradient of a pool that takes the maximum or the minimum."""
    tests = [step.attributes.get("comparison_direction") for step in region0.graph.steps]
    is_pool = regions.combiner(region0) == "compare" and tests in (["GE"], ["LE"])
    if (
        not is_pool
        or region0.graph.steps[0].inputs != region0.graph.inputs
        or regions.combiner(region1) != "add"
    ):
        raise Refusal("is read only as the gradient of a pool")
    window = window_dimensions, window_strides or [1] * x.ndim, _pairs(padding, x.ndim)
    sign = 1 if tests == ["GE"] else -1
    [scattered] = jax.vjp(lambda x: windows.max_pool(x, *window), sign * x)[1](source)
    return scattered + to_jax(initial)


@RULES.add("sort")
def _load_sort(*arrays: Array, region0: Closure, dimension: int = -1) -> Sequence[Array]:
    if keys := regions.sort_keys(region0, arrays):
        return lax.sort(arrays, dimension, num_keys=keys)
    if not regions.sorts_down(region0, arrays):
        raise Refusal("has a comparison that is not a plain order")
    order = lax.top_k(jnp.moveaxis(arrays[0], dimension, -1), arrays[0].shape[dimension])[1]
    return [jnp.take_along_axis(x, jnp.moveaxis(order, -1, dimension), dimension) for x in arrays]


RULES["chlo.top_k"] = RULES["mhlo.topk"] = Rule(lambda x, *, k: lax.top_k(x, k))
RULES["dynamic_top_k"] = Rule(lambda x, k: lax.top_k(x, number(k)), static=(1,))


@RULES.add("ApproxTopK", "dynamic_approx_top_k", static=(4,))
def _load_approx_top_k(
    x: Array,
    indices: Array,
    _value: Array,
    _index: Array,
    top_k: Value,
    *,
    region0: Closure,
    reduction_dim: int,
    aggregate_to_topk: bool,
) -> Sequence[Array]:
    if not aggregate_to_topk:
        raise Refusal("gives as many results as its device likes")
    pick = lax.approx_max_k if regions.sorts_down(region0, [x, indices]) else lax.approx_min_k
    values, order = pick(x, number(top_k), reduction_dim)
    return values, jnp.take_along_axis(indices, order, reduction_dim)


def _wider(x: Array, y: Array, context: Context) -> Any:
    dtype = context.step.details[0].dtype
    return None if dtype == x.dtype == y.dtype else dtype


@RULES.add("dot_general")
def _load_dot_general(
    x: Array, y: Array, *, dot_dimension_numbers: Mapping[str, Ints], context: Context
) -> Array:
    axes: Any = tuple(
        tuple(dot_dimension_numbers[f"{side}_{kind}_dimensions"] for side in ("lhs", "rhs"))
        for kind in ("contracting", "batching")
    )
    return lax.dot_general(x, y, axes, preferred_element_type=_wider(x, y, context))


@RULES.add("convolution", "dynamic_conv", static=(2,))
def _load_convolution(
    x: Array,
    kernel: Array,
    padding: Value = None,
    *,
    dimension_numbers: Mapping[str, Any],
    window_strides: Ints = (),
    lhs_dilation: Ints = (),
    rhs_dilation: Ints = (),
    window_reversal: Sequence[bool] = (),
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    context: Context,
) -> Array:
    def axes(tensor: str, first: str, second: str) -> tuple[int, ...]:
        leading = (dimension_numbers[f"{tensor}_{name}_dimension"] for name in (first, second))
        return (*leading, *dimension_numbers[f"{tensor}_spatial_dimensions"])

    layout = lax.ConvDimensionNumbers(
        axes("input", "batch", "feature"),
        axes("kernel", "output_feature", "input_feature"),
        axes("output", "batch", "feature"),
    )
    reversed_axes = np.compress(window_reversal, layout.rhs_spec[2:]).tolist()
    return windows.convolve(
        x,
        lax.rev(kernel, reversed_axes) if reversed_axes else kernel,
        window_strides or [1] * (x.ndim - 2),
        _pairs(padding, x.ndim - 2),
        lhs_dilation or None,
        rhs_dilation or None,
        layout,
        feature_group_count,
        batch_group_count,
        preferred_element_type=_wider(x, kernel, context),
    )


@RULES.add("fft")
def _load_fft(x: Array, *, fft_type: str, fft_length: Ints) -> Array:
    return lax.fft(x, getattr(lax.FftType, fft_type), fft_length)
