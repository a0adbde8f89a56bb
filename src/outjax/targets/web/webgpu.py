"""A function's ONNX file, which onnxruntime-web runs on WebGPU."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from outjax import ops
from outjax.codegen.loops.cost import GUESSED_TRIPS
from outjax.errors import OutjaxError, UnsupportedOpError
from outjax.ir import Graph, sizes
from outjax.passes.tune import FOR_INTERPRETERS
from outjax.targets.onnx.target import OnnxTarget
from outjax.targets.protocol import Function, Written
from outjax.targets.web import placement
from outjax.targets.web.compiled import Work
from outjax.targets.web.rules import RULES

# In scalar operations. Less work takes the compiled module under about 50 ms.
_LEAST_WORK = 10**9
_LEAST_WORK_AN_OP = 10**6  # which the module does in the time that a GPU takes to start an op
_MOST_OPS_ON_CPU = 0.1


class BrowserOnnx(OnnxTarget):
    def __init__(self) -> None:
        super().__init__(placement.OPSET)
        self.backend = replace(self.backend, support=RULES, tunings=FOR_INTERPRETERS)


@dataclass
class OnWebgpu(Written):
    obstacle: str | None = None
    file: Path | None = None  # which other runtimes can read, even with an obstacle
    target: BrowserOnnx = field(default_factory=BrowserOnnx)
    cpu_nodes: list[str] = field(default_factory=list)
    is_suited: bool = False  # whether "auto" should choose WebGPU


def _ops_run(graph: Graph, variables: Mapping[str, int]) -> int:
    total = 0
    for node in graph.nodes:
        trips = GUESSED_TRIPS if node.op is ops.while_loop else 1
        trips = sizes.compute(node.attrs["length"], variables) if node.op is ops.scan else trips
        total += 1 + trips * sum(_ops_run(x, variables) for x in node.regions.values())
    return total


def write_onnx(functions: Sequence[Function], work: Work, path: Path) -> OnWebgpu:
    """`functions` holds one, and its gradient if it has one."""
    target, before = BrowserOnnx(), {*path.parent.iterdir()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This format cannot raise")  # the module can
            written = target.write(functions, path)
    except UnsupportedOpError as error:
        return OnWebgpu(notes=[f"WebGPU cannot be used. {error}"], obstacle="ONNX lacks an op")
    if {*path.parent.iterdir()} != {*before, path}:
        raise OutjaxError("The weights pass 2 GB, which is more than a browser can load.")
    places, variables = placement.place(path), functions[0].example_sizes()
    operations = sizes.compute(work.operations, variables)
    least = max(_LEAST_WORK, _LEAST_WORK_AN_OP * _ops_run(functions[0].graph, variables))
    stays = places.without_kernel.total() <= _MOST_OPS_ON_CPU * places.on_webgpu
    notes = [*written.notes, *places.notes()]
    if may_raise := any(node.op is ops.error for node in functions[0].graph.walk()):
        notes.append("WebGPU cannot raise: where equinox.error_if would, its values become NaN.")
    return OnWebgpu(
        written.operators,
        notes,
        obstacle=places.obstacle,
        file=path,
        target=target,
        cpu_nodes=placement.shorten_names(path, places.forced_to_cpu),
        is_suited=not (places.obstacle or may_raise) and stays and operations >= least,
    )
