import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import outjax
from conformance.cases import Case
from conformance.verdicts import run_on
from tests.ops.definitions.support import assert_conforms, on_both_targets
from tests.support import normal


def new_primitive(name):
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, **_: x)
    return primitive


def exported(primitive, x):
    return run_on("onnx", Case(lambda x: primitive.bind(x, factor=3.0), (x,)))[0]


def scaled(x, *, factor):
    return x * factor


@pytest.mark.parametrize("source", ["lowering", "implementation", "primitive", "name"])
def test_each_source_of_a_definition(source):
    primitive = new_primitive(f"scaled_by_{source}")
    if source == "lowering":
        mlir.register_lowering(primitive, mlir.lower_fun(scaled, multiple_results=False))
    elif source == "implementation":
        primitive.def_impl(scaled)
    else:
        primitive.def_impl(lambda x, factor: x)
        outjax.register_definition(primitive if source == "primitive" else primitive.name)(scaled)
    np.testing.assert_allclose(exported(primitive, normal(4)), 3 * normal(4))


def test_an_implementation_in_numpy_is_refused():
    primitive = new_primitive("scaled_in_numpy")
    primitive.def_impl(lambda x, factor: np.asarray(x) * factor)
    with pytest.raises(outjax.OutjaxError, match=r"(?s)scaled_in_numpy.*register_definition"):
        exported(primitive, normal(4))


@pytest.mark.parametrize(("given", "message"), [(scaled, "or its name"), ("sort", "its own rule")])
def test_registering_what_cannot_be_registered(given, message):
    with pytest.raises(outjax.OutjaxError, match=message):
        outjax.register_definition(given)


@on_both_targets
def test_a_diffrax_solve(target):
    import diffrax

    def solve(start):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.stack([y[1], -jnp.sin(y[0]) - 0.1 * y[1]])),
            diffrax.Tsit5(),
            *(0.0, 3.0, 0.1, start),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 3, 5)),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
        ).ys

    assert_conforms(target, solve, np.array([1, 0], np.float32))


@on_both_targets
def test_a_numpyro_log_density_and_its_gradient(target):
    import numpyro
    from numpyro import distributions
    from numpyro.infer.util import log_density

    def model(x, counts):
        shape = numpyro.sample("shape", distributions.Gamma(2.0, 1.0))
        prior = distributions.MultivariateNormal(jnp.zeros(3), shape * jnp.eye(3) + 0.3)
        weights = numpyro.sample("weights", prior)
        numpyro.sample(
            "y", distributions.NegativeBinomial2(jnp.exp(x @ weights), shape), obs=counts
        )

    def function(parameters, *data):
        return jax.value_and_grad(lambda p: log_density(model, data, {}, p)[0])(parameters)

    parameters = {"shape": np.float32(1.5), "weights": normal(3)}
    assert_conforms(target, function, parameters, normal(8, 3), np.arange(8, dtype=np.int32))


@on_both_targets
def test_an_interpreted_pallas_kernel(target):
    from jax.experimental import pallas

    def kernel(x, result):
        result[...] = x[...] - x[...].max()

    x, block = normal(8), pallas.BlockSpec((4,), lambda i: i)
    layout = {"grid": (2,), "in_specs": [block], "out_specs": block}
    call = pallas.pallas_call(
        kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **layout, interpret=True
    )
    assert_conforms(target, call, x)
