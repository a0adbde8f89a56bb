"""Runs of operators that stand for one that ONNX lacks.

Taken singly they have shapes that depend on the data, or lose what is known of a free size.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from outjax.loading import arithmetic, shapes
from outjax.loading.graphs import ALL_OPERANDS, Context, Graph, Key, Rule, Step
from outjax.loading.quantised import straight_through
from outjax.loading.values import (
    NeedsValue,
    Value,
    is_float,
    namespace,
    number,
    numbers,
    saturated,
    to_jax,
)
from outjax.targets.onnx.loader.table import RULES


def _source(graph: Graph, key: Key, *operators: str) -> Step | None:
    """The first of a run of operators that ends in `key`. They are given last first."""
    step = None
    for operator in operators:
        step = graph.producers.get(key)
        if step is None or step.rule is not RULES[operator] or not step.inputs:
            return None
        key = step.inputs[0]
    return step


def _scatter_where(
    x: Array, indices: Array, updates: Array, mask: Array, **reduction: str
) -> Array:
    kept = mask.astype(bool).reshape(indices.shape[0], *[1] * (indices.ndim - 1))
    beyond = jnp.where(kept, indices, jnp.asarray(x.shape[0], indices.dtype))
    return RULES["ScatterND"].function(x, beyond, updates, **reduction)


def _masked_scatter(graph: Graph, step: Step) -> Step | None:
    """A scatter of the rows that NonZero selects."""
    indices, updates = (_source(graph, key, "Gather") for key in step.inputs[1:])
    if not indices or not updates or indices.inputs[1:] != updates.inputs[1:]:
        return None
    nonzero = _source(graph, indices.inputs[-1], "Squeeze", "Transpose", "NonZero")
    if not nonzero or indices.attributes.get("axis") or updates.attributes.get("axis"):
        return None
    inputs = (step.inputs[0], indices.inputs[0], updates.inputs[0], nonzero.inputs[0])
    return replace(step, rule=Rule(_scatter_where), inputs=inputs)


def _scatter_flat(x: Array, indices: Array, updates: Array, **reduction: str) -> Array:
    each = jnp.broadcast_to(updates.reshape(-1), indices.shape[:1])
    return RULES["ScatterND"].function(x, indices, each, **reduction)


def _masked_assignment(graph: Graph, step: Step) -> Step | None:
    """PyTorch's `x[mask] = y` counts the mask a second way, to expand `y` to one for each."""
    expand = _source(graph, step.inputs[2], "Reshape", "Expand")
    if not expand or not _source(graph, expand.inputs[-1], "ReduceSum", "Cast", "Reshape"):
        return None
    if not _source(graph, step.inputs[1], "Transpose", "NonZero"):
        return None
    return replace(step, rule=Rule(_scatter_flat), inputs=(*step.inputs[:2], expand.inputs[0]))


def _splice(x: Value, middle: Value, *bounds: Value, axis: int, context: Context) -> Value:
    zero, start, limit, end, axes = bounds
    if not any(isinstance(bound, Tracer) for bound in (start, limit)):
        before = after = x
        for along, a, b, c, d in zip(numbers(axes), *map(numbers, bounds[:4]), strict=True):
            before = shapes.slice_axis(before, along, a, b)
            after = shapes.slice_axis(after, along, c, d)
        return namespace(x, middle).concatenate([before, middle, after], axis)
    keeps_the_rest = (numbers(zero), numbers(axes)) == ([0], [axis]) and number(
        end
    ) >= shapes.ENDLESS
    if not keeps_the_rest or context.distances(3, 4) != [middle.shape[axis]]:
        raise NeedsValue
    return lax.dynamic_update_slice_in_dim(x, middle, start[0], axis)


def _slice_update(graph: Graph, step: Step) -> Step | None:
    """What lies before a position, something new, and what lies after that."""
    before, after = (_source(graph, key, "Slice") for key in step.inputs[::2])
    if not before or not after or len(before.inputs) != 4 or len(after.inputs) != 4:
        return None
    if before.inputs[::3] != after.inputs[::3]:
        return None
    inputs = (before.inputs[0], step.inputs[1], *before.inputs[1:3], *after.inputs[1:])
    return replace(step, rule=Rule(_splice, folds=True, static=range(2, 7)), inputs=inputs)


