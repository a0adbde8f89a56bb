"""Running a trace that has counted axes, on arrays that are padded to the counts' bounds."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import OutjaxError
from outjax.frontend import compat
from outjax.ir import sizes
from outjax.ir.sizes import Dim, Shape
from outjax.loading.arithmetic import bounds
from outjax.loading.counts import COUNTS, Counts
from outjax.loading.obstacles import obstacle_behind
from outjax.loading.values import NeedsValue

# These treat an axis's elements alike and apart, so padding does them no harm.
_BLIND = {
    *("abs", "add", "and", "atan", "atan2", "ceil", "clamp", "convert_element_type", "copy", "cos"),
    *("div", "eq", "erf", "erfc", "exp", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite"),
    *("le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow"),
    *("rem", "round", "rsqrt", "select_n", "sign", "sin", "sqrt", "square", "squeeze", "stack"),
    *("stop_gradient", "sub", "tanh", "transpose", "xor"),
    *("broadcast_in_dim", "gather", "iota"),
}
# So do these, on axes other than the one that a parameter names.
_ALONG = {"cumsum": "axis", "sort": "dimension", "split": "axis", "unstack": "axis"}
_CALLS = ("jit", "pjit", "custom_jvp_call", "custom_vjp_call")


def with_counts_padded(function: Callable[..., list[Array]], *trees: Any) -> list[Array]:
    """`function(*trees)`, or `NeedsValue` if that has no fixed shape or cannot be padded."""
    leaves = jax.tree.leaves(trees)
    free = (size.scope for x in leaves for size in x.shape if sizes.is_symbolic(size))
    counts = Counts(next(free, None) or jax.export.SymbolicScope())
    token = COUNTS.set(counts)
    try:
        jaxpr = jax.make_jaxpr(lambda *trees: function(*trees))(*trees)
    except OutjaxError as error:
        need, obstacle = NeedsValue(), obstacle_behind(error)
        need.operator = obstacle.label if obstacle else ""
        raise need from None
    finally:
        COUNTS.reset(token)
    evaluator = _Evaluator(counts)
    shapes = [tuple(map(evaluator.settled, y.shape)) for y in jaxpr.out_avals]
    return list(map(_fitted, evaluator.call(jaxpr, leaves), shapes))


def _fitted(x: Array, shape: Shape) -> Array:
    if x.shape == shape:
        return x
    return lax.pad(
        x, jnp.zeros((), x.dtype), [(0, new - old, 0) for old, new in zip(x.shape, shape)]
    )


def _positions(x: Array, axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, x.shape, axis)


def _on_arrays(name: str, left: Any, right: Any) -> Array:
    return ({"max": jnp.maximum, "min": jnp.minimum}.get(name) or getattr(operator, name))(
        left, right
    )


class _Evaluator:
    """A method that is named after a primitive takes operands, shapes and parameters."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._variables: dict[str, Array] = {}

    def settled(self, size: Dim) -> Dim:
        """A result's size, which JAX may spell with counts that cancel."""
        limits = self._counts.limits
        if not self._counts.varies(size):
            return size
        names = sorted(sizes.variables_in(size))
        if not all(isinstance(limits.get(name), int) for name in names):
            raise NeedsValue
        corners = itertools.product(*({1, 2, limits[x] // 2 + 1, limits[x]} for x in names))
        values = {sizes.compute(size, dict(zip(names, corner))) for corner in corners}
        if len(values) > 1:
            raise NeedsValue
        return values.pop()

    def call(self, closed: Any, arguments: Sequence[Array]) -> list[Array]:
        jaxpr, consts = compat.open_jaxpr(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atom: Any) -> Array:
            return (
                jnp.asarray(atom.val, atom.aval.dtype) if compat.is_literal(atom) else values[atom]
            )

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, list(map(read, eqn.invars)))
            results = results if isinstance(results, list | tuple) else [results]
            for var, y in zip(eqn.outvars, results, strict=True):
                values[var] = _fitted(y, self._bounds(var.aval.shape))
        return list(map(read, jaxpr.outvars))

    def _has_counts(self, eqn: Any) -> bool:
        inner = (x for x in jax.tree.leaves([*eqn.params.values()]) if compat.is_jaxpr(x))
        return any(
            self._counts.varies((*each.params.values(), *(x.aval.shape for x in atoms)))
            for each in itertools.chain([eqn], *map(compat.equations, inner))
            for atoms in [(*each.invars, *each.outvars)]
        )

    def _equation(self, eqn: Any, operands: list[Array]) -> Any:
        name, shapes, params = eqn.primitive.name, [x.aval.shape for x in eqn.invars], eqn.params

        def bind(*operands: Array, **changes: Any) -> Any:
            with eqn.ctx.manager:
                return eqn.primitive.bind(
                    *operands, **eqn.primitive.get_bind_params(params | changes)
                )

        if not self._has_counts(eqn):
            return bind(*operands)
        if name in _CALLS:
            return self.call(compat.called_jaxpr(params), operands)
        if name in _BLIND or (
            name in _ALONG and not self._counts.varies(shapes[0][params[_ALONG[name]]])
        ):
            stated = ("shape", "slice_sizes")
            return bind(*operands, **{k: self._bounds(params[k]) for k in stated if k in params})
        if name.startswith(("reduce_", "arg")) and "axes" in params:
            return bind(self._masked(operands[0], shapes[0], _identity(name, operands[0].dtype)))
        if name.startswith("scatter"):
            x, indices, updates = operands
            outside = self._masked(indices, shapes[1], jnp.iinfo(indices.dtype).max)
            return bind(x, outside, updates, mode=lax.GatherScatterMode.FILL_OR_DROP)
        if name == "dot_general":
            return bind(*(self._masked(x, shape, 0) for x, shape in zip(operands, shapes)))
        if name == "top_k":
            lowest = self._masked(operands[0], shapes[0], bounds(operands[0].dtype)[0])
            return bind(
                lowest, k=jax.core.min_dim(self._counts.bound(params["k"]), lowest.shape[-1])
            )
        if (method := getattr(self, f"_{name}", None)) is None:
            raise NeedsValue
        return method(operands, shapes, eqn.outvars[0].aval.shape, **params)

    def _bounds(self, shape: Shape) -> Shape:
        return tuple(map(self._counts.bound, shape))

    def _length(self, size: Dim) -> Any:
        if not self._counts.varies(size):
            return size
        others = sizes.variables_in(size) - self._variables.keys()
        free = {name: jnp.asarray(self._counts.size(name), np.int32) for name in others}
        return sizes.compute(size, free | self._variables, _on_arrays)

    def _masked(self, x: Array, shape: Shape, fill: Any) -> Array:
        for axis, size in enumerate(shape):
            if self._counts.varies(size):
                x = jnp.where(
                    _positions(x, axis) < self._length(size), x, jnp.asarray(fill, x.dtype)
                )
        return x

    def _read(self, x: Array, axis: int, start: Any, size: Dim, step: int = 1) -> Array:
        """From any position. What lies outside is arbitrary."""
        if not x.shape[axis]:
            x = _fitted(x, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        return jnp.take(x, start + step * jnp.arange(self._counts.bound(size)), axis, mode="clip")

    def _outjax_counted(self, operands: Any, *_: Any, name: str, **__: Any) -> Array:
        self._variables[name] = operands[1] + 1
        return operands[0]

    def _outjax_padded(self, operands: Any, shapes: Any, *_: Any, fill: Any, **__: Any) -> Array:
        return self._masked(operands[0], shapes[0], fill)

    def _dim_as_value(self, *_: Any, dim: Dim) -> Array:
        return jnp.asarray(self._length(dim), jax.dtypes.canonicalize_dtype(np.int64))

    def _slice(self, operands: Any, shapes: Any, shape: Shape, **params: Any) -> Array:
        [x], steps = operands, params["strides"] or [1] * len(shape)
        for axis, (start, size, step) in enumerate(zip(params["start_indices"], shape, steps)):
            if (start, size, step) != (0, shapes[0][axis], 1):
                x = self._read(x, axis, self._length(start), size, step)
        return x

    def _dynamic_slice(self, operands: Any, shapes: Any, shape: Shape, **_: Any) -> Array:
        x, *starts = operands
        for axis, (start, whole, size) in enumerate(zip(starts, shapes[0], shape)):
            x = self._read(x, axis, jnp.clip(start, 0, self._length(whole - size)), size)
        return x

    def _rev(self, operands: Any, _: Any, shape: Shape, *, dimensions: Sequence[int]) -> Array:
        [x] = operands
        for axis in dimensions:
            x = self._read(x, axis, self._length(shape[axis] - 1), shape[axis], -1)
        return x

    def _concatenate(self, operands: Any, shapes: Any, shape: Shape, *, dimension: int) -> Array:
        lengths = [own[dimension] for own in shapes]
        if not self._counts.varies(tuple(lengths)):
            return lax.concatenate(operands, dimension)
        result = None
        for x, start in zip(operands, itertools.accumulate(lengths, initial=0)):
            moved = self._read(x, dimension, -self._length(start), shape[dimension])
            begun = _positions(moved, dimension) >= self._length(start)
            result = moved if result is None else jnp.where(begun, moved, result)
        return jnp.asarray(result)

    def _pad(self, operands: Any, shapes: Any, shape: Shape, *, padding_config: Any) -> Array:
        x, fill = operands
        for axis, (whole, (low, high, interior)) in enumerate(zip(shapes[0], padding_config)):
            if interior:
                raise NeedsValue
            if (low, high) == (0, 0):
                continue
            x = self._read(x, axis, -self._length(low), shape[axis])
            at = _positions(x, axis) - self._length(low)
            x = jnp.where((at >= 0) & (at < self._length(whole)), x, fill)
        return x

    def _reshape(self, operands: Any, shapes: Any, shape: Shape, **_: Any) -> Array:
        """The real elements must lead each of the blocks that the fixed axes before them make."""
        [x], [old], new = operands, shapes, self._bounds(shape)
        if [n for n in old if n != 1] == [n for n in shape if n != 1]:
            return x.reshape(new)
        varying = [
            [n for n, size in enumerate(s) if self._counts.varies(size)] for s in (old, shape)
        ]
        blocks = {math.prod(s[: axes[0]]) for s, axes in zip((old, shape), varying) if axes}
        if max(map(len, varying)) > 1 or len(blocks) > 1:
            raise NeedsValue
        rows = x.reshape(blocks.pop(), -1)
        return _fitted(rows, (rows.shape[0], math.prod(new) // rows.shape[0])).reshape(new)


def _identity(reduction: str, dtype: Any) -> Any:
    kind = reduction.removeprefix("reduce_").removeprefix("arg")
    if kind in ("max", "min"):
        return bounds(dtype)[kind == "min"]
    return kind in ("prod", "and")
