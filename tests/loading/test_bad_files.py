"""Files that are damaged, foreign or out to do harm get a short error that names them."""

import zipfile

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import outjax
from outjax.files.description import MAX_NESTING
from outjax.loading.load import describe
from tests.loading.onnx_models import parse, write
from tests.loading.tflite_models import write_tflite
from tests.support import normal

SCALED = "g (float[4] x) => (float[4] y) { y = Mul(x, w) }"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def assert_refused(path, cause, read=outjax.load):
    with pytest.raises(outjax.OutjaxError, match=cause) as caught:
        read(path)
    assert path.name in str(caught.value)
    assert len(str(caught.value)) < len(str(path)) + 200


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, w = tmp_path_factory.mktemp("exported"), normal(8, 8)
    for ending in (".onnx", ".tflite"):
        outjax.export(lambda x: jnp.tanh(x @ w), normal(2, 8), folder / f"m{ending}", check=False)
    return {path.suffix: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("read", [outjax.load, describe])
@pytest.mark.parametrize("ending", [".onnx", ".tflite"])
def test_files_that_hold_no_model(tmp_path, ending, read):
    path = tmp_path / f"model{ending}"
    assert_refused(path, "no such file", read)
    for contents, cause in [
        (b"", "empty"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\xef\xbb\xbf\r\n<html>", "web page"),
        (b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
        (b'\x40\0\0\0\0\0\0\0{"w": {}}', "safetensors"),
        (b"\x80\x04some pickle.", "not (an ONNX|a TFLite)"),
    ]:
        path.write_bytes(contents)
        assert_refused(path, cause, read)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "")
    assert_refused(path, "zip archive", read)


@pytest.mark.parametrize("ending", [".onnx", ".tflite"])
def test_cut_files(tmp_path, exported, ending):
    path, whole = tmp_path / f"cut{ending}", exported[ending]
    for length in np.linspace(9, len(whole) - 20, 25, dtype=int):
        path.write_bytes(whole[:length])
        assert_refused(path, "cut short")


@pytest.mark.parametrize("ending", [".onnx", ".tflite"])
def test_flipped_bytes_raise_only_our_errors(tmp_path, exported, ending):
    path, rng, refused = tmp_path / f"flipped{ending}", np.random.default_rng(0), 0
    for _ in range(300):
        damaged = np.frombuffer(exported[ending], np.uint8).copy()
        damaged[rng.integers(len(damaged), size=2)] = rng.integers(256, size=2)
        path.write_bytes(damaged.tobytes())
        try:
            describe(path)
            outjax.load(path)
        except outjax.OutjaxError:
            refused += 1
    assert refused > 50


def test_unsupported_operators_are_listed_together(tmp_path):
    text = """
    g (float[4] x) => (float[4] y) {
        a = local.Mystery(x)
        b = RegexFullMatch(a)
        y = Relu <gusto = 1> (b)
    }"""
    listing = "RegexFullMatch, Relu with the attribute gusto, local.Mystery"
    assert_refused(write(tmp_path, text), listing)


def test_an_undefined_tensor(tmp_path):
    assert_refused(write(tmp_path, SCALED), "'w' before defining it")


def test_an_operator_that_does_not_suit_its_inputs(tmp_path):
    path = write(tmp_path, SCALED, w=normal(3))
    assert_refused(path, "Mul cannot be applied", lambda path: outjax.load(path)(normal(4)))


@pytest.mark.parametrize("dims", [[2**40], [5], [-4]])
def test_an_onnx_tensor_with_a_false_size(tmp_path, dims):
    model = parse(SCALED, w=normal(4))
    model.graph.initializer[0].dims[:] = dims
    onnx.save(model, tmp_path / "model.onnx")
    assert_refused(tmp_path / "model.onnx", "tensor 'w'")


def with_external_weight(folder, size=4, **entries):
    model = parse(SCALED)
    tensor = model.graph.initializer.add(name="w", dims=[size], data_type=1, data_location=1)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_stays_in_the_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside"
    folder.mkdir()
    outside.write_bytes(bytes(16))
    (folder / "link").symlink_to(outside)
    (folder / "door").symlink_to(tmp_path)
    for location in ("../outside", "link", "door/outside", "..\\outside"):
        assert_refused(
            with_external_weight(folder, location=location), "outside the model's folder"
        )
    assert_refused(with_external_weight(folder, location=outside), "outside the model's folder")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent"}, "'absent' is missing"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"location": "data", "offset": 8}, "cut short"),
        ({"location": "data", "size": 2**40}, "cut short"),
        ({"location": "data", "length": 2**40}, "needs 16 bytes"),
        ({"location": "data", "offset": "soon"}, "damaged offset"),
    ],
)
def test_external_data_is_checked(tmp_path, entries, cause):
    (tmp_path / "data").write_bytes(bytes(16))
    (tmp_path / "pointer").write_bytes(POINTER)
    assert_refused(with_external_weight(tmp_path, **entries), cause)


def calling(bodies):
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    functions = (f"{header} F{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies))
    return "g (float[4] x) => (float[4] y) { y = local.F0(x) }" + "\n".join(functions)


def test_nesting_has_a_limit(tmp_path):
    def chain(length):
        return calling([*(f"y = local.F{n}(x)" for n in range(1, length)), "y = Neg(x)"])

    assert outjax.load(write(tmp_path, chain(MAX_NESTING)))(np.ones(4))[0] == -1
    assert_refused(write(tmp_path, chain(MAX_NESTING + 1)), f"more than {MAX_NESTING} deep")
    assert_refused(write(tmp_path, calling(["y = local.F0(x)"])), "call themselves")


def test_functions_cannot_multiply_without_bound(tmp_path):
    twice = [f"a = local.F{n}(x) y = local.F{n}(a)" for n in range(1, MAX_NESTING)]
    assert_refused(write(tmp_path, calling([*twice, "y = Neg(x)"])), "expand to more than")


def edited_tflite(folder, contents, edit):
    model = schema.ModelT.InitFromPackedBuf(contents)
    edit(model)
    return write_tflite(folder, model)


def test_a_tflite_tensor_with_a_false_size(tmp_path, exported):
    def inflate(model):
        for tensor in model.subgraphs[0].tensors:
            tensor.shape = [2**30, 2**30] if tensor.buffer else tensor.shape

    assert_refused(edited_tflite(tmp_path, exported[".tflite"], inflate), "does not hold the data")


def test_custom_tflite_operators_are_listed_together(tmp_path, exported):
    def customise(model):
        custom = schema.BuiltinOperator.CUSTOM
        model.operatorCodes = [schema.OperatorCodeT(custom, name, 1, custom) for name in "AB"]

    path = edited_tflite(tmp_path, exported[".tflite"], customise)
    assert_refused(path, r"A \(custom\), B \(custom\)")


def test_a_tflite_subgraph_that_calls_itself(tmp_path, exported):
    def recurse(model):
        model.operatorCodes[0] = schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.WHILE)
        operator = model.subgraphs[0].operators[0]
        operator.builtinOptionsType = schema.BuiltinOptions.WhileOptions
        operator.builtinOptions = schema.WhileOptionsT(0, 0)

    assert_refused(edited_tflite(tmp_path, exported[".tflite"], recurse), "call themselves")
