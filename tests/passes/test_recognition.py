"""Each spelling becomes its high-level op, and the IR still gives JAX's values."""

from collections import Counter

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax.ir import CONSTANT, PART, Trait, evaluate, verify
from outjax.passes.recognise import near_misses
from tests.hard_cases import _linen_fn, _shaken
from tests.support import assert_same, normal

X = normal(2, 4, 6, 8)
IDS = np.array([[-3, 0, 2], [7, 1, 1]], np.int32)
GAIN = 1 + normal(8, seed=1) / 4
WEIGHTS = normal(8, 5, seed=2)


def linen(module, *args):
    return lambda: _linen_fn(module, *(args or (X,)))


def haiku(make, x=X):
    def build():
        model = hk.without_apply_rng(hk.transform(lambda x: make()(x)))
        params = _shaken(model.init(jax.random.key(0), x))
        return lambda x: model.apply(params, x)

    return build


def softmax_by_hand(x, axis=-1):
    e = jnp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm_by_hand(x):
    centred = x - x.mean(-1, keepdims=True)
    return GAIN * centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) + GAIN


def attention_by_hand(x):
    q, k = x, jnp.repeat(x[:, ::-1, :2], 3, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(8)
    weights = softmax_by_hand(jnp.where(jnp.tril(jnp.ones((4, 4))) == 0, -1e9, scores))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, k)


def only_ops(fn, *args, shapes=None):
    graph = outjax.trace(fn, args, shapes=shapes)._functions[0].graph
    verify(graph)
    assert_same(jax.jit(lambda *xs: evaluate(graph, xs))(*args), jax.jit(fn)(*args))
    computing = (x for x in graph.walk() if x.op not in (CONSTANT, PART))
    return Counter(x.op.name for x in computing if not x.op.has(Trait.MOVES_DATA))


SPELLINGS = [
    ("mean", lambda x: jnp.mean(x, (1, 2), keepdims=True)),
    ("mean", lambda x: x.sum(1) / x.shape[1]),
    ("variance", lambda x: jnp.var(x, -1)),
    ("variance", lambda x: (x**2).mean(1) - x.mean(1) ** 2),
    ("softmax", jax.nn.softmax),
    ("softmax", softmax_by_hand),
    ("softmax", lambda x: softmax_by_hand(x, (1, 3))),
    ("softmax", lambda x: softmax_by_hand(x, None)),
    ("softmax", lambda x: jnp.exp(x - jax.nn.logsumexp(x, 1, keepdims=True))),
    ("log_softmax", jax.nn.log_softmax),
    ("logsumexp", lambda x: jax.nn.logsumexp(x, 1)),
    ("gelu", jax.nn.gelu),
    ("gelu", lambda x: jax.nn.gelu(x, approximate=False)),
    ("gelu", lambda x: x * 0.5 * (1 + lax.erf(x / np.sqrt(2)))),
    ("gelu", lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))),
    ("relu", jax.nn.relu),
    ("relu6", lambda x: jnp.clip(x, 0, 6)),
    ("leaky_relu", lambda x: jax.nn.leaky_relu(x, 0.2)),
    ("elu", jax.nn.elu),
    ("silu", lambda x: x / (1 + jnp.exp(-x))),
    ("softplus", jax.nn.softplus),
    ("mish", jax.nn.mish),
    ("hard_sigmoid", jax.nn.hard_sigmoid),
    ("hard_swish", jax.nn.hard_swish),
    ("layer_norm", layer_norm_by_hand),
    ("rms_norm", lambda x: x * (jnp.mean(x**2, -1, keepdims=True) + 1e-6) ** -0.5 * GAIN),
    ("linear", lambda x: x @ WEIGHTS + GAIN[:5]),
    ("avg_pool", lambda x: nn.avg_pool(x, (2, 2), (2, 2))),
    ("max_pool", lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME")),
    ("resize", lambda x: jax.image.resize(x, (2, 8, 9, 8), "bilinear")),
    ("resize", lambda x: jax.image.resize(x[:1], (1, 8, 12, 8), "bilinear")),
    ("resize", lambda x: jax.image.resize(x, (2, 8, 12, 8), "nearest")),
    ("attention", lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True)),
    ("attention", lambda x: jax.nn.dot_product_attention(x, x[:, :, :2], x[:, :, 2:4])),
    ("attention", attention_by_hand),
]


@pytest.mark.parametrize(("op", "fn"), SPELLINGS, ids=[op for op, _ in SPELLINGS])
def test_a_spelling_is_one_op_also_under_vmap(op, fn):
    assert only_ops(fn, X) == {op: 1}
    assert only_ops(jax.vmap(fn, in_axes=2), normal(2, 4, 3, 6, 8)) == {op: 1}


