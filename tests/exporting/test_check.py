"""The check refuses wrong files, and no right ones."""

import os
import subprocess
import sys

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import outjax
from outjax.errors import MismatchError, OutjaxError
from outjax.frontend.shapes import smallest_sizes
from tests.support import normal


def exported_wrongly(right, wrong):
    """A function that JAX computes as `right`, and a file as `wrong`."""
    primitive = Primitive("two_faced")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(right, multiple_results=False))
    outjax.register_definition(primitive)(wrong)
    return primitive.bind


@pytest.mark.parametrize(
    ("expected", "error"),
    [([1e5, 0.1, 0.2], [0, 8.9, -9.2]), ([9e5] * 7 + [0.1], [0] * 7 + [0.05])],
)
def test_a_large_element_does_not_excuse_the_small_ones(tmp_path, expected, error):
    fn = exported_wrongly(lambda x: x, lambda x: x + np.float32(error))
    with pytest.raises(MismatchError, match="values differ"):
        outjax.export(fn, np.float32(expected), tmp_path / "m.onnx")


def test_what_is_left_of_large_terms_may_be_inexact(tmp_path):
    signal = np.float32(900 * np.cos(2 * np.pi * 3 * np.arange(500) / 500))
    report = outjax.export(jnp.fft.rfft, signal, tmp_path / "m.onnx")
    assert report.error > 2e-3


@pytest.mark.parametrize("decompose", [jnp.linalg.eigh, jnp.linalg.svd])
def test_vectors_with_other_signs_are_named_as_the_cause(tmp_path, decompose):
    x = normal(8, 8)
    with pytest.raises(MismatchError, match=r"(?s)only up to sign.*test_check.py"):
        outjax.export(lambda x: decompose(x), x @ x.T, tmp_path / "m.onnx")


def test_the_smallest_free_size_is_tried(tmp_path):
    with pytest.raises(MismatchError, match="at n = 1"):
        outjax.export(lambda x: x + (x.shape[0] == 1), normal(5), tmp_path / "m.onnx", shapes="n")


def test_the_smallest_sizes_meet_the_constraints():
    found = smallest_sizes({"a": 40, "b": 20}, ["a >= 2*b", "b >= 3"])
    assert next(found) == {"a": 6, "b": 3}


def test_a_lossy_file_reports_the_share_of_integers_that_differ(tmp_path):
    weights, x = normal(256, 1000), normal(500, 256, seed=1)
    path = tmp_path / "m.onnx"
    report = outjax.export(lambda x: (x @ weights).argmax(-1), x, path, quantize="int8")
    assert 0 < report.differing == report.error < 0.2
    assert "% of the integer values differ" in str(report)
    assert "at most" not in str(report)


def nested(x, depth=40):
    if depth == 0:
        return x
    return lax.cond(x[0, 0] > -depth, lambda x: nested(x + 1, depth - 1), lambda x: x * 2, x)


@pytest.mark.parametrize(
    ("fn", "shapes"), [(nested, None), (lambda x: jnp.searchsorted(x[:, 0], x[:, 1]), "n, 3")]
)
def test_a_valid_function_that_cannot_be_exported_gets_its_line(tmp_path, fn, shapes):
    with pytest.raises(OutjaxError, match=r"at test_check\.py:\d+"):
        outjax.export(fn, normal(6, 3), tmp_path / "m.onnx", shapes=shapes)


def test_a_fault_of_ours_gets_the_line_too(tmp_path, monkeypatch):
    monkeypatch.setattr("outjax.targets.onnx.writer.Writer.several", lambda *_, **__: 1 / 0)
    with pytest.raises(OutjaxError, match=r"(?s)ZeroDivisionError.*at test_check\.py:\d+"):
        outjax.export(lambda x: jax.nn.relu(x), normal(3), tmp_path / "m.onnx")


def test_a_killed_export_is_cleared_away_and_a_running_one_is_not(tmp_path):
    dies = (
        "import os, pathlib, sys, outjax.files.storage as s\n"
        "with s.staged(pathlib.Path(sys.argv[1])): os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", dies, tmp_path / "a.onnx"], check=False)
    [draft] = (path for path in tmp_path.iterdir() if path.is_dir())
    (draft / "old" / "moved_aside.txt").write_text("the user's")
    (tmp_path / ".outjax-busy").mkdir()
    with filelock.FileLock(tmp_path / ".outjax-busy.lock"):
        outjax.export(jnp.sin, normal(3), tmp_path / "b.onnx")
        left = {path.name for path in tmp_path.iterdir()}
    assert left == {".outjax-busy", ".outjax-busy.lock", "b.onnx", "moved_aside.txt"}


def test_helper_processes_send_no_telemetry():
    code = (
        "import os; from outjax.system.isolation import isolated\n"
        "print(isolated(os.getenv, 'ORT_DISABLE_TELEMETRY'))"
    )
    env = {**os.environ, "ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "1\n"
