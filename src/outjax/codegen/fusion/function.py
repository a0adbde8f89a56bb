"""A whole graph as a plan of kernels between input and output buffers."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from outjax.codegen.arrays import Array, Layout, View
from outjax.codegen.fusion.epilogues import fuse_epilogues
from outjax.codegen.fusion.failures import check_constraints
from outjax.codegen.fusion.region import Context, Region
from outjax.codegen.fusion.table import STORED
from outjax.codegen.kernels import Plan
from outjax.codegen.loops.ir import Buffer, Storage
from outjax.errors import Problem, UnsupportedOpError
from outjax.ir import Graph, Type
from outjax.ir.sizes import surely_le
from outjax.ir.types import is_complex

# Such results are written at the very end, so that they may take an input's place.
_LARGEST_WRITTEN_LAST = 256


def _port(type: Type, storage: Storage) -> tuple[Buffer, list[View]]:
    """A legal graph has two real arrays in place of a complex one."""
    if not is_complex(type.dtype):
        buffer = Buffer(type.dtype, type.size, storage)
        return buffer, [View.of(buffer, type.shape)]
    buffer = Buffer(np.finfo(type.dtype).dtype, 2 * type.size, storage)
    strides = Layout.dense((*type.shape, 2)).strides[:-1]
    return buffer, [View(buffer, buffer.dtype, Layout(type.shape, strides, n)) for n in (0, 1)]


def _grouped(items: Iterable[Any], types: Sequence[Type]) -> list[list[Any]]:
    remaining = iter(items)
    return [[*itertools.islice(remaining, 1 + is_complex(type.dtype))] for type in types]


def _is_small(x: Array) -> bool:
    return surely_le(math.prod(x.shape), _LARGEST_WRITTEN_LAST)


def _reads_input(x: Array) -> bool:
    return any(getattr(view.source, "storage", None) is Storage.INPUT for view in x.views)


def _output(region: Region, values: Sequence[Array], type: Type) -> Buffer:
    """A large result that fills a scratch buffer is written to its final place from the start."""
    first = values[0]
    is_whole = len(values) == 1 and isinstance(first, View) and first.is_whole_buffer
    buffer = first.views[0].buffer if is_whole and not _is_small(first) else None
    if buffer and buffer.storage is Storage.SCRATCH:
        buffer.storage = Storage.OUTPUT
        return buffer
    buffer, targets = _port(type, Storage.OUTPUT)
    for target, value in zip(targets, values):
        region.store(target, value)
    return buffer


def plan_kernels(
    graph: Graph,
    arguments: Sequence[Type],
    results: Sequence[Type],
    constraints: Sequence[str],
    context: Context,
) -> Plan:
    """`graph` is legal, and the types are those that it had before legalisation."""
    for node in graph.outputs:
        if node.dtype not in STORED:
            cause = f"{context.support.name} cannot hold {node.dtype}."
            raise UnsupportedOpError(str(Problem(cause, node.source, "Return a wider dtype.")))
    region = Region(context)
    check_constraints(region, constraints, graph.size_variables)
    inputs = [_port(type, Storage.INPUT) for type in arguments]
    values = region.run(graph, [view for _, views in inputs for view in views])
    values = [region.copy(x) if _is_small(x) and _reads_input(x) else x for x in values]
    outputs = [_output(region, *pair) for pair in zip(_grouped(values, results), results)]
    buffers = [buffer for buffer, _ in inputs]
    steps = fuse_epilogues(region.steps)
    return Plan(steps, buffers, outputs, graph.size_variables)
