"""Every workload in Chromium, on WebGPU and on WebAssembly, against JAX.

python -m benchmarks.browser [NAME...]    Without names it also writes the table in docs/web.md.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import jax

import outjax
from benchmarks.chromium import BACKENDS, chromium, load_model, open_module, run_model, served
from benchmarks.runners import describe_machine
from benchmarks.tables import publish, table
from benchmarks.workloads import WORKLOADS
from outjax.check import compare
from outjax.web.placement import place
from outjax.web.runtime import PACKAGE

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


def measure(page, backend, args, expected):
    """The table's cells for one back end, and whether its results are JAX's."""
    load_model(page, backend)
    results = [compare(*pair) for pair in zip(run_model(page, args), expected, strict=True)]
    problem = next((problem for _, problem in results if problem), None)
    error = max(error for error, _ in results)
    verdict = f"**differs**: {problem}" if problem else f"{error:.0e}" if error else "exact"
    return [verdict, f"{page.evaluate(_TIME):.1f}"], problem is None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    names = parser.parse_args().names
    rows, all_match = [], True
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        site, page = Path(scratch, "site"), browser.new_page()
        for name in names or WORKLOADS:
            fn, args = WORKLOADS[name]()
            outjax.export(fn, args, site, format="web", runtime="npm", check=False)
            expected = jax.tree.leaves(jax.jit(fn)(*args))
            places = place(site / "model.onnx")
            on_cpu = places.without_kernel.total() + places.spared.total()
            row = [f"`{name}`", f"{places.on_webgpu} of {places.on_webgpu + on_cpu}"]
            with served(site) as url:
                open_module(page, url)
                for backend in BACKENDS:
                    cells, matches = measure(page, backend, args, expected)
                    row += cells
                    all_match &= matches
            print(*row, sep="  ", file=sys.stderr)
            rows.append(row)
        setting = f"{describe_machine()} Chromium {browser.version}, {PACKAGE}."
    columns = [f"{label} {what}" for label in BACKENDS.values() for what in ("error", "ms")]
    if not names:
        results = table(["Workload", "Ops on WebGPU", *columns], rows)
        publish("web.md", "browser", f"{results}\n\n{setting}")
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
