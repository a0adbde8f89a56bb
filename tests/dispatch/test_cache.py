import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import outjax
from outjax.dispatch import cache
from tests.support import assert_same, normal

WEIGHTS = normal(80, 80)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Counts compilations, with the cache on."""
    calls, compile_kernel = [], cache.compile_kernel
    monkeypatch.setattr(cache, "compile_kernel", lambda *xs: calls.append(1) or compile_kernel(*xs))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield calls
    jax.config.update("jax_compilation_cache_dir", before)


def layer(weights=WEIGHTS, scale=2.0, message="too large", axis=0):
    def fn(x):
        x = eqx.error_if(x, x[0] > 100, message)
        inner = jax.jit(lambda x: jax.nn.relu(x * weights).sum(axis) * scale)
        return jax.lax.scan(lambda x, _: (jnp.tanh(inner(x)), None), x, length=9)[0]

    return fn


def test_a_kernel_is_compiled_once(compiled):
    x = normal(80)
    first, second = outjax.jit(layer()), outjax.jit(layer())
    np.testing.assert_array_equal(first(x), second(x))
    assert compiled == [1]
    with pytest.raises(outjax.OutjaxError, match=r"(?s)too large.*test_cache\.py"):
        second(x + 200)


def test_the_key_covers_the_program(compiled):
    changed, x = WEIGHTS.copy(), normal(80) / 100
    changed[40, 40] += 1
    options = [{}, {"weights": changed}, {"scale": 2.0000002}, {"message": "other"}, {"axis": 1}]
    for count, each in enumerate(options, 1):
        outjax.jit(layer(**each))(x)
        assert len(compiled) == count


def test_the_key_covers_what_a_primitive_stands_for(compiled):
    primitive = Primitive("cached_twice")
    primitive.def_abstract_eval(lambda x: x)
    for factor in (2, 3):
        outjax.register_definition(primitive)(lambda x, factor=factor: x * factor)
        assert outjax.jit(lambda x: primitive.bind(x))(1.0) == factor


def test_the_key_covers_the_way_of_making_random_bits(compiled):
    key = jax.random.PRNGKey(0)
    for flag in (True, False):
        with jax.threefry_partitionable(flag):
            draw = outjax.jit(lambda key: jax.random.bits(key, (5,)))
            np.testing.assert_array_equal(draw(key), jax.random.bits(key, (5,)))


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped"])
def test_a_damaged_entry_is_compiled_again(compiled, tmp_path, damage):
    x = normal(80)
    expected = outjax.jit(layer())(x)
    [entry] = (tmp_path / "outjax").iterdir()
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes({"empty": b"", "cut": data[:-100], "flipped": data}[damage])
    for _ in range(2):
        assert_same(outjax.jit(layer())(x), expected)
    assert compiled == [1, 1]


def test_a_folder_that_cannot_be_written_costs_a_warning(compiled, tmp_path):
    (tmp_path / "outjax").touch()
    with pytest.warns(RuntimeWarning, match="not cached"):
        assert outjax.jit(jnp.negative)(2) == -2
