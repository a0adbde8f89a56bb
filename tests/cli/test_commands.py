import json
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import outjax
from outjax.cli import main
from outjax.targets.onnx.runner import run_file
from outjax.targets.tflite.runner import Runner
from tests.support import assert_same, normal

SCRIPT = """
import itertools
import jax
import jax.numpy as jnp
import numpy as np

print("loading weights")
weights = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
calls = itertools.count()

def predict(x, scale=2.0):
    return jax.nn.softmax(x @ weights * scale)

def total(batch):
    return batch["a"] + batch["b"]

def branch(x):
    return x if x.sum() > 0 else -x

def drift(x):
    return x + jax.pure_callback(np.sin, x, x)

def guess(x):
    return x if x.shape[0] == 2 else x + 1

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(SCRIPT)
    yield
    for name in ("net", "pack", "pack.inner", "pack.base"):
        sys.modules.pop(name, None)


@pytest.fixture
def run(capsys):
    """A command's JSON result."""

    def run(*words, code=0):
        status = main([*words, "--json"])
        printed = capsys.readouterr()
        assert status == code, printed.err
        return json.loads(printed.out)

    return run


def ports(result, side="inputs", function="serving_default"):
    signature = (result.get("signatures") or result["functions"])[function]
    return {port["name"]: (port["dtype"], *port["shape"]) for port in signature[side]}


def test_export_inspect_and_bench(run, capsys):
    report = run("export", "net.py:predict", "-o", "m.onnx", "Float32[B,", "64]")
    assert ports(report) == {"x": ("float32", "B", 64)}
    x = normal(5, 64)
    assert_same(run_file(Path("m.onnx"), [x]), sys.modules["net"].predict(x))

    described = run("inspect", "m.onnx")
    assert ports(described, "outputs") == {"output": ("float32", "B", 64)}
    assert described["operators"] == report["operators"]
    assert described["bytes"] == Path("m.onnx").stat().st_size
    assert max(described["weights"].values()) == 64 * 64 * 4

    timed = run("bench", "m.onnx", "--size", "B=7", "--seconds", "0")
    assert timed["inputs"][0]["shape"] == [7, 64]
    assert 0 < timed["fastest_seconds"] <= timed["median_seconds"] <= timed["p95_seconds"]

    assert main(["inspect", "m.onnx"]) == main(["bench", "m.onnx", "--seconds", "0"]) == 0
    text = capsys.readouterr().out
    assert "x: float32[B, 64]" in text and "MatMul" in text and "median" in text


def test_examples_are_matched_to_parameters(run):
    np.savez("named.npz", scale=0.5, x=np.ones((3, 64)))
    report = run("export", "net:predict", "named.npz", "m.onnx")
    assert list(ports(report).items()) == [("x", ("float32", 3, 64)), ("scale", ("float32",))]

    np.savez("batch.npz", b=np.ones(2, "i4"), a=np.ones(2, "i4"))
    report = run("export", "net:total", "batch.npz[n]", "-o", "m.onnx")
    assert ports(report) == {"batch_a": ("int32", "n"), "batch_b": ("int32", "n")}


def test_keys_constraints_and_a_file_inside_a_package(run):
    Path("pack").mkdir()
    Path("pack/__init__.py").touch()
    Path("pack/base.py").write_text("from jax.random import key_data")
    Path("pack/inner.py").write_text("from .base import *\nf = lambda k, x: x[4] + key_data(k)")
    words = "key", "u32[n]", "--constraint", "n >= 5", "-o", "m.onnx", "--output-names", "y"
    report = run("export", "pack/inner.py:f", *words)
    assert ports(report) | ports(report, "outputs") == {
        "k": ("uint32", 2),
        "x": ("uint32", "n"),
        "y": ("uint32", 2),
    }
    assert run("bench", "m.onnx", "--seconds", "0")["inputs"][1]["shape"] == [5]


def test_calibration(run):
    np.save("samples.npy", normal(8, 64))
    options = "--quantize", "INT8", "--calibration", "samples.npy"
    report = run("export", "net:predict", "f32[1,64]", "-o", "m.onnx", *options)
    assert "QuantizeLinear" in report["operators"]


def test_assume_valid_drops_the_guards(run):
    command = "export", "operator:getitem", "f32[8,4]", "i32[3]", "-o", "m.onnx"
    assert run(*command, "--assume-valid")["operators"] == {"Gather": 1}
    assert run(*command)["operators"] != {"Gather": 1}


def test_convert_keeps_names_pytrees_and_free_sizes(run):
    def f(batch, key):
        return {"sum": batch["a"].sum(0) + batch["z"].real, "bits": jax.random.key_data(key) + 1}

    args = {"a": normal(2, 3), "z": normal(3) * 1j}, jax.random.key(1)
    first = outjax.export(f, args, "m.onnx", shapes=({"a": "b, 3", "z": None}, None))
    run("convert", "m.onnx", "m.tflite")
    assert outjax.loading.load.describe("m.tflite").signatures == first.signatures
    a = normal(5, 3)
    results = Runner("m.tflite")(a, np.ones((3, 2), "f4"), np.uint32([1, 2]))
    assert_same(results, [np.uint32([2, 3]), a.sum(0) + 1])
    assert ports(run("convert", "m.tflite", "fixed.onnx", "f32[4,3]"))["batch_a"][1] == 4


