"""Helpers for tests that export a function and run the real file."""

import jax
import numpy as np

import outjax
from outjax.targets.registry import choose_format


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_same(actual, expected, tolerance=1e-4):
    """Pytrees with equal shapes and dtypes: integers exactly, floats within the tolerance."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        else:
            wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), tolerance, tolerance)


def assert_exports(fn, args, path, *, shapes=None, other_args=(), tolerance=1e-4, **options):
    """Export unchecked, run the file on `args` and each of `other_args`, and return the report."""
    program = outjax.trace(fn, args, shapes=shapes)
    report = program.save(path, check=False, **options)
    target = choose_format(path, options.pop("format", None)).make_target(options)
    function = program._functions[0]
    for arguments in (args, *other_args):
        inputs = [np.asarray(leaf) for leaf in jax.tree.leaves(arguments)]
        assert_same(target.run(path, function, inputs), jax.jit(fn)(*arguments), tolerance)
    return report


def other_batch(args):
    """The same arguments with three times the batch, whose rows differ."""
    return tuple(np.concatenate([np.roll(x, shift, 1) for shift in range(3)]) for x in args)
