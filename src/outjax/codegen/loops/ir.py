"""Values, statements and functions.

A value is assigned once, and is a statement of the block that computes it; constants, parameters
and the values that a loop or branch defines are not. Registers hold 32- and 64-bit numbers, and
masks. Narrower integers widen as they are loaded, and a 16-bit float is its bits.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from outjax.ir import Dim
from outjax.ir.types import BOOL, F32, F64, I32, I64, U32, U64

if TYPE_CHECKING:
    from outjax.codegen.loops.builder import Builder

REGISTER_DTYPES = (F32, F64, I32, I64, U32, U64, BOOL)

# Ops by how many operands they take. All are total: none traps or has an undefined result.
UNARY = ("neg", "abs", "sqrt", "floor", "ceil", "rint", "not")
BINARY = (
    *("add", "sub", "mul", "div", "rem", "and", "or", "xor", "shl", "shr"),
    *("larger", "smaller"),  # `a > b ? a : b` and `a < b ? a : b`, so a NaN gives the second
    *("advance", "scale"),  # the sum and product of indices, which never overflow
)
COMPARISONS = ("eq", "ne", "lt", "le")


class Storage(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    SCRATCH = "scratch"
    WEIGHT = "weight"  # a named global
    PARAMETER = "parameter"  # of a function that serves several calls


@dataclass(eq=False)
class Buffer:
    dtype: np.dtype
    size: Dim  # in elements
    storage: Storage = Storage.SCRATCH
    data: np.ndarray | None = None  # a weight's elements, in any shape
    name: str = ""

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize


def register_dtype(stored: np.dtype) -> np.dtype:
    return stored if stored.itemsize >= 4 else I32 if stored.kind == "i" else U32


def _operator(op: str, *, swapped: bool = False) -> Any:
    def apply(x: "Value", y: Any) -> "Value":
        y = x.like(y)
        return x.builder.apply(op, y, x) if swapped else x.builder.apply(op, x, y)

    return apply


class Value:
    """A scalar, or a vector whose lanes are a power of two. Arithmetic on it builds more values.

    Besides the ops above: `fma`, `select`, `convert`, `bitcast`, `remask`, `any`, `splat`, `build`,
    `extract`, `shuffle`, `library`, `load`, `constant`, `size`, `worker` and `parameter`.
    `apart` tells whether two buffers lie at different addresses. `dot(total, w, x)` adds to each
    lane the four products of its bytes: those of `x` run from -127 to 127, and those of `w` are
    "signed", "unsigned" or "halves", which are below 16.
    """

    __slots__ = ("args", "attr", "builder", "depth", "dtype", "lanes", "op", "width")

    def __init__(
        self,
        builder: "Builder",
        op: str,
        args: tuple["Value", ...],
        attr: Any,
        dtype: np.dtype,
        lanes: int,
        width: int,
    ) -> None:
        self.builder, self.op, self.args, self.attr = builder, op, args, attr
        self.dtype, self.lanes = dtype, lanes
        self.width = width  # bytes in a lane; a mask's are those of what was compared
        self.depth = 0  # of the block that defines it, within its function

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    def like(self, value: Any) -> "Value":
        """A number as a constant of this type. A value stays as it is."""
        if isinstance(value, Value):
            return value
        return self.builder.constant(value, self.dtype, self.lanes, self.width)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Value":
        return self.builder.apply("neg", self) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.builder.apply("abs", self)

    def __invert__(self) -> "Value":
        return self.builder.apply("not", self)


@dataclass(eq=False, slots=True)
class Store:
    """At element `index + offset`. A `load` has `(buffer, offset)` as its attribute."""

    buffer: Buffer
    index: Value | None
    offset: int
    value: Value


@dataclass(eq=False, slots=True)
class Prefetch:
    """A hint, whose place need not lie within the buffer."""

    buffer: Buffer
    index: Value | None
    offset: int


@dataclass(eq=False, slots=True)
class Block:
    statements: list["Statement"] = field(default_factory=list)
    yields: Sequence[Value] = ()


@dataclass(eq=False, slots=True)
class For:
    """`carried` starts as `initial`, takes what the body yields, and ends as `results`."""

    index: Value
    start: Value
    stop: Value
    carried: Sequence[Value]
    initial: Sequence[Value]
    body: Block
    results: Sequence[Value]
    is_parallel: bool = False
    typical_trips: int = 16  # for estimates, where the bounds are not constants


@dataclass(eq=False, slots=True)
class While:
    """Runs `body` for as long as `test` yields true. Its state is in memory."""

    test: Block
    body: Block
    typical_trips: int


@dataclass(eq=False, slots=True)
class If:
    condition: Value
    on_true: Block
    on_false: Block
    results: Sequence[Value]


@dataclass(eq=False, slots=True)
class Fail:
    """Ends the whole program with this code."""

    code: int


@dataclass(eq=False)
class Function:
    """It sees the program's buffers and sizes, and no value of its caller's."""

    name: str
    body: Block
    buffers: Sequence[Buffer] = ()  # parameters
    values: Sequence[Value] = ()  # parameters
    written: Sequence[Buffer] = ()  # those of `buffers` that it stores to
    # Where the scratch buffers that it uses start, if that depends on free sizes.
    offsets: dict[Buffer, Value] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Call:
    function: Function
    buffers: Sequence[Buffer]
    values: Sequence[Value]


Statement: TypeAlias = Value | Store | Prefetch | For | While | If | Fail | Call


@dataclass(eq=False)
class Program:
    """`main` gives 0, or the code of a `Fail`."""

    main: Function
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    sizes: Sequence[str]  # the free ones
    index: np.dtype
    scratch_bytes: Dim = 0
    offsets: dict[Buffer, Dim] = field(default_factory=dict)  # of scratch buffers, in bytes

    def functions(self) -> list[Function]:
        """Each after those that it calls."""
        found: dict[Function, None] = {}

        def visit(function: Function) -> None:
            for statement in walk(function.body):
                if isinstance(statement, Call) and statement.function not in found:
                    visit(statement.function)
            found[function] = None

        visit(self.main)
        return list(found)

    def failing_functions(self) -> set[Function]:
        failing: set[Function] = set()
        for function in self.functions():
            if any(
                type(s) is Fail or (type(s) is Call and s.function in failing)
                for s in walk(function.body)
            ):
                failing.add(function)
        return failing

    def weights(self) -> list[Buffer]:
        used = (x for f in self.functions() for s in walk(f.body) for x in buffers_of(s))
        return [x for x in dict.fromkeys(used) if x.storage is Storage.WEIGHT]


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if type(statement) is For:
        return (statement.body,)
    if type(statement) is While:
        return statement.test, statement.body
    return (statement.on_true, statement.on_false) if type(statement) is If else ()


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, nested ones included. Calls are not followed."""
    for statement in block.statements:
        yield statement
        if type(statement) is not Value:
            for inner in blocks_of(statement):
                yield from walk(inner)


def buffers_of(statement: Statement) -> Sequence[Buffer]:
    if type(statement) is Value:
        return statement.attr[:1] if statement.op == "load" else ()
    if isinstance(statement, Store | Prefetch):
        return (statement.buffer,)
    return statement.buffers if isinstance(statement, Call) else ()


def operands_of(statement: Statement) -> Sequence[Value]:
    """What it reads before any block of its own."""
    match statement:
        case Value():
            return statement.args
        case Store(index=index, value=value):
            return (value,) if index is None else (index, value)
        case Prefetch(index=index):
            return () if index is None else (index,)
        case For():
            return (statement.start, statement.stop, *statement.initial)
        case If():
            return (statement.condition,)
        case Call():
            return statement.values
    return ()
