"""Which operators a file holds."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import outjax
from benchmarks.workloads import WORKLOADS
from outjax.targets.onnx import model
from tests.hard_cases import CASES, _linen_fn
from tests.support import assert_exports, normal

X = normal(2, 4, 6, 8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("operator", "fn"),
    [
        ("ReduceMean", lambda x: jnp.mean(x, (1, 2), keepdims=True)),
        ("ReduceMean", lambda x: x.sum((1, 2)) / 24),
        ("Softmax", jax.nn.softmax),
        ("Softmax", jax.vmap(jax.nn.softmax, in_axes=3, out_axes=3)),
        ("Softmax", jax.vmap(jax.nn.softmax, in_axes=1, out_axes=1)),
        ("Gelu", jax.nn.gelu),
        ("Gelu", lambda x: jax.nn.gelu(x, approximate=False)),
        ("LayerNormalization", jax.nn.standardize),
        ("Resize", lambda x: jax.image.resize(x, (2, 8, 12, 8), "linear")),
    ],
)
def test_one_operator(operator, fn, path):
    assert assert_exports(fn, (X,), path).operators == {operator: 1}


def test_bincount_is_short_and_right_out_of_range(path):
    ids = np.array([0, 0, 1, -5, 3, 2**31 - 1, -(2**31)], np.int32)
    report = assert_exports(lambda ids: jnp.bincount(ids, length=3), (ids,), path)
    assert report.operators.total() <= 8


def test_batch_norms_fold_and_transposes_cancel(path):
    operators = outjax.export(*WORKLOADS["resnet_nnx"](), path, check=False).operators
    assert set(operators) == {"Transpose", "Conv", "Relu", "MaxPool", "Add", "ReduceMean", "Gemm"}
    assert (operators["Transpose"], operators["Add"]) == (1, 3)
    assert outjax.export(*CASES["nhwc_conv_chain"](), path).operators["Transpose"] == 2


@pytest.mark.parametrize(("operator", "cell"), [("LSTM", nn.LSTMCell(5)), ("GRU", nn.GRUCell(5))])
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrent_cells_are_whole(operator, cell, reverse, path):
    fn = _linen_fn(nn.RNN(cell, reverse=reverse, return_carry=True), X[0])
    report = assert_exports(fn, (X[0],), path, shapes="b, t, 8", other_args=[(X[1, :3, :2],)])
    assert report.operators[operator] == 1


@pytest.mark.parametrize("opset", range(13, 27))
def test_every_opset(opset, path):
    def block(x):
        x = jax.nn.dot_product_attention(x, x, x, is_causal=True)
        x = jax.nn.gelu(x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6))
        return nn.avg_pool(x, (2, 2)), lax.bitcast_convert_type(jnp.round(x), jnp.int32) << 1

    assert_exports(block, (X,), path, opset=opset)
    written = onnx.load(path)
    onnx.checker.check_model(written, full_check=True)
    assert [(entry.domain, entry.version) for entry in written.opset_import] == [("", opset)]
    assert written.ir_version == onnx.helper.find_min_ir_version_for(written.opset_import)


def test_a_loop_counter_needs_no_guards(path):
    def shift(x):
        return lax.fori_loop(1, 4, lambda i, y: y.at[:, i].set(y[:, i - 1] + x[:, i]), x)

    assert not {"Where", "Clip", "Less"} & set(assert_exports(shift, (X,), path).operators)


def test_a_composite_keeps_its_attributes(path):
    scaled = lax.composite(lambda x, *, gain, name: x * gain, "my.scale")
    assert_exports(lambda x: scaled(x, gain=0.5, name="half"), (X,), path)
    [node] = onnx.load(path).graph.node
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert attributes == {"gain": 0.5, "name": b"half"}


def test_nodes_are_named_after_the_users_code(path):
    def predict(x):
        return jnp.tanh(x)

    outjax.export(predict, X, path)
    line = predict.__code__.co_firstlineno + 1
    assert onnx.load(path).graph.node[0].name.startswith(f"predict/test_structure.py:{line}/Tanh")


@outjax.composite("my.swirl")
def swirl(x, turns):
    return jnp.sin(x * turns) * x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: swirl(swirl(x, 2), 2),
        jax.vmap(lambda x: swirl(x, 2), in_axes=1),
        jax.grad(lambda x: swirl(x, 2).sum()),
        lax.composite(lambda x: jnp.sin(x) * x, "my.swirl"),
    ],
)
def test_a_composite_is_a_named_function(fn, path):
    assert_exports(fn, (X,), path, shapes="b, ...", other_args=[(X[:1],)])
    written = onnx.load(path)
    onnx.checker.check_model(written, full_check=True)
    assert written.functions[0].name == "my.swirl"
    assert "Sin" in [node.op_type for function in written.functions for node in function.node]
    called = {node.op_type for node in written.graph.node if node.domain}
    assert called == {function.name for function in written.functions}


def test_the_gradient_is_a_checked_function_that_shares_the_weights(path):
    weights = normal(8, 400)
    report = outjax.export(lambda x: jnp.tanh(x @ weights), X, path, with_gradient=True)
    assert [function.name for function in onnx.load(path).functions] == ["vjp"]
    assert report.size < 1.5 * weights.nbytes


def test_tied_weights_are_stored_once(path):
    table = jnp.asarray(normal(500, 16))
    report = assert_exports(lambda ids: table[ids] @ table.T * 2, (np.arange(4, dtype="i"),), path)
    assert report.size < 1.2 * table.nbytes


def test_large_weights_go_beside_the_file(path, monkeypatch):
    monkeypatch.setattr(model, "LARGEST_EMBEDDED_BYTES", 1000)
    first, second = normal(8, 300), normal(200, 300)
    assert_exports(lambda x: x @ first @ second.T, (X,), path, tolerance=1e-3)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 2000


def test_a_residual_before_a_norm_escapes_the_slow_fusion(tmp_path):
    def fn(x, y):
        return jax.nn.standardize(x + y)

    args = normal(2, 5, 8), normal(2, 5, 8, seed=1)
    report = assert_exports(fn, args, tmp_path / "model.onnx")
    assert report.operators == {"Sum": 1, "LayerNormalization": 1}


def test_numbers_beside_a_last_axis_of_one(tmp_path):
    def fn(x, limit):
        return jnp.where(x < limit, 0.5, jnp.maximum(x * 3, limit) + 1)

    assert_exports(fn, (normal(20, 10, 1), np.float32(0.2)), tmp_path / "model.onnx")
