"""The operators that ONNX Runtime's optimiser and quantiser write, against its own kernels."""

import jax
import ml_dtypes
import numpy as np
import pytest

import outjax
from tests.loading.onnx_models import Stored, assert_loads, run_onnx, write_node

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def integers(*shape, dtype=np.uint8):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def grid(scale=0.02, zero=120, dtype=np.uint8):
    return Stored(np.float32(scale)), Stored(np.array(zero, dtype))


def case(operator, *operands, **attributes):
    domain = "" if operator in ("QLinearConv", "QLinearMatMul") else "com.microsoft."
    return pytest.param(domain + operator, operands, attributes, id=operator)


X, IMAGE, LENGTHS = floats(2, 3, 32), floats(1, 4, 5, 6), np.int32([3, 2])
QKV = X, Stored(floats(32, 96) / 6), Stored(floats(96))
MASK, IDS = np.int32([[0, 1, 1, 1, 1], [1, 1, 1, 1, 0]]), np.int32([[1, 4, 2], [0, 3, 3]])
ANGLES = Stored(np.cos(floats(9, 8))), Stored(np.sin(floats(9, 8)))
TABLES = floats(5, 32), floats(7, 32), floats(2, 32), floats(32), floats(32)
GROUPS = {"num_heads": 2, "kv_num_heads": 1, "outputs": 3}
BY_COLUMN = Stored(np.abs(floats(4)) / 100), Stored(np.zeros(4, np.int8))
MATRIX = Stored(integers(32, 4, dtype=np.int8) // 2)  # half the range, which no kernel overflows


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        case("BiasGelu", X, floats(32)),
        case("FastGelu", X, floats(32)),
        case("QuickGelu", X),
        case("CDist", X[0], X[1], metric="euclidean"),
        case("FusedMatMul", floats(3, 2, 4), floats(2, 5, 4), transBatchA=1, transB=1, alpha=0.5),
        case("FusedGemm", X[0], X[1], transB=1, activation="LeakyRelu", activation_alpha=0.3),
        case("FusedConv", IMAGE, floats(4, 4, 1, 1), floats(4), IMAGE, activation="Relu"),
        case(
            "FusedConv", IMAGE, floats(2, 4, 3, 3), activation="Clip", activation_params=[-1.0, 2.0]
        ),
        case("SkipLayerNormalization", X, X[::-1], *floats(3, 32), outputs=["y", "", "", "sum"]),
        case("SkipSimplifiedLayerNormalization", X, X[::-1], floats(32), epsilon=1e-3),
        case("EmbedLayerNormalization", IDS, IDS % 2, *TABLES, MASK[:, 2:], outputs=3),
        case("Attention", *QKV, LENGTHS, num_heads=2, qkv_hidden_sizes=[24, 24, 48]),
        case("Attention", *QKV, np.int32([3, 2, 1, 0]), None, floats(1, 2, 3, 3), num_heads=2),
        case(
            "Attention",
            *QKV,
            MASK | 1,
            floats(2, 2, 2, 2, 16),
            num_heads=2,
            unidirectional=1,
            outputs=2,
        ),
        case("MultiHeadAttention", X, *floats(2, 2, 5, 32), floats(96), MASK, num_heads=2),
        case("MultiHeadAttention", X, *floats(2, 2, 2, 5, 16), num_heads=2, scale=0.3),
        case(
            "MultiHeadAttention",
            X,
            X,
            X,
            None,
            None,
            None,
            *floats(2, 2, 2, 2, 16),
            num_heads=2,
            unidirectional=1,
            outputs=3,
        ),
        case("RotaryEmbedding", X, np.int64([4]), *ANGLES),
        case(
            "RotaryEmbedding",
            floats(2, 2, 3, 20),
            np.int64(IDS),
            *ANGLES,
            interleaved=1,
            rotary_embedding_dim=16,
            num_heads=2,
        ),
        case(
            "GroupQueryAttention",
            X,
            *floats(2, 2, 3, 16),
            None,
            None,
            np.int32([2, 2]),
            Stored(np.int32(3)),
            *ANGLES,
            do_rotary=1,
            local_window_size=2,
            softcap=2.0,
            **GROUPS,
        ),
        case(
            "GroupQueryAttention",
            floats(2, 1, 64),
            None,
            None,
            *floats(2, 2, 1, 4, 16),
            np.int32([4, 4]),
            Stored(np.int32(5)),
            *ANGLES,
            do_rotary=1,
            **GROUPS,
        ),
        case("DynamicQuantizeMatMul", X, MATRIX, *BY_COLUMN, floats(4)),
        case("MatMulIntegerToFloat", integers(3, 32), MATRIX, grid()[0], BY_COLUMN[0], grid()[1]),
        case(
            "QAttention",
            integers(2, 3, 32),
            Stored(integers(32, 96, dtype=np.int8) // 2),
            floats(96),
            grid()[0],
            grid(0.003)[0],
            LENGTHS,
            grid()[1],
            num_heads=2,
        ),
        case(
            "MatMulNBits",
            X,
            Stored(integers(3, 2, 8)),
            Stored(floats(6)),
            Stored(integers(3)),
            None,
            floats(3),
            K=32,
            N=3,
            block_size=16,
        ),
        case(
            "MatMulNBits",
            X,
            Stored(integers(3, 1, 32)),
            Stored(floats(3)),
            K=32,
            N=3,
            block_size=32,
            bits=8,
        ),
        *(
            case(
                "MatMulBnb4",
                X,
                Stored(integers(48)),
                Stored(floats(6)),
                K=32,
                N=3,
                block_size=16,
                quant_type=kind,
            )
            for kind in (0, 1)
        ),
        case(
            "GatherBlockQuantized",
            Stored(integers(5, 16)),
            IDS,
            Stored(floats(5, 2)),
            block_size=16,
        ),
        case(
            "GatherBlockQuantized",
            Stored((integers(5, 32) % 8).astype(ml_dtypes.int4)),
            IDS,
            Stored(floats(5, 2)),
            block_size=16,
        ),
        case("NhwcMaxPool", integers(1, 4, 5, 2), kernel_shape=[2, 2]),
    ],
)
def test_float_results(tmp_path, operator, operands, attributes):
    assert_loads(*write_node(tmp_path, operator, *operands, **attributes))


