"""LSTM and GRU cells in a scan, however their gates' products are split or merged."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from outjax import ops
from outjax.ir import Builder, Node, Op, Rewrites
from outjax.ir.sizes import is_static
from outjax.ir.types import is_float
from outjax.passes.matching import constant_of, inverse, real_axes, reshaped, splat
from outjax.passes.simplify.control import Loop

RULES = Rewrites()
_MOST_NODES = 80


def _bare(node: Node) -> Node:
    """Cells work along the last axis, so reshapes that keep it do not matter."""
    while node.op is ops.reshape and node.shape[-1:] == node.inputs[0].shape[-1:]:
        node = node.inputs[0]
    return node


def _columns(node: Node) -> slice | None:
    """What a slice of the last axis alone selects."""
    if node.op is not ops.strided_slice or node.shape[:-1] != node.inputs[0].shape[:-1]:
        return None
    start, stride = node.attrs["starts"][-1], node.attrs["strides"][-1]
    return slice(start, start + node.shape[-1] * stride, stride)


class _Cell:
    """Reads a value as `[x, h, 1] @ matrix`, for the step's input `x` and the state `h`."""

    def __init__(self, x: Node, h: Node) -> None:
        self.x, self.h = x, h
        self.inputs, self.width = x.shape[-1], h.shape[-1]
        self.rows = self.inputs + self.width + 1
        self.affine = functools.cache(self._affine)

    def _placed(self, node: Node, weights: np.ndarray) -> np.ndarray | None:
        """The matrix of `node @ weights`."""
        node = _bare(node)
        if node in (self.x, self.h):
            matrix = np.zeros((self.rows, weights.shape[1]), weights.dtype)
            first = 0 if node is self.x else self.inputs
            matrix[first : first + len(weights)] = weights
            return matrix
        if node.op is not ops.concat or node.attrs["axis"] != node.rank - 1:
            return None
        blocks = np.split(weights, np.cumsum([piece.shape[-1] for piece in node.inputs])[:-1])
        return _total(*map(self._placed, node.inputs, blocks))

    def _offset(self, node: Node, columns: int) -> np.ndarray | None:
        values = constant_of(node)
        if values is None or real_axes(node.shape) not in ([], [node.rank - 1]):
            return None
        matrix = np.zeros((self.rows, columns), values.dtype)
        matrix[-1] = values.reshape(-1)
        return matrix

    def _affine(self, node: Node) -> np.ndarray | None:
        node = _bare(node)
        if node.op is ops.linear and (weights := constant_of(node.inputs[1])) is not None:
            bias = self._offset(node.inputs[2], node.shape[-1])
            return _total(self._placed(node.inputs[0], weights), bias)
        if node.op is ops.add:
            return self.sum_of(node.inputs, node.shape[-1])
        if (columns := _columns(node)) and (whole := self.affine(node.inputs[0])) is not None:
            return whole[:, columns]
        return None

    def sum_of(self, terms: Any, columns: int) -> np.ndarray | None:
        offsets = [self._offset(x, columns) for x in terms]
        return _total(*(self.affine(x) if m is None else m for x, m in zip(terms, offsets)))

    def gate(self, node: Node, op: Op) -> np.ndarray | None:
        """The matrix under an activation, which may have been applied before the split."""
        node = _bare(node)
        if columns := _columns(node):
            whole = self.gate(node.inputs[0], op)
            return None if whole is None else whole[:, columns]
        return self.affine(node.inputs[0]) if node.op is op else None


def _total(*matrices: np.ndarray | None) -> np.ndarray | None:
    known = [matrix for matrix in matrices if matrix is not None]
    fits = len(known) == len(matrices) and len({matrix.shape for matrix in known}) == 1
    return functools.reduce(np.add, known) if fits else None


def _either_way(node: Node, op: Op) -> Iterator[tuple[Node, Node]]:
    node = _bare(node)
    if node.op is op:
        x, y = map(_bare, node.inputs)
        yield from ((x, y), (y, x))


def _lstm_gates(cell: _Cell, c: Node, new_h: Node, new_c: Node) -> list[Any] | None:
    """c' = f·c + i·g and h' = o·tanh(c')."""
    for (o, squashed), (kept, added) in itertools.product(
        _either_way(new_h, ops.mul), _either_way(new_c, ops.add)
    ):
        if squashed.op is not ops.tanh or _bare(squashed.inputs[0]) is not _bare(new_c):
            continue
        for (f, old), (i, g) in itertools.product(
            _either_way(kept, ops.mul), _either_way(added, ops.mul)
        ):
            gates = [*(cell.gate(x, ops.sigmoid) for x in (i, o, f)), cell.gate(g, ops.tanh)]
            if old is c and _total(*gates) is not None:
                return gates
    return None


