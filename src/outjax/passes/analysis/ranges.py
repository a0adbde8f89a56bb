"""What can be proved of a node's values."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, PART, Dim, Node, Trait
from outjax.ir.sizes import is_symbolic, surely_le
from outjax.ir.types import BOOL, is_complex, is_float, is_integer

Range = tuple[Any, Any]
DEEPEST = 40
_LARGEST_SIZE = 2**31 - 1
_ABOUT_ONE = 1.01  # a kernel may overshoot in its last bit, which a user's clip is there to catch
_BOUNDED = {
    **dict.fromkeys((ops.sigmoid, ops.softmax), (0, _ABOUT_ONE)),
    **dict.fromkeys((ops.tanh, ops.sin, ops.cos), (-_ABOUT_ONE, _ABOUT_ONE)),
    ops.relu6: (0, 6),
    ops.one_hot: (0, 1),
}
_NEVER_NEGATIVE = (ops.relu, ops.softplus, ops.variance)
_NEVER_MAKES_NAN = (
    *(ops.maximum, ops.minimum, ops.neg, ops.absolute, ops.floor, ops.ceil, ops.round_even),
    *(ops.convert, ops.reduce_max, ops.reduce_min, ops.exp, ops.tanh, ops.relu, ops.one_hot),
    ops.dequantize,
)


def dtype_range(dtype: np.dtype) -> Range:
    if is_integer(dtype):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return (0, 1) if dtype == BOOL else (-math.inf, math.inf)


def value_range(node: Node, depth: int = 0) -> Range:
    """Inclusive bounds on every element that is not NaN."""
    if "range" not in node.facts:
        lowest, highest = dtype_range(node.dtype)
        if depth > DEEPEST:
            return lowest, highest
        bounds = None if is_complex(node.dtype) else _bounds(node, depth + 1)
        # Bounds beyond the dtype mean that the value may have wrapped round.
        fits = bounds is not None and lowest <= bounds[0] and bounds[1] <= highest
        node.facts["range"] = bounds if fits else (lowest, highest)
    return node.facts["range"]


def lies_within(node: Node, low: Any, high: Any) -> bool:
    lowest, highest = value_range(node)
    return surely_le(low, lowest) and surely_le(highest, high)


def may_be_empty(length: Dim) -> bool:
    """A free size is at least 1, but what is computed from it, such as `n - 1`, need not be."""
    return not surely_le(1, length)


def _sees_no_element(node: Node) -> bool:
    """Whether a maximum or minimum may be of nothing, and so be its starting value."""
    if node.op is ops.max_pool:
        reach = zip(node.attrs["padding"], node.attrs["window"], node.attrs["dilation"])
        if any(
            not surely_le(amount, (size - 1) * (step == 1))
            for edges, size, step in reach
            for amount in edges
        ):
            return True
    elif node.op not in (ops.reduce_max, ops.reduce_min):
        return False
    return any(map(may_be_empty, node.inputs[0].shape))


def _positions(length: Any) -> Range:
    return 0, (_LARGEST_SIZE if is_symbolic(length) else length) - 1


def _bounds(node: Node, depth: int) -> Range | None:
    op = node.op
    if op is CONSTANT:
        return (node.array.min().item(), node.array.max().item()) if node.size else None
    if op is ops.dequantize and all(x.op is CONSTANT and not x.rank for x in node.inputs[1:]):
        scale, zero_point = (x.array.item() for x in node.inputs[1:])
        ends = sorted((n - zero_point) * scale * _ABOUT_ONE for n in dtype_range(node.data_dtype))
        return ends[0], ends[1]
    if op is ops.iota:
        return _positions(node.size)
    if op is ops.free_size:
        least = next((n for n in (1, 0) if surely_le(n, node.attrs["value"])), None)
        return None if least is None else (least, _LARGEST_SIZE)
    if op in (ops.argmax, ops.argmin):
        return _positions(node.inputs[0].shape[node.attrs["axes"][0]])
    if op is PART and node.attrs["index"] == 1 and (ranking := node.inputs[0]).op.name == "top_k":
        return _positions(ranking.inputs[0].shape[ranking.attrs.get("axis", -1)])
    if op in _BOUNDED or op in _NEVER_NEGATIVE:
        return _BOUNDED.get(op, (0, math.inf))
    if any(x.type is None or is_complex(x.dtype) for x in node.inputs) or _sees_no_element(node):
        return None
    if op.has(Trait.MOVES_DATA) or op in (ops.reduce_max, ops.reduce_min, ops.max_pool, ops.take):
        ranges = [value_range(x, depth) for x in node.data_inputs]
        return min(low for low, _ in ranges), max(high for _, high in ranges)
    if op in (ops.maximum, ops.minimum):
        pick = max if op is ops.maximum else min
        lows, highs = zip(*(value_range(x, depth) for x in node.inputs))
        return pick(lows), pick(highs)
    if is_float(node.dtype):
        return _float_bounds(node, *(value_range(x, depth) for x in node.inputs))
    if op is ops.convert and is_float(node.inputs[0].dtype):
        low, high = value_range(node.inputs[0], depth)
        return (math.trunc(low), math.trunc(high)) if math.isfinite(high - low) else None
    if op.has(Trait.ELEMENTWISE) and not any(is_float(x.dtype) for x in node.inputs):
        return _integer_bounds(node, *(value_range(x, depth) for x in node.inputs))
    return None


def _float_bounds(node: Node, x: Range = (0, 0), y: Range = (0, 0), *_: Range) -> Range | None:
    op = node.op
    if op is ops.absolute or (op is ops.mul and node.inputs[0] is node.inputs[1]):
        largest = max(map(abs, x))
        ends = [0, largest if op is ops.absolute else largest * largest]
    elif op in (ops.reduce_sum, ops.mean, ops.avg_pool, ops.cumsum) and x[0] >= 0:
        ends = [0, math.inf]
    elif op in (ops.add, ops.sub, ops.mul) or (op is ops.div and y[0] > 0):
        ends = [a for end in x for a in _rounded(node, [end, end], y)]
    elif op in (ops.convert, ops.neg, ops.floor, ops.ceil, ops.round_even):
        ends = _rounded(node, x)
    elif op in (ops.exp, ops.sqrt, ops.rsqrt, ops.log):
        # Kernels differ in their last bits, so leave room.
        ends = _rounded(node, x if op is ops.exp else (max(x[0], 0), max(x[1], 0)))
        ends = [end * factor for end in ends for factor in (0.99, 1.01)]
    else:
        return None
    # A runtime may flush subnormal numbers.
    ends += [0 for end in ends if abs(end) < float(jnp.finfo(node.dtype).tiny)]
    return None if any(map(math.isnan, ends)) else (min(ends), max(ends))


def _rounded(node: Node, *operands: Any) -> list[float]:
    """A monotonic op at the ends of its operands' ranges, rounded as it will be."""
    assert node.op.fold
    with np.errstate(all="ignore"):
        arrays = [np.array(ends, x.dtype) for ends, x in zip(operands, node.inputs)]
        return node.op.fold(*arrays, **node.attrs).astype(np.float64).tolist()


