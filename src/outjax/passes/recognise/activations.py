"""Activations: a chain of elementwise ops is one when its formula equals a known spelling's."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Op, Rewrites
from outjax.ir.types import is_float
from outjax.passes.matching import splat
from outjax.passes.recognise.formulas import Formula, TooComplex

RULES = Rewrites()
_LONGEST_CHAIN = 12
_DIGITS_BY_DTYPE = {"bfloat16": 2, "float16": 3, "float32": 6}


def _relu(x: Formula) -> Formula:
    return x.extreme("max", 0)


def _sigmoid(x: Formula) -> Formula:
    return ((-x).call("exp") + 1).call("reciprocal")


def _relu6(x: Formula) -> Formula:
    return _relu(x).extreme("min", 6)


def _softplus(x: Formula) -> Formula:
    return _relu(x) + ((-x.call("abs")).call("exp") + 1).call("log")


def _gelu(x: Formula, approximate: bool) -> Formula:
    if approximate:
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).odd("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).odd("erf") + 1)


def _unit_ramp(x: Formula) -> Formula:
    return _relu(x / 6 + 0.5).extreme("min", 1)


def _elu(x: Formula, alpha: float, negative_part: Formula) -> Formula:
    return x.if_positive(x, (negative_part.call("exp") - 1) * alpha)


# The first spelling of each op is also what it means inside a longer chain. Spellings that
# overflow where the op does not, such as log(1 + exp(x)), are left out on purpose; so is
# where(x > 0, x, 0), which hides a NaN.
_SPELLINGS: dict[Op, list[Callable[..., Formula]]] = {
    ops.relu: [_relu],
    ops.relu6: [_relu6, lambda x: _relu(x.extreme("min", 6))],
    ops.sigmoid: [_sigmoid],
    ops.silu: [lambda x: x * _sigmoid(x)],
    ops.softplus: [_softplus],
    ops.mish: [lambda x: x * _softplus(x).odd("tanh")],
    ops.hard_sigmoid: [lambda x: _relu6(x + 3) / 6, _unit_ramp],
    ops.hard_swish: [lambda x: x * _relu6(x + 3) / 6, lambda x: x * _unit_ramp(x)],
    ops.gelu: [_gelu],
    ops.leaky_relu: [
        lambda x, slope: x.if_positive(x, x * slope),
        lambda x, slope: x.extreme("max" if slope < 1 else "min", x * slope),
        lambda x, slope: _relu(x) + x.extreme("min", 0) * slope,
    ],
    ops.elu: [
        lambda x, alpha: _elu(x, alpha, x.if_positive(0, x)),
        lambda x, alpha: _elu(x, alpha, x.extreme("min", 0)),
        lambda x, alpha: _elu(x, alpha, x),
    ],
}


def _select(test: Any, then: Formula, otherwise: Formula) -> Formula:
    return otherwise if test is None else test.if_positive(then, otherwise)


def _whole_power(x: Formula, exponent: Formula) -> Formula:
    count = exponent.terms.get(frozenset()) if len(exponent.terms) == 1 else None
    if count not in (3, 4):
        raise TooComplex
    return x * x * x * (x if count == 4 else 1)


def _is_nan(x: Formula, y: Formula) -> None:
    """`x != x`, as in `logaddexp`: false for every number. `_keeps_nan` has the other case."""
    variable = Formula.variable(x.digits)
    if x is not y or x.key not in (variable.key, (-variable).key):
        raise TooComplex


_MEANINGS: dict[Op, Callable[..., Any]] = {
    ops.add: Formula.__add__,
    ops.sub: Formula.__sub__,
    ops.mul: Formula.__mul__,
    ops.div: Formula.__truediv__,
    ops.neg: Formula.__neg__,
    ops.power: _whole_power,
    ops.maximum: lambda x, y: x.extreme("max", y),
    ops.minimum: lambda x, y: x.extreme("min", y),
    ops.absolute: lambda x: x.call("abs"),
    ops.exp: lambda x: x.call("exp"),
    ops.expm1: lambda x: x.call("exp") - 1,
    ops.log: lambda x: x.call("log"),
    ops.log1p: lambda x: (x + 1).call("log"),
    ops.tanh: lambda x: x.odd("tanh"),
    ops.erf: lambda x: x.odd("erf"),
    ops.erfc: lambda x: -x.odd("erf") + 1,
    ops.lt: lambda x, y: y - x,
    ops.le: lambda x, y: y - x,
    ops.ne: _is_nan,
    ops.select: _select,
    **{op: spellings[0] for op, spellings in _SPELLINGS.items()},
}
_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.div, ops.neg)
_PARAMETERS = {ops.leaky_relu: "slope", ops.elu: "alpha"}
# A step is an op, its operands (an earlier step's number, or a wrapped constant) and attributes.
Chain = tuple[tuple[Op, tuple[int | tuple[float], ...], tuple], ...]


def _as_chain(nodes: list[Node]) -> Chain:
    numbers = {node: n for n, node in enumerate(nodes)}

    def operand(x: Node) -> int | tuple[float]:
        return numbers[x] if x in numbers else (float(splat(x)),)

    return tuple((x.op, tuple(map(operand, x.inputs)), tuple(x.attrs.items())) for x in nodes[1:])


def _chains(root: Node) -> Iterator[tuple[Node, Chain]]:
    """Each node that `root` is a nonlinear function of alone, nearest first, with that function."""
    frontier = {root: None}
    inside: list[Node] = []
    while len(inside) < _LONGEST_CHAIN and len(frontier) <= 4:
        node = max(frontier, key=lambda x: x.depth)
        if node.op not in _MEANINGS or any(x.op is CONSTANT and x.rank for x in node.inputs):
            return
        # Flags and integers have no place in a formula, except as the test of a select.
        if not all(is_float(x.dtype) for x in node.data_inputs):
            return
        del frontier[node]
        inside.append(node)
        frontier |= dict.fromkeys(x for x in node.inputs if x.op is not CONSTANT)
        [source, *others] = frontier or [root]
        if not others and source.type == root.type and any(x.op not in _ARITHMETIC for x in inside):
            yield source, _as_chain([source, *reversed(inside)])
        if not frontier:
            return


@functools.lru_cache(maxsize=256)
def _spelled(op: Op, attrs: tuple, digits: int) -> list[Any]:
    return [spelling(Formula.variable(digits), **dict(attrs)).key for spelling in _SPELLINGS[op]]


def _keeps_nan(chain: Chain) -> bool:
    """Whether the chain gives NaN for NaN, as every activation does and a user's guard does not."""
    is_nan = [True]  # of a comparison, this holds its outcome instead; None if that is unknown
    for op, operands, _ in chain:
        flags = [isinstance(y, int) and is_nan[y] for y in operands]
        if op is ops.select:
            test, on_true, on_false = flags
            is_nan.append(on_true and on_false if test is None else on_true if test else on_false)
        elif op in (ops.ne, ops.lt, ops.le):
            is_nan.append(op is ops.ne if any(flags) else None)  # type: ignore[arg-type]
        else:
            is_nan.append(any(flags))
    return is_nan[-1]


