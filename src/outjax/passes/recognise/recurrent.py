"""LSTM and GRU cells in a scan, however their gates' products are split or merged."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Graph, Node, Op, Rewrites
from outjax.ir.sizes import is_static
from outjax.ir.types import BOOL, is_float
from outjax.passes.matching import constant_of, inverse, real_axes, replaced, reshaped, splat
from outjax.passes.simplify.control import Loop

RULES = Rewrites()
_MOST_NODES = 80


def _bare(node: Node) -> Node:
    """Cells work along the last axis, so reshapes that keep it do not matter."""
    while node.op is ops.reshape and node.shape[-1:] == node.inputs[0].shape[-1:]:
        node = node.inputs[0]
    return node


def _columns(node: Node, axis: int = -1) -> slice | None:
    """What a slice of that axis alone selects."""
    if node.op is not ops.strided_slice:
        return None
    axis, whole = axis % node.rank, node.inputs[0].shape
    if node.shape != replaced(whole, axis, node.shape[axis]):
        return None
    start, stride = node.attrs["starts"][axis], node.attrs["strides"][axis]
    return slice(start, start + node.shape[axis] * stride, stride)


class _Cell:
    """Reads a value as `[x, h, 1] @ matrix`, for the step's input `x` and the state `h`.

    With a `projection`, the loop is given that layer's result, and `x` stands for its input.
    """

    def __init__(self, x: Node, h: Node, projection: Node | None) -> None:
        self.x, self.h, self.projection = x, h, projection
        self.inputs, self.width = (projection.inputs[0] if projection else x).shape[-1], h.shape[-1]
        self.rows = self.inputs + self.width + 1
        self.affine = functools.cache(self._affine)

    def _feature_axis(self, node: Node) -> int:
        """The last. With a batch of one, a vector may lie along any."""
        axes = real_axes(node.shape)
        return axes[0] if len(axes) == 1 and not real_axes(self.h.shape[:-1]) else node.rank - 1

    def _placed(self, node: Node, weights: np.ndarray) -> np.ndarray | None:
        """The matrix of `node @ weights`."""
        node = _bare(node)
        if node is self.x and self.projection:
            return None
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
        if values is None or real_axes(node.shape) not in ([], [self._feature_axis(node)]):
            return None
        matrix = np.zeros((self.rows, columns), values.dtype)
        matrix[-1] = values.reshape(-1)
        return matrix

    def _affine(self, node: Node) -> np.ndarray | None:
        node = _bare(node)
        if node is self.x and self.projection:
            _, kernel, offset = self.projection.inputs
            padded = np.pad(kernel.array, ((0, self.width + 1), (0, 0)))
            return _total(padded, self._offset(offset, node.shape[-1]))
        if node.op is ops.linear and (weights := constant_of(node.inputs[1])) is not None:
            # With a batch of one, the other half of a gate may have become the bias.
            bias = self.sum_of(node.inputs[2:], node.shape[-1])
            return _total(self._placed(node.inputs[0], weights), bias)
        if node.op is ops.add and node.rank:
            return self.sum_of(node.inputs, node.shape[self._feature_axis(node)])
        if node.op not in (ops.reshape, ops.strided_slice) or not node.rank:
            return None
        [source] = node.inputs
        if node.op is ops.reshape:
            widths = {x.shape[self._feature_axis(x)] for x in (node, source) if x.rank}
            return self.affine(source) if widths == {node.size} else None
        columns = _columns(node, self._feature_axis(source))
        return whole[:, columns] if columns and (whole := self.affine(source)) is not None else None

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


def _reset_first_gates(cell: _Cell, new_h: Node) -> list[Any] | None:
    """The update and reset gates, and the matrix of n = tanh([x, r·h, 1] @ matrix)."""
    for z, sign, n in _blends(new_h, cell.h):
        for gated in Graph((), n.inputs).nodes if n.op is ops.tanh else ():
            for r, old in _either_way(gated, ops.mul):
                if old is not cell.h or gated.shape[-1] != cell.width:
                    continue
                candidate = _Cell(cell.x, _bare(gated), cell.projection).gate(n, ops.tanh)
                gates: list[Any] = [cell.gate(z, ops.sigmoid), cell.gate(r, ops.sigmoid), candidate]
                if _total(*gates) is not None:
                    return [gates[0] * np.array(sign, n.dtype), *gates[1:]]
    return None


def _before_projection(b: Builder, xs: Node) -> tuple[Node, Node | None]:
    """A layer that is applied to all steps before the loop, and the sequence without it."""
    if xs.op is ops.linear and xs.inputs[1].op is CONSTANT and not b.is_shared(xs):
        return xs.inputs[0], xs
    last = xs.rank - 1
    keeps_features = (
        (xs.op is ops.transpose and xs.attrs["order"][last] == last)
        or (xs.op is ops.reverse and last not in xs.attrs["axes"])
        or _bare(xs) is not xs
    )
    source, layer = _before_projection(b, xs.inputs[0]) if keeps_features else (xs, None)
    if layer is None:
        return xs, None
    if xs.op is ops.reshape:
        return reshaped(b, source, (*xs.shape[:-1], source.shape[-1])), layer
    return b.remake(xs, source), layer


def _unmasked(new: Node, flag: Node | None) -> tuple[Node, Node | None]:
    """Of `where(flag, x, other)`: the `x`, and the `other` if it is such a select."""
    if flag and (y := _bare(new)).op is ops.select:
        test = y.inputs[0]
        if flag in (test, *test.inputs * (test.op is ops.reshape)) and test.shape[-1:] in (
            (),
            (1,),
        ):
            return _bare(y.inputs[1]), _bare(y.inputs[2])
    return _bare(new), None


@RULES.on(ops.scan)
def _recurrent_layer(b: Builder, node: Node) -> list[Node] | None:
    loop = Loop.of(node)
    count, body = len(loop.carries), loop.body
    steps = dict(zip(body.inputs[count:], loop.sequences))
    flags, items = ([x for x in steps if (x.dtype == BOOL) == kind] for kind in (True, False))
    is_small = len(body.nodes) <= _MOST_NODES and not loop.invariants
    if count not in (1, 2) or len(items) != 1 or len(flags) > 1 or not is_small:
        return None
    states, [x], flag = body.inputs[:count], items, next(iter(flags), None)
    alike = all(s.rank == x.rank > 0 and s.shape[:-1] == x.shape[:-1] for s in states)
    if not alike or not is_float(x.dtype) or not is_static(v.shape[-1] for v in (x, *states)):
        return None
    news, olds = zip(*(_unmasked(y, flag) for y in body.outputs))
    if flag and (olds[:count] != states or flag.size != math.prod(x.shape[:-1])):
        return None
    readings = [(steps[x], None), _before_projection(b, steps[x])]
    for order, (xs, projection) in itertools.product(
        itertools.permutations(range(count)), readings
    ):
        h, new_h = states[order[0]], news[order[0]]
        # A masked step gives the state that it kept, or a number.
        fits = (old is h or (old and splat(old) is not None) for old in olds[count:])
        if any(y is not new_h for y in news[count:]) or (flag and not all(fits)):
            continue
        cell = _Cell(x, h, projection)
        if count == 2:
            gates = _lstm_gates(cell, states[order[1]], new_h, news[order[1]])
        else:
            gates = _gru_gates(cell, new_h) or _reset_first_gates(cell, new_h)
        if not gates or gates[0].shape[1] != cell.width:
            continue
        sequences = [xs, *(steps[flag] for flag in flags)]
        *last, history = _layer(b, sequences, cell, gates, [loop.carries[n] for n in order])
        results = [last[n] for n in inverse(order)]
        for old in olds[count:]:
            if old in (h, None):
                results.append(history)
            else:
                mask = reshaped(b, sequences[1], (*history.shape[:-1], 1))
                results.append(b(ops.select, mask, history, splat(old)))
        return [reshaped(b, y, type.shape) for y, type in zip(results, node.types)]
    return None


def _layer(
    b: Builder, sequences: list[Node], cell: _Cell, gates: list[Any], states: list[Node]
) -> list[Node]:
    """`sequences` are the input and any mask."""
    form = {}
    if len(states) == 2:
        op, matrix = ops.lstm, np.concatenate(gates, axis=1)
        bias = matrix[-1]
    elif len(gates) == 3:
        op, matrix, form = ops.gru, np.concatenate(gates, axis=1), {"reset_first": True}
        bias = np.pad(matrix[-1], (0, matrix.shape[1]))
    else:
        op, matrix = ops.gru, np.concatenate([*gates[:2], gates[2] + gates[3]], axis=1)
        bias = np.concatenate([g[-1] for g in (*gates[:3], 0 * gates[0], 0 * gates[1], gates[3])])
    length, batch = sequences[0].shape[0], math.prod(cell.x.shape[:-1])
    forwards = [b(ops.reverse, xs, axes=(0,)) for xs in sequences]
    reverse = forwards[0].depth < sequences[0].depth
    xs, *masks = forwards if reverse else sequences
    *last, history = b.parts(
        b(
            op,
            reshaped(b, xs, (length, batch, cell.inputs)),
            *map(b.constant, (matrix[: cell.inputs], matrix[cell.inputs : -1], bias)),
            *(reshaped(b, state, (batch, cell.width)) for state in states),
            *(reshaped(b, mask, (length, batch)) for mask in masks),
            reverse=reverse,
            **form,
        )
    )
    history = reshaped(b, history, (length, *cell.h.shape))
    return [*last, b(ops.reverse, history, axes=(0,)) if reverse else history]
