"""How much memory TFLite Micro needs for a file, by the plan that it makes itself.

Tensors that are alive together lie side by side, the largest first, each as low as it fits.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from outjax.targets.tflite.model import Operator, Subgraph, Tensor, all_subgraphs

_ALIGNMENT = 16
# Bytes on a 64-bit machine, which needs more than a microcontroller. Measured, and rounded up.
_FIXED, _EACH_TENSOR, _EACH_PORT, _EACH_OPERATOR, _EACH_CHANNEL = 2048, 24, 128, 208, 8
_PLANNING_EACH_TENSOR = 112
_SPARE = 1.03  # Micro may order equal tensors otherwise
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")


class _Buffer(NamedTuple):
    size: int
    first: int
    last: int


def _bytes(x: Tensor) -> int:
    return -(-x.type.size * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _scratch(operator: Operator) -> int:
    """Integer kernels that sum in 32 bits before they round."""
    sums_first = operator.name in ("MEAN", "SUM", "TRANSPOSE_CONV")
    return 4 * operator.outputs[0].type.size + 64 if sums_first else 0


def _kept(operator: Operator) -> int:
    """What a kernel allocates for good."""
    if operator.name == "BATCH_MATMUL":  # room for both operands, transposed
        return 256 + sum(map(_bytes, operator.operands))
    return _EACH_CHANNEL * operator.outputs[0].shape[-1] if operator.name in _WEIGHTED else 0


def _buffers(subgraph: Subgraph, clock: Iterator[int]) -> Iterator[_Buffer]:
    first = dict.fromkeys(subgraph.inputs, next(clock))
    last = dict(first)
    for operator in subgraph.operators:
        start = next(clock)
        for callee in operator.callees:
            yield from _buffers(callee, clock)
        end = next(clock)
        yield _Buffer(_scratch(operator), start, end)
        first |= dict.fromkeys(operator.outputs, start)
        last |= dict.fromkeys((*operator.operands, *operator.outputs), end)
    last |= dict.fromkeys(subgraph.outputs, next(clock))
    yield from (_Buffer(_bytes(x), first[x], last[x]) for x in first)


def _planned(buffers: list[_Buffer]) -> int:
    placed: list[tuple[int, _Buffer]] = []
    for buffer in sorted(filter(lambda x: x.size, buffers), key=lambda x: -x.size):
        offset = 0
        beside = (x for x in placed if x[1].first <= buffer.last and buffer.first <= x[1].last)
        for start, other in sorted(beside):
            if start - offset >= buffer.size:
                break
            offset = max(offset, start + other.size)
        placed.append((offset, buffer))
    return max((offset + buffer.size for offset, buffer in placed), default=0)


def arena_bytes(entry: Subgraph) -> int:
    subgraphs = all_subgraphs([entry])
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    tensors = sum(
        len({*x.inputs, *(y for op in x.operators for y in (*op.operands, *op.outputs))})
        for x in subgraphs
    )
    planned = _planned(list(_buffers(entry, itertools.count())))
    # The plan is made in the space that it then gives to the tensors.
    head = max(round(planned * _SPARE), _PLANNING_EACH_TENSOR * tensors)
    tail = _FIXED + _EACH_TENSOR * tensors + _EACH_PORT * len([*entry.inputs, *entry.outputs])
    tail += sum(_EACH_OPERATOR + _kept(operator) for operator in operators)
    return -(-(head + tail) // _ALIGNMENT) * _ALIGNMENT
