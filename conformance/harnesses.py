"""The primitive test cases that ship inside JAX's wheel."""

import functools
import itertools
import random
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from conformance.cases import Arrays, Case, is_key

DTYPE_CLASSES = ("core", "other")
_CORE = {"bool", "float32", "int8", "int16", "int32", "uint8", "uint16", "uint32"}


@functools.cache
def _harnesses() -> dict[str, Any]:
    """Those that JAX runs on the CPU. Sorted, because their own order varies."""
    from jax._src.internal_test_util import test_harnesses

    usable = (h for h in test_harnesses.all_harnesses if h.filter("cpu"))
    return {h.fullname: h for h in sorted(usable, key=lambda h: h.fullname)}


def group_of(name: str) -> str:
    return _harnesses()[name].group_name


def _gram(x: np.ndarray) -> np.ndarray:
    return x.conj().swapaxes(-1, -2) @ x


def _eigh_invariants(results: Arrays) -> Arrays:
    vectors, values = results
    rebuilt = (vectors * values[..., None, :]) @ vectors.conj().swapaxes(-1, -2)
    return [values, rebuilt, _gram(vectors)]


def _svd_invariants(results: Arrays) -> Arrays:
    if len(results) == 1:
        return results
    values, u, vh = results
    count = values.shape[-1]
    rebuilt = (u[..., :count] * values[..., None, :]) @ vh[..., :count, :]
    return [values, rebuilt, _gram(u), _gram(vh.swapaxes(-1, -2))]


def _approx_top_k_invariants(x: np.ndarray, results: Arrays) -> Arrays:
    """Unlike `top_k`, it takes tied elements in no particular order."""
    values, positions = results
    return [values, np.take_along_axis(x, positions, -1)]


def harness_case(name: str) -> Case:
    harness = _harnesses()[name]
    arguments = harness.dyn_args_maker(np.random.RandomState(zlib.crc32(name.encode())))
    invariants: dict[str, Any] = {
        "eigh": _eigh_invariants,
        "svd": _svd_invariants,
        "approx_top_k": lambda results: _approx_top_k_invariants(arguments[0], results),
    }
    return Case(harness.dyn_fun, tuple(arguments), invariants.get(harness.group_name, list))


def _dtype_class(name: str) -> str | None:
    """ "core" if every input and output is, and None if JAX cannot trace the harness."""
    try:
        case = harness_case(name)
        types = jax.eval_shape(lambda *xs: (xs, case.function(*xs)), *case.arguments)
    except Exception:
        return None
    is_core = all(is_key(x) or x.dtype.name in _CORE for x in jax.tree.leaves(types))
    return "core" if is_core else "other"


def select(
    dtypes: str,
    *,
    sample: int | None = None,
    seed: int = 0,
    groups: Collection[str] = (),
    containing: str = "",
) -> list[str]:
    """Names of harnesses, taking one from each group in turn until there are `sample`."""
    rng = random.Random(seed)
    by_group: dict[str, list[str]] = {}
    for name, harness in _harnesses().items():
        by_group.setdefault(harness.group_name, []).append(name)
    if unknown := set(groups) - by_group.keys():
        raise ValueError(f"no group is called {min(unknown)}; there are: {', '.join(by_group)}")

    def members(names: list[str]) -> Iterator[str]:
        shuffled = rng.sample(names, len(names))
        return (name for name in shuffled if containing in name and _dtype_class(name) == dtypes)

    queues = [members(names) for group, names in by_group.items() if not groups or group in groups]
    rng.shuffle(queues)
    return sorted(itertools.islice(_in_turn(queues), sample))


def _in_turn(queues: list[Iterator[str]]) -> Iterator[str]:
    while queues:
        queue = queues.pop(0)
        if (name := next(queue, None)) is not None:
            queues.append(queue)
            yield name
