"""Writing one LLVM function as text: registers, branches and loops."""

import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outjax.ir.types import BOOL, F16, F32, F64, I64

_FLOAT_TYPES = {F16: "half", F32: "float", F64: "double"}
_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def element_type(dtype: np.dtype) -> str:
    """A bfloat16 is only ever moved or converted, so it is held as its bits."""
    return "i1" if dtype == BOOL else _FLOAT_TYPES.get(dtype, f"i{8 * dtype.itemsize}")


def register_type(dtype: np.dtype, lanes: int) -> str:
    return element_type(dtype) if lanes == 1 else f"<{lanes} x {element_type(dtype)}>"


def literal(value: Any, dtype: np.dtype) -> str:
    number = np.asarray(value).astype(dtype)
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype in (F32, F64):
        return f"0x{struct.pack('>d', float(number)).hex()}"
    bits = int(number.view(f"i{dtype.itemsize}"))
    return f"0xH{bits & 0xFFFF:04X}" if dtype == F16 else str(bits)


def _operator(on_floats: str, on_integers: str, *, swapped: bool = False) -> Callable[..., Any]:
    def apply(x: "Register", y: Any) -> "Register":
        left, right = (x.like(y), x) if swapped else (x, x.like(y))
        return left.binary(on_floats if x.is_float else on_integers, right)

    return apply


