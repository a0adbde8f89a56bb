"""The loop IR as text."""

from collections.abc import Iterator, Sequence

from outjax.codegen.loops.ir import (
    Block,
    Buffer,
    Call,
    Fail,
    For,
    If,
    Prefetch,
    Program,
    Store,
    Value,
    While,
)
from outjax.ir.types import dtype_name


class _Printer:
    def __init__(self, program: Program) -> None:
        self._offsets = program.offsets
        self._names: dict[Value | Buffer, str] = {}

    def name(self, x: Value | Buffer) -> str:
        if isinstance(x, Buffer):
            where = f"@{self._offsets[x]}" if x in self._offsets else ""
            return self._names.setdefault(x, x.name or f"b{len(self._names)}{where}")
        if x.op == "constant":
            return str(x.attr.tolist())
        return self._names.setdefault(x, f"%{len(self._names)}")

    def names(self, values: Sequence[Value | Buffer]) -> str:
        return ", ".join(map(self.name, values))

    def place(self, buffer: Buffer, index: Sequence[Value | None], offset: int) -> str:
        return f"{self.name(buffer)}[{''.join(f'{self.name(x)} + ' for x in index if x)}{offset}]"

    def value(self, x: Value) -> str:
        type = dtype_name(x.dtype) + f"x{x.lanes}" * (x.lanes > 1)
        if x.op == "load":
            return f"{self.name(x)}: {type} = {self.place(x.attr[0], x.args, x.attr[1])}"
        operands = [*map(self.name, x.args), *([] if x.attr is None else [str(x.attr)])]
        return f"{self.name(x)}: {type} = {x.op}({', '.join(operands)})"

    def block(self, block: Block) -> Iterator[str]:
        for statement in block.statements:
            yield from (f"  {line}" for line in self._statement(statement))
        if block.yields:
            yield f"  yield {self.names(block.yields)}"

    def _statement(self, s: object) -> Iterator[str]:
        results = f"{self.names(s.results)} = " if isinstance(s, For | If) and s.results else ""
        match s:
            case Value():
                yield self.value(s)
            case Store():
                yield f"{self.place(s.buffer, [s.index], s.offset)} = {self.name(s.value)}"
            case Prefetch():
                yield f"prefetch {self.place(s.buffer, [s.index], s.offset)}"
            case For():
                state = f" with {self.names(s.carried)} = {self.names(s.initial)}" * bool(s.carried)
                loop = f"for {self.name(s.index)} in range({self.names([s.start, s.stop])})"
                yield f"{results}{'parallel ' * s.is_parallel}{loop}{state}:"
                yield from self.block(s.body)
            case While():
                yield from ("while:", *self.block(s.test), "do:", *self.block(s.body))
            case If():
                yield f"{results}if {self.name(s.condition)}:"
                yield from (*self.block(s.on_true), "else:", *self.block(s.on_false))
            case Call():
                yield f"{s.function.name}({self.names([*s.buffers, *s.values])})"
            case Fail():
                yield f"fail {s.code}"


def format_program(program: Program) -> str:
    printer = _Printer(program)
    lines = [f"scratch: {program.scratch_bytes} bytes"]
    for function in program.functions():
        lines += ["", f"{function.name}({printer.names([*function.buffers, *function.values])}):"]
        lines += printer.block(function.body)
    return "\n".join(lines)
