"""The loop IR as LLVM assembly.

The entry is `i32 kernel(ptr table, ptr scratch)`. The table has a slot of eight bytes for each
input, output and free size: an array's address, or an input or size itself if it fits.
"""

import itertools
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from outjax.codegen.loops.ir import (
    Block,
    Buffer,
    Call,
    Fail,
    For,
    Function,
    If,
    Prefetch,
    Program,
    Statement,
    Storage,
    Store,
    Value,
    While,
)
from outjax.ir.sizes import surely_le
from outjax.ir.types import BOOL, F32, F64

ENTRY, DIRECT_ENTRY = "kernel", "direct"
SLOT_BYTES = 8

_SHARED = "ptr %table, ptr %scratch"
# XLA treats subnormal numbers as zero, by setting these bits of x86's control register.
_FLUSH_TO_ZERO = 0x8040
_FLUSHING_ENTRY = f"""
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define i32 @{ENTRY}({_SHARED}) nounwind {{
  %saved = alloca i32
  %flushing = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %saved)
  %old = load i32, ptr %saved
  %new = or i32 %old, {_FLUSH_TO_ZERO}
  store i32 %new, ptr %flushing
  call void @llvm.x86.sse.ldmxcsr(ptr %flushing)
  %code = call i32 @main({_SHARED})
  call void @llvm.x86.sse.ldmxcsr(ptr %saved)
  ret i32 %code
}}"""
_PLAIN_ENTRY = f"""
define i32 @{ENTRY}({_SHARED}) nounwind {{
  %code = call i32 @main({_SHARED})
  ret i32 %code
}}"""
# For floats, signed integers and unsigned ones.
_OPCODES = {
    **{name: (f"f{name}", name, name) for name in ("add", "sub", "mul")},
    **{name: (f"f{name}", f"s{name}", f"u{name}") for name in ("div", "rem")},
    **{name: (name,) * 3 for name in ("and", "or", "xor", "shl")},
    "shr": ("", "ashr", "lshr"),
    "advance": ("add nsw",) * 3,
    "scale": ("mul nsw",) * 3,
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "rint")},
    "abs": "fabs",
    "fma": "fmuladd",
}


def is_by_value(buffer: Buffer) -> bool:
    return buffer.storage is Storage.INPUT and surely_le(buffer.nbytes, SLOT_BYTES)


def _element(dtype: np.dtype) -> str:
    return "float" if dtype == F32 else "double" if dtype == F64 else f"i{8 * dtype.itemsize}"


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type(x: Value) -> str:
    return _vector("i1" if x.dtype == BOOL else _element(x.dtype), x.lanes)


def _literal(number: np.generic) -> str:
    if number.dtype == BOOL:
        return "true" if number else "false"
    if number.dtype.kind == "f":
        return f"0x{struct.pack('>d', number).hex()}"
    return str(int(number.view(f"i{number.itemsize}")))


def _constant(x: Value) -> str:
    if x.lanes == 1:
        return _literal(x.attr)
    element = "i1" if x.dtype == BOOL else _element(x.dtype)
    if x.attr.ndim == 0:
        return f"splat ({element} {_literal(x.attr)})"
    return f"<{', '.join(f'{element} {_literal(number)}' for number in x.attr)}>"


def _kind(x: Value) -> int:
    return 0 if x.is_float else 1 if x.is_signed else 2


