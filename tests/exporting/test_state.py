"""Models that change their own variables, as each library spells that."""

import collections
import functools
import json

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest
from flax import nnx

import outjax
from outjax.errors import TraceError, UsageError
from outjax.files.signature import MAIN
from outjax.targets.onnx import runner
from tests.support import assert_same, normal

CHUNKS = [normal(2, 3, seed=n) for n in range(4)]
X = CHUNKS[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def names(ports):
    return [port.name for port in ports]


class Smoother(nnx.Module):
    def __init__(self, start=jnp.ones):
        self.layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        self.level = nnx.Variable(start((2, 3), np.float32))
        self.calls = nnx.Variable(start((), np.int32))

    def __call__(self, x):
        self.calls[...] += 1
        self.level[...] = 0.5 * self.level[...] + self.layer(x)
        return self.level[...] * self.calls[...]


# Each gives what to export, its arguments after the chunk, and a step that really keeps its state.
MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


@model
def nnx_module():
    return Smoother(), (), Smoother()


@model
def nnx_holding_numpy():
    return Smoother(np.ones), (), Smoother()


@model
def nnx_under_its_jit():
    inner, step = Smoother(), nnx.jit(lambda model, x: model(x))
    return (lambda x: step(inner, x)), (), Smoother()


@model
def nnx_cached_partial():
    return nnx.cached_partial(nnx.jit(lambda model, x: model(x)), Smoother()), (), Smoother()


@model
def nnx_as_an_argument():
    return (lambda x, model: model(x)), (Smoother(),), Smoother()


@model
def nnx_hijax():
    with nnx.var_defaults(hijax=True):
        inner = Smoother()
    return inner, (), Smoother()


@model
def nnx_refs():
    with nnx.var_defaults(ref=True):
        inner = Smoother()
    return inner, (), Smoother()


@model
def nnx_training_mode():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    return build(), (), build()


@model
def nnx_decode_cache():
    def build():
        attention = nnx.MultiHeadAttention(1, 3, decode=True, rngs=nnx.Rngs(0))
        attention.init_cache((2, 6, 3))
        return lambda x: attention(x[:, None])

    return build(), (), build()


@model
def nnx_training_step():
    def build():
        layer = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(layer, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

        def step(x):
            loss, gradients = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(layer)
            optimizer.update(layer, gradients)
            return loss

        return step

    return build(), (), build()


def linen_cache():
    module = nn.MultiHeadDotProductAttention(1, decode=True)
    variables = module.init(jax.random.key(0), jnp.zeros((2, 6, 3)))
    current = dict(variables)

    def step(x):
        y, new = module.apply(current, x[:, None], mutable=["cache"])
        current.update(new)
        return y

    return module, variables, step


@model
def linen_apply():
    module, variables, step = linen_cache()
    return (lambda x: module.apply(variables, x[:, None], mutable=["cache"])), (), step


@model
def linen_apply_under_jit():
    fn, _, step = linen_apply()
    return jax.jit(fn), (), step


@model
def linen_bound():
    module, variables, step = linen_cache()
    bound = module.bind(variables, mutable=["cache"])
    return (lambda x: bound(x[:, None])), (), step


@model
def linen_written_back():
    return linen_cache()[2], (), linen_cache()[2]


@model
def returned_dict():
    state = {"total": jnp.ones((2, 3))}

    def fn(x):
        return jnp.tanh(state["total"] + x), {"total": state["total"] + x}

    return fn, (), equinox_rebinding()[2]


class Total(eqx.Module):
    index: eqx.nn.StateIndex

    def __init__(self):
        self.index = eqx.nn.StateIndex(jnp.ones((2, 3)))

    def __call__(self, x, state):
        total = state.get(self.index) + x
        return jnp.tanh(total), state.set(self.index, total)


@model
def equinox_rebinding():
    def build():
        layer, state = eqx.nn.make_with_state(Total)()

        def step(x):
            nonlocal state
            y, state = layer(x, state)
            return y

        return step

    return build(), (), build()


@model
def equinox_argument():
    layer, state = eqx.nn.make_with_state(Total)()
    return layer, (state,), equinox_rebinding()[2]


@model
def equinox_partial():
    layer, (state,), step = equinox_argument()
    return functools.partial(layer, state=state), (), step


@model
def haiku_state():
    def total(x):
        hk.set_state("total", hk.get_state("total", x.shape, init=jnp.ones) + x)
        return jnp.tanh(hk.get_state("total"))

    transformed = hk.transform_with_state(total)
    params, state = transformed.init(None, X)  # which gives the state before the call
    return (lambda x: transformed.apply(params, state, None, x)), (), equinox_rebinding()[2]


@model
def refs_in_a_loop():
    def build():
        gain, total = jax.new_ref(jnp.arange(3.0)), jax.new_ref(jnp.ones(3))

        @jax.jit
        def add(row):
            total[...] += row * gain[...]
            return total[...]

        return lambda x: jax.lax.map(add, x)

    return build(), (), build()


class Delay:
    def __init__(self):
        self.line, self.energy = collections.deque([jnp.zeros((2, 3))] * 2, 2), 0.0

    def __call__(self, x):
        y = self.line[0]
        self.line.append(x)
        self.energy += (x * x).sum()
        return y + self.energy


@model
def plain_object():
    return Delay(), (), Delay()


@pytest.mark.parametrize("name", MODELS)
def test_state_crosses_as_ports_and_the_model_stays_as_it_was(name, path):
    fn, more, step = MODELS[name]()
    report = outjax.export(fn, (X, *more), path, state="ports")
    first_bytes = path.read_bytes()
    loaded, run = outjax.load(path), runner.open_file(path)
    state = loaded.initial_state
    arrays = [variable.initial_value() for variable in report.signatures[MAIN].state]
    for x in CHUNKS:
        expected = step(x)
        y, state = loaded(x, state)
        z, *arrays = run(x, *arrays)
        assert_same((y, z), (expected, expected))
    outjax.export(fn, (X, *more), path, state="ports", check=False)
    assert path.read_bytes() == first_bytes


@pytest.mark.parametrize("is_returned", [True, False])
def test_running_statistics_are_state_though_no_result_reads_them(is_returned, path):
    norm = nn.BatchNorm(use_running_average=False, momentum=0.5)
    variables = norm.init(jax.random.key(0), X)
    apply = functools.partial(norm.apply, variables, mutable=True)

    def step(x):
        y, new = apply(x)
        variables.update(new)
        return y

    outjax.export(apply if is_returned else step, X, path, state="ports", check=False)
    loaded = outjax.load(path)
    state = loaded.initial_state
    assert list(state) == ["variables_batch_stats_mean", "variables_batch_stats_var"]
    for x in CHUNKS[:2]:
        y, state = loaded(x, state)
        assert_same((y, state), (step(x), variables["batch_stats"]))


def test_state_follows_the_users_ports_in_one_order(path):
    signature = outjax.export(Smoother(), X, path, state="ports").signatures[MAIN]
    assert names(signature.inputs) == ["x", "calls", "level"]
    assert names(signature.outputs) == ["output", "next_calls", "next_level"]
    assert names(onnx.load(path).graph.input) == ["x", "calls", "level"]
    with pytest.raises(UsageError, match="initial_state"):
        outjax.load(path)(X)


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("nnx_module", "calls, level"),
        ("nnx_hijax", "calls, level"),
        ("nnx_refs", "calls, level"),
        ("nnx_training_mode", "layers.0.mean, layers.0.var, layers.1.rngs.count"),
        ("linen_bound", "bound.cache.cache_index, bound.cache.cached_key"),
        ("refs_in_a_loop", ": total."),
        ("plain_object", "energy, line.0, line.1"),
    ],
)
def test_without_the_option_the_refusal_names_the_variables(name, variables, path):
    fn, _, step = MODELS[name]()
    with pytest.raises(TraceError, match='state="ports"') as caught:
        outjax.export(fn, X, path)
    assert variables in str(caught.value)
    assert_same(fn(X), step(X))


