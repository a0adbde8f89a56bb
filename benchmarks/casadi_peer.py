"""Dynamics and their derivatives in float64: our C against the C that CasADi generates.

Both files are built with the same flags, and called from a loop in C. CasADi gets its fastest form:
SX expressions, with common subexpressions eliminated.

python -m benchmarks.casadi_peer [NAME...]    Without names it also writes the table in docs/c.md.
"""

import argparse
import ctypes
import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import casadi
import jax
import jax.numpy as jnp
import numpy as np

import outjax
from benchmarks.runners import describe_machine
from benchmarks.tables import publish, table
from benchmarks.timing import on_cores, time_in_turn
from outjax.targets.c.runner import library_of

GRAVITY = 9.81
_CALLS = 1000  # in one loop

# Each model is written once, in these terms.
IN_JAX = SimpleNamespace(
    sin=jnp.sin,
    cos=jnp.cos,
    dot=jnp.dot,
    cross=jnp.cross,
    array=jnp.asarray,
    join=lambda *parts: jnp.hstack(parts),
)
IN_CASADI = SimpleNamespace(
    sin=casadi.sin,
    cos=casadi.cos,
    dot=casadi.dot,
    cross=casadi.cross,
    array=casadi.SX,
    join=casadi.vertcat,
)


def rk4(rate, xp, x, u, h=0.02):
    a = rate(xp, x, u)
    b = rate(xp, x + h / 2 * a, u)
    c = rate(xp, x + h / 2 * b, u)
    d = rate(xp, x + h * c, u)
    return x + h / 6 * (a + 2 * b + 2 * c + d)


def cart_pole(xp, x, u):
    s, c = xp.sin(x[1]), xp.cos(x[1])
    mass = 1.0 + 0.1 * s * s
    cart = (u[0] + 0.1 * s * (0.5 * x[3] ** 2 - GRAVITY * c)) / mass
    pole = (-u[0] * c - 0.05 * x[3] ** 2 * c * s + 1.1 * GRAVITY * s) / (0.5 * mass)
    return xp.join(x[2], x[3], cart, pole)


def quadrotor(xp, x, u):
    """Position, a quaternion, velocity and body rates, driven by four thrusts."""
    real, axis, velocity, spin = x[3], x[4:7], x[7:10], x[10:13]
    inertia = xp.array([0.0025, 0.0021, 0.0043])
    thrust = xp.join(0.0, 0.0, u[0] + u[1] + u[2] + u[3])
    torque = xp.join(0.15 * (u[1] - u[3]), 0.15 * (u[2] - u[0]), 0.02 * (u[0] - u[1] + u[2] - u[3]))
    force = thrust + 2 * xp.cross(axis, xp.cross(axis, thrust) + real * thrust)
    return xp.join(
        velocity,
        -0.5 * xp.dot(axis, spin),
        0.5 * (real * spin + xp.cross(axis, spin)),
        force / 0.75 - xp.array([0.0, 0.0, GRAVITY]),
        (torque - xp.cross(spin, inertia * spin)) / inertia,
    )


def rollout_gradient():
    """The cost of 50 RK4 steps of a cart-pole, and its gradient in the controls."""

    def stage(xp, x, u):
        x = rk4(cart_pole, xp, x, u)
        return x, xp.dot(x, xp.array([1.0, 10.0, 0.1, 0.1]) * x) + 0.01 * xp.dot(u, u)

    def cost(x, us):
        return jax.lax.scan(functools.partial(stage, IN_JAX), x, us[:, None])[1].sum()

    def in_casadi(x, us):
        total = 0
        for u in casadi.vertsplit(us):
            x, each = stage(IN_CASADI, x, u)
            total += each
        return total, casadi.gradient(total, us)

    args = np.array([0.1, 0.2, 0.0, -0.1]), np.sin(np.arange(50.0))
    return jax.value_and_grad(cost, 1), in_casadi, args


def _linearised(rate, *args):
    def in_jax(x, u):
        step = functools.partial(rk4, rate, IN_JAX)
        return step(x, u), *jax.jacfwd(step, (0, 1))(x, u)

    def in_casadi(x, u):
        y = rk4(rate, IN_CASADI, x, u)
        both = casadi.jacobian(y, casadi.vertcat(x, u))
        return y, both[:, : x.numel()], both[:, x.numel() :]

    return in_jax, in_casadi, args


