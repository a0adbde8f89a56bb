"""How long an export takes: a process's first, and as programs grow."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

import outjax
from benchmarks.runners import RUNTIMES, duration
from benchmarks.tables import publish, table

PAGE = "benchmarks.md"
LAYERS = 10, 100
EQUATIONS = 50_000
_SMALL = """
import jax, numpy as np
x = np.ones((4, 8), np.float32)
f = lambda x: jax.nn.softmax(jax.numpy.tanh(x @ x.T))
"""


def seconds(call, *args, **options):
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def first_export(folder):
    """Whole processes, from the start of Python to its exit."""
    scripts = {"Import JAX and call `jax.jit`": "jax.jit(f)(x).block_until_ready()"}
    for format, runtime in RUNTIMES.items():
        export = f"import outjax; outjax.export(f, x, 'f.{format}')"
        scripts[f"Export, and check in {runtime}"] = export
    samples = {name: [] for name in scripts}
    for _ in range(5):
        for name, script in scripts.items():
            command = [sys.executable, "-c", _SMALL + script]
            samples[name].append(seconds(subprocess.run, command, cwd=folder, check=True))
    medians = [statistics.median(times) for times in samples.values()]
    rows = [[name, duration(t), f"{t / medians[0]:.2f}×"] for name, t in zip(scripts, medians)]
    return table(["A new process", "Time", "Ratio"], rows)


def transformer(layers, width=16, heads=2):
    """A narrow transformer whose norms and attention are spelled out, and an input for it."""
    rng = np.random.default_rng(0)
    matrices = rng.standard_normal((layers, 6, width, width), np.float32) / width
    gains = rng.uniform(0.5, 1.5, (layers, 2, width)).astype(np.float32)

    def norm(x, gain):
        centred = x - jnp.mean(x, -1, keepdims=True)
        return centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + 1e-5) * gain

    def fn(x):
        for (*projections, out, up, down), (gain1, gain2) in zip(matrices, gains):
            h = norm(x, gain1)
            q, k, v = ((h @ w).reshape(len(x), heads, -1) for w in projections)
            weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]))
            x = x + jnp.einsum("hqk,khd->qhd", weights, v).reshape(x.shape) @ out
            x = x + jax.nn.gelu(norm(x, gain2) @ up) @ down
        return x

    return fn, rng.standard_normal((8, width), np.float32)


def count_equations(layers):
    def count(jaxpr):
        calls = [list(jax.extend.core.jaxprs_in_params(eqn.params)) for eqn in jaxpr.eqns]
        return sum(sum(map(count, bodies)) if bodies else 1 for bodies in calls)

    fn, x = transformer(layers)
    return count(jax.make_jaxpr(fn)(x).jaxpr)


def export_seconds(layers, path):
    return seconds(outjax.export, *transformer(layers), path, check=False)


def compile_seconds(layers):
    fn, x = transformer(layers)
    return seconds(lambda: jax.jit(fn).lower(x).compile())


def scaling(folder):
    deepest = -(-EQUATIONS // count_equations(1))
    compiling = compile_seconds(deepest)
    rows = []
    for format in RUNTIMES:
        path = folder / f"transformer.{format}"
        export_seconds(1, path)  # pays for imports
        few, many = (min(export_seconds(layers, path) for _ in range(3)) for layers in LAYERS)
        longest = export_seconds(deepest, path)
        growth, against_jit = f"{many / few:.1f}×", f"{longest / compiling:.2f}×"
        rows.append([f"`.{format}`", *map(duration, (few, many)), growth])
        rows[-1] += [duration(longest), against_jit]
    header = ["Format", *(f"{layers} layers" for layers in LAYERS), "Ratio"]
    header += [f"{deepest} layers", "Against `jax.jit`"]
    return (
        f"{table(header, rows)}\n\nThe {deepest} layers are {deepest * count_equations(1):,}"
        f" equations, which `jax.jit` traces and compiles in {duration(compiling)}."
    )


if __name__ == "__main__":
    parts = {"first_export": first_export, "scaling": scaling}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            publish(PAGE, name, parts[name](Path(scratch)))
