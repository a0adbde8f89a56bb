"""Solvers, samplers, physics and control: C and outjax.jit against jax.jit and the graph runtimes.

Each program runs in its own process, since some turn on 64 bits. All run on one core.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import outjax
from benchmarks.calls import in_new_process
from benchmarks.science_programs import WORKLOADS
from benchmarks.tables import publish, table
from benchmarks.timing import on_cores, time_in_turn
from outjax.errors import OutjaxError
from outjax.files.signature import MAIN
from outjax.targets.c.runner import Runner
from outjax.targets.registry import FORMATS

FILES = {"ONNX Runtime": "onnx", "LiteRT": "tflite"}


def in_file(program, format, folder, inputs):
    path = folder / f"model.{format}"
    program.save(path, check=False)
    run = FORMATS[format].opener.get()(MAIN, [], 1)(path)
    return lambda: run(*inputs)


def measure(name, rivals):
    on_cores()
    warnings.simplefilter("ignore")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    fn, args = WORKLOADS[name]()
    inputs, on_device, jitted = [*map(np.asarray, args)], jax.device_put(args), jax.jit(fn)
    expected = jax.tree.leaves(jitted(*on_device))
    calls, results, facts = {"jax.jit": lambda: jitted(*on_device)}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        program = outjax.trace(fn, args)
        if "C" in rivals:
            start = time.perf_counter()
            program.save(Path(folder, "step.c"), check=False)
            facts["export"] = time.perf_counter() - start
            calls["C"], results["C"] = Runner(Path(folder, "step.c"), MAIN).bind(*inputs)
            facts["build"] = time.perf_counter() - start - facts["export"]
            assert calls["C"]() == 0
        for rival in FILES.keys() & rivals:
            try:
                calls[rival] = in_file(program, FILES[rival], Path(folder), inputs)
            except OutjaxError as error:
                print(f"{name} in {rival}: {error}")
        if "outjax.jit" in rivals:
            fast, start = outjax.jit(fn), time.perf_counter()
            results["outjax.jit"] = jax.tree.leaves(fast(*args))
            facts |= {"first": time.perf_counter() - start, "path": fast.explain(*args).path}
            calls["outjax.jit"] = lambda: fast(*args)
        for outputs in results.values():
            for got, wanted in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(got, wanted, 2e-3, 2e-3 * np.abs(wanted).max())
        return time_in_turn(calls, rounds=15), facts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs; without any, all are published")
    parser.add_argument("--rivals", nargs="+", default=["C", "outjax.jit", *FILES])
    options = parser.parse_args()
    measured = {}
    for name in options.names or WORKLOADS:
        seconds, facts = measured[name] = in_new_process(measure, name, options.rivals)
        times = ", ".join(f"{rival} {1e6 * each:,.2f} µs" for rival, each in seconds.items())
        print(f"{name}: {times}; {facts}", flush=True)
    if options.names:
        return

    def gains(rival):
        return [seconds["jax.jit"] / seconds[rival] for seconds, _ in measured.values()]

    def cell(seconds, rival):
        return f"{1e6 * seconds[rival]:,.1f}" if rival in seconds else "refused"

    def section(rival, others, extra):
        rows = [
            [name, cell(seconds, rival), f"{gain:.1f}×"]
            + [cell(seconds, other) for other in others]
            + [describe(facts) for describe in extra.values()]
            for (name, (seconds, facts)), gain in zip(measured.items(), gains(rival))
        ]
        summary = (
            f"{rival} is {statistics.geometric_mean(gains(rival)):.1f} times as fast as `jax.jit`"
            f" in the geometric mean, {statistics.median(gains(rival)):.1f} in the median, and"
            f" {min(gains(rival)):.1f} at the least."
        )
        return f"{table(['Program', rival, 'Gain', *others, *extra], rows)}\n\n{summary}"

    building = {"Export and build, s": lambda x: f"{x['export']:.1f} + {x['build']:.1f}"}
    publish("c.md", "science", section("C", ["jax.jit", *FILES], building))
    first = {"Path": lambda x: x["path"], "First call, s": lambda x: f"{x['first']:.1f}"}
    publish("jit.md", "science", section("outjax.jit", ["jax.jit"], first))


if __name__ == "__main__":
    main()
