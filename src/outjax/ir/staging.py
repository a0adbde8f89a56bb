"""A JAX primitive that carries an op, so that one definition can keep another op whole."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from outjax.ir.types import Type, needs_x64

staged_op = Primitive("outjax_op")
staged_op.multiple_results = True


@contextlib.contextmanager
def pinned_config(types: Iterable[Type], attrs: Mapping[str, Any]) -> Iterator[None]:
    """Definitions mean the same whatever the user configured; x64 is on only for 64-bit data."""
    x64 = needs_x64([*(operand.dtype for operand in types), *attrs.values()])
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def traced_type(
    function: Callable[..., Any], types: Sequence[Type], attrs: Mapping[str, Any]
) -> Type | list[Type]:
    with pinned_config(types, attrs):
        result = jax.eval_shape(
            functools.partial(function, **attrs), *(operand.abstract() for operand in types)
        )
    return [Type.of(x) for x in result] if isinstance(result, tuple | list) else Type.of(result)


def stage(op: Any, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    arrays = [jnp.asarray(operand) for operand in operands]
    result = op.result_type([Type.of(array) for array in arrays], attrs)
    types = (result,) if isinstance(result, Type) else tuple(result)
    results = staged_op.bind(
        *arrays, op=op, attrs=tuple(attrs.items()), types=types, single=isinstance(result, Type)
    )
    return results[0] if isinstance(result, Type) else tuple(results)


def _compute(*arrays: Any, op: Any, attrs: tuple, types: tuple, single: bool) -> list[Any]:
    result = op.compute(*arrays, **dict(attrs))
    return [result] if single else list(result)


def _batch(axis_data: Any, arrays: Any, axes: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    if all(axis is None for axis in axes):
        return staged_op.bind(*arrays, **params), [None] * len(params["types"])
    if params["op"].survives_vmap:
        rank = params["types"][0].rank
        arrays = [
            x
            if axis is None
            else jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, rank + 2 - x.ndim))
            for x, axis in zip(arrays, axes)
        ]
        results = stage(params["op"], arrays, dict(params["attrs"]))
        return list(results), [0] * len(results)
    results = jax.vmap(functools.partial(_compute, **params), tuple(axes))(*arrays)
    return results, [0] * len(results)


staged_op.def_impl(_compute)
staged_op.def_abstract_eval(
    lambda *_, types, **__: [jax.core.ShapedArray(*result) for result in types]
)
mlir.register_lowering(staged_op, mlir.lower_fun(_compute))
batching.fancy_primitive_batchers[staged_op] = _batch