class _Writer:
    """Of one function."""

    def __init__(self, module: "_Module", function: Function) -> None:
        self.module, self.lines, self.prologue = module, list[str](), list[str]()
        self.names: dict[Value | Buffer, str] = {}
        self.numbers, self.label = itertools.count(), "body"
        self.offsets = function.offsets
        self.pointers = {x: f"%p{n}" for n, x in enumerate(function.buffers)}

    def name(self, x: Value) -> str:
        if (name := self.names.get(x)) is None:
            name = self.names[x] = _constant(x) if x.op == "constant" else self.fresh()
        return name

    def fresh(self) -> str:
        return f"%v{next(self.numbers)}"

    def typed(self, x: Value) -> str:
        return f"{_type(x)} {self.name(x)}"

    def compute(self, instruction: str, lines: list[str] | None = None) -> str:
        name = self.fresh()
        (self.lines if lines is None else lines).append(f"{name} = {instruction}")
        return name

    def slot(self, index: int) -> str:
        return self.compute(
            f"getelementptr i8, ptr %table, i64 {index * SLOT_BYTES}", self.prologue
        )

    def pointer(self, buffer: Buffer) -> str:
        if (pointer := self.pointers.get(buffer)) is not None:
            return pointer
        if buffer.storage is Storage.WEIGHT:
            pointer = f"@{self.module.weights[buffer]}"
        elif buffer in self.offsets:
            return self.compute(
                f"getelementptr i8, ptr %scratch, {self.typed(self.offsets[buffer])}"
            )
        elif buffer.storage is Storage.SCRATCH:
            place = f"getelementptr i8, ptr %scratch, i64 {self.module.offsets[buffer]}"
            pointer = self.compute(place, self.prologue)
        else:
            pointer = self.slot(self.module.slots[buffer])
            if not is_by_value(buffer):
                pointer = self.compute(f"load ptr, ptr {pointer}", self.prologue)
        self.pointers[buffer] = pointer
        return pointer

    def address(self, buffer: Buffer, index: Value | None, offset: int) -> str:
        pointer, step = self.pointer(buffer), f"getelementptr {_element(buffer.dtype)}, ptr"
        if index is not None:
            pointer = self.compute(f"{step} {pointer}, {self.typed(index)}")
        return self.compute(f"{step} {pointer}, i64 {offset}") if offset else pointer

    def call(self, result: str, function: str, args: Sequence[Value]) -> str:
        prototype = f"{result} @{function}({', '.join(map(_type, args))})"
        self.module.declarations[f"declare {prototype} nounwind memory(none)"] = None
        return f"call {result} @{function}({', '.join(map(self.typed, args))})"

    def intrinsic(self, name: str, x: Value) -> str:
        suffix = f"{f'v{x.lanes}' * (x.lanes > 1)}{'f' if x.is_float else 'i'}{8 * x.width}"
        return self.call(_type(x), f"llvm.{name}.{suffix}", x.args)

    def instruction(self, x: Value) -> str | None:
        """None if the value has been given the name of an earlier one."""
        op, args, type = x.op, x.args, _type(x)
        if op in _OPCODES:
            return f"{_OPCODES[op][_kind(args[0])]} {self.typed(args[0])}, {self.name(args[1])}"
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], x)
        match op:
            case "load":
                buffer, offset = x.attr
                address = self.address(buffer, args[0] if args else None, offset)
                stored = _vector(_element(buffer.dtype), x.lanes)
                load = f"load {stored}, ptr {address}, align 1"
                widen = "sext" if x.is_signed else "zext"
                return (
                    load if stored == type else f"{widen} {stored} {self.compute(load)} to {type}"
                )
            case "select":
                return f"select {', '.join(map(self.typed, args))}"
            case "neg":
                return f"fneg {self.typed(args[0])}"
            case "not":
                ones = x.like(True) if x.dtype == BOOL else ~x.like(0)
                return f"xor {self.typed(args[0])}, {_constant(ones)}"
            case "larger" | "smaller" if x.is_float:
                first, second = map(self.typed, args)
                relation = "ogt" if op == "larger" else "olt"
                wins = self.compute(f"fcmp {relation} {first}, {self.name(args[1])}")
                return f"select {_vector('i1', x.lanes)} {wins}, {first}, {second}"
            case "larger" | "smaller":
                return self.intrinsic(
                    "su"[not x.is_signed] + ("max" if op == "larger" else "min"), x
                )
            case "convert":
                return f"{_conversion(args[0], x)} {self.typed(args[0])} to {type}"
            case "bitcast" | "remask":
                if type != _type(args[0]):
                    return f"bitcast {self.typed(args[0])} to {type}"
                self.names[x] = self.name(args[0])
                return None
            case "any":
                bits = self.compute(f"bitcast {self.typed(args[0])} to i{args[0].lanes}")
                return f"icmp ne i{args[0].lanes} {bits}, 0"
            case "extract":
                return f"extractelement {self.typed(args[0])}, i32 {x.attr}"
            case "splat":
                first = self.compute(f"insertelement {type} poison, {self.typed(args[0])}, i32 0")
                zeros = f"<{x.lanes} x i32> zeroinitializer"
                return f"shufflevector {type} {first}, {type} poison, {zeros}"
            case "build":
                vector = "poison"
                for lane, scalar in enumerate(args):
                    vector = self.compute(
                        f"insertelement {type} {vector}, {self.typed(scalar)}, i32 {lane}"
                    )
                self.names[x] = vector
                return None
            case "shuffle":
                order = f"<{x.lanes} x i32> <{', '.join(f'i32 {lane}' for lane in x.attr)}>"
                return f"shufflevector {self.typed(args[0])}, {self.typed(args[1])}, {order}"
            case "library":
                return self.call(type, x.attr + "f" * (x.dtype == F32), args)
            case "size":
                return f"load {type}, ptr {self.slot(self.module.slots[x.attr])}"
            case "apart":
                return "icmp ne ptr " + ", ".join(
                    self.address(buffer, None, 0) for buffer in x.attr
                )
        assert op == "worker", op
        self.names[x] = "0"
        return None

    def begin(self, label: str, after: str) -> None:
        """End the current basic block with the branch `after`, and start another."""
        self.lines += [after, f"{label}:"]
        self.label = label

    def labels(self, count: int) -> list[str]:
        return [f"b{next(self.numbers)}" for _ in range(count)]

    def block(self, block: Block) -> list[str]:
        """Gives, for each value that it yields, the entry of a phi."""
        for statement in block.statements:
            if type(statement) is not Value:
                self.statement(statement)
            elif instruction := self.instruction(statement):
                self.lines.append(f"{self.name(statement)} = {instruction}")
        return self.entries(block.yields)

    def entries(self, values: Sequence[Value]) -> list[str]:
        return [f"[{self.name(x)}, %{self.label}]" for x in values]

    def phis(self, values: Sequence[Value], *entries: Sequence[str]) -> list[str]:
        return [
            f"{self.name(x)} = phi {_type(x)} {', '.join(e)}" for x, *e in zip(values, *entries)
        ]

    def statement(self, s: Statement) -> None:
        match s:
            case Store(buffer, index, offset, value):
                stored, text = _vector(_element(buffer.dtype), value.lanes), self.typed(value)
                if stored != _type(value):
                    text = f"{stored} {self.compute(f'trunc {text} to {stored}')}"
                # LLVM would make `x = select(m, y, x)` a masked store, which is slow on AMD.
                store = "store volatile" if value.op == "select" and value.lanes > 1 else "store"
                address = self.address(buffer, index, offset)
                self.lines.append(f"{store} {text}, ptr {address}, align 1")
            case Prefetch(buffer, index, offset):
                self.module.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = (
                    None
                )
                address = self.address(buffer, index, offset)
                self.lines.append(
                    f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)"
                )
            case For():
                self.counted_loop(s)
            case While(test, body):
                head, inside, end = self.labels(3)
                self.begin(head, f"br label %{head}")
                self.block(test)
                self.begin(
                    inside, f"br {self.typed(test.yields[0])}, label %{inside}, label %{end}"
                )
                self.block(body)
                self.begin(end, f"br label %{head}")
            case If(condition, on_true, on_false, results):
                first, second, end = self.labels(3)
                self.begin(first, f"br {self.typed(condition)}, label %{first}, label %{second}")
                trues = self.block(on_true)
                self.begin(second, f"br label %{end}")
                falses = self.block(on_false)
                self.begin(end, f"br label %{end}")
                self.lines += self.phis(results, trues, falses)
            case Fail():
                self.begin(self.labels(1)[0], f"ret i32 {s.code}")
            case Call(function, buffers, values):
                args = [
                    _SHARED,
                    *(f"ptr {self.pointer(x)}" for x in buffers),
                    *map(self.typed, values),
                ]
                code = self.compute(f"call i32 @{function.name}({', '.join(args)})")
                if function in self.module.failing:
                    failed, end = self.labels(2)
                    flag = self.compute(f"icmp ne i32 {code}, 0")
                    self.begin(failed, f"br i1 {flag}, label %{failed}, label %{end}")
                    self.begin(end, f"ret i32 {code}")

    def counted_loop(self, loop: For) -> None:
        head, end = self.labels(2)
        before, stop = self.entries([loop.start, *loop.initial]), self.name(loop.stop)
        enters = self.compute(f"icmp slt {self.typed(loop.start)}, {stop}")
        self.begin(head, f"br i1 {enters}, label %{head}, label %{end}")
        first = len(self.lines)
        after = self.block(loop.body)
        following = self.compute(f"add nuw nsw {self.typed(loop.index)}, 1")
        again = self.compute(f"icmp ne {_type(loop.index)} {following}, {stop}")
        stepped = [f"[{following}, %{self.label}]", *after]
        self.lines[first:first] = self.phis([loop.index, *loop.carried], before, stepped)
        self.begin(end, f"br i1 {again}, label %{head}, label %{end}")
        self.lines += self.phis(loop.results, before[1:], after)


