"""A function of the loop IR as code: its statements, locals and addresses."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from outjax.codegen.loops.ir import (
    Block,
    Buffer,
    Call,
    Fail,
    For,
    Function,
    If,
    Statement,
    Store,
    Value,
    While,
    blocks_of,
    operands_of,
    walk,
)
from outjax.codegen.render.wasm import values
from outjax.codegen.render.wasm.encoding import NO_RESULT, TYPES, i32, literal, op, unsigned, vector
from outjax.codegen.render.wasm.values import part_types

# A sum of values, each as the code that pushes it, with its depth and its factor.
Terms = dict[tuple[int, bytes], int]


class Linker(Protocol):
    """Where the things are that a function names."""

    addresses: dict[Buffer, int]  # of weights and of scratch buffers at a fixed place
    slots: dict[Buffer | str, int]  # addresses that hold a port's address, or a free size
    scratch: int
    failing: set[Function]

    def constant(self, data: bytes) -> bytes: ...
    def call(self, function: Function) -> bytes: ...
    def library(self, name: str) -> bytes: ...


@dataclass
class _Scope:
    """An open block. Its code so far runs before any block that is open inside it."""

    code: list[bytes] = field(default_factory=list)
    known: dict[bytes, bytes] = field(default_factory=dict)  # integers, by the code for them
    least_offsets: dict[tuple[Buffer, Value | None], int] = field(default_factory=dict)


def _is_linear(x: Value) -> bool:
    return x.op == "advance" or (x.op == "scale" and x.args[1].op == "constant")


def _access(s: Statement) -> tuple[Buffer, Value | None, int] | None:
    if type(s) is Store:
        return s.buffer, s.index, s.offset
    if type(s) is Value and s.op == "load":
        return s.attr[0], s.args[0] if s.args else None, s.attr[1]
    return None


def read_values(function: Function) -> list[Value]:
    """Each as often as it is read."""
    return [
        x
        for statement in walk(function.body)
        for read in (operands_of(statement), *(block.yields for block in blocks_of(statement)))
        for x in read
    ]


def parameter_types(function: Function) -> list[str]:
    return ["i32"] * len(function.buffers) + [t for x in function.values for t in part_types(x)]


class _Writer:
    def __init__(self, linker: Linker, function: Function) -> None:
        self.linker, self.library, self.offsets = linker, linker.library, function.offsets
        self.types: list[str] = []  # of the locals, which start with the parameters
        self.scopes = [_Scope()]
        self.depths: dict[Value, int] = {}
        self.codes: dict[Value, Sequence[bytes]] = {}
        self.pointers = {x: op("local.get", self.local("i32")) for x in function.buffers}
        self.define(function.values)
        reads = collections.Counter([*read_values(function), *function.offsets.values()])
        splats = (s for s in walk(function.body) if type(s) is Value and s.op == "splat")
        self.only_splat = {s.args[0]: s for s in splats if reads[s.args[0]] == 1}

    def local(self, type: str) -> int:
        self.types.append(type)
        return len(self.types) - 1

    def define(self, defined: Sequence[Value], like: Sequence[int] = ()) -> list[int]:
        """Give values locals in the open block: new ones, or those of `like`."""
        numbers = [*like] or [self.local(type) for x in defined for type in part_types(x)]
        unused = iter(numbers)
        for x in defined:
            self.depths[x] = len(self.scopes) - 1
            self.codes[x] = [op("local.get", next(unused)) for _ in part_types(x)]
        return numbers

    def emit(self, *code: bytes) -> None:
        self.scopes[-1].code += code

    def parts(self, x: Value) -> Sequence[bytes]:
        if x.op == "constant":
            is_scalar = x.lanes == 1
            return (
                [literal(x.attr)]
                if is_scalar
                else [*map(self.linker.constant, values.constant_parts(x))]
            )
        return [self.sum(*self.terms(x))] if _is_linear(x) else self.codes[x]

    def pushed(self, *pushed: Value) -> bytes:
        return b"".join(part for x in pushed for part in self.parts(x))

    def assignment(self, numbers: Sequence[int], sources: Sequence[Value]) -> bytes:
        """All at once, since a source may be one of the locals."""
        return self.pushed(*sources) + b"".join(op("local.set", n) for n in reversed(numbers))

    def integer(self, code: bytes, depth: int) -> bytes:
        """The i32 that the code pushes, computed once in the block at this depth."""
        scope = self.scopes[depth]
        if code not in scope.known:
            number = self.local("i32")
            scope.code += code, op("local.set", number)
            scope.known[code] = op("local.get", number)
        return scope.known[code]

    def slot(self, port: Buffer | str) -> bytes:
        return self.integer(i32(0) + op("i32.load", 2, self.linker.slots[port]), 0)

    def terms(self, x: Value, factor: int = 1, terms: Terms | None = None) -> tuple[Terms, int]:
        """`factor * x` added to the terms, and its constant part."""
        terms = collections.Counter() if terms is None else terms
        if x.op == "constant":
            return terms, factor * int(x.attr)
        if x.op == "advance":
            return terms, sum(self.terms(arg, factor, terms)[1] for arg in x.args)
        if _is_linear(x):
            return self.terms(x.args[0], factor * int(x.args[1].attr), terms)
        terms[self.depths[x], self.codes[x][0]] += factor
        return terms, 0

    def sum(self, terms: Terms, constant: int) -> bytes:
        """Engines hoist nothing out of loops, so each partial sum goes as far out as it can."""
        total = i32(constant) if constant or not terms else b""
        for (depth, code), factor in sorted(terms.items()):
            if factor != 1:
                code = self.integer(code + i32(factor) + op("i32.mul"), depth)
            total = self.integer(code + total + op("i32.add"), depth) if total else code
        return total

    def start(self, buffer: Buffer) -> tuple[Terms, int]:
        if buffer in self.offsets:
            terms, constant = self.terms(self.offsets[buffer])
            return terms, constant + self.linker.scratch
        if buffer in self.linker.addresses:
            return collections.Counter(), self.linker.addresses[buffer]
        return collections.Counter([(0, self.pointers.get(buffer) or self.slot(buffer))]), 0

    def address(self, buffer: Buffer, index: Value | None, offset: int) -> tuple[bytes, int]:
        """Code for an address, and an offset for the instruction, which adds it without wrapping.

        An index may be negative, so the address is that of the block's lowest access by it.
        """
        (terms, constant), size = self.start(buffer), buffer.dtype.itemsize
        least = self.scopes[-1].least_offsets[buffer, index] if index else 0
        constant += self.terms(index, size, terms)[1] if index else 0
        if not terms:
            return i32(0), constant + offset * size
        return self.sum(terms, constant + least * size), (offset - least) * size

    def value(self, x: Value) -> None:
        if _is_linear(x) or x in self.codes:
            return
        if access := _access(x):
            stored, (address, offset) = access[0].dtype, self.address(*access)
            codes: Sequence[bytes] = values.loads(stored, x, address, offset)
            if x in self.only_splat and stored.itemsize == x.width:
                x = self.only_splat[x]
                codes = [address + op(f"v128.load{8 * x.width}_splat", 0, offset)] * len(
                    part_types(x)
                )
        elif x.op == "apart":
            codes = [b"".join(self.sum(*self.start(buffer)) for buffer in x.attr) + op("i32.ne")]
        elif x.op in ("size", "worker"):
            codes = [self.slot(x.attr) if x.op == "size" else i32(0)]
        else:
            codes = values.instructions(self, x)
        if x.args and codes == self.codes.get(x.args[0]):
            self.codes[x], self.depths[x] = codes, self.depths[x.args[0]]
            return
        for number, code in zip(self.define([x]), codes, strict=True):
            self.emit(code, op("local.set", number))

    def fill(self, block: Block) -> None:
        least = self.scopes[-1].least_offsets
        for buffer, index, offset in filter(None, map(_access, block.statements)):
            least[buffer, index] = min(offset, least.get((buffer, index), offset))
        for statement in block.statements:
            self.statement(statement)

    def block(self, block: Block, results: Sequence[int] = ()) -> list[bytes]:
        """What it yields goes to these locals, or else stays on the stack."""
        self.scopes.append(_Scope())
        self.fill(block)
        self.emit(self.assignment(results, block.yields))
        return self.scopes.pop().code

    def statement(self, s: Statement) -> None:
        match s:
            case Value():
                self.value(s)
            case Store(buffer, index, offset, value):
                self.emit(
                    values.stores(self, buffer.dtype, value, *self.address(buffer, index, offset))
                )
            case For():
                self.counted_loop(s)
            case While(test, body):
                tested, inside = self.block(test), self.block(body)
                self.emit(op("loop"), NO_RESULT, *tested, op("if"), NO_RESULT, *inside)
                self.emit(op("br", 1), op("end"), op("end"))
            case If(condition, on_true, on_false, results):
                numbers = self.define(results)
                first, second = self.block(on_true, numbers), self.block(on_false, numbers)
                self.emit(self.pushed(condition), op("if"), NO_RESULT, *first)
                self.emit(op("else"), *second, op("end"))
            case Fail(code):
                self.emit(i32(code), op("return"))
            case Call(function, buffers, arguments):
                pointers = [self.sum(*self.start(x)) for x in buffers]
                self.emit(*pointers, self.pushed(*arguments), self.linker.call(function))
                if function in self.linker.failing:
                    code = self.local("i32")
                    self.emit(op("local.tee", code), op("if"), NO_RESULT, op("local.get", code))
                    self.emit(op("return"), op("end"))

    def counted_loop(self, loop: For) -> None:
        self.scopes.append(_Scope())
        index, *carried = numbers = self.define([loop.index, *loop.carried])
        self.fill(loop.body)
        self.emit(self.assignment(carried, loop.body.yields))
        body, stop = self.scopes.pop().code, self.pushed(loop.stop)
        self.emit(self.assignment(numbers, [loop.start, *loop.initial]))
        self.emit(op("local.get", index), stop, op("i32.lt_s"), op("if"), NO_RESULT)
        self.emit(op("loop"), NO_RESULT, *body, op("local.get", index), i32(1), op("i32.add"))
        self.emit(op("local.tee", index), stop, op("i32.ne"), op("br_if", 0), op("end"), op("end"))
        self.define(loop.results, carried)


def render_function(linker: Linker, function: Function, *, gives_code: bool) -> bytes:
    """Its entry in the code section, without the length."""
    writer = _Writer(linker, function)
    writer.fill(function.body)
    runs = itertools.groupby(writer.types[len(parameter_types(function)) :])
    locals = vector(unsigned(len([*run])) + TYPES[type] for type, run in runs)
    return b"".join([locals, *writer.scopes[0].code, i32(0) * gives_code, op("end")])
