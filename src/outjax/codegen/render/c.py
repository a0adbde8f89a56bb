"""The loop IR as C. A program without vectors is plain C99."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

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
    blocks_of,
    buffers_of,
    operands_of,
    walk,
)
from outjax.codegen.render.c_bytes import dot_of_bytes
from outjax.codegen.render.c_vectors import Definitions, scalar_type
from outjax.ir.types import BOOL, F32, dtype_name

# What every program needs, before its own definitions.
PRELUDE = """\
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(_M_FP_FAST) || \\
    (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Build without -ffast-math: this code relies on NaN, infinities and the order of its sums."
#endif

/* Products are fused with sums where the source says so, and nowhere else. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off", "no-tree-vectorize", "no-tree-loop-distribute-patterns")
#endif

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if FLT_EVAL_METHOD == 2
#error "Build with -msse2 -mfpmath=sse: this code relies on floats being rounded at each step."
#endif

#if defined(__GNUC__)
#define OUTJAX_MAY_ALIAS __attribute__((may_alias))
#define OUTJAX_ALIGNED __attribute__((aligned(%(alignment)d)))
#define OUTJAX_APART __attribute__((noinline))
#define OUTJAX_UNUSED __attribute__((unused))
#define OUTJAX_PREFETCH(p, bytes) \\
    __builtin_prefetch((const void *)((uintptr_t)(p) + (uintptr_t)(bytes)), 0, 2)
#else
#define OUTJAX_MAY_ALIAS
#define OUTJAX_ALIGNED
#define OUTJAX_APART
#define OUTJAX_UNUSED
#define OUTJAX_PREFETCH(p, bytes) ((void)(bytes))
#endif
"""
THREADS = """\
#if defined(_OPENMP)
#include <omp.h>
#define OUTJAX_THREADS (omp_get_max_threads() < %(workers)d ? omp_get_max_threads() : %(workers)d)
#define OUTJAX_PARALLEL _Pragma("omp parallel for schedule(static) num_threads(OUTJAX_THREADS)")
#define OUTJAX_WORKER omp_get_thread_num()
#else
#define OUTJAX_PARALLEL
#define OUTJAX_WORKER 0
#endif
"""
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "rem": "%",
    "advance": "+",
    "scale": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
}
_WRAPPING = ("add", "sub", "mul", "shl")  # undefined for signed integers that overflow


def literal(number: np.generic) -> str:
    """Of a finite number."""
    if number.dtype.kind == "f":
        return str(number) + "f" * (number.dtype == F32)
    if number.dtype.kind == "u":
        return f"{number}u"
    lowest = number.dtype.itemsize >= 4 and number == -(1 << 8 * number.dtype.itemsize - 1)
    return f"INT{8 * number.dtype.itemsize}_MIN" if lowest else str(int(number))


class Writer:
    """Of one function."""

    def __init__(self, source: "Source", function: Function) -> None:
        self.source, self.definitions, self.function = source, source.definitions, function
        self.names: dict[Value, str] = {}
        self.numbers, self.lines, self.indent = itertools.count(), list[str](), "    "
        self._used = {x for s in walk(function.body) for x in _reads(s)}

    def write(self, *lines: str) -> None:
        self.lines += [self.indent + line for line in lines]

    def name(self, x: Value) -> str:
        if (name := self.names.get(x)) is None:
            if x.op == "constant":
                name = self._constant(x)
            else:
                name = f"{'i' if x.op == 'parameter' and x.is_signed else 'v'}{next(self.numbers)}"
            self.names[x] = name
        return name

    def _constant(self, x: Value) -> str:
        numbers, type = np.atleast_1d(x.attr), self.definitions.type(x)
        if x.is_float and not np.isfinite(numbers).all():
            return self._bitcast(x.builder.bitcast(x, np.dtype(f"u{x.width}")), x)
        if x.dtype == BOOL:
            numbers = numbers * np.int32(1 if x.lanes == 1 else -1)
        items = [*map(literal, numbers)]
        if x.lanes == 1:
            is_plain = x.is_float or x.width == 4 or x.dtype == BOOL
            return (
                f"({items[0]})"
                if items[0][0] == "-" and is_plain
                else items[0]
                if is_plain
                else f"(({type}){items[0]})"
            )
        if len(items) == 1:
            return f"{self.definitions.splat(x)}({items[0]})"
        return f"(({type}){{{', '.join(items)}}})"

    def _bitcast(self, x: Value, result: Value) -> str:
        old, new = self.definitions.type(x), self.definitions.type(result)
        if x.lanes > 1 or x.is_float == result.is_float:
            return f"(({new}){self.name(x)})"
        name = f"{dtype_name(result.dtype)}_from_{dtype_name(x.dtype)}"
        text = f"{new} {name}({old} x) {{ {new} y; memcpy(&y, &x, sizeof y); return y; }}"
        return f"{self.definitions.function(name, text)}({self.name(x)})"

    def pointer(self, buffer: Buffer) -> str:
        if buffer.storage is Storage.PARAMETER:
            return f"p{self.function.buffers.index(buffer)}"
        if buffer.storage is not Storage.SCRATCH:
            return self.source.buffers[buffer]
        free = self.function.offsets.get(buffer)
        return f"(scratch + {self.name(free) if free else self.source.program.offsets[buffer]})"

    def address(self, buffer: Buffer, index: Value | None, offset: int) -> str:
        const = "const " * self.source.is_read_only(buffer, self.function)
        pointer = (
            f"({const}{self.definitions.memory_type(buffer.dtype, 1)} *){self.pointer(buffer)}"
        )
        steps = [*([self.name(index)] if index else []), *([str(offset)] if offset else [])]
        return (
            f"{pointer} + ({' + '.join(steps)})"
            if len(steps) > 1
            else " + ".join([pointer, *steps])
        )

    def _load(self, x: Value) -> str:
        buffer, offset = x.attr
        address = self.address(buffer, x.args[0] if x.args else None, offset)
        if x.lanes == 1:
            return f"*({address})"
        if buffer.dtype.itemsize < x.width:
            return f"{self.definitions.widening_load(x, buffer.dtype)}({address})"
        return f"*(const {self.definitions.memory_type(buffer.dtype, x.lanes)} *)({address})"

    def expression(self, x: Value) -> str:
        op, definitions, is_vector = x.op, self.definitions, x.lanes > 1
        if op == "load":
            return self._load(x)
        args, type = [*map(self.name, x.args)], definitions.type(x)
        if op in _OPERATORS:
            if x.is_signed and op in _WRAPPING:
                unsigned = definitions.vector_type(np.dtype(f"u{x.width}"), x.lanes)
                return f"({type})(({unsigned}){args[0]} {_OPERATORS[op]} ({unsigned}){args[1]})"
            text = f"{args[0]} {_OPERATORS[op]} {args[1]}"
            return f"({type})({text})" if is_vector and x.dtype != x.args[0].dtype else text
        if is_vector and op in ("splat", "build") and x.dtype == BOOL:
            args = [f"-{flag}" for flag in args]
        match op:
            case "neg":
                return f"-{args[0]}"
            case "not":
                return f"{'!' if x.dtype == BOOL and not is_vector else '~'}{args[0]}"
            case "select":
                if is_vector:
                    return f"{definitions.select(x)}({', '.join(args)})"
                if x.is_float and x.args[0].op == "ne" and len(set(x.args[0].args)) == 1:
                    return f"{definitions.rare_select()}({', '.join(args)})"
                return "{} ? {} : {}".format(*args)
            case "convert" | "remask":
                return (
                    f"__builtin_convertvector({args[0]}, {type})"
                    if is_vector
                    else f"({type}){args[0]}"
                )
            case "bitcast":
                return self._bitcast(x.args[0], x)
            case "any":
                return f"{definitions.any(x.args[0])}({args[0]})"
            case "splat":
                return f"{definitions.splat(x)}({args[0]})"
            case "build":
                return f"{{{', '.join(args)}}}"
            case "extract":
                return f"{args[0]}[{x.attr}]" + " != 0" * (x.dtype == BOOL)
            case "shuffle":
                return f"{definitions.shuffle(x)}({', '.join([*args, *map(str, x.attr)])})"
            case "library":
                return f"{x.attr}{'f' * (x.dtype == F32)}({', '.join(args)})"
            case "size":
                return self.source.sizes[x.attr]
            case "apart":
                return " != ".join(f"(const void *){self.pointer(buffer)}" for buffer in x.attr)
            case "dot":
                return f"{dot_of_bytes(definitions, x)}({', '.join(args)})"
            case "worker":
                return "OUTJAX_WORKER"
        return f"{definitions.arithmetic(x)}({', '.join(args)})"

    def block(self, block: Block) -> None:
        products = (s for s in block.statements if type(s) is Value and s.op == "fma")
        factors = collections.Counter(x for s in products for x in s.args[:2])
        for s in block.statements:
            if type(s) is not Value:
                self.statement(s)
                continue
            name = self.name(s)
            definition = f"{self.definitions.type(s)} {name} = {self.expression(s)};"
            # GCC would load a factor anew for each product, and it takes exponential time over a
            # chain of selects that it can see into.
            is_held = s.op == "select" or (s.op == "load" and factors[s] > 2)
            if is_held and s.lanes * s.width >= 16:
                self.write(f"{definition} {self.definitions.hold()}({name});")
            else:
                self.write(f"const {definition}")

    def nested(
        self, head: str, block: Block, assigned: Sequence[Value] = (), end: str = "}"
    ) -> None:
        self.write(*[head] * bool(head))
        self.indent += "    "
        self.block(block)
        sources = [*map(self.name, block.yields)]
        for n, x in enumerate(block.yields[: len(assigned)]):
            if x in assigned[:n]:  # it is overwritten before it is read
                self.write(f"const {self.definitions.type(x)} {sources[n]}_{n} = {sources[n]};")
                sources[n] += f"_{n}"
        self.write(
            *(f"{self.name(x)} = {y};" for x, y in zip(assigned, sources) if self.name(x) != y)
        )
        self.indent = self.indent[:-4]
        self.write(*[end] * bool(end))

    def statement(self, s: Statement) -> None:
        type = self.definitions.type
        match s:
            case Store(buffer, index, offset, value):
                address, text = self.address(buffer, index, offset), self.name(value)
                if buffer.dtype.itemsize < value.width:
                    narrow = self.definitions.vector_type(buffer.dtype, value.lanes)
                    text = (
                        f"__builtin_convertvector({text}, {narrow})"
                        if value.lanes > 1
                        else f"({narrow}){text}"
                    )
                cast = f"({self.definitions.memory_type(buffer.dtype, value.lanes)} *)" * (
                    value.lanes > 1
                )
                self.write(f"*{cast}({address}) = {text};")
            case Prefetch(buffer, index, offset):
                position = f"({self.name(index) if index else 0} + {offset})"
                nbytes = f"{position} * {buffer.dtype.itemsize}"
                self.write(f"OUTJAX_PREFETCH({self.pointer(buffer)}, {nbytes});")
            case For():
                self.write(
                    *(
                        f"{type(x)} {self.name(x)} = {self.name(y)};"
                        for x, y in zip(s.carried, s.initial)
                    )
                )
                self.write(*["OUTJAX_PARALLEL"] * s.is_parallel)
                i, start, stop = map(self.name, (s.index, s.start, s.stop))
                self.nested(
                    f"for ({type(s.index)} {i} = {start}; {i} < {stop}; {i}++) {{",
                    s.body,
                    s.carried,
                )
                self._results(s.results, s.carried)
            case While(test, body):
                self.nested("for (;;) {", test, end="")
                self.write(f"    if (!{self.name(test.yields[0])}) break;")
                self.nested("", body)
            case If(condition, on_true, on_false, results):
                self.write(*(f"{type(x)} {self.name(x)};" for x in results))
                has_else = bool(on_false.statements or results)
                self.nested(
                    f"if ({self.name(condition)}) {{", on_true, results, "" if has_else else "}"
                )
                if has_else:
                    self.nested("} else {", on_false, results)
                self._results(results, results)
            case Fail(code):
                self.write(f"return {code};")
            case Call(function, buffers, values):
                arguments = [
                    *self.source.shared(function),
                    *map(self.pointer, buffers),
                    *map(self.name, values),
                ]
                call = f"{self.source.prefix}{function.name}({', '.join(arguments)})"
                fails = function in self.source.failing
                self.write(
                    f"{{ const int code = {call}; if (code) return code; }}"
                    if fails
                    else f"{call};"
                )

    def _results(self, results: Sequence[Value], variables: Sequence[Value]) -> None:
        self.names.update(zip(results, map(self.name, variables)))
        self.write(*(f"(void){self.name(x)};" for x in results if x not in self._used))


def _reads(statement: Statement) -> Iterator[Value]:
    yield from operands_of(statement)
    yield from (x for block in blocks_of(statement) for x in block.yields)


class Source:
    """One program's functions. A function takes the ports and sizes that it or its callees use.

    `weights` gives the expression for each weight's address.
    """

    def __init__(
        self, program: Program, prefix: str, weights: Mapping[Buffer, str], definitions: Definitions
    ) -> None:
        self.program, self.prefix, self.definitions = program, prefix, definitions
        inputs = {x: f"in{n}" for n, x in enumerate(program.inputs)}
        outputs = {x: f"out{n}" for n, x in enumerate(program.outputs)}
        self.buffers = {**weights, **inputs, **outputs}
        self.sizes = {name: f"size{n}" for n, name in enumerate(program.sizes)}
        self.failing = program.failing_functions()
        self._declarations = {
            **{name: f"const void *{name}" for name in inputs.values()},
            **{name: f"void *{name}" for name in outputs.values()},
            **{name: f"{scalar_type(program.index)} {name}" for name in self.sizes.values()},
            "scratch": "char *scratch",
        }
        self._order = {name: n for n, name in enumerate(self._declarations)}
        self._shared: dict[Function, list[str]] = {}

    def is_read_only(self, buffer: Buffer, function: Function) -> bool:
        is_read = buffer.storage is Storage.PARAMETER and buffer not in function.written
        return is_read or buffer.storage in (Storage.INPUT, Storage.WEIGHT)

    def shared(self, function: Function) -> list[str]:
        if function not in self._shared:
            names: set[str | None] = set()
            for s in walk(function.body):
                for buffer in buffers_of(s):
                    names.add(
                        "scratch" if buffer.storage is Storage.SCRATCH else self.buffers.get(buffer)
                    )
                if type(s) is Call:
                    names.update(self.shared(s.function))
                elif type(s) is Value and s.op == "size":
                    names.add(self.sizes[s.attr])
            known = (name for name in names if name in self._order)
            self._shared[function] = sorted(map(str, known), key=self._order.__getitem__)
        return self._shared[function]

    def _function(self, function: Function) -> list[str]:
        writer = Writer(self, function)
        parameters = [
            *(self._declarations[name] for name in self.shared(function)),
            *(
                f"{'const ' * self.is_read_only(x, function)}void *{writer.pointer(x)}"
                for x in function.buffers
            ),
            *(f"{self.definitions.type(x)} {writer.name(x)}" for x in function.values),
        ]
        used = {x for s in walk(function.body) for x in buffers_of(s)} if function.buffers else ()
        writer.write(*(f"(void){writer.pointer(x)};" for x in function.buffers if x not in used))
        writer.block(function.body)
        fails = function in self.failing
        writer.write(*["return 0;"] * fails)
        apart = "OUTJAX_APART " * (function is not self.program.main)
        head = f"static {apart}{'int' if fails else 'void'} {self.prefix}{function.name}"
        return ["", f"{head}({', '.join(parameters) or 'void'})", "{", *writer.lines, "}"]

    def lines(self) -> list[str]:
        """They end with `int {prefix}run(inputs..., outputs..., sizes..., scratch)`."""
        main = self.program.main
        call = f"{self.prefix}{main.name}({', '.join(self.shared(main))})"
        unused = [
            f"    (void){name};" for name in self._declarations if name not in self.shared(main)
        ]
        ending = (
            [f"    return {call};"] if main in self.failing else [f"    {call};", "    return 0;"]
        )
        head = f"static int {self.prefix}run({', '.join(self._declarations.values())})"
        functions = [
            line for function in self.program.functions() for line in self._function(function)
        ]
        return [*functions, "", head, "{", *unused, *ending, "}"]
