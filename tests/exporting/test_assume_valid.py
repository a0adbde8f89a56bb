"""`assume_valid=True` drops the guards that the promise covers, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from tests.support import assert_same, normal

TABLE, IDS = normal(9, 4), np.array([3, 0, 8, -2], np.int32)
on_both_formats = pytest.mark.parametrize("format", ["onnx", "tflite"])


@pytest.mark.parametrize(
    ("format", "expected"), [("onnx", {"Gather": 1}), ("tflite", {"FLOOR_MOD": 1, "GATHER": 1})]
)
def test_a_lookup_only_counts_negative_indices_from_the_end(format, expected, tmp_path):
    program = outjax.trace(lambda table, ids: table[ids], (TABLE, IDS))
    path = tmp_path / f"f.{format}"
    assert program.save(path, assume_valid=True).operators == expected
    assert len(program.save(path, check=False).operators) > len(expected)


@on_both_formats
def test_indexing_loses_its_bounds(format, tmp_path):
    def function(x, ids, at):
        rows = lax.scan(lambda total, n: ((total + x)[n], None), x[0], ids)[0]
        updated = lax.dynamic_update_slice(x, x[:2], (at, 0))
        return rows, updated, jnp.take(x, ids, 0), x.at[ids].add(1), x[ids, ids - ids + at]

    arguments = TABLE, IDS, np.int32(2)
    report = outjax.export(function, arguments, tmp_path / f"f.{format}", assume_valid=True)
    assert not {"Min", "Max", "Clip", "MINIMUM", "MAXIMUM"} & set(report.operators)


@on_both_formats
def test_kernels_that_skip_nan_are_used_bare(format, tmp_path):
    def function(x):
        return x.argmax(-1), x.max(0), jnp.sort(x), lax.top_k(x, 2)

    x = np.array([[0, -0.0, -np.inf, -1], [np.inf, 3, np.inf, -0.0]], np.float32)
    program, path = outjax.trace(function, (x,)), tmp_path / f"f.{format}"
    bare, guarded = program.save(path, assume_valid=True), program.save(path, check=False)
    assert not {"IsNaN", "ReduceL1", "SUM", "RELU"} & set(bare.operators)
    assert {"IsNaN", "RELU"} & set(guarded.operators)


def test_what_the_program_asks_for_itself_stays(tmp_path):
    def function(x, ids):
        clipped = x[jnp.clip(ids, 0, 8)]
        found = jnp.nonzero(ids > 0, size=2)[0]  # which drops indices out of range
        unless = x.at[jnp.where(ids > 5, 9, 0)].add(1, mode="drop")
        return clipped, found, unless, jnp.where(jnp.isnan(x / x), 7, x)

    path, arguments = tmp_path / "f.onnx", (np.maximum(TABLE, 0), np.array([40, 1, 2, -30], "i4"))
    outjax.export(function, arguments, path, assume_valid=True, check=False)
    assert_same(outjax.load(path)(*arguments), jax.jit(function)(*arguments))


def test_an_index_along_a_free_size_stays_guarded(tmp_path):
    options = {"shapes": ("n, 4", "m"), "assume_valid": True}
    report = outjax.export(lambda x, ids: x[ids], (TABLE, IDS), tmp_path / "f.onnx", **options)
    assert "Min" in report.operators


def test_the_promise_is_a_flag(tmp_path):
    with pytest.raises(outjax.OutjaxError, match="neither True nor False"):
        outjax.export(jnp.sin, TABLE, tmp_path / "f.onnx", assume_valid="no")
