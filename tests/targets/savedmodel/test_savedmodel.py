import subprocess
import sys

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf

import outjax
from benchmarks.workloads import WORKLOADS
from outjax.loading.load import describe
from tests.support import assert_exports, assert_same, normal

X, W = normal(2, 3), normal(3, 3, seed=1)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_match_jax_in_plain_ops(name, tmp_path):
    fn, args = WORKLOADS[name]()
    options = {"format": "savedmodel", "with_gradient": False, "tolerance": 1e-3}
    report = assert_exports(fn, args, tmp_path / "m", **options)
    assert report.operators
    assert b"Xla" not in (tmp_path / "m" / "saved_model.pb").read_bytes()


def test_it_runs_with_neither_jax_nor_outjax(tmp_path):
    outjax.export(lambda Obs: {"y": Obs @ W}, X, tmp_path / "m", format="savedmodel", shapes="b, 3")
    script = """
import sys
sys.modules["jax"] = sys.modules["outjax"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
print(float(tf.reduce_sum(model.signatures["serving_default"](Obs=tf.ones([5, 3]))["y"])))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m"], timeout=300)
    assert float(printed) == pytest.approx(5 * W.sum(), rel=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_weights_are_fine_tuned_with_jaxs_gradient(wrap, tmp_path):
    def model(weights, x):
        w, first, second = weights
        return jnp.tanh(x @ w + first) * jax.lax.stop_gradient(x @ w) + second

    # Equal values, and yet two weights.
    weights = [jnp.asarray(W), jnp.zeros(3), jnp.zeros(3)]
    outjax.export(wrap(lambda x: model(weights, x)), X, tmp_path / "m", format="savedmodel")
    restored = tf.saved_model.load(tmp_path / "m")
    with tf.GradientTape() as tape:
        y = restored(X)
    gradients = tape.gradient(y, restored.trainable_variables)
    assert_same(list(gradients), jax.grad(lambda weights: model(weights, X).sum())(weights))
    restored.trainable_variables[0].assign(2 * W)
    assert_same(restored(X), model([2 * W, *weights[1:]], X))


@pytest.mark.parametrize(
    "table", [W, W.astype(float), jnp.asarray(W)], ids=["numpy", "float64", "jax"]
)
def test_signatures_share_one_copy_of_tied_weights(table, tmp_path):
    functions = {"embed": lambda ids: jnp.take(table, ids, 0), "logits": lambda x: x @ table.T}
    args = {"embed": np.array([2, 0], np.int32), "logits": X}
    outjax.export(functions, args, tmp_path / "m", format="savedmodel")
    assert list(describe(tmp_path / "m").weights.values()) == [W.nbytes]
    loaded = outjax.load(tmp_path / "m")
    for name, function in functions.items():
        assert_same(loaded.signatures[name](args[name]), jax.jit(function)(args[name]))


def test_keys_scalars_and_what_a_rule_closes_over(tmp_path):
    key, scale, table = jax.random.key(0), jnp.exp(0.5), jnp.asarray(W)
    project = jax.custom_vjp(lambda x: x @ table)
    project.defvjp(lambda x: (project(x), None), lambda _, dy: (2 * dy @ table,))

    def f(x):
        return (project(x) * scale * jax.random.uniform(key, [3])).sum()

    outjax.export(f, X, tmp_path / "m", format="savedmodel")
    assert_same(jax.grad(outjax.load(tmp_path / "m"))(X), jax.grad(f)(X))


def test_load_gives_pytrees_weights_and_gradients(tmp_path):
    def model(w, batch):
        return {"y": jax.nn.relu(batch["x"] @ w), "n": (batch["n"] + 1,)}

    batch = {"x": X, "n": np.int32(1)}
    shapes = ({"x": "b, 3", "n": None},)
    outjax.export(
        lambda batch: model(W, batch), (batch,), tmp_path / "m", format="savedmodel", shapes=shapes
    )
    f, batch = outjax.load(tmp_path / "m"), {**batch, "x": normal(5, 3)}
    assert jax.tree.structure(f(batch)) == jax.tree.structure(model(W, batch))
    assert_same(f(batch), model(W, batch))
    doubled = {name: 2 * w for name, w in f.weights.items()}
    gradient = jax.grad(lambda weights: (f(batch, weights=weights)["y"] ** 2).sum())(doubled)
    assert_same(gradient, jax.grad(lambda w: (model(w, batch)["y"] ** 2).sum())(2 * W))


def test_load_reads_a_keras_export(tmp_path):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, activation="tanh")])
    model.export(tmp_path / "m", verbose=False)
    f = outjax.load(tmp_path / "m")
    assert_same(jax.jit(f)(X), model(X))
    assert sorted(w.shape for w in f.weights.values()) == [(2,), (3, 2)]


def test_load_calls_tensorflow_for_what_has_no_translation(restored, tmp_path):
    restored(lambda x: tf.math.bessel_i0e(x), tf.TensorSpec([None, 3]))
    assert_same(outjax.load(tmp_path / "model0")(X), tf.math.bessel_i0e(X))


def test_only_a_folder_of_ours_is_replaced(restored, tmp_path):
    options = {"format": "savedmodel", "check": False}
    outjax.export(jnp.sin, X, tmp_path / "m", **options)
    outjax.export(jnp.cos, X, tmp_path / "m", **options)
    assert_same(outjax.load(tmp_path / "m")(X), np.cos(X))
    restored(lambda x: -x, X)
    with pytest.raises(outjax.OutjaxError, match="did not write"):
        outjax.export(jnp.sin, X, tmp_path / "model0", **options)


def test_the_same_input_gives_the_same_bytes(tmp_path):
    def f(x):
        return jax.lax.scan(lambda h, row: (jnp.tanh(h @ W + row),) * 2, x[0], x)

    def contents(name):
        outjax.export(f, X, tmp_path / name, format="savedmodel", check=False)
        assert_same(outjax.load(tmp_path / name)(X), f(X))
        return [p.read_bytes() for p in sorted((tmp_path / name).rglob("*")) if p.is_file()]

    assert contents("a") == contents("b")


def test_bad_folders_are_explained(tmp_path):
    outjax.export(lambda x: x @ W, X, tmp_path / "1", format="savedmodel", check=False)
    with pytest.raises(outjax.OutjaxError, match="Did you mean"):
        outjax.load(tmp_path)
    (tmp_path / "1" / "variables" / "variables.index").unlink()
    with pytest.raises(outjax.OutjaxError, match="TensorFlow cannot read it"):
        outjax.load(tmp_path / "1")
    (tmp_path / "1" / "saved_model.pb").write_bytes(b"not a model")
    with pytest.raises(outjax.OutjaxError, match="damaged"):
        outjax.load(tmp_path / "1")
