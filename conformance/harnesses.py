"""The primitive test cases that ship inside JAX's wheel."""

import functools
import itertools
import random
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from conformance.cases import Case, is_key
from conformance.invariants import INVARIANTS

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


def harness_case(name: str) -> Case:
    harness = _harnesses()[name]
    arguments = harness.dyn_args_maker(np.random.RandomState(zlib.crc32(name.encode())))
    if harness.group_name not in INVARIANTS:
        return Case(harness.dyn_fun, tuple(arguments))
    invariants = functools.partial(INVARIANTS[harness.group_name], arguments, harness.params)
    return Case(harness.dyn_fun, tuple(arguments), invariants)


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