def test_a_quantised_lstm_keeps_its_activations_float(tmp_path):
    w, r = (Stored(integers(2, size, 16, dtype=np.int8) // 2) for size in (32, 4))
    scales = Stored(np.float32([0.002, 0.003])), Stored(np.int8([0, 0]))
    operands = X, w, r, floats(2, 32), *[None] * 4, *scales, *scales
    options = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    node = write_node(tmp_path, "com.microsoft.DynamicQuantizeLSTM", *operands, **options)
    assert len(assert_loads(*node, tolerance=0.01).weights) == 2


BYTES = integers(1, 4, 5, 6), *grid()
BIAS = Stored(np.int32([900, -4000, 0, 70]))


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        case("QLinearAdd", *BYTES, Stored(integers(6)), *grid(0.01, 3), *grid(0.04)),
        case("QLinearMul", *BYTES, *BYTES, *grid(0.05, 0)),
        case("QLinearSigmoid", *BYTES, *grid(1 / 256, 0)),
        case("QLinearLeakyRelu", *BYTES, *grid(), alpha=0.2),
        case("QLinearSoftmax", *BYTES, *grid(1 / 256, 0), axis=2, opset=11),
        case("QLinearAveragePool", *BYTES, *grid(), kernel_shape=[2, 3], channels_last=1),
        case("QLinearGlobalAveragePool", *BYTES, *grid(0.005)),
        case("QLinearConcat", *grid(0.03), *BYTES, BYTES[0], *grid(0.01), axis=1),
        case("QLinearWhere", IMAGE > 0, *BYTES, BYTES[0], *grid(0.01), *grid()),
        case(
            "QLinearConv",
            *BYTES,
            Stored(integers(4, 4, 2, 2, dtype=np.int8) // 2),
            *BY_COLUMN,
            *grid(0.1),
            BIAS,
        ),
        case("QLinearMatMul", integers(3, 32), *grid(), MATRIX, *BY_COLUMN, *grid(0.1)),
        case("QGemm", integers(3, 32), *grid(), MATRIX, *BY_COLUMN, BIAS, *grid(0.1), alpha=0.7),
    ],
)
def test_quantised_results_are_within_one_step(tmp_path, operator, operands, attributes):
    path, *inputs = write_node(tmp_path, operator, *operands, **attributes)
    result, [expected] = jax.jit(outjax.load(path))(*inputs), run_onnx(path, *inputs)
    assert result.dtype == expected.dtype
    assert np.abs(np.int32(result) - expected).max() <= 1
    assert np.mean(result != expected) < 0.15
