"""What a loop keeps in registers, and what it computes only once."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.codegen import generate_loops, kernels
from outjax.codegen import machine as machines
from outjax.codegen.loops.ir import For, Value, walk
from tests.codegen.test_large_kernels import plan_of
from tests.support import assert_same, normal


def biquad(z, x):
    y = 0.2 * x + z[0]
    return jnp.stack([0.4 * x + 0.5 * y + z[1], 0.2 * x - 0.3 * y]), y


def swapped(state, x):
    a, b, c = state
    return (b, a, jnp.roll(c, 1) * 0.5 + a * x), c


def changed_in_a_branch(z, x):
    return lax.cond(x > 0, lambda z: z * 0.5 + x, lambda z: z, z + 1), z


def changed_in_a_loop(z, x):
    return lax.while_loop(lambda z: z.sum() > 1, lambda z: z * 0.5, z + jnp.abs(x)), z


def changed_at_an_index(z, x):
    return (z * 0.9).at[jnp.abs(3 * x).astype(int)].add(x), z[::-1]


@pytest.mark.parametrize(
    "step, state",
    [
        (biquad, normal(2)),
        (swapped, (np.float32(1), np.float32(2), normal(11))),
        *((f, normal(5)) for f in (changed_in_a_branch, changed_in_a_loop, changed_at_an_index)),
    ],
)
def test_the_state_of_a_scan(step, state):
    def run(state, xs):
        return lax.scan(step, state, xs)

    xs = normal(201)
    assert_same(outjax.jit(run, native=True)(state, xs), jax.jit(run)(state, xs), 1e-5)


def test_a_filter_loads_only_its_input():
    plan = plan_of(lambda xs: lax.scan(biquad, jnp.zeros(2), xs)[1], normal(2000))
    program = generate_loops(plan, machines.AVX2)
    [loop] = (s for s in walk(program.main.body) if type(s) is For)
    loads = [x for x in walk(loop.body) if type(x) is Value and x.op == "load"]
    assert {x.attr[0] for x in loads} == {program.inputs[0]}


def dense(a, x):
    return jnp.linalg.solve(a + 9 * jnp.eye(len(a)), x)


def tridiagonal(a, x):
    return lax.linalg.tridiagonal_solve(a[0].at[0].set(0), a[1] + 3, a[2], x[:, None])[:, 0]


@pytest.mark.parametrize("solve", [dense, tridiagonal])
def test_a_fixed_matrix_is_factored_before_the_loop(solve):
    def run(a, x):
        return lax.fori_loop(0, 7, lambda _, x: solve(a, jnp.cos(x)), x)

    args = normal(20, 20), normal(20)
    assert_same(outjax.jit(run, native=True)(*args), jax.jit(run)(*args), 1e-4)
    steps = plan_of(run, *args).steps
    [loop] = (x for x in steps if isinstance(x, kernels.Repeat) and x.count == 7)
    pivoting = "absolute"
    assert pivoting in kernels.format_steps(steps)
    assert pivoting not in kernels.format_steps([loop])


def test_a_check_in_a_loop_of_no_trips_does_not_fire():
    def run(count, x):
        return lax.fori_loop(0, count, lambda _, y: y + eqx.error_if(x, x < 0, "negative"), x)

    fast = outjax.jit(run, native=True)
    assert fast(0, np.float32(-1)) == -1
    with pytest.raises(Exception, match="negative"):
        fast(2, np.float32(-1))
