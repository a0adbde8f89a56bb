"""Programs become the classic builtins that delegates take."""

import re
from collections import Counter

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from jax import lax

import outjax
from outjax.targets.tflite.runner import open_interpreter
from tests.support import assert_exports, normal


def read(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes())


def by_hand(x):
    exponentials = jnp.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


@pytest.mark.parametrize("keepdims", [False, True])
def test_mean_is_one_mean(exported, path, keepdims):
    assert exported(lambda x: x.mean((1, 2), keepdims=keepdims), normal(1, 28, 28, 64)) == {
        "MEAN": 1
    }
    model = read(path)
    [operator], tensors = model.subgraphs[0].operators, model.subgraphs[0].tensors
    axes = model.buffers[tensors[operator.inputs[1]].buffer].data.view(np.int32)
    assert (axes.tolist(), operator.builtinOptions.keepDims) == ([1, 2], keepdims)


@pytest.mark.parametrize(
    ("fn", "builtin"),
    [
        (jax.nn.softmax, "SOFTMAX"),
        (by_hand, "SOFTMAX"),
        (jax.vmap(jax.nn.softmax), "SOFTMAX"),
        (jax.nn.log_softmax, "LOG_SOFTMAX"),
        (jax.nn.gelu, "GELU"),
        (lambda x: jax.nn.gelu(x, approximate=False), "GELU"),
        (jax.nn.hard_swish, "HARD_SWISH"),
        (jax.nn.leaky_relu, "LEAKY_RELU"),
        (jax.nn.elu, "ELU"),
        (lambda x: jax.nn.relu6(x @ normal(8, 5) + normal(5)), "FULLY_CONNECTED"),
        (lambda x: x @ x.mT, "BATCH_MATMUL"),
    ],
)
def test_one_builtin(exported, fn, builtin):
    assert exported(fn, normal(2, 3, 8)) == {builtin: 1}


def test_bincount_is_short(exported):
    ids = np.array([-2, 0, 3, 3, 7, 8, 99] * 20, np.int32)
    assert exported(lambda ids: jnp.bincount(ids, length=8), ids).total() <= 8


def test_channels_first_has_transposes_only_at_the_ends(exported):
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [
        eqx.nn.Conv2d(3, 8, 3, padding=1, key=keys[0]),
        jax.nn.relu,
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Conv2d(8, 8, 3, groups=8, padding=1, key=keys[1]),
        lambda x: jax.image.resize(x, (8, 8, 8), "bilinear"),
        eqx.nn.ConvTranspose2d(8, 4, 2, stride=2, key=keys[2]),
    ]

    def model(x):
        for layer in layers:
            x = layer(x)
        return x

    assert exported(jax.vmap(model), normal(2, 3, 8, 8)) == {
        **dict.fromkeys(("CONV_2D", "MAX_POOL_2D", "DEPTHWISE_CONV_2D"), 1),
        "RESIZE_BILINEAR": 1,
        "TRANSPOSE_CONV": 1,
        "TRANSPOSE": 2,
    }


def test_a_shared_result_is_not_fused(exported):
    operators = exported(lambda x: (y := x @ normal(8, 5), jax.nn.relu(y)), normal(2, 8))
    assert operators == {"FULLY_CONNECTED": 1, "RELU": 1}


def test_versions_follow_features(exported, path):
    def fn(x):
        kernel, layout = normal(3, 3, 1, 4), ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, (2, 2), layout, 4)
        return jnp.tanh(y) @ normal(4, 2)

    exported(fn, normal(1, 6, 6, 4))
    versions = {code.builtinCode: code.version for code in read(path).operatorCodes}
    names = schema.BuiltinOperator
    assert versions == {names.DEPTHWISE_CONV_2D: 2, names.TANH: 1, names.FULLY_CONNECTED: 5}


def test_a_composite_keeps_its_name_and_definition(path):
    block = lax.composite(lambda x, *, gain: jnp.tanh(x) * gain, "my.block", version=2)
    report = assert_exports(lambda x: block(x, gain=1.5) + 1, (normal(4),), path)
    options = read(path).subgraphs[0].operators[0].builtinOptions2
    assert (options.name, options.version) == (b"my.block", 2)
    assert flexbuffers.Loads(bytes(options.compositeAttributes)) == {"gain": 1.5}
    assert any("LiteRT 1.0 or later, for 1 STABLEHLO_COMPOSITE" in note for note in report.notes)