def _is_complement(node: Node, gate: Node) -> bool:
    return node.op is ops.sub and splat(node.inputs[0]) == 1 and _bare(node.inputs[1]) is gate


def _blends(new_h: Node, h: Node) -> Iterator[tuple[Node, int, Node]]:
    """Readings of h' as z·h + (1 − z)·n: the gate, −1 if it is 1 − z, and the candidate n."""
    for left, right in _either_way(new_h, ops.add):
        for z, other in _either_way(right, ops.mul):
            if other.op is ops.sub:  # left + z·(target − left)
                target, base = map(_bare, other.inputs)
                if base is left and h in (left, target):
                    yield (z, 1, left) if target is h else (z, -1, target)
            for rest, n in _either_way(left, ops.mul) if other is h else ():
                if _is_complement(rest, z) or _is_complement(z, rest):
                    yield (z, 1, n) if _is_complement(rest, z) else (rest, -1, n)


def _terms(node: Node) -> list[Node]:
    node = _bare(node)
    return [term for x in node.inputs for term in _terms(x)] if node.op is ops.add else [node]


def _gru_gates(cell: _Cell, new_h: Node) -> list[Any] | None:
    """The update and reset gates, and both halves of n = tanh(direct + r·recurrent)."""
    for z, sign, n in _blends(new_h, cell.h):
        terms = _terms(n.inputs[0]) if n.op is ops.tanh else []
        for gated in terms:
            others = list(terms)
            others.remove(gated)
            for r, recurrent in _either_way(gated, ops.mul):
                gates = [cell.gate(z, ops.sigmoid), cell.gate(r, ops.sigmoid)]
                halves: list[Any] = [cell.sum_of(others, cell.width), cell.affine(recurrent)]
                if _total(*gates, *halves) is None:
                    continue
                if not halves[0][cell.inputs : -1].any() and not halves[1][: cell.inputs].any():
                    return [gates[0] * np.array(sign, n.dtype), gates[1], *halves]
    return None


@RULES.on(ops.scan)
def _recurrent_layer(b: Builder, node: Node) -> list[Node] | None:
    loop = Loop.of(node)
    count, body = len(loop.carries), loop.body
    if (
        count not in (1, 2)
        or len(loop.sequences) != 1
        or loop.invariants
        or len(body.nodes) > _MOST_NODES
    ):
        return None
    *states, x = body.inputs
    alike = all(s.rank == x.rank > 0 and s.shape[:-1] == x.shape[:-1] for s in states)
    if not alike or not is_float(x.dtype) or not is_static(v.shape[-1] for v in body.inputs):
        return None
    for order in itertools.permutations(range(count)):
        cell, new_h = _Cell(x, states[order[0]]), body.outputs[order[0]]
        if any(y is not new_h for y in body.outputs[count:]):
            continue
        if count == 2:
            gates = _lstm_gates(cell, states[order[1]], new_h, body.outputs[order[1]])
        else:
            gates = _gru_gates(cell, new_h)
        if gates and gates[0].shape[1] == cell.width:
            *last, history = _layer(b, loop, cell, gates, [loop.carries[n] for n in order])
            results = [*(last[n] for n in inverse(order)), *[history] * len(body.outputs[count:])]
            return [reshaped(b, y, type.shape) for y, type in zip(results, node.types)]
    return None


def _layer(b: Builder, loop: Loop, cell: _Cell, gates: list[Any], states: list[Node]) -> list[Node]:
    if len(states) == 2:
        op, matrix = ops.lstm, np.concatenate(gates, axis=1)
        bias = matrix[-1]
    else:
        op, matrix = ops.gru, np.concatenate([*gates[:2], gates[2] + gates[3]], axis=1)
        bias = np.concatenate([g[-1] for g in (*gates[:3], 0 * gates[0], 0 * gates[1], gates[3])])
    [xs], batch = loop.sequences, math.prod(cell.x.shape[:-1])
    forwards = b(ops.reverse, xs, axes=(0,))
    reverse = forwards.depth < xs.depth
    *last, history = b.parts(
        b(
            op,
            reshaped(b, forwards if reverse else xs, (loop.length, batch, cell.inputs)),
            *map(b.constant, (matrix[: cell.inputs], matrix[cell.inputs : -1], bias)),
            *(reshaped(b, state, (batch, cell.width)) for state in states),
            reverse=reverse,
        )
    )
    history = reshaped(b, history, (loop.length, *cell.h.shape))
    return [*last, b(ops.reverse, history, axes=(0,)) if reverse else history]
