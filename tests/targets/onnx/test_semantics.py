"""Places where ONNX Runtime's own kernels differ from JAX, and free sizes of every kind."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.targets.onnx import runner
from tests.hard_cases import _linen_fn
from tests.support import assert_exports, normal

FLOATS = np.array([[1, np.nan, -2, 2.5], [-np.inf, 0, np.inf, 3e9], [-0.5, 7, 7, -3e9]], "f")
INTS = np.array([[2**31 - 1, 2**31 - 1, 5, -(2**31)], [0, -1, 33, -1]], np.int32)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: (x.max(0), x.min(1), x.argmax(1), x.argmin(0)), FLOATS),
        (lambda x: (x.astype(jnp.int32), x.astype(jnp.uint8), x.astype(bool)), FLOATS),
        (lambda x: (lax.round(x), jnp.where(jnp.isnan(x), 0, x)), FLOATS),
        (lambda x: jnp.zeros((2, 4)).at[jnp.array([0, 0, 1])].max(x), FLOATS),
        (lambda x: jax.nn.softmax(jnp.where(jnp.isfinite(x), x, -jnp.inf)), FLOATS),
        (lambda x: (x.sum(1), x.prod(1), x.astype(jnp.uint32).max(0), x @ x.T), INTS),
        (lambda x: (lax.div(x[0], x[1]), lax.rem(x[0], x[1]), x[0] << x[1], x[0] >> x[1]), INTS),
        (lambda x: (x[0][x[1]], jnp.take(x[0], x[1]), x[0].at[x[1]].add(1)), INTS),
        (lambda x: lax.dynamic_update_slice(x, x[:1, :2], (x[1, 2], x[1, 1])), INTS),
        (lambda x: (x[:, :0].sum(1), x[:0] + 1, jnp.concatenate([x[:0], x])), INTS),
    ],
)
def test_awkward_values(fn, x, tmp_path):
    assert_exports(fn, (x,), tmp_path / "model.onnx")


@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e30, np.finfo("f").min, -np.inf])
def test_a_fully_masked_row_of_attention_is_as_in_jax(fill, tmp_path):
    def attend(x, mask):
        return jax.nn.softmax(jnp.where(mask, x @ x.mT, fill)) @ x

    mask = np.tri(5, k=-1, dtype=bool)
    report = assert_exports(attend, (normal(2, 5, 4), mask), tmp_path / "model.onnx")
    assert report.high_level_ops == {"attention": 1}


def test_half_precision_attention_is_whole(tmp_path):
    def attend(x):
        return jax.nn.dot_product_attention(x, x[:, :, :2], x[:, :, 2:], is_causal=True)

    # A depth of 8 aborts JAX 0.12.1's own compiler on AVX2.
    x = normal(2, 6, 4, 5).astype(jnp.bfloat16)
    report = assert_exports(attend, (x,), tmp_path / "model.onnx", tolerance=2**-6)
    assert report.operators["Attention"] == 1


def test_small_sigmoids_stay_precise_under_a_logarithm_or_a_division(tmp_path):
    def loss(x):
        p = jax.nn.sigmoid(x)
        return jnp.log(jnp.clip(p, 1e-30)), 1 / jax.nn.sigmoid(jnp.log(p).mean(0))

    x = np.linspace(-40, 5, 24, dtype="f").reshape(2, 12)
    assert_exports(loss, (x,), tmp_path / "model.onnx")
    gate = assert_exports(lambda x: x * jax.nn.sigmoid(x + 1), (x,), tmp_path / "gate.onnx")
    assert gate.operators["Sigmoid"] == 1


def test_threads_do_not_race_on_repeated_rows(tmp_path):
    path, data, ids = tmp_path / "model.onnx", np.ones((20_000, 64), "f"), np.zeros(20_000, "i")
    outjax.export(lambda data, ids: jax.ops.segment_sum(data, ids, 4), (data, ids), path)
    run = runner.open_file(path, threads=4)
    assert all((run(data, ids)[0][0] == 20_000).all() for _ in range(30))


def loops(x):
    state, history = lax.scan(lambda c, row: (c + row, c * x.shape[0]), x[0], x, reverse=True)
    grown = lax.while_loop(lambda y: jnp.abs(y).sum() < 99, lambda y: 2 * y, state)
    return history, lax.cond(x[0, 0] > 0, jnp.cumsum, lambda y: y + jnp.arange(y.size), grown)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.reshape(-1), jnp.tile(x, (2, 1)).T, jnp.repeat(x, 2, 1), x.size),
        lambda x: (x[1:, ::2], x[-1], x[::-1], jnp.pad(x, 1), jnp.eye(x.shape[0]) @ x),
        lambda x: x[jnp.arange(x.shape[0]), x.argmax(1)],
        lambda x: x.at[0].set(1.0).at[:, -1].add(x[:, 0]),
        lambda x: nn.max_pool(x[None, ..., None], (3, 3), (2, 2), "SAME"),
        lambda x: jax.image.resize(x, (2 * x.shape[0], 2 * x.shape[1]), "nearest"),
        jax.grad(lambda x: jax.checkpoint(lambda y: jnp.tanh(y @ y.T).mean())(x)),
        loops,
    ],
)
def test_free_sizes(fn, tmp_path):
    others = [(normal(5, 3),), (normal(1, 1),)]
    path = tmp_path / "model.onnx"
    assert_exports(lambda x: fn(x), (normal(4, 6),), path, shapes="h, w", other_args=others)


def test_derived_sizes_in_the_spec(tmp_path):
    fn = _linen_fn(nn.Conv(2, (2, 2), 2), normal(1, 4, 6, 3))
    others = [(normal(2, 8, 2, 3),)]
    assert_exports(
        fn,
        (normal(1, 4, 6, 3),),
        tmp_path / "model.onnx",
        shapes="b, 2*h, 2*w, 3",
        other_args=others,
    )


def test_a_scan_over_stacked_layers_has_no_loop(tmp_path):
    layers = normal(6, 4, 4) / 2

    def network(x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0]

    report = assert_exports(network, (normal(2, 4),), tmp_path / "model.onnx")
    assert report.operators == {"MatMul": 6, "Tanh": 6}


def test_mutable_references_become_values(tmp_path):
    def count(x):
        total = jax.new_ref(jnp.zeros(3))
        total[1] += x.sum()
        return total[...]

    assert_exports(count, (normal(4),), tmp_path / "model.onnx")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int16", "uint16", "bool"])
def test_a_filled_array_of_a_narrow_type(dtype, tmp_path):
    def fn(x):
        cache = lax.dynamic_update_slice(jnp.ones((4, 3), dtype), x.astype(dtype), (1, 0))
        return cache, jnp.zeros((2, 5), dtype), jnp.broadcast_to(x.astype(dtype), (2, 1, 3))

    assert_exports(fn, (abs(normal(1, 3)),), tmp_path / "model.onnx")
