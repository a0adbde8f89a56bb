import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from conformance.cases import Case
from conformance.verdicts import run_on
from tests.ops.definitions.support import AWKWARD, assert_conforms, on_both_targets
from tests.support import normal

SMALL_NEAR_ZERO = (lax.expm1, lax.log1p, lax.erf, lax.erf_inv, lax.asin, lax.atan, lax.cbrt)
HYPERBOLIC = (lax.sinh, lax.asinh, lax.atanh)
OTHERS = (lax.acos, lax.cosh, lax.acosh, lax.erfc, lax.lgamma, lax.digamma, lax.bessel_i1e)


@on_both_targets
def test_float_functions_place_nan_and_infinity(target):
    x = np.concatenate([AWKWARD, 3 * normal(40)])
    assert_conforms(target, lambda x: [f(x) for f in SMALL_NEAR_ZERO + HYPERBOLIC + OTHERS], x)


@on_both_targets
def test_small_results_keep_their_relative_precision(target):
    def functions(x, far):
        return [*(f(x) for f in SMALL_NEAR_ZERO + HYPERBOLIC), lax.erfc(far)]

    arguments = np.geomspace(1e-20, 0.9, 60, dtype="f4"), np.linspace(0, 8, 30, dtype="f4")
    for got, wanted in zip(run_on(target, Case(functions, arguments)), functions(*arguments)):
        np.testing.assert_allclose(got, wanted, rtol=2e-5)


@on_both_targets
def test_the_sign_of_zero_is_kept(target):
    # random.binomial divides by log1p(-0), and never ends if that is +0.
    zeros = np.array([0, -0.0], np.float32)
    assert_conforms(target, lambda x: [1 / f(x) for f in (lax.log1p, lax.erf_inv)], zeros)


@on_both_targets
def test_functions_of_two_floats(target):
    def functions(x, y, order, q):
        return lax.atan2(x, y), lax.rem(x, y), lax.polygamma(order, q), lax.zeta(order + 2, q)

    x, y = np.meshgrid(AWKWARD, AWKWARD)
    order, q = np.meshgrid(np.arange(4, dtype="f4"), np.array([0.1, 1, 7.5, 300, -0.3], "f4"))
    assert_conforms(target, functions, x, y, order, q)


@on_both_targets
def test_the_bits_of_floats_are_exact(target):
    def functions(x, bits):
        floats = [lax.nextafter(x, -x[::-1]), lax.reduce_precision(x, 5, 10)]
        floats.append(lax.bitcast_convert_type(bits, np.float32))
        return [*floats, *(lax.bitcast_convert_type(x, d) for d in (np.int32, np.uint8))]

    powers = np.float32(2) ** np.arange(-126, 128, 11, dtype="f4")
    x = np.concatenate([AWKWARD, powers, np.nextafter(2 * powers[:-1], 0), 1e5 * normal(20)])
    arguments = x, x.view(np.uint32)
    for got, wanted in zip(run_on(target, Case(functions, arguments)), functions(*arguments)):
        np.testing.assert_array_equal(got, wanted)


@on_both_targets
@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_integer_ops_at_the_extremes(target, dtype):
    def functions(x, y):
        shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
        binary = (lax.div, lax.rem, lax.bitwise_and, lax.bitwise_or, lax.mulhi, *shifts)
        return [*(f(x, y) for f in binary), lax.clz(x), lax.population_count(x), lax.sign(x), ~x]

    info = np.iinfo(dtype)
    values = np.array([info.min, info.max, info.max // 2 + 1, -1, -7, 0, 1, 3, 7, 31, 32])
    assert_conforms(target, functions, *np.meshgrid(*[values.astype(dtype)] * 2))


@on_both_targets
def test_complex_functions_on_their_branch_cuts(target):
    def functions(z):
        unary = (jnp.sqrt, jnp.exp, jnp.log, jnp.log1p, jnp.tanh, jnp.arcsin, jnp.arccosh, jnp.abs)
        return [*(f(z) for f in unary), z / z[::-1], z ** z[::-1], jnp.sort(z), jnp.prod(z)]

    z = np.array([-4, 3, 0.5j, -2j, 1e-6 + 1e-6j, -1.5 + 2j, 3 - 0.25j], np.complex64)
    assert_conforms(target, functions, z)


@on_both_targets
def test_complex_values_pass_through_control_flow(target):
    def function(z, rows):
        def step(state, w):
            count, total = state
            return (count + 1, lax.cond(w.real > 0, jnp.add, jnp.multiply, total, w)), total

        (_, total), history = lax.scan(step, (0, z[0]), z)
        total = lax.while_loop(lambda t: jnp.abs(t) < 100, lambda t: t * (1 + 2j), total)
        return total, history.at[rows].multiply(z[:3])

    z = (normal(5) + 1j * normal(5, seed=1)).astype(np.complex64)
    assert_conforms(target, function, z, np.array([1, 1, 9], np.int32))


def test_float64_keeps_its_precision():
    def functions(x):
        return [f(x) for f in (lax.erfc, lax.lgamma, lax.atan, lax.log1p, lax.erf_inv)]

    x = np.linspace(0.01, 0.99, 20)
    with jax.enable_x64():
        for got, wanted in zip(run_on("onnx", Case(functions, (x,))), functions(x)):
            np.testing.assert_allclose(got, wanted, rtol=1e-13, atol=1e-14)
