"""Files in the programs that people deploy to: the quick part of `benchmarks.consumers`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from jax import lax

import outjax
from benchmarks import environments
from benchmarks.consumers import measure, outcome
from benchmarks.other_consumers import TRIALS, is_whole_on_gpu
from outjax.errors import UnsupportedOpError, UsageError
from outjax.system import isolation
from tests.support import normal

TABLE, DENSE, KERNEL = normal(9, 6), normal(32, 8), normal(3, 3, 2, 8)
IDS, IMAGE = np.array([3, -1, 20, 0], np.int32), normal(1, 4, 4, 2)
FORMATS = {"portable": "onnx", "gpu": "tflite", "micro": "tflite"}
CHECKED = {
    "portable": "Checked in OpenVINO, OpenCV, tract.",
    "gpu": "Checked in LiteRT's GPU accelerator.",
    "micro": "Checked in TFLite Micro.",
}


@pytest.fixture(scope="module", autouse=True)
def with_consumers():
    """Only this module's helper processes see them."""
    helpers = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isolation, "_helpers", helpers)
        patch.setattr(sys, "path", [*sys.path, str(environments.consumers())])
        for name, value in environments.software_gpu().items():
            patch.setenv(name, value)
        yield
    for helper in helpers:
        helper.stop()


def export(profile, folder, fn, args, **options):
    return outjax.export(fn, args, folder / f"f.{FORMATS[profile]}", profile=profile, **options)


def stored(report):
    return schema.ModelT.InitFromPackedBuf(report.path.read_bytes())


def network(x):
    y = lax.conv_general_dilated(x, KERNEL, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    return jax.nn.softmax(jax.nn.relu(y).reshape(1, -1) @ DENSE / 32)


def lookup_and_argmax(x, ids):
    return x[ids], jnp.argmax(x - 5, -1), np.arange(4) < ids


def test_a_workload_in_every_consumer():
    results = measure(["global_avg_pool"], list(TRIALS))
    assert {key: [*found] for key, found in results.items()} == {key: ["right"] for key in results}


@pytest.mark.parametrize("assume_valid", [False, True])
def test_a_default_file_looks_up_and_ranks_on_a_gpu(assume_valid, tmp_path):
    args = TABLE, np.array([3, -9, 8, -1], np.int32)
    report = outjax.export(
        lookup_and_argmax, args, tmp_path / "f.tflite", assume_valid=assume_valid
    )
    assert (
        outcome(TRIALS["gpu"], report, args, [*map(np.asarray, lookup_and_argmax(*args))])
        == "right"
    )


@pytest.mark.parametrize("trial", ["old", "old-tflite"])
def test_a_default_file_runs_in_an_old_runtime(trial, tmp_path):
    def function(x, ids):
        small, flags = ids.astype(np.uint8), jnp.pad(x > 0, 1)
        return small * small, ids.astype(np.uint32).reshape(2, 2).T + 1, flags, jax.nn.gelu(x)

    report = outjax.export(function, (TABLE, IDS), tmp_path / f"f.{TRIALS[trial].format}")
    expected = [*map(np.asarray, function(TABLE, IDS))]
    assert outcome(TRIALS[trial], report, (TABLE, IDS), expected) == "right"


@pytest.mark.parametrize("profile", FORMATS)
def test_definitions_fill_a_profiles_gaps(profile, tmp_path):
    def function(x, ids):
        words = ids * 123456789
        integers = words >> 7, words ^ ids, words // 1001, (ids.astype("i1") * 50).astype("i4")
        integers += np.arange(4) - ids, np.arange(4) % (ids | 1)
        sums = lax.scan(lambda total, row: (total / 2 + row,) * 2, x[0], x)[1]
        floats = lax.top_k(x, 2), x.at[ids].add(x[:4]), jnp.sign(x), (x > 2).any(0)
        return lookup_and_argmax(x, ids), integers, sums, floats

    assert CHECKED[profile] in export(profile, tmp_path, function, (TABLE, IDS)).notes


def test_portable_random_bits_are_exact(tmp_path):
    def function(seed):
        return jax.random.bits(jax.random.key(seed), (5,)).astype(np.int32)

    report = export("portable", tmp_path, function, np.int32(-7))
    assert CHECKED["portable"] in report.notes
    assert not [name for name in report.operators if name.startswith("Bit")]


@pytest.mark.parametrize("profile", ["portable", "gpu"])
def test_a_calibrated_network(profile, tmp_path):
    options = {"quantize": "int8", "calibration": [(IMAGE,)], "max_error": 0.1}
    assert CHECKED[profile] in export(profile, tmp_path, network, IMAGE, **options).notes


def test_a_file_of_integers_for_a_microcontroller(tmp_path):
    options = {"quantize": "int8", "calibration": [(IMAGE,)], "io_dtype": "int8"}
    report = export("micro", tmp_path, network, IMAGE, **options)
    model, kinds = stored(report), schema.TensorType
    assert {x.type for x in model.subgraphs[0].tensors} == {kinds.INT8, kinds.INT32}
    assert max(code.version for code in model.operatorCodes) <= 5
    assert CHECKED["micro"] in report.notes  # in the arena that it names
    assert "tensor arena of" in str(report)
    assert any("AddConv2D(), AddFullyConnected()" in note for note in report.notes)
    with pytest.raises(UnsupportedOpError, match=r"(?s)SIN would stay in float32.*test_consumers"):
        export("micro", tmp_path, lambda x: jnp.sin(network(x)), IMAGE, **options)


def test_grouped_and_windowed_attention_fit_a_gpu(tmp_path):
    def function(q, kv):
        return jax.nn.dot_product_attention(q, kv, kv, is_causal=True, local_window_size=(2, 0))

    report = export("gpu", tmp_path, function, (normal(2, 6, 4, 8), normal(2, 6, 2, 8)))
    assert max(len(x.shape) for x in stored(report).subgraphs[0].tensors) <= 4
    assert "the GPU takes the whole graph" in report.notes[0]
    assert isolation.isolated(is_whole_on_gpu, report.path)
    assert CHECKED["gpu"] in report.notes


def test_the_report_names_what_a_gpu_leaves_to_the_cpu(tmp_path):
    report = export("gpu", tmp_path, lambda ids: (ids ^ (ids * 3)) + 1, IDS)
    assert "1 BITWISE_XOR (test_consumers.py:" in report.notes[0]
    assert not isolation.isolated(is_whole_on_gpu, report.path)


def test_the_report_says_where_a_file_was_not_checked(tmp_path, monkeypatch):
    report = export("portable", tmp_path, jnp.sin, TABLE, check=False)
    assert "Not checked in OpenVINO, OpenCV, tract, since check=False." in report.notes
    monkeypatch.setattr(sys, "path", sys.path[:-1])
    monkeypatch.setattr(isolation, "_helpers", helpers := [])
    notes = export("micro", tmp_path, jnp.sin, TABLE).notes
    helpers.pop().stop()
    assert "Not checked in TFLite Micro: tflite-micro is not installed." in notes


@pytest.mark.parametrize("profile", ["portable", "gpu"])
def test_bytes_are_moved_and_repeated(profile, tmp_path):
    def pictures(x):
        grey = (40 * jnp.abs(x)).astype(np.uint8)
        return grey.T, jnp.broadcast_to(grey[..., None], (9, 6, 3)), jnp.ones(4, np.uint8)

    assert CHECKED[profile] in export(profile, tmp_path, pictures, TABLE).notes


STEPS = {
    "two sequences": lambda state, x: (y := x[1] - x[0] * state, y),
    "an output that is also read": lambda state, x: (jnp.abs(y := state * x[0]) - x[1], y),
    "an item as the carry": lambda state, x: (x[0], state * x[1]),
    "a constant carry": lambda state, x: (jnp.ones_like(state), state * x[0]),
    "a constant output": lambda state, x: (state + x[0], (state, jnp.float32(2))),
    "a branch": lambda state, x: lax.cond(
        x[0][0] > 0, lambda: (state + x[1], 3), lambda: (state / 2, x[0].argmax())
    ),
}


@pytest.mark.parametrize("profile", FORMATS)
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_scans(profile, step, tmp_path):
    def fn(xs):
        return lax.scan(step, xs[0], (xs, 2 * xs))

    assert CHECKED[profile] in export(profile, tmp_path, fn, TABLE).notes


@pytest.mark.parametrize("length", [9, 1500])
def test_a_mean_over_a_free_length(length, tmp_path):
    report = export("portable", tmp_path, lambda x: x.mean(0), normal(length, 6), shapes="n, 6")
    assert CHECKED["portable"] in report.notes


def test_a_count_over_a_free_length_needs_a_bound(tmp_path):
    def count(x):
        return (x > 0).sum(0)

    with pytest.raises(UnsupportedOpError, match=r'constraints=\["n <= 4096"\]'):
        export("portable", tmp_path, count, TABLE, shapes="n, 6")
    report = export("portable", tmp_path, count, TABLE, shapes="n, 6", constraints=["n <= 4096"])
    assert CHECKED["portable"] in report.notes


def test_a_branch_with_a_constant_result(tmp_path):
    def fn(x):
        return lax.cond(x[0, 0] > 9, lambda: 3, x.argmax), lax.cond(
            x[0, 0] < 9, x.argmax, lambda: 3
        )

    assert CHECKED["portable"] in export("portable", tmp_path, fn, TABLE).notes


def test_a_computed_kernel_that_multiplies_channels(tmp_path):
    def fn(x, kernel):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, 2)

    assert CHECKED["gpu"] in export("gpu", tmp_path, fn, (IMAGE, normal(3, 3, 1, 8))).notes


