"""The web format: an ONNX file in a folder that any static host can serve."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from outjax.errors import OutjaxError, UsageError
from outjax.targets.onnx.target import OnnxTarget
from outjax.targets.protocol import Function, Target, Written
from outjax.targets.reference import run_in_jax
from outjax.targets.tolerance import tolerance_of
from outjax.targets.web import folder, placement
from outjax.targets.web import runtime as onnxruntime_web
from outjax.targets.web.folder import MODEL_FILE
from outjax.targets.web.rules import RULES
from outjax.targets.web.size_rules import size_rules

# Of the page's comparison with JAX. Visitors' GPUs round more loosely than a CPU.
_LEAST_TOLERANCE = 1e-3


class _BrowserOnnx(OnnxTarget):
    def __init__(self) -> None:
        super().__init__(placement.OPSET)
        self.backend = replace(self.backend, support=RULES)


class WebTarget(Target):
    """`runtime` says where onnxruntime-web comes from: "npm", "cdn", or a folder that holds it.

    By default it comes from npm, or from the CDN if that fails.
    """

    is_folder = True

    def __init__(self, runtime: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(runtime, str | os.PathLike | None):
            raise UsageError(f'runtime={runtime!r} should be "npm", "cdn" or a folder.')
        self._runtime = runtime
        self._onnx = _BrowserOnnx()

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        function, model = functions[0], path / MODEL_FILE
        folder.check_ports(function.signature)
        path.mkdir()
        written = self._onnx.write(functions, model)
        if list(path.iterdir()) != [model]:
            raise OutjaxError("The weights pass 2 GB, which is more than a browser can load.")
        places = placement.place(model)
        cpu_nodes = placement.shorten_names(model, places.forced_to_cpu)
        build = onnxruntime_web.WASM_ONLY if places.obstacle else onnxruntime_web.WITH_WEBGPU
        runtime = onnxruntime_web.install(self._runtime, build, path)
        settings = {
            "sizeRules": size_rules(function.signature),
            "file": {"url": f"./{MODEL_FILE}", "bytes": model.stat().st_size},
            "script": runtime.script_url,
            "binary": {"url": runtime.binary_url, "bytes": runtime.binary_bytes},
            "webgpuObstacle": places.obstacle,
            "cpuNodes": cpu_nodes,
        }
        folder.write_module(path, function.signature, settings)
        folder.write_page(path, function.title.strip("<>") or "model", function.description)
        answers = run_in_jax(function.call, function.examples)
        tolerance = max(_LEAST_TOLERANCE, tolerance_of(function.graph))
        folder.write_example(path, function.examples, answers, tolerance)
        folder.write_manifest(path)
        return Written(written.operators, [*written.notes, *places.notes(), runtime.note])

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._onnx.run(path / MODEL_FILE, function, inputs)

    def owns(self, existing: Path) -> bool:
        return folder.is_untouched(existing)
