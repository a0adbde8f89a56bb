"""JAX's other primitives, each defined once in terms of simpler ones."""

from outjax.ops.definitions import (  # noqa: F401 - importing a family declares its ops
    arithmetic,
    bit_generators,
    bits,
    elementary,
    float_formats,
    fourier,
    ordering,
    random,
    reductions,
    reflections,
    solves,
    special,
    spectra,
    windows,
)
