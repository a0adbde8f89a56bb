"""About how long `jax.jit` would take over a program, to set against a kernel's own cost."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from outjax.codegen.loops.cost import GUESSED_TRIPS
from outjax.errors import Source
from outjax.frontend import compat
from outjax.frontend.sources import source_of

# All in nanoseconds, on one core.
_CALL, _OP, _ELEMENT, _MULTIPLICATION = 10_000, 40, 0.1, 0.02
_LEAST_THREADED = 100_000  # XLA shares out an op that takes longer
_THREAD_EFFICIENCY = 0.5
# Times an element's cost, for ops that are more than one instruction.
_HEAVY = {
    **dict.fromkeys(("exp", "log", "log1p", "expm1", "tanh", "logistic", "erf", "erfc"), 8),
    **dict.fromkeys(("sin", "cos", "gather", "cumsum", "argmax", "argmin"), 20),
    **dict.fromkeys(("pow", "atan2"), 80),
    **dict.fromkeys(("random_bits", "random_split", "random_fold_in", "threefry2x32"), 60),
    **dict.fromkeys(("erf_inv", "lgamma", "digamma", "top_k"), 30),
    **dict.fromkeys(("random_gamma", "random_poisson", "igamma", "igammac"), 20_000),
}
# For each multiplication of the cubic algorithm, which LAPACK runs.
_FACTORISATIONS = {
    "cholesky": 0.02,
    "lu": 0.03,
    "triangular_solve": 0.015,
    "geqrf": 0.05,
    "geqp3": 0.1,
    "qr": 0.1,
    "householder_product": 0.05,
    "eigh": 0.2,
    "svd": 0.8,
}
# For each element, on top of that.
_PER_ELEMENT = {"qr": 25, "eigh": 70, "svd": 100}
_LAPACK_CALL = 1_000
_READS_A_PART = ("gather", "dynamic_slice", "slice", "reshape", "squeeze", "transpose")


class Estimate(NamedTuple):
    nanoseconds: float
    heaviest: str  # the primitive with the largest share of that
    source: Source | None


class Equation(NamedTuple):
    eqn: Any
    repeats: int
    source: Source | None


def equations(jaxpr: Any, repeats: int = 1, caller: Source | None = None) -> Iterator[Equation]:
    """Equations with no jaxpr inside, and how often each runs."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        inner = [x for x in jax.tree.leaves([*eqn.params.values()]) if compat.is_jaxpr(x)]
        name, source = eqn.primitive.name, source_of(eqn) or caller
        if not inner or name.startswith(("scatter", "reduce")):
            yield Equation(eqn, repeats, source)
        trips = eqn.params["length"] if name == "scan" else GUESSED_TRIPS if name == "while" else 1
        for region in inner:
            yield from equations(region, repeats * trips, source)


def _size(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def _multiplications(eqn: Any) -> int:
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return _size(eqn.outvars[0]) * math.prod(eqn.invars[0].aval.shape[a] for a in contracted)
    if eqn.primitive.name == "conv_general_dilated":
        features = eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return 2 * _size(eqn.outvars[0]) * _size(eqn.invars[1]) // max(features, 1)
    return 0


def _nanoseconds(eqn: Any, threads: float) -> float:
    name = eqn.primitive.name
    read = () if name in _READS_A_PART else eqn.invars
    elements = max(map(_size, [*read, *eqn.outvars]), default=0)
    if name in _FACTORISATIONS:
        *batch, rows, columns = eqn.invars[0].aval.shape
        products = _size(eqn.outvars[0]) if name == "triangular_solve" else _size(eqn.invars[0])
        steps = 30 * min(rows, columns) * math.prod(batch) + _PER_ELEMENT.get(name, 3) * products
        return _LAPACK_CALL + steps + _FACTORISATIONS[name] * products * min(rows, columns)
    if name in ("sort", "fft"):
        length = eqn.invars[0].aval.shape[eqn.params.get("dimension", -1)]
        return elements * math.log2(length + 1) * (8 if name == "sort" else 0.4)
    weight = 20 if name.startswith("scatter") else _HEAVY.get(name, 1)
    alone = elements * weight * _ELEMENT + _multiplications(eqn) * _MULTIPLICATION
    return _OP + (alone / threads if alone > _LEAST_THREADED else alone)


def cores() -> int:
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


def xla_estimate(program: Sequence[Equation]) -> Estimate:
    threads = 1 + (cores() - 1) * _THREAD_EFFICIENCY
    parts = [
        Estimate(repeats * _nanoseconds(eqn, threads), eqn.primitive.name, source)
        for eqn, repeats, source in program
    ]
    heaviest = max(parts, key=lambda x: x.nanoseconds, default=Estimate(0, "the call", None))
    return heaviest._replace(nanoseconds=_CALL + sum(x.nanoseconds for x in parts))