@dataclass(frozen=True)
class Register:
    """A scalar or a vector. Arithmetic on it writes instructions."""

    code: "Code"
    name: str
    dtype: np.dtype
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return register_type(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    def like(self, value: Any) -> "Register":
        """A number as a register of this type. A register stays as it is."""
        if isinstance(value, Register):
            return value
        return self.code.constant(value, self.dtype, self.lanes)

    def derive(self, instruction: str, dtype: np.dtype | None = None) -> "Register":
        return self.code.compute(instruction, self.dtype if dtype is None else dtype, self.lanes)

    def binary(self, opcode: str, other: Any) -> "Register":
        return self.derive(f"{opcode} {self}, {self.like(other).name}")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", swapped=True)
    __truediv__ = _operator("fdiv", "")
    __rtruediv__ = _operator("fdiv", "", swapped=True)
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")

    def __rshift__(self, amount: Any) -> "Register":
        return self.binary("ashr" if self.is_signed else "lshr", amount)

    def __neg__(self) -> "Register":
        return self.derive(f"fneg {self}") if self.is_float else 0 - self

    def compare(self, relation: str, other: Any) -> "Register":
        if self.is_float:
            opcode = f"fcmp {_COMPARISONS[relation]}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.is_signed else "u"
            opcode = f"icmp {sign}{relation}"
        return self.derive(f"{opcode} {self}, {self.like(other).name}", BOOL)

    def __lt__(self, other: Any) -> "Register":
        return self.compare("lt", other)

    def __gt__(self, other: Any) -> "Register":
        return self.like(other).compare("lt", self)

    def unless(self, condition: "Register", other: Any) -> "Register":
        """`other` where the condition holds, and this elsewhere."""
        return self.derive(f"select {condition}, {self.like(other)}, {self}")

    def cast(self, opcode: str, dtype: np.dtype) -> "Register":
        target = register_type(dtype, self.lanes)
        if target == self.type:
            return Register(self.code, self.name, dtype, self.lanes)
        return self.derive(f"{opcode} {self} to {target}", dtype)

    def intrinsic(self, name: str, *others: Any) -> "Register":
        """One of LLVM's functions whose operands and result share a type."""
        element = f"{'f' if self.is_float else 'i'}{8 * self.dtype.itemsize}"
        suffix = element if self.lanes == 1 else f"v{self.lanes}{element}"
        return self.call(f"llvm.{name}.{suffix}", *others)

    def call(self, function: str, *others: Any) -> "Register":
        operands = [self, *map(self.like, others)]
        self.code.declare(f"{self.type} @{function}({', '.join(x.type for x in operands)})")
        return self.derive(f"call {self.type} @{function}({', '.join(map(str, operands))})")

    def lane(self, index: int) -> "Register":
        if self.lanes == 1:
            return self
        return self.code.compute(f"extractelement {self}, i32 {index}", self.dtype)

    def shuffle(self, order: Sequence[int], other: Any = 0) -> "Register":
        """The lanes at these positions in this vector followed by `other`."""
        if len(order) == 1:
            return self.lane(order[0])
        first, second = str(self), str(self.like(other))
        if self.lanes == 1:
            single = f"<1 x {self.type}>"
            first = f"{single} {self.derive(f'bitcast {self} to {single}').name}"
            second = f"{single} <{second}>"
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        return self.code.compute(f"shufflevector {first}, {second}, {mask}", self.dtype, len(order))

    def spread(self, lanes: int) -> "Register":
        """A scalar in every lane."""
        if lanes == 1:
            return self
        if not self.name.startswith("%"):
            return Register(self.code, f"splat ({self})", self.dtype, lanes)
        return self.shuffle([0] * lanes)


class Code:
    """The body of a function. A position in `lines` serves as a point in time."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.loops: list[tuple[int, int]] = []  # first and last lines, inner loops first
        self.work = 0.0  # roughly, the instructions that one call executes
        self._repeats = 1.0
        self._block = "body"
        self._numbers = itertools.count()

    def fresh_name(self) -> str:
        return f"%v{next(self._numbers)}"

    def write(self, line: str) -> None:
        self.lines.append(line)
        self.work += self._repeats

    def declare(self, prototype: str) -> None:
        self.declarations[f"declare {prototype} nounwind memory(none)"] = None

    def compute(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Register:
        name = self.fresh_name()
        self.write(f"{name} = {instruction}")
        return Register(self, name, dtype, lanes)

    def constant(self, value: Any, dtype: np.dtype, lanes: int = 1) -> Register:
        if np.ndim(value) == 0:
            return Register(self, literal(value, dtype), dtype).spread(lanes)
        items = ", ".join(f"{element_type(dtype)} {literal(item, dtype)}" for item in value)
        return Register(self, f"<{items}>", dtype, lanes)

    def vector(self, scalars: Sequence[Register]) -> Register:
        result = scalars[0].spread(len(scalars))
        for lane, scalar in enumerate(scalars[1:], 1):
            result = result.derive(f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _begin(self, label: str, after: str) -> None:
        """End the current block with the branch `after`, and start another."""
        self.lines += [f"br {after}", f"{label}:"]
        self._block = label

    def branch(
        self,
        condition: Register,
        on_true: Callable[[], Sequence[Register]],
        on_false: Callable[[], Sequence[Register]],
    ) -> list[Register]:
        """The registers of whichever side runs."""
        true_label, false_label, end = self._labels(3)
        self._begin(true_label, f"{condition}, label %{true_label}, label %{false_label}")
        trues, true_exit = on_true(), self._block
        self._begin(false_label, f"label %{end}")
        falses, false_exit = on_false(), self._block
        self._begin(end, f"label %{end}")
        return [
            x.derive(f"phi {x.type} [{x.name}, %{true_exit}], [{y.name}, %{false_exit}]")
            for x, y in zip(trues, falses, strict=True)
        ]

    def loop(
        self,
        state: Sequence[Register],
        step: Callable[[list[Register]], tuple[Register, Sequence[Register]]],
        trips: float,
    ) -> list[Register]:
        """Run `step` on the state once, and then again while the flag that it returns holds."""
        entry, (head, end) = self._block, self._labels(2)
        self._begin(head, f"label %{head}")
        first = len(self.lines)
        current = [x.derive("") for x in state]  # phis, written below
        self._repeats *= trips
        again, following = step(current)
        self._repeats /= trips
        for line, (phi, x, y) in enumerate(zip(current, state, following, strict=True), first):
            self.lines[line] += f"phi {phi.type} [{x.name}, %{entry}], [{y.name}, %{self._block}]"
        self._begin(end, f"{again}, label %{head}, label %{end}")
        self.loops.append((first, len(self.lines)))
        return list(following)

    def count(
        self,
        trips: int,
        step: Callable[["Register | int", list[Register]], Sequence[Register] | None],
        state: Sequence[Register] = (),
    ) -> list[Register]:
        """`state = step(index, state)` for each index below `trips`."""
        if trips <= 1:
            return list((step(0, list(state)) or ()) if trips == 1 else state)

        def counted(current: list[Register]) -> tuple[Register, list[Register]]:
            following = step(current[0], current[1:]) or ()
            index = current[0].binary("add nuw nsw", 1)
            return index.compare("ne", trips), [index, *following]

        return self.loop([self.constant(0, I64), *state], counted, trips)[1:]
