"""Every workload in Chromium: the compiled module against onnxruntime-web, and both against JAX.

python -m benchmarks.browser [NAME...]    Without names it also writes the table in docs/web.md.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import outjax
from benchmarks.chromium import chromium, load_model, open_module, run_model, served
from benchmarks.runners import describe_machine
from benchmarks.tables import publish, table
from benchmarks.workloads import WORKLOADS
from outjax.errors import MismatchError, OutjaxError
from outjax.exporting.check import Checker
from outjax.exporting.report import format_size
from outjax.targets.protocol import Target
from outjax.targets.web import runtime

_DIFFERS = "**differs**"
_PEER = runtime.Build("ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm", 14848852)

# Milliseconds a call in the fastest of many alternating batches, once the engine has optimised
# each rival. Chromium sets its own priority, so on a busy machine a median times other processes.
# The model and its inputs are the last run's. The peer gets both kinds of ONNX file.
_TIME = """async (script) => {
  const ort = await import(script);
  ort.env.wasm.numThreads = 1;
  const calls = [() => model.run(inputs)];
  for (const file of ["model.onnx", "peer/plain.onnx"]) {
    const session = await ort.InferenceSession.create(file, { executionProviders: ["wasm"] });
    const feeds = Object.fromEntries(
      model.inputs.map(({ name, dtype }, i) => [
        name,
        new ort.Tensor(dtype, inputs[i].data, inputs[i].shape),
      ]),
    );
    calls.push(() => session.run(feeds));
  }
  async function batch(call, ms) {
    let count = 0;
    const start = performance.now();
    for (; performance.now() - start < ms; count += 1) await call();
    return (performance.now() - start) / count;
  }
  for (const call of [...calls, ...calls]) await batch(call, 400);
  const times = calls.map(() => []);
  for (let round = 0; round < 100; round += 1) {
    for (const [i, call] of calls.entries()) times[i].push(await batch(call, 2));
  }
  return times.map((each) => Math.min(...each));
}"""


class InBrowser(Target):
    """Lets the export's own check judge the model that a page has loaded."""

    def __init__(self, page):
        self.page = page

    def write(self, functions, path):
        raise OutjaxError("The page has one model, so no op can be singled out.")

    def run(self, path, function, inputs):
        return run_model(self.page, inputs)


def error_on(page, backend, site, function):
    load_model(page, backend)
    try:
        error = Checker(InBrowser(page), site).check(function)
    except MismatchError as mismatch:
        print(str(mismatch).splitlines()[0], file=sys.stderr)
        return _DIFFERS
    return f"{error:.0e}" if error else "exact"


def measure(page, name, site, with_webgpu):
    """The workload's row of the table."""
    program = outjax.trace(*WORKLOADS[name]())
    program.save(site, format="web", runtime="npm", check=False)
    program.save(site / "peer/plain.onnx", check=False)
    peer = runtime.install("npm", _PEER, site / "peer")
    with served(site) as url:
        open_module(page, url)
        error = error_on(page, "wasm", site, program._functions[0])
        own, *others = page.evaluate(_TIME, f"./peer/{peer.script_url}")
        on_webgpu = error_on(page, "webgpu", site, program._functions[0]) if with_webgpu else ""
    size = format_size((site / "model.wasm").stat().st_size)
    times = f"{own:.3g}", f"{min(others):.3g}", f"{min(others) / own:.2f}×"
    return [f"`{name}`", size, *times, error, on_webgpu]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--webgpu", action="store_true", help="with names, check WebGPU too")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        page = browser.new_page()
        for name in options.names or WORKLOADS:
            with_webgpu = options.webgpu or not options.names
            rows.append(measure(page, name, Path(scratch, name), with_webgpu))
            print(*rows[-1], sep="  ", file=sys.stderr)
        setting = f"{describe_machine()} Chromium {browser.version}, {runtime.PACKAGE}."
    columns = ["Workload", "`model.wasm`", "ms", "onnxruntime-web ms", "Speed-up", "Error"]
    if not options.names:
        results = table([*columns, "Error on WebGPU"], rows)
        publish("web.md", "browser", f"{results}\n\n{setting}")
    return int(any(_DIFFERS in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
