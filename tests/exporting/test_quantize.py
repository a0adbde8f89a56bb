import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import outjax
from benchmarks.runners import run_file
from outjax.errors import UsageError
from outjax.system.isolation import isolated
from outjax.targets.onnx import model as onnx_model
from outjax.targets.tflite import container
from outjax.targets.tflite.runner import Runner
from tests.exporting.narrow import MODELS, cnn, conv, reused_weight, samples_of, weight
from tests.support import assert_same, normal

formats = pytest.mark.parametrize("format", ["onnx", "tflite"])
# For each mode: the largest relative error, and how many times smaller the file must be.
MODES = {"float16": (2e-3, 1.9), "int8": (0.03, 3.4), "calibrated": (0.08, 3.3)}
modes = pytest.mark.parametrize("mode", MODES)


def options_for(mode, samples):
    if mode == "calibrated":
        return {"quantize": "int8", "calibration": samples}
    return {"quantize": mode}


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def error_of(path, fn, *args):
    return relative_error(isolated(run_file, path, args)[0], jax.jit(fn)(*args))


@formats
@pytest.mark.parametrize("model", MODELS)
def test_files_shrink_and_stay_close_to_jax(model, format, tmp_path):
    x, path = normal(*MODELS[model]), tmp_path / f"model.{format}"
    program = outjax.trace(model, x)
    program.save(path, check=False)
    float_size = path.stat().st_size
    for mode, (largest_error, shrinkage) in MODES.items():
        program.save(path, check=False, **options_for(mode, samples_of(x.shape)))
        assert 0 < error_of(path, model, x) < largest_error, mode
        assert float_size / path.stat().st_size > shrinkage, mode
    assert list(tmp_path.iterdir()) == [path]


@formats
@modes
def test_a_free_size_and_the_signature_survive(mode, format, tmp_path):
    def model(inputs):
        return {"scores": jax.nn.relu(inputs["x"] @ weight(64, 64)) @ weight(64, 32)}

    path, x = tmp_path / f"model.{format}", normal(7, 64)
    samples = [({"x": normal(size, 64, seed=size)},) for size in (1, 50, 20)]
    report = outjax.export(
        model, ({"x": x[:2]},), path, shapes="b, 64", **options_for(mode, samples)
    )
    (actual,) = isolated(run_file, path, [x])
    expected = model({"x": x})["scores"]
    assert relative_error(actual, expected) < MODES[mode][0]
    assert relative_error(outjax.load(path)({"x": x})["scores"], expected) < MODES[mode][0]
    assert mode.replace("calibrated", "int8") in " ".join(report.notes)


@formats
@pytest.mark.parametrize("mode", ["int8", "calibrated"])
def test_tied_embeddings_are_stored_once(mode, format, tmp_path):
    table = weight(2048, 128)

    def model(ids):
        return jnp.tanh(table[ids] * 20) @ table.T

    path, ids = tmp_path / f"model.{format}", np.arange(64, dtype=np.int32)
    outjax.export(model, ids, path, **options_for(mode, [(ids,), (ids + 64,)]))
    assert path.stat().st_size < 1.3 * table.size
    assert error_of(path, model, ids) < MODES[mode][0]


@modes
def test_signatures_share_their_narrow_weights(mode, tmp_path):
    w, path = weight(256, 256), tmp_path / "model.tflite"
    functions = {"a": lambda x: x @ w, "b": lambda x: jnp.tanh(x @ w)}
    args = {"a": (normal(2, 256),), "b": (normal(3, 256),)}
    samples = {name: samples_of(x.shape) for name, (x,) in args.items()}
    outjax.export(functions, args, path, **options_for(mode, samples))
    assert w.nbytes / path.stat().st_size > MODES[mode][1]
    for name, (x,) in args.items():
        assert relative_error(Runner(path, name)(x)[0], functions[name](x)) < MODES[mode][0]


def test_a_calibrated_tflite_network_is_integer_from_end_to_end(tmp_path):
    path, shape = tmp_path / "model.tflite", MODELS[cnn]
    report = outjax.export(
        cnn, normal(*shape), path, **options_for("calibrated", samples_of(shape))
    )
    graph = schema.ModelT.InitFromPackedBuf(path.read_bytes()).subgraphs[0]
    floats = {
        i for i, tensor in enumerate(graph.tensors) if tensor.type == schema.TensorType.FLOAT32
    }
    assert floats == {*graph.inputs, *graph.outputs}
    assert "Left in float" not in " ".join(report.notes)


