"""The convention, the header, and what users type."""

import ctypes
import re
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from conformance.toolchains import run_with, shell
from outjax.errors import OutjaxError, RunError, UsageError
from outjax.targets.c import runner
from tests.support import assert_exports, assert_same, normal


def build(folder, *names):
    shell(
        ["cc", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", *names, "-o", "a.so", "-lm"], folder
    )
    return ctypes.CDLL(str(folder / "a.so"))


def call(function, *arguments):
    scratch = np.empty(1 << 20, np.uint8)
    scratch = scratch[-scratch.ctypes.data % 64 :]
    return function(
        *(
            ctypes.c_int64(x) if isinstance(x, int) else ctypes.c_void_p(x.ctypes.data)
            for x in (*arguments, scratch)
        )
    )


def test_the_convention_and_the_codes(tmp_path):
    def step(x, u, dt):
        """Euler's step."""
        return x + eqx.error_if(dt, dt <= 0, "dt must be positive") * u.sum()

    x, u, dt = normal(3, 4), normal(2), np.array(0.5, np.float32)
    options = {"shapes": ("n, 4", "b", None), "constraints": ["n >= b"]}
    report = outjax.export(step, (x, u, dt), tmp_path / "my-step.c", **options)
    assert re.search(r"Code about \d+ bytes, weights 0 bytes, scratch \d+ bytes", str(report))
    header = (tmp_path / "my-step.h").read_text()
    assert (
        "int my_step(const float *x, const float *u, const float *dt, float *output,"
        " int64_t b, int64_t n, void *scratch);\n"
        "size_t my_step_scratch_bytes(int64_t b, int64_t n);"
    ) in header
    assert "Euler's step." in header
    assert "float32[n, 4]" in header
    codes = {text: int(n) for text, n in re.findall(r"/\* (.*) \*/\n#define \w+ (\d+)", header)}
    [negative] = (n for text, n in codes.items() if text.startswith("dt must be positive"))
    [broken] = (n for text, n in codes.items() if "n >= b" in text)
    function, y = build(tmp_path, "my-step.c").my_step, np.empty_like(x)
    assert call(function, x, u, dt, y, 2, 3) == 0
    assert_same(y, x + dt * u.sum())
    assert call(function, x, u, np.array(-dt), y, 2, 3) == negative
    assert call(function, x, u, dt, y, 2, 1) == broken
    assert call(function, x, u, dt, y, -1, 3) == max(codes.values())
    assert len({0, negative, broken, max(codes.values())}) == 4


def test_the_headers_example_builds_and_runs(tmp_path):
    outjax.export(lambda x, n: x[n] > 0, (normal(2, 3), 1), tmp_path / "f.c", check=False)
    example = (tmp_path / "f.h").read_text().split("For example:")[1].split("*/")[0]
    body = example.replace("\n *", "\n") + "return code || F_SCRATCH_BYTES != f_scratch_bytes();"
    (tmp_path / "main.c").write_text(f'#include <stdlib.h>\n#include "f.h"\nint main() {{{body}}}')
    shell(["cc", "-Wall", "-Werror", "main.c", "f.c", "-lm"], tmp_path)
    assert shell(["./a.out"], tmp_path) == ""


def test_outputs_may_share_what_the_header_says(tmp_path):
    def fn(state, table):
        return jnp.tanh(state[::-1]) + state.sum(), table[::-1] * 2

    state, table = normal(6), normal(600)
    expected = fn(state.copy(), table.copy())
    outjax.export(fn, (state, table), tmp_path / "f.c", check=False)
    assert re.findall(r"may share the memory of (\w+)", (tmp_path / "f.h").read_text()) == ["state"]
    flipped = np.empty_like(table)
    assert call(build(tmp_path, "f.c").f, state, table, state, flipped) == 0
    assert_same((state, flipped), expected)


@pytest.mark.parametrize("stem", ["exp", "2 été", "int", "main", "a*b"])
def test_users_words_stay_words(stem, tmp_path):
    def fn(tree):
        return {"*/ oops": eqx.error_if(sum(tree.values()), tree["new"] > 9, "*/ #error ??/")}

    fn.__doc__ = "*/ #error out\n/* in ??/\nends in a backslash \\\n\x00 \u202e é %s"
    tree = {name: np.float32(n) for n, name in enumerate(["new", "a-b", "a_b", "scratch", "NAN"])}
    outjax.export(fn, (tree,), path := tmp_path / f"{stem}.c", machine="scalar", check=False)
    for toolchain in ("gcc", "clang++"):
        assert run_with(toolchain, path, [*map(tree.get, sorted(tree))]) == [10]


def test_several_functions_share_their_weights_and_two_exports_link(tmp_path):
    weights, x = normal(600, 512), normal(600)
    functions = {"encode": lambda x: x @ weights, "score": lambda x: (x @ weights).max()}
    outjax.export(functions, dict.fromkeys(functions, (x,)), tmp_path / "one.c")
    outjax.export(lambda x: x @ (2 * weights), x, tmp_path / "two.c", check=False)
    assert (tmp_path / "one.weights").stat().st_size == weights.nbytes
    library, results = build(tmp_path, "one.c", "two.c"), np.empty((3, 512), np.float32)
    for name, y in zip(("one_encode", "two", "one_score"), results):
        assert call(getattr(library, name), x, y) == 0
    assert_same([*results[:2], results[2, 0]], [y := x @ weights, 2 * y, y.max()], 1e-3)


def test_float64(tmp_path):
    with jax.enable_x64(True):
        a = normal(5, 5).astype(float)
        fn = lambda a: jnp.linalg.inv(jnp.exp(a)) + jnp.arange(5) * 2**40  # noqa: E731
        assert_exports(fn, (a,), tmp_path / "f.c", tolerance=1e-11)


def test_someone_elses_header_is_left_alone(tmp_path):
    (tmp_path / "f.h").write_text("int mine(void);")
    with pytest.raises(UsageError, match=r"f\.h is not a header that outjax wrote"):
        outjax.export(jnp.sin, 1.0, tmp_path / "f.c")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["int mine(void);"]


def test_an_unknown_machine(tmp_path):
    with pytest.raises(UsageError, match="generic, x86-64, aarch64"):
        outjax.export(jnp.sin, 1.0, tmp_path / "f.c", machine="z80")


def test_without_a_compiler_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(runner.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(OutjaxError, match=r"Install GCC or Clang.*outjax\[c\]"):
        outjax.export(jnp.sin, 1.0, tmp_path / "f.c")
    assert not any(tmp_path.iterdir())


def test_a_compilers_complaint_is_passed_on(tmp_path, monkeypatch):
    outjax.export(jnp.sin, 1.0, tmp_path / "f.c", check=False)
    monkeypatch.setenv("CC", "cc -ffast-math")
    with pytest.raises(RunError, match="Build without -ffast-math"):
        runner.build(tmp_path / "f.c", tmp_path / "f.so")
