"""From typed inputs to example arguments of fixed sizes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax.cli.specs import KEY, Input, shape_spec
from outjax.errors import UsageError
from outjax.frontend.boundary import invented_example
from outjax.frontend.shapes import other_sizes, resolve_shapes
from outjax.ir import Type, sizes
from outjax.loading.domain import Domain

_LARGEST_EXAMPLE = 2**31
_SAMPLE_RATE = 16000


def make_examples(
    inputs: Sequence[Input], chosen: Mapping[str, int], constraints: Sequence[str], least: int
) -> list[Any]:
    """An array for each input. A free size is as in an example, as chosen, or `least` or more."""
    scope, fixed = jax.export.SymbolicScope(), known_sizes(inputs, chosen, constraints)
    shapes = [_symbolic(entry, scope) for entry in inputs]
    names = sorted(sizes.variables_in(tuple(shapes)))
    variables = _completed(fixed, [name for name in names if name not in fixed], constraints, least)
    examples = [
        _invented(entry, sizes.substitute(shape, variables), n) if x is None else x
        for n, (entry, shape) in enumerate(zip(inputs, shapes))
        for x in [entry.example]
    ]
    texts = [repr(entry.text) for entry in inputs]
    resolve_shapes(texts, [*map(shape_spec, inputs)], [x.shape for x in examples], constraints)
    return examples


def known_sizes(
    inputs: Sequence[Input], chosen: Mapping[str, int], constraints: Sequence[str]
) -> dict[str, int]:
    """The free sizes that examples or `--size` give a value."""
    resolve_shapes([], [], [], constraints)  # rejects rules that cannot be read
    scope = jax.export.SymbolicScope()
    shapes = [_symbolic(entry, scope) for entry in inputs]
    names = sorted(sizes.variables_in(tuple(shapes)))
    if unknown := [name for name in chosen if name not in names]:
        known = f"The free sizes are: {', '.join(names)}." if names else "No size is free."
        raise UsageError(f"--size names {unknown[0]!r}, which no input has. {known}")
    real = [(shape, x.example) for shape, x in zip(shapes, inputs) if x.example is not None]
    measured = sizes.bind([shape for shape, _ in real], lambda n, axis: real[n][1].shape[axis])
    if clash := [name for name in chosen if measured.get(name, chosen[name]) != chosen[name]]:
        raise UsageError(f"--size cannot set {clash[0]}: an example makes it {measured[clash[0]]}.")
    return {**chosen, **measured}


def plausible(entry: Input, example: np.ndarray) -> np.ndarray:
    """A made-up example, or a better one where the input's name tells what it is."""
    name = str(entry.name).lower()
    if example.size == 1 and name in ("sr", "sample_rate", "sampling_rate"):
        return np.full_like(example, _SAMPLE_RATE)
    # A row that is masked whole has no right answer.
    return np.ones_like(example) if "mask" in name and example.dtype.kind in "biu" else example


def varied(entry: Input, example: np.ndarray) -> np.ndarray:
    """Made-up integers that look more like tokens, and so may be out of a model's range."""
    is_tokens = example.dtype.kind in "iu" and example.size > 4 and example.min() != example.max()
    if entry.example is not None or not is_tokens or re.search("type|segment", str(entry.name)):
        return example
    return np.random.default_rng(0).integers(0, 100, example.shape).astype(example.dtype)


def _symbolic(entry: Input, scope: Any) -> tuple:
    try:
        return tuple(jax.export.symbolic_shape(", ".join(map(str, entry.shape)), scope=scope))
    except (ValueError, ArithmeticError):
        raise UsageError(
            f"Cannot read the sizes in {entry.text!r}: each is a number, a name, or a sum or"
            " product such as 2*n+1."
        ) from None


def _completed(
    fixed: dict[str, int], free: list[str], constraints: Sequence[str], least: int
) -> dict[str, int]:
    start = dict.fromkeys(free, least) | fixed
    if not free or not constraints:
        return start
    bounded = Domain([free], constraints, {}).near(least) | fixed
    if all(sizes.holds(constraint, bounded) for constraint in constraints):
        return bounded
    rules = [*constraints, *(f"{name} == {value}" for name, value in fixed.items())]
    # The search stays near where it starts, so it also starts from each bound in the rules.
    bounds = sorted({int(n) for n in re.findall(r"\b\d+", " ".join(constraints))} - {0})
    searches = (other_sizes(dict.fromkeys(free, n) | fixed, rules) for n in (least, *bounds))
    return next(itertools.chain.from_iterable(searches), start)


def _invented(entry: Input, shape: tuple[int, ...], seed: int) -> Any:
    if min(shape, default=0) < 0 or np.prod(shape, dtype=object) > _LARGEST_EXAMPLE:
        raise UsageError(f"Cannot make an example of {entry.text!r} with the shape {list(shape)}.")
    if entry.dtype == KEY:
        return jax.random.split(jax.random.key(seed), shape) if shape else jax.random.key(seed)
    return invented_example(Type(shape, jnp.dtype(entry.dtype)), seed)
