"""The loop IR as a WebAssembly module, with 128-bit SIMD.

Memory holds a table, the constants and weights, scratch, and then whatever the caller likes. The
table has 32 bits for the address of each input and output, and for each free size. A program
exports `i32 NAME.run()`, which gives 0 or a failure's code, and `f64 NAME.end(f64 sizes...)`, where
its scratch ends. That starts at the global `scratch`. Functions of the C library are imported from
"math", for doubles.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from outjax.codegen.loops.ir import Buffer, Function, Program, Storage, Value, buffers_of, walk
from outjax.codegen.loops.memory import ALIGNMENT, aligned
from outjax.codegen.render.wasm.encoding import (
    TYPES,
    VECTOR_BYTES,
    function_type,
    i32,
    literal,
    op,
    sized,
    unsigned,
    vector,
)
from outjax.codegen.render.wasm.function import parameter_types, read_values, render_function
from outjax.codegen.render.wasm.values import constant_parts
from outjax.files.storage import byte_chunks
from outjax.ir import sizes

_HEADER = b"\0asm\1\0\0\0"
_TYPE, _IMPORT, _FUNCTION, _MEMORY, _GLOBAL, _EXPORT, _CODE, _DATA = 1, 2, 3, 5, 6, 7, 10, 11
_OF_FUNCTION, _OF_MEMORY, _OF_GLOBAL = b"\0", b"\2", b"\3"
_SLOT_BYTES = 4
_PAGE_BYTES = 1 << 16


class Module(NamedTuple):
    """`code` is a module by itself. With `data_section()` after it, it fills its own memory."""

    code: bytes
    data: Mapping[int, np.ndarray]  # by address, in order
    data_start: int
    data_end: int

    def data_section(self) -> Iterator[bytes | memoryview]:
        """It ends with the bytes from `data_start` to `data_end`."""
        length, reached = self.data_end - self.data_start, self.data_start
        head = vector([b"\0" + i32(self.data_start) + op("end") + unsigned(length)])
        yield bytes([_DATA]) + unsigned(len(head) + length) + head
        for address, array in self.data.items():
            yield bytes(address - reached)
            yield from byte_chunks(array)
            reached = address + array.nbytes


def _ports(program: Program) -> list[Buffer | str]:
    return [*program.inputs, *program.outputs, *program.sizes]


class _Linker:
    def __init__(self, programs: list[Program]) -> None:
        self.functions = [function for program in programs for function in program.functions()]
        self.failing = set[Function]().union(*map(Program.failing_functions, programs))
        self.slots: dict[Buffer | str, int] = {}
        statements = [s for function in self.functions for s in walk(function.body)]
        called = (s for s in statements if type(s) is Value and s.op == "library")
        self.imports = {x.attr: len(x.args) for x in called}
        self._numbers = {x: n for n, x in enumerate([*self.imports, *self.functions])}

        self.data: dict[int, np.ndarray] = {}
        self.data_start = self.data_end = _SLOT_BYTES * max(len(_ports(x)) for x in programs)
        read = (x for function in self.functions for x in read_values(function))
        constants = dict.fromkeys(x for x in read if x.op == "constant" and x.lanes > 1)
        parts = dict.fromkeys(part for x in constants for part in constant_parts(x) if any(part))
        self._pool = {part: self._place(np.frombuffer(part, np.uint8)) for part in parts}
        buffers = dict.fromkeys(x for s in statements for x in buffers_of(s))
        self.addresses = {x: self._place(x.data) for x in buffers if x.storage is Storage.WEIGHT}
        self.scratch = aligned(self.data_end)
        for buffer, offset in (entry for x in programs for entry in x.offsets.items()):
            if not sizes.is_symbolic(offset):
                self.addresses[buffer] = self.scratch + offset

    def _place(self, array: Any) -> int:
        address = aligned(self.data_end, ALIGNMENT if array.nbytes >= ALIGNMENT else VECTOR_BYTES)
        self.data[address], self.data_end = array, address + array.nbytes
        return address

    def constant(self, data: bytes) -> bytes:
        """One load, where V8 would put `v128.const` together from two halves at each use."""
        if data in self._pool:
            return i32(0) + op("v128.load", 4, self._pool[data])
        return op("v128.const") + data

    def call(self, function: Function) -> bytes:
        return op("call", self._numbers[function])

    def library(self, name: str) -> bytes:
        return op("call", self._numbers[name])


def _double(x: bytes | int) -> bytes:
    return x if isinstance(x, bytes) else literal(np.float64(x))


def _size_arithmetic(name: str, left: bytes | int, right: bytes | int) -> bytes:
    """In doubles, so that sizes too large for memory do not wrap round to small ones."""
    if name == "floordiv":
        return _size_arithmetic("div", left, right) + op("f64.floor")
    if name == "mod":
        whole = _size_arithmetic("mul", _size_arithmetic("floordiv", left, right), right)
        return _size_arithmetic("sub", left, whole)
    return _double(left) + _double(right) + op(f"f64.{name}")


def _section(kind: int, entries: Any) -> bytes:
    return bytes([kind]) + sized(vector(entries))


def render_wasm(programs: Mapping[str, Program]) -> Module:
    """Programs that one `Generator` planned share their weights."""
    linker = _Linker([*programs.values()])
    types = [function_type(["f64"] * arity, ["f64"]) for arity in linker.imports.values()]
    bodies, exports = [], {"memory": _OF_MEMORY + unsigned(0), "scratch": _OF_GLOBAL + unsigned(0)}
    for name, program in programs.items():
        linker.slots = {port: n * _SLOT_BYTES for n, port in enumerate(_ports(program))}
        for function in program.functions():
            gives_code = function is program.main or function in linker.failing
            types.append(function_type(parameter_types(function), ["i32"] * gives_code))
            bodies.append(render_function(linker, function, gives_code=gives_code))
        exports[f"{name}.run"] = _OF_FUNCTION + unsigned(len(types) - 1)
    for name, program in programs.items():
        variables = {size: op("local.get", n) for n, size in enumerate(program.sizes)}
        end = sizes.compute(linker.scratch + program.scratch_bytes, variables, _size_arithmetic)
        exports[f"{name}.end"] = _OF_FUNCTION + unsigned(len(types))
        types.append(function_type(["f64"] * len(variables), ["f64"]))
        bodies.append(vector([]) + _double(end) + op("end"))

    numbers = {type: unsigned(n) for n, type in enumerate(dict.fromkeys(types))}
    imports = (
        sized(b"math") + sized(name.encode()) + _OF_FUNCTION + numbers[type]
        for name, type in zip(linker.imports, types)
    )
    sections = (
        _section(_TYPE, numbers),
        _section(_IMPORT, imports),
        _section(_FUNCTION, (numbers[type] for type in types[len(linker.imports) :])),
        _section(_MEMORY, [b"\0" + unsigned(linker.scratch // _PAGE_BYTES + 1)]),
        _section(_GLOBAL, [TYPES["i32"] + b"\0" + i32(linker.scratch) + op("end")]),
        _section(_EXPORT, (sized(name.encode()) + what for name, what in exports.items())),
        _section(_CODE, map(sized, bodies)),
    )
    return Module(b"".join([_HEADER, *sections]), linker.data, linker.data_start, linker.data_end)
