"""Values that need no instruction: ops on constants, and identities."""

from collections.abc import Callable
from typing import Any

import numpy as np

from outjax.codegen.loops.ir import Value


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "advance"), np.add),
    **dict.fromkeys(("mul", "scale"), np.multiply),
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "larger": lambda x, y: np.where(x > y, x, y),
    "smaller": lambda x, y: np.where(x < y, x, y),
}
_RIGHT_IDENTITY = {
    **dict.fromkeys(("add", "advance", "sub", "or", "xor", "shl", "shr"), 0),
    **dict.fromkeys(("mul", "scale", "div"), 1),
}
COMMUTATIVE = frozenset(("add", "advance", "mul", "scale", "and", "or", "xor", "eq", "ne"))


def computed(op: str, args: tuple[Value, ...]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _IN_NUMPY[op](*[np.asarray(x.attr) for x in args])


def uniform(x: Value) -> Any:
    """The number in every lane of a constant, or None."""
    return x.attr if x.op == "constant" and x.attr.ndim == 0 else None


def identity(op: str, x: Value, y: Value) -> Value | None:
    """The operand that `x op y` is, where `y` is a constant."""
    if (number := uniform(y)) is None:
        return None
    if x.dtype.kind == "b" and op in ("and", "or"):
        return x if bool(number) == (op == "and") else y
    if op in ("mul", "scale", "and") and not x.is_float and number == 0:
        return y
    # A stored flag that is loaded again.
    if op == "ne" and x.op == "select" and number == 0 and x.width == x.args[0].width:
        flag, on_true, on_false = x.args
        return flag if uniform(on_true) == 1 and uniform(on_false) == 0 else None
    return x if _RIGHT_IDENTITY.get(op) == number else None
