"""Which tensors are weights, and training them through quantisation."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from outjax.cli import main
from outjax.loading.load import describe
from tests.loading.onnx_models import assert_loads, parse, run_onnx, write
from tests.support import assert_same, normal

X, W = normal(8, 64), normal(64, 64, seed=1) / 8
STEP = np.float32(np.abs(W).max() / 63)
CODES = np.rint(W / STEP).astype(np.int8)
QUANTISED = {
    "fixed": """
        q = QuantizeLinear(x, coarse, middle)
        moved = Reshape(q, shape)
        real = DequantizeLinear(moved, coarse, middle)
        kernel = DequantizeLinear(w, step)
        product = MatMul(real, kernel)
        out = QuantizeLinear(product, coarse, middle)
        y = DequantizeLinear(out, coarse, middle)""",
    "operators": """
        q = QuantizeLinear(x, coarse, middle)
        out = QLinearMatMul(q, coarse, middle, w, step, nought, coarse, middle)
        y = DequantizeLinear(out, coarse, middle)""",
    "dynamic": """
        q, scale, zero = DynamicQuantizeLinear(x)
        whole = MatMulInteger(q, w, zero, nought)
        real = Cast <to = 1> (whole)
        both = Mul(scale, step)
        y = Mul(real, both)""",
}


def quantised(folder, kind):
    text = f"g (float[8, 64] x) => (float[8, 64] y) {{ {QUANTISED[kind]} }}"
    grid = {"coarse": np.float32(0.04), "middle": np.uint8(128), "nought": np.int8(0)}
    return write(folder, text, **grid, w=CODES, step=STEP, shape=[8, 64])


@pytest.mark.parametrize("kind", QUANTISED)
def test_gradients_pass_straight_through(tmp_path, kind):
    loaded = assert_loads(quantised(tmp_path, kind), X, tolerance=0.041)
    assert_same(loaded.weights, {"w": CODES * STEP})
    pulled = jax.grad(lambda x, weights: loaded(x, weights=weights).sum(), (0, 1))(
        X, loaded.weights
    )
    ones = np.ones((8, 64), np.float32)
    assert_same(pulled, (ones @ (CODES * STEP).T, {"w": X.T @ ones}), 0.15)


@pytest.mark.parametrize("kind", ["operators", "dynamic"])
def test_a_quantised_file_stays_quantised(tmp_path, kind):
    path, new, back = quantised(tmp_path, kind), tmp_path / "new.tflite", tmp_path / "back.onnx"
    for source, target in ((path, new), (new, back)):
        assert main(["convert", str(source), str(target)]) == 0
        assert sum(describe(target).weights.values()) < 1.2 * CODES.size
        assert describe(target).has_grids == (kind == "operators")
    assert describe(new).operators.keys() <= {"QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"}
    assert_same(run_onnx(back, X), run_onnx(path, X), 0.09)


def test_constant_nodes_are_weights_and_statistics_and_tables_are_not(tmp_path):
    text = """
    g (float[8, 64] x) => (float[8, 64] y) {
        centred = Sub(x, average)
        spectrum = MatMul(centred, basis)
        placed = Add(spectrum, positions)
        product = MatMul(placed, kernel)
        shifted = Add(product, bias)
        normal = BatchNormalization(shifted, gain, shift, mean, variance)
        raised = Add(normal, three)
        y = Mul(raised, learnt)
    }"""
    angles = np.arange(64)[:, None] * np.arange(64) / 64
    trained = {
        "kernel": W,
        "bias": np.zeros(64),
        "gain": np.ones(64),
        "shift": X[0],
        "learnt": [0.73129],
    }
    fixed = {"average": X[1], "mean": X[2], "variance": np.abs(X[3]), "three": [3]}
    fixed |= {"basis": np.cos(2 * np.pi * angles) / 8, "positions": np.sin(angles[1:9])}
    model = parse(text)
    for name, value in (trained | fixed).items():
        tensor = onnx.numpy_helper.from_array(np.float32(value))
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
    onnx.save(model, tmp_path / "model.onnx")
    loaded = assert_loads(tmp_path / "model.onnx", X)
    assert loaded.weights.keys() == trained.keys()
    assert not np.allclose(loaded(X, weights={"mean": X[4]}), loaded(X))

    def loss(weights):
        return jnp.mean(loaded(X, weights=weights) ** 2)

    stepped = jax.tree.map(
        lambda w, g: w - 1e-3 * g, loaded.weights, jax.grad(loss)(loaded.weights)
    )
    assert loss(stepped) < loss(loaded.weights)
