"""`NonZero` and `NonMaxSuppression` under `jit`, where the results' shapes are fixed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from outjax.cli import main
from outjax.errors import UnsupportedOpError
from tests.loading.onnx_models import assert_loads, run_onnx, write
from tests.support import assert_exports, assert_same, normal

NUMBERS = {"nought": np.float32(0), "zero": [0], "one": [1], "two": [2], "five": [5]}
MASKED = """
    g (float[n, 4] x) => (float[n, 4] y, float total, float[1] best, float[5] first) {
        mask = Greater(x, nought)
        found = NonZero(mask)
        at = Transpose(found)
        picked = GatherND(x, at)
        logs = Log(picked)
        again = NonZero(mask)
        places = Transpose(again)
        y = ScatterND(x, places, logs)
        total = ReduceSum <keepdims = 0> (logs)
        blank = ConstantOfShape(five)
        longer = Concat <axis = 0> (picked, blank)
        best = ReduceMax(longer)
        first = Slice(longer, zero, five)
    }"""
DETECTOR = """
    g (float[9, 4] boxes, float[9] scores) => (float[5, 4] found, int64[1] count) {
        likely = Greater(scores, nought)
        row = NonZero(likely)
        candidates = Squeeze(row, zero)
        corners = Gather(boxes, candidates)
        chances = Gather(scores, candidates)
        image = Unsqueeze(corners, zero)
        label = Reshape(chances, flat)
        triples = NonMaxSuppression(image, label, five, overlap)
        column = Gather <axis = 1> (triples, two)
        kept = Squeeze(column, one)
        chosen = Gather(corners, kept)
        count = Shape(kept)
        missing = Sub(five, count)
        pads = Concat <axis = 0> (zero, zero, missing, zero)
        found = Pad(chosen, pads)
    }"""


def test_a_masked_update_and_its_gradient(tmp_path):
    path, x = write(tmp_path, MASKED, **NUMBERS), normal(3, 4, seed=2)
    for case in (x, -np.abs(x), np.abs(x)):
        loaded = assert_loads(path, case)
    gradient = jax.jit(jax.grad(lambda x: loaded(x)[1]))(x)
    assert_same(gradient, np.where(x > 0, 1 / x, 0))
    others = [(normal(1, 4),), (normal(7, 4),)]
    assert_exports(loaded, (x,), tmp_path / "again.tflite", shapes="n, 4", other_args=others)


def test_a_detector_that_pads_its_boxes(tmp_path):
    path = write(tmp_path, DETECTOR, **NUMBERS, flat=[1, 1, -1], overlap=np.float32(0.2))
    boxes, scores = normal(4, 9, 4), normal(4, 9, seed=1) + np.float32([[-9], [-1], [0], [9]])
    expected = [np.stack(ys) for ys in zip(*(run_onnx(path, *x) for x in zip(boxes, scores)))]
    assert len(np.unique(expected[1])) > 2
    loaded = outjax.load(path)
    assert_same(jax.jit(jax.vmap(loaded))(boxes, scores), expected)
    assert_same(loaded(boxes[2], scores[2]), [y[2] for y in expected])


def test_a_result_whose_size_is_a_count_is_refused(tmp_path):
    text = DETECTOR.replace("Pad(chosen, pads)", "Identity(chosen)")
    loaded = outjax.load(write(tmp_path, text, **NUMBERS, flat=[1, 1, -1], overlap=np.float32(0)))
    with pytest.raises(UnsupportedOpError, match="NonZero needs the values"):
        jax.jit(loaded)(normal(9, 4), normal(9))


def test_a_length_that_follows_from_values_after_a_count(tmp_path, capsys):
    """As in a speech model, which masks its durations and then counts up to their sum."""
    text = """
    g (float[n] x) => (float[?] y) {
        places = NonZero(x)
        chosen = Gather(x, places)
        total = ReduceSum <keepdims = 0> (chosen)
        y = Range(nought, total, unit)
    }"""
    path = write(tmp_path, text, nought=np.float32(0), unit=np.float32(1))
    x = np.float32([2, 0, 3])
    with pytest.raises(UnsupportedOpError, match="Range needs the values"):
        jax.jit(assert_loads(path, x))(x)
    assert main(["convert", str(path), str(tmp_path / "new.tflite")]) == 1
    assert "Range needs the values" in capsys.readouterr().err


def test_a_count_is_no_free_size_to_bound(tmp_path, capsys):
    text = """
    g (float[n] x) => (float[1, ?] y) {
        places = NonZero(x)
        chosen = Gather(x, places)
        y = Add(chosen, x)
    }"""
    assert main(["convert", str(write(tmp_path, text)), str(tmp_path / "new.tflite")]) == 1
    assert "Add needs the values" in capsys.readouterr().err


def test_a_negative_mean_has_the_phase_pi(tmp_path):
    text = """
    g (float[1, 4, 1] signal) => (float[1, 1, 3] phase) {
        spectrum = STFT(signal, four, "", four)
        x = Gather <axis = 3> (spectrum, real)
        y = Gather <axis = 3> (spectrum, imaginary)
        ratio = Div(y, x)
        angle = Atan(ratio)
        above = Greater(y, nought)
        more = Add(angle, pi)
        less = Sub(angle, pi)
        turned = Where(above, more, less)
        left = Less(x, nought)
        phase = Where(left, turned, angle)
    }"""
    numbers = {"nought": np.float32(0), "pi": np.float32(np.pi), "real": 0, "imaginary": 1}
    loaded, x = outjax.load(write(tmp_path, text, **numbers, four=4)), np.float32([-4, 1, -2, 0])
    assert_same(loaded(x.reshape(1, 4, 1))[0, 0], np.float32([np.pi, np.arctan2(-1, -2), np.pi]))


def test_the_phase_and_magnitude_of_an_empty_bin(tmp_path):
    """As PyTorch writes `angle` and `abs`, and as Kokoro's vocoder meets them."""
    text = """
    g (float[4] y, float[4] x) => (float[4] phase, float[4] size) {
        ratio = Div(y, x)
        angle = Atan(ratio)
        above = Greater(y, nought)
        more = Add(angle, pi)
        less = Sub(angle, pi)
        turned = Where(above, more, less)
        left = Less(x, nought)
        phase = Where(left, turned, angle)
        xx = Pow(x, two)
        yy = Pow(y, two)
        sum = Add(xx, yy)
        size = Sqrt(sum)
    }"""
    loaded = outjax.load(write(tmp_path, text, **NUMBERS, pi=np.float32(np.pi)))
    y, x = np.float32([0, 1, -1, 2]), np.float32([0, -1, -1, 0])
    assert_same(loaded(y, x), (np.arctan2(y, x), np.hypot(y, x)))
    assert jnp.isfinite(jnp.stack(jax.grad(lambda *xs: sum(loaded(*xs)).sum(), (0, 1))(y, x))).all()
