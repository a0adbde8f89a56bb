import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from tests.ops.definitions.support import assert_conforms, on_both_targets
from tests.support import assert_exports, normal


def factors(a):
    positive = a @ jnp.conj(a.mT) + jnp.eye(a.shape[-1])
    return (
        lax.linalg.lu(a),
        jnp.linalg.qr(a),
        jnp.linalg.cholesky(positive),
        jnp.linalg.inv(positive),
    )


def spectra(a):
    """Only what does not depend on the signs of the vectors."""
    values, vectors = jnp.linalg.eigh(a[..., :5, :5])
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    rebuilt = (vectors * values[..., None, :]) @ jnp.conj(vectors.mT), (u * s[..., None, :]) @ vh
    return values, s, rebuilt, jnp.conj(u.mT) @ u


@on_both_targets
@pytest.mark.parametrize("shape", [(3, 3), (2, 7, 7)])
def test_factors_have_lapacks_pivots_and_signs(target, shape):
    assert_conforms(target, factors, normal(*shape))


@on_both_targets
def test_spectra_of_full_deficient_and_zero_matrices(target):
    deficient = np.outer(normal(7), normal(5))
    assert_conforms(target, spectra, np.stack([normal(7, 5), deficient, 0 * deficient]))


def test_complex_matrices():
    a = normal(6, 6) + 1j * normal(6, 6, seed=1)
    assert_conforms("onnx", lambda a: (factors(a), spectra(a)), a.astype(np.complex64))


def test_less_common_factorisations():
    def function(a):
        pivoted = lax.linalg.qr(a, pivoting=True)
        return pivoted, lax.linalg.hessenberg(a), lax.linalg.tridiagonal(a, lower=False)

    assert_conforms("onnx", function, normal(6, 6))


@on_both_targets
def test_failures_give_nan_where_jax_does(target):
    def function(a, b):
        solved = lax.linalg.triangular_solve(a, b, left_side=True, lower=True)
        return jnp.linalg.cholesky(a), solved, jnp.linalg.slogdet(0 * a)

    a = np.array([[2, 1, 0], [1, 0, 3], [4, 3, 1]], np.float32)
    assert_conforms(target, function, a, normal(3, 2))


@on_both_targets
def test_a_tridiagonal_system_that_needs_row_exchanges(target):
    below, middle, above = np.array([[0, 1, 2, 1], [0, 0, 1, 3], [2, 1, 1, 0]], np.float32)
    assert_conforms(target, lax.linalg.tridiagonal_solve, below, middle, above, normal(4, 2))


def test_matrices_of_a_free_size(tmp_path):
    def function(a):
        return jnp.linalg.solve(a @ a.T + jnp.eye(a.shape[0]), a), jnp.linalg.eigvalsh(a)

    path, others = tmp_path / "f.onnx", [(normal(7, 7),), (normal(1, 1),)]
    assert_exports(function, (normal(3, 3),), path, shapes="n, n", other_args=others)


@on_both_targets
def test_the_graph_does_not_grow_with_the_matrix(target, tmp_path):
    def operators(size):
        program = outjax.trace(lambda a: (factors(a), spectra(a)), (normal(size, size),))
        return program.save(tmp_path / f"f.{target}", check=False).operators.total()

    assert operators(200) <= operators(20)
