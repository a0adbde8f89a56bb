"""Which programs are better left to XLA."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from outjax.codegen.kernel import Listing
from outjax.frontend import compat

# Past these, one op takes so long that XLA's threads and tuned kernels repay its overhead.
_MOST_ELEMENTS = 1 << 17
_MOST_PRODUCTS = 1 << 20
# XLA has library routines for these, which beat a definition on longer axes.
_LONGEST_AXES = {
    **dict.fromkeys(("lu", "cholesky", "triangular_solve", "qr", "geqrf"), 40),
    **dict.fromkeys(("eigh", "svd"), 16),
    **dict.fromkeys(("sort", "top_k"), 400),
    "fft": 1024,
}
# Past these, compiling takes seconds.
_MOST_EQUATIONS = 20_000
_MOST_INSTRUCTIONS = 100_000
# About as many instructions as run in the time that jax.jit takes to start a call.
CALL_OVERHEAD = 100_000
_INSTRUCTIONS_PER_ELEMENT = 20
_READS_A_PART = ("gather", "dynamic_slice", "slice", "reshape", "squeeze", "transpose")


def _equations(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Equations with no jaxpr inside, and how often each runs."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        inner = [x for x in jax.tree.leaves([*eqn.params.values()]) if compat.is_jaxpr(x)]
        name = eqn.primitive.name
        if not inner or name.startswith(("scatter", "reduce")):
            yield eqn, repeats
        trips = eqn.params["length"] if name == "scan" else 10 if name == "while" else 1
        for region in inner:
            yield from _equations(region, repeats * trips)


def _size(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def _elements(eqn: Any) -> int:
    read = () if eqn.primitive.name in _READS_A_PART else eqn.invars
    return max(map(_size, [*read, *eqn.outvars]), default=0)


def _length(eqn: Any) -> int:
    return eqn.invars[0].aval.shape[eqn.params.get("dimension", eqn.params.get("axis", -1))]


def _products(eqn: Any) -> int:
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return _size(eqn.outvars[0]) * math.prod(eqn.invars[0].aval.shape[a] for a in contracted)
    if eqn.primitive.name == "conv_general_dilated":
        features = eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return _size(eqn.outvars[0]) * _size(eqn.invars[1]) // max(features, 1)
    return 0


def objection_to_program(jaxpr: Any) -> str | None:
    """Why not even to write a kernel."""
    for count, (eqn, _) in enumerate(_equations(jaxpr)):
        name = eqn.primitive.name
        if "callback" in name or name == "debug_print":
            return f"{name} calls back into Python."
        if (products := _products(eqn)) > _MOST_PRODUCTS:
            return f"Large work: {name} makes {products:,} multiplications."
        if (elements := _elements(eqn)) > _MOST_ELEMENTS:
            return f"Large work: {name} handles {elements:,} elements."
        if name in _LONGEST_AXES and (length := _length(eqn)) > _LONGEST_AXES[name]:
            return f"Large work: {name} along {length:,} elements."
        if count == _MOST_EQUATIONS:
            return f"The program has more than {count:,} ops."
    return "The function has side effects." if jaxpr.effects else None


def objection_to_kernel(jaxpr: Any, listing: Listing) -> str | None:
    """Definitions can make a kernel far longer, or slower, than its program suggests."""
    if listing.instructions > _MOST_INSTRUCTIONS:
        return f"The kernel would have {listing.instructions:,} instructions."
    steps = sum(
        repeats * (_INSTRUCTIONS_PER_ELEMENT * (10 + _elements(eqn)) + _products(eqn))
        for eqn, repeats in _equations(jaxpr)
    )
    if listing.work > 2 * CALL_OVERHEAD + steps:
        return f"Large work: a kernel would run about {listing.work:,.0f} instructions."
    return None
