"""StableHLO in its three homes: an artifact, `call_exported` and a SavedModel."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import outjax
from outjax.cli import main
from outjax.errors import UnsupportedOpError, UsageError
from outjax.loading.load import _format_of, describe
from tests.loading.test_bad_files import assert_refused
from tests.support import assert_exports, assert_same, normal

W, KERNEL, GATES = normal(8, 8, seed=1) / 3, normal(3, 8, 8, seed=2) / 5, normal(16, 32, seed=3) / 4
X = normal(2, 6, 8)


def exported(fn, *args, shapes=None, constraints=(), **options):
    specs = export.symbolic_args_specs(args, shapes, constraints) if shapes else args
    return export.export(jax.jit(fn), **options)(*specs)


def write(folder, function, **options):
    (folder / "model.jax").write_bytes(function.serialize(**options))
    return folder / "model.jax"


def network(x):
    x = lax.conv_general_dilated(x, KERNEL, [2], "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    heads = jax.nn.gelu(x @ W, approximate=False).reshape(*x.shape[:2], 2, 4)
    x = jax.nn.dot_product_attention(heads, heads, heads).reshape(x.shape)

    def cell(state, x):
        i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ GATES, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    start = jnp.zeros((x.shape[0], 8))
    return jax.nn.softmax(lax.scan(cell, (start, start), x.swapaxes(0, 1), reverse=True)[1])


def indexing(x):
    rows, best = x[0], jnp.argmax(x[0], -1)
    return [
        x[:, ::-2, 1:-1],
        jnp.take_along_axis(rows, best[:, None], 1),
        rows.at[best].add(1).at[best[0]].set(0),
        jnp.argmin(x, 1) // 4 + (-best.sum()) % 3,
        jnp.argsort(x, descending=True),
        lax.top_k(x, 2),
        jnp.cumsum(x, 1) + lax.cummax(x, 2, reverse=True),
        lax.dynamic_update_slice(x, x[:, :1], (0, best[0], 0)),
        jnp.pad(x, [(0, 0), (1, 2), (0, 0)]),
        jax.grad(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID").sum()
        )(x),
    ]


def arithmetic(x):
    square = x[0].T @ x[0] + jnp.eye(8)
    key = jax.random.key(jnp.argmax(x[0, 0]))
    return [
        lax.while_loop(lambda y: y.sum() < 900, lambda y: 2 * y, jnp.abs(x)),
        lax.switch(jnp.argmax(x[0, 0]), [jnp.sin, jnp.cosh, lax.erf], x),
        jax.random.normal(key, (3,)),
        (x.astype(jnp.bfloat16) * jnp.asarray(W[0], jnp.bfloat16)).astype(jnp.float32),
        jnp.where(W[0] > 0, jnp.abs(jnp.fft.fft(x)), x**3),
        jnp.linalg.solve(square, jnp.linalg.cholesky(square)),
        jnp.linalg.eigvalsh(square) + jnp.linalg.svd(square, compute_uv=False),
        jnp.linalg.qr(square)[0],
    ]


@pytest.mark.parametrize(("fn", "shapes"), [(indexing, "b, t + 3, 8"), (arithmetic, None)])
def test_operations(tmp_path, fn, shapes):
    loaded = outjax.load(write(tmp_path, exported(fn, X, shapes=shapes and [shapes])))
    assert_same(loaded(X), jax.jit(fn)(X))


def solves(x):
    square = x.conj().T @ x + jnp.eye(8)
    values, vectors = jnp.linalg.eigh(square)
    return [
        jnp.linalg.solve(square, jnp.linalg.cholesky(square)),
        jnp.linalg.qr(x)[0],
        vectors / values @ vectors.conj().T,
        jax.scipy.special.gammaln(values) + jax.scipy.special.digamma(values),
    ]


def inverses(x):
    long = jnp.tile(x, (1, 130))  # past 1,024, a GPU takes another routine
    return [(jnp.linalg.pinv(y), jnp.linalg.svdvals(y)) for y in (x, x.T, long, long.T)]


def tridiagonal(x):
    return lax.linalg.tridiagonal_solve(x[0].at[0].set(0), x[1] + 5, x[2].at[-1].set(0), x.T)


@pytest.mark.parametrize(
    ("fn", "platform"),
    [
        *((solves, platform) for platform in ("cpu", "cuda", "rocm", "tpu")),
        *((inverses, platform) for platform in ("cuda", "rocm")),
        *((tridiagonal, platform) for platform in ("cpu", "cuda", "tpu")),
    ],
)
def test_linear_algebra_from_each_platform(tmp_path, fn, platform):
    x = X[0] + 1j * X[1] if fn is inverses else X[0]
    loaded = outjax.load(write(tmp_path, exported(fn, x, platforms=[platform])))
    assert_same(jax.jit(loaded)(x), jax.jit(fn)(x))


def test_an_empty_array_from_a_gpu(tmp_path):
    function = exported(lambda x: jnp.empty(W.shape).at[0].set(x[0])[0], W, platforms=["cuda"])
    assert_same(outjax.load(write(tmp_path, function))(W), W[0])


def test_what_rests_on_a_tpus_order_is_refused(tmp_path):
    path = write(tmp_path, exported(jnp.linalg.pinv, W, platforms=["tpu"]))
    with pytest.raises(UnsupportedOpError, match=r'platforms=\["cpu"\]'):
        outjax.load(path)(W)


@pytest.mark.parametrize(("home", "platform"), [("artifact", "cuda"), ("call", "cpu")])
def test_a_network_keeps_its_free_sizes_and_its_high_level_ops(tmp_path, home, platform):
    function = exported(network, X, shapes=["b, t, 8"], platforms=[platform])
    loaded = outjax.load(write(tmp_path, function)) if home == "artifact" else function.call
    options = {"shapes": "b, t, 8", "other_args": [(normal(1, 1, 8),), (normal(3, 9, 8),)]}
    report = assert_exports(loaded, (X,), tmp_path / "new.onnx", **options)
    direct = outjax.export(network, X, tmp_path / "direct.onnx", shapes="b, t, 8", check=False)
    assert report.high_level_ops == direct.high_level_ops
    assert {"attention", "gelu", "layer_norm", "lstm", "softmax"} <= report.high_level_ops.keys()


def test_gradients_weights_and_conversion(tmp_path):
    path = write(tmp_path, exported(network, X, shapes=["b, 2*t, 8"], constraints=["t <= 9"]))
    loaded = outjax.load(path)
    assert [w.shape for w in loaded.weights.values()] == [KERNEL.shape, W.shape, GATES.shape]
    assert_same(*(jax.grad(lambda x, f=f: f(x)[0, 0, 0])(X) for f in (loaded, network)))
    with pytest.raises(UsageError, match="cannot take the shape"):
        loaded(normal(1, 5, 8))
    with pytest.raises(UsageError, match="not among those that it was exported for"):
        loaded(normal(1, 20, 8))
    assert main(["convert", str(path), str(tmp_path / "new.tflite")]) == 0
    [signature] = describe(tmp_path / "new.tflite").signatures.values()
    assert (str(*signature.inputs), signature.constraints) == ("x: float32[b, 2*t, 8]", ("t <= 9",))


def test_pytrees_keywords_keys_platforms_and_a_stored_gradient(tmp_path):
    Pair = collections.namedtuple("Pair", ["low", "high"])
    export.register_namedtuple_serialization(Pair, serialized_name="tests.Pair")

    def fn(batch, unused, key, *, scale):
        noise = jax.random.uniform(key, (2,))
        return {"pair": Pair(batch["x"] * lax.stop_gradient(scale), noise), "count": batch["n"] + 1}

    args = {"x": normal(2), "n": np.int32(3)}, normal(1), jax.random.key(0)
    function = export.export(jax.jit(fn), platforms=["tpu", "cpu"])(*args, scale=np.float32(2))
    loaded = outjax.load(write(tmp_path, function, vjp_order=1))
    assert_same(loaded(*args, scale=3.0), fn(*args, scale=np.float32(3)))
    assert jax.grad(lambda scale: loaded(*args, scale=scale)["pair"][0].sum())(3.0) == 0


def test_a_savedmodel_from_jax2tf(tmp_path):
    import tensorflow as tf
    from jax.experimental import jax2tf

    def fn(w, x):
        return jax.nn.softmax(jax.nn.gelu(x @ w))[:, ::2]

    module = tf.Module()
    module.w = tf.Variable(W, name="w")
    converted = jax2tf.convert(fn, polymorphic_shapes=[None, "b, t, 8"])
    module.f = tf.function(
        lambda x: converted(module.w, x), [tf.TensorSpec([None, None, 8])], False
    )
    tf.saved_model.save(module, str(tmp_path / "saved"), module.f.get_concrete_function())
    loaded = outjax.load(tmp_path / "saved")
    gradient = jax.grad(lambda weights: loaded(X, weights=weights)[0, 0, 0])(loaded.weights)
    assert_same(gradient["w"], jax.grad(lambda w: fn(w, X)[0, 0, 0])(W))
    options = {"shapes": "b, t, 8", "other_args": [(normal(1, 3, 8),)]}
    report = assert_exports(loaded, (X,), tmp_path / "new.onnx", **options)
    assert {"gelu", "softmax"} <= report.high_level_ops.keys()


def test_an_operation_that_has_no_rule(tmp_path):
    function = exported(jnp.linalg.eigvals, W)
    assert_refused(write(tmp_path, function), "lacks: lapack_sgeev_ffi")
    with pytest.raises(UnsupportedOpError, match=r"(?s)lapack_sgeev_ffi.*test_stablehlo.py"):
        outjax.export(lambda x: function.call(x).real, W, tmp_path / "new.onnx")


def test_an_artifact_can_start_with_any_offset(tmp_path):
    path = write(tmp_path, exported(jnp.sin, X))
    whole = path.read_bytes()
    for offset in range(whole[0], 256, 4):  # 60 is "<"
        path.write_bytes(bytes([offset]) + bytes(3 + offset - whole[0]) + whole[4:])
        assert _format_of(path) == "stablehlo"
    assert_same(outjax.load(path)(X), np.sin(X))


def test_damaged_artifacts(tmp_path):
    path = write(tmp_path, exported(lambda x: jnp.tanh(x @ W), X))
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for length in np.linspace(9, len(whole) - 20, 12, dtype=int):
        path.write_bytes(whole[:length])
        assert_refused(path, "cut short")
    for _ in range(40):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(len(damaged), size=3)] = rng.integers(256, size=3)
        path.write_bytes(damaged.tobytes())
        try:
            describe(path)
            jax.eval_shape(outjax.load(path), X)
        except outjax.OutjaxError:
            refused += 1
    assert refused > 10


def test_functions_cannot_multiply_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("outjax.loading.stablehlo.module.MAX_STEPS", 1000)
    fn = jax.jit(jnp.sin)
    for _ in range(12):
        fn = jax.jit(lambda x, inner=fn: inner(inner(x)))
    assert_refused(write(tmp_path, exported(fn, X)), "expand to more than")
