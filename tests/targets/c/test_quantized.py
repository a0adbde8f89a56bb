"""The int8 and int4 kernels on each kind of processor, with values that rounding leaves alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from conformance.toolchains import TOOLCHAINS, run_with
from tests.support import assert_same

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(-128, 128, (72, 21), np.int8)
HALVES = RANDOM.integers(-8, 8, (2, 32, 37), np.int8)
CHANNELS, BLOCKS = (2 ** RANDOM.integers(0, 3, shape).astype("f") for shape in [(21,), (2, 1, 37)])
X = RANDOM.integers(-127, 128, (7, 72)).astype("f")
# Each block of a row holds the largest code, and the largest products lie side by side.
BYTES[:, 0], HALVES[..., 0], X[0], X[:, ::32] = -128, 7, -127, 127


def layers(x):
    by_channel = jnp.asarray(BYTES).astype("f") * CHANNELS
    in_blocks = (jnp.asarray(HALVES, jnp.int4).astype("f") * BLOCKS).reshape(64, 37)
    return x @ by_channel, x[:, :64] @ in_blocks, x[1:2] @ by_channel, x[1:2, :64] @ in_blocks


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "layers.c"
    report = outjax.export(layers, X, path, quantize="int8", check=False)
    assert report.operators["ByteProduct"] == 4
    return path


@pytest.mark.parametrize(
    "name", ["clang", "gcc-avx2", "gcc-sse2", "gcc-portable", "aarch64", "sdot"]
)
def test_products_of_bytes_are_exact(name, path, monkeypatch):
    arm = TOOLCHAINS["aarch64"]
    with_dot = arm._replace(compiler=f"{arm.compiler} -march=armv8.2-a+dotprod")
    monkeypatch.setitem(TOOLCHAINS, "sdot", with_dot)
    assert_same(run_with(name, path, [X]), jax.jit(layers)(X), 0)


def test_products_of_bytes_are_exact_in_webassembly(tmp_path):
    options = {"format": "web", "runtime": "none", "quantize": "int8"}
    assert outjax.export(layers, X, tmp_path / "site", **options).relative_error == 0
