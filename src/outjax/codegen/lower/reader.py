"""Computing and storing the elements of arrays, a vector at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from outjax.codegen import schedules
from outjax.codegen.arrays import Array, Layout, Source, Variable, View
from outjax.codegen.loops import access, indices
from outjax.codegen.loops.builder import Builder
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Buffer, Value, register_dtype
from outjax.codegen.maths import arithmetic
from outjax.codegen.schedules import Offsets
from outjax.ir.sizes import is_static
from outjax.ir.types import BF16, BOOL, F16, U16


class Vector(NamedTuple):
    """The elements at `origin + offset`, one in each lane. Missing axes are at 0."""

    origin: tuple[Index, ...]
    offsets: Offsets = ((),)

    def at(self, *further: Index) -> "Vector":
        return Vector((*self.origin, *further), self.offsets)

    @property
    def lanes(self) -> int:
        return 1 << (len(self.offsets) - 1).bit_length()


class Reader:
    """Serves one kernel. `locate` gives a variable's value."""

    def __init__(self, b: Builder, locate: Callable[[Variable], Index]) -> None:
        self.b, self._locate = b, locate
        self._starts: dict[View, Index] = {}
        self._scalars: dict[View, Value] = {}

    def prepare(self, target: View, views: Sequence[View]) -> None:
        """Read, before any loop, what is the same for all elements."""
        for view in views:
            self._start(view)
            is_scalar = isinstance(view.source, Buffer) and not any(
                s != 0 for s in view.layout.strides
            )
            if is_scalar and view.source is not target.source and is_static(view.shape):
                self._scalars[view] = self._view(view, Vector(()))

    def _start(self, view: View) -> Index:
        if (start := self._starts.get(view)) is None:
            start = self.b.size(view.layout.offset)
            for variable, scale in view.layout.terms:
                start = indices.add(start, self.b.scaled(self._locate(variable), scale))
            self._starts[view] = start
        return start

    def position(self, view: View, at: Sequence[Index]) -> Index:
        position = self._start(view)
        for index, stride in zip(at, view.layout.strides):
            if index != 0 and stride != 0:
                position = indices.add(position, self.b.scaled(index, stride))
        return position

    def _places(self, layout: Layout, vector: Vector) -> tuple[int, ...] | None:
        """None if the lanes are a free distance apart."""
        places = schedules.positions(layout.strides, vector.offsets)
        return places if all(type(place) is int for place in places) else None

    def _lanes(self, vector: Vector) -> list[Vector]:
        return [
            Vector(
                tuple(
                    indices.add(i, n)
                    for i, n in zip(vector.origin, (*at, *[0] * len(vector.origin)))
                )
            )
            for at in vector.offsets
        ]

    def _view(self, view: View, vector: Vector) -> Value:
        b, source = self.b, view.source
        if view in self._scalars:
            return b.splat(self._scalars[view], vector.lanes)
        if isinstance(source, np.generic):
            number = source.view(U16) if view.dtype in (F16, BF16) else source
            dtype = BOOL if view.dtype == BOOL else register_dtype(view.dtype)
            return b.constant(number, dtype, vector.lanes)
        if (places := self._places(view.layout, vector)) is None:
            return b.assemble([(self._view(view, lane), 0) for lane in self._lanes(vector)])
        base = self.position(view, vector.origin)
        if isinstance(source, Buffer):
            return access.gather(b, source, base, places)
        steps = b.constant([*places, *[0] * (vector.lanes - len(places))], view.dtype, vector.lanes)
        return b.splat(b.convert(b.value(base), view.dtype), vector.lanes) + steps

    def read(
        self,
        array: Array,
        vector: Vector,
        total: Value | None = None,
        known: Mapping[Array, Value] = {},
    ) -> Value:
        known = dict(known)

        def visit(part: Array) -> Value:
            if (value := known.get(part)) is None:
                if not isinstance(part, View):
                    operands = [visit(x) for x in part.operands]
                    value = arithmetic.compute(
                        part.op, operands, part.operands[0].dtype, part.attrs
                    )
                elif part.source is Source.TOTAL:
                    assert total is not None
                    value = total
                else:
                    value = self._view(part, vector)
                known[part] = value
            return value

        return visit(array)

    def read_interleaved(self, array: Array, vectors: Sequence[Vector]) -> list[Value]:
        """Each op for all the vectors in turn, since a processor looks only so far ahead."""

        @functools.cache
        def visit(part: Array) -> list[Value]:
            operands = {x: visit(x) for x in (() if isinstance(part, View) else part.operands)}
            return [
                self.read(part, vector, known={x: each[n] for x, each in operands.items()})
                for n, vector in enumerate(vectors)
            ]

        return visit(array)

    def write(self, target: View, vector: Vector, value: Value) -> None:
        if (places := self._places(target.layout, vector)) is None:
            for n, lane in enumerate(self._lanes(vector)):
                self.write(target, lane, self.b.extract(value, n))
        else:
            base = self.position(target, vector.origin)
            access.scatter(self.b, target.buffer, base, value, places)
