"""Computing an op in another dtype, with the same wrap-around and rounding."""

from collections.abc import Callable, Iterator

import numpy as np

from outjax import ops
from outjax.ir import Builder, Node, Trait
from outjax.ir.types import BOOL, F32, I32, I64, U8, U32, U64, is_float, is_integer

Strategy = Callable[[Builder, Node], list[Node]]
_ORDERING = (
    *(ops.lt, ops.le, ops.maximum, ops.minimum, ops.reduce_max, ops.reduce_min),
    *(ops.argmax, ops.argmin, ops.ordered_top_k),
)
_NATURAL_SIGN = {ops.shift_right_logical: "u", ops.shift_right_arithmetic: "i"}


def _cast(b: Builder, x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype:
        return x
    return b(ops.ne, x, 0) if dtype == BOOL else b(ops.convert, x, dtype=dtype)


def _computed_in(*route: np.dtype, offset: int = 0) -> Strategy:
    """Data goes through each dtype of the route in turn, and is then shifted by `offset`."""

    def strategy(b: Builder, node: Node) -> list[Node]:
        def there(x: Node) -> Node:
            for dtype in route:
                x = _cast(b, x, dtype)
            return b(ops.add, x, offset) if offset else x

        def back(y: Node, dtype: np.dtype) -> Node:
            return _cast(b, b(ops.add, y, offset) if offset and y.dtype != dtype else y, dtype)

        inputs = [
            there(x) if x.dtype == node.data_dtype and n not in node.op.controls else x
            for n, x in enumerate(node.inputs)
        ]
        results = b.parts(b.remake(node, *inputs))
        return [back(y, type.dtype) for y, type in zip(results, node.types)]

    return strategy


def can_retype(node: Node) -> bool:
    fixed = node.op in (ops.convert, ops.to_integer, ops.refused) or node.regions
    return bool(node.data_inputs) and not fixed


def is_low_precision(node: Node) -> bool:
    narrow = is_float(node.data_dtype) and node.data_dtype.itemsize < 4
    return narrow and can_retype(node) and not node.op.has(Trait.BIT_LEVEL)


in_float32 = _computed_in(F32)


def integer_strategies(node: Node) -> Iterator[Strategy]:
    """Other dtypes in which an op on integers or booleans is exact, the cheapest first."""
    op, dtype = node.op, node.data_dtype
    if not can_retype(node) or not (is_integer(dtype) or dtype == BOOL):
        return
    if dtype == BOOL:
        if op is not ops.bit_not:
            yield from map(_computed_in, (U8, I32, F32))
        return
    signed, unsigned = (np.dtype(f"{kind}{dtype.itemsize}") for kind in "iu")
    combine = node.attrs.get("combine")
    agnostic = op.has(Trait.SIGN_AGNOSTIC | Trait.MOVES_DATA) or combine in (
        "set",
        "add",
        "multiply",
    )
    if agnostic and dtype.kind in "iu":
        yield _computed_in(unsigned if dtype == signed else signed)
    natural = np.dtype(f"{_NATURAL_SIGN[op]}{dtype.itemsize}") if op in _NATURAL_SIGN else dtype
    if op.has(Trait.BIT_LEVEL) and op not in _NATURAL_SIGN:
        return
    if dtype.itemsize >= 4 and dtype == unsigned and (op in _ORDERING or combine in ("min", "max")):
        # Adding half the range maps the order of unsigned integers onto that of signed ones.
        yield _computed_in(signed, offset=np.iinfo(signed).min)
    for wider in (I32, U32, I64, U64):
        if wider.itemsize > dtype.itemsize and (agnostic or wider.kind == "i" or dtype == unsigned):
            yield _computed_in(natural, wider)
