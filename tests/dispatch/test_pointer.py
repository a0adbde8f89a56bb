import ctypes
import gc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import LowLevelCallable

import outjax
from outjax.dispatch import calling
from outjax.dispatch import dispatcher as dispatching
from tests.support import assert_same, normal


@pytest.fixture(params=["extension", "python"], autouse=True)
def dispatcher(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(calling, "extension", None)
        monkeypatch.setattr(dispatching, "_warn_of_slow_dispatch", lambda: None)


def step(x, unused, gains, *, dt):
    x = eqx.error_if(x, dt < 0, "Time runs backwards.")
    return {"x": x + dt * gains["a"] @ x[::-1], "norm": jnp.sum(x * x)}


ARGS = (normal(40), normal(2), {"a": normal(40, 40)})


def test_the_pointer_follows_the_c_convention():
    kernel = outjax.jit(step).kernel(*ARGS, dt=0.5)
    function, scratch = kernel.ctypes, np.empty(kernel.scratch_bytes, np.uint8)
    assert LowLevelCallable(function).signature == f"int ({', '.join(['void *'] * 7)})"
    assert ctypes.cast(function, ctypes.c_void_p).value == kernel.address
    del kernel
    gc.collect()
    dt, norm, x = np.array(0.5, np.float32), np.empty((), np.float32), np.empty(40, np.float32)
    pointers = [a.ctypes.data for a in (*jax.tree.leaves(ARGS), dt, norm, x, scratch)]
    assert function(*pointers) == 0
    assert_same({"x": x, "norm": norm}, step(*ARGS, dt=0.5))
    dt[...] = -1
    assert function(*pointers) == 1


@pytest.mark.parametrize("target", ["own", "strided", "the input"])
def test_results_go_into_the_callers_arrays(target):
    kernel, x = outjax.jit(step).kernel(*ARGS, dt=0.5), ARGS[0].copy()
    into = {"own": np.empty_like(x), "strided": np.empty(80, "f")[::2], "the input": x}[target]
    out = {"x": into, "norm": np.empty((), np.float32)}
    assert kernel(x, *ARGS[1:], dt=0.5, out=out) is None
    assert_same(out, step(*ARGS, dt=0.5))
    with pytest.raises(outjax.OutjaxError, match="backwards"):
        kernel(x, *ARGS[1:], dt=-0.5, out=out)


def test_keywords_on_both_sides_of_out():
    kernel, out = outjax.jit(lambda a, z: a - z).kernel(a=1.0, z=2.0), np.empty((), np.float32)
    kernel(z=1.0, out=out, a=5.0)
    assert out == 4


def test_what_does_not_fit_is_refused():
    x = normal(3, 4)
    kernel, frozen = outjax.jit(lambda x: x * 2).kernel(x), np.zeros((3, 4), np.float32)
    frozen.flags.writeable = False
    for out in (np.empty((4, 3), "f"), np.empty((3, 4)), jnp.ones((3, 4)), (x, x)):
        with pytest.raises(outjax.OutjaxError, match=r"for each result: f32\[3, 4\]"):
            kernel(x, out=out)
    with pytest.raises(outjax.OutjaxError, match=r"takes float32\[3, 4\], not float32\[4, 3\]"):
        kernel(x.T, out=x)
    with pytest.raises(ValueError, match="read-only"):
        kernel(x, out=frozen)
    with pytest.raises(outjax.OutjaxError, match="signs"):
        outjax.jit(jnp.linalg.svd).kernel(x)
