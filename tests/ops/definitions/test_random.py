import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import outjax
from outjax import ops
from outjax.ops.definitions.random import random_bits
from outjax.passes.tune import tune
from tests.ops.definitions.support import assert_conforms
from tests.support import assert_exports, normal

KEY_DATA = np.array([0xFEDCBA98, 7], np.uint32)


@pytest.mark.parametrize(
    ("target", "partitionable"), [("onnx", True), ("tflite", True), ("onnx", False)]
)
def test_bits_are_exact(target, partitionable):
    def function(key, seed):
        keys = random.split(random.fold_in(key, seed), 3)
        narrow = jax.vmap(lambda k: random.bits(k, (5,), np.uint8))(keys)
        return keys, narrow, random.bits(random.key(seed), (3, 3))

    with jax.threefry_partitionable(partitionable):
        assert_conforms(target, function, random.wrap_key_data(KEY_DATA), np.int32(-5))


def test_the_setting_that_counts_is_the_one_at_tracing():
    def function(key):
        with jax.threefry_partitionable(False):
            return random.bits(key, (3,))

    assert_conforms("onnx", function, KEY_DATA)


def test_distributions():
    def function(key, rate):
        return random.normal(key, (6,)), random.permutation(key, 6), random.poisson(key, rate)

    assert_conforms("onnx", function, KEY_DATA, np.array([0.5, 30], np.float32))


def test_a_free_number_of_draws(tmp_path):
    def function(key, x):
        return x + random.uniform(key, x.shape)

    others = [(KEY_DATA, normal(5, 3))]
    path = tmp_path / "f.onnx"
    assert_exports(
        function, (KEY_DATA, normal(2, 3)), path, shapes=(None, "b, 3"), other_args=others
    )


def walk_with_keys_given(key, x):
    return lax.scan(lambda x, k: (jnp.sin(x) + random.uniform(k, (3,)), x), x, random.split(key, 6))


def walk_with_key_carried(key, x):
    def step(state, _):
        key, draw = random.split(state[0])
        return (key, jnp.sin(state[1]) + random.uniform(draw, (3,))), state

    return lax.scan(step, (key, x), length=6)


@pytest.mark.parametrize("walk", [walk_with_keys_given, walk_with_key_carried])
def test_draws_move_out_of_a_scan(walk):
    graph = outjax.trace(walk, (KEY_DATA, normal(3)))._functions[0].graph
    loops = [n for n in tune(graph).nodes if n.op is ops.scan]
    assert loops
    assert not any(n.op is random_bits for loop in loops for n in loop.attrs["body"].nodes)
    assert_conforms("onnx", walk, KEY_DATA, normal(3))


def test_a_draw_that_depends_on_the_state_stays_in_the_scan():
    def function(key):
        def step(count, _):
            return count + random.bits(random.fold_in(key, count)) % 5, count

        return lax.scan(step, np.uint32(0), length=5)

    assert_conforms("onnx", function, KEY_DATA)


@pytest.mark.parametrize("partitionable", [True, False])
def test_sixty_four_bits(partitionable):
    def function(seed):
        key = random.key(seed)
        return random.bits(key, (3,), np.uint64), random.uniform(key, (2,), np.float64)

    with jax.enable_x64(), jax.threefry_partitionable(partitionable):
        assert_conforms("onnx", function, np.int64(-(2**40) - 5))
