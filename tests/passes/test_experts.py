"""Products with gathered matrices, which become products with all of them and a small gather."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from tests.support import assert_exports, normal

EXPERTS = jnp.asarray(normal(4, 6, 5)).at[2, 0, 0].set(jnp.inf)
SPELLINGS = {
    "each choice": lambda x, i: jnp.einsum("td,tkdf->tkf", x, EXPERTS[i]),
    "summed": lambda x, i: jnp.einsum("tkdf,tkd->ft", EXPERTS[i], x[:, None] + i[..., None]),
    "transposed": lambda x, i: jnp.einsum(
        "tkdf,tkf->tkd", EXPERTS[i], x[:, None, :5] + i[..., None]
    ),
    "vmap": jax.vmap(lambda x, i: x @ EXPERTS[i[0]]),
}


def arguments(tokens):
    choices = np.random.default_rng(tokens).integers(-6, 6, (tokens, 2), np.int32)
    return normal(tokens, 6), choices


@pytest.mark.parametrize("ending", [".onnx", ".tflite"])
@pytest.mark.parametrize("shapes", [None, ("t, 6", "t, 2")])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_weights_are_not_gathered(spelling, shapes, ending, tmp_path):
    fn, args = SPELLINGS[spelling], arguments(24)
    lines = str(outjax.trace(fn, args, shapes=shapes)).splitlines()
    assert [line for line in lines if ", 6, 5] = " in line] == []
    others = [arguments(1)] if shapes else []
    assert_exports(fn, args, tmp_path / f"model{ending}", shapes=shapes, other_args=others)


def test_one_token_still_gathers_its_own():
    program = outjax.trace(SPELLINGS["vmap"], arguments(1))
    assert "6, 5] = " in str(program)
