"""Elementwise ops and reductions, on the values where LiteRT's kernels go astray."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.targets.tflite.runner import Runner
from tests.support import normal

NAN, INF, LARGEST = np.nan, np.inf, np.finfo(np.float32).max
AWKWARD = np.array(
    [NAN, INF, -INF, 0, -0.0, 1, -1, 2.5, -2.5, 1e-30, 88.6, -87, 1e9, 1e20, 1e38, LARGEST],
    np.float32,
)
INTEGERS = "int8", "int16", "int32", "uint8", "uint16", "uint32"


def pairs(values):
    return tuple(np.array(list(itertools.product(values, repeat=2)), values.dtype).T)


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, limits.max - 1, 0, 1, 3, 7, -1, -7, 33]).astype(dtype)


def test_unary_floats(exported):
    functions = (
        *(lax.exp, lax.log, lax.sqrt, lax.rsqrt, lax.sin, lax.cos, lax.tanh, lax.logistic),
        *(lax.floor, lax.ceil, lax.round, jnp.round, lax.sign, lax.abs, lambda x: 1 / -x),
    )
    exported(lambda x: [f(x) for f in functions], AWKWARD)


@pytest.mark.parametrize("shape", [(), (1,), (40, 50)])
def test_nan_survives_whatever_the_shape(exported, shape):
    functions = (lax.exp, lax.log, lax.sqrt, lax.sin, jnp.max, lambda x: jnp.clip(x, 1, 2))
    exported(lambda x: [f(x) for f in functions], np.full(shape, NAN, np.float32))


def test_many_angles_small_or_large(exported):
    exported(jnp.cos, normal(2000), other_args=[(normal(2000) * 1e12,)])


def test_binary_floats(exported):
    functions = (lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.atan2, lax.rem, lax.lt, lax.ge)
    exported(lambda x, y: [f(x, y) for f in functions], *pairs(AWKWARD))


def test_extremes_pass_nan_on_when_broadcasting(exported):
    def fn(x, y):
        return jnp.maximum(x[:, None], y), jnp.minimum(x[0], y), jnp.maximum(x, np.arange(16.0))

    exported(fn, AWKWARD, AWKWARD)


def test_reductions_find_nan_anywhere(exported):
    rows = np.array(list(itertools.product([NAN, INF, -INF, 1], repeat=3)), np.float32)
    functions = (jnp.max, jnp.min, jnp.sum, jnp.prod, jnp.mean, jnp.argmax, jnp.argmin, jnp.cumsum)
    exported(lambda x: [(f(x, 1), f(x.T, 0)) for f in functions], rows)


def test_softplus_keeps_small_results(path):
    x = np.linspace(-60, 60, 241, dtype=np.float32)
    outjax.export(jax.nn.softplus, x, path)
    np.testing.assert_allclose(Runner(path)(x)[0], jax.nn.softplus(x), rtol=1e-5)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_as_in_jax(exported, dtype):
    functions = (
        *(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt, lax.eq),
        *(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left),
        *(lax.shift_right_logical, lax.shift_right_arithmetic),
        lambda x, y: (x & 15, jnp.maximum(x + y, 0), x.sum(dtype=dtype), x.max(), x.argmin()),
    )
    exported(lambda x, y: [f(x, y) for f in functions], *pairs(extremes(dtype)))


def test_64_bit_integers(exported):
    with jax.enable_x64():
        x, y = pairs(np.array([-(2**63), 2**63 - 1, 2**40 + 3, -(2**35), 7, -7, 1, 0]))
        functions = (
            *(lax.add, lax.mul, lax.rem, lax.div, lax.max, lax.lt, lax.bitwise_xor),
            *(lax.bitwise_and, lax.shift_right_logical, lax.shift_left),
        )
        exported(lambda x, y: [f(x, y) for f in functions], x, y)


def test_float64_arithmetic_is_refused(path):
    with jax.enable_x64(), pytest.raises(outjax.OutjaxError, match=r"(?s)f64.*test_elementwise"):
        outjax.export(lambda x: x * 2.5, np.ones(3), path)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_rounds_as_in_jax(exported, dtype):
    x = normal(4, 6).astype(dtype)
    exported(lambda x: (x * x[::-1], x.T[1:], jnp.where(x > 0, x, 1), x.astype(jnp.int8)), x)


@pytest.mark.parametrize(("depth", "in_floats"), [(64, True), (2048, False)])
def test_integer_products_use_floats_only_where_exact(exported, depth, in_floats):
    x = np.resize(np.array([127, -128, 125], np.int8), (3, depth))
    operators = exported(lambda x: jnp.matmul(x, x.T, preferred_element_type=jnp.int32), x)
    assert ("BATCH_MATMUL" in operators) == in_floats


def test_a_bfloat16_result_of_other_inputs(path):
    assert outjax.export(lambda x: x.astype(jnp.bfloat16), normal(3), path).operators == {"CAST": 1}
