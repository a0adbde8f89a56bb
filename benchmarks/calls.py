"""The cost of one call: outjax.jit against NumPy, jax.jit and, if it is installed, Numba.

Every rival gets the same NumPy arguments, and its result is checked. jax.jit is timed until its
result is ready, without the conversion to NumPy that outjax.jit includes.
"""

import functools
import multiprocessing
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import outjax
from benchmarks.tables import publish, table
from benchmarks.timing import time_in_turn

PAGE = "jit.md"


def logistic_sum(xp):
    return lambda x: xp.sum(1 / (1 + xp.exp(-x)))


def sum_of_all(xp):
    return lambda *xs: sum(xs)


def first_of_all(xp):
    return lambda *xs: xs[0] + 1


def pendulums(xp):
    """Six damped pendulums, coupled in a ring."""

    def slope(t, y):
        angle, speed = y[:6], y[6:]
        neighbours = xp.concatenate((angle[1:], angle[:1])) + xp.concatenate((angle[5:], angle[:5]))
        torque = -9.81 * xp.sin(angle) - 0.1 * speed + 2 * (neighbours - 2 * angle)
        return xp.concatenate((speed, torque + 0.3 * xp.cos(t)))

    return slope


def kalman_step(xp):
    """Position and velocity in a plane, with the position observed."""
    motion = np.eye(4, dtype=np.float32) + 0.1 * np.eye(4, k=2, dtype=np.float32)
    sensor = np.eye(2, 4, dtype=np.float32)
    drift, noise = 0.01 * np.eye(4, dtype=np.float32), 0.5 * np.eye(2, dtype=np.float32)

    def step(x, p, z):
        x, p = motion @ x, motion @ p @ motion.T + drift
        gain = xp.linalg.solve(sensor @ p @ sensor.T + noise, sensor @ p).T
        return x + gain @ (z - sensor @ x), p - gain @ sensor @ p

    return step


def policy(xp):
    """17 observations, two hidden layers of 64, 6 actions."""
    w1, w2, w3 = normal(17, 64) / 4, normal(64, 64) / 8, normal(64, 6) / 8
    b1, b2, b3 = normal(64), normal(64), normal(6)
    return lambda x: xp.tanh(xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + b3)


def product(xp):
    return lambda x, y: x @ y


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


class Case(NamedTuple):
    name: str
    make: object  # from a NumPy-like module to the function
    args: tuple
    with_numba: bool = True


CASES = [
    *(Case(f"Logistic sum, {n:,} elements", logistic_sum, (normal(n),)) for n in (10, 1000)),
    *(
        Case(f"{n:,} scalars, {used} used", make, tuple(normal(n).tolist()), with_numba=n == 10)
        for used, make in (("all", sum_of_all), ("one", first_of_all))
        for n in (10, 100, 1000, 2000)
    ),
    Case("ODE right-hand side, 12 states", pendulums, (0.5, normal(12).astype(float))),
    Case("Kalman step, 4 states", kalman_step, (normal(4), np.eye(4, dtype="f"), normal(2))),
    Case("MLP policy, 17-64-64-6", policy, (normal(17),)),
    Case("Logistic sum, 1,000,000 elements", logistic_sum, (normal(1_000_000),)),
    Case("512×512 matmul", product, (normal(512, 512), normal(512, 512))),
]


def rivals(case):
    functions = {
        "outjax.jit": outjax.jit(case.make(jnp)),
        "NumPy": case.make(np),
        "jax.jit": jax.jit(case.make(jnp)),
    }
    if case.with_numba and find_spec("numba"):
        import numba

        functions["Numba"] = numba.njit(case.make(np))
    return functions


def waiting(function, args):
    """A call to jax.jit that waits for the result at the least cost."""
    if isinstance(function(*args), tuple):
        return lambda: function(*args)[0].block_until_ready()
    return lambda: function(*args).block_until_ready()


def calling(function, args):
    return lambda: function(*args)


def first_call(name, library):
    """Seconds to decorate, trace, compile and run, once JAX's CPU backend has started."""
    case, jit = next(case for case in CASES if case.name == name), import_module(library).jit
    function = case.make(jnp)
    jax.devices()
    start = time.perf_counter()
    jax.block_until_ready(jit(function)(*case.args))
    return time.perf_counter() - start


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def against(seconds, name, unit):
    if name not in seconds:
        return ""
    return f"{seconds[name] / unit:,.2f} ({seconds[name] / seconds['outjax.jit']:.1f}×)"


def measure(case):
    functions = rivals(case)
    expected = functions["NumPy"](*case.args)
    for function in functions.values():
        close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)
        jax.tree.map(close, function(*case.args), expected)
    seconds = time_in_turn(
        {
            name: (waiting if name == "jax.jit" else calling)(function, case.args)
            for name, function in functions.items()
        },
        rounds=101,
    )
    ours, theirs = (in_new_process(first_call, case.name, name) for name in ("outjax", "jax"))
    return [
        case.name,
        functions["outjax.jit"].explain(*case.args).path,
        f"{seconds['outjax.jit'] * 1e6:,.2f}",
        *(against(seconds, name, 1e-6) for name in ("NumPy", "jax.jit", "Numba")),
        f"{ours * 1e3:,.0f} / {theirs * 1e3:,.0f}",
    ]


def integration():
    start = normal(12).astype(float)
    with jax.enable_x64(True):
        solves = {
            name: functools.partial(solve_ivp, slope, (0, 20), start, "LSODA", rtol=1e-8, atol=1e-8)
            for name, slope in rivals(Case("", pendulums, ())).items()
        }
        solutions = {name: solve() for name, solve in solves.items()}
        seconds = time_in_turn(solves, rounds=7)
    for solution in solutions.values():
        np.testing.assert_allclose(solution.y[:, -1], solutions["NumPy"].y[:, -1], atol=1e-4)
    rows = [[name, f"{solutions[name].nfev:,}", against(seconds, name, 1e-3)] for name in solves]
    return table(["Right-hand side", "Evaluations", "Milliseconds"], rows)


def main():
    header = ["Case", "Path", "outjax.jit", "NumPy", "jax.jit", "Numba", "First call, ms"]
    versions = f"Python {platform.python_version()}, JAX {jax.__version__}, NumPy {np.__version__}."
    publish(PAGE, "calls", f"{table(header, [measure(case) for case in CASES])}\n\n{versions}")
    publish(PAGE, "solve_ivp", integration())


if __name__ == "__main__":
    main()