def test_what_a_profile_cannot_hold_is_refused(tmp_path):
    def halved(x):
        return lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)

    with pytest.raises(UnsupportedOpError, match=r"(?s)unknown length.*test_consumers.py"):
        export("portable", tmp_path, halved, TABLE)
    with pytest.raises(UnsupportedOpError, match="take an int32 seed"):
        export("gpu", tmp_path, jax.random.normal, jax.random.PRNGKey(0))
    for profile in ("gpu", "micro"):
        with pytest.raises(UnsupportedOpError, match="has no elements"):
            export(profile, tmp_path, lambda x: (x + 1, x[:0]), TABLE)
    with pytest.raises(UsageError, match="needs fixed sizes"):
        export("micro", tmp_path, jnp.sin, TABLE, shapes="b, 6")
    with pytest.raises(UsageError, match="That one is for TFLite"):
        outjax.export(jnp.sin, TABLE, tmp_path / "f.onnx", profile="gpu")
    assert not [*tmp_path.iterdir()]


def test_a_file_has_the_lowest_opset_that_it_needs(tmp_path):
    def versions(fn, **options):
        report = outjax.export(fn, normal(1, 4, 2, 8), tmp_path / "f.onnx", **options)
        model = onnx.load(report.path)
        return model.opset_import[0].version, model.ir_version, " ".join(report.notes)

    def attention(x):
        return jax.nn.dot_product_attention(x, x, x)

    assert versions(jax.nn.softmax)[:2] == versions(attention, opset=13)[:2] == (13, 7)
    opset, _, notes = versions(attention)
    assert opset == 23
    assert "for attention, needs ONNX Runtime 1.23" in notes