def _integer_bounds(node: Node, x: Range = (0, 0), y: Range = (0, 0), *_: Range) -> Range | None:
    op = node.op
    if op is ops.convert:
        return x
    if op is ops.add:
        return x[0] + y[0], x[1] + y[1]
    if op is ops.sub:
        return x[0] - y[1], x[1] - y[0]
    if op is ops.neg:
        return -x[1], -x[0]
    if op is ops.mul:
        corners = [a * b for a in x for b in y]
        return min(corners), max(corners)
    if op is ops.rem and y[0] > 0:
        return (0 if x[0] >= 0 else 1 - y[1]), max(0, min(x[1], y[1] - 1))
    if op is ops.bit_and and max(x[0], y[0]) >= 0:
        return 0, min(high for low, high in (x, y) if low >= 0)
    if min(x[0], y[0]) < 0:
        return None
    if op is ops.div and y[0] > 0:
        return x[0] // y[1], x[1] // y[0]
    if op is ops.shift_right_logical:
        return 0, x[1] >> y[0]
    return None


def may_be_nan(node: Node, depth: int = 0) -> bool:
    if not (is_float(node.dtype) or is_complex(node.dtype)):
        return False
    if "nan" not in node.facts:
        if depth > DEEPEST:
            return True
        if node.op is CONSTANT:
            node.facts["nan"] = bool(np.isnan(node.array).any())
        elif node.dtype.itemsize < 2 and not node.op.has(Trait.MOVES_DATA):
            node.facts["nan"] = True  # in most 8-bit floats, an overflow is NaN
        elif node.op.has(Trait.MOVES_DATA) or node.op in _NEVER_MAKES_NAN:
            node.facts["nan"] = any(may_be_nan(x, depth + 1) for x in _unguarded(node))
        elif node.op in (ops.add, ops.sub, ops.mul, ops.sin, ops.cos):
            bounded = all(math.isfinite(end) for x in node.inputs for end in value_range(x))
            node.facts["nan"] = not bounded or any(may_be_nan(x, depth + 1) for x in node.inputs)
        else:
            node.facts["nan"] = True
    return node.facts["nan"]


def _unguarded(node: Node) -> list[Node]:
    """Data operands, less an `x` that is chosen only where `x == x`."""
    if node.op is not ops.select or node.inputs[0].op not in (ops.eq, ops.ne):
        return node.data_inputs
    test, on_true, on_false = node.inputs
    guarded, other = (on_true, on_false) if test.op is ops.eq else (on_false, on_true)
    return [other] if test.inputs == (guarded, guarded) else node.data_inputs
