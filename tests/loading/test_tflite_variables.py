"""Other people's TFLite files with variables, as pure functions, against LiteRT."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import outjax
from tests.loading.test_tflite_builtins import Model, tensor
from tests.loading.tflite_models import write_tflite
from tests.support import assert_same, normal


class Stream(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(normal(3, 3), name="weights")
        self.level = tf.Variable(normal(2, 3, seed=9), name="level")
        self.rises = tf.Variable(0, name="rises")

    def plain(self, x):
        return tf.tanh(self.level.assign_add(x @ self.weights))

    def with_control_flow(self, x):
        def step(n):
            self.level.assign(self.level / 2 + x @ self.weights)
            return [n + 1]

        tf.while_loop(lambda n: n < 2 + self.rises, step, [0])
        tf.cond(x[0, 0] > 0, lambda: self.rises.assign_add(1), lambda: self.rises + 0)
        return self.level + tf.cast(self.rises, tf.float32)


def assert_streams_alike(path, chunks):
    interpreter, loaded = Interpreter(str(path)), outjax.load(path)
    interpreter.allocate_tensors()
    state = loaded.initial_state
    for x in chunks:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        y, state = jax.jit(loaded)(x, state)
        assert_same(y, interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    return loaded


@pytest.mark.parametrize(
    ("method", "state"), [("plain", ["level"]), ("with_control_flow", ["level", "rises"])]
)
def test_variables_that_change_are_state_and_others_weights(method, state, tmp_path):
    model, spec = Stream(), tf.TensorSpec([2, 3])
    function = tf.function(getattr(model, method), autograph=False).get_concrete_function(spec)
    tf.saved_model.save(model, str(tmp_path / "saved"), function)
    path = tmp_path / "model.tflite"
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert())
    loaded = assert_streams_alike(path, [normal(2, 3, seed=n) for n in range(4)])
    assert list(loaded.initial_state) == state
    assert [x.shape for x in loaded.weights.values()] == [(3, 3)]


def test_a_fused_lstm_takes_its_state_if_it_is_given(tmp_path):
    def gates(*shape):
        return [normal(*shape, seed=seed) for seed in range(4)]

    operands = [tensor(2, 4, 3), *gates(5, 3), *gates(5, 5), *[None] * 3, *gates(5), None, None]
    operands += [tensor(2, 5, isVariable=True) for _ in range(2)]
    options = schema.UnidirectionalSequenceLSTMOptionsT(schema.ActivationFunctionType.TANH)
    model = Model().add("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, tensor(2, 4, 5), options)
    chunks = [normal(2, 4, 3, seed=n) for n in range(3)]
    loaded = assert_streams_alike(write_tflite(tmp_path, model), chunks)
    np.testing.assert_array_equal(loaded(chunks[0]), loaded(chunks[0], loaded.initial_state)[0])
