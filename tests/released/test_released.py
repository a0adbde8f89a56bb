"""Files written by each released format version still load whole. They are never rewritten."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from outjax.files.signature import MAIN
from outjax.targets.registry import FORMATS
from tests.support import assert_same, normal

WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2) / 4


@jax.custom_vjp
def straight_through(x):
    return jnp.floor(x)


straight_through.defvjp(lambda x: (jnp.floor(x), None), lambda _, cotangent: (cotangent,))


def stored(obs, key):
    """What the files hold, with `shapes=("b, 3", None)` and `with_gradient=True`."""
    return {"y": straight_through(obs["x"] @ WEIGHTS), "keys": (key, None)}


@pytest.mark.parametrize("name", ["v1/model.onnx", "v1/model.tflite", "v1/savedmodel"])
def test_a_released_file_loads(name):
    loaded = outjax.load(Path(__file__).parent / name)
    obs, key = {"x": normal(5, 3)}, jax.random.key(3)
    result = loaded(obs, key)
    assert jax.tree.structure(result) == jax.tree.structure(stored(obs, key))
    assert result["keys"][0] == key
    assert_same(result["y"], stored(obs, key)["y"])
    gradients = (jax.grad(lambda o, f=f: f(o, key)["y"].sum())(obs) for f in (loaded, stored))
    assert_same(*gradients)


def with_state():
    """What the files of version 2 hold. The ONNX file has the state as ports."""
    count, total = jax.new_ref(jnp.int32(1)), jax.new_ref(jnp.arange(2.0))

    def add(x):
        count[...] += 1
        total[...] += x @ WEIGHTS
        return total[...] / count[...]

    return add


@pytest.mark.parametrize("name", ["v2/state.onnx", "v2/state.tflite", "v2/savedmodel"])
def test_a_released_file_keeps_its_state(name):
    loaded, add = outjax.load(Path(__file__).parent / name), with_state()
    state = loaded.initial_state
    assert list(state) == ["count", "total"]
    for x in normal(2, 3):
        y, state = loaded(x, state)
        assert_same(y, add(x))


@pytest.mark.parametrize("name", ["v2/codes.onnx", "v2/codes.tflite", "v2/codes.c"])
def test_a_released_file_keeps_its_integer_ends(name):
    """They hold `x @ WEIGHTS`, calibrated on `normal(64, 3)`, with `io_dtype="int8"`."""
    path, x = Path(__file__).parent / name, normal(64, 3)
    format = FORMATS[path.suffix[1:]]
    [signature] = format.describe.get()(path).signatures.values()
    [taken], [given] = signature.inputs, signature.outputs
    codes = (np.rint(x / taken.scale) + taken.zero_point).astype(np.int8)
    [y] = format.opener.get()(MAIN, [], 1)(path)(codes)
    np.testing.assert_allclose(
        (y.astype(int) - given.zero_point) * given.scale, x @ WEIGHTS, atol=0.1
    )
