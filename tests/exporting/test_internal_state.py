"""State that stays inside a TFLite file or a SavedModel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from flax import nnx

import outjax
from outjax.errors import MismatchError
from outjax.targets.tflite import variables
from tests.support import assert_same, normal

CHUNKS = [normal(length, 3, seed=length) for length in (2, 5, 1, 2)]
X = CHUNKS[0]


class Meter(nnx.Module):
    def __init__(self):
        self.level, self.seen = nnx.Variable(jnp.arange(3.0)), nnx.Variable(False)
        self.key, self.count = nnx.Variable(jax.random.key(1)), nnx.Variable(0)

    def feed(self, x):
        self.key[...], draw = jax.random.split(self.key[...])
        self.count.set_value(self.count.get_value() + x.shape[0])
        self.level[...] = jnp.where(self.seen.get_value(), self.level[...] / 2, 1) + x.sum(0)
        self.seen.set_value(jnp.array(True))
        return x * self.level[...] + jax.random.uniform(draw) + self.count.get_value()

    def peek(self, x):
        return x + self.level[...]

    def reset(self, x):
        self.level[...] = x[0]
        return self.count.get_value()


def in_litert(path):
    interpreter = Interpreter(str(path))
    runners = {name: interpreter.get_signature_runner(name) for name in ("feed", "peek", "reset")}
    return lambda name, x: runners[name](x=x)["output"]


def in_tensorflow(path):
    model = tf.saved_model.load(str(path))
    return lambda name, x: model.signatures[name](x=tf.constant(x))["output"]


@pytest.mark.parametrize(
    ("format", "opened"), [("tflite", in_litert), ("savedmodel", in_tensorflow)]
)
def test_functions_share_the_state_inside_a_file(format, opened, tmp_path):
    model, path = Meter(), tmp_path / "meter"
    functions = {"feed": model.feed, "peek": model.peek, "reset": model.reset}
    args = dict.fromkeys(functions, X)
    report = outjax.export(functions, args, path, format=format, shapes="t, 3", state="internal")
    assert [port.name for port in report.signatures["feed"].inputs] == ["x"]
    assert "level: float32[3]" in str(report)
    run, loaded = opened(path), outjax.load(path)
    state = loaded.initial_state
    for name, x in zip(["peek", "feed", "feed", "peek", "reset", "feed"], CHUNKS * 2):
        expected = jnp.asarray(functions[name](x))
        y, state = loaded.signatures[name](x, state)
        assert_same((run(name, x), y), (expected, expected))


def test_the_check_sees_state_that_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "_is_copy", lambda *_: True)
    total = jax.new_ref(np.zeros(3, np.float32))

    def add(x):
        y = total[...] + x
        total[...] = x[0]
        return y

    with pytest.raises(MismatchError):
        outjax.export(add, X, tmp_path / "model.tflite", state="internal")
