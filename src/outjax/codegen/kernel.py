"""A whole graph as one function, `void kernel(table, scratch)`."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outjax import ops
from outjax.codegen import control, loops, reductions
from outjax.codegen.arrays import Array, Layout, Leaf
from outjax.codegen.assembly import Code
from outjax.codegen.machine import ENTRY, host
from outjax.codegen.memory import Buffer, Memory
from outjax.codegen.region import Region
from outjax.codegen.rules import support
from outjax.ir import Graph, Node, Type
from outjax.ir.types import is_complex

_RULE_MODULES = (control, reductions)

_PARAMETERS = "ptr noalias %table, ptr noalias %scratch"
# XLA treats subnormal numbers as zero, by setting these bits of the control register.
_FLUSH_TO_ZERO = 0x8040
_X86_ENTRY = f"""
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define void @{ENTRY}({_PARAMETERS}) nounwind {{
  %saved = alloca i32
  %flushing = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %saved)
  %old = load i32, ptr %saved
  %new = or i32 %old, {_FLUSH_TO_ZERO}
  store i32 %new, ptr %flushing
  call void @llvm.x86.sse.ldmxcsr(ptr %flushing)
  call void @compute(ptr %table, ptr %scratch)
  call void @llvm.x86.sse.ldmxcsr(ptr %saved)
  ret void
}}
"""


class Listing(NamedTuple):
    assembly: str
    used: list[int]  # the arguments that have a slot in the table
    scratch_bytes: int
    constants: list[np.ndarray]  # the code holds their addresses
    instructions: int
    work: float  # instructions executed, roughly
    is_bounded: bool


def _parts(buffer: Buffer, type: Type) -> list[Leaf]:
    """A legal graph has two real arrays in place of a complex one."""
    if not is_complex(type.dtype):
        return [Leaf(buffer, type.dtype, Layout.dense(type.shape))]
    pairs = Layout.dense((*type.shape, 2))
    layouts = (Layout(type.shape, pairs.strides[:-1], offset) for offset in (0, 1))
    return [Leaf(buffer, np.finfo(type.dtype).dtype, layout) for layout in layouts]


def _grouped(items: Iterable[Any], types: Sequence[Type]) -> list[list[Any]]:
    remaining = iter(items)
    return [[*itertools.islice(remaining, 1 + is_complex(type.dtype))] for type in types]


def _result_buffer(region: Region, arrays: Sequence[Array], type: Type) -> Buffer:
    """A result that fills a scratch buffer is written to its final place from the start."""
    first = arrays[0]
    is_whole = len(arrays) == 1 and isinstance(first, Leaf) and first.is_whole_buffer
    if is_whole and isinstance(buffer := first.leaves[0].source, Buffer) and not buffer.address:
        return buffer
    buffer = region.memory.allocate(type.size * type.dtype.itemsize)
    for target, array in zip(_parts(buffer, type), arrays):
        loops.store(region.code, target, array)
    return buffer


def write_kernel(graph: Graph, arguments: Sequence[Type], results: Sequence[Type]) -> Listing:
    """`graph` is legal under `support`, and the types are those it had before legalisation."""
    code = Code()
    memory = Memory(code)
    region = Region(support, memory)
    used: list[int] = []
    inputs: dict[Node, Array] = {}
    for index, (nodes, type) in enumerate(zip(_grouped(graph.inputs, arguments), arguments)):
        if any(graph.uses[node] for node in nodes):
            buffer = memory.argument(len(used), type.size * type.dtype.itemsize)
            inputs.update(zip(nodes, _parts(buffer, type)))
            used.append(index)
    outputs = _grouped(region.run(Graph([*inputs], graph.outputs), [*inputs.values()]), results)
    for slot, (arrays, type) in enumerate(zip(outputs, results), len(used)):
        memory.bind(_result_buffer(region, arrays, type), slot)
    scratch_bytes = memory.plan()
    is_x86 = host().is_x86
    lines = [
        f"define void @{'compute' if is_x86 else ENTRY}({_PARAMETERS}) noinline nounwind {{",
        "body:",
        *(str(buffer.address) for buffer in memory.buffers),
        *code.lines,
        "ret void }",
        *code.declarations,
        _X86_ENTRY if is_x86 else "",
    ]
    return Listing(
        "\n".join(lines),
        used,
        scratch_bytes,
        [buffer.constant for buffer in memory.buffers if buffer.constant is not None],
        len(code.lines),
        code.work,
        all(node.op is not ops.while_loop for node in graph.walk()),
    )
