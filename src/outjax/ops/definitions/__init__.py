"""JAX's other primitives, each defined once in terms of simpler ones."""

from outjax.ops.definitions import (
    arithmetic,
    bits,
    elementary,
    float_formats,
    fourier,
    ordering,
    random,
    reductions,
    solves,
    special,
)

__all__ = [
    "arithmetic",
    "bits",
    "elementary",
    "float_formats",
    "fourier",
    "ordering",
    "random",
    "reductions",
    "solves",
    "special",
]