@formats
def test_a_dead_channel_keeps_its_bias(format, tmp_path):
    kernel = weight(3, 3, 16, 16).at[..., 0].multiply(1e-12).at[..., 1].set(0)

    def model(x):
        return conv(x, kernel) + np.linspace(2, 3, 16, dtype=np.float32)

    path, x = tmp_path / f"model.{format}", normal(1, 8, 8, 16)
    outjax.export(model, x, path, **options_for("calibrated", [(x,)]))
    (actual,) = isolated(run_file, path, [x])
    np.testing.assert_allclose(actual[..., :2], model(x)[..., :2], atol=0.05)


@formats
def test_what_feeds_a_logarithm_is_not_rounded_to_zero(format, tmp_path):
    def model(x):
        return jnp.log(jnp.square(x @ weight(64, 64)) @ jnp.abs(weight(64, 32)) + 1e-6)

    path, x = (
        tmp_path / f"model.{format}",
        normal(8, 64) * np.logspace(-1, 1, 8, dtype="f")[:, None],
    )
    outjax.export(model, x, path, **options_for("calibrated", [(x,)]))
    (actual,) = isolated(run_file, path, [x])
    np.testing.assert_allclose(actual, model(x), atol=2)


@formats
@pytest.mark.parametrize("quantize", ["float16", "int8"])
def test_constants_with_sentinels_stay_exact(quantize, format, tmp_path):
    bias = np.where(np.tri(64, dtype=bool), normal(64, 64), np.float32(-1e9))
    path, x = tmp_path / f"model.{format}", normal(64, 64, seed=1)
    report = outjax.export(lambda x: x + bias, x, path, quantize=quantize)
    assert_same(isolated(run_file, path, [x]), x + bias, 1e-6)
    assert "Nothing was quantised" in " ".join(report.notes)


@formats
@modes
def test_the_same_input_gives_the_same_bytes(mode, format, tmp_path):
    program = outjax.trace(cnn, normal(*MODELS[cnn]))
    paths = [tmp_path / f"{name}.{format}" for name in "ab"]
    for path in paths:
        program.save(path, check=False, **options_for(mode, samples_of(MODELS[cnn])[:2]))
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_weights_past_protobufs_limit_go_to_external_data(tmp_path, monkeypatch):
    path, x = tmp_path / "model.onnx", normal(4, 256)
    monkeypatch.setattr(onnx_model, "LARGEST_EMBEDDED_BYTES", 0)
    outjax.export(reused_weight, x, path, quantize="float16")
    onnx.checker.check_model(path)
    assert path.stat().st_size < 10_000 < (tmp_path / "model.onnx.data").stat().st_size
    assert error_of(path, reused_weight, x) < MODES["float16"][0]


def test_weights_past_the_flatbuffers_limit_go_to_aligned_offsets(tmp_path, monkeypatch):
    path, x = tmp_path / "model.tflite", normal(4, 256)
    monkeypatch.setattr(container, "LARGEST_FLATBUFFER", 30_000)
    outjax.export(reused_weight, x, path, quantize="int8")
    buffers = schema.ModelT.InitFromPackedBuf(path.read_bytes()).buffers
    assert {buffer.offset % 64 for buffer in buffers if buffer.offset} == {0}
    assert error_of(path, reused_weight, x) < MODES["int8"][0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.onnx", {"quantize": "int2"}, "not 'int2'"),
        ("m.onnx", {"quantize": True}, "not True"),
        ("m.onnx", {"calibration": [(normal(4, 256),)]}, 'needs quantize="int8"'),
        ("m.onnx", {"quantize": "float16", "calibration": []}, 'needs quantize="int8"'),
        ("m.tflite", {"quantize": "int8", "calibration": []}, "empty"),
        ("m.tflite", {"quantize": "int8", "calibration": [(normal(4, 256) * np.nan,)]}, "NaN"),
        ("m", {"quantize": "int8", "format": "savedmodel"}, "Only ONNX and TFLite"),
    ],
)
def test_mistakes_are_named_and_write_nothing(name, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        outjax.export(reused_weight, normal(4, 256), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
