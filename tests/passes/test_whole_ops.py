"""Spellings that become one operator, or a faster form, in real files."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx
from jax import lax

from tests.support import assert_exports, normal

IMAGE, W = normal(2, 9, 60, 8), normal(8, 8) / 3
KERNEL = normal(1, 1, 8, 8)


def convolved(x):
    return lax.conv_general_dilated(
        x, KERNEL, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def block_first(x):
    n, h, w, _ = x.shape
    return x.reshape(n, h, w, 2, 2, -1).transpose(0, 1, 3, 2, 4, 5).reshape(n, 2 * h, 2 * w, -1)


def channel_first(x):
    n, h, w, _ = x.shape
    return x.reshape(n, h, w, -1, 2, 2).transpose(0, 1, 4, 2, 5, 3).reshape(n, 2 * h, 2 * w, -1)


@pytest.mark.parametrize("ending", ["onnx", "tflite"])
def test_depth_to_space(ending, tmp_path):
    def fn(x):
        return block_first(x[:1]), channel_first(x), channel_first(jnp.tanh(convolved(x)))

    options = {"shapes": "b, h, w, 8", "other_args": [(normal(1, 2, 3, 8),)]}
    operators = assert_exports(fn, (IMAGE,), tmp_path / f"m.{ending}", **options).operators
    assert operators["DepthToSpace"] + operators["DEPTH_TO_SPACE"] == 3


@pytest.mark.parametrize(("ending", "shapes"), [("onnx", "2, h, w, 8"), ("tflite", None)])
def test_resizing_with_anti_aliasing(ending, shapes, tmp_path):
    def fn(x):
        wide = jnp.tile(x, (1, 1, 4, 1))
        return [jax.image.resize(wide, (2, 14, 200, 8), method) for method in ("linear", "cubic")]

    others = [(normal(2, 31, 3, 8),)] if shapes else []
    report = assert_exports(
        fn, (IMAGE,), tmp_path / f"m.{ending}", shapes=shapes, other_args=others
    )
    assert report.high_level_ops["resize"] == 2
    assert report.operators["Resize"] == 2 or report.operators["GATHER"]


@pytest.mark.parametrize("shape", [(1, 1, 8), (8,)])
def test_norms_of_one_row_in_a_loop(shape, tmp_path):
    norms = [kind(8, rngs=nnx.Rngs(0)) for kind in (nnx.LayerNorm, nnx.RMSNorm)]
    for norm in norms:
        norm.scale[...] = normal(8)

    def fn(x, n):
        return lax.fori_loop(0, n, lambda _, x: norms[1](norms[0](x) * (1 + x @ W) + x @ W.T), x)

    report = assert_exports(fn, (normal(*shape), np.int32(2)), tmp_path / "m.onnx")
    assert (report.high_level_ops["layer_norm"], report.high_level_ops["rms_norm"]) == (1, 1)


def test_a_norm_that_is_multiplied_out(tmp_path):
    def fn(x):
        scale = lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * (1 + x[:, :1] @ W)
        return x * scale + (x[:, :1] @ W.T - x.mean(-1, keepdims=True) * scale)

    assert "LayerNormalization" in assert_exports(fn, (IMAGE[0],), tmp_path / "m.onnx").operators


@pytest.mark.parametrize("reverse", [False, True])
def test_a_masked_lstm_keeps_its_state_through_any_gaps(reverse, tmp_path):
    cell = nnx.LSTMCell(8, 3, rngs=nnx.Rngs(0))

    def fn(xs, mask, start):
        def step(state, item):
            new, _ = cell(state, item[0])
            state = jax.tree.map(lambda new, old: jnp.where(item[1][:, None], new, old), new, state)
            return state, state[1]

        return lax.scan(step, (start, -start), (xs, mask), reverse=reverse)

    def arguments(steps):
        mask = normal(steps, 4, seed=2) > np.float32([0, -9, 9, 2])
        return np.where(mask[..., None], normal(steps, 4, 8), np.nan), mask, normal(4, 3)

    options = {"shapes": ("t, b, 8", "t, b", "b, 3"), "other_args": [arguments(2000)]}
    report = assert_exports(fn, arguments(6), tmp_path / "m.onnx", tolerance=1e-5, **options)
    assert report.operators["LSTM"] == 1


@pytest.mark.parametrize("ending", ["onnx", "tflite"])
def test_a_gru_that_resets_before_its_product(ending, tmp_path):
    z, r, n = (normal(11, 3, seed=seed) / 3 for seed in range(3))

    def step(h, x):
        update, reset = (jax.nn.sigmoid(jnp.hstack([x, h]) @ w + w[0]) for w in (z, r))
        h = (1 - update) * h + update * jnp.tanh(jnp.hstack([x, reset * h]) @ n + n[0])
        return h, h

    args = normal(2, 3), normal(5, 2, 8)
    report = assert_exports(lambda h, xs: lax.scan(step, h, xs), args, tmp_path / f"m.{ending}")
    assert report.high_level_ops["gru"] == 1


def test_suppressing_boxes_computes_on_columns_that_are_cut_once(tmp_path):
    def suppress(boxes, scores):
        def step(state):
            best = boxes[jnp.argmax(state[1])]
            sides = jnp.minimum(best[2:], boxes[:, 2:]) - jnp.maximum(best[:2], boxes[:, :2])
            return state[0] + 1, jnp.where(jnp.clip(sides, 0).prod(-1) > 0.1, -9.0, state[1])

        return lax.while_loop(lambda state: state[0] < 5, step, (0, scores))[1]

    corners = normal(300, 2)
    args = np.hstack([corners, corners + 1]), normal(300)
    report = assert_exports(suppress, args, tmp_path / "m.onnx")
    assert "ReduceProd" not in report.operators
    [loop] = [node for node in onnx.load(report.path).graph.node if node.op_type == "Loop"]
    values = loop.attribute[0].g.value_info
    shapes = [[axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in values]
    assert [300, 1] in shapes
    assert [300, 2] not in shapes
