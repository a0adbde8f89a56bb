"""The interface: what a file looks like from outside, and what a mistake looks like."""

import errno
import os
import subprocess
import sys
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx
from jax.experimental import io_callback

import outjax
from outjax import ops
from outjax.errors import MismatchError, RunError, UnsupportedOpError
from outjax.files.signature import MAIN, METADATA_KEY, read_metadata
from outjax.passes.legalise.support import Support, always
from outjax.system.isolation import isolated
from outjax.targets.onnx import rules, runner, target
from tests.support import assert_same, normal

X = normal(2, 3)


class Pose(NamedTuple):
    joints: object
    speed: object


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def names(ports):
    return [port.name for port in ports]


def test_ports_are_named_after_parameters_and_paths(path):
    def policy(obs, gain, unused):
        return {"torque": obs["pose"].joints * gain, "echo": (obs["pose"].speed, None)}

    report = outjax.export(policy, ({"pose": Pose(X, X[0])}, 2.0, X), path)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert names(model.graph.input) == ["obs_pose_joints", "obs_pose_speed", "gain", "unused"]
    assert names(model.graph.output) == ["echo_0", "torque"]
    assert report.unused_inputs == ["unused"]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    stored = read_metadata(metadata[METADATA_KEY])[MAIN]
    assert stored == report.signatures[MAIN]
    assert stored.output_tree == {"dict": [["echo", {"tuple": [0, None]}], ["torque", 1]]}


def test_names_can_be_given_and_unused_inputs_dropped(path):
    options = {"input_names": ["a", "b"], "output_names": ["y"], "keep_unused": False}
    outjax.export(lambda unused, x: -x, (X, X), path, shapes=("n, 3", "m, 3"), **options)
    graph = onnx.load(path).graph
    assert (names(graph.input), names(graph.output)) == (["b"], ["y"])


def test_keys_and_complex_numbers_cross_as_plain_arrays(path):
    def noisy(key, z):
        return jax.random.split(key), z * jax.random.normal(key, z.shape)

    key, z = jax.random.key(7), (X + 1j * X[::-1]).astype(np.complex64)
    outjax.export(noisy, (key, z), path)
    keys, result = runner.run_file(
        path, [np.array([0, 7], np.uint32), np.stack([z.real, z.imag], -1)]
    )
    expected_keys, expected = noisy(key, z)
    assert_same(
        (keys, result),
        (jax.random.key_data(expected_keys), np.stack([expected.real, expected.imag], -1)),
    )


def test_a_python_scalar_promotes_as_it_does_under_jit(path):
    report = outjax.export(jnp.multiply, (X.astype(np.float16), 2.0), path)
    assert report.signatures[MAIN].outputs[0].dtype == "float16"


def test_shapes_alone_are_enough_and_endings_take_any_case(tmp_path):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    report = outjax.export(jnp.sin, spec, str(tmp_path / "new" / "model.ONNX"))
    assert report.signatures[MAIN].outputs[0].shape == ("b", 3)
    assert report.error < 1e-6


def test_the_same_input_gives_the_same_bytes_in_another_process(tmp_path):
    script = (
        "import sys, jax, numpy as np, outjax\n"
        "w = np.arange(9, dtype='f').reshape(3, 3)\n"
        "f = lambda x: jax.lax.scan(lambda c, r: (jax.nn.softmax(c @ w + r), c), x[0], x)\n"
        "outjax.export(f, w, sys.argv[1], shapes='t, 3', check=False)\n"
        "assert 'tensorflow' not in sys.modules"
    )
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", script, tmp_path / f"{seed}.onnx"]
        subprocess.run(command, env=environment, check=True)
    assert (tmp_path / "1.onnx").read_bytes() == (tmp_path / "2.onnx").read_bytes()


def test_functions_that_tune_differently_still_share_weights(tmp_path):
    first, second = jnp.asarray(normal(64, 200)), jnp.asarray(normal(64, 200, seed=1))
    functions = {"step": lambda x: (x @ first) * (x @ second), "all": lambda x: x @ first * 3}
    args = {"step": normal(1, 64), "all": normal(5, 64)}
    assert outjax.export(functions, args, tmp_path / "both.tflite").size < 2.1 * first.nbytes


def test_sharded_weights_are_gathered(tmp_path):
    script = (
        "import sys, jax, numpy as np, outjax\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"
        "mesh = jax.sharding.Mesh(np.array(jax.devices()), ('x',))\n"
        "rows = jax.NamedSharding(mesh, jax.P('x'))\n"
        "w = jax.device_put(np.arange(16, dtype='f').reshape(4, 4), rows)\n"
        "f = lambda x: jax.lax.with_sharding_constraint(x @ w, rows)\n"
        "assert outjax.export(f, w, sys.argv[1]).error == 0"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], check=True)


def test_the_report_reads_well_in_a_terminal_and_a_notebook(path):
    report = outjax.export(lambda x: jax.nn.softmax(x), X, path, output_names=["<p>"])
    assert "x: float32[2, 3]" in str(report)
    assert "1 softmax" in str(report)
    assert "&lt;p&gt;" in report._repr_html_()
    assert report.size == path.stat().st_size


def branches_in_python(x):
    return x if x.sum() > 0 else -x


