"""Gathers, scatters, control flow and free sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outjax.targets.tflite.runner import open_interpreter
from tests.support import assert_same, normal

ROWS = np.array([0, 2, -1, 2, 9, -9, 1], np.int32)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "uint32"])
@pytest.mark.parametrize("trailing", [(), (3,)])
def test_scatters(exported, dtype, trailing):
    x, updates = (abs(9 * normal(n, *trailing, seed=n)).astype(dtype) for n in (5, 7))

    def fn(x, rows, updates):
        kinds = "set", "add", "multiply", "min", "max"
        return [getattr(x.at[rows], kind)(updates) for kind in kinds], x.at[rows[1]].set(4)

    assert not any("STABLEHLO" in name for name in exported(fn, x, ROWS, updates))


def test_scattered_extremes_keep_nan_and_infinities(exported):
    x = np.array([-np.inf, np.inf, 1, -np.inf, np.nan], np.float32)
    updates = np.array([-np.inf, np.nan, 3, 1, 0, 0, np.inf], np.float32)
    exported(lambda x, i, u: (x.at[i].max(u), x.at[i].min(u), x.at[i].add(u)), x, ROWS, updates)


@pytest.mark.parametrize("dtype", ["float32", "bool", "uint16", "bfloat16"])
def test_moving_data(exported, dtype):
    def fn(x, i):
        return (
            *(x[i], x[i, i], jnp.take(x, i, 1), x[::-1, ::2], jnp.pad(x, 1, constant_values=1)),
            *(lax.dynamic_slice(x, i[3:5], (2, 2)), lax.dynamic_update_slice(x, x[:2, :2], i[:2])),
            *(jnp.broadcast_to(x, (3, *x.shape)), jnp.concatenate([x, x.T[:4, :4]])),
        )

    exported(fn, (normal(5, 4) > 0.3).astype(dtype), ROWS)


def test_many_axes(exported):
    def fn(x):
        y = jnp.pad(x.T + x[:1], [(0, 1)] + [(0, 0)] * 7)
        return y, x.max((1, 6)), x[..., 1:], x @ x

    x = normal(*(2,) * 8)
    x.flat[3] = np.inf
    exported(fn, x)


def test_outputs_that_are_inputs_constants_or_repeats(exported):
    def fn(x, unused, ids):
        return x, x, ids, jnp.ones(3), jnp.int32(4), jnp.zeros((70, 70)), x + 1, x + 1

    exported(fn, normal(3), normal(2), ROWS)


def test_empty_arrays(exported):
    def fn(empty, x):
        joined = jnp.concatenate([empty, x])
        return empty, empty + 1, empty.sum(0), empty.T @ empty, joined, x[:0], jnp.pad(empty, 1)

    exported(fn, normal(0, 3), normal(2, 3))


def test_loops_and_branches(exported):
    def fn(x, y, count):
        def step(state):
            n, a, b, _, _ = state
            return n + 1, b, lax.cond(n % 2 == 0, lambda: a @ normal(3, 3), lambda: y), b, 1.0

        return lax.while_loop(lambda state: state[0] < count, step, (0, x, x + 1, y, 0.0))

    x, y = normal(3), normal(3, seed=1)
    others = [(x, y, np.int32(count)) for count in (0, 1, 4)]
    assert {"WHILE", "IF"} <= set(exported(fn, x, y, np.int32(3), other_args=others))


def test_free_sizes_reach_nested_regions(exported):
    def fn(x):
        def step(total, row):
            ramp = lax.cond(
                row[0] > 0, lambda: jnp.arange(row.size) * x.shape[0], lambda: 1 * (row > 1)
            )
            return total + row * ramp, total[::-1]

        return lax.scan(step, jnp.zeros(x.shape[1]), x)

    exported(fn, normal(4, 3), shapes="t, n", other_args=[(normal(2, 6),), (normal(1, 1),)])


def test_shape_arithmetic(exported):
    def fn(x):
        b, t, _ = x.shape
        return (
            *(x[:, 1:], x[:, -1], x[:, :-1:2], x[:, t // 2 :], x.reshape(b, t, 2, 2).mT),
            *(jnp.pad(x, ((0, b), (1, 0), (0, 0))), jnp.broadcast_to(x[:1], x.shape) / t),
            *(x.reshape(-1), jnp.ones((t, b), bool), x.at[:, 0].set(2), jnp.sort(x, 1)),
        )

    others = [(normal(1, 7, 4),), (normal(3, 2, 4),)]
    exported(fn, normal(2, 4, 4), shapes="b, t + 1, 4", other_args=others)


def test_litert_resizes_inputs_both_ways(exported, path):
    def fn(x):
        return jnp.tanh(x.reshape(-1, 2) @ normal(2, 3))

    exported(fn, normal(1, 4), shapes="b, 4")
    x, interpreter = normal(5, 4), open_interpreter(path)
    [source], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    assert (source["name"], source["shape_signature"].tolist()) == ("x", [-1, 4])
    interpreter.resize_tensor_input(source["index"], x.shape, strict=True)
    interpreter.allocate_tensors()
    interpreter.set_tensor(source["index"], x)
    interpreter.invoke()
    assert_same(interpreter.get_tensor(result["index"]), jax.jit(fn)(x))
    assert_same(interpreter.get_signature_runner("serving_default")(x=x[:3]), fn(x[:3]))


@pytest.mark.parametrize("length", [64, 67, 300])
def test_long_scans_run_in_blocks(exported, length):
    def fn(x):
        return lax.scan(lambda total, row: (total / 2 + row, (total, row[0] > 0)), x[0], x)

    assert exported(fn, normal(length, 256))["WHILE"] > 1
    if length == 64:
        others = [(normal(steps, 256),) for steps in (1, 33, 100)]
        exported(fn, normal(length, 256), shapes="t, 256", other_args=others)


def test_columns_of_many_short_rows(exported):
    exported(
        lambda x: jnp.concatenate([x[..., 2:] * 2, x[..., :1], x[..., 1:]], -1), normal(40, 50, 3)
    )


@pytest.mark.parametrize(("first", "hop"), [(0, 8), (4, 8), (3, 8), (0, 12), (0, 5)])
def test_frames_of_a_signal(exported, first, hop):
    frames = first + hop * np.arange(4)[:, None] + np.arange(12)
    exported(lambda x: x[:, frames], normal(2, 64))


def test_free_sizes_as_results_and_as_loop_state(exported):
    def fn(x):
        size = jnp.asarray(x.shape[0])
        state = lax.fori_loop(0, size, lambda _, s: (size * 2, jnp.arange(x.size), s[0]), start(x))
        return size, jnp.arange(x.size), x[1:].sum(), x[1:].reshape(-1, 1), state

    def start(x):
        return 0, jnp.zeros(x.size, int), 0

    exported(fn, normal(3), shapes="n", other_args=[(normal(5),), (normal(1),)])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "bool"])
def test_seven_axes_of_integers_are_broadcast_and_joined(dtype, exported):
    def fn(x):
        spread = jnp.broadcast_to(x, (2, 2, 3, 2, 2, 2, 1))
        return jnp.concatenate([spread, spread[::-1]], -1)

    x = np.arange(12).reshape(2, 1, 3, 1, 2, 1, 1).astype(dtype)
    assert exported(fn, x)["CONCATENATION"] == 1
