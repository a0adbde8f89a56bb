"""Building a function. Equal values are one, and each goes outside the loops that it can."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outjax.codegen.loops import folding, indices
from outjax.codegen.loops.folding import uniform
from outjax.codegen.loops.indices import Index, Terms
from outjax.codegen.loops.ir import COMPARISONS, Block, Buffer, For, If, Statement, Value, While
from outjax.codegen.machine import Machine
from outjax.ir import Dim, sizes
from outjax.ir.types import BOOL

Lane = tuple[Value, int]
State = Sequence[Value]


@dataclass
class Scope:
    """An open block, and what is known of memory in it."""

    floor: int  # the outermost depth that its values may move to: never out of a branch
    statements: list[Statement] = field(default_factory=list)
    keys: list[tuple] = field(default_factory=list)
    stored: dict[Buffer, tuple[Terms, dict[int, Lane]]] = field(default_factory=dict)
    loaded: dict[Buffer, dict[tuple, Value]] = field(default_factory=dict)
    written: set[Buffer] = field(default_factory=set)

    def forget(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self.stored.pop(buffer, None)
            self.loaded.pop(buffer, None)
            self.written.add(buffer)


class Builder:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.scopes = [Scope(0)]
        self._known: dict[tuple, Any] = {}
        self.count = 0  # of the values made so far

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def constant(self, value: Any, dtype: np.dtype, lanes: int = 1, width: int = 4) -> Value:
        """Its attribute is one number for all lanes, or an array of one for each."""
        array = np.asarray(value)
        if array.dtype != dtype:
            with np.errstate(all="ignore"):
                array = array.astype(dtype)
        data = array.tobytes()
        if array.ndim and data == data[: dtype.itemsize] * array.size:
            array, data = array.flat[0], data[: dtype.itemsize]
        width = width if dtype == BOOL else dtype.itemsize
        key = (data, dtype, lanes, width)
        if (known := self._known.get(key)) is None:
            known = self._known[key] = Value(self, "constant", (), array[()], dtype, lanes, width)
        return known

    def make(
        self,
        op: str,
        args: tuple[Value, ...],
        attr: Any,
        dtype: np.dtype,
        lanes: int,
        width: int = 4,
    ) -> Value:
        """A value that depends on its operands alone."""
        key = (op, args, attr, dtype, lanes)
        if (known := self._known.get(key)) is not None:
            return known
        value = Value(
            self, op, args, attr, dtype, lanes, width if dtype == BOOL else dtype.itemsize
        )
        depth = self.scopes[-1].floor
        for x in args:
            depth = max(depth, x.depth)
        value.depth = depth
        self.scopes[depth].statements.append(value)
        self.scopes[depth].keys.append(key)
        self._known[key] = value
        self.count += 1
        return value

    def once(self, key: tuple, build: Callable[[], State]) -> State:
        """Values that take statements to build, shared for as long as this block is open."""
        if key not in self._known:
            self._known[key] = build()
            self.scope.keys.append(key)
        return self._known[key]

    def pinned(
        self, op: str, args: tuple[Value, ...], attr: Any, dtype: np.dtype, lanes: int
    ) -> Value:
        """A value that depends on where it stands, such as a load."""
        value = Value(self, op, args, attr, dtype, lanes, dtype.itemsize)
        value.depth = len(self.scopes) - 1
        self.scope.statements.append(value)
        self.count += 1
        return value

    def parameter(self, like: Value | None = None, depth: int = 0) -> Value:
        """A value that a function, a loop or a branch defines. By default it is an index."""
        like = like or self.constant(0, self.machine.index)
        value = Value(self, "parameter", (), None, like.dtype, like.lanes, like.width)
        value.depth = depth
        return value

    def apply(self, op: str, *args: Value) -> Value:
        """A unary or binary op, or a comparison."""
        x, y = args[0], args[-1]
        dtype = BOOL if op in COMPARISONS else x.dtype
        if x.op == "constant":
            if y.op == "constant":
                return self.constant(folding.computed(op, args), dtype, x.lanes, x.width)
            if op in folding.COMMUTATIVE:
                x, y = args = y, x
        if len(args) == 2:
            if x.width != y.width:
                args = x, y = x, self.remask(y, x.width)
            if y.op == "constant" and (same := folding.identity(op, x, y)):
                return same
        return self.make(op, args, None, dtype, x.lanes, x.width)

    def fma(self, x: Value, y: Any, z: Any) -> Value:
        """`x * y + z`, rounded once where the machine does that as fast."""
        y, z = x.like(y), x.like(z)
        is_plain = x.op == y.op == "constant" or 1 in (uniform(x), uniform(y)) or uniform(z) == 0
        if is_plain or not (x.is_float and self.machine.has_fma):
            return x * y + z
        return self.make("fma", (x, y, z), None, x.dtype, x.lanes)

    def select(self, mask: Value, on_true: Any, on_false: Any) -> Value:
        on_true = on_false.like(on_true) if isinstance(on_false, Value) else on_true
        on_false = on_true.like(on_false)
        if on_true is on_false:
            return on_true
        if mask.op == "constant":
            flags = np.broadcast_to(mask.attr, mask.lanes)
            return self.assemble([(on_true if f else on_false, n) for n, f in enumerate(flags)])
        if on_true.dtype == BOOL:
            return (mask & on_true) | (~mask & on_false)
        args = (self.remask(mask, on_true.width), on_true, on_false)
        return self.make("select", args, None, on_true.dtype, on_true.lanes)

    def remask(self, mask: Value, width: int) -> Value:
        if mask.width == width:
            return mask
        if mask.op == "constant":
            return self.constant(mask.attr, BOOL, mask.lanes, width)
        return self.make("remask", (mask,), width, BOOL, mask.lanes, width)

    def any(self, mask: Value) -> Value:
        if mask.op == "constant":
            return self.constant(mask.attr.any(), BOOL)
        return mask if mask.lanes == 1 else self.make("any", (mask,), None, BOOL, 1)

    def convert(self, x: Value, dtype: np.dtype) -> Value:
        """Between numbers. Integers wrap, and a float that becomes one must fit."""
        if x.dtype == dtype:
            return x
        if x.op == "constant":
            return self.constant(x.attr, dtype, x.lanes)
        if not x.is_float and dtype.kind != "f" and dtype.itemsize == x.width:
            return self.bitcast(x, dtype)
        return self.make("convert", (x,), None, dtype, x.lanes)

    def bitcast(self, x: Value, dtype: np.dtype) -> Value:
        x = x.args[0] if x.op == "bitcast" else x
        if x.op == "constant":
            return self.constant(np.asarray(x.attr).view(dtype), dtype, x.lanes)
        return x if x.dtype == dtype else self.make("bitcast", (x,), None, dtype, x.lanes)

    def library(self, name: str, *args: Value) -> Value:
        """A function of the C library, by its name for doubles, called lane by lane."""
        x = args[0]
        if x.lanes > 1:
            each = ([self.extract(y, n) for y in args] for n in range(x.lanes))
            return self.assemble([(self.library(name, *lane), 0) for lane in each])
        return self.make("library", args, name, x.dtype, 1)

    def origin(self, x: Value, lane: int) -> Lane:
        """Where a lane was computed, before it was only moved."""
        while True:
            if x.op == "shuffle":
                source, lane = divmod(x.attr[lane], x.args[0].lanes)
                x = x.args[source]
            elif x.op in ("splat", "build"):
                x, lane = x.args[lane if x.op == "build" else 0], 0
            elif x.op == "extract":
                x, lane = x.args[0], x.attr
            else:
                return x, lane

    def extract(self, x: Value, lane: int) -> Value:
        x, lane = self.origin(x, lane)
        if x.op == "constant":
            return self.constant(x.attr[lane] if x.attr.ndim else x.attr, x.dtype, 1, x.width)
        return x if x.lanes == 1 else self.make("extract", (x,), lane, x.dtype, 1, x.width)

    def splat(self, x: Value, lanes: int) -> Value:
        if lanes == 1 or x.op == "constant":
            return x if lanes == 1 else self.constant(x.attr, x.dtype, lanes, x.width)
        if x.op == "extract":
            return self.shuffle(x.args[0], x.args[0], [x.attr] * lanes)
        return self.make("splat", (x,), None, x.dtype, lanes, x.width)

    def shuffle(self, x: Value, y: Value, order: Sequence[int]) -> Value:
        return self.make("shuffle", (x, y), tuple(order), x.dtype, len(order), x.width)

    def _resized(self, x: Value, lanes: int) -> Value:
        return x if x.lanes == lanes else self.shuffle(x, x, [n % x.lanes for n in range(lanes)])

    def assemble(self, wanted: Sequence[Lane]) -> Value:
        """A vector that starts with these lanes, and has arbitrary ones up to a power of two."""
        first, count = wanted[0][0], len(wanted)
        lanes = 1 << (count - 1).bit_length()
        if first.lanes == lanes and all(x is first and at == n for n, (x, at) in enumerate(wanted)):
            return first
        if count == 1:
            return self.extract(*wanted[0])
        if first.dtype == BOOL:
            wanted = [(self.remask(x, first.width), lane) for x, lane in wanted]
        found = [self.origin(*lane) for lane in wanted]
        loose = {
            n: lane
            for n, lane in enumerate(found)
            if lane[0].lanes == 1 or lane[0].op == "constant"
        }
        if len({x for x, _ in found}) > max(2, count // 2) and len(loose) < count:
            # Many sources: the vectors as they stand may be fewer.
            direct = dict.fromkeys(x for x, _ in wanted)
            if len(direct) <= 2 and all(x.lanes > 1 for x in direct):
                return self._merged(list(wanted), lanes)
            loose = dict(enumerate(found))
        if loose:
            scalars = {n: self.extract(*lane) for n, lane in loose.items()}
            filler = next(iter(scalars.values()))
            built = self._built([scalars.get(n, filler) for n in range(lanes)])
            if len(loose) == count:
                return built
            found = [(built, n) if n in loose else lane for n, lane in enumerate(found)]
        return self._merged(found, lanes)

    def _built(self, scalars: Sequence[Value]) -> Value:
        first, lanes = scalars[0], len(scalars)
        if all(x is first for x in scalars):
            return self.splat(first, lanes)
        if all(x.op == "constant" for x in scalars):
            return self.constant([x.attr for x in scalars], first.dtype, lanes, first.width)
        return self.make("build", tuple(scalars), None, first.dtype, lanes, first.width)

    def _merged(self, wanted: list[Lane], lanes: int) -> Value:
        """Shuffles of two vectors at a time, in a tree."""
        sources = list(dict.fromkeys(x for x, _ in wanted))
        while True:
            x, y = sources[0], sources[:2][-1]
            if x is y and x.lanes == lanes and all(at == n for n, (_, at) in enumerate(wanted)):
                return x
            width = max(x.lanes, y.lanes)
            order = [n % width for n in range(lanes)]
            for n, (source, lane) in enumerate(wanted):
                if source is x or source is y:
                    order[n] = lane + width * (source is not x)
            if len(sources) == 1 and len(set(order[: len(wanted)])) == 1:
                order = order[:1] * lanes
            pair = self.shuffle(self._resized(x, width), self._resized(y, width), order)
            if len(sources) <= 2:
                return pair
            wanted = [
                (pair, n) if z is x or z is y else (z, at) for n, (z, at) in enumerate(wanted)
            ]
            sources = [*sources[2:], pair]

    def size(self, size: Dim) -> Index:
        if not sizes.is_symbolic(size) and not isinstance(size, str):
            return int(size)
        dtype = self.machine.index
        names = sizes.variables_named(str(size))
        variables = {name: self.make("size", (), name, dtype, 1) for name in sorted(names)}
        return indices.variable(sizes.compute(size, variables, self._size_arithmetic))

    def _size_arithmetic(self, name: str, left: Any, right: Any) -> Value:
        x, y = (self.constant(0, self.machine.index).like(side) for side in (left, right))
        if name in ("floordiv", "mod"):
            y = self.select(y.equals(0), 1, y)
            rest = self.apply("rem", x, y)
            rest = self.select(rest.differs(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
            return rest if name == "mod" else (x - rest) / y
        return self.apply({"max": "larger", "min": "smaller"}.get(name, name), x, y)

    def scaled(self, index: Index, stride: Dim) -> Index:
        if isinstance(stride, int):
            return indices.times(index, stride)
        if isinstance(index, int):
            return indices.times(self.size(stride), index)
        step = self.value(self.size(stride))
        moved = indices.variable(self.apply("scale", self.sum(index.terms), step))
        return indices.add(moved, indices.times(indices.variable(step), index.constant))

    def sum(self, terms: Terms) -> Value:
        total = self.constant(0, self.machine.index)
        for value, scale in terms:
            total = self.apply("advance", total, self.apply("scale", value, value.like(scale)))
        return total

    def value(self, index: Index) -> Value:
        terms, constant = indices.split(index)
        total = self.sum(terms)
        return self.apply("advance", total, total.like(constant))

    def divmod(self, index: Index, divisor: Index) -> tuple[Index, Index]:
        """Of an index that is not negative, by a positive one."""
        if divisor == 1:
            return index, 0
        if isinstance(index, int) and isinstance(divisor, int):
            return divmod(index, divisor)
        unsigned = np.dtype(f"u{self.machine.index.itemsize}")
        x, y = (self.bitcast(self.value(side), unsigned) for side in (index, divisor))
        quotient = self.bitcast(x / self.apply("larger", y, y.like(1)), self.machine.index)
        whole = self.apply("scale", quotient, self.value(divisor))
        return indices.variable(quotient), indices.variable(self.value(index) - whole)

    def block(self, fill: Callable[[], State | None], *, is_loop: bool) -> Block:
        """Nothing that is known of memory is carried into it, so a loop needs no look ahead."""
        self.scopes.append(Scope(self.scope.floor if is_loop else len(self.scopes)))
        yields = fill() or ()
        scope = self.scopes.pop()
        for key in scope.keys:
            del self._known[key]
        self.scope.forget(scope.written)
        return Block(scope.statements, tuple(yields))

    def loop(
        self,
        start: Index,
        stop: Index,
        step: Callable[[Index, State], State | None],
        state: State = (),
        **hints: Any,
    ) -> State:
        """`state = step(index, state)` for each index from `start` up to `stop`."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= 1:
            return (step(start, state) or ()) if stop > start else state
        bounds, depth = (self.value(start), self.value(stop)), len(self.scopes)
        index, carried = self.parameter(None, depth), [self.parameter(x, depth) for x in state]
        body = self.block(lambda: step(indices.variable(index), carried), is_loop=True)
        results = [self.parameter(x, depth - 1) for x in state]
        self.scope.statements.append(For(index, *bounds, carried, state, body, results, **hints))
        return results

    def each(self, stop: Index, step: Callable[[Index], Any], *, is_parallel: bool = False) -> None:
        def stateless(index: Index, _: State) -> None:
            step(index)

        self.loop(0, stop, stateless, is_parallel=is_parallel)

    def repeat_while(self, test: Callable[[], Value], body: Callable[[], None], trips: int) -> None:
        tested = self.block(lambda: [test()], is_loop=True)
        self.scope.statements.append(While(tested, self.block(body, is_loop=True), trips))

    def branch(
        self,
        condition: Value,
        on_true: Callable[[], State | None],
        on_false: Callable[[], State | None] = tuple,
    ) -> State:
        if condition.op == "constant":
            return (on_true() if condition.attr else on_false()) or ()
        sides = [self.block(side, is_loop=False) for side in (on_true, on_false)]
        results = [self.parameter(x, len(self.scopes) - 1) for x in sides[0].yields]
        self.scope.statements.append(If(condition, sides[0], sides[1], results))
        return results
