"""What outjax.jit takes and returns, with the C dispatcher and without it."""

import copy
import dataclasses
import functools
import pickle
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from outjax.dispatch import calling, compiler
from outjax.dispatch import dispatcher as dispatching
from tests.support import assert_same, normal


@pytest.fixture(params=["extension", "python"], autouse=True)
def dispatcher(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(calling, "extension", None)
        monkeypatch.setattr(dispatching, "_warn_of_slow_dispatch", lambda: None)
    else:
        assert calling.extension, "the C extension was not built"


class Pair(NamedTuple):
    first: object
    second: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Spring:
    stiffness: float
    power: int = dataclasses.field(metadata={"static": True})

    @outjax.jit
    def force(self, x):
        return -self.stiffness * x**self.power


def counted(fn, **options):
    traces = []

    @functools.wraps(fn)
    def counting(*args, **kwargs):
        traces.append(None)
        return fn(*args, **kwargs)

    return outjax.jit(counting, **options), traces


def assert_like_jax(fast, fn, *args, **kwargs):
    actual, expected = fast(*args, **kwargs), jax.jit(fn)(*args, **kwargs)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(actual))
    assert_same(actual, expected)


def test_pytrees_and_keywords():
    def fn(tree, *, scale, shift):
        return {"sum": [tree["a"] * scale + shift, None], "pair": (tree["b"][0].second, 3)}

    fast = outjax.jit(fn)
    for _ in range(2):
        assert_like_jax(
            fast, fn, {"a": 1.0, "b": [Pair(2.0, normal(3)), None]}, scale=2.0, shift=5.0
        )
        assert_like_jax(
            fast, fn, {"b": [Pair(2.0, normal(3)), None], "a": 7.0}, shift=3.0, scale=4.0
        )


def test_custom_nodes_as_results():
    def fn(x):
        return Pair(x + 1, Spring(x * 2, 3))

    assert_like_jax(outjax.jit(fn), fn, 1.5)


def test_no_arguments_and_no_results():
    assert outjax.jit(lambda: jnp.arange(3))().tolist() == [0, 1, 2]
    assert outjax.jit(lambda x: None)(1.0) is None


def test_dtype_rules_are_jax_s():
    def fn(x, y):
        return x + y

    fast, half = outjax.jit(fn), np.ones(3, np.float16)
    scalars = [2.5, 2, True, 1j, np.float64(2.5), np.int64(3), np.int8(2), jnp.bfloat16(2)]
    for y in [*scalars, jnp.asarray(2.5), jnp.ones(3), np.arange(3), np.arange(3.0), np.array(2.0)]:
        assert_like_jax(fast, fn, half, y)


def test_one_trace_for_each_signature():
    fast, traces = counted(lambda x, unused: x * len(unused))
    for _ in range(2):
        for x in (np.ones(3), np.ones(3, np.float32), jnp.ones(3)):
            assert fast(x, np.ones(2)).tolist() == [2, 2, 2]
        assert fast(np.ones(3), np.ones(5)).tolist() == [5, 5, 5]
    assert len(traces) == 2


def test_x64_is_part_of_the_signature():
    fast = outjax.jit(lambda x: x / 3)
    assert fast(1.0).dtype == np.float32
    with jax.enable_x64(True):
        assert fast(1.0) == 1 / 3
    assert fast(1.0).dtype == np.float32


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "n"}])
def test_static_arguments_by_position_or_name(options):
    fast, traces = counted(lambda x, n: x[:n] if type(n) is int else -x, **options)
    x = np.arange(4)
    for _ in range(2):
        assert fast(x, 1).tolist() == [0]
        assert fast(x, True).tolist() == [0, -1, -2, -3]
        assert fast(x, n=2).tolist() == [0, 1]
    assert len(traces) == 3


def test_a_static_position_may_count_from_the_end():
    fast = outjax.jit(static_argnums=-1)(lambda *args: getattr(jnp, args[-1])(sum(args[:-1])))
    assert fast(1.0, 3.0, "sqrt") == 2
    assert fast(3.0, "square") == 9


def test_methods():
    class Counter:
        step = 3

        @outjax.jit(static_argnums=0)
        def advance(self, x):
            return x + self.step

    bound = Counter().advance
    assert bound(1) == 4
    assert [Spring(2.0, 1).force(3.0), Spring(5.0, 1).force(3.0), Spring(2.0, 2).force(3.0)] == [
        -6,
        -15,
        -18,
    ]


@pytest.mark.parametrize("size", [6, 200_000])
def test_any_memory_layout(size):
    def fn(x):
        return x * 2

    x = normal(size // 2, 2)
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.astype(float).tobytes(), offset=1).reshape(x.shape)
    layouts = [np.asfortranarray(x), x[::-1], x.astype(">f4"), x.astype(">f8"), frozen, unaligned]
    fast = outjax.jit(fn)
    for array in [*layouts, np.broadcast_to(x[0], x.shape), x[:0], x[:1, :1].astype(">f4")]:
        result = fast(array)
        np.testing.assert_array_equal(result, array.astype(np.float32) * 2, strict=True)
        assert result.flags.writeable


@pytest.mark.parametrize("size", [3, 200_000])
def test_results_share_no_memory(size):
    constant = jnp.ones(size)
    fast, x = outjax.jit(lambda x: (x, (y := x + 1), y, constant)), jnp.zeros(size)
    for _ in range(2):
        for result, expected in zip(fast(x), (0, 1, 1, 1)):
            assert (result == expected).all()
            result += 5


