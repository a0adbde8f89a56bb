"""Real results from other compilers, languages and processors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from benchmarks.microcontroller import footprint
from benchmarks.science_programs import WORKLOADS
from conformance.toolchains import TOOLCHAINS, run_with, shell
from outjax.errors import RunError
from outjax.files.signature import MAIN
from outjax.targets.c import runner
from tests.support import assert_same, normal

DENSE, FILTERS = normal(40, 72) / 6, normal(16, 3, 3, 3) / 5


def mixture(x, image, index, small, key):
    hidden = jax.nn.gelu(x @ DENSE)
    solved = jnp.linalg.solve(jnp.eye(3) * 9 + x[0, :9].reshape(3, 3), x[0, 9:12])
    return {
        "network": jax.nn.softmax(hidden),
        "image": lax.conv(image, FILTERS, (1, 1), "SAME").max((2, 3)),
        "solved": lax.while_loop(lambda y: y @ y < 9, lambda y: 2 * y + jnp.sin(y) + 1, solved),
        "indexed": x.at[:, index].get(mode="clip"),
        "wrapped": (index * 2**30 + index // (index - 3), index << index, small * small),
        "rounded": (x[0] * 1e10).astype(jnp.int32),
        "sorted": jnp.argsort(x[0]),
        "bits": jax.random.bits(key, (5,)),
    }


def arguments(batch):
    index, small = np.int32([3, -(2**31), 2**31 - 1, 2, 41]), np.arange(-60, 61, 7, dtype=np.int8)
    return normal(batch, 40), normal(1, 3, 9, 9), index, small, np.uint32([1, 2])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    program = outjax.trace(mixture, arguments(2), shapes=("b, 40", None, None, None, None))
    paths = {name: tmp_path_factory.mktemp("c") / "mixture.c" for name in ("generic", "cortex-m")}
    for machine, path in paths.items():
        program.save(path, machine=machine, check=False)
    return paths, jax.jit(mixture)(*arguments(11))


@pytest.mark.parametrize("name", TOOLCHAINS)
def test_it_builds_without_warnings_and_is_right(name, files):
    paths, expected = files
    assert_same(run_with(name, paths[TOOLCHAINS[name].machine], arguments(11)), expected)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_fast_math_is_refused(compiler, files):
    path = files[0]["cortex-m"]
    with pytest.raises(RunError, match="without -ffast-math: this code relies on NaN"):
        shell([compiler, "-ffast-math", "-fsyntax-only", path.name], path.parent)


def test_it_needs_only_libm_and_has_no_variables(files):
    path = files[0]["generic"]
    shell(["gcc", "-O1", "-c", path.name, "-o", "plain.o"], path.parent)
    symbols = re.findall(r"(\w) (\S+)$", shell(["nm", "plain.o"], path.parent), re.M)
    assert {kind for kind, _ in symbols} <= set("TtrU")
    assert {name for kind, name in symbols if kind == "T"} == {"mixture", "mixture_scratch_bytes"}
    assert all(re.fullmatch(r"[a-z]+f|__stack_chk_fail", x) for kind, x in symbols if kind == "U")


def test_a_kalman_step_fits_a_small_microcontroller(tmp_path):
    fn, args = WORKLOADS["ekf"]()
    outjax.export(fn, args, tmp_path / "ekf.c", machine="cortex-m", check=False)
    assert_same(run_with("cortex-m4", tmp_path / "ekf.c", args), jax.jit(fn)(*args))
    size = footprint(tmp_path / "ekf.c")
    assert size.flash < 16_000
    assert size.stack + size.scratch < 2_000
    assert not size.uses_doubles


def test_maths_in_float32_needs_no_doubles_on_a_microcontroller(tmp_path):
    def maths(x):
        functions = [jnp.exp, jnp.log, jnp.sin, jnp.tan, jnp.tanh, jnp.arctan, jnp.sqrt, lax.erf]
        return [f(x) for f in (*functions, lax.lgamma, lambda x: x**x, lambda x: x % 0.3, jnp.mean)]

    x = np.abs(normal(70))
    outjax.export(maths, x, tmp_path / "maths.c", machine="cortex-m", check=False)
    assert_same(run_with("cortex-m4", tmp_path / "maths.c", [x]), jax.jit(maths)(x))
    assert not footprint(tmp_path / "maths.c").uses_doubles


def test_threads_give_the_same_bits(tmp_path):
    weights, x = normal(96, 160), normal(150, 96)

    def fn(x):
        y = jnp.tanh(x @ weights).reshape(1, 150, 5, 32)
        return jax.nn.dot_product_attention(y, y, y), y.sum()

    outjax.export(fn, x, tmp_path / "wide.c", check=False)
    call, results = runner.Runner(tmp_path / "wide.c", MAIN, ["-fopenmp"]), []
    for threads in (1, 2, 3, 40):
        call.library.omp_set_num_threads(threads)
        results.append(b"".join(y.tobytes() for y in call(x)))
    assert len(set(results)) == 1
    assert_same(call(x), fn(x))
