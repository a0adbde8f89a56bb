"""Finding high-level ops in what JAX broke into primitives. Only a match's root is replaced."""

import functools

from outjax.ir import Graph
from outjax.passes.contractions import CONTRACTIONS
from outjax.passes.recognise import (
    activations,
    attention,
    experts,
    halves,
    images,
    indexing,
    layers,
    norms,
    quantized,
    recurrent,
    rescaling,
    statistics,
)
from outjax.passes.recognise.misses import near_misses
from outjax.passes.simplify import sweep

__all__ = ["near_misses", "recognise"]

# Each stage looks for what the earlier ones made.
_STAGES = (
    images.RULES + rescaling.RULES + quantized.RULES + halves.BEFORE,
    statistics.RULES + norms.RULES + indexing.RULES + activations.RULES + halves.RULES,
    attention.RULES + halves.AFTER,
    experts.RULES + CONTRACTIONS,
    layers.RULES + recurrent.RULES + rescaling.AFTER_PRODUCTS,
)


def recognise(graph: Graph) -> Graph:
    """Takes a graph in canonical form."""
    return functools.reduce(sweep, _STAGES, graph)
