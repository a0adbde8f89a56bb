"""Arrays while a kernel is written. Most are never stored: loops compute what they read.

Transposes, slices, broadcasts and most reshapes only change the strides of an array's leaves.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from outjax.codegen.assembly import Code, Register, element_type, register_type
from outjax.codegen.memory import Buffer
from outjax.ir.types import BOOL, I64, U8

Index: TypeAlias = Register | int


class Layout(NamedTuple):
    """Element `i` lies at `offset + sum(register * scale for terms) + dot(i, strides)`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    terms: tuple[tuple[Register, int], ...] = ()

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "Layout":
        strides = (math.prod(shape[axis + 1 :]) * (n != 1) for axis, n in enumerate(shape))
        return cls(tuple(shape), tuple(strides))

    def _with_axes(self, shape: Sequence[int], strides: Sequence[int]) -> "Layout":
        strides = [stride * (length != 1) for length, stride in zip(shape, strides, strict=True)]
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def shifted(self, starts: Sequence[Index]) -> "Layout":
        offset, terms = self.offset, self.terms
        for start, stride in zip(starts, self.strides):
            if isinstance(start, int):
                offset += start * stride
            elif stride:
                terms += ((start, stride),)
        return Layout(self.shape, self.strides, offset, terms)

    def window(
        self, starts: Sequence[Index], shape: Sequence[int], steps: Sequence[int] = ()
    ) -> "Layout":
        strides = [a * b for a, b in zip(self.strides, steps)] if steps else self.strides
        return self.shifted(starts)._with_axes(shape, strides)

    def arranged(self, order: Sequence[int | None], shape: Sequence[int]) -> "Layout":
        """Axis `i` is the old axis `order[i]`, stretched if of length 1, or new if None."""
        return self._with_axes(shape, [0 if a is None else self.strides[a] for a in order])

    def reshaped(self, shape: Sequence[int]) -> "Layout | None":
        """None if an axis of the new shape would have no single stride."""
        if 0 in shape:
            return Layout.dense(shape)
        old = [(n, stride) for n, stride in zip(self.shape, self.strides) if n != 1]
        strides: list[int] = []
        left, stride = 1, 0
        for length in reversed(shape):
            while left % length:
                more, outer = old.pop()
                if left != 1 and outer != left * stride:
                    return None
                left, stride = left * more, outer if left == 1 else stride
            strides.append(stride)
            left, stride = left // length, stride * length
        return self._with_axes(shape, strides[::-1])


@dataclass(frozen=True, eq=False)
class Leaf:
    """Elements read from a buffer, one register repeated, or with no source their own positions."""

    source: Buffer | Register | None
    dtype: np.dtype
    layout: Layout
    depth = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def leaves(self) -> tuple["Leaf", ...]:
        return (self,)

    @property
    def is_whole_buffer(self) -> bool:
        return (
            isinstance(self.source, Buffer)
            and self.source.nbytes == math.prod(self.shape) * self.dtype.itemsize
            and self.layout == Layout.dense(self.shape)
        )

    def _position(self, code: Code, at: Layout) -> Register:
        """The part of the position that is known only at run time."""
        parts = [x if scale == 1 else x.binary("mul nsw", scale) for x, scale in at.terms]
        if not parts:
            return code.constant(0, I64)
        return functools.reduce(lambda x, y: x.binary("add nsw", y), parts)

    def _pointers(self, code: Code, at: Layout, steps: Sequence[int]) -> Iterator[str]:
        assert isinstance(self.source, Buffer)
        element = element_type(U8 if self.dtype == BOOL else self.dtype)

        def advance(pointer: str, amount: str) -> str:
            if amount == "0":
                return pointer
            return code.compute(f"getelementptr {element}, ptr {pointer}, i64 {amount}", I64).name

        base = advance(self.source.name, self._position(code, at).name)
        for step in steps:
            yield advance(base, str(at.offset + step))
        self.source.last_used = len(code.lines)

    def read(self, code: Code, index: Sequence[Index], axis: int, lanes: int) -> Register:
        """`lanes` elements along `axis`, from `index` on."""
        if isinstance(self.source, Register):
            return self.source.spread(lanes)
        at = self.layout.shifted(index)
        stride = at.strides[axis] if lanes > 1 else 0
        steps = [lane * stride for lane in range(lanes)]
        places = np.add(at.offset, steps if stride else 0)
        if self.source is None:
            known = code.constant(places, self.dtype, lanes)
            if not at.terms:
                return known
            return self._position(code, at).cast("trunc", self.dtype).spread(lanes) + known
        if self.source.constant is not None and not at.terms:
            return code.constant(self.source.constant[places], self.dtype, lanes)
        stored = U8 if self.dtype == BOOL else self.dtype
        width, starts = (lanes, [min(steps)]) if abs(stride) == 1 else (1, [*dict.fromkeys(steps)])
        pieces = [
            code.compute(
                f"load {register_type(stored, width)}, ptr {place}, align 1", stored, width
            )
            for place in self._pointers(code, at, starts)
        ]
        value = code.vector(pieces) if len(pieces) > 1 else pieces[0]
        value = value.shuffle(range(lanes)[::-1]) if stride == -1 else value
        value = value.spread(lanes) if stride == 0 else value
        return value.compare("ne", 0) if self.dtype == BOOL else value

    def write(self, index: Sequence[Index], axis: int, value: Register) -> None:
        code, at = value.code, self.layout.shifted(index)
        value = value.cast("zext", U8) if self.dtype == BOOL else value
        if value.lanes == 1 or at.strides[axis] == 1:
            pieces, steps = [value], [0]
        else:
            pieces = [value.lane(lane) for lane in range(value.lanes)]
            steps = [lane * at.strides[axis] for lane in range(value.lanes)]
        for place, piece in zip(self._pointers(code, at, steps), pieces):
            code.write(f"store {piece}, ptr {place}, align 1")


