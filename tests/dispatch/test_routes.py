"""What stays native, what raises, and what `explain` says of the rest."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import outjax
from tests.support import assert_same, normal

svd, eigh, det = jnp.linalg.svd, jnp.linalg.eigh, jnp.linalg.det


def root(x):
    return jnp.sqrt(eqx.error_if(x, x < 0, "A mass is negative."))


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.vmap, lambda f: lambda x: lax.map(f, x), lambda f: jax.vmap(jax.grad(f))],
    ids=["plain", "vmap", "loop", "grad"],
)
def test_error_if_raises_the_users_message(wrap):
    fast, good = outjax.jit(wrap(root), native=True), np.float32([1, 4, 9])
    with pytest.raises(jax.errors.JaxRuntimeError, match="A mass is negative") as caught:
        fast(good * [1, -1, 1])
    assert isinstance(caught.value, outjax.OutjaxError)
    assert "test_routes.py" in str(caught.value)
    assert_same(fast(good), jax.jit(wrap(root))(good))


def test_the_chosen_message_of_several_is_raised():
    fast = outjax.jit(lambda x, n: eqx.branched_error_if(x, x < 0, n, ["first", "second"]))
    for n, message in enumerate(["first", "second"]):
        with pytest.raises(outjax.OutjaxError, match=message):
            fast(-1.0, n)


def test_diffrax_is_native_and_reports_a_failed_solve():
    def solve(y, rate):
        return diffrax.diffeqsolve(
            *(diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.Tsit5(), 0.0, 1.0, 0.1, y),
            stepsize_controller=diffrax.PIDController(1e-5, 1e-6),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 1, 4)),
            max_steps=64,
        ).ys

    fast, y = outjax.jit(solve, native=True), np.ones(2, np.float32)
    exact = np.exp(-2 * np.linspace(0, 1, 4))[:, None] * y
    np.testing.assert_allclose(fast(y, 2.0), exact, rtol=1e-4)
    with pytest.raises(outjax.OutjaxError, match="maximum number of solver steps"):
        fast(y, 1e6)


def checked(x):
    def step(total, item):
        checkify.check(item > 0, "{item} is not positive", item=item)
        return total + jnp.log(item), None

    return {"sum": lax.scan(step, 0.0, x)[0]}


def test_a_check_raises_with_its_values():
    fast = outjax.jit(checked, native=True)
    assert fast(np.ones(3)) == {"sum": 0}
    with pytest.raises(checkify.JaxRuntimeError, match=r"-2\.0 is not positive"):
        fast(np.array([1.0, -2.0, -3.0]))


def test_checkify_gives_its_error_natively():
    fast = outjax.jit(checkify.checkify(lambda x, n: x[n], checkify.index_checks), native=True)
    assert fast(np.ones(3), 2)[0].get() is None
    assert "index 5 is out of bounds" in fast(np.ones(3), 5)[0].get()


def kabsch(how):
    def align(m):
        u, _, vt = svd(m)
        return how(u, vt)

    return align


def oriented(m):
    normal = eigh(m @ m.T)[1][:, 0]
    return jnp.where(normal[2] < 0, -normal, normal)


def whitening(m):
    w, v = eigh(m @ m.T + jnp.eye(3))
    return v @ jnp.diag(w**-0.5) @ v.T


def corrected(u, vt):
    return u @ jnp.diag(jnp.array([1, 1, jnp.sign(det(u @ vt))])) @ vt


SIGN_FREE = {
    "pinv": lambda m: jnp.linalg.pinv(m[:2]),
    "batched pinv": lambda m: jnp.linalg.pinv(jnp.stack([m, m.T])),
    "lstsq": lambda m: jnp.linalg.lstsq(m[:, :2], m[0])[:2],
    "kabsch by a diagonal": kabsch(corrected),
    "kabsch by a column": kabsch(lambda u, vt: u.at[:, -1].multiply(det(u) * det(vt)) @ vt),
    "kabsch by a branch": kabsch(
        lambda u, vt: u @ lax.cond(det(u @ vt) < 0, lambda: vt.at[-1].set(-vt[-1]), lambda: vt)
    ),
    "whitening": whitening,
    "oriented normal": oriented,
    "fixed signs": lambda m: (v := eigh(m + m.T)[1]) * jnp.sign(v[:1]),
    "gradient": jax.grad(lambda m: eigh(m + m.T)[0] @ jnp.arange(3.0)),
    "in a loop": lambda m: lax.fori_loop(0, 20, lambda _, x: (x + jnp.linalg.pinv(x).T) / 2, m),
}
SIGNED = {
    "a vector": lambda m: svd(m)[0][:, 0],
    "one determinant": kabsch(lambda u, vt: det(u)),
    "mismatched pairs": kabsch(lambda u, vt: u @ vt[::-1]),
    "a sum of vectors": lambda m: jnp.abs(eigh(m + m.T)[1].sum(1)),
    "two matrices": lambda m: svd(m)[0] @ svd(m + 1)[2],
    "across the batch": lambda m: jnp.abs(svd(jnp.stack([m, m + 1]))[0].sum(0)),
    "a spare basis": lambda m: jnp.abs(svd(m[:, :1])[0]),
    "a comparison": lambda m: svd(m)[2] > 0,
    "from a loop": lambda m: lax.fori_loop(0, 20, lambda _, x: svd(x + m)[0], m),
    "a phase": lambda m: jnp.abs(svd(m + 1j * m.T)[0].real),
}


@pytest.mark.parametrize("name", SIGN_FREE)
def test_results_that_no_sign_reaches_are_native(name):
    fast, reference = outjax.jit(SIGN_FREE[name], native=True), jax.jit(SIGN_FREE[name])
    for seed in range(4):
        m = np.random.default_rng(seed).standard_normal((3, 3), np.float32)
        for got, wanted in zip(*map(jax.tree.leaves, (fast(m), reference(m)))):
            np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("name", SIGNED)
def test_results_that_a_sign_reaches_go_to_jax(name):
    path, reason = outjax.jit(SIGNED[name]).explain(normal(3, 3))
    assert path == "jax.jit"
    assert "signs" in reason
    assert "test_routes.py" in reason


def test_a_beta_sampler_is_native():
    fast, key = outjax.jit(lambda k, a: jax.random.beta(k, a, 2.0, (4,))), jax.random.key(1)
    assert fast.explain(key, 0.5).path == "native"
    np.testing.assert_allclose(fast(key, 0.5), jax.random.beta(key, 0.5, 2.0, (4,)), rtol=1e-4)


def test_native_raises_with_the_line_and_a_remedy():
    def talkative(x):
        jax.debug.print("{}", x)
        return x

    with pytest.raises(outjax.OutjaxError, match=r"(?s)Python.*jax\.debug\.print.*Take it out"):
        outjax.jit(talkative, native=True)(1.0)


def test_native_ignores_the_cost(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64, raising=False)
    x = normal(300, 300)
    path, reason = outjax.jit(lambda x: x @ x).explain(x)
    assert path == "jax.jit"
    assert "x @ x" in reason
    assert "native=True" in reason
    np.testing.assert_allclose(outjax.jit(lambda x: x @ x, native=True)(x), x @ x, atol=1e-3)
