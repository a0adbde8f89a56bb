"""cuDNN's fused attention exports as the attention that it computes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import outjax
from outjax.errors import UnsupportedOpError
from tests.support import normal

INPUTS = normal(2, 16, 4, 8), normal(2, 16, 2, 8, seed=1), normal(2, 16, 2, 8, seed=2)
OPTIONS = {
    "plain": {"scale": 0.7},
    "window": {"is_causal": True, "local_window_size": (3, 0)},
    "bias and mask": {
        "bias": normal(1, 4, 16, 16).astype(np.float16),
        "mask": normal(2, 1, 16, 16) > -0.5,
    },
    "lengths": {
        "is_causal": True,
        "query_seq_lengths": np.int32([16, 9]),
        "key_value_seq_lengths": np.int32([12, 9]),
    },
}


@pytest.fixture(autouse=True)
def traces_without_cudnn(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91300)


def attention(*inputs, **options):
    halves = [x.astype(jnp.float16) for x in inputs]
    return jax.nn.dot_product_attention(*halves, **options).astype(jnp.float32)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_file_gives_what_xla_would(tmp_path, options):
    fused = functools.partial(attention, implementation="cudnn", **options)
    report = outjax.export(fused, INPUTS, tmp_path / "m.onnx")
    assert report.high_level_ops["attention"] == 1
    expected = attention(*INPUTS, **options)
    np.testing.assert_allclose(outjax.load(tmp_path / "m.onnx")(*INPUTS), expected, atol=4e-3)


def test_its_gradient_is_refused(tmp_path):
    gradient = jax.grad(lambda *inputs: attention(*inputs, implementation="cudnn").sum())
    with pytest.raises(UnsupportedOpError, match=r'(?s)test_cudnn.py.*implementation="xla"'):
        outjax.export(gradient, INPUTS, tmp_path / "m.onnx")
