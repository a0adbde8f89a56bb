"""`outjax convert` on other exporters' files, with no options."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from outjax.cli import main
from outjax.loading.graphs import Rule
from outjax.targets.onnx.loader.table import RULES
from tests.loading.onnx_models import run_onnx, write
from tests.support import assert_same, normal

NUMBERS = {"zero": [0], "one": [1], "two": [2], "first": 0, "second": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def convert(capsys):
    def run(*words, code=0):
        words = (
            words if words[:1] == ("convert",) else ("convert", "model.onnx", "new.onnx", *words)
        )
        assert main([*words, "--json"]) == code
        result = json.loads(capsys.readouterr().out)
        return result["error"]["message"] if code else result

    return run


def bounds(report):
    signature = report["signatures"]["serving_default"]
    return [port["shape"] for port in signature["inputs"]], signature["constraints"]


def assert_agrees(*inputs):
    narrow = [x.astype(np.int32) if x.dtype == np.int64 else x for x in inputs]
    assert_same(run_onnx("new.onnx", *narrow), run_onnx("model.onnx", *inputs))


@pytest.mark.parametrize(
    "lookup",
    [
        "end = Unsqueeze(length, zero) places = Slice(table, zero, end)",
        "steps = Range(first, length, second) places = Gather(table, steps)",
    ],
)
def test_a_table_of_positions(convert, lookup):
    text = f"""
    g (float[b, t, 2] x, float[?, ?, 1] gain) => (float[b, t, 2] y) {{
        shape = Shape(x)
        length = Gather(shape, second)
        {lookup}
        placed = Add(x, places)
        y = Mul(placed, gain)
    }}"""
    write(Path(), text, **NUMBERS, table=normal(37, 2))
    assert bounds(convert()) == ([["b", "t", 2], ["b", "t", 1]], ["t <= 37"])
    assert_agrees(normal(3, 37, 2), normal(3, 37, 1))


def test_a_reflecting_pad_a_window_and_a_count_of_channels(convert):
    text = """
    g (float[1, c, n] x) => (float[1, 2, ?] y) {
        wide = Pad <mode = "reflect"> (x, pads)
        y = Conv <strides = [3]> (wide, kernel)
    }"""
    write(Path(), text, pads=[0, 0, 10, 0, 0, 0], kernel=normal(2, 3, 40))
    assert bounds(convert()) == ([[1, 3, "n"]], ["n >= 30"])
    assert_agrees(normal(1, 3, 30))
    write(Path(), text, pads=[0, 0, 30, 0, 0, 0], kernel=normal(2, 3, 40))
    assert bounds(convert())[1] == ["n >= 31"]


SKIP = """
    g (float[1, 1, h, w] x) => (float[1, 1, h, w] y) {
        small = MaxPool <kernel_shape = [1, 1], strides = [32, 2]> (x)
        large = Resize(small, "", scales)
        y = Add(x, large)
    }"""


def test_a_multiple_and_an_example_that_fixes_it(convert):
    write(Path(), SKIP, scales=np.float32([1, 1, 32, 2]))
    report = convert()
    assert bounds(report) == ([[1, 1, "32*h_by_32", "2*w_by_2"]], [])
    assert report["reference"] == "the original"
    assert_agrees(normal(1, 1, 96, 6))
    np.save("x.npy", normal(1, 1, 64, 4))
    assert bounds(convert("x.npy")) == bounds(report)
    assert bounds(convert("x.npy[1,1,64,4]"))[0] == [[1, 1, 64, 4]]


def test_a_mask_as_long_as_the_cache_and_the_new_tokens(convert):
    text = """
    g (float[new] x, float[past] cache, float[total] mask) => (float[?] y) {
        joined = Concat <axis = 0> (cache, x)
        y = Mul(joined, mask)
    }"""
    write(Path(), text)
    assert bounds(convert())[0][2] in (["new + past"], ["past + new"])
    assert_agrees(normal(1), normal(5), normal(6))


def test_a_shape_that_the_exporter_baked_in(convert):
    write(Path(), "g (float[n, 4] x) => (float[2, 14] y) { y = Reshape(x, shape) }", shape=[2, 14])
    assert bounds(convert())[0] == [[7, 4]]


def test_where_sizes_must_be_fixed_the_message_has_the_command(convert):
    text = """
    g (float[b, n] x) => (float[b, ?] y) {
        length = Shape <start = 1> (x)
        real = Cast <to = 1> (length)
        root = Sqrt(real)
        end = Cast <to = 7> (root)
        y = Slice(x, zero, end, one)
    }"""
    write(Path(), text, **NUMBERS)
    command = shlex.split(convert("--size", "b=3", "--opset", "18", code=1).splitlines()[-1])
    assert command[:6] == ["outjax", "convert", "model.onnx", "new.onnx", "--opset", "18"]
    assert bounds(convert(*command[1:]))[0] == [["b", 256]]
    assert_agrees(normal(2, 256))


def test_a_branch_that_does_not_suit_the_shapes_gives_nan(convert):
    text = """
    g (float[4] x, int64 sr) => (float y) {
        is_fast = Equal(sr, fast)
        y = If (is_fast) <
            then_branch = a () => (float p) { p = MatMul(x, four) },
            else_branch = b () => (float q) { q = MatMul(x, three) }>
    }"""
    write(
        Path(),
        text.replace("float[4] x", "float[n] x"),
        fast=16000,
        four=normal(4),
        three=normal(3),
    )
    assert bounds(convert())[0] == [[4], []]
    assert_agrees(normal(4), np.array(16000))
    assert np.isnan(run_onnx("new.onnx", normal(4), np.array(8000, np.int32)))


def test_a_fault_in_the_loader_is_caught_by_the_original(convert, monkeypatch):
    write(Path(), "g (float[n] x) => (float[n] y) { y = Tanh(x) }")
    monkeypatch.setitem(RULES, "Tanh", Rule(lambda x: x.clip(-1, 1)))
    assert "differs from model.onnx in ONNX Runtime" in convert(code=3)
    assert not Path("new.onnx").exists()
