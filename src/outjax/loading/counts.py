"""Axes whose length depends on values, as after `NonZero`, in a model whose results' do not.

Such a count is first traced as one more free size. `padded` then runs that trace on arrays of the
largest size that the count allows.
"""

import contextvars
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim, min_dim
from jax.extend.core import Primitive

from outjax.ir import sizes
from outjax.ir.sizes import Dim
from outjax.loading.shapes import grid
from outjax.loading.values import NeedsValue, Value


class NeedsCount(NeedsValue):
    """The length of one axis depends on values, and has a bound."""


class _Interval(NamedTuple):
    low: Dim
    high: Dim


def _on_intervals(name: str, *operands: Any) -> _Interval:
    a, b = (x if isinstance(x, _Interval) else _Interval(x, x) for x in operands)
    if name == "mod":
        return _Interval(0, b.high - 1)
    apply = {"max": max_dim, "min": min_dim}.get(name) or getattr(operator, name)
    corners = [apply(left, right) for left in a for right in b]
    return _Interval(functools.reduce(min_dim, corners), functools.reduce(max_dim, corners))


class Counts:
    """The counts of one trace."""

    def __init__(self, scope: Any) -> None:
        self._scope = scope
        self.limits: dict[str, Dim] = {}  # of the variables, each of which is one above its count
        self.found: dict[int, tuple[Value, Array]] = {}  # what `nonzero` gave, by its operand's id

    def size(self, name: str) -> Dim:
        return jax.export.symbolic_shape(name, scope=self._scope)[0]

    def new(self, most: Dim) -> tuple[str, Dim]:
        name = f"outjax_count_{len(self.limits)}"
        self.limits[name] = most + 1
        return name, min_dim(self.size(name) - 1, most)

    def varies(self, size: Any) -> bool:
        return not self.limits.keys().isdisjoint(sizes.variables_in(size))

    def bound(self, size: Dim) -> Dim:
        if not self.varies(size):
            return size
        intervals = {
            name: _Interval(1, self.limits[name]) if name in self.limits else self.size(name)
            for name in sizes.variables_in(size)
        }
        # At least one, so that there is always an element to read.
        return max_dim(sizes.compute(size, intervals, _on_intervals).high, 1)


COUNTS: contextvars.ContextVar[Counts | None] = contextvars.ContextVar("counts", default=None)

# Both are only ever traced. The first drops the padding from an axis, and the second adds it.
to_counted, to_padded = Primitive("outjax_counted"), Primitive("outjax_padded")
for _primitive in (to_counted, to_padded):
    _primitive.def_abstract_eval(lambda x, *_, shape, **__: jax.core.ShapedArray(shape, x.dtype))


def padded(x: Array, fill: Any) -> Array:
    """`x`, at the largest size that its counts allow."""
    counts = COUNTS.get()
    if counts is None or not counts.varies(x.shape):
        return x
    return to_padded.bind(x, shape=tuple(map(counts.bound, x.shape)), fill=fill)


def selected(rows: Array, kept: Array) -> Array:
    """The rows that a vector of flags keeps."""
    if not isinstance(kept, jax.core.Tracer):
        return rows[np.flatnonzero(kept)]
    if (counts := COUNTS.get()) is None:
        raise NeedsCount
    most, places = rows.shape[0], jnp.cumsum(kept, dtype=jnp.int32)
    # The padding repeats a kept row, so that what is computed from it has a finite gradient.
    order = jnp.full(most, jnp.argmax(kept), jnp.int32)
    order = order.at[jnp.where(kept, places - 1, most)].set(
        jnp.arange(most, dtype=jnp.int32), mode="drop"
    )
    name, size = counts.new(most)
    return to_counted.bind(rows[order], places[-1], shape=(size, *rows.shape[1:]), name=name)


def nonzero(x: Value) -> Value:
    """A row of coordinates for each element that is not zero."""
    if not isinstance(x, jax.core.Tracer):
        return np.argwhere(np.asarray(x))
    if (counts := COUNTS.get()) is None:
        raise NeedsCount
    # Files ask twice, to gather and then to scatter, and the two counts must be one.
    if id(x) not in counts.found:
        flags = padded(jnp.atleast_1d(x) != 0, False)
        count = math.prod(flags.shape)
        coordinates = jnp.stack(grid(flags.shape), -1).reshape(count, flags.ndim)
        counts.found[id(x)] = x, selected(coordinates[:, : x.ndim], flags.reshape(count))
    return counts.found[id(x)][1]
