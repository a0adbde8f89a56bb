"""Generated C on neural networks: against the runtimes, the core's peak, and on two threads.

Needs the `benchmarks` dependency group, and `pip install --no-deps pnnx` for ncnn.
Each part publishes its table into docs/c.md.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from jax import lax

import outjax
from benchmarks import networks, workloads
from benchmarks.calls import in_new_process
from benchmarks.networks import normal
from benchmarks.rivals import RIVALS
from benchmarks.runners import describe_machine, duration
from benchmarks.tables import publish, table
from benchmarks.timing import on_cores, time_in_turn
from outjax.files.signature import MAIN
from outjax.targets.c import runner

PAGE = "c.md"
# Twelve chains of products in the widest vectors, which neither load nor wait.
_PEAK = """
#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float vector __attribute__((vector_size(4 * LANES)));
#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define START(n) vector a##n = half + n;
#define STEP(n) a##n = a##n * half + half;
#define KEEP(n) sink = a##n;
volatile vector sink;
int operations(void) {
    const vector half = sink * 0 + 0.5f;
#pragma omp parallel
    { EACH(START) for (int n = 0; n < 1000000; n++) { EACH(STEP) } EACH(KEEP) }
    return 1000000 * 12 * 2 * LANES;
}
"""


def peak_call(folder, flags=()):
    (folder / "peak.c").write_text(_PEAK)
    runner.build(folder / "peak.c", folder / "peak.so", ["-ffp-contract=fast", *flags])
    return ctypes.CDLL(folder / "peak.so").operations


def in_c(program, path, inputs, flags=()):
    """The call, its results, and what it took to get there."""
    start = time.perf_counter()
    program.save(path, check=False)
    loaded = runner.Runner(path, MAIN, flags)
    call, results = loaded.bind(*inputs)
    seconds, scratch = time.perf_counter() - start, loaded.library.model_scratch_bytes()
    assert call() == 0
    return call, results, {"seconds": seconds, "scratch": scratch, "library": loaded.library}


def agrees(actual, expected):
    return all(
        np.allclose(np.ravel(got), np.ravel(wanted), 1e-3, 1e-3)
        for got, wanted in zip(actual, expected, strict=True)
    )


def race(build, rivals):
    on_cores()
    fn, args = build()
    program, inputs = outjax.trace(fn, args), [*map(np.asarray, jax.tree.leaves(args))]
    expected = jax.tree.leaves(jax.jit(fn)(*args))
    with tempfile.TemporaryDirectory() as folder:
        call, results, facts = in_c(program, Path(folder, "model.c"), inputs)
        assert agrees(results, expected)
        calls = {"C": call}
        for rival in rivals:
            open_file, name, options = RIVALS[rival]
            program.save(Path(folder, name), check=False, **options)
            try:
                calls[rival] = open_file(Path(folder, name), inputs)
            except (ValueError, subprocess.CalledProcessError) as error:
                print(f"{rival}: {error}")
                continue
            assert agrees(calls[rival](), expected), rival
        return time_in_turn(calls, batch_seconds=0.05), facts["seconds"], facts["scratch"]


def against_runtimes(programs, rivals):
    rows, gains = [], []
    for name, build in programs.items():
        seconds, building, scratch = in_new_process(race, build, rivals)
        gains.append(min(seconds[x] for x in rivals if x in seconds) / seconds["C"])
        times = [duration(seconds[x]) if x in seconds else "refused" for x in rivals]
        ours = [name, duration(seconds["C"]), f"{gains[-1]:.2f}×"]
        rows.append([*ours, *times, f"{building:.0f} s", f"{scratch / 1e6:.2f} MB"])
        print(*rows[-1], sep=", ", flush=True)
    header = ["Program", "C", "Gain", *rivals, "Export and build", "Scratch"]
    return (
        f"{table(header, rows)}\n\nAgainst the fastest rival on each, C gains"
        f" {statistics.geometric_mean(gains):.2f}× in the geometric mean,"
        f" {statistics.median(gains):.2f}× in the median and {min(gains):.2f}× at the least."
    )


def _conv(side, inputs, outputs, size, stride=1, groups=1, spread=1):
    """With the operations of the direct method."""
    weights = normal(size, size, inputs // groups, outputs)
    edges, layout = [(size // 2, size - 1 - size // 2)] * 2, ("NHWC", "HWIO", "NHWC")

    def fn(x):
        dilation = (spread, spread)
        return lax.conv_general_dilated(
            x, weights, (stride, stride), edges, dilation, None, layout, groups
        )

    return fn, (normal(1, side, side, inputs),), 2 * (side // stride) ** 2 * weights.size


def _dense(rows, size):
    weights = normal(size, size)
    return lambda x: x @ weights, (normal(rows, size),), 2 * rows * size**2


def _two_convs():
    (first, args, count), (second, _, more) = _conv(28, 8, 128, 1), _conv(28, 128, 128, 3)
    return lambda x: second(jax.nn.relu(first(x))), args, count + more


KERNELS = {
    "Product with weights, 256 by 1,024²": lambda: _dense(256, 1024),
    "Product of two inputs, 1,024²": lambda: (lax.dot, (normal(1024, 1024),) * 2, 2 * 1024**3),
    "Batched product, 64 of 64²": lambda: (lax.batch_matmul, (normal(64, 64, 64),) * 2, 2 * 64**4),
    "Matrix and vector, 384²": lambda: _dense(1, 384),
    "3×3 convolution, direct, 28² by 128": lambda: _conv(28, 128, 128, 3),
    "The same by Winograd": _two_convs,
    "Pointwise, 56², 24 to 144": lambda: _conv(56, 24, 144, 1),
    "Depthwise 3×3, 28² by 192": lambda: _conv(28, 192, 192, 3, groups=192),
    "7×7 stem, 224², 3 to 64": lambda: _conv(224, 3, 64, 7, 2),
    "Grouped 3×3, 14² by 512 in 32 groups": lambda: _conv(14, 512, 512, 3, groups=32),
    "Transposed 4×4, 28², 128 to 64": lambda: _conv(28, 128, 64, 4, spread=2),
    "Attention, 8 heads of 64, 1,024 tokens": lambda: (
        jax.nn.dot_product_attention,
        (normal(1, 1024, 8, 64),) * 3,
        4 * 8 * 64 * 1024**2,
    ),
}


def kernels():
    on_cores()
    rows, peaks = [], []
    with tempfile.TemporaryDirectory() as folder:
        peak = peak_call(Path(folder))
        for name, build in KERNELS.items():
            fn, args, operations = build()
            call, results, _ = in_c(outjax.trace(fn, args), Path(folder, "model.c"), args)
            assert np.allclose(results[0], jax.jit(fn)(*args), 1e-3, 1e-3 * np.abs(results).max())
            seconds = time_in_turn({"C": call, "peak": peak})
            peaks.append(peak() / seconds["peak"])
            rate = operations / seconds["C"]
            rows.append([name, f"{rate / 1e9:.0f}", f"{rate / peaks[-1]:.0%}"])
    summary = f"The peak is {statistics.median(peaks) / 1e9:.0f} GFLOP/s. {describe_machine()}"
    return f"{table(['Kernel', 'GFLOP/s', 'Share of the peak'], rows)}\n\n{summary}"


def threads():
    gains, ceilings = [], []
    for name, build in networks.WORKLOADS.items():
        fn, args = build()
        with tempfile.TemporaryDirectory() as folder:
            call, _, facts = in_c(
                outjax.trace(fn, args), Path(folder, "model.c"), args, ["-fopenmp"]
            )
            peak = peak_call(Path(folder), ["-fopenmp"])

        def on(count, call, library=facts["library"]):
            return lambda: (library.omp_set_num_threads(count), call())

        calls = [on(count, f) for f in (call, peak) for count in (1, 2)]
        seconds = time_in_turn(dict(enumerate(calls)), batch_seconds=0.1)
        gains.append(f"{seconds[0] / seconds[1]:.2f}× on {name}")
        ceilings.append(2 * seconds[2] / seconds[3])
    return (
        f"Two threads gain {', '.join(gains)}; and {statistics.median(ceilings):.2f}× on the loop"
        " of multiply-adds."
    )


PARTS = {
    "networks": lambda: against_runtimes(networks.WORKLOADS, [*RIVALS]),
    "workloads": lambda: against_runtimes(workloads.WORKLOADS, ["ONNX Runtime", "LiteRT"]),
    "kernels": lambda: in_new_process(kernels),
    "threads": threads,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    for part in parser.parse_args().parts or PARTS:
        publish(PAGE, part, PARTS[part]())


if __name__ == "__main__":
    main()
