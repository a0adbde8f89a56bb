"""The container: alignment, shared weights, large files, and failures of the runtime."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import outjax
from outjax.files.signature import METADATA_KEY, read_metadata
from outjax.system.isolation import isolated
from outjax.targets.tflite import container, runner
from outjax.targets.tflite.runner import Runner
from tests.support import assert_same, normal

TABLE = normal(300, 64)
IDS = np.array([3, 1, 299], np.int32)


def embed(ids):
    return jnp.asarray(TABLE)[ids]


def tied(ids):
    return jnp.tanh(embed(ids)) @ TABLE.T


def buffers(path):
    model = schema.Model.GetRootAs(path.read_bytes())
    return [model.Buffers(index) for index in range(model.BuffersLength())]


def test_weights_are_aligned(exported, path):
    exported(lambda x: jnp.tanh(x @ normal(7, 9) + normal(9)) @ normal(9, 11), normal(2, 7))
    content = np.frombuffer(path.read_bytes(), np.uint8)
    model = schema.Model.GetRootAs(content)
    stored = [model.Buffers(index).DataAsNumpy() for index in range(1, model.BuffersLength())]
    assert len(stored) == 4
    for data in stored:
        assert (data.ctypes.data - content.ctypes.data) % (64 if data.size > 64 else 16) == 0


def test_signatures_and_tied_weights_share_one_copy(path):
    outjax.export({"embed": embed, "tied": tied}, {"embed": (IDS,), "tied": (IDS[:2],)}, path)
    assert path.stat().st_size < 1.1 * TABLE.nbytes
    assert_same(Runner(path, "embed")(IDS), embed(IDS))
    assert_same(Runner(path, "tied")(IDS[:2]), tied(IDS[:2]))


def test_ports_keep_their_order_and_names(path):
    outjax.export(lambda z, a: {"y": z - a, "b": a}, (normal(2), normal(2, seed=1)), path)
    interpreter = runner.open_interpreter(path)
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    [entry] = model.metadata
    [signature] = read_metadata(bytes(model.buffers[entry.buffer].data)).values()
    assert entry.name.decode() == METADATA_KEY
    assert [x["name"] for x in interpreter.get_input_details()] == ["z", "a"]
    assert [y["name"] for y in interpreter.get_output_details()] == [
        port.name for port in signature.outputs
    ]


def test_the_gradient_is_a_second_signature(path):
    outjax.export(lambda x: jnp.sin(x) * x, normal(3), path, with_gradient=True)
    [name] = set(runner.open_interpreter(path).get_signature_list()) - {"serving_default"}
    x, cotangent = normal(3), normal(3, seed=1)
    assert_same(Runner(path, name)(x, cotangent), (np.cos(x) * x + np.sin(x)) * cotangent)


def test_the_same_bytes_each_time(path):
    written = set()
    for _ in range(2):
        outjax.export(tied, IDS, path, shapes="n", check=False)
        written.add(path.read_bytes())
    assert len(written) == 1


def test_weights_past_the_limit_are_found_by_offset(exported, path, monkeypatch):
    monkeypatch.setattr(container, "LARGEST_FLATBUFFER", TABLE.nbytes)
    exported(tied, IDS)
    [outside] = [buffer for buffer in buffers(path) if buffer.Size() == TABLE.nbytes]
    assert outside.Offset() % 64 == 0 and outside.DataIsNone()


def test_a_file_that_the_runtime_rejects_is_an_error(path):
    outjax.export(tied, IDS, path)
    with pytest.raises(outjax.OutjaxError, match="takes 1 inputs, not 0"):
        isolated(runner.run, path, None, [])
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(outjax.OutjaxError):
        isolated(runner.run, path, None, [IDS])


def test_without_the_extra_the_error_gives_the_command(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    with pytest.raises(outjax.OutjaxError, match=r'pip install "outjax\[tflite\]"'):
        outjax.export(tied, IDS, path)


def test_the_runner_imports_neither_jax_nor_tensorflow(path):
    outjax.export(jnp.tanh, normal(1), path, check=False)
    code = (
        "import sys, numpy; from outjax.targets.tflite.runner import run;"
        "run(sys.argv[1], None, [numpy.ones(1, 'f')]);"
        "assert not {'jax', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