def test_the_refusal_does_not_depend_on_the_examples(path):
    class Peak(nnx.Module):
        def __init__(self):
            self.peak = nnx.Variable(jnp.float32(100))

        def __call__(self, x):
            self.peak[...] = jnp.maximum(self.peak[...], x.max())
            return x

    with pytest.raises(TraceError, match=r"(?s)variables: peak\..*jnp.maximum"):
        outjax.export(Peak(), X, path)


def test_a_variable_that_is_only_handed_back_is_no_state(path):
    inner = Smoother()

    def fn(x):
        return nnx.cond(x.sum() > 0, lambda m: m.layer(x), lambda m: -m.layer(x), inner)

    report = outjax.export(fn, X, path, state="ports")
    assert names(report.signatures[MAIN].inputs) == ["x"]
    assert "no state" in report.notes[0]
    [metadata] = onnx.load(path).metadata_props
    assert json.loads(metadata.value)["format_version"] == 1


def test_what_is_only_recorded_is_no_state_and_no_tracer_stays(path):
    class Probed(nnx.Module):
        def __call__(self, x):
            self.seen = nnx.Intermediate(x)
            log.append(x)
            return -x

    inner, log = Probed(), []
    outjax.export(inner, X, path)
    assert not log
    assert not hasattr(inner, "seen")


class Misfit(nnx.Module):
    def __init__(self):
        self.cache, self.last, self.position = nnx.Cache(jnp.zeros((0, 3))), nnx.data(None), 0

    def grows(self, x):
        self.cache.set_value(jnp.concatenate([self.cache[...], x]))
        return x

    def starts_late(self, x):
        self.last = x if self.last is None else self.last + x
        return self.last

    def counts_in_python(self, x):
        self.position += 1
        return x * self.position


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("grows", r"cache changes from f32\[0, 3\] to f32\[2, 3\]"),
        ("starts_late", "leaves last for the next"),
        ("counts_in_python", "position, which is a Python number"),
    ],
)
def test_what_cannot_be_state_is_named(method, message, path):
    inner = Misfit()
    with pytest.raises(TraceError, match=message):
        outjax.export(getattr(inner, method), X, path, state="ports")
    assert (inner.cache.shape, inner.last, inner.position) == ((0, 3), None, 0)


def test_a_failure_halfway_leaves_the_model_as_it_was(path):
    inner = Smoother()
    with pytest.raises(TraceError, match="Python `if`"):
        outjax.export(lambda x: x if inner(x).sum() else -x, X, path, state="ports")
    assert_same(inner(X), Smoother()(X))


@pytest.mark.parametrize(
    ("state", "message"), [("internal", 'onnx format.*state="ports"'), (True, "neither")]
)
def test_a_wrong_option_is_refused(state, message, path):
    with pytest.raises(UsageError, match=message):
        outjax.export(Smoother(), X, path, state=state)