def left_by_xnnpack(path):
    """The names of the first subgraph's operators that no delegate node covers."""
    interpreter = open_interpreter(path)
    interpreter.allocate_tensors()
    nodes = interpreter._get_ops_details()
    operators = [node for node in nodes if node["op_name"] != "DELEGATE"]
    producers = {tensor: node for node in operators for tensor in node["outputs"]}
    taken = set()
    for delegate in nodes[len(operators) :]:
        pending = list(delegate["outputs"])
        while pending:
            tensor = pending.pop()
            node = None if tensor in delegate["inputs"] else producers.get(tensor)
            if node and node["index"] not in taken:
                taken.add(node["index"])
                pending.extend(node["inputs"])
    return Counter(node["op_name"] for node in operators if node["index"] not in taken)


def test_the_report_names_what_xnnpack_leaves(path):
    def fn(x, kernel, ids):
        y = jnp.concatenate([jnp.exp(x), x[:, ::2].repeat(2, 1), jnp.sin(x), x[ids]], -1)
        y = jnp.concatenate([y * n for n in range(2, 9)])
        y = lax.conv(jnp.pad(y, 1, constant_values=2)[:, 1:], kernel, (1,), "SAME")
        return jnp.where(y > 0, y, y.max(0)).cumsum(0), jax.nn.log_softmax(y), ids + 1

    args = normal(2, 4, 3), normal(2, 5, 3), np.array([1, 0], np.int32)
    [note] = [note for note in outjax.export(fn, args, path).notes if "XNNPACK" in note]
    listed = {name: int(count) for count, name in re.findall(r"(\d+) ([A-Z_0-9]{3,})", note)}
    assert listed == left_by_xnnpack(path)
    assert re.search(r"CUMSUM \(test_structure\.py:\d+\)", note)


@pytest.mark.parametrize(("dtype", "stored_bytes"), [(jnp.float16, 2), (jnp.bfloat16, 4)])
def test_half_precision_weights_are_packed_by_xnnpack(exported, path, dtype, stored_bytes):
    weights = jnp.asarray(normal(512, 1024) / 32, dtype)
    exported(lambda x: x @ weights.astype(x.dtype), normal(2, 512))
    assert not left_by_xnnpack(path)
    assert path.stat().st_size == pytest.approx(stored_bytes * weights.size, rel=0.01)


def test_a_resnet_stem_stays_within_xnnpack(exported, path):
    def stem(x):
        y = lax.conv(x, jnp.ones((8, 3, 7, 7)), (2, 2), "SAME")
        padding = (0, 0), (0, 0), (1, 1), (1, 1)
        return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)

    exported(stem, normal(1, 3, 16, 16))
    assert not left_by_xnnpack(path)


@pytest.mark.parametrize(
    "dtype", [bool, "int8", "uint16", "int32", "uint32", "float16", "bfloat16", "float32"]
)
@pytest.mark.parametrize("shapes", [None, "n"])
def test_a_branch_copies_its_constants_at_each_call(exported, path, dtype, shapes):
    """LiteRT would free memory that is not its own, if a kernel folded a subgraph's result."""

    def fixed(x, one, some, count):
        return x + 1, jnp.ones((), dtype), jnp.arange(6).reshape(2, 3).astype(dtype), x.size * 2

    def inner(_, state):
        return lax.cond(state[0].sum() > 9, lambda x, *rest: (x - 2, *rest), fixed, *state)

    def fn(x):
        start = x, jnp.zeros((), dtype), jnp.zeros((2, 3), dtype), 0
        results = lax.while_loop(
            lambda state: state[0][0] < 2, lambda state: lax.fori_loop(0, 3, inner, state), start
        )
        return [y.astype(np.float32) for y in results]

    exported(fn, np.float32([-9, -20, -30]), shapes=shapes)
    model = read(path)
    for graph in model.subgraphs[1:]:
        for operator in graph.operators:
            is_constant = model.buffers[graph.tensors[operator.inputs[0]].buffer].data is not None
            if is_constant and operator.outputs[0] in graph.outputs:
                code = model.operatorCodes[operator.opcodeIndex].builtinCode
                assert code != schema.BuiltinOperator.RESHAPE
