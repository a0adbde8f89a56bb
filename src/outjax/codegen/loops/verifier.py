"""Checks that a program is well formed."""

from collections.abc import Sequence

from outjax.codegen.loops.ir import (
    BINARY,
    COMPARISONS,
    REGISTER_DTYPES,
    UNARY,
    Block,
    Buffer,
    Call,
    For,
    If,
    Program,
    Statement,
    Storage,
    Store,
    Value,
    While,
    operands_of,
    register_dtype,
)
from outjax.ir.sizes import surely_le
from outjax.ir.types import BOOL


def _require(holds: object, what: str) -> None:
    if not holds:
        raise TypeError(what)


def _types(values: Sequence[Value]) -> list[tuple]:
    return [(x.dtype, x.lanes, x.width) for x in values]


def _check_access(buffer: Buffer, is_fixed: bool, offset: int, value: Value) -> None:
    _require(value.dtype == register_dtype(buffer.dtype), f"{value.dtype} in {buffer.dtype} memory")
    outside = offset < 0 or surely_le(buffer.size + 1, offset + value.lanes)
    _require(not (is_fixed and outside), f"element {offset} of a buffer of {buffer.size}")


def _check_value(x: Value) -> None:
    _require(x.dtype in REGISTER_DTYPES and x.lanes.bit_count() == 1, f"{x.op} has a bad type")
    if x.op in (*UNARY, *BINARY, "fma"):
        _require(set(_types(x.args)) == set(_types([x])), f"the operands of {x.op} differ from it")
    elif x.op in (*COMPARISONS, "shuffle"):
        _require(len(set(_types(x.args))) == 1, f"the operands of {x.op} differ")
    elif x.op == "select":
        _require(_types(x.args) == [(BOOL, x.lanes, x.width), *_types([x, x])], "a bad select")
    elif x.op == "load":
        _check_access(x.attr[0], not x.args, x.attr[1], x)


def _check_block(block: Block, visible: set[Value], given: Sequence[Value] = ()) -> None:
    own = [*given]
    visible.update(given)

    def check_visible(values: Sequence[Value]) -> None:
        for x in values:
            _require(x.op == "constant" or x in visible, f"{x.op} is used where it is not defined")

    for statement in block.statements:
        check_visible(operands_of(statement))
        defined = _check_statement(statement, visible)
        visible.update(defined)
        own += defined
    check_visible(block.yields)
    visible.difference_update(own)


def _check_statement(s: Statement, visible: set[Value]) -> Sequence[Value]:
    """Gives the values that it defines."""
    match s:
        case Value():
            _check_value(s)
            return [s]
        case Store():
            _require(s.buffer.storage not in (Storage.INPUT, Storage.WEIGHT), "a read-only buffer")
            _check_access(s.buffer, s.index is None, s.offset, s.value)
        case For():
            _check_block(s.body, visible, [s.index, *s.carried])
            sides = s.carried, s.initial, s.body.yields
            _require(all(_types(x) == _types(s.results) for x in sides), "a loop's state changes")
            _require(not (s.is_parallel and s.carried), "a parallel loop has a state")
            return s.results
        case While():
            _check_block(s.test, visible)
            _check_block(s.body, visible)
            _require([x[:2] for x in _types(s.test.yields)] == [(BOOL, 1)], "a loop has no test")
        case If():
            for side in (s.on_true, s.on_false):
                _check_block(side, visible)
                _require(_types(side.yields) == _types(s.results), "the sides of a branch differ")
            return s.results
        case Call(function=function):
            _require(_types(s.values) == _types(function.values), f"a bad call of {function.name}")
            dtypes = ([x.dtype for x in side] for side in (s.buffers, function.buffers))
            _require(next(dtypes) == next(dtypes), f"a bad call of {function.name}")
    return ()


def verify_program(program: Program) -> None:
    """Raise `TypeError` at the first statement that is malformed."""
    for function in program.functions():
        _check_block(function.body, set(), function.values)
