"""Small networks to quantise, and ways to look at their files."""

from collections import Counter
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime

from outjax.files.signature import MAIN
from outjax.targets.registry import choose_format
from tests.support import normal


def weight(*shape, seed=0):
    return jnp.asarray(normal(*shape, seed=seed) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32))


def conv(x, kernel, **options):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=layout, **options
    )


def cnn(x):
    x = jax.nn.relu(conv(x, weight(3, 3, 16, 64)) + normal(64))
    x = jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0))
    )
    x = x + conv(x, weight(5, 5, 1, 64), feature_group_count=64)
    x = jax.lax.conv_transpose(x, weight(4, 4, 64, 64), (2, 2), "SAME") + normal(64, seed=1)
    return jnp.mean(jax.nn.relu(x), (1, 2)) @ weight(64, 256) + normal(256) / 10


def looped_layers(x):
    layers = weight(12, 96, 96) * 12**0.5

    def layer(state):
        i, x = state
        return i + 1, x + jnp.tanh(x @ layers[i]) / 4

    return jax.lax.while_loop(lambda s: (s[0] < 12) & (s[1].max() < 100), layer, (0, x))[1]


def masked_attention(x):
    x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-6)
    q, k, v = (x @ weight(192, 192, seed=seed) for seed in range(3))
    scores = jnp.where(np.tri(32, dtype=bool), q @ k.T / 14, -jnp.inf)
    return x + jax.nn.softmax(scores) @ v


def reused_weight(x):
    w = weight(256, 256)
    return jnp.tanh(x @ w) @ w


MODELS = {
    cnn: (2, 12, 12, 16),
    looped_layers: (4, 96),
    masked_attention: (32, 192),
    reused_weight: (4, 256),
}


def samples_of(shape):
    return [(normal(*shape, seed=seed),) for seed in range(1, 17)]


def run(path, *inputs):
    target = choose_format(path, None).make_target({})
    return target.run(path, SimpleNamespace(name=MAIN, calls=1), [np.asarray(x) for x in inputs])


def onnx_kernels(path):
    """The operators that ONNX Runtime runs, once it has fused and folded the file's."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options)
    graphs, counts = [onnx.load(options.optimized_model_filepath).graph], Counter()
    for graph in graphs:
        counts.update(node.op_type for node in graph.node)
        graphs += [x.g for node in graph.node for x in node.attribute if x.HasField("g")]
    return counts
