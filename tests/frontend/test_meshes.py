"""`shard_map` and its collectives, against JAX on several devices."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

import outjax
from outjax.targets.onnx import runner
from tests.support import assert_exports, assert_same, normal

X, W = normal(8, 8), normal(8, 8, seed=1)
GROUPS = [[0, 3], [2, 1]]


def collectives(x):
    def step(total, row):
        return total + lax.pmax(row, "a") + lax.axis_index(("b", "a")), None

    return [
        x * lax.pmean(x, ("b", "a")) * lax.pmin(x, "b"),
        lax.all_gather(x, ("b", "a"), axis=1, tiled=True),
        lax.all_gather(x, "a", axis=1),
        lax.psum_scatter(x, ("b", "a"), tiled=True),
        lax.ppermute(x, ("a", "b"), [(0, 1), (1, 3)]),
        lax.all_to_all(x, "a", 0, 1, tiled=True),
        lax.all_to_all(x, ("b", "a"), 1, 0),
        lax.cond(
            lax.psum(x.sum(), ("a", "b")) > 0, lambda: x * lax.scan(step, x[0], x)[0], lambda: x
        ),
    ]


def in_groups(x):
    gathered = lax.all_gather(x, "a", axis_index_groups=GROUPS)
    return lax.psum(x, "a", axis_index_groups=GROUPS) + gathered[0]


def nested(x):
    inner = jax.shard_map(
        lambda y: y * lax.psum(y, ("a", "b")),
        in_specs=P(None, "b"),
        out_specs=P(None, "b"),
        axis_names={"b"},
    )
    return inner(x)


def on_four_devices(path):
    """JAX fixes the number of devices as it starts, so this has a process of its own."""
    jax.config.update("jax_num_cpu_devices", 4)
    square = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    line = jax.make_mesh((4,), ("a",), axis_types=(AxisType.Auto,))
    both, rows = ({"in_specs": spec, "out_specs": spec} for spec in (P("a", "b"), P("a")))
    loss = jax.shard_map(
        lambda x: lax.psum(jnp.sin(x).sum(), "a"), mesh=line, in_specs=P("a"), out_specs=P()
    )
    for fn in (
        jax.shard_map(collectives, mesh=square, **both),
        jax.shard_map(in_groups, mesh=line, check_vma=False, **rows),
        jax.shard_map(nested, mesh=square, axis_names={"a"}, **rows),
        jax.grad(loss),
        lambda x: jax.pmap(lambda x: x - lax.pmean(x, "i"), "i")(x[:4]),
    ):
        assert_exports(fn, (X,), path)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), axis_types=(AxisType.Explicit,))):
        # It takes its specs from the argument, whose sharding is part of its type.
        total = jax.shard_map(lambda x: lax.psum(x, "a"), out_specs=P())
        outjax.export(total, jax.device_put(X, P("a")), path, shapes="4*b, 8")
    assert_same(runner.run_file(path, [X]), X.reshape(4, 2, 8).sum(0))


def test_on_four_devices(tmp_path):
    command = [sys.executable, "-m", "tests.frontend.test_meshes", tmp_path / "model.onnx"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def test_a_mesh_of_devices_that_are_not_here(tmp_path):
    layer = jax.shard_map(
        lambda x, up, down: lax.psum(jax.nn.gelu(x @ up) @ down, "model"),
        mesh=AbstractMesh((8,), ("model",), axis_types=(AxisType.Auto,)),
        in_specs=(P(), P(None, "model"), P("model")),
        out_specs=P(),
    )
    report = outjax.export(lambda x: layer(x, W, W.T), X, tmp_path / "model.onnx", shapes="b, 8")
    assert report.high_level_ops["gelu"] == 1
    assert_same(runner.run_file(report.path, [X[:3]]), jax.nn.gelu(X[:3] @ W) @ W.T)


def test_a_ragged_exchange(tmp_path):
    exchange = jax.shard_map(
        lambda *arrays: lax.ragged_all_to_all(*arrays, axis_name="a"),
        mesh=AbstractMesh((2,), ("a",), axis_types=(AxisType.Auto,)),
        in_specs=P("a"),
        out_specs=P("a"),
    )
    # Where each piece starts, its length, where it lands, and the lengths received.
    tables = np.int32([[0, 1, 0, 1], [1, 2, 1, 1], [0, 0, 1, 2], [1, 1, 2, 1]])
    x = np.float32([1, 2, 3, 4, 5, 6])
    outjax.export(lambda x: exchange(x, -jnp.ones(8), *tables), x, tmp_path / "model.onnx")
    expected = np.float32([1, 4, -1, -1, 2, 3, 5, -1])
    assert_same(runner.run_file(tmp_path / "model.onnx", [x]), expected)


if __name__ == "__main__":
    on_four_devices(Path(sys.argv[1]))