def _divide_down(x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return (x - x % y) / y
    return arithmetic.compute("floor_divide", x, y)


def _floor_division(graph: Graph, step: Step) -> Step | None:
    """`(x - x mod y) / y`."""
    difference = _source(graph, step.inputs[0], "Sub")
    modulus = difference and _source(graph, difference.inputs[-1], "Mod")
    if not difference or not modulus or modulus.attributes.get("fmod"):
        return None
    if modulus.inputs != (difference.inputs[0], step.inputs[1]):
        return None
    return replace(step, rule=Rule(_divide_down, folds=True), inputs=modulus.inputs)


def _angle(y: Array, x: Array) -> Array:
    x = jnp.where((x == 0) & (y == 0), 1, x)
    return straight_through(jnp.arctan(y / x), jnp.arctan2(y, x))


def _phase(graph: Graph, step: Step) -> Step | None:
    """The first step of PyTorch's `atan2`, which then corrects it by the operands' signs.

    The phase of an empty bin of a spectrum is 0 / 0 here, where a less exact FFT leaves noise.
    """
    ratio = _source(graph, step.inputs[0], "Div")
    tests = (other for other in graph.steps if other.rule in (RULES["Greater"], RULES["Less"]))
    if not ratio or not {other.inputs[0] for other in tests} >= set(ratio.inputs):
        return None
    return replace(step, rule=Rule(_angle), inputs=ratio.inputs)


def _is_of_spectrum(graph: Graph, key: Key) -> bool:
    parts = [RULES[name] for name in ("Gather", "Slice", "Squeeze", "Transpose", "Reshape")]
    while (step := graph.producers.get(key)) and step.rule in parts and step.inputs:
        key = step.inputs[0]
    return step is not None and step.rule in (RULES["STFT"], RULES["DFT"])


def _upper_half(graph: Graph, step: Step) -> Step | None:
    """In that `atan2`, a real signal's first and last bins, if negative, get PyTorch's phase, pi.

    As written they have -pi, but ONNX Runtime's rounding usually leaves the first above the axis.
    """
    y = step.inputs[0]
    if not _is_of_spectrum(graph, y):
        return None
    angles = (other for other in graph.steps if other.rule is RULES["Atan"] and other.inputs)
    ratios = (_source(graph, angle.inputs[0], "Div") for angle in angles)
    is_phase = any(ratio and ratio.inputs[0] == y for ratio in ratios)
    return replace(step, rule=RULES["GreaterOrEqual"]) if is_phase else None


def _root(x: Array) -> Array:
    return straight_through(jnp.sqrt(x), jnp.sqrt(jnp.where(x == 0, 1, x)))


def _magnitude(graph: Graph, step: Step) -> Step | None:
    """The root of a sum of squares. At zero its slope is 0, as that of `abs` and `norm` is."""
    total = _source(graph, step.inputs[0], "Add") or _source(graph, step.inputs[0], "ReduceSum")
    terms = total.inputs[: 1 + (total.rule is RULES["Add"])] if total else ()
    is_norm = terms and all(_source(graph, term, "Pow") for term in terms)
    return replace(step, rule=Rule(_root)) if is_norm else None


def _bounds(*parts: Value, axis: int) -> Value:
    if namespace(*parts) is jnp:
        parts = tuple(to_jax(saturated(part)) for part in parts)
    return namespace(*parts).concatenate(parts, axis)


def _slice_bounds(graph: Graph) -> set[Key]:
    """The tensors that only bound slices. In them the largest int32 says what any larger does."""
    bounds, others = set[Key](), set(graph.outputs)
    for step in graph.steps:
        own = set(step.inputs[1:3]) - set(step.inputs[:1]) if step.rule is RULES["Slice"] else set()
        bounds |= own
        others |= step.reads - own
    return bounds - others


# By the last operator of the run, and how many inputs it has.
_IDIOMS = [
    ("ScatterND", 3, _masked_scatter),
    ("ScatterND", 3, _masked_assignment),
    ("Concat", 3, _slice_update),
    ("Div", 2, _floor_division),
    ("Atan", 1, _phase),
    ("Greater", 2, _upper_half),
    ("Sqrt", 1, _magnitude),
]


def with_idioms_merged(graph: Graph) -> Graph:
    bounds = _slice_bounds(graph)

    def merged(step: Step) -> Step:
        if step.rule is RULES["Concat"] and bounds.issuperset(step.outputs):
            return replace(step, rule=Rule(_bounds, folds=True, raw=ALL_OPERANDS, affine=True))
        for operator, count, match in _IDIOMS:
            is_last = step.rule is RULES[operator] and len(step.inputs) == count
            if is_last and (found := match(graph, step)):
                return found
        return step

    return replace(graph, steps=tuple(map(merged, graph.steps)))