def _conversion(x: Value, result: Value) -> str:
    if x.is_float and result.is_float:
        return "fpext" if result.width > x.width else "fptrunc"
    if x.is_float or result.is_float:
        sign = "si" if x.is_signed or result.is_signed else "ui"
        return f"fpto{sign}" if x.is_float else f"{sign}tofp"
    return "trunc" if result.width < x.width else "sext" if x.is_signed else "zext"


class _Module:
    def __init__(self, program: Program, weights: Mapping[Buffer, str]) -> None:
        self.weights, self.declarations = weights, dict[str, None]()
        ports: list[Buffer | str] = [*program.inputs, *program.outputs, *program.sizes]
        self.slots = {port: slot for slot, port in enumerate(ports)}
        self.offsets = program.offsets
        self.failing = program.failing_functions()

    def function(self, function: Function) -> list[str]:
        writer = _Writer(self, function)
        pointers = [f"ptr {writer.pointer(x)}" for x in function.buffers]
        parameters = ", ".join([_SHARED, *pointers, *map(writer.typed, function.values)])
        writer.block(function.body)
        head = f"define internal i32 @{function.name}({parameters}) noinline nounwind {{"
        return [head, "body:", *writer.prologue, *writer.lines, "ret i32 0 }"]


def render_llvm(program: Program, weights: Mapping[Buffer, str], *, is_x86: bool) -> str:
    """`weights` names the globals, which whoever links the code must supply."""
    module = _Module(program, weights)
    lines = [line for function in program.functions() for line in module.function(function)]
    globals = [f"@{name} = external constant i8" for name in weights.values()]
    entry = _FLUSHING_ENTRY if is_x86 else _PLAIN_ENTRY
    return "\n".join([*globals, *lines, *module.declarations, entry])


