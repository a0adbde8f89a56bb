"""Builtins and storage that today's converter does not write on request, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import outjax
from tests.loading.tflite_models import run_tflite, write_tflite
from tests.support import assert_same, normal


def tensor(*shape, **fields):
    return schema.TensorT(shape=list(shape), **fields)


class Model(schema.ModelT):
    """Each subgraph is one builtin. Arrays are constants, and other tensors inputs."""

    def __init__(self):
        super().__init__(3, [], [], buffers=[schema.BufferT()])

    def store(self, array, **fields):
        self.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        kind = getattr(schema.TensorType, array.dtype.name.upper())
        fields = {"shape": list(array.shape), "type": kind, **fields}
        return schema.TensorT(buffer=len(self.buffers) - 1, **fields)

    def add(self, builtin, operands, result, options=None):
        operands = [self.store(x) if isinstance(x, np.ndarray) else x for x in operands]
        tensors = [*filter(None, operands), result]
        places = [tensors.index(x) if x else -1 for x in operands]
        operator = schema.OperatorT(len(self.operatorCodes), places, [len(tensors) - 1])
        if options:
            table = type(options).__name__[:-1]
            union = "Options" if hasattr(schema.BuiltinOptions, table) else "Options2"
            kind = getattr(getattr(schema, f"Builtin{union}"), table)
            vars(operator).update({f"builtin{union}": options, f"builtin{union}Type": kind})
        code = getattr(schema.BuiltinOperator, builtin)
        self.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        inputs = [n for n, x in enumerate(tensors[:-1]) if not x.buffer and not x.isVariable]
        self.subgraphs.append(schema.SubGraphT(tensors, inputs, operator.outputs, [operator]))
        return self


def assert_agrees(folder, model, *inputs):
    path = write_tflite(folder, model)
    assert_same(outjax.load(path)(*inputs), run_tflite(path, *inputs))


def test_a_fused_lstm(tmp_path):
    def gates(*shape):
        return [normal(*shape, seed=seed) for seed in range(4)]

    states = [tensor(2, 5, isVariable=True) for _ in range(2)]
    operands = [tensor(2, 4, 3), *gates(5, 3), *gates(5, 5), *[None] * 3, *gates(5), None, None]
    options = schema.UnidirectionalSequenceLSTMOptionsT(schema.ActivationFunctionType.TANH, 1.5)
    model = Model().add("UNIDIRECTIONAL_SEQUENCE_LSTM", operands + states, tensor(2, 4, 5), options)
    assert_agrees(tmp_path, model, normal(2, 4, 3))


def test_stablehlo_scatter(tmp_path):
    options = schema.StablehloScatterOptionsT(False, [1], [0], [0], 1, False, 1)
    operands = [tensor(4, 2), np.int32([[3], [0], [3]]), normal(3, 2)]
    model = Model().add("STABLEHLO_SCATTER", operands, tensor(4, 2), options)
    model.add("STABLEHLO_ADD", [tensor(), tensor()], tensor())
    assert_agrees(tmp_path, model, normal(4, 2))


def test_stablehlo_gather(tmp_path):
    options = schema.StablehloGatherOptionsT([1], [0], [0, 1], 1, [1, 2])
    operands = [tensor(4, 3), np.int32([[3, 0], [1, 1]])]
    model = Model().add("STABLEHLO_GATHER", operands, tensor(2, 2), options)
    assert_agrees(tmp_path, model, normal(4, 3))


def test_stablehlo_reduce_window(tmp_path):
    options = schema.StablehloReduceWindowOptionsT([1, 3], [1, 2], [1, 1], [1, 1], [0, 0, 1, 1], 1)
    operands = [tensor(2, 5), np.array(-np.inf, np.float32)]
    model = Model().add("STABLEHLO_REDUCE_WINDOW", operands, tensor(2, 3), options)
    model.add("STABLEHLO_MAXIMUM", [tensor(), tensor()], tensor())
    assert_agrees(tmp_path, model, normal(2, 5))


@pytest.mark.parametrize("scales", [[0.5], [0.5, 0.25, 2.0]])
def test_four_bit_weights(tmp_path, scales):
    model, nibbles = Model(), np.random.default_rng(0).integers(0, 256, 12, np.uint8)
    parameters = schema.QuantizationParametersT(scale=scales, zeroPoint=[0] * len(scales))
    table = model.store(nibbles, shape=[3, 8], type=schema.TensorType.INT4, quantization=parameters)
    model.add("EMBEDDING_LOOKUP", [tensor(2, type=schema.TensorType.INT32), table], tensor(2, 8))
    assert_agrees(tmp_path, model, np.int32([2, 0]))
