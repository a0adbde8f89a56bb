"""The vectorised functions, against NumPy in higher precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax

NAMES = ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos"]
MOST_ULPS = 4


def samples(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    any_size = np.ldexp(
        rng.uniform(0.5, 1, 20_000), rng.integers(info.minexp + 1, info.maxexp, 20_000)
    )
    largest_exponent = np.log(float(info.max))
    sizes = [
        np.sort(any_size),
        rng.uniform(0, 3, 20_000),
        rng.uniform(0, 1.1 * largest_exponent, 20_000),
        np.arange(2_000) * np.pi / 2,
        [0, 1, np.inf, np.nan, info.max, info.tiny, largest_exponent - 1e-3],
    ]
    x = np.concatenate(sizes).astype(dtype)
    return np.concatenate([x, -x])


def one_at_a_time(function):
    return lambda x: jax.lax.scan(lambda n, y: (n, function(y)), 0, x)[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "is_scalar"), [*((name, False) for name in NAMES), ("sin", True), ("cos", True)]
)
def test_error_is_a_few_units_in_the_last_place(name, is_scalar, dtype):
    x, function = samples(dtype), getattr(jnp, name)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        fast = outjax.jit(one_at_a_time(function) if is_scalar else function, native=True)
        assert fast.explain(x).path == "native"
        actual, exact = fast(x), getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    info = np.finfo(dtype)
    np.testing.assert_allclose(actual[finite], exact[finite], MOST_ULPS * info.eps, info.tiny)
    assert (np.signbit(actual) == np.signbit(exact))[x == 0].all()
