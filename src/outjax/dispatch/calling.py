"""Callables that take the leaves a program uses and give its results as NumPy arrays."""

import collections
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from outjax.codegen.render.llvm import SLOT_BYTES
from outjax.dispatch.arguments import to_numpy
from outjax.errors import OutjaxError, Problem
from outjax.frontend import compat, private
from outjax.frontend.importer import is_key, type_of

try:
    from outjax.dispatch import _dispatch as extension  # type: ignore[attr-defined]
except ImportError:
    extension = None


class CheckError(OutjaxError, jax.errors.JaxRuntimeError):
    """An `equinox.error_if` fired. Also the error that `jax.jit` then raises."""


class Specification(NamedTuple):
    """How to call machine code. The C extension reads these fields in this order."""

    address: int
    scratch_bytes: int
    releases_gil: bool
    arguments: tuple[tuple[np.dtype, int], ...]  # dtype and bytes
    results: tuple[tuple[np.dtype, tuple[int, ...]], ...]  # dtype and shape
    template: Any  # the result with numbers for leaves, or a function of all the leaves
    fail: Callable[[int], None]  # raises, for a code other than 0
    owner: Any  # of the code and its constants


def raiser(failures: Sequence[Problem]) -> Callable[[int], None]:
    def fail(code: int) -> None:
        raise CheckError(str(failures[code - 1]))

    return fail


def _is_builtin(tree: Any) -> bool:
    node = tree.node_data()
    builtin = node is None or node[0] in (tuple, list, dict, type(None))
    return builtin and all(map(_is_builtin, tree.children()))


def _template(tree: Any) -> Any:
    is_plain = extension and _is_builtin(tree)
    return tree.unflatten(range(tree.num_leaves)) if is_plain else tree.unflatten


def result_template(tree: Any, avals: Sequence[Any]) -> Any:
    """From a kernel's arrays to the function's result. Keys, which NumPy lacks, stay JAX's."""

    def restorer(aval: Any) -> Callable[[np.ndarray], Any] | None:
        if is_key(aval):
            return private.key_maker(aval.dtype, type_of(aval).shape)
        if aval.dtype == jax.dtypes.float0:
            return lambda _: np.zeros(aval.shape, aval.dtype)
        return None

    restorers = [*map(restorer, avals)]
    if any(restorers):
        return lambda xs: tree.unflatten([f(x) if f else x for f, x in zip(restorers, xs)])
    return _template(tree)


def kernel_caller(specification: Specification) -> Callable[..., Any]:
    """After the leaves, it may be given an array for each result, and then gives None."""
    if extension is None:
        return functools.partial(_call_with_ctypes, specification)
    return extension.Kernel(*specification, to_numpy, private.Array, private.KeyArray)


_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)


def _call_with_ctypes(kernel: Specification, *leaves: Any) -> Any:
    def address(array: np.ndarray) -> bytes:
        return np.uint64(array.ctypes.data).tobytes()

    arguments = [to_numpy(leaf, dtype) for leaf, (dtype, _) in zip(leaves, kernel.arguments)]
    results = [np.empty(shape, dtype) for dtype, shape in kernel.results]
    slots = [
        x.tobytes().ljust(SLOT_BYTES) if x.nbytes <= SLOT_BYTES else address(x) for x in arguments
    ]
    table = b"".join([*slots, *map(address, results)])
    scratch = np.empty(kernel.scratch_bytes, np.uint8)
    if code := _KERNEL(kernel.address)(table, scratch.ctypes.data):
        kernel.fail(code)
    for given, result in zip(leaves[len(arguments) :], results):
        given[...] = result
    return None if len(leaves) > len(arguments) else kernel.template(results)


def writable(result: Any) -> Any:
    """A copy of a result of JAX's as a NumPy array. Keys stay as they are."""
    return result if private.key_words(result) is not None else np.array(result)


def xla_caller(jaxpr: Any, used: Sequence[int], tree: Any) -> Callable[..., Any]:
    inner = compat.open_jaxpr(jaxpr)[0]
    avals = [var.aval for var in inner.invars]

    @jax.jit
    def pruned(*leaves: Any) -> list[Any]:
        given = dict(zip(used, leaves))
        filled = (
            given[i] if i in given else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(avals)
        )
        return [*jaxpr_as_fun(jaxpr)(*filled)]

    if extension is None:
        return lambda *xs: tree.unflatten(map(writable, pruned(*map(_in_native_order, xs))))
    # JAX may hand back an argument, a constant or one array twice. The others need no copy.
    computed = {id(var) for eqn in inner.eqns for var in eqn.outvars if not is_key(var.aval)}
    uses = collections.Counter(map(id, inner.outvars))
    dtypes = [
        x.aval.dtype if id(x) in computed and uses[id(x)] == 1 else None for x in inner.outvars
    ]
    return extension.fallback(pruned, tuple(dtypes), _template(tree), writable)


def _in_native_order(x: Any) -> Any:
    return x.astype(x.dtype.newbyteorder()) if type(x) is np.ndarray and not x.dtype.isnative else x
