"""Every format has the initial state where its own users can get it."""

import ctypes
import json
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import outjax
from conformance.toolchains import shell
from outjax.cli import main
from outjax.files.signature import MAIN
from outjax.loading.load import describe
from tests.support import assert_same, normal

CHUNKS = [normal(3, seed=n) for n in range(3)]
IN_NODE = """
import { load } from "./site/model.js";
const model = await load();
let state = model.initialState();
const results = [];
for (const chunk of CHUNKS) {
  let y;
  [y, ...state] = await model.run([{ data: Float32Array.from(chunk), shape: [3] }, ...state]);
  results.push([...y.data]);
}
console.log(JSON.stringify(results));
"""


class Echo(nnx.Module):
    def __init__(self):
        self.gain = nnx.Variable(jnp.full((2, 3), 0.5))
        self.heard, self.last = nnx.Variable(True), nnx.Variable(jnp.arange(3.0))

    def __call__(self, x):
        y = jnp.where(self.heard.get_value(), x + self.gain[0] * self.last[...], x)
        self.gain[...] *= 0.5
        self.heard.set_value(x[0] > 0)
        self.last[...] = y
        return y


echo = Echo()


@pytest.fixture(scope="module")
def expected():
    model = Echo()
    return np.stack([model(x) for x in CHUNKS])


def streamed(path):
    loaded, results = outjax.load(path), []
    state = loaded.initial_state
    for x in CHUNKS:
        y, state = loaded(x, state)
        results.append(y)
    return np.stack(results)


def test_in_c(tmp_path, expected):
    outjax.export(echo, CHUNKS[0], tmp_path / "echo.c", state="ports", check=False)
    declared = "void echo_initial_state(float *gain, bool *heard, float *last);"
    assert declared in (tmp_path / "echo.h").read_text()
    shell(["cc", "-Wall", "-Werror", "-shared", "-fPIC", "echo.c", "-o", "a.so", "-lm"], tmp_path)
    library, scratch = ctypes.CDLL(str(tmp_path / "a.so")), np.empty(1 << 12, np.uint8)
    scratch = scratch[-scratch.ctypes.data % 64 :]

    def call(function, *arrays):
        return function(*(ctypes.c_void_p(x.ctypes.data) for x in arrays))

    state = [np.ones(6, np.float32), np.zeros(1, bool), np.ones(3, np.float32)]
    call(library.echo_initial_state, *state)
    results = np.empty_like(expected)
    for x, y in zip(CHUNKS, results):
        old, state = state, [*map(np.empty_like, state)]
        assert call(library.echo, x, *old, y, *state, scratch) == 0
    assert_same(results, expected)


def test_in_javascript(tmp_path, expected):
    outjax.export(echo, CHUNKS[0], tmp_path / "site", format="web", runtime="none", state="ports")
    script = tmp_path / "main.mjs"
    script.write_text(IN_NODE.replace("CHUNKS", json.dumps(np.stack(CHUNKS).tolist())))
    printed = subprocess.check_output(["node", script], timeout=60)
    assert_same(np.float32(json.loads(printed)), expected)


def test_the_command_line_exports_state_and_converts_it_either_way(tmp_path, expected):
    first, inside, outside = (tmp_path / x for x in ("a.onnx", "b.tflite", "c.tflite"))
    unchecked = ("--state", "ports", "--no-check")
    assert main(["export", f"{__name__}:echo", "f32[3]", "-o", str(first), *unchecked]) == 0
    assert main(["convert", str(first), str(inside), "--state", "internal"]) == 0
    assert main(["convert", str(inside), str(outside), *unchecked]) == 0
    for path, count in ((first, 4), (inside, 1), (outside, 4)):
        assert len(describe(path).signatures[MAIN].inputs) == count
        assert_same(streamed(path), expected)
