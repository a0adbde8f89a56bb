"""The stock layers of each model library, with random weights, and the operator each becomes."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import outjax
from outjax.targets.onnx import runner
from tests.keras_on_jax import keras_on_jax, random_like, with_random_weights
from tests.support import assert_same, normal

IMAGE, SEQUENCE = normal(2, 6, 6, 4), normal(2, 5, 4)
IDS = np.int32([[0, 3, 0, 2, 0], [1, 2, 3, 4, 5]])
KEY = jax.random.key(0)
# What no stock layer should leave behind: the pieces of a norm, a softmax or a cell.
PIECES = {"Sqrt", "Reciprocal", "ReduceMean", "Exp", "Softmax", "Tanh", "Sigmoid", "Scan", "Loop"}


def shaken(tree):
    leaves, structure = jax.tree.flatten(tree)
    is_weight = [getattr(x, "dtype", None) == np.float32 for x in leaves]
    new = [jnp.asarray(random_like(x, n)) if is_weight[n] else x for n, x in enumerate(leaves)]
    return structure.unflatten(new)


def in_nnx(make, x):
    model = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    model = shaken(
        jax.tree.map(lambda s: KEY if s.dtype == KEY.dtype else jnp.zeros_like(s), model)
    )
    model.eval()
    return model


def in_linen(make, x):
    module = make()
    variables = shaken(jax.eval_shape(module.init, KEY, x))
    return lambda x: module.apply(variables, x)


def in_equinox(make, x):
    layer = shaken(eqx.filter_eval_shape(make))
    if isinstance(layer, eqx.nn.MultiheadAttention):
        return jax.vmap(lambda x: layer(x, x, x))
    if isinstance(layer, eqx.nn.LSTMCell | eqx.nn.GRUCell):
        start = (jnp.ones(3),) * 2 if isinstance(layer, eqx.nn.LSTMCell) else jnp.ones(3)
        return jax.vmap(lambda xs: jax.lax.scan(lambda s, x: (layer(x, s), None), start, xs)[0])
    return jax.vmap(layer)


def in_keras(make, x):
    import keras

    y = start = keras.Input(x.shape[1:], dtype=x.dtype.name)
    for layer in make(keras.layers):
        y = layer(y, y) if "Attention" in type(layer).__name__ else layer(y)
    return with_random_weights(keras.Model(start, y))


NNX = [
    ("Gemm", SEQUENCE[0], lambda r: nnx.Linear(4, 3, rngs=r)),
    (
        "Conv",
        IMAGE,
        lambda r: nnx.Sequential(nnx.Conv(4, 4, (3, 3), rngs=r), nnx.BatchNorm(4, rngs=r)),
    ),
    ("ConvTranspose", IMAGE, lambda r: nnx.ConvTranspose(4, 4, (3, 3), 2, rngs=r)),
    ("LayerNormalization", SEQUENCE, lambda r: nnx.LayerNorm(4, rngs=r)),
    ("RMSNormalization", SEQUENCE, lambda r: nnx.RMSNorm(4, rngs=r)),
    ("InstanceNormalization", IMAGE, lambda r: nnx.InstanceNorm(4, rngs=r)),
    ("Attention", SEQUENCE, lambda r: nnx.MultiHeadAttention(2, 4, decode=False, rngs=r)),
    ("LSTM", SEQUENCE, lambda r: nnx.RNN(nnx.OptimizedLSTMCell(4, 3, rngs=r))),
    ("GRU", SEQUENCE, lambda r: nnx.RNN(nnx.GRUCell(4, 3, rngs=r))),
]
LINEN = [
    ("Gemm", SEQUENCE[0], lambda: nn.Dense(3)),
    ("Conv", IMAGE, lambda: nn.Sequential([nn.Conv(4, (3, 3)), nn.BatchNorm(True)])),
    ("LayerNormalization", SEQUENCE, nn.LayerNorm),
    ("InstanceNormalization", IMAGE, lambda: nn.GroupNorm(2)),
    ("Attention", SEQUENCE, lambda: nn.MultiHeadDotProductAttention(2)),
    ("LSTM", SEQUENCE, lambda: nn.RNN(nn.LSTMCell(3))),
    ("GRU", SEQUENCE, lambda: nn.RNN(nn.GRUCell(3))),
    ("Gather", IDS, lambda: nn.Embed(6, 4)),
]
EQUINOX = [
    ("Gemm", SEQUENCE[0], lambda: eqx.nn.Linear(4, 3, key=KEY)),
    ("Conv", IMAGE, lambda: eqx.nn.Conv2d(6, 4, 3, key=KEY)),
    ("AveragePool", IMAGE, lambda: eqx.nn.AvgPool2d(2, 2)),
    ("LayerNormalization", SEQUENCE[0], lambda: eqx.nn.LayerNorm(4)),
    ("InstanceNormalization", IMAGE, lambda: eqx.nn.GroupNorm(2, 6)),
    ("Attention", SEQUENCE, lambda: eqx.nn.MultiheadAttention(2, 4, key=KEY)),
    ("LSTM", SEQUENCE, lambda: eqx.nn.LSTMCell(4, 3, key=KEY)),
    ("GRU", SEQUENCE, lambda: eqx.nn.GRUCell(4, 3, key=KEY)),
]
KERAS = [
    ("Gemm", SEQUENCE[0], lambda k: [k.Dense(3), k.BatchNormalization()]),
    ("Conv", IMAGE, lambda k: [k.Conv2D(4, 3), k.BatchNormalization()]),
    ("Conv", IMAGE, lambda k: [k.DepthwiseConv2D(3, use_bias=False), k.BatchNormalization()]),
    ("MaxPool", IMAGE, lambda k: [k.MaxPooling2D()]),
    ("Resize", IMAGE, lambda k: [k.UpSampling2D()]),
    ("LayerNormalization", SEQUENCE, lambda k: [k.LayerNormalization()]),
    ("InstanceNormalization", IMAGE, lambda k: [k.GroupNormalization(2)]),
    ("Attention", SEQUENCE, lambda k: [k.MultiHeadAttention(2, 4)]),
    ("Attention", IDS, lambda k: [masking(k), k.MultiHeadAttention(2, 4, dropout=0.1)]),
    ("LSTM", SEQUENCE, lambda k: [k.LSTM(3)]),
    ("GRU", SEQUENCE, lambda k: [k.GRU(3)]),
    ("LSTM", IDS, lambda k: [masking(k), k.Bidirectional(k.LSTM(3, return_sequences=True))]),
    ("GRU", IDS, lambda k: [masking(k), k.GRU(3)]),
    ("GRU", IDS, lambda k: [masking(k), k.GRU(3, reset_after=False)]),
]
LAYERS = [
    pytest.param(build, *layer, id=f"{build.__name__}-{layer[0]}")
    for build, layers in {
        in_nnx: NNX,
        in_linen: LINEN,
        in_equinox: EQUINOX,
        in_keras: KERAS,
    }.items()
    for layer in layers
]


def masking(layers):
    return layers.Embedding(6, 4, mask_zero=True)


@pytest.fixture(scope="module", autouse=True)
def _keras():
    with keras_on_jax():
        yield


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(("build", "operator", "x", "make"), LAYERS)
def test_a_stock_layer_is_one_operator(build, operator, x, make, tmp_path):
    model = build(make, x)
    free, single = outjax.trace(model, x, shapes="b, ..."), outjax.trace(model, x[:1])
    # Not the model itself, since `jax.jit` cannot close over one that counts its draws.
    expected = jax.jit(free._functions[0].call)(x)
    for program, rows in ((free, len(x)), (single, 1)):
        report = program.save(tmp_path / f"{rows}.onnx", check=False)
        assert operator in report.operators
        assert not PIECES & report.operators.keys()
        if operator in ("Gemm", "Conv", "ConvTranspose"):
            assert report.operators.keys() <= {operator, "Transpose"}
        assert_same(runner.run_file(report.path, [x[:rows]]), [y[:rows] for y in expected])
