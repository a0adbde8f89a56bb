"""Every workload in Chromium, on WebGPU and on WebAssembly, against JAX.

python -m benchmarks.browser [NAME...]    Without names it also writes the table in docs/web.md.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import outjax
from benchmarks.chromium import BACKENDS, chromium, load_model, open_module, run_model, served
from benchmarks.runners import describe_machine
from benchmarks.tables import publish, table
from benchmarks.workloads import WORKLOADS
from outjax.errors import MismatchError, OutjaxError
from outjax.exporting.check import Checker
from outjax.targets.protocol import Target
from outjax.targets.web.placement import place
from outjax.targets.web.runtime import PACKAGE

_DIFFERS = "**differs**"

# The median of up to 15 runs, or as many as fit half a second. The inputs are the last run's.
_TIME = """async () => {
  const times = [];
  for (const end = performance.now() + 500; times.length < 15 && performance.now() < end; ) {
    const start = performance.now();
    await model.run(inputs);
    times.push(performance.now() - start);
  }
  return times.sort((a, b) => a - b)[times.length >> 1];
}"""


class InBrowser(Target):
    """Lets the export's own check judge the model that a page has loaded."""

    def __init__(self, page):
        self.page = page

    def write(self, functions, path):
        raise OutjaxError("The page has one model, so no op can be singled out.")

    def run(self, path, function, inputs):
        return run_model(self.page, inputs)


def measure(page, backend, site, function):
    """The table's cells for one back end."""
    load_model(page, backend)
    try:
        error = Checker(InBrowser(page), site).check(function)
    except MismatchError as mismatch:
        print(str(mismatch).splitlines()[0], file=sys.stderr)
        return [_DIFFERS, ""]
    return [f"{error:.0e}" if error else "exact", f"{page.evaluate(_TIME):.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    names = parser.parse_args().names
    rows = []
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        site, page = Path(scratch, "site"), browser.new_page()
        for name in names or WORKLOADS:
            program = outjax.trace(*WORKLOADS[name]())
            program.save(site, format="web", runtime="npm", check=False)
            places = place(site / "model.onnx")
            on_cpu = places.without_kernel.total() + places.spared.total()
            row = [f"`{name}`", f"{places.on_webgpu} of {places.on_webgpu + on_cpu}"]
            with served(site) as url:
                open_module(page, url)
                for backend in BACKENDS:
                    row += measure(page, backend, site, program._functions[0])
            print(*row, sep="  ", file=sys.stderr)
            rows.append(row)
        setting = f"{describe_machine()} Chromium {browser.version}, {PACKAGE}."
    columns = [f"{label} {what}" for label in BACKENDS.values() for what in ("error", "ms")]
    if not names:
        results = table(["Workload", "Ops on WebGPU", *columns], rows)
        publish("web.md", "browser", f"{results}\n\n{setting}")
    return int(any(_DIFFERS in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
