"""Builtins and storage that today's converter does not write on request, against LiteRT."""

import struct

import jax
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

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


def with_results(model, *results):
    """More outputs for the last builtin."""
    graph = model.subgraphs[-1]
    graph.outputs += range(len(graph.tensors), len(graph.tensors) + len(results))
    graph.tensors += results
    return model


def as_custom(model, name, options):
    model.operatorCodes[-1].customCode = name
    model.subgraphs[-1].operators[0].customOptions = list(options)
    return model


def sparse_model(shape):
    """Blocks of two along the rows, of which the first row has one and the second two."""

    def indices(*values):
        return schema.SparseIndexVector.Int32Vector, schema.Int32VectorT(list(values))

    levels = [
        schema.DimensionMetadataT(0, 2),
        schema.DimensionMetadataT(1, 0, *indices(0, 1, 3), *indices(1, 0, 2)),
        schema.DimensionMetadataT(0, 2),
    ]
    model, sparsity = Model(), schema.SparsityParametersT([0, 1, 2], [1], levels)
    return model.add(
        "DENSIFY", [model.store(normal(6), shape=shape, sparsity=sparsity)], tensor(2, 6)
    )


def test_a_sparse_tensor(tmp_path):
    a, b, c, d, e, f = normal(6)
    dense = np.float32([[0, 0, a, b, 0, 0], [c, d, 0, 0, e, f]])
    assert_same(outjax.load(write_tflite(tmp_path, sparse_model([2, 6])))(), dense)
    for shape in ([2, 4], [2**20, 2**20]):
        with pytest.raises(outjax.OutjaxError, match="damaged"):
            outjax.load(write_tflite(tmp_path, sparse_model(shape)))


def test_media_pipes_transposed_convolution(tmp_path):
    operands = [tensor(1, 4, 6, 3), normal(5, 2, 2, 3), normal(5)]
    model = Model().add("CUSTOM", operands, tensor(1, 8, 12, 5))
    as_custom(model, "Convolution2DTransposeBias", struct.pack("<3i", 1, 2, 2))
    assert_agrees(tmp_path, model, normal(1, 4, 6, 3))


@pytest.mark.parametrize("sigma", [0, 0.4])
def test_non_max_suppression(tmp_path, sigma):
    limits = [np.array(6, np.int32), *(np.array(x, np.float32) for x in (0.3, 0.2, sigma))]
    whole = {"type": schema.TensorType.INT32}
    model = Model().add(
        "NON_MAX_SUPPRESSION_V5", [tensor(20, 4), tensor(20), *limits], tensor(6, **whole)
    )
    assert_agrees(
        tmp_path, with_results(model, tensor(6), tensor(**whole)), normal(20, 4), normal(20, seed=1)
    )


def test_the_end_of_an_ssd(tmp_path):
    options = {"max_detections": 4, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_iou_threshold": 0.3, "nms_score_threshold": 0.1}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    model = Model().add(
        "CUSTOM", [tensor(1, 20, 4), tensor(1, 20, 3), np.abs(normal(20, 4))], tensor()
    )
    as_custom(model, "TFLite_Detection_PostProcess", flexbuffers.Dumps(options))
    with_results(model, tensor(), tensor(), tensor())
    assert_agrees(tmp_path, model, normal(1, 20, 4, seed=1), normal(1, 20, 3, seed=2))


def test_random_numbers_take_a_key(tmp_path):
    model = Model().add("RANDOM_UNIFORM", [np.int32([3])], tensor(3), schema.RandomOptionsT(1, 2))
    key = jax.random.key(0)
    drawn = outjax.load(write_tflite(tmp_path, model))(key=key)
    assert_same(drawn, jax.random.uniform(jax.random.split(key)[0], (3,)))
