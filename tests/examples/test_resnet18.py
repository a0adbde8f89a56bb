import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
import skimage.data
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

from benchmarks.runners import tflite_interpreter
from examples import resnet18

CATS = range(281, 286)  # ImageNet's classes, from tabby to Egyptian


def run(capsys, *arguments):
    """The largest error and the top class that the example prints for each runtime."""
    resnet18.main([str(argument) for argument in arguments])
    rows = [
        line.split() for line in capsys.readouterr().out.rpartition("top class\n")[2].splitlines()
    ]
    return {row[0]: (float(row[-2]), int(row[-1])) for row in rows}


def test_pretrained_model_sees_a_cat_in_both_runtimes(tmp_path, capsys):
    try:
        huggingface_hub.hf_hub_download(resnet18.REPOSITORY, "model.safetensors")
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.png")
    results = run(capsys, "--image", tmp_path / "cat.png", "--out", tmp_path)

    assert list(results) == ["jax.jit", "ONNX", "LiteRT"]
    assert all(error < 1e-4 and best in CATS for error, best in results.values())
    operators = [node.op_type for node in onnx.load(tmp_path / "resnet18.onnx").graph.node]
    assert operators.count("Transpose") <= 1
    assert not {"BatchNormalization", "Mul", "Sub"} & set(operators)
    assert_delegated(tmp_path / "resnet18.tflite")


def assert_delegated(path):
    interpreter = tflite_interpreter(path)
    (delegate,) = [op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE"]
    assert interpreter.get_input_details()[0]["index"] in delegate["inputs"]
    assert interpreter.get_output_details()[0]["index"] in delegate["outputs"]


def test_without_a_network_it_offers_the_built_in_model(tmp_path, capsys, monkeypatch):
    def offline(*args):
        raise LocalEntryNotFoundError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(SystemExit, match=r"(?s)Cannot download.*--built-in"):
        resnet18.main(["--out", str(tmp_path)])

    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)  # as on the base install
    errors, classes = np.transpose(list(run(capsys, "--built-in", "--out", tmp_path).values()))
    assert errors.max() < 1e-4
    assert len(set(classes)) == 1
    assert [file.name for file in tmp_path.iterdir()] == ["resnet18.onnx"]
