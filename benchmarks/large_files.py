"""How much memory it takes to write 3 GB of weights. Needs Linux, and 10 GB of memory."""

import gc
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import outjax
from benchmarks import runners
from benchmarks.tables import publish, table
from outjax.system.isolation import isolated

WIDTH, LAYERS = 4096, 45


def memory(field):
    """A figure of this process in bytes: `VmRSS` is resident now, and `VmHWM` at its peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path):
    rng = np.random.default_rng(0)
    scale = np.float32((12 / WIDTH) ** 0.5)
    weights = [
        jnp.asarray((rng.random((WIDTH, WIDTH), np.float32) - 0.5) * scale) for _ in range(LAYERS)
    ]
    jax.block_until_ready(weights)

    def model(x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x

    x = rng.standard_normal((1, WIDTH), np.float32)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far
    before, start = memory("VmRSS"), time.perf_counter()
    outjax.export(model, x, path, check=False)
    seconds, added = time.perf_counter() - start, memory("VmHWM") - before

    (actual,) = isolated(runners.run_file, path, [x])
    error = np.abs(actual - model(x)).max()
    if not error < 1e-4:
        raise AssertionError(f"{path.name} is off by {error}")
    size = sum(weight.nbytes for weight in weights)
    return [
        f"`{path.suffix}`",
        f"{size / 1e9:.2f} GB",
        f"{sum(file.stat().st_size for file in path.parent.iterdir()) / 1e9:.2f} GB",
        f"{before / 1e9:.2f} GB",
        f"{added / 1e6:.0f} MB ({added / size:.1%} of the weights)",
        runners.duration(seconds),
        f"{error:.0e}",
    ]


def main():
    if sys.platform != "linux":
        sys.exit("This benchmark reads peak memory from Linux's /proc.")
    rows = []
    for format in runners.RUNTIMES:
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            rows.append(fresh.submit(measure, Path(folder, f"large.{format}")).result())
    header = ["Format", "Weights", "On disk", "Memory before", "Added at peak", "Time", "Error"]
    publish("benchmarks.md", "large_files", table(header, rows))


if __name__ == "__main__":
    main()
