"""Keras on JAX: its names, its ways to take several inputs, its errors and its state."""

import numpy as np
import onnx
import pytest

import outjax
from outjax.errors import TraceError
from outjax.files.signature import MAIN
from outjax.targets.onnx import runner
from outjax.targets.tflite.runner import Runner
from tests.keras_on_jax import keras_on_jax, with_random_weights
from tests.support import assert_same, normal

A, B = normal(2, 3), normal(2, 4)


@pytest.fixture(scope="module")
def keras():
    with keras_on_jax() as module:
        yield module


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def two_towers(keras, as_dict=False):
    user, item = keras.Input((3,), name="user"), keras.Input((4,), name="item")
    joined = keras.layers.Dense(4, name="tower")(user) * item
    outputs = [keras.layers.Dense(1, name="score")(joined), keras.layers.Dense(2)(joined)]
    return keras.Model({"user": user, "item": item} if as_dict else [user, item], outputs)


@pytest.mark.parametrize(
    ("args", "shapes", "names"),
    [
        ((A, B), ("b, 3", "b, 4"), ["user", "item"]),
        ([A, B], None, ["user", "item"]),
        (([A, B],), "b, _", ["user", "item"]),
        ({"user": A, "item": B}, {"user": "b, 3", "item": "b, 4"}, ["item", "user"]),
    ],
)
def test_inputs_outputs_and_layers_keep_their_names(args, shapes, names, keras, path):
    model = two_towers(keras, isinstance(args, dict))
    signature = outjax.export(model, args, path, shapes=shapes, check=False).signatures[MAIN]
    assert [port.name for port in signature.inputs] == names
    assert [port.name for port in signature.outputs] == ["score", "output_1"]
    assert any("/tower/" in f"/{node.name}" for node in onnx.load(path).graph.node)
    named = {"user": A, "item": B}
    expected = model(named if isinstance(args, dict) else [A, B])
    assert_same(runner.open_session(path).run(None, named), expected)


def test_a_subclass_takes_its_list_of_inputs_and_runs_as_in_predict(keras, path):
    class Noisy(keras.Model):
        def __init__(self):
            super().__init__()
            self.flip = keras.layers.RandomFlip()  # which trains unless it is told not to

        def call(self, pair):
            return self.flip(pair[0]) - pair[1]

    images = [normal(4, 3, 3, 1, seed=n) for n in range(2)]
    signature = outjax.export(Noisy(), images, path, check=False).signatures[MAIN]
    assert [port.name for port in signature.inputs] == ["pair_0", "pair_1"]
    assert_same(runner.run_file(path, images), images[0] - images[1])


def test_the_error_of_a_layer_is_its_real_cause(keras, path):
    class Gate(keras.layers.Layer):
        def call(self, x):
            return x if x.sum() > 0 else -x

    class Strict(keras.layers.Layer):
        def call(self, x):
            raise ValueError("the width must be even")

    with pytest.raises(TraceError, match=r"(?s)layer Gate: A Python `if`.*x if x.sum"):
        outjax.export(Gate(), A, path)
    with pytest.raises(TraceError, match=r"(?s)layer Strict.*must be even.*test_keras_models.py"):
        outjax.export(Strict(), A, path)


def test_on_another_back_end_the_error_says_which_to_choose(keras, path, monkeypatch):
    class Foreign(keras.layers.Layer):
        def call(self, x):
            return np.asarray(x)  # as TensorFlow and PyTorch begin

    layer = Foreign()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(TraceError, match=r"(?s)Keras runs on torch.*KERAS_BACKEND=jax"):
        outjax.export(layer, A, path)


def test_a_layer_without_weights_yet_is_refused_and_left_so(keras, path):
    layer = keras.layers.Dense(2, name="head")
    with pytest.raises(TraceError, match="head is not built"):
        outjax.export(layer, A, path)
    assert not layer.weights
    assert np.asarray(layer(A)).shape == (2, 2)


def test_a_stateful_layer_streams(keras, tmp_path):
    layers = [keras.Input((5, 4), batch_size=1), keras.layers.LSTM(3, stateful=True, name="memory")]
    model, path = with_random_weights(keras.Sequential(layers)), tmp_path / "model.tflite"
    chunks = [normal(1, 5, 4, seed=n) for n in range(3)]
    with pytest.raises(TraceError, match=r'(?s)variables: .*memory/.*state="ports"'):
        outjax.export(model, chunks[0], path)
    report = outjax.export(model, chunks[0], path, state="internal", check=False)
    assert [port.name for port in report.signatures[MAIN].inputs] == ["inputs"]
    run = Runner(path)
    for x in chunks:
        assert_same(run(x), model(x))