LAYERS = [
    ("layer_norm", linen(nn.LayerNorm())),
    ("layer_norm", linen(nn.LayerNorm(use_fast_variance=False))),
    ("layer_norm", lambda: jax.vmap(_shaken(eqx.nn.LayerNorm((4, 6, 8))))),
    ("layer_norm", haiku(lambda: hk.LayerNorm(-1, True, True))),
    ("rms_norm", linen(nn.RMSNorm())),
    ("rms_norm", haiku(lambda: hk.RMSNorm(-1))),
    ("group_norm", linen(nn.GroupNorm(2))),
    ("group_norm", lambda: jax.vmap(_shaken(eqx.nn.GroupNorm(2, 4)))),
    ("group_norm", haiku(lambda: hk.GroupNorm(2))),
    ("batch_norm", linen(nn.BatchNorm(use_running_average=True))),
    ("conv", linen(nn.Conv(3, (3, 3)))),
    ("conv", haiku(lambda: hk.Conv2D(3, 3))),
    ("conv_transpose", linen(nn.ConvTranspose(3, (4, 4), (2, 2)))),
    ("avg_pool", lambda: lambda x: nn.avg_pool(x, (3, 3), None, "SAME", False)),
    ("linear", linen(nn.DenseGeneral((3, 2), axis=(-2, -1)))),
    ("lstm", linen(nn.RNN(nn.LSTMCell(5)))),
    ("lstm", linen(nn.RNN(nn.OptimizedLSTMCell(5), reverse=True, keep_order=True))),
    ("gru", linen(nn.RNN(nn.GRUCell(5)))),
]


@pytest.mark.parametrize(("op", "build"), LAYERS, ids=[op for op, _ in LAYERS])
def test_a_librarys_layer_is_one_op(op, build):
    assert only_ops(build(), X) == {op: 1}


@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("take", lambda ids: jnp.take(WEIGHTS, ids, axis=0)),
        ("take", lambda ids: jnp.asarray(WEIGHTS)[:, ids]),
        ("one_hot", lambda ids: jax.nn.one_hot(ids, 4)),
        ("segment_sum", lambda ids: jax.ops.segment_sum(WEIGHTS[:3], ids[0], 3)),
        ("bincount", lambda ids: jnp.bincount(ids[0], length=3)),
        ("bincount", jax.vmap(lambda ids: jnp.bincount(ids, length=3))),
    ],
)
def test_indexing_is_one_op(op, fn):
    assert only_ops(fn, IDS) == {op: 1}


@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("mean", lambda x: x.mean((1, 2))),
        ("variance", lambda x: x.var((1, 2))),
        ("attention", lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True)),
        ("resize", lambda x: jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 6, 8), "linear")),
    ],
)
def test_free_sizes_do_not_hide_an_op(op, fn):
    assert only_ops(fn, X, shapes="b, h, 6, 8") == {op: 1}


@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("mean", lambda x: x.sum(1) / 5),
        ("softmax", lambda x: jnp.exp(x - x.max(1, keepdims=True)) / jnp.exp(x).sum(1)[:, None]),
        ("gelu", lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.045 * x**3)))),
        ("relu", lambda x: jnp.where(x > 0, x, 0)),
        ("relu6", lambda x: jnp.clip(x, 0, 6.001)),
        ("layer_norm", lambda x: (x - x.mean(1, keepdims=True)) / x.std(-1, keepdims=True)),
    ],
)
def test_a_lookalike_is_left_in_pieces(op, fn):
    assert op not in only_ops(fn, X)


def test_the_form_of_a_variance_is_kept():
    assert "two_pass=False" in str(outjax.trace(_linen_fn(nn.LayerNorm(), X), X))
    assert "two_pass=True" in str(outjax.trace(layer_norm_by_hand, X))


def test_a_near_miss_gives_its_reason_and_line():
    def unshifted(x):
        return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)

    [miss] = near_misses(outjax.trace(unshifted, X)._functions[0].graph)
    line = unshifted.__code__.co_firstlineno + 1
    assert miss.startswith(f"softmax at test_recognition.py:{line}: it does not subtract")


def test_bincount_prints_as_one_line():
    def histogram(ids):
        return jnp.bincount(ids, length=3)

    header, line, footer = str(outjax.trace(histogram, IDS[0])).splitlines()
    assert (header, footer) == ("histogram(ids: i32[3]):", "  return %0")
    assert line.startswith("  %0: i32[3] = bincount(ids, 1, length=3)  # test_recognition.py:")
