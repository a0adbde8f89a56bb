"""python -m benchmarks.consumers: which workloads are right in each consumer.

The consumers are installed in `.venv-consumers` on the first run. The status is 1 if a profile's
file is wrong or fails in a consumer that it is for.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np

import outjax
from benchmarks import environments, tables
from benchmarks.other_consumers import TRIALS, Trial
from benchmarks.workloads import WORKLOADS
from outjax.errors import RunError, UnsupportedOpError
from outjax.system.isolation import isolated
from outjax.targets.consumers import ConsumerAbsent, Job

_TOLERANCE = 1e-3  # of an output's largest value
_LONGEST_SECONDS = 60
_WITHOUT_A_PROMISE = ("mnn",)
_FAULTS = ("**wrong**", "fails")


def _agree(actual, expected):
    if actual.size != expected.size:
        return False
    allowed = _TOLERANCE * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    return np.allclose(actual.reshape(expected.shape), expected, 0, allowed)


def outcome(trial: Trial, report, inputs, expected) -> str:
    if report is None:
        return "refused"
    [(name, signature)] = report.signatures.items()
    feeds = {port.name: x for port, x in zip(signature.inputs, inputs)}
    job = Job(report.path, name, feeds, [port.name for port in signature.outputs])
    try:
        actual = isolated(trial.consumer.run_within, _LONGEST_SECONDS, job)
    except ConsumerAbsent as absence:
        sys.exit(f"{trial.consumer.name} cannot run here: {absence}.")
    except RunError:
        needs_newer = any(note.startswith("Opset 23") for note in report.notes)
        return "opset 23" if needs_newer and trial is TRIALS["old"] else "fails"
    return (
        "right"
        if len(actual) == len(expected) and all(map(_agree, actual, expected))
        else "**wrong**"
    )


def _saved(program, folder, format, profile):
    try:
        return program.save(Path(folder, f"{profile}.{format}"), profile=profile, check=False)
    except UnsupportedOpError:
        return None


def measure(workloads, trials):
    """For each consumer and profile, the workloads by their outcome."""
    results = defaultdict(lambda: defaultdict(list))
    for name in workloads:
        fn, args = WORKLOADS[name]()
        program = outjax.trace(fn, args)
        with jax.default_device(jax.devices("cpu")[0]):  # a GPU rounds products to TF32
            expected = [np.asarray(y) for y in jax.tree.leaves(jax.jit(fn)(*args))]
        kinds = {(TRIALS[key].format, x) for key in trials for x in (None, TRIALS[key].profile)}
        with tempfile.TemporaryDirectory() as folder:
            reports = {kind: _saved(program, folder, *kind) for kind in kinds}
            for key in trials:
                trial = TRIALS[key]
                for profile in {None, trial.profile}:
                    report = reports[trial.format, profile]
                    results[key, profile][outcome(trial, report, args, expected)].append(name)
    return results


def _cells(outcomes):
    rest = (
        f"{kind}: {', '.join(names)}" for kind, names in sorted(outcomes.items()) if kind != "right"
    )
    return [len(outcomes.get("right", ())), "; ".join(rest)]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.consumers", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--consumers", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--publish", action="store_true", help="write docs/consumers.md")
    options = parser.parse_args()
    if options.publish and (len(options.workloads), len(options.consumers)) != (
        len(WORKLOADS),
        len(TRIALS),
    ):
        parser.error("--publish needs every workload and consumer")
    environments.use_consumers()
    results, rows = measure(options.workloads, options.consumers), []
    for key in options.consumers:
        consumer, _, profile = TRIALS[key]
        narrowed = [f"`{profile}`", *_cells(results[key, profile])] if profile else [""] * 3
        rows.append([consumer.name, *_cells(results[key, None]), *narrowed])
    header = ["Consumer", "Right by default", "The rest", "Profile", "Right with it", "The rest"]
    if options.publish:
        tables.publish("consumers.md", "consumers", tables.table(header, rows))
    else:
        print(tables.table(header, rows))
    promised = [key for key in options.consumers if key not in _WITHOUT_A_PROMISE]
    return int(
        any(kind in results[key, TRIALS[key].profile] for key in promised for kind in _FAULTS)
    )


if __name__ == "__main__":
    sys.exit(main())
