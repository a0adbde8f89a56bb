"""The WebAssembly renderer, in wasmtime against JAX. A wider machine gives vectors in parts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wasmtime
from jax import lax

from conformance.cases import Case
from conformance.verdicts import exported
from outjax.codegen.machine import WASM
from outjax.codegen.render.wasm.encoding import OPCODES, signed, unsigned
from outjax.targets.web import compiled
from tests.support import assert_same, normal

WIDE = dataclasses.replace(WASM, vector_bytes=32, has_fma=True)


@pytest.fixture(params=[WASM, WIDE], ids=["simd", "wide"])
def assert_runs(request, monkeypatch):
    monkeypatch.setattr(compiled, "WASM", request.param)

    def assert_runs(fn, *calls, shapes=None):
        with exported("web", Case(fn, calls[0]), shapes) as run:
            for args in calls:
                assert_same(run(*args), jax.jit(fn)(*args), 1e-5)

    return assert_runs


def test_opcodes_are_those_of_the_text_format():
    immediates = {"v128.const": "i64x2 0 0", "i8x16.shuffle": "0 " * 16}
    for name, opcode in OPCODES.items():
        is_numbered = name.endswith(("_lane", "const")) or name.startswith(("local", "br", "call"))
        text = f"(module (func nop {name} {immediates.get(name, '0' * is_numbered)}))"
        assert b"\0\1" + opcode in wasmtime.wat2wasm(text), name


def test_numbers_at_the_edges_of_their_bytes():
    assert [*map(unsigned, (127, 128))] == [b"\x7f", b"\x80\1"]
    assert [*map(signed, (63, 64, -64, -65))] == [b"\x3f", b"\xc0\0", b"\x40", b"\xbf\x7f"]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers(assert_runs, dtype):
    def ops(x, y):
        shift, flags = y % (8 * x.itemsize), (x < y) ^ (x[::-1] >= 3)
        moved = x << shift, x >> shift, x >> shift[0], x * 16, ~x
        converted = [x.astype(other) for other in ("float32", "float64", "int64", "int16")]
        chosen = jnp.where(flags, x, y), jnp.maximum(x, y), x.min(), flags, flags.any()
        return moved, converted, chosen, lax.div(x, y), lax.rem(x, y)

    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    x, y = rng.integers(limits.min, limits.max, (2, 15), dtype)
    x[:3], y[:3] = (limits.min, limits.max, 7), np.array([-1, 0, 7]).astype(dtype)
    with jax.enable_x64():
        assert_runs(ops, (x, y))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats(assert_runs, dtype):
    def ops(x, y):
        rounded = jnp.round(x), jnp.floor(x), jnp.ceil(x)
        converted = [x.astype(other) for other in ("uint32", "int32", "int64", "uint64", "float16")]
        mixed = jnp.where(x.astype("float32") < 1, y.astype("float64"), 2)
        rows = jnp.outer(y[:5], y).sum(1)
        return rounded, converted, mixed, rows, jnp.minimum(x, y), jnp.sin(x), x**y, jnp.fmod(x, y)

    x = np.array([0.5, 1.5, -2.5, 3e9, -1e19, np.inf, -np.inf, np.nan, 0, 7e6, -3], dtype)
    with jax.enable_x64():
        assert_runs(ops, (x, normal(11).astype(dtype)))


def test_free_sizes_negative_strides_and_swapped_state(assert_runs):
    def walk(x, steps):
        swapped = lax.fori_loop(0, steps, lambda i, s: (s[1], s[0] + i), (x[0], x[-1]))
        return x[::-1, ::-1] * 2, jnp.cumsum(x[1::2], 0), jax.nn.softmax(x @ x.T), swapped

    calls = [(normal(n, m), np.int32(n % 4)) for n, m in ((5, 3), (2, 1), (19, 37))]
    assert_runs(walk, *calls, shapes=("n + 1, m", None))
    assert_runs(lambda x: x[::-1] - x[::-1].sum(), (normal(4099),))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_are_exact(dtype):
    rng = np.random.default_rng(0)
    y = (rng.standard_normal(20_000) * 10.0 ** rng.integers(-20, 20, 20_000)).astype(dtype)
    x = y * np.round(2 ** rng.uniform(-2, 25.5, y.size)).astype(dtype)
    # At multiples, just beside them, and anywhere.
    x = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, 2 * x), x * np.sqrt(y / y / 2)])
    x, y = np.where(abs(x) < 1e-30, 0, x), np.tile(y, 4)
    with jax.enable_x64(), exported("web", Case(jnp.fmod, (x, y))) as run:
        np.testing.assert_array_equal(run(x, y)[0], np.fmod(x, y))
