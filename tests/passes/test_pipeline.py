"""Every output goes through the same stages."""

import jax
import jax.numpy as jnp
import pytest

import outjax
from outjax.frontend import private
from tests.support import normal


def mean_of_softmax(x):
    return jax.nn.softmax(x).mean(0)


@pytest.mark.parametrize("format", ["onnx", "tflite", "savedmodel", "jit"])
def test_each_stage_is_dumped(tmp_path, monkeypatch, format):
    monkeypatch.setenv("OUTJAX_DUMP", str(tmp_path / "dump"))
    if format == "jit":
        outjax.jit(mean_of_softmax)(normal(3, 4))
    else:
        outjax.export(mean_of_softmax, normal(3, 4), tmp_path / "m", format=format)
    files = sorted((tmp_path / "dump").iterdir())
    stages = [file.stem.partition("-")[2] for file in files]
    main = [stage for stage in stages if "-" not in stage]
    assert main[:6] == ["import", "simplify", "recognise", "tune", "guard", "legalise"]
    assert (main[6:] == ["hoist", "kernels", "loops"]) == (format == "jit")
    assert "softmax(" not in files[1].read_text()
    assert "softmax(" in files[2].read_text()


def test_a_dump_finds_the_stage_that_broke_the_graph(tmp_path, monkeypatch):
    def mistyped(graph):
        graph.outputs[0].type = graph.outputs[0].type.with_shape((7,))
        return graph

    monkeypatch.setenv("OUTJAX_DUMP", str(tmp_path))
    monkeypatch.setattr("outjax.passes.pipeline.recognise", mistyped)
    with pytest.raises(outjax.OutjaxError, match="should have the type"):
        outjax.export(jnp.sin, normal(3), tmp_path / "m.onnx")
    assert max(tmp_path.glob("*.txt")).name == "003-recognise.txt"


@pytest.mark.parametrize("shapes", [None, "b, 4"])
def test_a_savedmodel_has_the_recognised_ops(tmp_path, shapes):
    weights = normal(4, 5)
    report = outjax.export(
        lambda x: jax.nn.softmax(x @ weights).mean(),
        normal(3, 4),
        tmp_path / "m",
        format="savedmodel",
        shapes=shapes,
    )
    assert {"Softmax", "Mean"} <= set(report.operators)
    assert "Sum" not in report.operators


def test_a_private_name_that_jax_drops_breaks_only_its_feature(tmp_path, monkeypatch):
    monkeypatch.setitem(private._NAMES, "current_trace", "core:dropped")
    monkeypatch.setattr(private, "_resolve", private._resolve.__wrapped__)
    assert outjax.export(jnp.sin, normal(2), tmp_path / "m.onnx").error < 1e-6
    with pytest.raises(outjax.OutjaxError, match=r"needs jax\._src\.core:dropped"):
        outjax.jit(jnp.sin)
