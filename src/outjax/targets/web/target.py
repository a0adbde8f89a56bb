"""The web format: a compiled module and a page, in a folder that any static host can serve."""

import collections
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from outjax.codegen import Generator
from outjax.codegen.machine import WASM
from outjax.errors import UsageError
from outjax.files.description import entry_points
from outjax.targets.protocol import Function, Target, Written
from outjax.targets.web import folder, page
from outjax.targets.web import runtime as onnxruntime_web
from outjax.targets.web.compiled import ModuleTarget, Work, free_sizes
from outjax.targets.web.folder import MODEL_FILE, MODULE_FILE
from outjax.targets.web.size_rules import size_rules, size_tree
from outjax.targets.web.webgpu import OnWebgpu, write_onnx


class WebTarget(Target):
    """`runtime` says where onnxruntime-web comes from, which only WebGPU needs.

    It is "npm", "cdn", "none", or a folder that holds it. By default it comes from npm, or from
    the CDN if that fails.
    """

    is_folder = True
    holds_several_functions = True

    def __init__(self, runtime: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(runtime, str | os.PathLike | None):
            raise UsageError(f'runtime={runtime!r} should be "npm", "cdn", "none" or a folder.')
        self._runtime = runtime
        self._module = ModuleTarget()
        self.backend = Generator(WASM).backend
        self._on_webgpu: dict[str, OnWebgpu] = {}

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        for function in functions:
            folder.check_ports(function.signature)
        path.mkdir()
        compiled = self._module.write(functions, path / MODULE_FILE)
        names = entry_points({function.name: function.signature for function in functions})
        shown = [function for function in functions if function.name in names]
        self._on_webgpu = {}
        for n, function in enumerate(shown if self._runtime != "none" else ()):
            gradients = [x for x in functions if x.name == function.signature.gradient]
            file = path / (MODEL_FILE.replace(".", f"{n + 1}.") if n else MODEL_FILE)
            work = compiled.work[function.name]
            self._on_webgpu[function.name] = write_onnx([function, *gradients], work, file)

        notes = [
            f"{name}: " * (len(shown) > 1) + note
            for name, each in self._on_webgpu.items()
            for note in each.notes
        ]
        runtime = None
        if not all(each.obstacle for each in self._on_webgpu.values()):
            runtime = onnxruntime_web.install(self._runtime, onnxruntime_web.WITH_WEBGPU, path)
            notes += [self._choice(), runtime.note]
        settings = {
            "wasm": {"url": f"./{MODULE_FILE}", **compiled.file},
            "failures": compiled.failures,
            "runtime": runtime and runtime.settings(),
        }
        entries = [self._entry(function, compiled.work[function.name]) for function in functions]
        folder.write_module(path, settings, entries)
        page.write_page(path, shown)
        folder.write_manifest(path)
        in_onnx = sum((each.operators for each in self._on_webgpu.values()), collections.Counter())
        return Written(in_onnx or compiled.operators, notes)

    def _choice(self) -> str:
        suited = [name for name, each in self._on_webgpu.items() if each.is_suited]
        if not suited:
            return (
                f"Visitors run {MODULE_FILE}, and download the runtime only if they ask for WebGPU."
            )
        which = f" of {', '.join(suited)}" * (len(self._on_webgpu) > 1)
        return f"The work{which} is heavy, so visitors run it on WebGPU if they have that."

    def _entry(self, function: Function, work: Work) -> dict[str, Any]:
        """What model.js knows of a function."""
        signature, graph = function.signature, function.graph
        is_left_out = self._runtime == "none"
        why = 'it was exported with runtime="none"' if is_left_out else "this is a gradient"
        onnx = self._on_webgpu.get(function.name) or OnWebgpu(obstacle=why)
        tree = size_tree([x.shape for x in graph.inputs])
        return {
            "name": function.name,
            "inputs": [*map(asdict, signature.inputs)],
            "outputs": [*map(asdict, signature.outputs)],
            "state": [*map(asdict, signature.state)],
            "sizeRules": size_rules(signature),
            "sizes": [*map(tree, free_sizes(function))],
            "shapes": [[*map(tree, y.shape)] for y in graph.outputs],
            "work": tree(work.operations) if work.is_bounded else None,
            "onnx": onnx.file and {"url": f"./{onnx.file.name}", "bytes": onnx.file.stat().st_size},
            "cpuNodes": onnx.cpu_nodes,
            "webgpuObstacle": onnx.obstacle,
            "suitsWebgpu": onnx.is_suited,
        }

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._module.run(path / MODULE_FILE, function, inputs)

    def parts(self, path: Path, function: Function) -> list[tuple[Target, Path]]:
        onnx = self._on_webgpu.get(function.name)
        in_onnx = [(onnx.target, onnx.file)] if onnx and onnx.file else []
        return [(self._module, path / MODULE_FILE), *in_onnx]

    def owns(self, existing: Path) -> bool:
        return folder.is_untouched(existing)
