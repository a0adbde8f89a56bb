"""The arguments of a call: which are static, the types of the leaves, and their conversion."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import UsageError
from outjax.frontend import private


class ArgumentTypeError(UsageError, TypeError):
    """Also the error that `jax.jit` raises, so that code written for it goes on working."""


class ArgumentOverflowError(UsageError, OverflowError):
    """A Python integer does not fit JAX's integer type."""


class Statics(NamedTuple):
    positions: tuple[int, ...]
    names: frozenset[str]

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        numbers: int | Iterable[int] | None,
        names: str | Iterable[str] | None,
    ) -> "Statics":
        """Given only positions or only names, the other follows from the function's signature."""
        try:
            given = (
                numbers if isinstance(numbers, Iterable) else [] if numbers is None else [numbers]
            )
            positions = tuple(map(operator.index, given))
            keywords = frozenset([names] if isinstance(names, str) else names or ())
        except TypeError:
            raise ArgumentTypeError(
                f"static_argnums takes integers and static_argnames strings, not {numbers!r}"
                f" and {names!r}."
            ) from None
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        either = {i: p.name for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
        if names is None:
            keywords = frozenset(either[i] for i in positions if i in either)
        elif numbers is None:
            positions = tuple(i for i, name in either.items() if name in keywords)
        return cls(positions, keywords)

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[int | str, Any], tuple[list[Any], dict[str, Any]]]:
        """The static values by position or name, and the arguments with None in their places."""
        static: dict[int | str, Any] = {
            i % len(args): args[i] for i in self.positions if -len(args) <= i < len(args)
        }
        static |= {name: value for name, value in kwargs.items() if name in self.names}
        return static, (
            [None if i in static else value for i, value in enumerate(args)],
            {name: None if name in static else value for name, value in kwargs.items()},
        )


class LeafType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool


def _is_valid(dtype: np.dtype) -> bool:
    is_number = jnp.issubdtype(dtype, jnp.number) and dtype.char not in "gGm"
    return is_number or dtype in (bool, jax.dtypes.float0)


def leaf_type(leaf: Any) -> LeafType:
    """What JAX makes of a leaf, found without reading its elements."""
    if type(leaf) in (bool, int, float, complex):
        return LeafType((), jax.dtypes.canonicalize_dtype(type(leaf)), type(leaf) is not bool)
    if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
        dtype = leaf.dtype if leaf.dtype.isnative else leaf.dtype.newbyteorder()
        if not _is_valid(dtype):
            raise TypeError(f"JAX has no dtype {dtype}")
        return LeafType(leaf.shape, jax.dtypes.canonicalize_dtype(dtype), False)
    if isinstance(leaf, jax.ShapeDtypeStruct | jax.Ref):
        raise TypeError("it has no value that can be passed")
    aval = jax.typeof(leaf)
    return LeafType(aval.shape, aval.dtype, aval.weak_type)


def describe(leaf: Any) -> object:
    """What of an uncommon leaf belongs in the dispatcher's signature."""
    try:
        return leaf_type(leaf)
    except TypeError:
        return type(leaf)  # has no route, and the search for one says why


def _leaf_types(arguments: tuple[list[Any], dict[str, Any]], leaves: list[Any]) -> list[LeafType]:
    types = []
    try:
        for leaf in leaves:
            types.append(leaf_type(leaf))
    except TypeError:
        (_, argument, *path), leaf = jax.tree.leaves_with_path(arguments)[len(types)]
        name = getattr(argument, "key", None) or argument.idx
        kind = (
            f"an array of {leaf.dtype}" if type(leaf) is np.ndarray else f"a {type(leaf).__name__}"
        )
        raise ArgumentTypeError(
            f"Argument {name}{jax.tree_util.keystr(tuple(path))} is {kind}, which JAX cannot trace."
            "\n  Pass arrays and numbers, or name it in static_argnums or static_argnames."
        ) from None
    return types


def _static_key(static: dict[int | str, Any]) -> frozenset:
    for place, value in static.items():
        try:
            hash(value)
        except TypeError:
            raise ArgumentTypeError(
                f"Static argument {place} is a {type(value).__name__}, which cannot be hashed."
                "\n  Pass a hashable value, such as a tuple, or do not mark it static."
            ) from None
    return frozenset((place, type(value), value) for place, value in static.items())


class Signature(NamedTuple):
    """All of a call's arguments that JAX tells apart."""

    static: frozenset  # of the place, type and value of each
    tree: Any
    types: tuple[LeafType, ...]

    @classmethod
    def of(cls, statics: Statics, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Signature":
        static, dynamic = statics.split(args, kwargs)
        leaves, tree = jax.tree.flatten(dynamic)
        types = tuple(_leaf_types(dynamic, leaves))
        return cls(_static_key(static), tree, types)


def to_numpy(leaf: Any, dtype: np.dtype) -> np.ndarray:
    words = private.key_words(leaf)
    try:
        return np.asarray(leaf if words is None else words, dtype, order="C")
    except OverflowError:
        raise ArgumentOverflowError(f"The argument {leaf} does not fit in {dtype}.") from None


def dispatch_order(tree: Any) -> list[int]:
    """JAX's numbers for the leaves, in the dispatcher's order, which does not sort dictionaries."""
    numbers = itertools.count()

    def visit(part: Any) -> list[int]:
        if type(part) is dict:
            by_key = {key: visit(part[key]) for key in sorted(part)}
            return [number for key in part for number in by_key[key]]
        if type(part) in (list, tuple):
            return [number for child in part for number in visit(child)]
        return [next(numbers) for _ in jax.tree.leaves(part)]

    return visit(tree)