@pytest.mark.parametrize("size", [3, 200_000])
def test_unused_arguments_are_never_converted(size):
    huge = np.broadcast_to(np.float64(1), (2**20, 2**20))
    assert outjax.jit(lambda a, x, b: x + a.ndim)(huge, np.zeros(size), 2**80)[0] == 2


def test_thousands_of_arguments():
    values = [float(i) for i in range(2000)]
    assert outjax.jit(lambda *xs: xs[1500] - xs[3])(*values) == 1497


def test_keys_stay_keys():
    def fn(key):
        key, draw = jax.random.split(key)
        return key, jax.random.bits(draw, (3,))

    fast, key = outjax.jit(fn), jax.random.key(7)
    for _ in range(2):
        expected_key, expected_bits = fn(key)
        key, bits = fast(key)
        assert key == expected_key
        assert_same(bits, expected_bits)


def test_under_transformations():
    fast, x = outjax.jit(lambda x, n: jnp.sum(x**n), static_argnums=1), normal(2, 3)
    assert_same(fast(x, 2), (x**2).sum())
    assert_same(jax.grad(fast)(x, 2), 2 * x)
    assert_same(jax.jit(jax.vmap(lambda row: fast(row, 3)))(x), (x**3).sum(1))
    assert_same(outjax.jit(lambda x: fast(x, 2) + fast(np.ones(2), 2))(x), (x**2).sum() + 2)


def test_closing_over_a_tracer():
    assert jax.grad(lambda y: outjax.jit(lambda x: x * y)(3.0))(2.0) == 3


def test_constant_arguments_are_traced_too():
    squares = outjax.jit(lambda x: x**2)
    assert squares(np.arange(4))[3] == 9
    assert jax.jit(lambda i: squares(np.arange(4))[i])(3) == 9


def test_other_kinds_of_key_go_to_jax():
    key = jax.random.key(1, impl="rbg")
    assert outjax.jit(lambda key: key)(key) == key


def test_disabling_jit_runs_the_python():
    fast = outjax.jit(lambda x: x if x > 0 else -x)
    with jax.disable_jit():
        assert fast(-2.0) == 2


@pytest.mark.parametrize(
    "fn, shape, reason",
    [
        (lambda x: x @ x, (512, 512), "Large work"),
        (lambda x: jax.pure_callback(np.sin, x, x), (3,), "calls back into Python"),
        (jnp.linalg.eigh, (3, 3), "signs"),
        (lambda x: x.astype(jnp.float8_e4m3fn), (3,), "float8_e4m3fn"),
    ],
)
def test_what_goes_to_jax_says_why(fn, shape, reason, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64, raising=False)
    fast, x = outjax.jit(fn), normal(*shape)
    path, why = fast.explain(x)
    assert path == "jax.jit"
    assert reason in why
    assert_like_jax(fast, fn, x)


def test_a_fault_in_the_compiler_costs_only_speed(monkeypatch):
    monkeypatch.setattr(compiler, "generate_loops", None)
    with pytest.warns(RuntimeWarning, match="outjax failed to compile"):
        assert outjax.jit(jnp.negative)(2) == -2


def test_side_effects_happen_on_every_call():
    seen = []
    fast = outjax.jit(lambda x, y: jax.debug.callback(seen.append, y) or x)
    fast(0, 1), fast(0, 2)
    jax.effects_barrier()
    assert seen == [1, 2]


@pytest.mark.parametrize(
    "args, message",
    [
        (({"name": "text"}, 0), r"Argument 0\['name'\] is a str"),
        ((np.array(["text"]), 0), "an array of <U4"),
        ((1.0, [2]), "Static argument 1 is a list"),
        ((2**40, 0), "does not fit in int32"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(outjax.OutjaxError, match=message):
        outjax.jit(lambda x, n: x, static_argnums=1)(*args)


@pytest.mark.parametrize(
    "fn, options",
    [(3, {}), (abs, {"static_argnums": 1.5}), (lambda x: x, {"static_argnames": "y"})],
)
def test_bad_decoration(fn, options):
    with pytest.raises(outjax.OutjaxError):
        outjax.jit(fn, **options)


def test_it_looks_like_the_function():
    fast = outjax.jit(normal)
    assert (fast.__name__, fast.__wrapped__) == ("normal", normal)
    assert copy.deepcopy(outjax.jit(jnp.negative))(2) == -2
    assert pickle.loads(pickle.dumps(Spring.force)) is Spring.force


def test_one_warning_without_the_extension(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(calling, "extension", None)
    dispatching._warn_of_slow_dispatch.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [outjax.jit(jnp.negative)(1), outjax.jit(jnp.square)(3)] == [-1, 9]
    assert ["C extension" in str(warning.message) for warning in caught] == [True]


def test_large_results_are_writable_and_share_nothing():
    def fn(x):
        jax.debug.callback(lambda: None)
        return x, x.reshape(-1), x + 1, x + 1, jnp.ones_like(x), x.astype(jnp.bfloat16)

    fast, x = outjax.jit(fn), jnp.asarray(normal(512, 512))
    assert fast.explain(x).path == "jax.jit"
    for number, result in enumerate(results := fast(x)):
        result[...] = number
    assert [np.unique(result).tolist() for result in results] == [[n] for n in range(6)]
    assert_like_jax(fast, fn, x)
    assert np.array_equal(x, normal(512, 512))
