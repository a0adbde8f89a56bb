"""The operands of kernels. Most arrays are never stored: a kernel computes what it reads.

Transposes, slices, broadcasts and most reshapes only change the strides of an array's views.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from outjax.codegen.loops.ir import Buffer
from outjax.codegen.maths.arithmetic import weight
from outjax.ir import Dim, Op, Shape


class Counter:
    """The index of a `Repeat`, or the number of the thread that runs it."""


# Known when the kernel runs: a counter, or an int32 in memory that is within its bounds.
Variable: TypeAlias = "Counter | View"
Position: TypeAlias = "Dim | Variable"


class Layout(NamedTuple):
    """Element `i` lies at `offset + sum(variable * scale for terms) + dot(i, strides)`."""

    shape: Shape
    strides: tuple[Dim, ...]
    offset: Dim = 0
    terms: tuple[tuple[Variable, Dim], ...] = ()

    @classmethod
    def dense(cls, shape: Sequence[Dim]) -> "Layout":
        strides, stride = [], 1
        for length in reversed(shape):
            strides.append(0 if length == 1 else stride)
            stride *= length
        return cls(tuple(shape), tuple(strides[::-1]))

    def with_axes(self, shape: Sequence[Dim], strides: Sequence[Dim]) -> "Layout":
        strides = tuple([0 if length == 1 else stride for length, stride in zip(shape, strides)])
        return Layout(tuple(shape), strides, self.offset, self.terms)

    def shifted(self, starts: Sequence[Position]) -> "Layout":
        offset, terms = self.offset, self.terms
        for start, stride in zip(starts, self.strides):
            if not isinstance(start, Counter | View):
                offset += start * stride
            elif stride != 0:
                terms += ((start, stride),)
        return Layout(self.shape, self.strides, offset, terms)

    def permuted(self, order: Sequence[int | None], shape: Sequence[Dim]) -> "Layout":
        """Axis `i` is the old axis `order[i]`, broadcast if of length 1, or new if None."""
        return self.with_axes(shape, [0 if axis is None else self.strides[axis] for axis in order])

    def reshaped(self, shape: Sequence[Dim]) -> "Layout | None":
        """None if an axis of the new shape would have no single stride."""
        old = [(n, stride) for n, stride in zip(self.shape, self.strides) if n != 1]
        strides: list[Dim] = []
        have, made, step = 1, 1, 0  # elements of the old axes taken, and of the new ones made
        for length in reversed(shape):
            strides.append(step * made if have != made else old[-1][1] if old else 0)
            if length != 1 and have == made and old:
                (have, step), made = old.pop(), 1
            made *= length
            while old and have != made and not _divides(made, have):
                more, outer = old.pop()
                if outer != have * step:
                    return None
                have *= more
        return self.with_axes(shape, strides[::-1])


def _divides(part: Dim, whole: Dim) -> bool:
    return part != 0 and whole % part == 0


class Source(enum.Enum):
    POSITION = "position"  # each element is its own position
    TOTAL = "total"  # in an epilogue, what the kernel has just computed


class View:
    """Elements of a buffer or a `Source`, or one number everywhere."""

    __slots__ = ("dtype", "layout", "shape", "source")
    depth = weight = 0

    def __init__(
        self, source: Buffer | Source | np.generic, dtype: np.dtype, layout: Layout
    ) -> None:
        self.source, self.dtype, self.layout, self.shape = source, dtype, layout, layout.shape

    @classmethod
    def of(cls, buffer: Buffer, shape: Sequence[Dim]) -> "View":
        return cls(buffer, buffer.dtype, Layout.dense(shape))

    @property
    def views(self) -> tuple["View", ...]:
        return (self,)

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.source, Buffer)
        return self.source

    @property
    def is_whole_buffer(self) -> bool:
        return (
            isinstance(self.source, Buffer)
            and self.source.size == math.prod(self.shape)
            and self.layout == Layout.dense(self.shape)
        )

    @property
    def is_weight(self) -> bool:
        return isinstance(self.source, Buffer) and self.source.data is not None


class Expr:
    """An elementwise op on arrays of one shape."""

    __slots__ = ("attrs", "depth", "dtype", "op", "operands", "shape", "views", "weight")

    def __init__(
        self, op: Op, operands: Sequence["Array"], dtype: np.dtype, attrs: Mapping[str, Any] = {}
    ) -> None:
        self.op, self.operands, self.dtype, self.attrs = op, tuple(operands), dtype, attrs
        self.shape: Shape = operands[0].shape
        self.views: tuple[View, ...] = tuple(dict.fromkeys(v for x in operands for v in x.views))
        self.depth: int = 1 + max(x.depth for x in operands)
        # About how many instructions an element takes, counting a shared part for each use.
        self.weight: int = min(weight(op) + sum(x.weight for x in set(operands)), 1000)


Array: TypeAlias = View | Expr


def filled(value: Any, dtype: np.dtype, shape: Sequence[Dim]) -> View:
    number: Any = np.asarray(value).astype(dtype)[()]
    return View(number, dtype, Layout(tuple(shape), (0,) * len(shape)))


def total(dtype: np.dtype, shape: Sequence[Dim]) -> View:
    return View(Source.TOTAL, dtype, Layout(tuple(shape), (0,) * len(shape)))


def reads(array: Array, buffer: object) -> bool:
    return any(view.source is buffer for view in array.views)


def is_same(x: View, y: View) -> bool:
    return x.source is y.source and x.layout == y.layout


def with_views(array: Any, change: Callable[[View], Array]) -> Any:
    """The array with each of its views replaced."""
    if isinstance(array, View):
        return change(array)
    made: dict[Array, Array] = {}

    def visit(part: Array) -> Array:
        if part not in made:
            if isinstance(part, View):
                made[part] = change(part)
            else:
                made[part] = Expr(part.op, [*map(visit, part.operands)], part.dtype, part.attrs)
        return made[part]

    return visit(array)


def relaid(array: Any, change: Callable[[Layout], Any]) -> Any:
    """The array with the same change to the layout of every view. A view stays one."""
    return with_views(array, lambda view: View(view.source, view.dtype, change(view.layout)))


def window(
    array: Any, starts: Sequence[Position], shape: Sequence[Dim], steps: Sequence[Dim] = ()
) -> Any:
    def cut(layout: Layout) -> Layout:
        strides = [a * b for a, b in zip(layout.strides, steps)] if steps else layout.strides
        return layout.shifted(starts).with_axes(shape, strides)

    return relaid(array, cut)


def permute(array: Any, order: Sequence[int | None], shape: Sequence[Dim] | None = None) -> Any:
    if shape is None:
        shape = [1 if axis is None else array.shape[axis] for axis in order]
    if array.shape == tuple(shape) and list(order) == list(range(len(shape))):
        return array
    return relaid(array, lambda layout: layout.permuted(order, shape))


def broadcast(array: Any, shape: Sequence[Dim]) -> Any:
    return permute(array, range(len(shape)) if array.shape else [None] * len(shape), shape)


def unbroadcast(view: View) -> View:
    """With length 1 along each axis on which it repeats."""
    return window(view, (), [1 if s == 0 else n for n, s in zip(view.shape, view.layout.strides)])


def item(array: Any, index: Sequence[Position], axis: int = 0) -> Any:
    """The array with `len(index)` axes, from `axis` on, fixed at an index and removed."""
    kept = [a for a in range(len(array.shape)) if not axis <= a < axis + len(index)]
    starts, shape = [0] * axis + list(index), [array.shape[a] for a in kept]
    return relaid(array, lambda layout: layout.shifted(starts).permuted(kept, shape))


def split(array: Any, axis: int, outer: Dim, inner: Dim) -> Any:
    """The first `outer * inner` elements of an axis, as two axes."""
    order = [*range(axis + 1), *range(axis, len(array.shape))]
    shape = [*array.shape[:axis], outer, inner, *array.shape[axis + 1 :]]
    steps = [inner if n == axis else 1 for n in range(len(shape))]
    return window(permute(array, order, shape), (), shape, steps)


def can_reshape(array: Array, shape: Sequence[Dim]) -> bool:
    return all(view.layout.reshaped(shape) for view in array.views)


def reshape(array: Any, shape: Sequence[Dim]) -> Any:
    if array.shape == tuple(shape):
        return array
    return relaid(array, lambda layout: layout.reshaped(shape))
