"""Pallas kernels that JAX would compile, refs that are only read, and NNX's hijax variables."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import outjax
from outjax.errors import TraceError
from outjax.targets.onnx import runner
from tests.support import assert_same, normal

X, W = normal(8, 8), normal(8, 8, seed=1)
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)


@pytest.fixture
def exported(tmp_path):
    def run(fn, *args, inputs=None):
        report = outjax.export(fn, args, tmp_path / "model.onnx")
        return runner.run_file(report.path, inputs or args), report

    return run


def test_a_tiled_kernel_with_scratch_memory(exported):
    def kernel(x, w, out, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...] @ w[...]
        out[...] = total[...]

    tile = functools.partial(pl.BlockSpec, (4, 4))
    product = pl.pallas_call(
        kernel,
        LIKE_X,
        grid=(2, 2, 2),
        in_specs=[tile(lambda i, j, k: (i, k)), tile(lambda i, j, k: (k, j))],
        out_specs=tile(lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((4, 4), jnp.float32)],
    )
    assert_same(exported(product, X, W)[0], X @ W)


def test_a_kernel_without_a_grid_is_only_its_body(exported):
    def kernel(x, out):
        out[...] = jax.nn.softmax(x[...]) + pltpu.roll(x[...], 1, 1, stride=2, stride_axis=0)

    results, report = exported(pl.pallas_call(kernel, LIKE_X), X)
    rolled = jnp.stack([jnp.roll(row, 1 + 2 * n) for n, row in enumerate(X)])
    assert_same(results, jax.nn.softmax(X) + rolled)
    assert "Softmax" in report.operators
    assert "Loop" not in report.operators


def test_a_kernel_that_copies_into_memory_of_its_own(exported):
    def kernel(x, out):
        def body(copy, semaphore):
            pltpu.async_copy(x, copy, semaphore).wait()
            out[...] = copy[...] + 1

        pl.run_scoped(body, pltpu.VMEM(X.shape, X.dtype), pltpu.SemaphoreType.DMA)

    fn = pl.pallas_call(kernel, LIKE_X, in_specs=[pl.BlockSpec(memory_space=pl.ANY)])
    assert_same(exported(fn, X)[0], X + 1)


def test_a_ref_that_is_read_is_a_weight_or_an_input(exported):
    ref = jax.new_ref(W)
    assert_same(exported(jax.jit(lambda x: x @ ref[...] + ref[0]), X)[0], X @ W + W[0])
    assert_same(exported(lambda r, x: x @ r[...], ref, X, inputs=[X, W])[0], W @ X)
    with pytest.raises(TraceError, match=r'(?s)takes r as.*state="ports"'):
        exported(lambda r, x: jax.ref.swap(r, ..., x), ref, X)


def test_hijax_variables_are_weights(exported):
    with nnx.var_defaults(hijax=True):
        layer = nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    jitted, parts = jax.jit(lambda model, x: model(x)), nnx.split(layer)
    for fn in (layer, lambda x: jitted(layer, x), lambda x: nnx.merge(*parts)(x)):
        assert_same(exported(fn, X)[0], layer(X))