def test_a_size_given_for_one_input_holds_for_the_others(run):
    run("export", "jax.numpy:add", "f32[n]", "f32[n]", "--constraint", "n>=500", "-o", "m.onnx")
    np.save("x.npy", normal(600))
    timed = run("bench", "m.onnx", "x.npy", "--seconds", "0")
    assert [port["shape"] for port in timed["inputs"]] == [[600], [600]]
    assert {*ports(run("convert", "m.onnx", "a.onnx", "x.npy")).values()} == {("float32", "n")}
    assert {*ports(run("convert", "m.onnx", "b.onnx", "f32[700]")).values()} == {("float32", 700)}


def test_convert_a_file_with_several_functions(run):
    x = normal(2)
    outjax.export({"up": jnp.exp, "down": jnp.negative}, {"up": x, "down": x}, "m.tflite")
    assert run("convert", "m.tflite", "copy.tflite")["signatures"].keys() == {"up", "down"}
    assert "--function" in run("convert", "m.tflite", "m.onnx", code=2)["error"]["message"]
    run("convert", "m.tflite", "m.onnx", "--function", "down")
    assert_same(run_file(Path("m.onnx"), [x]), -x)
    assert run("bench", "m.tflite", "--function", "up", "--seconds", "0")["runtime"] == "LiteRT"


def test_a_file_from_another_exporter(run):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18]>
        g (int64[?, 2] ids) => (int64[?, 2] twice) { twice = Add(ids, ids) }"""
    )
    onnx.save(model, "m.onnx")
    report = run("convert", "m.onnx", "m.tflite")
    assert ports(report) == {"ids": ("int32", "batch", 2)}
    assert "--x64" in report["notes"][-1]
    np.save("ids.npy", np.ones((6, 2), "i4"))
    assert run("bench", "m.onnx", "ids.npy", "--seconds", "0")["inputs"][0]["dtype"] == "int64"


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("exprot", 2, "invalid choice"),
        ("export net:predict f32[1,64]", 2, "-o model.onnx"),
        ("export net:predict f32[1,64] -o m.pt", 2, "--format web"),
        ("export net.py f32[1] -o m.onnx", 2, "file.py:function"),
        ("export nets.py:f -o m.onnx", 2, "no file nets.py"),
        ("export no.such:f -o m.onnx", 2, "no module 'no'"),
        ("export net:predcit -o m.onnx", 2, "Did you mean 'predict'?"),
        ("export net:weights -o m.onnx", 2, "cannot be called"),
        ("export broken.py:f -o m.onnx", 1, "broken.py:2"),
        ("export net:predict -o m.onnx", 2, "takes (x, scale=2.0)"),
        ("export net:predict scale=1 -o m.onnx", 2, "give x too"),
        ("export net:predict f64[1,64] -o m.onnx", 2, "--x64"),
        ("export net:predict f32[b,64] --size n=2 -o m.onnx", 2, "free sizes are: b"),
        ("export net:predict f32[1,64] -1e-3 2 -o m.onnx", 2, "3 inputs were given"),
        ("export net:predict f32[b+,64] -o m.onnx", 2, "Cannot read the sizes"),
        ("export net:predict f32[b,64] --constraint b -o m.onnx", 2, "Cannot read constraints"),
        ("export net:predict f32[1,3] -o m.onnx", 1, "net.py:12"),
        ("export net:branch f32[2] -o m.onnx", 1, "net.py:18"),
        ("export net:drift f32[2] -o m.onnx", 1, "net.py:21"),
        ("export net:guess f32[n] -o m.onnx", 3, "differs from JAX"),
        ("inspect missing.onnx", 1, "no such file"),
        ("bench net.py", 1, "net.py"),
        ("bench m.onnx --threads 0", 2, "from 1 to"),
        ("serve .", 2, "index.html"),
    ],
)
def test_mistakes(run, line, code, message):
    Path("broken.py").write_text("import json\njson.loads('{')")
    error = run(*line.split(), code=code)["error"]["message"]
    assert message in error
    assert len(error) < 1500
    assert not Path("m.onnx").exists()


def test_help_starts_without_jax():
    command = [sys.executable, "-X", "importtime", "-m", "outjax", "export", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "f32[b,28,28,1]" in result.stdout
    assert " jax" not in result.stderr


def test_serve_until_interrupted(run):
    run("export", "net:predict", "f32[1,64]", "-o", "site", "--format", "web", "--runtime", "cdn")
    assert run("inspect", "site")["format"] == "onnx"
    # A test run in the background passes on that it ignores interrupts.
    launch = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        " runpy.run_module('outjax')"
    )
    command = [sys.executable, "-c", launch, "serve", "site", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
                assert b"<h1>predict</h1>" in page.read()
            port = url.rstrip("/").rpartition(":")[2]
            assert port in run("serve", "site", "--port", port, code=1)["error"]["message"]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
