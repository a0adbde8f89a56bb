"""The schedules that only large arrays get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.codegen import Generator, kernels
from outjax.codegen import machine as machines
from tests.codegen.test_kernels import assert_native
from tests.support import assert_exports, normal


def plan_of(fn, *args):
    [function] = outjax.trace(fn, args)._functions
    return Generator(machines.AVX2).plan_function(function.graph, (), ())


def kinds(fn, *args):
    return {type(step) for step in kernels.walk(plan_of(fn, *args).steps)}


def conv(x, weights, padding="SAME"):
    return lax.conv_general_dilated(
        x, weights, (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC")
    )


def two_layers(channels, padding="SAME"):
    first, second = normal(1, 1, 3, channels), normal(3, 3, channels, 40) / (3 * channels**0.5)
    return lambda x: jax.nn.relu(conv(jax.nn.relu(conv(x, first)), second, padding) + 0.1)


@pytest.mark.parametrize(
    "shape, channels, padding",
    [((1, 16, 16), 64, "SAME"), ((3, 9, 22), 48, "VALID"), ((1, 50, 61), 33, ((2, 0), (1, 3)))],
)
def test_winograd(shape, channels, padding):
    fn, x = two_layers(channels, padding), normal(*shape, 3)
    assert kernels.Transform in kinds(fn, x)
    assert_native(fn, x, tolerance=3e-5)


def test_winograd_with_a_free_batch(tmp_path):
    options = {"shapes": "b, ...", "other_args": [(normal(3, 12, 12, 3),)], "machine": "scalar"}
    assert_exports(two_layers(64), (normal(2, 12, 12, 3),), tmp_path / "f.c", **options)


def test_a_filter_on_raw_inputs_keeps_an_outlier_to_its_own_window():
    weights, x = normal(3, 3, 64, 64), normal(1, 16, 16, 64)
    x[0, 5, 5, 0], x[0, 10, 10, 0] = np.nan, 1e20
    assert_native(lambda x: conv(x, weights), x, tolerance=1e-3)


@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "grouped"])
def test_attention_stores_a_block_of_scores(kind):
    q, k, v = (normal(2, 149, 2 if n and kind == "grouped" else 4, 24, seed=n) for n in range(3))
    mask, bias = normal(2, 1, 149, 149) > 0, normal(1, 4, 149, 149)
    mask[:, :, 7] = False

    def fn(q, k, v, mask, bias):
        options = {"mask": mask, "bias": bias} if kind == "masked" else {}
        return jax.nn.dot_product_attention(q, k, v, is_causal=kind == "causal", **options)

    steps = kernels.walk(plan_of(fn, q, k, v, mask, bias).steps)
    stored = [x.target.shape for x in steps if isinstance(x, kernels.Kernel)]
    assert not any(shape.count(149) > 1 for shape in stored)
    assert_native(fn, q, k, v, mask, bias)


def test_attention_with_free_lengths(tmp_path):
    def fn(q, k):
        return jax.nn.dot_product_attention(q, k, k * 2)

    others = [(normal(2, n, 2, 16), normal(2, m, 2, 16, seed=1)) for n, m in ((1, 1), (300, 37))]
    args, shapes = (normal(1, 5, 2, 16), normal(1, 7, 2, 16)), ("b, n, ...", "b, m, ...")
    assert_exports(fn, args, tmp_path / "f.c", shapes=shapes, other_args=others, machine="x86-64")


@pytest.mark.parametrize("op", [jax.nn.softmax, jax.nn.log_softmax, jax.nn.standardize])
def test_rows_in_blocks(op):
    scale = normal(301)
    assert_native(lambda x: op(x + 1) * scale, normal(3, 157, 301))


@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool])
@pytest.mark.parametrize("shape", [(2, 37, 21), (1, 64, 64), (9, 5, 18)])
def test_transposition(shape, dtype):
    x = (normal(*shape) * 3).astype(int).astype(dtype)
    assert_native(lambda x, y: (x.mT, jnp.maximum(x.mT, y), x.T), x, x.mT[::-1].copy())


def test_a_factor_that_a_loop_does_not_change_is_packed_before_it():
    def fn(h, weights):
        def step(state, _):
            h, changing = state
            return (jnp.tanh(h @ weights.T + h @ changing.T), changing * 0.5), None

        return lax.scan(step, (h, weights), length=30)[0]

    args = normal(12, 48), normal(48, 48) / 9
    assert [type(step) for step in plan_of(fn, *args).steps].count(kernels.Pack) == 1
    assert_native(fn, *args, tolerance=1e-4)


@pytest.mark.parametrize(
    "shape", [(128,), (2048,), (1155,), (2 * 13 * 9,), (1009,), (9, 40), (3, 256), (1 << 14,)]
)
def test_fourier_transforms(shape):
    def fn(x, y):
        spectrum = jnp.fft.rfft(x)
        return jnp.fft.ifft(x + 1j * y), spectrum, jnp.fft.irfft(spectrum * 1j)

    x, y = (normal(*shape, seed=n) / shape[-1] ** 0.5 for n in range(2))
    assert kernels.Butterfly in kinds(fn, x, y)
    assert_native(fn, x, y, tolerance=2e-5)


def test_a_fourier_transform_of_columns_with_a_free_batch(tmp_path):
    options = {"shapes": "b, ...", "other_args": [(normal(n, 16, 24),) for n in (1, 5)]}
    assert_exports(
        lambda x: jnp.fft.fft2(x).real, (normal(2, 16, 24),), tmp_path / "f.c", **options
    )


@pytest.mark.parametrize("shape", [(13, 13), (2, 70, 70)])
def test_cholesky_in_stages(shape):
    m = normal(*shape)
    definite = m @ m.mT / shape[-1] + np.eye(shape[-1], dtype=np.float32)
    assert_native(lambda *ms: [*map(jnp.linalg.cholesky, ms)], definite, -definite)


@pytest.mark.parametrize("shape", [(40, 40), (2, 12, 50), (45, 14)])
def test_lu_in_stages(shape):
    singular = normal(*shape)
    singular[..., 3] = 0
    assert_native(lambda *ms: [*map(lax.linalg.lu, ms)], normal(*shape), singular, tolerance=1e-4)


@pytest.mark.parametrize("columns", [1, 7])
@pytest.mark.parametrize("lower, left_side", [(True, True), (False, True), (True, False)])
def test_triangular_systems_in_stages(columns, lower, left_side):
    a, b = normal(2, 37, 37) / 9 + 2 * np.eye(37, dtype=np.float32), normal(2, 37, columns)
    a[:, *((1, 5) if lower else (5, 1))] = np.nan  # in the half that is not read

    def fn(a, b):
        options = {"lower": lower, "left_side": left_side}
        return [
            lax.linalg.triangular_solve(a, b, transpose_a=flag, unit_diagonal=flag, **options)
            for flag in (False, True)
        ]

    assert_native(fn, a, b if left_side else b.mT.copy(), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_top_k_of_long_rows_keeps_ties_in_order(dtype):
    x = (normal(3, 3001) * 2).round().astype(dtype) + dtype(0)
    x[1] = np.iinfo(dtype).min if dtype == np.int32 else -np.inf
    x[2, [3000, 17]] = 9 if dtype == np.int32 else np.nan
    assert_native(lambda x: lax.top_k(x, 7), x)


@pytest.mark.parametrize("reverse", [False, True])
def test_long_running_sums(reverse):
    def fn(*xs):
        return [op(x, x.ndim - 1, reverse) for x in xs for op in (lax.cumsum, lax.cummax)]

    assert_native(fn, np.abs(normal(5003)), (normal(2, 1500) * 1e8).astype(np.int32))


def test_rows_are_swapped_in_place():
    def fn(x, pairs):
        def swap(x, pair):
            i, j = pair
            return x.at[i].set(x[j]).at[j].set(x[i]), None

        return lax.scan(swap, x, pairs)[0]

    args = normal(30, 30), np.random.default_rng(0).integers(0, 30, (40, 2), np.int32)
    [loop] = (step for step in plan_of(fn, *args).steps if isinstance(step, kernels.Repeat))
    stored = [x.target.shape for x in kernels.walk([loop]) if isinstance(x, kernels.Kernel)]
    assert (30, 30) not in stored
    assert_native(fn, *args)