def cart_pole_jacobians():
    return _linearised(cart_pole, np.array([0.1, 0.2, 0.0, -0.1]), np.ones(1))


def quadrotor_jacobians():
    return _linearised(quadrotor, np.cos(np.arange(13.0)) / 2, np.array([1.8, 1.9, 2.0, 1.7]))


PROGRAMS = {x.__name__: x for x in (rollout_gradient, cart_pole_jacobians, quadrotor_jacobians)}

_OUR_LOOP = """#include "ours.h"
int repeat(long count, double **arrays, void *scratch)
{
    int (*volatile call)(%(types)s, void *) = ours;
    int code = 0;
    while (count--) code |= call(%(arrays)s, scratch);
    return code;
}
"""
_PEER_LOOP = """int peer(const double **, double **, long long *, double *, int);
int repeat(long count, double **arrays, void *scratch)
{
    int (*volatile call)(const double **, double **, long long *, double *, int) = peer;
    int code = 0;
    while (count--) code |= call((const double **)arrays, arrays + %(inputs)d, 0, scratch, 0);
    return code;
}
"""


def _bound(source, loop, args, outputs):
    """A call of the loop, which fills the outputs."""
    caller = source.with_name(f"call_{source.name}")
    caller.write_text(loop)
    repeat = library_of(source, [caller.name]).repeat
    pointers = np.array([x.ctypes.data for x in (*args, *outputs)], np.uintp)
    block = np.empty(1 << 20, np.uint8)
    arrays = (
        x.ctypes.data_as(ctypes.c_void_p) for x in (pointers, block[-block.ctypes.data % 64 :])
    )
    call = functools.partial(repeat, ctypes.c_long(_CALLS), *arrays)
    assert call() == 0
    return call


def our_call(fn, args, expected, folder):
    outjax.export(fn, args, folder / "ours.c", check=False)
    outputs = [*map(np.empty_like, expected)]
    types = ["const double *"] * len(args) + ["double *"] * len(outputs)
    arrays = (f"arrays[{n}]" for n in range(len(types)))
    loop = _OUR_LOOP % {"types": ", ".join(types), "arrays": ", ".join(arrays)}
    return _bound(folder / "ours.c", loop, args, outputs), outputs


def peer_call(fn, args, expected, folder):
    symbols = [casadi.SX.sym(f"x{n}", len(x)) for n, x in enumerate(args)]
    # Its matrices are column-major.
    results = [casadi.densify(y).T for y in fn(*symbols)]
    generator = casadi.CodeGenerator("peer.c")
    generator.add(casadi.Function("peer", symbols, results, {"cse": True}))
    generator.generate(f"{folder}/")
    outputs = [*map(np.empty_like, expected)]
    return _bound(folder / "peer.c", _PEER_LOOP % {"inputs": len(args)}, args, outputs), outputs


def measure(name, folder):
    """The program's row of the table."""
    in_jax, in_casadi, args = PROGRAMS[name]()
    expected = [*map(np.asarray, jax.jit(in_jax)(*args))]
    rivals = {
        "ours": our_call(in_jax, args, expected, folder),
        "peer": peer_call(in_casadi, args, expected, folder),
    }
    for _, outputs in rivals.values():
        for got, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-10, 1e-12)
    seconds = time_in_turn({rival: call for rival, (call, _) in rivals.items()}, rounds=41)
    times = (f"{1e6 * seconds[rival] / _CALLS:.3g} µs" for rival in rivals)
    return [f"`{name}`", *times, f"{seconds['peer'] / seconds['ours']:.2f}×"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    names = parser.parse_args().names
    on_cores()
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name in names or PROGRAMS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, Path(folder)))
    results = table(["Program", "C", "CasADi", "Gain"], rows)
    if names:
        print(results)
    else:
        publish("c.md", "casadi", f"{results}\n\n{describe_machine()} CasADi {casadi.__version__}.")


if __name__ == "__main__":
    main()
