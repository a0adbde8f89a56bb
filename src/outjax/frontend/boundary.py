"""How pytrees of JAX values become a file's flat, named arrays, and back."""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import Refusal, UsageError
from outjax.files.signature import Port
from outjax.frontend import compat
from outjax.frontend.importer import is_key, require_threefry
from outjax.ir import Shape, Type
from outjax.ir.sizes import is_symbolic
from outjax.ir.types import U32, is_complex, is_float


@dataclass(frozen=True)
class Leaf:
    """A value as the user's function sees it."""

    shape: Shape
    dtype: Any
    weak: bool = False
    sharding: Any = None  # over explicit axes of a mesh, which makes it part of the type

    @classmethod
    def of(cls, value: Any, name: str) -> "Leaf":
        if isinstance(value, jax.ShapeDtypeStruct):
            dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
            leaf = cls(tuple(value.shape), dtype, sharding=_explicit_sharding(value))
        else:
            try:
                aval = jax.typeof(_in_native_byte_order(value))
                leaf = cls(tuple(aval.shape), aval.dtype, aval.weak_type, _explicit_sharding(value))
            except (TypeError, OverflowError, AttributeError):
                raise UsageError(
                    f"{name} is a {type(value).__name__} that JAX cannot take as an array.\n"
                    "  Close over fixed values, for example with functools.partial."
                ) from None
        try:
            if is_key(leaf):
                require_threefry(leaf)
        except Refusal as refusal:
            raise UsageError(f"{name}: {refusal.at(None)}") from None
        return leaf

    @property
    def kind(self) -> str:
        return "key" if is_key(self) else "complex" if is_complex(self.dtype) else "array"

    @property
    def type(self) -> Type:
        """What it is in a file."""
        if self.kind == "array":
            return Type(
                self.shape, np.dtype(bool) if self.dtype == jax.dtypes.float0 else self.dtype
            )
        return Type((*self.shape, 2), U32 if self.kind == "key" else np.finfo(self.dtype).dtype)

    def port(self, name: str) -> Port:
        shape = tuple(str(n) if is_symbolic(n) else int(n) for n in self.type.shape)
        return Port(name, shape, self.type.dtype.name, self.kind)

    @property
    def loses_sharding(self) -> bool:
        """Whether a free size need not divide among its devices."""
        if self.sharding is None:
            return False
        cuts = (jax.tree.leaves(names) for names in self.sharding.spec.partitions)
        counts = (math.prod(self.sharding.mesh.shape[name] for name in names) for names in cuts)
        return any(size % count != 0 for size, count in zip(self.shape, counts))

    def unpack(self, array: Any) -> Any:
        if self.sharding is not None and not self.loses_sharding:
            array = jax.sharding.reshard(array, self.sharding)
        if self.kind == "key":
            return jax.random.wrap_key_data(array, impl="threefry2x32")
        if self.kind == "complex":
            array = jax.lax.complex(array[..., 0], array[..., 1])
        return compat.weakly_typed(array) if self.weak else array

    def pack(self, value: Any) -> Any:
        if self.kind == "key":
            return jax.random.key_data(value)
        if self.kind == "complex":
            return jnp.stack([jnp.real(value), jnp.imag(value)], axis=-1)
        return jnp.zeros(self.shape, bool) if self.dtype == jax.dtypes.float0 else value

    def example(self, value: Any) -> np.ndarray:
        return np.asarray(self.pack(value)).astype(self.type.dtype, copy=False)


def _explicit_sharding(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer) or not isinstance(
        value, jax.Array | jax.ShapeDtypeStruct
    ):
        return None
    sharding: Any = value.sharding
    is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
    return sharding.update(spec=jax.typeof(value).sharding.spec) if is_explicit else None


def _in_native_byte_order(value: Any) -> Any:
    swapped = isinstance(value, np.ndarray) and not value.dtype.isnative
    return value.astype(value.dtype.newbyteorder()) if swapped else value


def invented_example(type: Type, seed: int) -> np.ndarray:
    """For an input given only by its shape. Integers are 0 or 1, which suits most indices."""
    random = np.random.default_rng(seed)
    draw = random.standard_normal if is_float(type.dtype) else lambda s: random.integers(0, 2, s)
    return np.asarray(draw(type.shape)).astype(type.dtype)


def _key_name(key: Any) -> str:
    return str(next(getattr(key, f) for f in ("key", "name", "idx") if hasattr(key, f)))


def joined(*parts: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", "_".join(parts)).strip("_") or "value"


def path_names(path: Sequence[Any]) -> list[str]:
    return [_key_name(key) for key in path]


def parameter_names(function: Callable[..., Any]) -> Iterator[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    yield from positional
    yield from (f"{rest}_{n}" for n in itertools.count())


def input_names(parameters: Sequence[str], args: tuple) -> list[str]:
    return [
        joined(parameter, *path_names(path))
        for parameter, argument in zip(parameters, args)
        for path, _ in jax.tree.leaves_with_path(argument)
    ]


def output_names(result: Any) -> list[str]:
    paths = [path_names(path) for path, _ in jax.tree.leaves_with_path(result)]
    return [
        joined(*path) if path and not path[0][:1].isdigit() else joined("output", *path)
        for path in paths
    ]


def choose_names(
    derived: list[str], given: Any, option: str, taken: Sequence[str] = ()
) -> list[str]:
    """The user's names if there are any, else the derived ones made distinct."""
    if given is not None:
        given = [given] if isinstance(given, str) else list(given)
        if len(given) != len(derived) or not all(isinstance(name, str) and name for name in given):
            raise UsageError(f"{option} needs {len(derived)} names, for {', '.join(derived[:8])}.")
        if len({*given, *taken}) != len(given) + len(taken):
            raise UsageError(f"{option}={given!r}: inputs and outputs need distinct names.")
        return given
    used, names = set(taken), []
    for name in derived:
        options = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        names.append(next(option for option in options if option not in used))
        used.add(names[-1])
    return names


def describe_tree(tree: Any, indices: Iterator[int]) -> Any:
    """A pytree's structure in the JSON form that `Signature` sets out."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return next(indices)
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if type(tree) in (tuple, list):
        return {type(tree).__name__: [describe_tree(child, indices) for _, child in children]}
    if isinstance(tree, dict):
        keys = [getattr(key, "key", key) for (key,), _ in children]
        keys = [key if isinstance(key, str | int) else str(key) for key in keys]
        return {"dict": [[k, describe_tree(c, indices)] for k, (_, c) in zip(keys, children)]}
    fields = [[_key_name(key), describe_tree(child, indices)] for (key,), child in children]
    kind = "namedtuple" if isinstance(tree, tuple) and hasattr(tree, "_fields") else "object"
    return {kind: fields, "name": type(tree).__name__}
