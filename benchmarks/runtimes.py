"""Time outjax's files beside other exporters' in ONNX Runtime and LiteRT, on one thread.

A full run rewrites the tables and the chart of docs/benchmarks.md. A filtered run only prints.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import outjax
from benchmarks import peers, runners
from benchmarks.chart import speedup_chart
from benchmarks.profiles import print_profile
from benchmarks.runners import RUNTIMES, duration
from benchmarks.tables import DOCS, publish, table
from benchmarks.timing import time_in_turn
from benchmarks.workloads import WORKLOADS
from outjax.system.isolation import isolated

PAGE = "benchmarks.md"
FREE_BATCH = "resnet_nnx", "vit_nnx", "gpt_nnx"
TOLERANCE = 1e-4
OURS, PEER, FREE, JIT = "outjax", "peer", "free batch", "jax.jit"


def agree(actual, expected):
    """Equal shapes, and values within the tolerance. A peer may change a dtype."""
    return len(actual) == len(expected) and all(
        got.shape == wanted.shape and np.allclose(got, wanted, TOLERANCE, TOLERANCE)
        for got, wanted in zip(actual, expected)
    )


class Trial:
    """One workload. `results[format, file]` holds its seconds a call, or why there are none."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.fn, self.args = WORKLOADS[name]()
        self.calls = {JIT: runners.jit_call(self.fn, self.args)}
        self.expected = self.calls[JIT]()
        self.results, self.files = {}, {}
        self.loads = {}  # by format: whether `outjax.load` of the peer's file gives its answers
        self.faults = []  # outjax's own
        self.trace = functools.cache(lambda shapes: outjax.trace(self.fn, self.args, shapes=shapes))

    def add_ours(self, format, file, shapes=None):
        path = self.folder / f"{self.name}{'_free' if shapes else ''}.{format}"
        try:
            self.trace(shapes).save(path, check=False)
        except outjax.OutjaxError as error:
            self.results[format, file] = "not exported"
            self.faults.append(f"{path.name}: {error}")
            return
        if not self._add(format, file, path):
            self.faults.append(f"{path.name}: {self.results[format, file]}")

    def add_peer(self, format, path):
        if path is None:
            self.results[format, PEER] = "not exported"
        else:
            self._add(format, PEER, path)

    def _add(self, format, file, path):
        try:
            correct = agree(isolated(runners.run_file, path, self.args), self.expected)
        except outjax.OutjaxError:
            self.results[format, file] = "does not run"
            return False
        if correct:
            self.calls[format, file] = runners.file_call(path, self.args)
            self.files[format, file] = path
        else:
            self.results[format, file] = "wrong values"
        return correct

    def load_peer(self, format):
        if path := self.files.get((format, PEER)):
            try:
                loaded = runners.run_loaded(path, self.args)
                problem = None if agree(loaded, self.calls[format, PEER]()) else "wrong values"
            except outjax.OutjaxError as error:
                problem = error
            self.loads[format] = problem is None
            if problem:
                self.faults.append(f"outjax.load of the peer's {path.name}: {problem}")

    def time(self):
        self.results |= time_in_turn(self.calls)
        self.calls.clear()

    def cell(self, key):
        result = self.results[key]
        return result if isinstance(result, str) else duration(result)

    def ratio(self, format, slower):
        """How many times longer the `slower` file takes than outjax's static one."""
        if {(format, slower), (format, OURS)} <= self.files.keys():
            return self.results[format, slower] / self.results[format, OURS]
        return None


def times(ratio):
    return "" if ratio is None else f"{ratio:.2f}×"


def speedups(trials, format):
    return {trial.name: ratio for trial in trials if (ratio := trial.ratio(format, PEER))}


def speed_table(trials, format):
    peer = peers.NAMES[format]
    rows = [
        [
            f"`{trial.name}`",
            trial.cell((format, OURS)),
            trial.cell((format, PEER)),
            times(trial.ratio(format, PEER)),
            trial.cell(JIT),
        ]
        for trial in trials
    ]
    parts = [table(["Workload", "outjax", peer, "Speed-up", "`jax.jit`"], rows)]
    if ratios := speedups(trials, format).values():
        parts.append(
            f"Over the {len(ratios)} workloads that both export correctly, the geometric mean"
            f" speed-up is **{times(statistics.geometric_mean(ratios))}**, the median"
            f" {times(statistics.median(ratios))} and the least {times(min(ratios))}."
        )
    if loads := [trial.loads[format] for trial in trials if format in trial.loads]:
        parts.append(
            f"`outjax.load` agrees with {RUNTIMES[format]} on {sum(loads)} of {peer}'s"
            f" {len(loads)} correct files."
        )
    return "\n\n".join(parts)


def free_batch_table(trials, formats):
    rows = [
        [
            f"`{trial.name}`",
            RUNTIMES[format],
            trial.cell((format, OURS)),
            trial.cell((format, FREE)),
            times(trial.ratio(format, FREE)),
        ]
        for trial in trials
        for format in formats
        if (format, FREE) in trial.results
    ]
    return table(["Workload", "Runtime", "Static", "Free batch", "Ratio"], rows) if rows else ""


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtimes", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"parts of these names: {', '.join(WORKLOADS)}")
    add("--runtime", choices=RUNTIMES, help="only this one")
    add("--profile", action="store_true", help="print each file's time by operator")
    add("--load", action="store_true", help="try outjax.load on the peers' files, as full runs do")
    add("--keep", type=Path, metavar="FOLDER", help="leave outjax's files here")
    add(
        "--peers",
        type=Path,
        default=peers.ROOT / "build" / "peers",
        metavar="FOLDER",
        help="where the peers' environment and files are cached (default: build/peers)",
    )
    options = parser.parse_args()
    options.is_full = not (options.workloads or options.runtime)
    parts = options.workloads or [""]
    if unknown := [part for part in parts if not any(part in name for name in WORKLOADS)]:
        parser.error(f"no workload is called {unknown[0]!r}")
    options.workloads = [name for name in WORKLOADS if any(part in name for part in parts)]
    options.formats = [options.runtime] if options.runtime else list(RUNTIMES)
    return options


def run_trial(name, folder, peer_files, options):
    print(name, file=sys.stderr)
    trial = Trial(name, folder)
    for format in options.formats:
        trial.add_ours(format, OURS)
        trial.add_peer(format, peer_files[format][name])
        if name in FREE_BATCH:
            trial.add_ours(format, FREE, shapes="b, ...")
        if options.is_full or options.load:
            trial.load_peer(format)
    trial.time()
    if options.profile:
        for (format, file), path in trial.files.items():
            print_profile(f"{name} in {RUNTIMES[format]}, {file}", path, trial.args)
    jax.clear_caches()
    return trial


def main():
    options = parse_options()
    runners.use_one_thread()
    peer_files = {
        format: peers.peer_files(options.peers.resolve(), format, options.workloads)
        for format in options.formats
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        trials = [run_trial(name, folder, peer_files, options) for name in options.workloads]

    sections = {format: speed_table(trials, format) for format in options.formats}
    sections["free_batch"] = free_batch_table(trials, options.formats)
    faults = [fault for trial in trials for fault in trial.faults]
    if options.is_full:
        for marker, markdown in {**sections, "machine": runners.describe_machine()}.items():
            publish(PAGE, marker, markdown)
        series = {f"{RUNTIMES[f]}, over {peers.NAMES[f]}": speedups(trials, f) for f in RUNTIMES}
        (DOCS / "speedups.svg").write_text(speedup_chart("Speed-up of outjax's file", series))
    else:
        print("", *sections.values(), sep="\n\n")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