@functools.lru_cache(maxsize=4096)
def _identify(chain: Chain, digits: int) -> tuple[Op, tuple] | None:
    if not _keeps_nan(chain):
        return None
    x = Formula.variable(digits)
    values, constants = [x], [1.0]
    try:
        for op, operands, attrs in chain:
            constants += [y[0] for y in operands if isinstance(y, tuple)]
            arguments = [x.lift(y[0]) if isinstance(y, tuple) else values[y] for y in operands]
            values.append(_MEANINGS[op](*arguments, **dict(attrs)))
    except TooComplex:
        return None
    key = values[-1].key
    for op in _SPELLINGS:
        choices: list[tuple] = [()]
        if op is ops.gelu:
            choices = [(("approximate", flag),) for flag in (True, False)]
        elif op in _PARAMETERS:
            choices = [((_PARAMETERS[op], c),) for c in constants if 0 < c < math.inf]
        for attrs in choices:
            if key in _spelled(op, attrs, digits):
                return op, attrs
    return None


@RULES.on(ops.add, ops.mul, ops.div, ops.maximum, ops.minimum, ops.select)
def _activation(b: Builder, node: Node) -> Node | None:
    if is_float(node.dtype):
        for x, chain in _chains(node):
            if found := _identify(chain, _DIGITS_BY_DTYPE.get(node.dtype.name, 14)):
                return b(found[0], x, **dict(found[1]))
    return None
