"""Between a loaded function's pytrees and its file's ports."""

import collections
import functools
import keyword
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import UsageError
from outjax.files.description import ANY_SHAPE, ANY_TYPE, branches
from outjax.files.signature import Port, Signature
from outjax.ir import sizes
from outjax.loading.values import Value, canonical, fits, is_float, to_jax


def is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def _match(tree: Any, argument: Any, found: dict[int, Any], where: str) -> None:
    if tree is None:
        return
    if isinstance(tree, int):
        found[tree] = argument
        return
    kind, keys, subtrees = branches(tree)
    if isinstance(argument, Mapping):
        # JSON has no spelling for some keys, such as enums.
        by_text = {str(key): item for key, item in argument.items()}
        if by_text.keys() != set(map(str, keys)):
            raise UsageError(f"{where} should have the keys {keys}, not {list(argument)}.")
        items = [by_text[str(key)] for key in keys]
    else:
        items = jax.tree.leaves(argument, is_leaf=lambda item: item is not argument)
        if kind == "dict" or len(items) != len(keys) or any(item is argument for item in items):
            raise UsageError(
                f"{where} should be a {tree.get('name', kind)} of {len(keys)} items,"
                f" not this {type(argument).__name__}."
            )
    for key, subtree, item in zip(keys, subtrees, items):
        _match(subtree, item, found, f"{where}[{key!r}]")


def _to_port(argument: Any, port: Port) -> Value:
    if isinstance(argument, jax.Array):
        is_key = jnp.issubdtype(argument.dtype, jax.dtypes.prng_key)
        x: Value = jax.random.key_data(argument) if is_key else argument
    else:
        traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(argument))
        x = jnp.asarray(argument) if traced else np.asarray(argument)
    if port.kind == "complex":
        x = jnp.stack([jnp.real(x), jnp.imag(x)], axis=-1)
    dtype = np.dtype(x.dtype if port.dtype == ANY_TYPE else port.dtype)
    is_whole = x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer)
    converts = (is_whole and dtype.kind != "b") or (is_float(x.dtype) and dtype.kind == "c")
    if not (x.dtype == dtype or converts or (is_float(x.dtype) and is_float(dtype))):
        raise UsageError(f"The input {port} cannot take a value of type {x.dtype}.")
    if port.shape != ANY_SHAPE and (
        len(port.shape) != x.ndim
        or any(isinstance(size, int) and size != got for size, got in zip(port.shape, x.shape))
    ):
        raise UsageError(f"The input {port} cannot take the shape {x.shape}.")
    if isinstance(x, jax.Array):
        return x if x.dtype == canonical(dtype) and not x.weak_type else x.astype(canonical(dtype))
    if dtype.kind in "iu" and not fits(x, dtype):
        raise UsageError(f"The input {port} was given a value that is out of its range.")
    return x.astype(dtype, copy=False)


def flatten_inputs(
    signature: Signature, args: Sequence[Any], named: Mapping[str, Any]
) -> list[Value]:
    """An array for each input port, from pytrees by position and from arrays by name."""
    trees = signature.input_tree["tuple"]
    names = [port.name for port in signature.inputs]
    listing = f"The inputs are: {', '.join(map(str, signature.inputs)) or 'none'}."
    if len(args) > len(trees):
        raise UsageError(f"Expected {len(trees)} arguments, not {len(args)}. {listing}")
    found: dict[int, Any] = {}
    for position, (tree, argument) in enumerate(zip(trees, args)):
        _match(tree, argument, found, f"Argument {position}")
    for name, argument in named.items():
        if name not in names:
            raise UsageError(f"There is no input named {name!r}. {listing}")
        if names.index(name) in found:
            raise UsageError(f"The input {name!r} was given twice.")
        found[names.index(name)] = argument
    if missing := [name for index, name in enumerate(names) if index not in found]:
        if missing == [variable.port.name for variable in signature.state]:
            raise UsageError(
                "It has state. Call it as `result, state = f(*inputs, state)`, with"
                " `f.initial_state` at first."
            )
        raise UsageError(f"No value was given for {', '.join(missing)}. {listing}")
    return [_to_port(found[index], port) for index, port in enumerate(signature.inputs)]


def check_free_sizes(signature: Signature, shapes: Sequence[sizes.Shape]) -> None:
    """Hold fixed shapes to the relations between sizes that the export assumed."""
    if not all(map(sizes.is_static, shapes)):
        return
    scope = jax.export.SymbolicScope()
    declared: list[Any] = [
        jax.export.symbolic_shape(", ".join(map(str, port.shape)), scope=scope)
        for port in signature.inputs
    ]
    variables = sizes.bind(declared, lambda index, axis: shapes[index][axis])

    def solved(*expressions: Any) -> bool:
        return sizes.variables_in(expressions) <= variables.keys()

    for port, shape, given in zip(signature.inputs, declared, shapes):
        if solved(shape) and sizes.substitute(shape, variables) != given:
            where = ", ".join(f"{name} = {value}" for name, value in variables.items())
            raise UsageError(f"The input {port} cannot take the shape {given}, with {where}.")
    for constraint in signature.constraints:
        if not sizes.holds(constraint, variables):
            raise UsageError(f"The inputs' shapes break the constraint {constraint}.")


@functools.cache
def _record_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if is_name(name) else "Record", fields)


def from_port(value: Value, port: Port) -> jax.Array:
    x = to_jax(value)
    if port.dtype not in (ANY_TYPE, x.dtype.name):
        x = x.astype(canonical(port.dtype))
    if port.kind == "key":
        return jax.random.wrap_key_data(x, impl="threefry2x32")
    return jax.lax.complex(x[..., 0], x[..., 1]) if port.kind == "complex" else x


def build_outputs(signature: Signature, values: Sequence[Value]) -> Any:
    """The result pytree. No class is imported: a named tuple or a dict stands in for each."""
    leaves = [from_port(*pair) for pair in zip(values, signature.outputs, strict=True)]

    def build(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return None if tree is None else leaves[tree]
        kind, keys, subtrees = branches(tree)
        items = list(map(build, subtrees))
        if kind in ("tuple", "list"):
            return tuple(items) if kind == "tuple" else items
        if kind != "dict" and all(is_name(key) and key[0] != "_" for key in keys):
            return _record_class(tree["name"], tuple(keys))(*items)
        return (dict if kind == "dict" else collections.OrderedDict)(zip(keys, items))

    return build(signature.output_tree)
