"""`precision`, `io_dtype`, int4, `keep_float` and `max_error`, and weights that arrive narrow."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import outjax
from outjax.errors import MismatchError, UsageError
from outjax.passes.precision.losses import relative_error
from outjax.targets.onnx.target import OnnxTarget
from tests.exporting.narrow import MODELS, cnn, onnx_kernels, run, samples_of, weight
from tests.support import assert_exports, assert_same, normal

formats = pytest.mark.parametrize("format", ["onnx", "tflite", "c"])


def decoder(dtype, gain=1):
    """A Llama block as checkpoints have it: in 16 bits, with norms and angles in float32."""
    table, *layers = (weight(n, 64, seed=k).astype(dtype) for k, n in enumerate([256] + [64] * 4))

    def norm(x):
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(dtype)

    def model(ids):
        x = table[ids] * (16 * gain)
        q, k, v = ((norm(x) @ w).reshape(-1, 2, 32) for w in layers[:3])
        scores = jnp.einsum("qhd,khd->hqk", q, k) / 6
        scores = jnp.where(ids != 0, scores, jnp.finfo(dtype).min)
        mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(-1, 64)
        return norm(x + jax.nn.silu(mixed @ layers[3])) @ table.T

    return model


IDS, DECODER_WEIGHTS = np.int32([5, 9, 200, 31, 0, 0]), 64 * (256 + 4 * 64)


@pytest.mark.parametrize("gain", [1, 500])
def test_a_bfloat16_checkpoint_gives_a_float16_file_with_casts_only_at_its_ends(gain, tmp_path):
    model, path = decoder(jnp.bfloat16, gain), tmp_path / "m.onnx"
    report = outjax.export(model, IDS, path, precision="float16", io_dtype="float32")
    graph = onnx.load(path).graph
    floats = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
    casts = [x for x in graph.node if x.op_type == "Cast" and x.attribute[0].i in floats]
    assert [x.output[0] for x in casts] == ["output"]
    assert report.size < 2.5 * DECODER_WEIGHTS
    assert report.operators["Attention"] == 1
    [logits] = run(path, IDS)
    assert logits.dtype == np.float32
    assert relative_error(logits, np.asarray(jax.jit(model)(IDS))) < 0.02


@formats
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_ends_follow_the_precision(precision, format, tmp_path):
    model, path = decoder(jnp.bfloat16), tmp_path / f"m.{format}"
    report = outjax.export(model, IDS, path, precision=precision)
    [logits] = run(path, IDS)
    assert logits.dtype == precision
    assert report.relative_error == relative_error(logits, np.asarray(jax.jit(model)(IDS))) < 0.02


def test_float16_keeps_the_range_of_sums_and_the_digits_of_angles(tmp_path):
    def model(x, position):
        unit = x / jnp.sqrt(jnp.sum(x * x) + 1e-12)
        return unit * 100 + jnp.sin(position * np.geomspace(1, 1e-3, 4096, dtype=np.float32))

    path, x = tmp_path / "m.onnx", normal(4096)
    outjax.export(model, (x, np.int32(1)), path, precision="float16", io_dtype="float32")
    np.testing.assert_allclose(run(path, x * 300, np.int32(1999))[0], model(x, 1999), atol=0.02)


def test_float16_leaves_in_float32_what_overflows_on_the_examples(tmp_path):
    def model(x):
        def step(h, _):
            return jnp.tanh((h @ (weight(64, 64) * 500)) * 400 @ weight(64, 64) / 2e5), h

        return jax.lax.scan(step, x, length=3)

    report = outjax.export(model, normal(2, 64), tmp_path / "m.onnx", precision="float16")
    assert report.relative_error < 0.01


def test_float64_becomes_float32_for_a_runtime_without_it(tmp_path):
    with jax.enable_x64():
        x, path = normal(3, 8).astype(float), tmp_path / "m.tflite"
        outjax.export(lambda x: jnp.linalg.solve(x @ x.T, x), x, path, precision="float32")
        expected = np.linalg.solve(x @ x.T, x).astype(np.float32)
    assert_same(run(path, x.astype(np.float32)), [expected])


@formats
def test_int4_is_small_and_close_with_a_tied_table_and_in_a_loop(format, tmp_path):
    table, layer = weight(1024, 128), weight(128, 128, seed=1)

    def model(ids, steps):
        x = jax.lax.fori_loop(0, steps, lambda _, x: x + jnp.tanh(x @ layer), table[ids] * 32)
        return (x @ layer + 1) @ table.T

    args, path = (np.int32([3, 1000, 7]), np.int32(2)), tmp_path / f"m.{format}"
    report = outjax.export(model, args, path, quantize="int4")
    assert 0.05 < report.relative_error < 0.2
    assert format == "c" or report.size < 0.66 * (table.size + layer.size)
    assert format != "onnx" or onnx_kernels(path)["MatMulNBits"] == 3


def test_an_int8_layer_that_is_used_again_keeps_its_kernel(tmp_path):
    first, second = weight(64, 64), weight(64, 64)[::-1]  # their scales are equal too

    def model(x, steps):
        return jax.lax.fori_loop(0, steps, lambda _, x: x @ first, x @ first) @ first @ second

    outjax.export(model, (normal(1, 64), np.int32(2)), tmp_path / "m.onnx", quantize="int8")
    assert onnx_kernels(tmp_path / "m.onnx")["MatMulNBits"] == 4


def test_layers_without_whole_blocks_take_eight_bits(tmp_path):
    def model(x):
        return (x @ weight(50, 64)) @ weight(64, 64)

    report = outjax.export(model, normal(2, 50), tmp_path / "m.tflite", quantize="int4")
    assert "int8 ×1, int4 ×1" in " ".join(report.notes)


@formats
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_ends_say_what_they_stand_for(dtype, format, tmp_path):
    path, (x,) = tmp_path / f"m.{format}", samples_of(MODELS[cnn])[0]
    options = {"quantize": "int8", "calibration": samples_of(x.shape)[:4], "io_dtype": dtype}
    [signature] = outjax.export(cnn, x, path, **options).signatures.values()
    [taken], [given] = signature.inputs, signature.outputs
    codes = (np.rint(x / taken.scale) + taken.zero_point).astype(dtype)
    [y] = run(path, codes)
    assert y.dtype == dtype
    assert relative_error((y.astype(int) - given.zero_point) * given.scale, cnn(x)) < 0.05
    if format != "c":
        assert np.abs(np.asarray(outjax.load(path)(codes), int) - y).max() <= 3
    if format == "tflite":
        graph = schema.ModelT.InitFromPackedBuf(path.read_bytes()).subgraphs[0]
        assert schema.TensorType.FLOAT32 not in {tensor.type for tensor in graph.tensors}
        assert graph.tensors[graph.inputs[0]].quantization.scale[0] == taken.scale


def with_an_outlier(x):
    """One input of the middle layer is huge, and its weights ignore it."""
    for n in range(3):
        with jax.named_scope(f"block_{n}"):
            x = jnp.tanh(x) + np.float32(3000 * (n == 1)) * (np.arange(64) == 0)
            x = x @ np.pad(normal(63, 64, seed=n) / 8, ((1, 0), (0, 0)))
    return x


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_the_report_names_the_layer_to_keep_in_float(format, tmp_path):
    path, program = tmp_path / f"m.{format}", outjax.trace(with_an_outlier, normal(8, 64))
    with pytest.raises(MismatchError, match=r"above max_error=0.05.*\n.*keep_float=\['block_1/"):
        program.save(path, quantize="int8", max_error=0.05, check=False)
    assert not list(tmp_path.iterdir())
    worst = next(iter(program.save(path, quantize="int8").layer_errors))
    assert worst.encode() in path.read_bytes()
    for pattern in worst, "block_1", "*_1/*":
        report = program.save(path, quantize="int8", keep_float=[pattern], max_error=0.05)
        assert len(report.layer_errors) == 2 and worst not in report.layer_errors


def test_layers_from_one_line_are_numbered(tmp_path):
    def model(x):
        for n in range(11):
            x = x @ weight(32, 32, seed=n)
        return x

    path = tmp_path / "m.onnx"
    report = outjax.export(model, normal(1, 32), path, quantize="int8", keep_float="model#1")
    assert report.operators["DequantizeLinear"] == 10


def test_calibration_leaves_a_value_with_outliers_in_float(tmp_path):
    def model(x):
        hidden = x @ weight(64, 64) * jnp.where(jnp.arange(64) == 0, 300, 1)
        return jnp.tanh(hidden) @ weight(64, 64, seed=1)

    options = {"quantize": "int8", "calibration": samples_of((8, 64))}
    report = outjax.export(model, normal(8, 64), tmp_path / "m.tflite", **options)
    assert report.relative_error < 0.04


def test_a_wrong_file_is_not_taken_for_a_lossy_one(tmp_path, monkeypatch):
    run_file = OnnxTarget.run
    monkeypatch.setattr(OnnxTarget, "run", lambda *args: [y[::-1] for y in run_file(*args)])
    with pytest.raises(MismatchError, match="The file is wrong in output"):
        outjax.export(
            lambda x: x @ weight(64, 64), normal(8, 64), tmp_path / "m.onnx", quantize="int4"
        )


CODES = np.random.default_rng(0).integers(-8, 8, (256, 128), np.int8)
SCALES = np.abs(normal(4, 128)) / 50


def by_channel(x):
    return x @ ((CODES * 15).astype(np.int8) * jnp.asarray(SCALES[:1]))


def scaled_afterwards(x):
    return x @ jnp.asarray(CODES * 15).astype(jnp.float32) * SCALES[0]


def in_tiles(x):
    codes = jnp.asarray(CODES, jnp.int4).reshape(4, 64, 128)
    return x @ (codes.astype(jnp.float32) * SCALES[:, None]).reshape(256, 128)


def with_zero_points(x):
    groups = jnp.arange(256) // 64
    zero_points = jnp.asarray(CODES[:4] + 8, jnp.uint8)[groups].astype(jnp.float32)
    centred = jnp.asarray(CODES + 8, jnp.uint8).astype(jnp.float32) - zero_points
    return x @ (jnp.asarray(SCALES)[groups] * centred)


def in_integers(x):
    rounded = jnp.round(x * 30).astype(jnp.int8)
    return jnp.matmul(rounded, CODES * 15, preferred_element_type=jnp.int32) * SCALES[0]


@pytest.mark.parametrize("format", ["onnx", "tflite"])
@pytest.mark.parametrize(
    ("model", "bits"),
    [
        (by_channel, 8),
        (scaled_afterwards, 8),
        (in_tiles, 4),
        (with_zero_points, 4),
        (in_integers, 8),
    ],
)
def test_weights_that_arrive_quantised_stay_so(model, bits, format, tmp_path):
    path, x = tmp_path / f"m.{format}", normal(2, 256)
    assert assert_exports(model, (x,), path).size < CODES.size * bits / 8 + 6000
    report = outjax.export(model, x, path, quantize=f"int{bits}", max_error=0.02)
    assert report.size < CODES.size * bits / 8 + 6000


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_tied_table_of_sixteen_bits_is_stored_once(dtype, tmp_path):
    report = outjax.export(decoder(dtype), IDS, tmp_path / "m.onnx")
    assert report.size < 2.5 * DECODER_WEIGHTS
    assert report.high_level_ops["attention"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bfloat16"}, 'precision must be "float32" or "float16"'),
        ({"io_dtype": "int8", "quantize": "int8"}, "calibration="),
        ({"keep_float": "head"}, "needs quantize="),
        ({"keep_float": [3], "quantize": "int8"}, "names or patterns"),
        ({"keep_float": "head", "quantize": "int8"}, "matches no layer.*block_0/"),
        ({"max_error": -1, "quantize": "int8"}, "from 0 up"),
        ({"max_error": float("nan"), "quantize": "int8"}, "from 0 up"),
        ({"quantize": "int8", "calibration": "x.npy"}, "list of samples"),
        ({"precision": "float16", "quantize": "int8", "calibration": []}, "Leave out precision"),
    ],
)
def test_mistakes_are_named_and_write_nothing(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        outjax.export(with_an_outlier, normal(8, 64), tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())