@dataclass(frozen=True, eq=False)
class Formula:
    """A function of registers, applied to each element of arrays of one shape."""

    function: Callable[..., Register]
    operands: tuple["Array", ...]
    dtype: np.dtype

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return self.operands[0].shape

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(dict.fromkeys(leaf for operand in self.operands for leaf in operand.leaves))

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max(operand.depth for operand in self.operands)


Array: TypeAlias = Leaf | Formula


def repeated(value: Register, shape: Sequence[int]) -> Leaf:
    return Leaf(value, value.dtype, Layout(tuple(shape), (0,) * len(shape)))


def reads(array: Array, buffer: object) -> bool:
    return any(leaf.source is buffer for leaf in array.leaves)


def relaid(array: Array, change: Callable[[Layout], Layout | None]) -> Array:
    """The array with the same change to the layout of every leaf."""

    @functools.cache
    def visit(part: Array) -> Array:
        if isinstance(part, Leaf):
            return replace(part, layout=change(part.layout))  # type: ignore[arg-type]
        return Formula(part.function, tuple(map(visit, part.operands)), part.dtype)

    return visit(array)


def window(
    array: Array, starts: Sequence[Index], shape: Sequence[int], steps: Sequence[int] = ()
) -> Array:
    return relaid(array, lambda layout: layout.window(starts, shape, steps))


def arranged(array: Array, order: Sequence[int | None], shape: Sequence[int]) -> Array:
    return relaid(array, lambda layout: layout.arranged(order, shape))


def stretched(array: Array, shape: Sequence[int]) -> Array:
    if array.shape == tuple(shape):
        return array
    return arranged(array, range(len(shape)) if array.shape else [None] * len(shape), shape)


def item(array: Array, index: Sequence[Index], axis: int = 0) -> Array:
    """The array with `len(index)` axes, from `axis` on, fixed at an index and removed."""
    kept = [a for a in range(len(array.shape)) if not axis <= a < axis + len(index)]
    starts, shape = [0] * axis + list(index), [array.shape[a] for a in kept]
    return relaid(array, lambda layout: layout.shifted(starts).arranged(kept, shape))


def can_reshape(array: Array, shape: Sequence[int]) -> bool:
    return all(leaf.layout.reshaped(shape) for leaf in array.leaves)


def reshaped(array: Array, shape: Sequence[int]) -> Array:
    if array.shape == tuple(shape):
        return array
    return relaid(array, lambda layout: layout.reshaped(shape))


class Reader:
    """Computes elements within one basic block, each shared part once."""

    def __init__(self, code: Code, axis: int = 0, lanes: int = 1) -> None:
        self._code, self._axis, self._lanes = code, axis, lanes
        self._known: dict[tuple, Register] = {}

    def __call__(self, array: Array, index: Sequence[Index] = ()) -> Register:
        key = (array, array.layout.shifted(index) if isinstance(array, Leaf) else tuple(index))
        if key not in self._known:
            if isinstance(array, Leaf):
                self._known[key] = array.read(self._code, index, self._axis, self._lanes)
            else:
                self._known[key] = array.function(*[self(x, index) for x in array.operands])
        return self._known[key]
