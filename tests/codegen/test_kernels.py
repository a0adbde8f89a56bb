"""Native kernels against jax.jit, over the layouts and lengths that loops treat differently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from tests.support import assert_same, normal


def assert_native(fn, *args, tolerance=1e-5):
    fast = outjax.jit(fn, native=True)
    explanation = fast.explain(*args)
    assert explanation.path == "native", explanation.reason
    assert_same(fast(*args), jax.jit(fn)(*args), tolerance)


def integers(*shape, dtype=np.int32, seed=0):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype)
    values.flat[:5] = np.array([limits.min, limits.max, 0, 1, -1]).astype(dtype)
    return values


@pytest.mark.parametrize("length", [0, 1, 3, 8, 17, 32, 71])
def test_every_length_of_tail(length):
    def fn(x):
        y = jnp.tanh(x) * x
        return y, y.sum(), jnp.prod(1 + x / 8), jnp.max(x, initial=-9.0), x > 0, x[::-1], x.cumsum()

    assert_native(fn, normal(length))


@pytest.mark.parametrize("shape", [(2, 3, 4), (5, 1, 37), (19, 6, 2)])
def test_reductions_over_any_axes(shape):
    def fn(x):
        sums = [x.sum(axes) for axes in [0, 1, 2, (0, 1), (0, 2), (1, 2), None]]
        return sums, x.T.max(0), x.min(1), (x > 1).any(2), (x > -2).all(0), x.argmax(2), x.argmin(0)

    assert_native(fn, normal(*shape))


@pytest.mark.parametrize("shape", [(130_001, 1), (16_001, 8), (40_000, 3)])
def test_long_sums_lose_little_to_rounding(shape):
    fast, x = outjax.jit(lambda x: x.sum(0), native=True), np.full(shape, 0.1, np.float32)
    assert fast.explain(x).path == "native"
    np.testing.assert_allclose(fast(x), x.sum(0, float), rtol=1e-5)


def test_nan_reaches_extremes_and_is_hidden_by_where():
    x = normal(3, 21)
    x[1, 20] = x[2, 0] = np.nan
    assert_native(
        lambda x: (x.max(1), x.min(0), x.argmax(1), jnp.maximum(x, 0), jnp.where(x == x, x, 0)), x
    )


def test_data_movement():
    def fn(x):
        y = x * 2
        return (
            y.transpose(2, 0, 1).reshape(15, 4),
            x[::-1, 1::2, ::-2] + 1,
            jnp.concatenate([y, x[:, :0], x[:, :1]], 1),
            jnp.pad(x[0], ((1, 2), (0, 3)), constant_values=7),
            jnp.broadcast_to(x[:, :1], (2, 3, 4, 5)).reshape(6, 20),
            jnp.arange(5) * x[0] + jnp.eye(4, 5),
            x,
            x,
        )

    assert_native(fn, normal(3, 4, 5))


@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (1, 33, 70), (9, 40, 1), (6, 7, 19), (3, 0, 2)])
def test_matrix_products(m, k, n):
    weights = normal(k, n, seed=2)

    def fn(x, y):
        return x @ y, jnp.tanh(x) @ weights, y.T @ x.T, jnp.einsum("ik,jk->ij", x, x)

    assert_native(fn, normal(m, k), normal(k, n, seed=1))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convolutions(layout, groups):
    def fn(x, kernel):
        options = {"dimension_numbers": (layout, "HWIO", layout), "feature_group_count": groups}
        return (
            lax.conv_general_dilated(x, kernel, (1, 1), "SAME", **options) + 1,
            lax.conv_general_dilated(-x, kernel, (2, 3), "VALID", (1, 1), (1, 2), **options),
        )

    x = normal(2, 7, 11, 4) if layout == "NHWC" else normal(2, 4, 7, 11)
    assert_native(fn, x, normal(3, 2, 4 // groups, 12, seed=1))


@pytest.mark.parametrize("length", [5, 300])
def test_library_functions_and_their_vector_forms(length):
    def fn(x):
        unary = (lax.erf, lax.erfc, lax.tan, lax.asin, lax.atan, lax.sinh, lax.asinh, lax.atanh)
        return [f(x) for f in unary], abs(x) ** x, x ** jnp.round(x), jnp.arctan2(x, x[::-1])

    assert_native(fn, normal(length))


def test_batched_and_integer_products():
    assert_native(lambda x, i: (x @ x.mT, jnp.einsum("bij,bik->kj", x, x), i @ i.T),
                  normal(2, 3, 5), integers(3, 9))  # fmt: skip


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32])
def test_integers_wrap_and_never_trap(dtype):
    def fn(x, y):
        x, y = x[:, None], y[None]
        shifts = x << y, x >> y, lax.shift_right_logical(*jnp.broadcast_arrays(x, y))
        return x + y, x * y, x // y, x % y, shifts, abs(x), jnp.sign(x), x < y, x.max(), x / 3

    assert_native(fn, integers(7, dtype=dtype), integers(11, dtype=dtype, seed=1))


def test_conversions():
    x = np.array([np.nan, np.inf, -1e20, -3.7, -0.0, 0.5, 2.5, 300.9, 1.00390625, 7e4], np.float32)
    dtypes = [bool, np.int8, np.uint8, np.int32, np.uint32, np.float16, jnp.bfloat16]
    assert_native(lambda x: [x.astype(dtype) for dtype in dtypes], x, tolerance=0)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision(dtype):
    assert_native(lambda x: (x * x + 1, x.T, x.max()), normal(3, 5).astype(dtype), tolerance=1e-2)


def test_complex_numbers():
    z = (normal(5) + 1j * normal(5, seed=1)).astype(np.complex64)
    assert_native(lambda z, w: (z * w, abs(z), jnp.exp(z).sum()), z, 2 - 1j)
    assert_native(lambda unused, z, x: (abs(z), x), 1j, z, 2.0)


def test_64_bit_types():
    with jax.enable_x64(True):
        x = normal(4, 9).astype(float)
        assert_native(lambda x, n: (jnp.exp(x) @ x.T, n * 2**40), x, 7, tolerance=1e-13)


def test_subnormal_numbers_are_zero_as_in_xla():
    tiny = np.array([1e-40, -1e-39, 2e-38], np.float32)
    assert_native(lambda x: (x != 0, x * 0.25), tiny, tolerance=0)
    assert tiny[0] * 2 > 0  # the processor's mode is put back


@pytest.mark.parametrize("index", [-(2**31), -7, -1, 2, 6, 2**31 - 1])
def test_indices_out_of_range(index):
    def fn(x, i):
        several = jnp.stack([i, 1, i // 2])
        return (
            x[i],
            x[:, several],
            jnp.take(x, several, axis=0),
            x.at[several].add(1.0),
            x.at[several, several].max(0.5),
            x.at[i, 1:].set(x[0, :-1]),
            lax.dynamic_slice(x, (i, i), (2, 3)),
            lax.dynamic_update_slice(x, -x[:2, :2], (i, 1)),
        )

    fast, reference, x = outjax.jit(fn), jax.jit(fn), normal(6, 4)
    assert fast.explain(x, index).path == "native"
    assert_same(fast(x, index), reference(x, index))


def test_an_update_in_place_is_hidden_from_earlier_readers():
    def fn(x, i):
        y = x * 2
        row, whole = y[i], y + 1
        first = y.at[i].set(y[i - 1] * 3)
        return first.at[0].add(first[i]), row, whole

    assert_native(fn, normal(4, 5), 2)


def test_loop_state_moves_as_if_at_once():
    def fn(a, b, n):
        def body(i, state):
            a, b, c, total = state
            return b, a.T + c, c[::-1].at[i % 3, 0].set(total), total + a[0, 1]

        return lax.fori_loop(0, n, body, (a, b, a, 0.0))

    for trips in (0, 1, 4):
        assert_native(fn, normal(3, 3), normal(3, 3, seed=1), trips)


def test_a_loop_keeps_its_scratch_memory_and_its_invariants():
    def fn(x, xs):
        start = jnp.exp(x)

        def step(state, item):
            inner, _ = lax.scan(lambda h, _: (jnp.sin(h) + start, None), state * item, length=3)
            state = lax.cond(item > 0, lambda: inner / inner.sum(), lambda: state.at[1].set(item))
            return state, (state[:2], item)

        return lax.scan(step, start, xs, reverse=True), start

    assert_native(fn, normal(20), normal(6, seed=1))


def test_ops_that_arrive_through_definitions():
    def fn(x, key):
        square = x @ x.T + jnp.eye(4)
        return (
            jnp.linalg.solve(square, x),
            jnp.linalg.cholesky(square),
            jnp.sort(x),
            lax.top_k(x, 2),
            jax.random.normal(key, (3,)),
            jnp.convolve(x[0], x[1]),
        )

    assert_native(fn, normal(4, 6), jax.random.PRNGKey(3), tolerance=1e-4)
