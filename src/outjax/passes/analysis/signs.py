"""Whether the arbitrary signs of eigenvectors and singular vectors reach a program's results.

Each vector gets a random label, and each element carries the xor of the labels of the vectors
whose sign flips its own. A sum of elements with different labels depends on them in another way.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, PART, Graph, Node, Trait
from outjax.passes.matching import constant_of

DETERMINANT = "det"  # a call that the graph should hold as a composite

_STEADY, _ZERO, _MIXED = 0, -1, -2  # zero goes with any label
_MOST_LABELS = 1 << 24
_ODD = (ops.neg, ops.sign, ops.sin, ops.tan, ops.tanh, ops.asin, ops.atan, ops.sinh, ops.erf)
_EVEN = (ops.absolute, ops.cos, ops.cosh, ops.is_finite)

Labels = np.ndarray


def _product(x: Labels, y: Labels) -> Labels:
    special = np.where((x == _ZERO) | (y == _ZERO), _ZERO, _MIXED)
    return np.where((x < 0) | (y < 0), special, x ^ y)


def _sum(x: Labels, y: Labels) -> Labels:
    return np.where(x == _ZERO, y, np.where((y == _ZERO) | (x == y), x, _MIXED))


def _summed(x: Labels, axes: Sequence[int]) -> Labels:
    highest = x.max(tuple(axes), keepdims=True, initial=_ZERO)
    agree = ((x == highest) | (x == _ZERO)).all(tuple(axes), keepdims=True)
    return np.where(agree, highest, _MIXED)


def _is_steady(x: Labels) -> Labels:
    return (x == _STEADY) | (x == _ZERO)


def _unsigned(x: Labels) -> Labels:
    return np.where(x == _MIXED, _MIXED, _STEADY)


def _contracted(spec: str, x: Labels, y: Labels) -> Labels:
    *terms, result = spec.replace("->", ",").split(",")
    names = "".join(dict.fromkeys(result + "".join(terms)))
    spread = []
    for term, labels in zip(terms, (x, y)):
        ordered = np.einsum(f"{term}->{''.join(n for n in names if n in term)}", labels)
        spread.append(np.expand_dims(ordered, [at for at, n in enumerate(names) if n not in term]))
    if np.broadcast(*spread).size > _MOST_LABELS:
        return np.array(_MIXED)
    total = _summed(_product(*spread), range(len(result), len(names)))
    return total.reshape(total.shape[: len(result)])


def _determinant(x: Labels) -> Labels:
    """It follows the signs of whole rows and whole columns."""
    by_lines = x == x[..., :1] ^ x[..., :1, :] ^ x[..., :1, :1]
    diagonal = np.bitwise_xor.reduce(np.diagonal(x, 0, -2, -1), -1)
    return np.where((by_lines & (x >= 0)).all((-2, -1)), diagonal, _MIXED)


def _is_zero(node: Node) -> bool:
    return (value := constant_of(node)) is not None and not value.any()


class _Analysis:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._labels: dict[Node, list[Labels]] = {}

    def run(self, graph: Graph, arguments: Sequence[Labels] = ()) -> list[Labels]:
        for x, labels in zip(graph.inputs, arguments or [np.array(_STEADY)] * len(graph.inputs)):
            self._labels[x] = [np.broadcast_to(labels, x.shape)]
        for node in graph.nodes:
            operands = [self._labels[x][0] for x in node.inputs]
            found = self._of(node, *operands)
            if found is None:
                inside = (y for region in node.regions.values() for y in self.run(region))
                is_steady = all(_is_steady(x).all() for x in (*operands, *inside))
                found = np.array(_STEADY if is_steady else _MIXED)
            each = found if isinstance(found, list) else [found] * len(node.types)
            self._labels[node] = [np.broadcast_to(x, t.shape) for x, t in zip(each, node.types)]
        return [self._labels[y][0] for y in graph.outputs]

    def _vectors(self, node: Node) -> list[Labels]:
        """Those of complex matrices have a phase, and several spare ones any basis."""
        *batch, rows, columns = node.inputs[0].shape
        labels = self._random.integers(1, 1 << 62, (*batch, 1, max(rows, columns)))
        if node.inputs[0].dtype.kind == "c":
            labels[...] = _MIXED
        elif abs(rows - columns) > 1:
            labels[..., min(rows, columns) :] = _MIXED
        found, matrices = [], 0
        for type in node.types:
            if len(type.shape) < node.inputs[0].rank:
                found.append(np.array(_STEADY))
            elif matrices := matrices + 1:
                by_rows = labels.swapaxes(-1, -2)[..., : type.shape[-2], :]
                found.append(labels[..., : type.shape[-1]] if matrices == 1 else by_rows)
        return found

    def _selected(self, node: Node, condition: Labels, x: Labels, y: Labels) -> Labels:
        test, on_true, on_false = node.inputs
        if (fixed := constant_of(test)) is not None:
            return np.where(fixed, x, y)
        while test.op is ops.broadcast and test.inputs[0].rank in (0, test.rank):
            test = test.inputs[0]
        is_flip = any(
            a.op is ops.neg and a.inputs[0] is b
            for a, b in ((on_true, on_false), (on_false, on_true))
        )
        if is_flip and test.op in (ops.lt, ops.le) and any(map(_is_zero, test.inputs)):
            return _product(_sum(*(self._labels[side][0] for side in test.inputs)), x)
        return np.where(_is_steady(condition), _sum(x, y), _MIXED)

    def _of(self, node: Node, *x: Labels) -> Labels | list[Labels] | None:
        op, attrs = node.op, node.attrs
        if op is PART:
            return self._labels[node.inputs[0]][attrs["index"]]
        if sum(type.size for type in node.types) > _MOST_LABELS and not _gives_vectors(node):
            return None
        if op is CONSTANT:
            return np.where(node.array == 0, _ZERO, _STEADY)
        if _gives_vectors(node):
            return self._vectors(node) if _is_steady(x[0]).all() else None
        if op is ops.mul:
            return _product(*x)
        if op is ops.div and node.dtype.kind == "f":
            return _product(x[0], np.where(x[1] == _ZERO, _STEADY, x[1]))
        if op in (ops.add, ops.sub):
            return _sum(*x)
        if op in _ODD or op is ops.broadcast or (op is ops.convert and node.dtype.kind == "f"):
            return x[0]
        if op in _EVEN or op in (ops.eq, ops.ne):
            return _unsigned(functools.reduce(_sum, x))
        if op is ops.select:
            return self._selected(node, *x)
        if op.has(Trait.ELEMENTWISE):
            return np.where(functools.reduce(np.logical_and, map(_is_steady, x)), _STEADY, _MIXED)
        if op is ops.reduce_sum:
            return _summed(x[0], attrs["axes"])
        if op is ops.einsum:
            return _contracted(attrs["spec"], *x)
        if op is ops.composite:
            body = attrs["body"]
            is_determinant = attrs["name"] == DETERMINANT and len(x) == len(node.types) == 1
            if is_determinant and node.types[0].shape == x[0].shape[:-2] and x[0].size:
                return _determinant(np.where(_is_steady(x[0]).all(), _STEADY, x[0]))
            return self.run(body, x)
        if op is ops.cond and _is_steady(x[0]).all():
            return [*map(_sum, *(self.run(side, x[1:]) for side in node.regions.values()))]
        return self._moved(node, x) if op.has(Trait.MOVES_DATA) or op is ops.scatter_rows else None

    def _moved(self, node: Node, labels: Sequence[Labels]) -> Labels | None:
        given: list[Any] = [
            constant_of(x) if n in node.op.controls else own
            for n, (x, own) in enumerate(zip(node.inputs, labels))
        ]
        if any(x is None for x in given):
            return None
        if node.op is ops.dynamic_update_slice:
            result, (_, update, *starts) = labels[0].copy(), given
            result[tuple(slice(n, n + size) for n, size in zip(starts, update.shape))] = update
            return result
        if node.op is ops.scatter_rows and node.attrs["combine"] in ("add", "set"):
            result, rows = labels[0].copy(), given[1].ravel()
            updates = np.broadcast_to(labels[2], (*given[1].shape, *node.shape[1:]))
            for row, update in zip(rows, updates.reshape(len(rows), *node.shape[1:])):
                result[row] = _sum(result[row], update)
            return result
        return node.op.fold(*given, **node.attrs) if node.op.fold else None


def _gives_vectors(node: Node) -> bool:
    return node.op.name in ("eigh", "svd") and len(node.types) > 1


def decompositions(graph: Graph) -> list[Node]:
    """Those whose vectors are read."""
    parts = (x for x in graph.walk() if x.op is PART and _gives_vectors(x.inputs[0]))
    return [x.inputs[0] for x in parts if x.rank == x.inputs[0].inputs[0].rank]


def depends_on_signs(graph: Graph) -> bool:
    """Of a simplified graph with fixed sizes. True if in doubt."""
    return not all(_is_steady(labels).all() for labels in _Analysis().run(graph))
