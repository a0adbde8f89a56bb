"""JAX's own VJP of a flat function, as the flat function that a file stores."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

Flat = Callable[..., list[Any]]


def replaced(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changed = dict(zip(positions, new, strict=True))
    return [changed.get(index, item) for index, item in enumerate(items)]


def pull_back(function: Flat, inputs: Sequence[int], outputs: Sequence[int]) -> Flat:
    """From all arguments and a cotangent for each of `outputs`, to one for each of `inputs`."""

    def vjp(*arrays: Any) -> list[Any]:
        arguments, cotangents = arrays[: -len(outputs)], arrays[-len(outputs) :]

        def forward(*floats: Any) -> list[Any]:
            results = function(*replaced(arguments, inputs, floats))
            return [results[n] for n in outputs]

        return list(jax.vjp(forward, *(arguments[n] for n in inputs))[1](list(cotangents)))

    return vjp
