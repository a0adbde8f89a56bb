"""Weights and activations in float8 and int4, on which no runtime computes."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.targets.onnx import runner
from tests.support import assert_exports, assert_same, normal

X = normal(2, 64)
PACKED = np.random.default_rng(0).integers(0, 256, (64, 32), np.uint8)


def widened(x):
    return x.astype(jnp.float32)


@pytest.mark.parametrize("ending", ["onnx", "tflite", "c"])
def test_weights_and_rounded_activations(ending, tmp_path):
    small, tiny = (jnp.asarray(normal(64, 64) * 2).astype(t) for t in ("float8_e4m3fn", "int4"))

    def fn(x, rows, packed):
        rounded = (x.reshape(8, 16) * 9).astype(small.dtype).reshape(x.shape)
        return (
            lax.dot(rounded, small, preferred_element_type=jnp.float32),
            x @ (widened(tiny) * 0.1) + widened(small[rows]) + widened(tiny[rows]),
            widened((x * 9).astype(jnp.int32).astype(jnp.int4)),
            widened(lax.bitcast_convert_type(packed, jnp.int4).reshape(2, -1)),
        )

    args = X, np.int32([3, 60]), PACKED[0].view(np.int32)
    assert_exports(fn, args, tmp_path / f"m.{ending}", tolerance=1e-3)


def test_packed_weights_stay_in_four_bits(tmp_path):
    codes = np.tile(PACKED, (1, 8))

    def fn(x):
        return x @ (widened(lax.bitcast_convert_type(codes, jnp.int4).reshape(64, -1)) * 0.1)

    report = outjax.export(fn, X, tmp_path / "m.onnx", check=False)
    assert report.size < 1.5 * codes.nbytes
    # Not under `jax.jit`, where JAX 0.10 folds such a constant wrongly.
    assert_same(runner.run_file(report.path, [X]), fn(X))