def render_direct_entry(sizes: Mapping[int, int], inputs: int, outputs: int) -> str:
    """`i32 direct(inputs..., outputs..., scratch)`, which calls the entry.

    `sizes` gives the bytes of each input that the entry takes.
    """
    ports = [*sizes, *range(inputs, inputs + outputs)]
    lines = [f"%table = alloca [{len(ports) + 1} x i64]"]
    for slot, n in enumerate(ports):
        lines.append(f"%slot{n} = getelementptr i8, ptr %table, i64 {slot * SLOT_BYTES}")
        if n not in sizes or sizes[n] > SLOT_BYTES:
            lines.append(f"store ptr %p{n}, ptr %slot{n}")
        elif sizes[n]:
            type = f"i{8 * sizes[n]}"
            lines.append(f"%v{n} = load {type}, ptr %p{n}, align 1")
            lines.append(f"store {type} %v{n}, ptr %slot{n}")
    parameters = "".join(f"ptr %p{n}, " for n in range(inputs + outputs))
    head = f"define i32 @{DIRECT_ENTRY}({parameters}ptr %scratch) {{"
    ending = [f"%code = call i32 @{ENTRY}({_SHARED})", "ret i32 %code }"]
    return "\n".join([f"declare i32 @{ENTRY}(ptr, ptr)", head, *lines, *ending])