def calls_back(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def logs(x):
    io_callback(print, None, x)
    return x


def compares_sizes(x):
    return x[:4] if x.shape[0] > 4 else x


def dropout_in_nnx():
    return nnx.Dropout(0.5, rngs=nnx.Rngs(0))


MISTAKES = [
    (branches_in_python, {}, ["Python `if`", "test_export.py:", "return x if x.sum() > 0"]),
    (calls_back, {}, ["pure_callback calls back", "in calls_back", "jax.numpy"]),
    (logs, {}, ["io_callback calls back", "in logs"]),
    (compares_sizes, {"shapes": "b, 3"}, ["size b free", "in compares_sizes", '"b <= 4"']),
    (jnp.sin, {"shapes": "b, 4"}, ['"b, 4"', "(2, 3)"]),
    (jnp.sin, {"shapes": "b, b"}, ['"b, b"', "(2, 3)", "b = 2"]),
    (jnp.sin, {"shapes": "b"}, ['"b"', "(2, 3)"]),
    (jnp.sin, {"shapes": "a*b, 3"}, ["cannot be read off"]),
    (jnp.sin, {"shapes": ("b, 3", None)}, ["one entry for each"]),
    (jnp.sin, {"shapes": "b, 3", "constraints": ["b >= 4"]}, ["b = 2", "b >= 4"]),
    (jnp.sin, {"opset": 12}, ["13 to 26"]),
    (jnp.sin, {"opsett": 20}, ["no option 'opsett'"]),
    (jnp.sin, {"input_names": ["a", "b"]}, ["needs 1 names"]),
    (lambda x: "text", {}, ["is a str"]),
    (lambda x: None, {}, ["returns no arrays"]),
    (dropout_in_nnx(), {}, ["training mode", "model.eval()"]),
    (nnx.BatchNorm(3, rngs=nnx.Rngs(0)), {}, ["training mode"]),
    (lambda x: nn.Dropout(0.5, deterministic=False).apply({}, x), {}, ["training mode"]),
    (eqx.nn.Dropout(0.5), {}, ["training mode"]),
]


@pytest.mark.parametrize(("fn", "options", "phrases"), MISTAKES)
def test_a_mistake_gets_a_short_error_and_leaves_the_earlier_file(fn, options, phrases, path):
    path.write_text("earlier")
    with pytest.raises(outjax.OutjaxError) as caught:
        outjax.export(fn, X, path, **options)
    assert len(str(caught.value)) < 1500
    assert [phrase for phrase in phrases if phrase not in str(caught.value)] == []
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "earlier")]


def test_a_module_that_only_counts_its_keys_exports(path):
    model = nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)))
    outjax.export(model, X[None], path)
    assert_same(runner.run_file(path, [X[None]]), model(X[None]))


class Stacked(nnx.Module):
    def __init__(self):
        def layer(key):
            rngs = nnx.Rngs(key)
            return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))

        self.layers = nnx.vmap(layer)(jax.random.split(jax.random.key(0), 4))

    def __call__(self, x):
        step = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return step(x, self.layers)


def test_a_module_that_scans_its_layers_exports_in_inference_mode_only(path):
    model = Stacked()
    with pytest.raises(outjax.OutjaxError, match="training mode"):
        outjax.export(model, X, path)
    model.eval()
    outjax.export(model, X, path, shapes="b, 3")
    assert_same(runner.run_file(path, [X]), model(X))


def test_an_unknown_ending_is_refused(tmp_path):
    with pytest.raises(outjax.OutjaxError, match=r"model\.pt.*\.onnx or \.tflite"):
        outjax.export(jnp.sin, X, tmp_path / "model.pt")


def test_unsupported_ops_are_listed_together(path):
    def both(x):
        y = calls_back(x)
        return y, jnp.linalg.eigvals(x[:, :2])

    with pytest.raises(UnsupportedOpError, match=r"(?s)2 ops.*pure_callback.*eig.*in both"):
        outjax.export(both, X, path)


def test_debug_print_is_dropped_with_a_warning(path):
    def chatty(x):
        jax.debug.print("{}", x)
        return x + 1

    with pytest.warns(UserWarning, match="jax.debug.print is dropped"):
        assert outjax.export(chatty, X, path).error == 0


def test_a_mismatch_names_the_first_wrong_op_and_its_line(path, monkeypatch):
    broken = Support("ONNX", rules.support_at(23))
    broken.emitters[ops.cos] = [(always, lambda out, node: out("Sin", *node.inputs))]
    monkeypatch.setattr(target, "support_for", lambda _: broken)

    def wave(x):
        y = jnp.cos(x * 2)
        return jnp.exp(y)

    with pytest.raises(MismatchError, match=r"(?s)diverges is cos.*y = jnp.cos\(x \* 2\)"):
        outjax.export(wave, X, path)
    assert not path.exists()


def test_the_check_tries_a_second_size(path):
    # A free size is never equal to 3 while it is traced, so the file takes the other branch.
    with pytest.raises(MismatchError, match="at b = 3"):
        outjax.export(lambda x: x + (x.shape[0] == 3), X, path, shapes="b, 3")


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_an_interrupt_or_a_full_disk_leaves_the_earlier_file(failure, path, monkeypatch):
    def store(model, weights, draft):
        draft.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(target, "store", store)
    path.write_text("earlier")
    with pytest.raises(outjax.OutjaxError if isinstance(failure, OSError) else KeyboardInterrupt):
        outjax.export(jnp.sin, X, path)
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "earlier")]


def test_a_crashing_runtime_is_an_error_and_the_next_call_works():
    with pytest.raises(RunError, match="SIGABRT"):
        isolated(os.abort)
    assert isolated(abs, -2) == 2
